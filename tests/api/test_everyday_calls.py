"""Field selectors, dry runs, replace, collections and subresources, without a cache."""

import attrs
import pytest
from kubernetes_asyncio.client import (
    AuthenticationV1TokenRequest,
    V1ConfigMap,
    V1Deployment,
    V1Node,
    V1Pod,
    V1Service,
    V1TokenRequestSpec,
)

import reconcilekit as rk
from reconcilekit.api.errors import LeaseLost
from tests.api.helpers import cluster_of, config_map, install_crd, kubeconfig, username
from tests.support.kubelet import node, pod

ON = {"on": "yes"}
GROUP = "everyday.example.com"
RawCrate = rk.Untyped.of(f"{GROUP}/v1", "Crate")


@attrs.define
class Item:
    name: str
    count: int = 1


@attrs.define
class CrateSpec:
    label: str | None = None
    size: int = 7
    items: list[Item] = attrs.Factory(list)


@rk.resource(group=GROUP, version="v1", external=True)
class Crate(rk.Resource):
    spec: CrateSpec


def deployment(namespace):
    template = {"metadata": {"labels": ON}, "spec": pod("", "")["spec"]}
    spec = {"replicas": 2, "selector": {"matchLabels": ON}, "template": template}
    metadata = {"name": "web", "namespace": namespace}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def account(namespace):
    metadata = {"name": "robot", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}


async def names(client, cls, namespace, **options):
    return [one.metadata.name for one in await client.list(cls, namespace=namespace, **options)]


async def test_a_list_takes_a_field_selector_as_text_or_as_a_dict(client, namespace):
    await client.create(pod("a", namespace, labels=ON, schedulerName="x"))
    await client.create(pod("b", namespace, schedulerName="x"))
    await client.create(pod("c", namespace))

    async def found(fields, **options):
        return await names(client, V1Pod, namespace, field_selector=fields, **options)

    assert await found({"spec.schedulerName": "x"}) == ["a", "b"]
    assert await found("spec.schedulerName!=x") == ["c"]
    assert await found("spec.schedulerName=x", selector=ON) == ["a"]
    assert await found({"spec.schedulerName": "x,metadata.name=a"}) == []
    with pytest.raises(rk.ApiError, match=r"spec\.nope"):
        await found("spec.nope=x")


def every_write(client, stored, namespace, **options):
    """`stored` is a pod with the label `ON`."""
    labelled = {**stored, "metadata": {**stored["metadata"], "labels": {"on": "no"}}}
    binding = {"target": {"name": "nowhere"}}
    return [
        lambda: client.create(pod("new", namespace), **options),
        lambda: client.apply(pod("a", namespace, labels={"on": "no"}), **options),
        lambda: client.patch(stored, {"metadata": {"labels": {"on": "no"}}}, **options),
        lambda: client.replace(labelled, **options),
        lambda: client.patch_status(stored, {"message": "hi"}, **options),
        lambda: client.delete(stored, **options),
        lambda: client.delete_collection(V1Pod, namespace=namespace, selector=ON, **options),
        lambda: client.evict(stored, **options),
        lambda: client.evict("a", namespace=namespace, **options),
        lambda: client.create_subresource(stored, subresource="binding", body=binding, **options),
    ]


async def test_a_dry_run_of_any_write_answers_and_stores_nothing(client, namespace):
    stored = await client.create(pod("a", namespace, labels=ON))
    replies = [await write() for write in every_write(client, stored, namespace, dry_run=True)]

    assert replies[0]["spec"]["restartPolicy"] == "Always"
    assert [one["metadata"]["labels"] for one in replies[1:4]] == [{"on": "no"}] * 3
    assert replies[4]["status"]["message"] == "hi"
    assert replies[6] == [rk.Key(namespace, "a")]
    assert await client.list(type(stored), namespace=namespace) == [stored]
    with pytest.raises(rk.Invalid):
        await client.create(pod("Bad Name", namespace), dry_run=True)


