import asyncio
import contextlib

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Pod, V1Role, V1Secret, V1Service

import reconcilekit as rk
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.factory import InformerFactory
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.codec import codec_for
from reconcilekit.model.selector import Selector
from tests.api.helpers import config_map
from tests.support.gadgets import Gadget, gadget
from tests.support.kubelet import pod
from tests.support.waiting import eventually

ON = {"on": "yes"}
UNLABEL = {"metadata": {"labels": None}}


@pytest.fixture
def caching(proxy, proxied, namespace):
    """Gives a client, its informer and the deltas. At the end, nothing may be left over."""

    @contextlib.asynccontextmanager
    async def start(cls=V1ConfigMap, selector=None, metadata_only=False):
        informers, deltas = InformerFactory(proxied._rest), []
        parsed = Selector.parse(selector)
        informer = await informers.get(codec_for(cls), parsed, metadata_only=metadata_only)
        async with background_tasks() as tasks:
            informers.add_namespaces([namespace], tasks)
            await informers.wait_started()
            informer.subscribers.append(deltas.append)
            proxy.requests.clear()
            cached = rk.Client(
                CachedClient(
                    proxied._rest.connection,
                    proxied._rest.discovery,
                    proxied._rest.schemas,
                    "test",
                    namespace,
                    informers=informers.by_kind,
                )
            )
            yield cached, informer, deltas
            proxy.heal()
            await eventually(informer.writes.is_idle)
            await eventually(lambda: not informer.store.stale_keys)

    return start


