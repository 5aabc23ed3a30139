"""Reads shard groups from their Leases. It needs no operator to be running."""

import datetime
from collections.abc import Sequence

import anyio
import msgspec

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.api.errors import ApiError
from reconcilekit.cli.tables import print_plainly, table, text
from reconcilekit.coordination.formats import (
    HASH_NAME,
    Heartbeat,
    Table,
    decode,
    decode_table,
    lease_name,
    slot_of,
    table_name,
)
from reconcilekit.coordination.sharding import check_lease_name
from reconcilekit.coordination.transport import GROUP_LABEL, LEASES, STATE_ANNOTATION
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.debug.reports import duration
from reconcilekit.runtime.fleet.base import Fleet

_BY_CLUSTER = "cluster"
_SERVING = ("live", "leaving")


class MemberReport(msgspec.Struct, kw_only=True, rename="camel"):
    """One replica of a shard group, as its Lease and the shard table show it."""

    identity: str
    state: str
    slots: int
    wanted: int
    load: float
    """The average number of busy workers."""
    heartbeat_age: float
    """By our clock against the replica's, so skew shows in it."""
    clusters: list[str] | None = None
    """Those of the fleet that it holds, if the fleet's Secrets were read."""


class KeyReport(msgspec.Struct, kw_only=True, rename="camel"):
    """Where one shard key is served. In a group that shards by cluster, it is a cluster's name."""

    key: str
    slot: int
    holder: str | None
    """`None` while the slot is unowned."""
    wanted: str | None


class ShardGroupReport(msgspec.Struct, kw_only=True, rename="camel"):
    """A shard group, and how its slots are spread over its members."""

    name: str
    by: str
    slots: int
    unowned: int
    members: list[MemberReport]
    keys: list[KeyReport] = msgspec.field(default_factory=list)


def read_groups(
    *,
    group: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    keys: Sequence[str] = (),
    clusters: Sequence[str] = (),
    fleet_namespace: str | None = None,
    fleet_selector: str | None = None,
) -> list[ShardGroupReport]:
    if group:
        check_lease_name("The shard group", group)
    if fleet_selector and not fleet_namespace:
        raise SetupError("--fleet-selector chooses among Secrets. Give --fleet-namespace too.")
    fleet = Fleet(namespace=fleet_namespace, selector=fleet_selector) if fleet_namespace else None

    async def read() -> tuple[str, list[Untyped], list[str] | None]:
        async with Client.connect(kubeconfig=kubeconfig, context=context) as client:
            where = namespace or rest_client_of(client).namespace
            kind = Untyped.of(LEASES.api_version, LEASES.kind)
            found = await client.list(kind, namespace=where, selector=GROUP_LABEL)
            return where, found, await _clusters_of(fleet, client) if fleet else None

    try:
        where, found, listed = anyio.run(read)
    except ApiError as error:
        raise SetupError(str(error)) from None
    leases = {lease["metadata"]["name"]: lease for lease in found}
    labelled = {lease["metadata"]["labels"][GROUP_LABEL] for lease in found}
    names = sorted(name for name in labelled if table_name(name) in leases)
    if chosen := [name for name in names if group in (None, name)]:
        groups = [_group(name, leases, keys, clusters, listed) for name in chosen]
        if (clusters or fleet) and all(one.by != _BY_CLUSTER for one in groups):
            raise SetupError(
                f"Shard group {groups[0].name} is by {groups[0].by}, so no one replica holds a "
                "cluster. Ask about a shard key with --key, or run `reconcilekit clusters`."
            )
        return groups
    others = f"It has: {', '.join(names)}." if names else "Name the operator's with -n."
    raise SetupError(
        f"Namespace {where} has no shard group{f' {group}' if group else ''}. {others}"
    )


def print_groups(groups: list[ShardGroupReport]) -> None:
    for position, group in enumerate(groups):
        title = f"{group.name}: {group.slots} slots by {group.by}, {group.unowned} unowned"
        gap = [text("")] if position else []
        is_counted = any(member.clusters is not None for member in group.members)
        members = table(
            "MEMBER STATE >SLOTS >WANTED >CLUSTERS >LOAD >HEARTBEAT",
            map(_row, group.members),
            without="" if is_counted else ">CLUSTERS",
        )
        print_plainly(*gap, text(title, "bold"), members)
        if group.keys:
            headers = f"{'CLUSTER' if group.by == _BY_CLUSTER else 'KEY'} >SLOT HOLDER MOVING_TO"
            rows = list(map(_key_row, group.keys))
            unused = "" if any(row[-1] for row in rows) else "MOVING_TO"
            print_plainly(text(""), table(headers, rows, without=unused))
        elif group.by == _BY_CLUSTER and not is_counted:
            hint = "For the holders of clusters, add --fleet-namespace or --cluster."
            print_plainly(text(""), text(hint))


