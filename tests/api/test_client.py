import copy
import subprocess
import sys
import time

import attrs
import pytest
from kubernetes_asyncio.client import (
    V1ConfigMap,
    V1Deployment,
    V1Namespace,
    V1ObjectMeta,
    V1Secret,
    V1Service,
)

from reconcilekit.api.client import Client
from reconcilekit.api.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Forbidden,
    Invalid,
    KindNotServed,
    NotFound,
)
from reconcilekit.model.codec import metadata_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.resource import Resource, resource
from reconcilekit.model.untyped import Untyped
from tests.api.helpers import cluster_of, config_map, install_crd, kubeconfig
from tests.support.waiting import eventually

GROUP = "client.example.com"


@attrs.define
class GadgetStatus:
    ready_parts: int = 0


@resource(group=GROUP, version="v1")
class Gadget(Resource):
    data: dict[str, str] = attrs.Factory(dict)
    status: GadgetStatus = attrs.Factory(GadgetStatus)


class Note(Untyped, api_version=f"{GROUP}/v1", kind="Note"):
    pass


@pytest.fixture
async def crds(client):
    await install_crd(client, GROUP, "Gadget")
    await install_crd(client, GROUP, "Note", status=False)


@pytest.fixture(params=[V1ConfigMap, Gadget, Note])
def cls(request, crds):
    return request.param


def make(cls, name, namespace, *, labels=None, **data):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    if cls is Note:
        return Note(metadata=metadata, data=data)
    meta = V1ObjectMeta if cls is V1ConfigMap else ObjectMeta
    return cls(metadata=meta(**metadata), data=data)


def data_of(obj):
    return obj["data"] if isinstance(obj, dict) else obj.data


async def test_an_object_is_created_read_and_deleted(client, namespace, cls):
    created = await client.create(make(cls, "a", namespace, size="1"))
    assert type(created) is cls
    assert await client.get(cls, "a", namespace=namespace) == created
    with pytest.raises(AlreadyExists):
        await client.create(created)

    await client.delete(created)

    assert await client.get_or_none(cls, "a", namespace=namespace) is None
    await client.delete(created, missing_ok=True)
    with pytest.raises(NotFound, match='"a" not found'):
        await client.delete(cls, "a", namespace=namespace)


async def test_a_list_is_scoped_by_namespace_and_selector(client, namespace, cls):
    labelled = await client.create(make(cls, "a", namespace, labels={"of": namespace}))
    plain = await client.create(make(cls, "b", namespace))

    assert await client.list(cls, namespace=namespace) == [labelled, plain]
    assert await client.list(cls, selector={"of": namespace}) == [labelled]
    assert await client.list(cls, namespace=namespace, selector="!of") == [plain]


async def test_apply_removes_what_it_omits_and_respects_others_unless_forced(
    client, namespace, cls
):
    await client.apply(make(cls, "a", namespace, size="1", colour="red"))
    assert data_of(await client.apply(make(cls, "a", namespace, size="1"))) == {"size": "1"}

    rival = make(cls, "a", namespace, size="2")
    with pytest.raises(Conflict, match="reconcilekit"):
        await client.apply(rival, field_manager="rival", force=False)
    assert data_of(await client.apply(rival, field_manager="rival")) == {"size": "2"}


async def test_a_stale_copy_can_be_applied_and_is_left_unchanged(client, namespace, cls):
    stale = await client.create(make(cls, "a", namespace, size="1"))
    before = copy.deepcopy(stale)
    await client.patch(stale, {"data": {"size": "2"}})

    assert data_of(await client.apply(stale)) == {"size": "1"}
    assert stale == before


async def test_merge_and_json_patches_work_by_object_or_name(client, namespace, cls):
    obj = await client.create(make(cls, "a", namespace, size="1", colour="red"))
    assert data_of(await client.patch(obj, {"data": {"colour": None}})) == {"size": "1"}

    operations = [{"op": "replace", "path": "/data/size", "value": "2"}]
    patched = await client.patch(cls, "a", operations, namespace=namespace, strategy="json")
    assert data_of(patched) == {"size": "2"}

    lock = {"metadata": {"resourceVersion": metadata_of(obj).resource_version}}
    with pytest.raises(Conflict) as raised:
        await client.patch(obj, lock | {"data": {"size": "3"}})
    assert not isinstance(raised.value, AlreadyExists)


async def test_delete_spares_a_successor_of_the_same_name(client, namespace, cls):
    first = await client.create(make(cls, "a", namespace))
    await client.delete(first)
    second = await client.create(make(cls, "a", namespace))

    with pytest.raises(Conflict):
        await client.delete(first)
    assert await client.get(cls, "a", namespace=namespace) == second


async def test_a_strategic_patch_merges_lists_of_built_in_kinds_only(client, namespace, crds):
    service = config_map("a", namespace) | {"kind": "Service", "spec": {"ports": [port("a", 1)]}}
    await client.create(service)
    patch = {"spec": {"ports": [port("b", 2)]}}

    patched = await client.patch(V1Service, "a", patch, namespace=namespace, strategy="strategic")

    assert {item.port for item in patched.spec.ports} == {1, 2}
    with pytest.raises(SetupError, match="Gadget is a custom resource"):
        await client.patch(Gadget, "a", patch, namespace=namespace, strategy="strategic")


def port(name, number):
    return {"name": name, "port": number}


async def test_status_is_written_with_or_without_a_subresource(client, namespace, crds):
    gadget = await client.create(make(Gadget, "a", namespace))
    assert (await client.patch_status(gadget, {"readyParts": 2})).status.ready_parts == 2
    typed = await client.patch(gadget, {"status": GadgetStatus(3)}, subresource="status")
    assert typed.status.ready_parts == 3

    note = await client.apply(Note(make(Note, "a", namespace), status={"ignored": True}))
    assert (await client.patch_status(note, {"seen": True}))["status"] == {"seen": True}


