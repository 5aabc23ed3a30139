"""The kubernetes-asyncio client that `api_client` hands out."""

import subprocess
import sys

import aiohttp
import attrs
import pytest
from kubernetes_asyncio.client import (
    ApiClient,
    ApiException,
    AuthenticationV1Api,
    CoreV1Api,
    V1ConfigMap,
)

import reconcilekit as rk
from reconcilekit.api.errors import LeaseLost
from tests.api.helpers import cluster_of, config_map, encoded, kubeconfig
from tests.api.relays import tunnel
from tests.support.kubelet import node, pod


async def user_of(api):
    return (await AuthenticationV1Api(api).create_self_subject_review({})).status.user_info


async def echo(api, namespace, **options):
    run = CoreV1Api(api).connect_get_namespaced_pod_exec
    return await run("a", namespace, command=["echo", "hi"], stdout=True, **options)


@pytest.fixture
async def running(client, namespace, tmp_path):
    async with node(client, namespace, tmp_path):
        yield await client.create(pod("a", namespace, nodeName=namespace))


async def test_exec_goes_through_the_proxy_with_a_client_certificate(
    control_plane, namespace, running
):
    certificate, key = control_plane.client_certificate("jo", groups=["system:masters"])
    user = {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)}
    async with tunnel(control_plane) as (url, tunnels):
        config = kubeconfig(cluster_of(control_plane) | {"proxy-url": url}, user)
        async with rk.Client.connect(kubeconfig=config) as client:
            async with client.api_client() as api:
                assert (await user_of(api)).username == "jo"
            async with client.api_client(websocket=True) as api:
                assert await echo(api, namespace) == "echo hi"
                async with await echo(api, namespace, _preload_content=False) as socket:
                    assert await socket.receive_bytes() == b"\x01echo hi"
    assert len(tunnels) == 3


@pytest.mark.parametrize("websocket", [False, True])
async def test_a_rejected_token_is_renewed_by_its_plugin(
    control_plane, namespace, plugin, running, websocket
):
    config = kubeconfig(cluster_of(control_plane), plugin.user)
    plugin.issues(token="expired")
    async with (
        rk.Client.connect(kubeconfig=config) as client,
        client.api_client(websocket=websocket) as api,
    ):
        call = (lambda: echo(api, namespace)) if websocket else (lambda: user_of(api))
        with pytest.raises((ApiException, aiohttp.WSServerHandshakeError)) as rejected:
            await call()
        assert rejected.value.status == 401
        assert "expired" not in repr(rejected.value)
        plugin.issues(token=control_plane.token)
        assert await call()


async def test_impersonation_is_never_dropped(control_plane, namespace, running):
    user = {"token": control_plane.token, "as": "al", "as-groups": ["red", "blue"]}
    async with rk.Client.connect(kubeconfig=kubeconfig(cluster_of(control_plane), user)) as client:
        async with client.api_client() as api:
            who = await user_of(api)
            assert (who.username, who.groups) == ("al", ["red", "blue", "system:authenticated"])
        jo = client.impersonate(user="jo")
        async with jo.api_client(websocket=True) as api:
            with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
                await echo(api, namespace)
            assert refused.value.status == 403
        async with jo.api_client() as api:
            who = await user_of(api)
            assert (who.username, who.groups) == ("jo", ["system:authenticated"])
            async with ApiClient(api.configuration) as copy:
                with pytest.raises(aiohttp.NonHttpUrlClientError):
                    await user_of(copy)
            api.set_default_header("impersonate-group", "system:masters")
            with pytest.raises(rk.SetupError, match="already acts as"):
                await user_of(api)


async def test_the_credentials_go_to_no_other_server(client, proxy):
    async with client.api_client() as api:
        api.configuration.host = proxy.config()["clusters"][0]["cluster"]["server"]
        with pytest.raises(rk.SetupError, match="nothing was sent"):
            await user_of(api)
    assert not proxy.requests


async def test_writes_and_exec_are_not_sent_without_the_lease(client, namespace, running):
    await client.create(config_map("a", namespace))

    def guard():
        raise LeaseLost("lost")

    guarded = rk.Client(attrs.evolve(client._rest, guard=guard))
    async with guarded.api_client() as api, guarded.api_client(websocket=True) as sockets:
        with pytest.raises(LeaseLost):
            await CoreV1Api(api).delete_namespaced_config_map("a", namespace)
        with pytest.raises(LeaseLost):
            await echo(sockets, namespace)
        assert isinstance(
            await CoreV1Api(api).read_namespaced_config_map("a", namespace), V1ConfigMap
        )


async def test_a_reply_with_a_token_is_not_logged(client, control_plane, namespace, caplog):
    caplog.set_level("DEBUG")
    async with client.api_client() as api:
        core = CoreV1Api(api)
        await core.create_namespaced_service_account(namespace, {"metadata": {"name": "a"}})
        reply = await core.create_namespaced_service_account_token("a", namespace, {"spec": {}})
    assert reply.status.token not in caplog.text
    assert control_plane.token not in caplog.text


def test_kubernetes_asyncio_is_imported_only_when_it_is_used():
    code = "import sys, reconcilekit; sys.exit('kubernetes_asyncio' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
