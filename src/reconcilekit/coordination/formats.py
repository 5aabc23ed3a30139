"""The JSON that is stored in a Lease's annotation. Each format carries its version as `v`."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from reconcilekit.model.errors import SetupError

VERSION = 1
NOBODY = ""

# Of the 256 KiB that the annotations of a Lease may take.
_MOST_MARK_BYTES = 64 * 1024

T = TypeVar("T")
_Position = Annotated[int, msgspec.Meta(ge=0)]


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """Who should hold each slot, and who does. Replicas are named by their incarnation."""

    hash: str
    key: str
    wanted: tuple[str, ...]
    holders: tuple[str, ...]
    is_open: bool = False
    """A new table allows no claim until nobody can be acting on an earlier one."""
    epoch: int = 0
    """Counts the changes of `wanted`."""
    takeovers: int = 0
    """Counts the times that slots were freed without marks."""
    marks: dict[str, int] = {}
    members: dict[str, str] = {}
    """The identity of each incarnation that the present plan was made for."""
    longest_duration: int = 0
    """Of any holder's Lease, for when that has been deleted."""
    departures: dict[str, int] = {}
    """How many short stays in a row each identity has had."""


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    v: int = VERSION
    identity: str
    scope: str = ""
    up: int = 0
    """Seconds since it joined."""
    table: str = ""
    """The UID of the table that it goes by. It holds nothing from any other."""
    loaded: int = -1
    """The epoch whose objects it has in its cache."""
    leaving: bool = False
    loads: dict[int, float] = {}
    """For each slot that it has held for long enough, the average number of busy workers."""


class Parting(msgspec.Struct, frozen=True, kw_only=True):
    """What a leader leaves behind when it steps down."""

    v: int = VERSION
    transitions: int
    marks: dict[str, int]


class _StoredTable(msgspec.Struct, kw_only=True):
    v: int
    slots: int
    hash: str
    key: str
    names: list[str]
    wanted: list[_Position]
    holders: list[_Position]
    is_open: bool = msgspec.field(name="open")
    epoch: int
    takeovers: int
    marks: dict[str, int]
    members: dict[str, str]
    longest_duration: int = msgspec.field(name="longestDuration")
    departures: dict[str, int]


class _Versioned(msgspec.Struct):
    v: int


def encode(note: Heartbeat | Parting) -> str:
    return msgspec.json.encode(note).decode()


def can_store(marks: Mapping[str, int]) -> bool:
    return len(msgspec.json.encode(marks)) <= _MOST_MARK_BYTES


def encode_table(table: Table) -> str:
    """Slots refer to `names` by position, which keeps 1,024 of them to about 5 KB."""
    names = sorted({NOBODY, *table.wanted, *table.holders})
    position = {name: at for at, name in enumerate(names)}
    fields: dict[str, Any] = msgspec.structs.asdict(table) | {
        "wanted": [position[name] for name in table.wanted],
        "holders": [position[name] for name in table.holders],
    }
    stored = _StoredTable(v=VERSION, slots=len(table.wanted), names=names, **fields)
    return msgspec.json.encode(stored).decode()


def decode_table(note: str, lease_name: str) -> Table:
    try:
        version = msgspec.json.decode(note, type=_Versioned).v
        if version != VERSION:
            raise SetupError(
                f"The shard table in Lease {lease_name} has format {version}, and this release "
                f"reads format {VERSION}. Run the release that wrote it, or a later one."
            )
        fields = msgspec.structs.asdict(msgspec.json.decode(note, type=_StoredTable))
        names, slots = fields.pop("names"), fields.pop("slots")
        for column in ("wanted", "holders"):
            fields[column] = tuple(names[at] for at in fields[column])
        if slots == len(fields["wanted"]) == len(fields["holders"]):
            del fields["v"]
            return Table(**fields)
    except (msgspec.MsgspecError, IndexError, RecursionError):
        pass
    raise SetupError(
        f"Lease {lease_name} does not hold a shard table that can be read. "
        "Delete it, and the replicas will make a new one; or choose another shard group."
    )


def decode_heartbeat(note: str) -> Heartbeat | None:
    return _decode(note, Heartbeat)


def decode_parting(note: str) -> Parting | None:
    return _decode(note, Parting)


def _decode(note: str, cls: type[T]) -> T | None:
    try:
        is_known = msgspec.json.decode(note, type=_Versioned).v == VERSION
        return msgspec.json.decode(note, type=cls) if is_known else None
    except (msgspec.MsgspecError, RecursionError):
        return None
