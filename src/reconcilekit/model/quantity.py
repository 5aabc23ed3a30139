"""Quantities such as `500m` and `1Gi`, which are text in a model and may be numbers on the wire."""

import re
from fractions import Fraction
from typing import Any

# The spaces are for Go, which trims a quantity before it parses it.
PATTERN = r"^ *[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$"
NUMBERS = "quantities read as numbers"
"""The key in `vars(model)` of the numbers that its quantities were, by their text."""


_SCALES = {
    **{
        name: Fraction(1000) ** power
        for power, name in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
    },
    **{f"{name}i": Fraction(1024) ** power for power, name in enumerate("KMGTPE", 1)},
}
_MAPS_OF_QUANTITIES = {
    ("resources", "limits"),
    ("resources", "requests"),
    ("spec", "capacity"),
    ("spec", "hard"),
    ("spec", "overhead"),
}
_SINGLE_QUANTITIES = {
    ("emptyDir", "sizeLimit"),
    ("resourceFieldRef", "divisor"),
    ("target", "averageValue"),
    ("target", "value"),
}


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


def is_quantity_at(path: tuple[str, ...]) -> bool:
    """Whether a workload or core object has a quantity at this path, which leaves out list indexes.

    It goes by names, so that an operator which writes dicts need not import the models.
    """
    return (
        path[-3:-1] in _MAPS_OF_QUANTITIES
        or path[-2:] in _SINGLE_QUANTITIES
        or (len(path) == 4 and path[:2] == ("spec", "limits"))
    )


def is_same_quantity(one: object, other: object) -> bool:
    """Whether two spellings are one amount, as `0.5` and `500m` are."""
    amount = _amount(one)
    return amount is not None and amount == _amount(other)


def _amount(value: object) -> Fraction | None:
    match = re.fullmatch(PATTERN, str(value))
    # An exponent of many digits would take for ever to work out.
    if match is None or len(match[0]) > 64 or len(suffix := match[3] or "") > 4:
        return None
    scale = _SCALES.get(suffix) or Fraction(10) ** int(suffix[1:])
    return Fraction(match[1]) * scale * (-1 if match[0].lstrip().startswith("-") else 1)
