"""Compares a status that was sent with what the server stored."""

from collections.abc import Iterator
from typing import Any

import msgspec

_ABSENT: Any = object()


def shows_status(reply: bytes, sent: Any, *, loosely: bool = False) -> bool:
    """Whether the object in `reply` has the status that was sent as a merge patch."""
    return _holds(msgspec.json.decode(reply).get("status"), sent, loosely=loosely)


def _holds(stored: Any, sent: Any, *, loosely: bool = False) -> bool:
    """Whether `stored` shows all of a merge patch. `loosely` allows for the server's defaults."""
    if isinstance(sent, dict):
        fields = stored if isinstance(stored, dict) else {}
        return all(_holds(fields.get(name), one, loosely=loosely) for name, one in sent.items())
    if isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        return all(_holds(*pair, loosely=loosely) for pair in zip(stored, sent, strict=True))
    return bool(stored == sent) or (loosely and sent is None)


def pruned_fields(sent: Any, stored: Any, as_read: Any, warnings: list[str]) -> list[str]:
    """The paths of the status fields that were sent and not stored.

    `as_read` is the stored status as its class reads it. A field that the class fills in with the
    very value that was sent is not lost.
    """

    def walk(path: str, sent: Any, stored: Any, as_read: Any) -> Iterator[str]:
        if isinstance(sent, dict) and (isinstance(stored, dict) or stored is _ABSENT):
            for name, value in sent.items():
                yield from walk(f"{path}.{name}", value, _at(stored, name), _at(as_read, name))
        elif isinstance(sent, list) and isinstance(stored, list):
            for index, item in enumerate(sent):
                yield from walk(f"{path}[{index}]", item, _at(stored, index), _at(as_read, index))
        elif stored is _ABSENT and sent is not None and sent != as_read:
            # Built-in kinds leave out empty values and may reorder lists, so there we need a
            # warning to be sure.
            is_plain = bool(sent) and "[" not in path
            if is_plain or any(f"{path}.".startswith(f"{field}.") for field in unknown):
                yield path

    unknown = [text.removeprefix("unknown field ").strip('"') for text in warnings]
    return list(walk("status", sent, _ABSENT if stored is None else stored, as_read))


def _at(container: Any, step: Any) -> Any:
    try:
        return container[step]
    except (LookupError, TypeError):
        return _ABSENT
