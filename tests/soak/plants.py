"""Bugs to give each replica, to show that the soak finds them. Each takes home's reconciler."""

import asyncio
import os
import socket
import time

import reconcilekit as rk
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.runtime.fleet import member_objects
from reconcilekit.runtime.fleet.passes import FleetPass
from reconcilekit.runtime.fleet.shared import FleetDeps
from tests.soak.checks import COPY

_SECONDS_BETWEEN_DROPS = 10
_leaked = []


def dropped_delete(_):
    """Now and then loses the event of a child's deletion."""
    _drop_some(
        lambda informer, event, old, _: (
            (informer.kind, event) == ("ConfigMap", "DELETED") and not old.key.name.startswith(COPY)
        )
    )


def dropped_copy_delete(_):
    """Now and then loses the event of a copy's deletion."""
    _drop_some(lambda _, event, old, __: event == "DELETED" and old.key.name.startswith(COPY))


def unpruned_copy(_):
    async def prune(*_):
        return None

    FleetPass.prune = prune


def lost_in_outage(_):
    """A member's work is dropped while it is down, where it should wait."""
    member_objects.MemberObjects.park = lambda *_: None


def split_members(_):
    """Each replica takes every member's objects for its own."""
    FleetDeps.slot_of = lambda *_: None
    member_objects._MemberSlots.slot_of = lambda slots, _: min(slots._member.fresh, default=0)


def dropped_edit(_):
    """Now and then loses the event of an object's edit."""
    _drop_some(
        lambda _, event, old, new: (
            event == "MODIFIED" and new.generation > old.generation and not new.deleting
        )
    )


def skipped_cleanup(keeper):
    async def finalize(*_):
        return None

    keeper.finalize = finalize


def stuck_finalizer(keeper):
    async def finalize(*_):
        return rk.Requeue(after=3600)

    keeper.finalize = finalize


def split_group(_):
    """Each process has a group to itself, and so takes every object."""
    os.environ["RECONCILEKIT_SHARD_GROUP"] = f"alone-{os.getpid()}"


def crash(keeper):
    """Each replica's first process ends at its first deletion."""

    async def finalize(*_):
        os._exit(70)

    if os.environ["JOURNAL"].endswith("-0.jsonl"):
        keeper.finalize = finalize


def leaks(keeper):
    """Loses a task, a socket and some memory with each deletion."""
    finalize = keeper.finalize

    async def finalize_and_leak(*args):
        waiting = asyncio.create_task(asyncio.Event().wait())
        _leaked.append((waiting, socket.socket(), [os.urandom(100) for _ in range(2000)]))
        await finalize(*args)

    keeper.finalize = finalize_and_leak


def _drop_some(is_wanted):
    apply_event, not_before = SharedInformer.apply_event, 0

    def apply_or_drop(informer, data, event, *rest):
        nonlocal not_before
        new, now = informer.parse(data), time.monotonic()
        old = informer.store.get(new.key)
        if old and now > not_before and is_wanted(informer, event, old, new):
            not_before = now + _SECONDS_BETWEEN_DROPS
            return new.resource_version
        return apply_event(informer, data, event, *rest)

    SharedInformer.apply_event = apply_or_drop


PLANTS = {
    plant.__name__.replace("_", "-"): plant
    for plant in (
        dropped_delete,
        dropped_copy_delete,
        unpruned_copy,
        lost_in_outage,
        split_members,
        dropped_edit,
        skipped_cleanup,
        stuck_finalizer,
        split_group,
        crash,
        leaks,
    )
}
