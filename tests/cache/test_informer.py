import contextlib
import json
import uuid

import anyio
import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Namespace

import reconcilekit as rk
from reconcilekit.api.listwatch import LineSplitter
from tests.api.helpers import config_map, install_crd
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def informed(client, *namespaces, cls=V1ConfigMap, **options):
    informer, heard = rk.Informer(client, cls, namespaces=namespaces, **options), []
    informer.subscribe(lambda change: heard.append((change.cause.name, change.key.name)))
    async with informer:
        yield informer, heard


async def grant(client, user, namespace, *verbs):
    common = {"apiVersion": "rbac.authorization.k8s.io/v1"}
    common["metadata"] = {"name": user, "namespace": namespace}
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs}
    await client.create({**common, "kind": "Role", "rules": [rule]})
    binding = {"roleRef": {"kind": "Role", "name": user}}
    binding["subjects"] = [{"kind": "User", "name": user}]
    await client.create({**common, "kind": "RoleBinding", **binding})


async def test_what_was_there_is_initial_and_the_rest_are_changes(client, namespace):
    await client.create(config_map("old", namespace))
    async with informed(client, namespace) as (informer, heard):
        assert heard == [("INITIAL", "old")]
        informer.cache.get(V1ConfigMap, "old", namespace=namespace).metadata.name = "scribbled"
        [cached] = informer.cache.list(V1ConfigMap)
        assert (cached.metadata.name, cached.metadata.managed_fields) == ("old", None)
        new = await client.create(config_map("new", namespace))
        await client.patch(new, {"data": {"a": "b"}})
        await client.delete(new)
        await eventually(lambda: len(heard) == 4)
        assert heard[1:] == [("CREATE", "new"), ("UPDATE", "new"), ("DELETE", "new")]


async def test_a_long_list_is_paged(client, proxy, proxied, namespace):
    async def fill(start):
        for number in range(start, 510, 10):
            await client.create(config_map(f"n{number}", namespace))

    async with anyio.create_task_group() as tasks:
        for start in range(10):
            tasks.start_soon(fill, start)
    async with informed(proxied, namespace) as (_, heard):
        assert len(set(heard)) == len(heard) == 510
        assert len(proxy.seen(path="configmaps", watch=False)) == 2


async def test_leaving_the_selector_is_a_delete_also_with_metadata_only(client, namespace):
    chosen = await client.create(config_map("in", namespace, labels={"a": "b"}, big="data"))
    await client.create(config_map("out", namespace))
    async with informed(client, namespace, selector="a=b", metadata_only=True) as (informer, heard):
        [cached] = informer.cache.list(V1ConfigMap)
        assert (cached.kind, cached.data) == ("ConfigMap", None)
        await client.patch(chosen, {"metadata": {"labels": None}})
        await eventually(lambda: heard == [("INITIAL", "in"), ("DELETE", "in")])


async def test_an_index_or_handler_that_raises_stops_nothing_else(client, namespace):
    by_colour = rk.Index(V1ConfigMap, by=lambda one: one.data["colour"])
    await client.create(config_map("bare", namespace))
    red = await client.create(config_map("red", namespace, colour="red"))
    async with informed(client, namespace, indexes=[by_colour]) as (informer, _):
        late = []
        informer.subscribe(lambda change: 1 / 0)
        informer.subscribe(late.append)
        assert informer.cache.keys(by_colour, "red") == [(namespace, "red")]
        await client.patch(red, {"data": {"colour": "blue"}})
        await eventually(lambda: len(late) == 3)
        assert late[2].old.data == {"colour": "red"}
        assert informer.cache.find(by_colour, "red") == []
        assert informer.cache.find(by_colour, "blue") == [late[2].new]


async def test_a_cluster_scoped_kind_ignores_namespaces(client, namespace):
    async with informed(client, "default", cls=V1Namespace) as (informer, _):
        assert informer.cache.get(V1Namespace, namespace, namespace="default")


