import socket

import pytest
from yarl import URL

from reconcilekit.api.client import Client
from reconcilekit.api.config import Cluster, proxy_for
from reconcilekit.api.errors import Unreachable
from reconcilekit.api.listwatch import watch
from reconcilekit.model.errors import SetupError
from tests.api.helpers import cluster_of, config_map, kubeconfig, username
from tests.api.relays import tunnel


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("api.example.com", "", True),
        ("api.example.com", "*", False),
        ("api.example.com", "other.test, Example.com", False),
        ("api.example.com", ".example.com", False),
        ("api.example.com", "*.example.com", False),
        ("example.com", ".example.com", True),
        ("notexample.com", "example.com", True),
        ("example.com:6443", "example.com:6443", False),
        ("example.com:6443", "example.com:443", True),
        ("192.0.2.1", "192.0.2.0/24", False),
        ("192.0.2.1", "192.0.2.128/25", True),
        ("[2001:db8::1]", "2001:db8::/32", False),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
        ("localhost", "", False),
        ("127.0.0.1", "", False),
    ],
)
def test_no_proxy_exempts_what_it_does_for_kubectl(server, no_proxy, proxied):
    environ = {"https_proxy": "proxy.test:3128", "NO_PROXY": no_proxy}
    chosen = proxy_for(Cluster(server=f"https://{server}"), environ)
    assert chosen == (URL("http://proxy.test:3128") if proxied else None)


def test_a_socks_proxy_is_refused_by_name_without_its_password():
    cluster = Cluster(server="https://example.com", proxy_url="socks5://me:hunter2@proxy.test")
    with pytest.raises(SetupError, match=r"proxy-url.*SOCKS") as raised:
        proxy_for(cluster, {})
    assert "hunter2" not in str(raised.value)


async def test_proxy_url_carries_the_traffic_and_never_sees_the_token(control_plane):
    async with tunnel(control_plane) as (url, requests):
        cluster = cluster_of(control_plane) | {"proxy-url": url}
        config = kubeconfig(cluster, {"token": control_plane.token})
        async with Client.connect(kubeconfig=config) as client:
            assert await username(client) == "admin"
    assert requests[0].startswith("CONNECT 127.0.0.1:")
    assert "Proxy-Authorization" in requests[0]
    assert control_plane.token not in requests[0]


async def test_lists_watches_and_writes_all_take_the_proxy(control_plane, namespace):
    async with tunnel(control_plane) as (url, requests):
        # The server listens elsewhere, so a request that went direct would fail.
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            server = f"https://127.0.0.1:{closed.getsockname()[1]}"
            cluster = cluster_of(control_plane) | {"server": server, "proxy-url": url}
            config = kubeconfig(cluster, {"token": control_plane.token})
            async with Client.connect(kubeconfig=config) as client:
                kind = await client._rest.discovery.resolve("v1", "ConfigMap")
                first = await client.create(config_map("first", namespace))
                version = first["metadata"]["resourceVersion"]
                scope = {"namespace": namespace, "resource_version": version, "timeout_seconds": 60}
                async with watch(client._rest.connection, kind, **scope) as batches:
                    created = await client.create(config_map("a", namespace))
                    assert created in await client.list(type(created), namespace=namespace)
                    assert await anext(batches)
    assert len(requests) == 2


async def test_a_refusing_proxy_is_named_without_its_password(control_plane):
    async with tunnel(control_plane, status=407) as (url, _):
        config = kubeconfig(cluster_of(control_plane) | {"proxy-url": url}, {})
        async with Client.connect(kubeconfig=config) as client:
            with pytest.raises(Unreachable, match="the proxy answered 407") as raised:
                await username(client)
    assert "hunter2" not in str(raised.value)
