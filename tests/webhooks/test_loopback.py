"""`rk_run` and `dev` wire webhooks with no setting."""

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import reconcilekit as rk


class Stamp(rk.Webhook[V1ConfigMap]):
    async def mutate(self, obj, request):
        obj.data = {**(obj.data or {}), "stamped": "yes"}

    async def validate(self, obj, request):
        if "bad" in obj.data:
            raise rk.Denied("is bad", field="data.bad")


def config_map(namespace=None, **data):
    return V1ConfigMap(metadata=V1ObjectMeta(generate_name="c-", namespace=namespace), data=data)


async def test_webhooks_hold_from_the_first_write_of_the_block_to_the_last(rk_run, rk_client):
    manager = rk.Manager()
    manager.add_webhook(Stamp())
    for _ in range(5):
        async with rk_run(manager):
            with pytest.raises(rk.ApiError, match="is bad"):
                await rk_client.create(config_map(bad="1"))
            assert (await rk_client.create(config_map())).data == {"stamped": "yes"}
        assert (await rk_client.create(config_map(bad="1"))).data == {"bad": "1"}


async def test_only_the_tests_namespace_is_reviewed(rk_run, rk_client, rk_control_plane):
    manager, other = rk.Manager(), rk_control_plane.create_namespace()
    manager.add_webhook(Stamp())
    async with rk_run(manager):
        assert (await rk_client.create(config_map(other, bad="1"))).data == {"bad": "1"}
    async with rk_run(manager, all_namespaces=True):
        assert (await rk_client.create(config_map(other))).data == {"stamped": "yes"}