async def test_a_patch_of_the_scale_returns_the_object_itself(client, namespace):
    labels = {"app": "a"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    await client.create(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "a", "namespace": namespace},
            "spec": {"selector": {"matchLabels": labels}, "template": pod},
        }
    )
    scaled = await client.patch(
        V1Deployment, "a", {"spec": {"replicas": 3}}, namespace=namespace, subresource="scale"
    )
    assert (scaled.spec.replicas, scaled.spec.template.spec.containers[0].name) == (3, "a")


async def test_the_contexts_namespace_is_the_default_where_one_applies(control_plane, namespace):
    admin = {"token": control_plane.token}
    config = kubeconfig(cluster_of(control_plane), admin, namespace=namespace)
    async with Client.connect(kubeconfig=config) as client:
        created = await client.create(V1ConfigMap(metadata=V1ObjectMeta(generate_name="a-")))
        assert created.metadata.namespace == namespace
        assert await client.get(V1ConfigMap, created.metadata.name) == created
        assert (await client.get(V1Namespace, namespace)).metadata.namespace is None


async def test_the_guard_stops_writes_and_not_reads(client, namespace):
    def guard():
        raise LookupError

    guarded = Client(attrs.evolve(client._rest, namespace=namespace, guard=guard))
    with pytest.raises(LookupError):
        await guarded.create(config_map("a", namespace))
    assert await guarded.get_or_none(V1ConfigMap, "a") is None


async def test_a_missing_permission_is_named_with_the_rule_that_grants_it(
    control_plane, namespace, crds
):
    async with Client.connect(kubeconfig=control_plane.kubeconfig_for("nobody")) as client:
        with pytest.raises(Forbidden) as raised:
            await client.patch_status(make(Gadget, "a", namespace), {"readyParts": 1})
        with pytest.raises(Forbidden, match=r"list secrets of the core API group.*ClusterRole"):
            await client.list(V1Secret)
    message = str(raised.value)
    assert f"patch gadgets/status of API group {GROUP} in namespace {namespace}" in message
    assert 'resources: ["gadgets/status"], verbs: ["patch"]' in message


async def test_a_refusal_that_no_role_would_fix_suggests_none(client):
    with pytest.raises(Forbidden, match="may not be deleted") as raised:
        await client.delete(V1Namespace, "default")
    assert "Role" not in str(raised.value)


async def test_an_invalid_object_names_its_field_and_cause(client, namespace):
    with pytest.raises(Invalid, match=r"metadata\.name") as raised:
        await client.create(config_map("Not Valid", namespace))
    assert raised.value.causes == ("FieldValueInvalid",)


async def test_a_refused_write_does_not_quote_a_secret(client, namespace):
    metadata = V1ObjectMeta(name="a", namespace=namespace)
    secret = await client.create(V1Secret(metadata=metadata, data={"password": "aHVudGVyMg=="}))
    with pytest.raises(ApiError) as patched:
        await client.patch(secret, {"immutable": "yes"})
    with pytest.raises(ApiError) as applied:
        await client.apply(V1Secret(metadata=metadata, string_data={"pin": 918273645}))
    assert "aHVudGVyMg" not in str(patched.value)
    assert "918273645" not in str(applied.value)


async def test_a_removed_crd_is_not_mistaken_for_a_missing_object(client, namespace):
    crd = await install_crd(client, f"{namespace}.example.com", "Brief")
    brief = Untyped.of(f"{namespace}.example.com/v1", "Brief")
    assert await client.get_or_none(brief, "a") is None
    await client.delete(crd)

    async def reported():
        try:
            return await client.get_or_none(brief, "a")
        except KindNotServed as error:
            return str(error)

    assert "CRD" in await eventually(reported)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.get(V1ConfigMap, ""), "has no name"),
        (lambda client: client.delete(V1ConfigMap), "has no name"),
        (lambda client: client.delete(V1ConfigMap()), "has no name"),
        (lambda client: client.apply(V1ConfigMap()), "has no name"),
        (lambda client: client.delete(V1ConfigMap, ".."), "not a possible name"),
        (lambda client: client.delete(config_map("a", "a"), namespace="b"), "goes with a class"),
        (lambda client: client.patch(V1ConfigMap, "a", []), "strategy='json'"),
        (lambda client: client.patch(V1ConfigMap, "a", {}, strategy="x"), "no strategy 'x'"),
        (lambda client: client.list(V1ConfigMap, selector="a in b"), "selector"),
    ],
)
async def test_a_call_that_cannot_work_is_refused_before_it_is_sent(proxy, proxied, call, message):
    with pytest.raises(SetupError, match=message):
        await call(proxied)
    assert not proxy.requests


def test_the_client_does_not_load_the_generated_models():
    code = "import sys, reconcilekit.api.client; assert 'kubernetes_asyncio' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_applying_empty_metadata_again_is_no_write(client, namespace):
    wanted = config_map("one", namespace)
    wanted["metadata"] |= {"labels": {}, "annotations": {}, "finalizers": [], "ownerReferences": []}
    labelled = wanted | {"metadata": wanted["metadata"] | {"labels": {"a": "b"}}}
    await client.apply(labelled)
    first = await client.apply(wanted)
    assert "labels" not in first["metadata"]
    # The time in managedFields counts whole seconds.
    second = int(time.time())
    await eventually(lambda: int(time.time()) > second)
    assert await client.apply(wanted) == first
