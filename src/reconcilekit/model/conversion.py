"""Converts between the versions of a kind."""

from collections.abc import Callable
from typing import Any

import attrs

Converter = Callable[[dict[str, Any]], None]


@attrs.frozen
class Conversion:
    """`up` edits the wire form of a `spoke` into that of its `hub`, and `down` edits it back."""

    spoke: type[Any]
    hub: type[Any]
    up: Converter
    down: Converter
