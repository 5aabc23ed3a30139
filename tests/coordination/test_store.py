"""The simulation's Leases answer as the API server's do."""

import attrs

from reconcilekit.coordination.leases import (
    CompareAndSwap,
    Create,
    Delete,
    Edit,
    Failure,
    Get,
    Lease,
    ListAll,
)
from reconcilekit.coordination.transport import Transport
from tests.coordination.simulation.store import Store


def requests():
    edit = Edit(holder="a", duration=15, transitions=0, annotation="one", acquire=True, renew=True)
    yield Get("lease")
    first = yield Create("lease", edit)
    yield Create("lease", edit)
    renewed = yield CompareAndSwap(first, Edit(renew=True))
    yield CompareAndSwap(first, Edit(holder="b"))
    yield Delete(first)
    fenced = yield CompareAndSwap(renewed, Edit(holder="", annotation=""))
    yield CompareAndSwap(renewed, Edit(renew=True))
    yield ListAll()
    yield Delete(fenced)
    yield Delete(fenced)
    yield CompareAndSwap(fenced, Edit(renew=True))
    yield ListAll()
    yield Create("lease", Edit(annotation="two"))
    yield CompareAndSwap(fenced, Edit(renew=True))
    yield Delete(fenced)
    yield Get("lease")


async def replies_of(send):
    script, replies = requests(), [None]
    while True:
        try:
            request = script.send(replies[-1])
        except StopIteration:
            return list(map(comparable, replies[1:]))
        reply = await send(request)
        is_missed_swap = isinstance(request, CompareAndSwap) and reply is Failure.ABSENT
        replies.append(Failure.CONFLICT if is_missed_swap else reply)  # They mean the same.


def comparable(reply):
    if isinstance(reply, list):
        return list(map(comparable, reply))
    return attrs.evolve(reply, uid="", version=0, created="") if isinstance(reply, Lease) else reply


async def test_the_same_requests_get_the_same_replies(client, namespace):
    store = Store(lambda: 0, lambda: None)

    async def simulate(request):
        return store.handle(request)

    transport = Transport(client._rest, namespace, name="group", is_group=True, timeout=30)
    assert await replies_of(simulate) == await replies_of(transport.send)
