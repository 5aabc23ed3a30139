"""What is stored in the cluster: the Leases' names, their annotations' JSON, and the slot hash.

Each JSON format carries its version as `v`.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from reconcilekit.model.errors import SetupError

VERSION = 1
NOBODY = ""

# Of the 256 KiB that the annotations of a Lease may take.
_MOST_WATERMARK_BYTES = 64 * 1024

T = TypeVar("T")
_Position = Annotated[int, msgspec.Meta(ge=0)]
HASH_NAME = "blake2b-64"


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
    """Counts the times that slots were freed without watermarks."""
    watermarks: dict[str, int] = {}
    members: dict[str, str] = {}
    """The identity of each incarnation that the present plan was made for."""
    longest_duration: int = 0
    """Of any holder's Lease, for when that has been deleted."""
    departures: dict[str, int] = {}
    """How many short stays in a row each identity has had."""


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    """What a member of a shard group says about itself each time that it renews its Lease."""

    v: int = VERSION
    identity: str
    scope: str = ""
    """A digest of its controllers, namespaces and selectors, which all members should share."""
    up: int = 0
    """Seconds since it joined."""
    table: str = ""
    """The UID of the table that it goes by. It holds nothing from any other."""
    loaded: int = -1
    """The epoch whose objects it has in its cache."""
    leaving: bool = False
    loads: dict[int, float] = {}
    """For each slot that it has held for long enough, the average number of busy workers."""


class StepDownRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What a leader leaves behind when it steps down."""

    v: int = VERSION
    transitions: int
    watermarks: dict[str, int] = msgspec.field(name="marks")


class _StoredTable(msgspec.Struct, kw_only=True):
    """A `Table` as it is stored."""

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
    watermarks: dict[str, int] = msgspec.field(name="marks")
    members: dict[str, str]
    longest_duration: int = msgspec.field(name="longestDuration")
    departures: dict[str, int]


class _Versioned(msgspec.Struct):
    """Just the version of a stored format."""

    v: int


def encode(annotation: Heartbeat | StepDownRecord) -> str:
    return msgspec.json.encode(annotation).decode()


def can_store(watermarks: Mapping[str, int]) -> bool:
    return len(msgspec.json.encode(watermarks)) <= _MOST_WATERMARK_BYTES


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


def decode_table(annotation: str, lease_name: str) -> Table:
    try:
        version = msgspec.json.decode(annotation, type=_Versioned).v
        if version != VERSION:
            raise SetupError(
                f"The shard table in Lease {lease_name} has format {version}, and this release "
                f"reads format {VERSION}. Run the release that wrote it, or a later one."
            )
        fields = msgspec.structs.asdict(msgspec.json.decode(annotation, type=_StoredTable))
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


def decode(annotation: str, cls: type[T]) -> T | None:
    """A heartbeat or a step-down record, or `None` if it is unreadable or of another version."""
    try:
        is_known = msgspec.json.decode(annotation, type=_Versioned).v == VERSION
        return msgspec.json.decode(annotation, type=cls) if is_known else None
    except (msgspec.MsgspecError, RecursionError):
        return None


def slot_of(key: str, slots: int) -> int:
    """Hashes a shard key to its slot. Changing this would move every object."""
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) % slots


def table_name(group: str) -> str:
    return f"{group}.shards"


def lease_name(group: str, incarnation: str) -> str:
    """Each incarnation has a Lease of its own, so one that was fenced can never come back."""
    return f"{group}.replica-{incarnation}"
