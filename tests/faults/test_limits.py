"""Objects that are legal, but large or odd."""

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1EndpointSlice, V1Secret

import reconcilekit as rk
from reconcilekit.api.listwatch import LineSplitter
from tests.api.helpers import config_map
from tests.cache.test_informer import informed
from tests.support.gadgets import NO_RETRIES, Gadget, Noting, gadget, running
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("_gadget_kind")


@pytest.fixture
def operate(proxy, namespace):
    def start(reconciler, **options):
        manager = rk.Manager(kubeconfig=proxy.kubeconfig, namespaces=[namespace])
        manager.add(reconciler, **options)
        return running(manager)

    return start


async def test_the_largest_object_is_listed_watched_and_saved(client, namespace, operate):
    # The server escapes each of these as six bytes, so an event is over 6 MB long.
    text, sizes = "<" * 2**20, {}

    class Measuring(rk.Reconciler[V1ConfigMap]):
        async def reconcile(self, obj, ctx):
            obj.metadata.labels = {"measured": "yes"}
            await ctx.save(obj)
            sizes[obj.metadata.name] = len(obj.data["text"])

    with pytest.raises(rk.Invalid):
        await client.create(config_map("larger", namespace, text=text + "<"))
    await client.create(config_map("listed", namespace, text=text))
    async with operate(Measuring()):
        await client.create(config_map("watched", namespace, text=text))
        await eventually(lambda: sizes == {"listed": 2**20, "watched": 2**20})


async def test_an_event_over_the_line_limit_is_passed_by_a_list(client, namespace, monkeypatch):
    monkeypatch.setitem(LineSplitter.__init__.__kwdefaults__, "limit", 10_000)
    async with informed(client, namespace) as (_, heard):
        await client.create(config_map("large", namespace, text="x" * 20_000))
        await eventually(lambda: heard == [("CREATE", "large")])
        await client.create(config_map("next", namespace))
        await eventually(lambda: heard[1:] == [("CREATE", "next")])


async def test_a_status_that_is_too_large_fails_only_its_object(client, namespace, operate):
    async def act(obj, ctx):
        obj.status.note = "x" * (4_000_000 if obj.metadata.name == "large" else 1)

    await client.create(gadget(namespace, "large"))
    async with operate(Noting(act), backoff=NO_RETRIES) as manager:
        [error] = (await eventually(manager.failures)).values()
        assert "too large" in error
        assert len(error) < 1000
        await client.create(gadget(namespace, "small"))

        async def is_saved():
            return (await client.get(Gadget, "small", namespace=namespace)).status.note == "x"

        await eventually(is_saved)


async def test_a_null_where_the_model_requires_a_list_is_read(client, namespace):
    kind = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice"}
    metadata = {"name": "empty", "namespace": namespace}
    stored = await client.create(kind | {"metadata": metadata, "addressType": "IPv4"})
    assert stored.get("endpoints") is None
    async with informed(client, namespace, cls=V1EndpointSlice) as (informer, _):
        [cached] = informer.cache.list(V1EndpointSlice)
    assert (cached.address_type, cached.endpoints) == ("IPv4", None)


async def test_reading_one_secret_fetches_no_other(client, namespace, operate, proxy):
    async def act(obj, ctx):
        await ctx.client.get(V1Secret, "wanted")

    for name in ("wanted", "unrelated"):
        await client.create(config_map(name, namespace) | {"kind": "Secret"})
    await client.create(gadget(namespace))
    async with operate(Noting(act)) as manager:
        await manager.wait_settled()
    assert [one.path.rpartition("/")[2] for one in proxy.seen(path="secrets")] == ["wanted"]
