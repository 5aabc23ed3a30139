import asyncio
import collections

from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit import concurrency
from reconcilekit.cache.relist import Relister
from reconcilekit.cache.store import Store
from tests.api.helpers import config_map


async def test_other_tasks_run_while_a_list_is_read_stored_and_announced(
    client, namespace, monkeypatch
):
    """Counts the objects that each stage handles within one turn of the event loop."""
    monkeypatch.setattr(concurrency, "TURN_SECONDS", 0)
    monkeypatch.setattr(concurrency, "ITEMS_BETWEEN_LOOKS", 4)
    for number in range(20):
        await client.create(config_map(f"n{number}", namespace))
    total, in_this_turn, most = (collections.Counter() for _ in range(3))

    def count(stage):
        total[stage] += 1
        in_this_turn[stage] += 1
        most[stage] = max(most[stage], in_this_turn[stage])
        asyncio.get_running_loop().call_soon(in_this_turn.clear)

    def counting(stage, method):
        return lambda *args: (count(stage), method(*args))[1]

    monkeypatch.setattr(Relister, "add", counting("read", Relister.add))
    monkeypatch.setattr(Store, "apply_listed", counting("stored", Store.apply_listed))
    informer = rk.Informer(client, V1ConfigMap, namespaces=[namespace])
    informer.subscribe(lambda _: count("announced"))
    async with informer:
        assert total == dict.fromkeys(("read", "stored", "announced"), 20)
        assert most == dict.fromkeys(total, 4)