async def test_misuse_is_explained(client, namespace):
    with pytest.raises(rk.SetupError, match=r"rk\.Index\(V1ConfigMap"):
        rk.Informer(client, V1ConfigMap, indexes=[rk.Index(V1Namespace, by=str)])
    async with informed(client, namespace) as (informer, _):
        with pytest.raises(rk.SetupError, match="already running"):
            await informer.__aenter__()


@attrs.define
class GadgetSpec:
    size: int


async def test_a_misfit_fails_alone_and_a_crd_may_come_and_go(client, proxy, proxied, namespace):
    group = f"{namespace}.example.com"

    @rk.resource(group=group, version="v1")
    class Gadget(rk.Resource):
        spec: GadgetSpec

    async def create(name, size):
        metadata = {"name": name, "namespace": namespace}
        body = {"apiVersion": f"{group}/v1", "kind": "Gadget", "spec": {"size": size}}
        await client.create({**body, "metadata": metadata})

    with pytest.raises(rk.KindNotServed, match="Install the CRD"):
        await rk.Informer(client, Gadget).__aenter__()
    crd = await install_crd(client, group, "Gadget")
    await create("fits", 1)
    await create("misfit", "large")
    async with informed(client, namespace, cls=rk.Untyped.of(f"{group}/v1", "Gadget")) as (_, raw):
        assert len(raw) == 2
    async with informed(proxied, namespace, cls=Gadget) as (informer, heard):
        assert informer.cache.get(Gadget, "fits", namespace=namespace).spec.size == 1
        with pytest.raises(rk.DecodeError, match=r"spec\.size"):
            informer.cache.get(Gadget, "misfit", namespace=namespace)
        await client.delete(crd)
        await eventually(lambda: len(heard) == 4 and not proxy.open_watches())
        await install_crd(client, group, "Gadget", status=False)
        await create("again", 2)
        await eventually(lambda: heard[4:] == [("CREATE", "again")])


@pytest.mark.parametrize(("granted", "missing"), [("watch", "list"), ("list", "watch")])
async def test_a_missing_permission_is_named(control_plane, client, namespace, granted, missing):
    await grant(client, namespace, namespace, granted)
    async with rk.Client.connect(kubeconfig=control_plane.kubeconfig_for(namespace)) as user:

        async def names_it():
            with pytest.raises(rk.Forbidden) as refusal:
                await rk.Informer(user, V1ConfigMap, namespaces=[namespace]).__aenter__()
            return missing in str(refusal.value)

        await eventually(names_it)


async def test_a_forbidden_namespace_joins_once_granted(control_plane, client, namespace):
    other = f"test-{uuid.uuid4().hex[:8]}"
    await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other}})
    await grant(client, namespace, namespace, "list", "watch")
    await client.create(config_map("open", namespace))
    await client.create(config_map("closed", other))
    async with rk.Client.connect(kubeconfig=control_plane.kubeconfig_for(namespace)) as user:

        async def is_granted():
            with contextlib.suppress(rk.Forbidden):
                return await user.list(V1ConfigMap, namespace=namespace)

        await eventually(is_granted)
        async with informed(user, namespace, other) as (_, heard):
            assert heard == [("INITIAL", "open")]
            await grant(client, namespace, other, "list", "watch")
            await eventually(lambda: heard[1:] == [("INITIAL", "closed")])


@pytest.mark.parametrize("mid_line", [False, True])
async def test_a_cut_watch_resumes_without_a_list(client, proxy, proxied, namespace, mid_line):
    async with informed(proxied, namespace) as (_, heard):
        proxy.cut_watches(mid_line=mid_line)
        await client.create(config_map("a", namespace))
        await eventually(lambda: heard == [("CREATE", "a")])
        assert len(proxy.seen(path="configmaps", watch=False)) == 1


async def test_a_bookmark_only_moves_the_place_to_resume_from(proxy, proxied, namespace):
    async with informed(proxied, namespace) as (_, heard):
        version = str(int(proxy.seen(watch=True)[0].query["resourceVersion"]) + 1)
        bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": version}}}
        proxy.end_watches(last_bytes=json.dumps(bookmark).encode() + b"\n")
        resumed = await eventually(lambda: proxy.seen(watch=True)[1:])
        assert (resumed[0].query["resourceVersion"], heard) == (version, [])


