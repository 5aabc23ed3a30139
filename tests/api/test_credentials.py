import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from reconcilekit.api.client import Client
from reconcilekit.api.errors import Unauthorized, Unreachable
from reconcilekit.api.listwatch import watch
from reconcilekit.testing.certificates import Authority
from tests.api.helpers import (
    cluster_of,
    config_map,
    encoded,
    kubeconfig,
    user_info,
    username,
    write_json,
)
from tests.support.waiting import eventually


@pytest.fixture
def connect(control_plane):
    def connect(user, **cluster):
        return Client.connect(kubeconfig=kubeconfig(cluster_of(control_plane) | cluster, user))

    return connect


async def becomes(client, name):
    async def check():
        return await username(client) == name

    await eventually(check)


async def test_a_wrong_token_is_unauthorized_and_not_shown(connect):
    async with connect({"token": "hunter2"}) as client:
        with pytest.raises(Unauthorized, match="Log in again") as raised:
            await username(client)
    assert "hunter2" not in repr(raised.value)


async def test_a_rejected_token_file_is_read_again_for_all_requests_in_flight(
    connect, control_plane, tmp_path
):
    token = tmp_path / "token"
    token.write_text("revoked")
    async with connect({"tokenFile": str(token)}) as client:
        token.write_text(control_plane.token + "\n")
        requests = [client._rest.connection.request("GET", "/api") for _ in range(50)]
        assert all(await asyncio.gather(*requests))


async def test_an_inline_client_certificate_is_presented(connect, control_plane):
    certificate, key = map(encoded, control_plane.client_certificate("ada"))
    async with connect({"client-certificate-data": certificate, "client-key-data": key}) as client:
        assert await username(client) == "ada"


async def test_certificate_files_rotate_even_one_after_the_other(
    control_plane, tmp_path, monkeypatch
):
    monkeypatch.setattr("reconcilekit.api.credentials._RECHECK_SECONDS", 0)
    old, new = map(control_plane.client_certificate, ("ada", "grace"))
    (tmp_path / "tls.crt").write_text(old[0])
    (tmp_path / "tls.key").write_text(old[1])
    user = {"client-certificate": "tls.crt", "client-key": "tls.key"}
    path = write_json(tmp_path / "config", kubeconfig(cluster_of(control_plane), user))

    async with Client.connect(kubeconfig=path) as client:
        assert await username(client) == "ada"
        (tmp_path / "tls.crt").write_text(new[0])
        assert await username(client) == "ada"
        (tmp_path / "tls.key").write_text(new[1])
        assert await username(client) == "grace"


@pytest.mark.usefixtures("no_defaults")
async def test_a_pod_uses_its_service_account_and_follows_the_token(
    control_plane, namespace, tmp_path, monkeypatch
):
    control_plane.kubectl("-n", namespace, "create", "serviceaccount", "operator")
    account = tmp_path / "account"
    account.mkdir()
    (account / "token").write_text(control_plane.token)
    (account / "namespace").write_text(namespace)
    (account / "ca.crt").write_text(control_plane.ca_file.read_text())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(URL(control_plane.url).port))

    async with Client.connect() as client:
        assert client._rest.namespace == namespace
        assert await username(client) == "admin"
        rotated = control_plane.kubectl("-n", namespace, "create", "token", "operator")
        (account / "token").write_text(rotated)
        await becomes(client, f"system:serviceaccount:{namespace}:operator")


async def test_impersonation_fields_are_honoured(connect, control_plane):
    user = {
        "token": control_plane.token,
        "as": "ada",
        "as-uid": "7",
        "as-groups": ["a", "b"],
        "as-user-extra": {"example.com/scope": ["x", "y"]},
    }
    async with connect(user) as client:
        assert await user_info(client) == {
            "username": "ada",
            "uid": "7",
            "groups": ["a", "b", "system:authenticated"],
            "extra": {"example.com/scope": ["x", "y"]},
        }


async def test_a_plugin_beside_the_kubeconfig_runs_once_for_many_requests(
    control_plane, plugin, tmp_path
):
    plugin.issues(token=control_plane.token, lifetime=3600)
    plugin.user["exec"]["command"] = "./login"
    path = write_json(tmp_path / "config", kubeconfig(cluster_of(control_plane), plugin.user))
    async with Client.connect(kubeconfig=path) as client:
        await asyncio.gather(*(client._rest.connection.request("GET", "/api") for _ in range(20)))
    [info] = plugin.runs
    assert info["spec"]["cluster"]["server"] == control_plane.url


async def test_a_plugin_runs_once_more_when_its_token_is_rejected(connect, control_plane, plugin):
    plugin.issues(token="revoked")
    async with connect(plugin.user) as client:
        with pytest.raises(Unauthorized):
            await username(client)
        runs = len(plugin.runs)
        plugin.issues(token=control_plane.token)
        await asyncio.gather(*(client._rest.connection.request("GET", "/api") for _ in range(50)))
    assert len(plugin.runs) == runs + 1


