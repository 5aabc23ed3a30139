import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from tests.support.gadgets import Noting, config_map, gadget


def without_bulk(document):
    del document["data"]["bulk"]
    return document


async def test_a_pass_cannot_erase_what_a_transform_left_out(client, namespace, operate):
    async def act(obj, ctx):
        part = ctx.cache.get(V1ConfigMap, "a", namespace=namespace)
        part.data["n"] = "2"
        with pytest.raises(rk.SetupError, match="would erase"):
            await ctx.client.replace(part)
        whole = await ctx.client.get(V1ConfigMap, "a")
        whole.data["n"] = "3"
        await ctx.client.replace(whole)

    await client.create(config_map(namespace, "a", n="1", bulk="x"))
    await client.create(gadget(namespace))
    watch = rk.Watch(V1ConfigMap, to=lambda obj, cache: [], transform=without_bulk)
    async with operate(Noting(act, watches=(watch,))) as manager:
        await manager.wait_settled()
    stored = await client.get(V1ConfigMap, "a", namespace=namespace)
    assert stored.data == {"n": "3", "bulk": "x"}
