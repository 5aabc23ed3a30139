"""The server refuses a MicroTime without six decimals, and Python leaves out those that are 0."""

import datetime

from kubernetes_asyncio.client import V1Lease

from reconcilekit.coordination.leases import CompareAndSwap, Create, Edit
from reconcilekit.coordination.transport import Transport
from reconcilekit.model import metadata

NOON = datetime.datetime(2030, 1, 2, 12, tzinfo=datetime.UTC)


class Stopped(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return NOON


async def test_a_lease_is_taken_and_renewed_on_a_whole_second(client, namespace, monkeypatch):
    monkeypatch.setattr(metadata, "datetime", Stopped)
    transport = Transport(client._rest, namespace, name="one", is_group=False, timeout=30)
    taken = await transport.send(Create("one", Edit(holder="a", duration=15, acquire=True)))
    await transport.send(CompareAndSwap(taken, Edit(renew=True)))

    spec = (await client.get(V1Lease, "one", namespace=namespace)).spec
    assert (spec.acquire_time, spec.renew_time) == (NOON, NOON)