async def test_a_plugins_certificate_is_replaced_when_it_expires(connect, control_plane, plugin):
    def issue(user):
        certificate, key = control_plane.client_certificate(user)
        plugin.issues(clientCertificateData=certificate, clientKeyData=key, lifetime=1)

    issue("ada")
    async with connect(plugin.user) as client:
        assert await username(client) == "ada"
        issue("grace")
        await becomes(client, "grace")


@pytest.mark.parametrize("source", ["token file", "plugin's token", "plugin's certificate"])
async def test_a_rotation_reaches_every_client_and_spares_their_watches(
    client, connect, control_plane, namespace, plugin, tmp_path, monkeypatch, source
):
    monkeypatch.setattr("reconcilekit.api.credentials._RECHECK_SECONDS", 0.1)
    token_file = tmp_path / "token"
    user = {"tokenFile": str(token_file)} if source == "token file" else plugin.user
    token_file.write_text(control_plane.token)
    plugin.issues(token=control_plane.token, lifetime=0.1)
    control_plane.kubectl("-n", namespace, "create", "serviceaccount", "next")
    successor = f"system:serviceaccount:{namespace}:next"
    kind = await client._rest.discovery.resolve("v1", "ConfigMap")
    version = (await client.create(config_map("a", namespace)))["metadata"]["resourceVersion"]
    scope = {"namespace": namespace, "resource_version": version, "timeout_seconds": 60}

    async with (
        connect(user) as one,
        connect(user) as other,
        watch(one._rest.connection, kind, **scope) as batches,
    ):
        assert await username(other) == "admin"
        if source == "plugin's certificate":
            certificate, key = control_plane.client_certificate(successor)
            plugin.issues(clientCertificateData=certificate, clientKeyData=key)
        else:
            token = control_plane.kubectl("-n", namespace, "create", "token", "next")
            token_file.write_text(token)
            plugin.issues(token=token)
        await becomes(one, successor)
        await becomes(other, successor)

        await client.create(config_map("b", namespace))
        event = await anext(e async for batch in batches for e in batch if e.type == "ADDED")
    assert json.loads(bytes(event.object))["metadata"]["name"] == "b"


async def test_a_failed_early_renewal_keeps_the_token_that_still_holds(
    connect, control_plane, plugin
):
    plugin.issues(token=control_plane.token, lifetime=4)
    async with connect(plugin.user) as client:
        await username(client)
        plugin.does("exit 1")

        async def tried_to_renew():
            assert await username(client) == "admin"
            return len(plugin.runs) > 1

        await eventually(tried_to_renew)


@pytest.mark.timeout(15)
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo hunter2; exit 3", "failed with exit code 3"),
        ("echo hunter2", "did not print an ExecCredential"),
        ("exec sleep 20", "did not finish in 1 s"),
        # A child that outlives the plugin, and holds its stdout until nobody reads it.
        ("(for _ in $(seq 200); do echo || exit; sleep 0.1; done); true", "did not finish"),
    ],
)
async def test_a_broken_plugin_is_named_and_its_output_is_not(
    connect, plugin, monkeypatch, command, message
):
    monkeypatch.setattr("reconcilekit.api.execplugin.TIMEOUT", 1)
    plugin.does(command)
    async with connect(plugin.user) as client:
        for _ in range(3):
            with pytest.raises(Unreachable, match=f"login {message}") as raised:
                await username(client)
    assert "hunter2" not in str(raised.value)
    assert len(plugin.runs) == 1


async def test_a_missing_plugin_gives_its_install_hint(connect, plugin):
    plugin.script.unlink()
    plugin.user["exec"]["installHint"] = "Get it from the portal."
    async with connect(plugin.user) as client:
        with pytest.raises(Unreachable, match=r"cannot be started.*Get it from the portal"):
            await username(client)


async def test_the_server_is_verified_by_authority_and_name(connect, control_plane):
    admin = {"token": control_plane.token}
    stranger = {
        "certificate-authority": None,
        "certificate-authority-data": encoded(Authority().certificate),
    }
    for cluster in (stranger, {"tls-server-name": "elsewhere.test"}):
        async with connect(admin, **cluster) as client:
            with pytest.raises(Unreachable, match=r"TLS failed: \w.*certificate-authority"):
                await username(client)

    insecure = {"certificate-authority": None, "insecure-skip-tls-verify": True}
    for cluster in (insecure, {"tls-server-name": "localhost"}):
        async with connect(admin, **cluster) as client:
            assert await username(client) == "admin"


async def test_a_plain_http_server_under_a_prefix_is_sent_no_token():
    async def echo(request):
        return web.json_response([request.path, request.headers.get("Authorization")])

    async with RawTestServer(echo) as server:
        config = kubeconfig({"server": str(server.make_url("/prefix/"))}, {"token": "hunter2"})
        async with Client.connect(kubeconfig=config) as client:
            reply = await client._rest.connection.request("GET", "/api")
    assert json.loads(reply) == ["/prefix/api", None]