def service(namespace):
    spec = {"type": "ExternalName", "externalName": "example.com"}
    metadata = {"name": "a", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


async def test_own_writes_are_read_with_no_request_and_echo_later(caching, proxy, namespace):
    async with caching() as (cached, informer, deltas):
        hold, read_at_events = proxy.hold_watches(), []
        await cached.create(config_map("a", namespace, n="1"))
        assert (await cached.get(V1ConfigMap, "a")).data == {"n": "1"}
        await cached.apply(config_map("a", namespace, n="2"))
        assert (await cached.get(V1ConfigMap, "a")).data == {"n": "2"}
        await cached.patch(V1ConfigMap, "a", {"data": {"n": "3"}})
        await cached.create({**config_map("", ""), "metadata": {"generateName": "b-"}})
        assert len(await cached.list(V1ConfigMap, namespace=namespace)) == 2
        assert await cached.get_or_none(V1ConfigMap, "missing") is None
        assert not proxy.seen(method="GET")

        newest = informer.store.get(rk.Key(namespace, "a"))
        informer.subscribers.append(lambda _: read_at_events.append(informer.store.get(newest.key)))
        hold.release()
        await eventually(lambda: len(deltas) == 4)
        assert all(delta.echo_of for delta in deltas)
        assert {entry.resource_version for entry in read_at_events} == {newest.resource_version}


@pytest.mark.parametrize("by_finalizer", [False, True])
async def test_a_deletion_is_read_at_once(caching, client, proxy, namespace, by_finalizer):
    made = await client.create(config_map("a", namespace))
    if by_finalizer:
        await client.patch(made, {"metadata": {"finalizers": ["example.com/hold"]}})
    async with caching() as (cached, _, deltas):
        hold = proxy.hold_watches()
        await (client if by_finalizer else cached).delete(made)
        if by_finalizer:
            await cached.patch(made, {"metadata": {"finalizers": []}})
        assert await cached.get_or_none(V1ConfigMap, "a") is None
        assert await cached.list(V1ConfigMap, namespace=namespace) == []
        hold.release()
        await eventually(lambda: deltas and deltas[-1].new is None)
        assert [bool(delta.echo_of) for delta in deltas] == [False] * by_finalizer + [True]


async def test_a_deletion_that_nobody_reads_leaves_no_doubt(caching, proxy, namespace):
    async with caching() as (cached, _, _):
        proxy.hold_watches()
        await cached.delete(await cached.create(config_map("a", namespace)))


@pytest.mark.parametrize("watch_lags", [False, True])
@pytest.mark.parametrize("leaves", [False, True])
async def test_a_late_response_brings_nothing_back(caching, proxy, namespace, leaves, watch_lags):
    async with caching(selector=ON) as (cached, informer, _):
        if watch_lags:
            proxy.hold_watches()
        reply = proxy.hold_reply(method="POST")
        creating = asyncio.create_task(cached.create(config_map("a", namespace, labels=ON)))
        await eventually(lambda: reply.hits)
        await (
            cached.patch(V1ConfigMap, "a", UNLABEL) if leaves else cached.delete(V1ConfigMap, "a")
        )
        assert await cached.list(V1ConfigMap, namespace=namespace, selector=ON) == []
        reply.release()
        await creating
        assert await cached.list(V1ConfigMap, namespace=namespace, selector=ON) == []
        assert len(informer.store) == 0


@pytest.mark.parametrize("metadata", [{"name": "a"}, {"generateName": "a-"}])
async def test_a_lost_reply_is_settled_by_a_live_read(caching, proxy, namespace, metadata):
    async with caching() as (cached, informer, _):
        proxy.hold_watches()
        proxy.lose_reply(method="POST")
        with pytest.raises(rk.Unreachable):
            await cached.create({**config_map("", ""), "metadata": metadata})
        assert len(await cached.list(V1ConfigMap, namespace=namespace)) == 1
        assert not informer.store.stale_keys


async def test_an_unreadable_reply_holds_no_events_back(caching, client, proxy, namespace):
    async with caching() as (cached, _, deltas):
        proxy.answer(200, html=True, method="POST")
        with pytest.raises((rk.ApiError, rk.DecodeError)):
            await cached.create(config_map("a", namespace))
        assert await cached.get_or_none(V1ConfigMap, "a") is None
        await client.create(config_map("a", namespace))
        await eventually(lambda: deltas)


async def test_reads_that_the_cache_does_not_cover_go_live(caching, client, proxy, namespace):
    await client.create(config_map("in", namespace, labels=ON, n="1"))
    await client.create(config_map("out", namespace))
    async with caching(selector=ON) as (cached, _, _):
        assert await cached.get(V1ConfigMap, "out")
        assert len(await cached.list(V1ConfigMap, namespace=namespace)) == 2
        assert await cached.list(V1ConfigMap, namespace="kube-system")
        assert await cached.get_or_none(V1Secret, "none") is None
        assert (len(proxy.seen(path="/namespaces/")), proxy.seen(watch=True)) == (4, [])
    async with caching(metadata_only=True) as (cached, _, _):
        assert (await cached.get(V1ConfigMap, "in")).data == {"n": "1"}


async def test_an_event_that_overtakes_its_response_is_an_echo(caching, client, proxy, namespace):
    made = await client.create(service(namespace))
    async with caching(V1Service) as (cached, informer, deltas):
        reply = proxy.hold_reply(method="PATCH")
        condition = {"type": "Up", "status": "True", "reason": "Up", "message": ""}
        condition["lastTransitionTime"] = "2020-01-01T00:00:00Z"
        writing = asyncio.create_task(cached.patch_status(made, {"conditions": [condition]}))
        await eventually(lambda: b"Up" in informer.store.entries()[0].body)
        assert not deltas
        reply.release()
        await writing
        assert deltas[0].echo_of.is_status_or_finalizer


@pytest.mark.parametrize("locked", [False, True])
async def test_a_write_that_changes_nothing_claims_no_foreign_change(
    caching, client, proxy, namespace, locked
):
    made = await client.create(service(namespace))
    async with caching(V1Service) as (cached, _, deltas):
        hold = proxy.hold_watches()
        theirs = await client.patch(made, {"spec": {"externalName": "example.org"}})
        lock = {"resourceVersion": theirs["metadata"]["resourceVersion"]} if locked else {}
        await cached.patch(made, {"metadata": lock, "status": {}}, subresource="status")
        assert (await cached.get(V1Service, "a")).spec.external_name == "example.org"
        hold.release()
        await eventually(lambda: deltas)
        assert deltas[0].echo_of is None


async def test_a_relist_claims_no_echo_but_spares_later_ones(caching, proxy, namespace):
    async with caching() as (cached, informer, deltas):
        hold = proxy.hold_watches()
        await cached.create(config_map("before", namespace))
        reply = proxy.hold_reply(method="GET", watch=False)
        informer.reflectors[namespace].relist()
        await eventually(lambda: reply.hits)
        await cached.create(config_map("during", namespace))
        reply.release()
        await eventually(lambda: deltas)
        assert await cached.get(V1ConfigMap, "during")
        hold.release()
        await eventually(lambda: len(deltas) == 2)
        assert [bool(delta.echo_of) for delta in deltas] == [False, True]


async def test_a_deletion_outside_the_selector_leaves_no_doubt(caching, client, namespace):
    async with caching(selector=ON) as (cached, informer, _):
        await cached.delete(await client.create(config_map("outside", namespace)))
        assert not informer.store.stale_keys


async def test_a_deletion_ahead_of_the_watch_is_still_read(caching, client, namespace, proxy):
    async with caching(selector=ON) as (cached, informer, deltas):
        held = proxy.hold_watches()
        made = await client.create(config_map("unseen", namespace, labels=ON))
        await cached.delete(made)
        held.release()
        doubted = []
        informer.subscribers.append(lambda _: doubted.append(bool(informer.store.stale_keys)))
        await eventually(lambda: len(deltas) == 2)
        assert doubted == [True, False]


async def test_a_name_stays_text_in_a_field_selector(caching, client, namespace, proxy):
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role"}
    role["metadata"] = {"name": "a,b=c\\d", "namespace": namespace}
    async with caching(V1Role) as (cached, informer, _):
        proxy.answer(503, method="POST", times=1)
        with pytest.raises(rk.ApiError):
            await cached.create(role)
        assert await cached.get_or_none(V1Role, role["metadata"]["name"]) is None
        assert not informer.store.stale_keys


async def listed(cached, namespace, cls=V1ConfigMap):
    return "".join(one.metadata.name for one in await cached.list(cls, namespace=namespace))


async def test_a_dry_run_leaves_no_trace_in_the_cache(caching, proxy, namespace):
    async with caching() as (cached, informer, deltas):
        await cached.create(config_map("a", namespace, n="1"))
        await eventually(informer.writes.is_idle)
        stored = await cached.get(V1ConfigMap, "a")
        cached._rest.applied = set()
        await cached.create(config_map("b", namespace), dry_run=True)
        await cached.apply(config_map("c", namespace), dry_run=True)
        await cached.patch(stored, {"data": {"n": "2"}}, dry_run=True)
        await cached.delete(stored, dry_run=True)
        await cached.delete_collection(V1ConfigMap, everything=True, dry_run=True)
        assert not informer.store.unsettled_keys("")
        assert await cached.list(V1ConfigMap, namespace=namespace) == [stored]
        assert (cached._rest.applied, len(deltas), proxy.seen(method="GET")) == (set(), 1, [])


async def test_a_replace_takes_one_request_and_is_read_back_and_echoes(
    caching, client, proxy, namespace
):
    async with caching() as (cached, _, deltas):
        hold = proxy.hold_watches()
        await cached.create(config_map("a", namespace, n="1"))
        read = await cached.get(V1ConfigMap, "a")
        read.data = {"n": "2"}
        await cached.replace(read)
        read = await cached.get(V1ConfigMap, "a")
        assert (read.data, proxy.seen(method="GET")) == ({"n": "2"}, [])

        theirs = await client.patch(read, {"data": {"n": "3"}})
        theirs.data = {"n": "4"}
        await cached.replace(theirs)  # It is newer than the cache.
        await client.patch(read, {"data": {"n": "5"}})
        with pytest.raises(rk.Conflict):
            await cached.replace(await cached.get(V1ConfigMap, "a"))
        assert (await cached.get(V1ConfigMap, "a")).data == {"n": "5"}
        hold.release()
        await eventually(lambda: len(deltas) == 5)
        assert [bool(one.echo_of) for one in deltas] == [True, True, False, True, False]


async def test_a_replace_cannot_erase_what_the_cache_left_out(caching, namespace):
    async with caching(metadata_only=True) as (cached, informer, _):
        await cached.create(config_map("a", namespace, n="1", m="2"))
        part = codec_for(V1ConfigMap).decode(informer.store.get(rk.Key(namespace, "a")).body)
        part.metadata.labels = ON
        with pytest.raises(rk.SetupError, match="would erase"):
            await cached.replace(part)

        whole = await cached.get(V1ConfigMap, "a")
        del whole.data["m"]
        assert (await cached.replace(whole)).data == {"n": "1"}


async def test_a_replace_works_where_the_cached_part_does_not_fit_the_class(
    caching, control_plane, namespace
):
    await control_plane.install(Gadget)
    async with caching(Gadget, metadata_only=True) as (cached, _, _):
        stored = await cached.create(gadget(namespace))
        stored.spec.size = 2
        assert (await cached.replace(stored)).spec.size == 2


async def test_a_list_by_fields_asks_the_server(caching, namespace):
    async with caching() as (cached, _, _):
        for name in "ab":
            await cached.create(config_map(name, namespace))
        fields = {"metadata.name": "b"}
        [found] = await cached.list(V1ConfigMap, namespace=namespace, field_selector=fields)
        assert found.metadata.name == "b"


@pytest.mark.parametrize("doomed", ["a", "abcdefghijkl"], ids=["few", "many"])
async def test_a_deleted_collection_is_not_read_again_while_the_watch_lags(
    caching, client, proxy, namespace, doomed
):
    async with caching() as (cached, informer, deltas):
        for name in doomed:
            await cached.create(config_map(name, namespace, labels=ON))
        await cached.create(config_map("z", namespace))
        await eventually(informer.writes.is_idle)
        hold = proxy.hold_watches()
        await client.create(config_map("unseen", namespace, labels=ON))
        await cached.delete_collection(V1ConfigMap, selector=ON)

        assert await listed(cached, namespace) == "z"
        assert await cached.get_or_none(V1ConfigMap, "a") is None
        assert len(proxy.seen(method="GET")) <= 4
        assert not informer.store.stale_keys
        read_at_events = []
        informer.subscribers.append(lambda _: read_at_events.append(len(informer.store)))
        hold.release()
        await eventually(lambda: len(read_at_events) == len(doomed) + 2)
        assert set(read_at_events) == {1}
        assert all(one.echo_of for one in deltas if one.key.name != "unseen")


async def test_deletions_that_come_before_the_reply_are_echoes_too(caching, proxy, namespace):
    async with caching() as (cached, informer, deltas):
        await cached.create(config_map("a", namespace))
        await eventually(informer.writes.is_idle)
        reply = proxy.hold_reply(method="DELETE")
        deleting = asyncio.create_task(cached.delete_collection(V1ConfigMap, everything=True))
        await eventually(lambda: not len(informer.store))
        reply.release()
        await deleting
        assert [(one.cause, bool(one.echo_of)) for one in deltas[1:]] == [("delete", True)]
        assert not informer.store.stale_keys


async def test_a_collection_whose_reply_is_lost_is_read_live(caching, proxy, namespace):
    async with caching() as (cached, informer, _):
        for name in "abcdefghijkl":
            await cached.create(config_map(name, namespace, labels=ON))
        await cached.patch(V1ConfigMap, "c", {"metadata": {"finalizers": ["example.com/a"]}})
        await eventually(informer.writes.is_idle)
        proxy.hold_watches()
        proxy.lose_reply(method="DELETE")
        with pytest.raises(rk.Unreachable):
            await cached.delete_collection(V1ConfigMap, selector=ON)
        [left] = await cached.list(V1ConfigMap, namespace=namespace)
        assert left.metadata.deletion_timestamp


@pytest.mark.parametrize("by_name", [False, True])
async def test_an_evicted_pod_is_not_read_again(caching, proxy, namespace, by_name):
    async with caching(V1Pod) as (cached, informer, deltas):
        stored = await cached.create(pod("a", namespace))
        await eventually(informer.writes.is_idle)
        hold = proxy.hold_watches()
        await cached.evict("a" if by_name else stored)
        assert await cached.get_or_none(V1Pod, "a") is None
        assert await listed(cached, namespace, V1Pod) == ""
        hold.release()
        await eventually(lambda: deltas[-1].new is None)
        assert any(one.echo_of for one in deltas[1:]) is not by_name
