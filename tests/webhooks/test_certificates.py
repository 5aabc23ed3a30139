"""The operator's own certificates when others meddle with them, and mounted ones."""

import base64
import contextlib
import json
import ssl
import sys

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime import certwatcher
from reconcilekit.runtime.manager import runtime_of, spec_of
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.webhooks.configurations import VALIDATING, configurations_for
from reconcilekit.runtime.webhooks.endpoint import Service
from reconcilekit.runtime.webhooks.issuing import X509Issuer
from reconcilekit.runtime.webhooks.secret_format import KEY, decode_state, encode_state
from reconcilekit.testing.certificates import Authority
from tests.support.gadgets import running
from tests.support.waiting import eventually

Secret = rk.Untyped.of("v1", "Secret")
Configuration = rk.Untyped.of(VALIDATING.api_version, VALIDATING.kind)
SECRET = "hooks-webhook-certificates"


class Uncalled(rk.Webhook[V1ConfigMap]):
    selector = "never,!never"

    async def validate(self, obj, request): ...


@pytest.fixture
def new_manager(control_plane, namespace):
    def make(**settings):
        manager = rk.Manager(kubeconfig=control_plane.kubeconfig)
        manager.add_webhook(Uncalled())
        spec = spec_of(manager)
        given = settings or {"webhook_service": f"{namespace}/hooks"}
        spec.settings = Settings(webhook_address="127.0.0.1:0", **given).over(spec.settings)
        return manager

    return make


@pytest.fixture
async def configuration(new_manager, rk_client, namespace):
    """Not yet applied."""
    service = Service(namespace, "hooks")
    manifest = configurations_for(spec_of(new_manager()), Settings(), service)[VALIDATING]
    yield Configuration(manifest)
    with contextlib.suppress(rk.NotFound):
        await rk_client.delete(Configuration, service.configuration)


async def served_by(manager):
    address = "127.0.0.1", runtime_of(manager).webhook_port
    return await anyio.to_thread.run_sync(ssl.get_server_certificate, address)


async def stored(client):
    secret = await client.get_or_none(Secret, SECRET) or {}
    return decode_state(base64.b64decode(secret.get("data", {}).get(KEY, "")), SECRET)


async def store(client, text):
    await client.apply(Secret(metadata={"name": SECRET}, stringData={KEY: text}))


async def test_a_configuration_gets_the_bundle_whenever_it_comes_and_only_for_our_service(
    new_manager, rk_client, configuration, namespace
):
    name, (ours,) = configuration["metadata"]["name"], configuration["webhooks"]
    elsewhere = Service(namespace, "other").client_config("/")
    configuration["webhooks"].append(ours | {"name": "a.b.c", "clientConfig": elsewhere})

    async def bundles():
        webhooks = (await rk_client.get(Configuration, name))["webhooks"]
        found = [base64.b64decode(one["clientConfig"].get("caBundle", "")) for one in webhooks]
        return any(found) and found

    async with running(new_manager()):
        assert await rk_client.get_or_none(Configuration, name) is None
        for _ in range(2):
            await rk_client.create(configuration)
            assert await eventually(bundles) == [(await stored(rk_client)).bundle.encode(), b""]
            await rk_client.delete(Configuration, name)


async def test_a_restart_keeps_the_certificate(new_manager):
    async with running(new_manager()) as manager:
        first = await served_by(manager)
    async with running(new_manager()) as manager:
        assert await served_by(manager) == first


async def test_a_deleted_secret_comes_back_and_its_keys_are_rotated_out(new_manager, rk_client):
    async with running(new_manager()) as manager:
        before = await stored(rk_client)
        await rk_client.delete(Secret, SECRET)
        after = await eventually(lambda: stored(rk_client))
        assert await served_by(manager) == before.leaf.certificate
        assert after.bundle == before.bundle + after.successor.certificate


@pytest.mark.parametrize("text", ["{", "[]", '{"v": 1, "host": 3}'])
async def test_a_damaged_secret_is_replaced(text, new_manager, rk_client):
    await store(rk_client, text)
    async with running(new_manager()) as manager:
        assert await served_by(manager) == (await stored(rk_client)).leaf.certificate


async def test_a_later_releases_secret_is_left_alone(new_manager, rk_client):
    await store(rk_client, '{"v": 2}')
    with pytest.raises(rk.SetupError, match=r"format 2.*Run the newer release"):
        await new_manager().serve()
    assert base64.b64decode((await rk_client.get(Secret, SECRET))["data"][KEY]) == b'{"v": 2}'


async def test_what_a_start_lacks_is_named(new_manager, control_plane, monkeypatch, tmp_path):
    nobody = control_plane.kubeconfig_for("nobody")
    with pytest.raises(rk.SetupError, match=r"forbidden.*reconcilekit manifests"):
        await new_manager(webhook_service="default/hooks", kubeconfig=nobody).serve()
    with pytest.raises(rk.SetupError, match=r"--webhook-service.*--webhook-cert-dir"):
        await new_manager(webhook_service="").serve()
    with pytest.raises(rk.SetupError, match=r"tls\.crt and its unencrypted key"):
        await new_manager(webhook_cert_dir=str(tmp_path)).serve()
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(rk.SetupError, match="`webhooks` extra"):
        await new_manager().serve()


async def test_mounted_files_are_reloaded_and_a_bad_pair_is_not(new_manager, tmp_path, monkeypatch):
    monkeypatch.setattr(certwatcher, "RELOAD_SECONDS", 0.02)
    first, second = Authority().issue_server(), Authority().issue_server()

    def mount(name, certificate, key):
        """As the kubelet does: the files are links into a folder, whose own link is swapped."""
        (tmp_path / name).mkdir()
        (tmp_path / name / "tls.crt").write_text(certificate)
        (tmp_path / name / "tls.key").write_text(key)
        (tmp_path / "..new").symlink_to(name)
        (tmp_path / "..new").replace(tmp_path / "..data")

    async def serves_the_second():
        return await served_by(manager) == second[0]

    mount("first", *first)
    for name in ("tls.crt", "tls.key"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    async with running(new_manager(webhook_cert_dir=str(tmp_path))) as manager:
        mount("mixed", second[0], first[1])
        errors = "certwatcher_read_certificate_errors_total"
        await eventually(lambda: manager.registry.get_sample_value(errors))
        assert await served_by(manager) == first[0]
        mount("second", *second)
        await eventually(serves_the_second)


def test_format_1_of_the_secret():
    """The keys are made here, so that none is kept in the repository."""
    issuer, times = X509Issuer(), {"starts": 0, "expires": 9}
    retired, authority, successor = (issuer.authority(**times) for _ in range(3))
    leaf = issuer.leaf(authority, "a.b.svc", **times)
    pairs = {"authority": authority, "leaf": leaf, "successor": successor}
    document = {"v": 1, "host": "a.b.svc", "trustedSince": 5, "retiredAt": 3}
    document["retired"] = retired.certificate
    for name, pair in pairs.items():
        document[name] = {"certificate": pair.certificate, "key": pair.key, "expires": 9}

    state = decode_state(json.dumps(document).encode(), SECRET)
    assert state.bundle == retired.certificate + authority.certificate + successor.certificate
    assert json.loads(encode_state(state)) == document
    assert (KEY, Service("b", "hooks").secret) == ("certificates.json", SECRET)

    document["leaf"]["key"] = successor.key
    assert decode_state(json.dumps(document).encode(), SECRET) is None
