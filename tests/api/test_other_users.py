"""What an operator needs to work for users whom it does not trust."""

import pytest

import reconcilekit as rk
from tests.support.gadgets import config_map, running
from tests.support.rbac import grant, rule

ConfigMap = rk.Untyped.of("v1", "ConfigMap")


async def test_an_impersonated_user_has_its_own_rights_and_shares_discovery(
    client, proxy, namespace
):
    await grant(
        client, (namespace, "reader"), [rule("", "configmaps", ["get"])], namespace=namespace
    )
    # These groups must not carry over to the impersonated user.
    kubeconfig = proxy.config(**{"as": "admin", "as-groups": ["system:masters"]})
    async with rk.Client.connect(kubeconfig=kubeconfig) as own:
        await own.create(config_map(namespace, colour="red"))
        reader = own.impersonate(user=f"system:serviceaccount:{namespace}:reader")

        assert (await reader.get(ConfigMap, "one", namespace=namespace))["data"] == {
            "colour": "red"
        }
        with pytest.raises(rk.Forbidden, match="reader"):
            await reader.delete(ConfigMap, "one", namespace=namespace)
        await own.delete(ConfigMap, "one", namespace=namespace)
    assert len(proxy.seen(where=lambda request: request.path == "/api/v1")) == 1


async def test_an_impersonated_read_is_not_answered_from_the_cache(
    client, control_plane, namespace
):
    class Reading(rk.Reconciler[ConfigMap]):
        async def reconcile(self, obj, ctx):
            await ctx.client.impersonate(user="nobody").get(ConfigMap, "one")

    await client.create(config_map(namespace))
    manager = rk.Manager(kubeconfig=control_plane.kubeconfig, namespaces=[namespace])
    manager.add(Reading(), backoff=rk.Backoff(first=0.01, cap=0.01))
    async with running(manager):
        await manager.wait_settled()
        assert '"nobody" cannot get' in manager.failures()["configmap", rk.Key(namespace, "one")]


@pytest.mark.parametrize("user", ["", " ", "a\nb", None])
async def test_a_name_that_would_impersonate_nobody_is_refused(client, user):
    with pytest.raises(rk.SetupError, match="Cannot impersonate"):
        client.impersonate(user=user)


async def test_scopes_are_known_and_unserved_kinds_leave_nothing_behind(client):
    assert await client.is_namespaced(api_version="v1", kind="ConfigMap")
    assert not await client.is_namespaced(api_version="v1", kind="Namespace")
    with pytest.raises(rk.KindNotServed):
        await client.is_namespaced(api_version="unknown.example.com/v1", kind="Thing")
    assert list(client._rest.discovery._known) == ["v1"]
    assert not client._rest.discovery._locks


async def test_a_refusal_names_the_fields_apart_from_their_values(client, namespace):
    with pytest.raises(rk.Invalid) as refusal:
        await client.create(config_map(namespace, labels={"a": "not a label"}))
    assert refusal.value.fields == ("metadata.labels",)


async def test_a_reply_over_the_limit_is_refused(client, control_plane, namespace):
    await client.create(config_map(namespace, "small"))
    await client.create(config_map(namespace, "large", text="x" * 500_000))
    kubeconfig = control_plane.kubeconfig
    async with rk.Client.connect(kubeconfig=kubeconfig, max_reply_bytes=100_000) as bounded:
        with pytest.raises(rk.Unreachable, match="larger than 100000 bytes"):
            await bounded.get(ConfigMap, "large", namespace=namespace)
        assert await bounded.get(ConfigMap, "small", namespace=namespace)