async def test_no_write_is_sent_without_the_lease(client, namespace):
    stored = await client.create(pod("a", namespace, labels=ON))

    def guard():
        raise LeaseLost("lost")

    guarded = rk.Client(attrs.evolve(client._rest, guard=guard))
    for write in every_write(guarded, stored, namespace):
        with pytest.raises(LeaseLost):
            await write()
    assert await guarded.list(type(stored), namespace=namespace) == [stored]


async def test_replace_stores_changes_and_removals_but_only_on_the_version_read(client, namespace):
    await client.create(config_map("a", namespace, labels=ON, keep="1", drop="2"))
    read = await client.get(V1ConfigMap, "a", namespace=namespace)
    read.data, read.metadata.labels = {"keep": "3"}, None

    stored = await client.replace(read)
    assert (stored.data, stored.metadata.labels) == ({"keep": "3"}, None)
    with pytest.raises(rk.Conflict, match="Read it again"):
        await client.replace(read)
    with pytest.raises(rk.SetupError, match="no resourceVersion"):
        await client.replace(config_map("a", namespace))
    await client.delete(stored)
    with pytest.raises(rk.NotFound):
        await client.replace(stored)


async def test_replace_keeps_what_the_class_does_not_declare_and_adds_no_default(client, namespace):
    await install_crd(client, GROUP, "Crate", status=False)
    items = [{"name": "x", "colour": "red"}, {"name": "y", "colour": "blue"}]
    spec = {"label": "old", "items": items, "extra": {"deep": None}}
    metadata = {"name": "a", "namespace": namespace}
    await client.create(RawCrate(metadata=metadata, spec=spec, status={"seen": 1}))

    crate = await client.get(Crate, "a", namespace=namespace)
    crate.spec.label = None
    del crate.spec.items[0]
    crate.spec.items[0].count = 5
    await client.replace(crate)

    raw = await client.get(RawCrate, "a", namespace=namespace)
    assert raw["spec"] == {"items": [items[1] | {"count": 5}], "extra": {"deep": None}}
    assert raw["status"] == {"seen": 1}


async def test_a_collection_is_deleted_by_labels_or_fields_in_one_namespace(
    client, control_plane, namespace
):
    elsewhere = control_plane.create_namespace()
    await client.create(pod("a", elsewhere, labels=ON))
    for name, labels in ("a", ON), ("b", None), ("c", None):
        await client.create(pod(name, namespace, labels=labels))

    async def delete(**options):
        return [key.name for key in await client.delete_collection(V1Pod, **options)]

    assert await delete(namespace=namespace, selector=rk.as_selector(None)) == []
    assert await delete(namespace=namespace, field_selector={"metadata.name": ""}) == []
    assert await delete(namespace=namespace, selector=ON) == ["a"]
    assert await delete(namespace=namespace, field_selector={"metadata.name": "b"}) == ["b"]
    assert await delete(namespace=namespace, everything=True) == ["c"]
    assert await names(client, V1Pod, namespace) == []
    assert await names(client, V1Pod, elsewhere) == ["a"]


@pytest.mark.parametrize(
    ("cls", "options", "told"),
    [
        (V1Pod, {}, "everything=True"),
        (V1Pod, {"selector": {}, "field_selector": {}}, "everything=True"),
        (V1Pod, {"selector": " ", "field_selector": " "}, "everything=True"),
        (V1Pod, {"selector": rk.as_selector({})}, "everything=True"),
        (V1Pod, {"everything": "false"}, "everything=True"),
        (V1Pod, {"selector": ON, "namespace": ""}, "one namespace"),
        (V1Node, {"selector": ON, "namespace": "a"}, "cluster-scoped"),
    ],
)
async def test_a_collection_that_may_be_wider_than_meant_is_refused(
    proxied, proxy, cls, options, told
):
    with pytest.raises(rk.SetupError, match=told):
        await proxied.delete_collection(cls, **options)
    assert not proxy.seen(method="DELETE")


