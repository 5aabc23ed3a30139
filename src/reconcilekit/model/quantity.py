"""Quantities such as `500m` and `1Gi`, which are text in a model and may be numbers on the wire."""

from typing import Any

# The spaces are for Go, which trims a quantity before it parses it.
PATTERN = r"^ *[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$"
NUMBERS = "quantities read as numbers"
"""The key in `vars(model)` of the numbers that its quantities were, by their text."""


class Quantity:
    """Stands for a quantity in the type of a model's field. The values are plain `str`."""


def numbers_in(value: Any) -> dict[tuple[Any, str], float]:
    """The numbers in a field's JSON, by their place in it and their text."""
    return {(place, str(one)): one for place, one in _places(value) if type(one) in (int, float)}


def with_numbers(value: Any, numbers: dict[tuple[Any, str], float]) -> Any:
    """A field's JSON with each unchanged quantity as it was read, since `1` is not `"1"`."""
    restored = {
        place: numbers.get((place, one), one) if type(one) is str else one
        for place, one in _places(value)
    }
    if isinstance(value, dict):
        return restored
    return list(restored.values()) if isinstance(value, list) else restored[None]


def _places(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else [(None, value)]
