"""The Leases of a shard group, and what each says of its replica."""

from typing import NamedTuple

from reconcilekit.coordination.formats import Heartbeat
from reconcilekit.coordination.leases import Lease
from reconcilekit.coordination.view import View


def table_name(group: str) -> str:
    return f"{group}.shards"


def lease_name(group: str, incarnation: str) -> str:
    """Each incarnation has a Lease of its own, so one that was fenced can never come back."""
    return f"{group}.replica-{incarnation}"


class Member(NamedTuple):
    incarnation: str
    lease: Lease
    heartbeat: Heartbeat | None
    """`None` if it cannot be read. Such a member gets no slots, and is still waited for."""

    @property
    def is_fenced(self) -> bool:
        return not self.lease.holder

    @property
    def is_staying(self) -> bool:
        return bool(self.lease.holder and self.heartbeat and not self.heartbeat.leaving)


def member_of(group: str, lease: Lease) -> Member | None:
    incarnation = lease.name.removeprefix(lease_name(group, ""))
    if incarnation == lease.name:
        return None
    return Member(incarnation, lease, lease.heartbeat)


def find_member(view: View, group: str, incarnation: str) -> Member | None:
    lease = view.leases.get(lease_name(group, incarnation))
    return member_of(group, lease) if lease else None


def members_in(view: View, group: str) -> list[Member]:
    """Oldest first."""
    leases = sorted(view.leases.values(), key=lambda lease: (lease.created, lease.name))
    return [member for lease in leases if (member := member_of(group, lease))]