async def test_scale_is_read_and_patched(client, namespace):
    web = await client.create(deployment(namespace))
    await client.patch(web, {"spec": {"replicas": 9}}, subresource="scale", dry_run=True)
    assert (await client.get_subresource(web, subresource="scale"))["spec"] == {"replicas": 2}

    await client.patch(web, {"spec": {"replicas": 3}}, subresource="scale")
    scale = await client.get_subresource(
        V1Deployment, "web", namespace=namespace, subresource="scale"
    )
    assert (scale["kind"], scale["spec"]) == ("Scale", {"replicas": 3})


async def test_a_requested_token_works_and_is_not_logged(
    client, control_plane, namespace, caplog, capfd
):
    caplog.set_level("DEBUG")
    robot = await client.create(account(namespace))
    body = AuthenticationV1TokenRequest(spec=V1TokenRequestSpec(audiences=[]))
    reply = await client.create_subresource(robot, subresource="token", body=body)

    token = reply["status"]["token"]
    config = kubeconfig(cluster_of(control_plane), {"token": token})
    async with rk.Client.connect(kubeconfig=config) as as_robot:
        assert await username(as_robot) == f"system:serviceaccount:{namespace}:robot"
    assert token not in caplog.text + "".join(capfd.readouterr())


async def test_an_eviction_obeys_budgets_and_spares_a_successor(client, namespace):
    first = await client.create(pod("a", namespace, labels=ON))
    await client.evict(first)
    second = await client.create(pod("a", namespace, labels=ON))
    # For a pending pod, the server would retry the conflict for 10 s.
    await client.patch_status(second, {"phase": "Running"})
    with pytest.raises(rk.Conflict):
        await client.evict(first)

    budget = await client.create(
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
        | {"metadata": {"name": "a", "namespace": namespace}}
        | {"spec": {"minAvailable": 1, "selector": {"matchLabels": ON}}}
    )
    await client.patch_status(budget, {"observedGeneration": 1, "desiredHealthy": 1})
    with pytest.raises(rk.ApiError) as refused:
        await client.evict(second)
    assert (refused.value.status, refused.value.causes) == (429, ("DisruptionBudget",))

    await client.delete(budget)
    await client.evict("a", namespace=namespace)
    assert await names(client, V1Pod, namespace) == []


async def test_logs_come_as_the_text_that_they_are(client, namespace, tmp_path):
    text = "[" * 2000 + "é\n"
    async with node(client, namespace, tmp_path, log=text.encode() + b"\xff") as queries:
        running = await client.create(pod("a", namespace, nodeName=namespace))
        assert await client.logs(running) == text + "\N{REPLACEMENT CHARACTER}"
        options = {"tail_lines": 0, "since_seconds": 5, "limit_bytes": 9, "container": "main"}
        await client.logs("a", namespace=namespace, previous=True, timestamps=True, **options)
        with pytest.raises(rk.ApiError, match="container a&b is not valid"):
            await client.logs(running, container="a&b")
    sent = {"tailLines": "0", "sinceSeconds": "5", "limitBytes": "9"}
    assert queries == [{}, sent | {"previous": "true", "timestamps": "true"}]


async def test_a_wrong_subresource_call_names_the_way_out(client, namespace):
    unscheduled = await client.create(pod("a", namespace))
    for subresource, told in ("log", "logs()"), ("exec", "websocket=True"), ("", "no subresource"):
        with pytest.raises(rk.SetupError, match=told):
            await client.get_subresource(unscheduled, subresource=subresource)
    with pytest.raises(rk.SetupError, match="a model or a dict"):
        await client.create_subresource(unscheduled, subresource="binding", body="node-1")
    with pytest.raises(rk.SetupError, match="not a ConfigMap"):
        await client.evict(config_map("a", namespace))
    with pytest.raises(rk.NotFound, match="services/scale"):
        await client.get_subresource(V1Service, "a", subresource="scale")
    with pytest.raises(rk.NotFound):
        await client.logs("missing", namespace=namespace)