@pytest.mark.parametrize("how", ["410 status", "410 event", "too large", "unreadable"])
async def test_a_relist_reports_only_the_differences(client, proxy, proxied, namespace, how):
    for name in ("same", "changed", "vanished", "reborn"):
        await client.create(config_map(name, namespace))
    async with informed(proxied, namespace) as (_, heard):
        heard.clear()
        proxy.hold_watches()
        await client.apply(config_map("changed", namespace, a="b"))
        for name in ("vanished", "reborn"):
            await client.delete(V1ConfigMap, name, namespace=namespace)
        for name in ("reborn", "appeared"):
            await client.create(config_map(name, namespace))
        if how == "410 event":
            proxy.expire_watches()
        elif how == "unreadable":
            proxy.end_watches(last_bytes=b'{"type":"ADDED","object":{}}\n')
        else:
            status, cause = (504, "ResourceVersionTooLarge") if how == "too large" else (410, None)
            proxy.answer(status, cause=cause, watch=True, times=1)
            proxy.cut_watches()
        await eventually(lambda: len(heard) >= 5)
        assert heard == [
            ("CREATE", "appeared"),
            ("UPDATE", "changed"),
            ("DELETE", "reborn"),
            ("CREATE", "reborn"),
            ("DELETE", "vanished"),
        ]


@pytest.mark.parametrize("status", [401, 429, 500, 502, None])
async def test_it_outlasts_any_failure(client, proxy, proxied, namespace, status):
    async with informed(proxied, namespace) as (informer, heard):
        if status:
            proxy.answer(status, html=status == 502)
            proxy.cut_watches()
        else:
            proxy.refuse()
        await client.create(config_map("a", namespace))
        await eventually(lambda: informer._informer.reflectors[namespace]._failures > 11)
        proxy.heal()
        await eventually(lambda: heard == [("CREATE", "a")])


async def test_a_silent_watch_is_given_up(client, proxy, proxied, namespace, monkeypatch):
    monkeypatch.setattr("reconcilekit.cache.reflector.WATCH_SECONDS", (1, 1))
    monkeypatch.setattr("reconcilekit.api.listwatch.WATCH_GRACE_SECONDS", 0.1)
    async with informed(proxied, namespace) as (_, heard):
        proxy.silence_watches()
        await client.create(config_map("a", namespace))
        await eventually(lambda: heard == [("CREATE", "a")])


async def test_an_occasional_list_finds_what_no_watch_tells(
    client, proxy, proxied, namespace, monkeypatch
):
    monkeypatch.setattr("reconcilekit.cache.reflector.RELIST_SECONDS", (0, 0))
    proxy.hold_watches()
    async with informed(proxied, namespace) as (_, heard):
        await client.create(config_map("a", namespace))
        proxy.end_watches()
        await eventually(lambda: heard == [("CREATE", "a")])


async def test_it_feeds_a_workqueue(client, namespace):
    queue = rk.Workqueue(workers=1)
    async with informed(client, namespace) as (informer, _):
        informer.subscribe(lambda change: queue.add(change.key, cause=change.cause))
        await client.create(config_map("a", namespace))
        job = await anext(queue)
        assert (job.key, job.cause) == ((namespace, "a"), rk.Cause.CREATE)


async def test_once_a_list_is_asked_for_the_watch_tells_no_more(client, namespace, monkeypatch):
    async with informed(client, namespace) as (informer, heard):
        shared, feed = informer._informer, LineSplitter.feed

        def ask_for_a_list(splitter, chunk):
            monkeypatch.undo()
            shared.reflectors[namespace].relist()
            return feed(splitter, chunk)

        lists_when_told = []
        informer.subscribe(lambda _: lists_when_told.append(shared.lists))
        monkeypatch.setattr(LineSplitter, "feed", ask_for_a_list)
        await client.create(config_map("one", namespace))
        await eventually(lambda: heard)

    assert lists_when_told == [2]
