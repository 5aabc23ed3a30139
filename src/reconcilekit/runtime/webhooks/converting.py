"""Answers a ConversionReview."""

from collections.abc import Sequence

from reconcilekit.model.conversion import Conversion


def review(conversions: Sequence[Conversion], body: bytes) -> bytes:
    """Raises `ValueError` if `body` is no ConversionReview."""
    raise NotImplementedError
