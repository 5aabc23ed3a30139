"""Reads shard groups from their Leases. It needs no operator to be running."""

import datetime

import anyio
import msgspec

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.api.errors import ApiError
from reconcilekit.cli.tables import print_plainly, table, text
from reconcilekit.coordination.formats import (
    Heartbeat,
    Table,
    decode,
    decode_table,
    lease_name,
    table_name,
)
from reconcilekit.coordination.sharding import check_lease_name
from reconcilekit.coordination.transport import GROUP_LABEL, LEASES, STATE_ANNOTATION
from reconcilekit.model.errors import SetupError
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.debug.reports import duration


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


class ShardGroupReport(msgspec.Struct, kw_only=True, rename="camel"):
    """A shard group, and how its slots are spread over its members."""

    name: str
    by: str
    slots: int
    unowned: int
    members: list[MemberReport]


def read_groups(
    *, group: str | None, namespace: str | None, kubeconfig: str | None, context: str | None
) -> list[ShardGroupReport]:
    if group:
        check_lease_name("The shard group", group)

    async def read() -> tuple[str, list[Untyped]]:
        async with Client.connect(kubeconfig=kubeconfig, context=context) as client:
            where = namespace or rest_client_of(client).namespace
            kind = Untyped.of(LEASES.api_version, LEASES.kind)
            return where, await client.list(kind, namespace=where, selector=GROUP_LABEL)

    try:
        where, found = anyio.run(read)
    except ApiError as error:
        raise SetupError(str(error)) from None
    leases = {lease["metadata"]["name"]: lease for lease in found}
    labelled = {lease["metadata"]["labels"][GROUP_LABEL] for lease in found}
    names = sorted(name for name in labelled if table_name(name) in leases)
    if chosen := [name for name in names if group in (None, name)]:
        return [_group(name, leases) for name in chosen]
    others = f"It has: {', '.join(names)}." if names else "Name the operator's with -n."
    raise SetupError(
        f"Namespace {where} has no shard group{f' {group}' if group else ''}. {others}"
    )


def print_groups(groups: list[ShardGroupReport]) -> None:
    for position, group in enumerate(groups):
        title = f"{group.name}: {group.slots} slots by {group.by}, {group.unowned} unowned"
        gap = [text("")] if position else []
        members = table("MEMBER STATE >SLOTS >WANTED >LOAD >HEARTBEAT", map(_row, group.members))
        print_plainly(*gap, text(title, "bold"), members)


def _row(member: MemberReport) -> tuple[object, ...]:
    load, age = f"{member.load:.2f}", f"{duration(member.heartbeat_age)} ago"
    return member.identity, member.state, member.slots, member.wanted, load, age


def _group(name: str, leases: dict[str, Untyped]) -> ShardGroupReport:
    plan = decode_table(_annotation(leases[table_name(name)]), table_name(name))
    prefix = lease_name(name, "")
    members = [
        _member(title.removeprefix(prefix), lease, plan)
        for title, lease in leases.items()
        if title.startswith(prefix)
    ]
    served = sum(member.slots for member in members if member.state in ("live", "leaving"))
    return ShardGroupReport(
        name=name,
        by=plan.key,
        slots=len(plan.holders),
        unowned=len(plan.holders) - served,
        members=sorted(members, key=lambda member: member.identity),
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
