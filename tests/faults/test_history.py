"""A real server that restarts, compacts its history, or loses it."""

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Secret

import reconcilekit as rk
from reconcilekit.api.listwatch import list_pages
from reconcilekit.testing import ControlPlane
from tests.api.helpers import config_map
from tests.cache.test_informer import informed
from tests.support.gadgets import QUICK_RETRIES, running
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def control_plane():
    # Secrets are served from etcd, because the watch cache keeps a history of its own.
    flags = ["--etcd-compaction-interval=500ms", "--watch-cache-sizes=secrets#0"]
    with ControlPlane(api_server_flags=flags) as plane:
        yield plane


@pytest.fixture
def namespace(control_plane):
    return control_plane.create_namespace()


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("reconcilekit.cache.reflector.RETRY", QUICK_RETRIES)


@pytest.fixture
async def proxied(proxy):
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as client:
        yield client


def secret(name, namespace):
    return config_map(name, namespace) | {"kind": "Secret"}


async def wait_compacted(client, namespace):
    """Returns once the server has forgotten all that was written before the call."""
    last = await client.create(config_map("marker", namespace))
    exactly = {"resourceVersion": last["metadata"]["resourceVersion"]}
    exactly["resourceVersionMatch"] = "Exact"

    async def is_gone():
        try:
            await client._rest.connection.request("GET", "/api/v1/secrets", params=exactly)
        except rk.ApiError as error:
            return error.status == 410

    await eventually(is_gone, every=0.1)


async def test_a_deletion_that_compaction_has_erased_is_reported(client, proxy, proxied, namespace):
    for name in ("kept", "deleted"):
        await client.create(secret(name, namespace))
    async with informed(proxied, namespace, cls=V1Secret) as (_, heard):
        heard.clear()
        resumed = proxy.stall(watch=True)
        proxy.cut_watches(mid_line=True)
        await client.delete(secret("deleted", namespace))
        await wait_compacted(client, namespace)
        resumed.release()
        await eventually(lambda: heard)
        assert heard == [("DELETE", "deleted")]
        assert len(proxy.seen(path="secrets", watch=False)) == 2


async def test_a_list_that_compaction_overtakes_is_never_published_in_part(
    client, proxy, proxied, namespace, monkeypatch
):
    monkeypatch.setitem(list_pages.__kwdefaults__, "page_size", 1)
    for name in "abc":
        await client.create(secret(name, namespace))
    async with informed(proxied, namespace, cls=V1Secret) as (_, heard):
        heard.clear()
        second_page = proxy.stall(where=lambda request: "continue" in request.query)
        proxy.expire_watches()
        await eventually(lambda: second_page.hits)
        await client.delete(secret("a", namespace))
        await wait_compacted(client, namespace)
        assert heard == []
        second_page.release()
        await eventually(proxy.open_watches)
        assert heard == [("DELETE", "a")]
        assert "limit" not in proxy.seen(path="secrets", watch=False)[-1].query


async def test_an_operator_follows_a_restart_and_a_restore_of_etcd(
    control_plane, client, namespace
):
    world = {}

    class Copying(rk.Reconciler[V1ConfigMap]):
        # The restore changes no labels, and must be seen all the same.
        when = (rk.labels_changed,)

        async def reconcile(self, obj, ctx):
            world[obj.metadata.name] = obj.data["n"]

        async def deleted(self, key, ctx):
            del world[key.name]

    async def write(name, n, **labels):
        await client.apply(config_map(name, namespace, labels=labels, n=str(n)))

    await write("undone", 0)
    await write("revived", 0)
    backup = await control_plane.back_up()
    manager = rk.Manager(kubeconfig=control_plane.kubeconfig, namespaces=[namespace])
    manager.add(Copying())
    async with running(manager):
        await eventually(lambda: world == {"undone": "0", "revived": "0"})
        await control_plane.restart()
        await client.delete(config_map("revived", namespace))
        await write("lost", 1)
        # So many that the restored server does not reach the watch's version by itself.
        for n in range(200):
            await write("undone", n, edited="yes")
        await write("undone", 200)
        await eventually(lambda: world == {"undone": "200", "lost": "1"})

        await control_plane.restart(restore=backup)
        await eventually(lambda: world == {"undone": "0", "revived": "0"})
        await write("new", 2)
        await eventually(lambda: world.get("new") == "2")


async def test_only_a_backup_can_be_restored(control_plane, client, tmp_path):
    with pytest.raises(rk.SetupError, match=r"back_up\(\)"):
        await control_plane.restart(restore=tmp_path)
    assert await client.list(V1ConfigMap, namespace="kube-system")