async def _clusters_of(fleet: Fleet, client: Client) -> list[str]:
    """The Leases know only slots, so the names come from where the operator reads them."""
    from reconcilekit.runtime.fleet.secret_formats import SELECTORS, listing_in

    kind, names = Untyped.of("v1", "Secret"), set()
    for labels in SELECTORS:
        selector = str(Selector.parse(labels) & Selector.parse(fleet.selector))
        for secret in await client.list(kind, namespace=fleet.namespace, selector=selector):
            if listing := listing_in(msgspec.json.encode(secret), fleet):
                names.add(listing.name)
    return sorted(names)


def _row(member: MemberReport) -> tuple[object, ...]:
    load, age = f"{member.load:.2f}", f"{duration(member.heartbeat_age)} ago"
    clusters = len(member.clusters or ())
    return member.identity, member.state, member.slots, member.wanted, clusters, load, age


def _key_row(key: KeyReport) -> tuple[object, ...]:
    moving_to = key.wanted if key.wanted and key.wanted != key.holder else ""
    return key.key or '""', key.slot, key.holder or "(nobody)", moving_to


def _group(
    name: str,
    leases: dict[str, Untyped],
    keys: Sequence[str],
    clusters: Sequence[str],
    listed: list[str] | None,
) -> ShardGroupReport:
    """`keys` and `clusters` were asked about, and `listed` is the whole fleet."""
    plan = decode_table(_annotation(leases[table_name(name)]), table_name(name))
    prefix = lease_name(name, "")
    members = {
        title.removeprefix(prefix): _member(title.removeprefix(prefix), lease, plan)
        for title, lease in leases.items()
        if title.startswith(prefix)
    }
    served = sum(member.slots for member in members.values() if member.state in _SERVING)
    asked = dict.fromkeys([*keys, *(clusters if plan.key == _BY_CLUSTER else ())])
    found = [_key(key, plan, members) for key in asked]
    if listed is not None and plan.key == _BY_CLUSTER:
        fleet = [_key(cluster, plan, members) for cluster in listed]
        for incarnation, member in members.items():
            member.clusters = [one.key for one in fleet if plan.holders[one.slot] == incarnation]
        found = found or sorted(fleet, key=lambda one: one.holder or "")
    return ShardGroupReport(
        name=name,
        by=plan.key,
        slots=len(plan.holders),
        unowned=len(plan.holders) - served,
        members=sorted(members.values(), key=lambda member: member.identity),
        keys=found,
    )


def _key(key: str, plan: Table, members: dict[str, MemberReport]) -> KeyReport:
    if plan.hash != HASH_NAME or not plan.holders:
        raise SetupError("This release cannot find a key in that shard table. Use the operator's.")
    slot = slot_of(key, len(plan.holders))
    holder, wanted = members.get(plan.holders[slot]), members.get(plan.wanted[slot])
    return KeyReport(
        key=key,
        slot=slot,
        holder=holder.identity if holder and holder.state in _SERVING else None,
        wanted=wanted.identity if wanted else None,
    )


def _member(incarnation: str, lease: Untyped, plan: Table) -> MemberReport:
    spec, heartbeat = lease["spec"], decode(_annotation(lease), Heartbeat)
    renewed = datetime.datetime.fromisoformat(
        spec.get("renewTime") or lease["metadata"]["creationTimestamp"]
    )
    age = max(0.0, (datetime.datetime.now(datetime.UTC) - renewed).total_seconds())
    if not spec.get("holderIdentity"):
        state = "fenced"
    elif age > spec.get("leaseDurationSeconds", 0):
        state = "overdue"
    else:
        state = "leaving" if heartbeat and heartbeat.leaving else "live"
    return MemberReport(
        identity=heartbeat.identity if heartbeat else incarnation,
        state=state,
        slots=plan.holders.count(incarnation),
        wanted=plan.wanted.count(incarnation),
        load=sum(heartbeat.loads.values()) if heartbeat else 0.0,
        heartbeat_age=age,
    )


def _annotation(lease: Untyped) -> str:
    return str(lease["metadata"].get("annotations", {}).get(STATE_ANNOTATION, ""))
