"""Quantities such as `500m` and `1Gi`. In a model they are text, and on the wire also numbers."""

import functools
import math
import re
from fractions import Fraction
from typing import Any, TypeAlias, overload

# The spaces are for Go, which trims a quantity before it parses it.
PATTERN = r"^ *[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$"
NUMBERS = "quantities read as numbers"
"""The key in `vars(model)` of the numbers that its quantities were, by their text."""


_MOST_CHARACTERS = 64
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
    """An amount such as `500m` or `1.5Gi`. It is exact, and is written as it was spelled.

    It compares, adds and subtracts with other quantities, numbers and text, and is equal to
    quantities and numbers of the same amount. `int` rounds up, as Go's `Value` does.
    """

    __slots__ = ("_amount", "_spelling")

    def __init__(self, value: "QuantityLike", /) -> None:
        spelling = spelling_of(value) if isinstance(value, Quantity) else value
        if isinstance(spelling, bool) or not isinstance(spelling, str | int | float):
            raise TypeError(f"A quantity is text or a number, not a {type(value).__name__}.")
        if (amount := _amount(spelling)) is None:
            raise ValueError(f"{value!r} is not a quantity. Write it like 2, '500m' or '1.5Gi'.")
        self._amount: Fraction = amount
        # A CRD takes an integer or text, and no other number.
        self._spelling: str | int = _spelled(amount) if isinstance(spelling, float) else spelling

    def __str__(self) -> str:
        return str(self._spelling)

    def __repr__(self) -> str:
        return f"Quantity({self._spelling!r})"

    def __int__(self) -> int:
        return _rounded_up(self._amount)

    def __float__(self) -> float:
        return float(self._amount)

    def __bool__(self) -> bool:
        return bool(self._amount)

    def __hash__(self) -> int:
        return hash(self._amount)

    def __eq__(self, other: object) -> bool:
        return self._amount == (other._amount if isinstance(other, Quantity) else other)

    def __lt__(self, other: "QuantityLike") -> bool:
        return self._amount < Quantity(other)._amount

    def __le__(self, other: "QuantityLike") -> bool:
        return self._amount <= Quantity(other)._amount

    def __gt__(self, other: "QuantityLike") -> bool:
        return self._amount > Quantity(other)._amount

    def __ge__(self, other: "QuantityLike") -> bool:
        return self._amount >= Quantity(other)._amount

    def __add__(self, other: "QuantityLike") -> "Quantity":
        other = Quantity(other)
        return (self or other)._with(self._amount + other._amount)

    __radd__ = __add__

    def __sub__(self, other: "QuantityLike") -> "Quantity":
        return self + -Quantity(other)

    def __rsub__(self, other: "QuantityLike") -> "Quantity":
        return -self + other

    def __neg__(self) -> "Quantity":
        return self._with(-self._amount)

    def __mul__(self, factor: float) -> "Quantity":
        return self._with(self._amount * _exactly(factor))

    __rmul__ = __mul__

    @overload
    def __truediv__(self, divisor: "Quantity") -> float: ...
    @overload
    def __truediv__(self, divisor: float) -> "Quantity": ...
    def __truediv__(self, divisor: "Quantity | float") -> "Quantity | float":
        if isinstance(divisor, Quantity):
            return float(self._amount / divisor._amount)
        return self._with(self._amount / _exactly(divisor))

    def _with(self, amount: Fraction) -> "Quantity":
        return Quantity(_spelled(amount, is_binary=str(self).rstrip().endswith("i")))


QuantityLike: TypeAlias = Quantity | str | int | float


def spelling_of(quantity: Quantity) -> str | int:
    return quantity._spelling  # noqa: SLF001


def _exactly(factor: object) -> Fraction:
    """0.1 is a tenth, as it was typed."""
    if not isinstance(factor, int | float):
        raise TypeError(f"A quantity is scaled by a number, not by a {type(factor).__name__}.")
    return Fraction(str(factor + 0))


def _spelled(amount: Fraction, *, is_binary: bool = False) -> str:
    """With the largest suffix that leaves a whole number. The finest is a nano."""
    amount = _rounded_up(amount / _SCALES["n"]) * _SCALES["n"]
    decimal = [name for name in _SCALES if not name.endswith("i")]
    binary = [name for name in _SCALES if name.endswith("i")] if is_binary else []
    fitting = (name for name in (*binary[::-1], *decimal[::-1]) if not amount % _SCALES[name])
    suffix = next(fitting) if amount else ""
    return f"{amount / _SCALES[suffix]}{suffix}"


def _rounded_up(amount: Fraction) -> int:
    """Away from zero."""
    return math.ceil(amount) if amount > 0 else math.floor(amount)


class QuantityText:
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
    texts = str(one), str(other)
    return max(map(len, texts)) <= _MOST_CHARACTERS and _are_same_amount(*texts)


# Each pass compares the same few spellings, and fractions are slow.
@functools.lru_cache(maxsize=512)
def _are_same_amount(one: str, other: str) -> bool:
    amount = _amount(one)
    return amount is not None and amount == _amount(other)


def _amount(value: object) -> Fraction | None:
    match = re.fullmatch(PATTERN, str(value))
    # An exponent of many digits would take for ever to work out.
    if match is None or len(match[0]) > _MOST_CHARACTERS or len(suffix := match[3] or "") > 4:
        return None
    scale = _SCALES.get(suffix) or Fraction(10) ** int(suffix[1:])
    return Fraction(match[1]) * scale * (-1 if match[0].lstrip().startswith("-") else 1)
