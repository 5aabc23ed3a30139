"""Values that remember how they were spelled, so that another project's object stays as it is."""

from datetime import datetime
from typing import Any, SupportsIndex


class SpelledTime(datetime):
    """A time that was not in UTC, or had other decimals than we write.

    One that is computed from it has no `text`.
    """

    text: str | None = None
    field: str | None = None
    """Where it was read, if times of that name are otherwise written with six decimals."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # A datetime's own leaves the attributes out of a copy.
        return (*super().__reduce_ex__(protocol)[:2], vars(self))


class AbsentMessage(str):
    """The empty message of a condition that had none. Any other is written."""

    __slots__ = ()


class EmptyReason(str):
    """The empty reason of a condition that had one. Any other is left out."""

    __slots__ = ()
