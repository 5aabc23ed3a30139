"""What the library takes for granted about the API server."""

import contextlib
import json

import pytest

from reconcilekit.api.client import Client
from reconcilekit.api.errors import ApiError, Forbidden, Invalid, KindNotServed
from reconcilekit.api.listwatch import watch
from reconcilekit.api.write import STRATEGIC_PATCH
from reconcilekit.model.selector import Selector
from reconcilekit.testing import ControlPlane
from tests.api.helpers import config_map, install_crd
from tests.support.rbac import grant, rule
from tests.support.waiting import eventually

GROUP = "behaviour.example.com"
FINALIZERS = [f"{GROUP}/hold"]


@pytest.fixture
async def thing(client, namespace):
    await install_crd(client, GROUP, "Thing")
    metadata = {"name": "a", "namespace": namespace, "labels": {"a": "b"}, "finalizers": FINALIZERS}
    return await client.create({"apiVersion": f"{GROUP}/v1", "kind": "Thing", "metadata": metadata})


async def path_of(client, obj):
    kind = await client._rest.discovery.resolve(obj["apiVersion"], obj["kind"])
    return kind.path(obj["metadata"]["namespace"], obj["metadata"]["name"])


async def read_again(client, obj):
    metadata = obj["metadata"]
    return await client.get_or_none(type(obj), metadata["name"], namespace=metadata["namespace"])


async def event_after(client, obj, selector=None):
    async with watch(
        client._rest.connection,
        await client._rest.discovery.resolve(obj["apiVersion"], obj["kind"]),
        namespace=obj["metadata"]["namespace"],
        resource_version=obj["metadata"]["resourceVersion"],
        selector=Selector.parse(selector),
        timeout_seconds=30,
    ) as batches:
        event = await anext(e async for batch in batches for e in batch if e.type != "BOOKMARK")
    return event.type, json.loads(bytes(event.object))["metadata"]


def crd(kind, plural, spec):
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def record(**properties):
    return {"type": "object", "properties": properties}


async def established(client, definition):
    """The status of that condition, once the server has decided it."""

    async def decided():
        stored = await client.get(type(definition), definition["metadata"]["name"])
        found = {c["type"]: c["status"] for c in stored["status"].get("conditions") or ()}
        is_final = found.get("Established") == "True" or found.get("NamesAccepted") == "False"
        return is_final and found["Established"]

    return await eventually(decided)


async def test_leaving_a_selector_is_a_deleted_event_with_the_old_labels(client, thing):
    await client.patch(thing, {"metadata": {"labels": None}})

    change, metadata = await event_after(client, thing, "a=b")

    assert change == "DELETED"
    assert (metadata["labels"], metadata["finalizers"]) == ({"a": "b"}, FINALIZERS)
    assert "deletionTimestamp" not in metadata
    assert await read_again(client, thing)


async def test_removing_the_last_finalizer_deletes_and_replies_with_the_old_version(client, thing):
    await client.delete(thing)
    deleting = await read_again(client, thing)
    assert deleting["metadata"]["generation"] == thing["metadata"]["generation"] + 1
    with pytest.raises(Invalid, match="no new finalizers"):
        await client.patch(thing, {"metadata": {"finalizers": [*FINALIZERS, f"{GROUP}/late"]}})

    reply = await client.patch(thing, {"metadata": {"finalizers": None}})

    assert reply["metadata"]["resourceVersion"] == deleting["metadata"]["resourceVersion"]
    assert (await event_after(client, deleting))[0] == "DELETED"


async def test_only_a_change_moves_the_version_and_only_the_spec_the_generation(client, thing):
    assert await client.patch(thing, {"status": {"ignored": True}}) == thing
    await client.patch(thing, {"metadata": {"labels": {"c": "d"}}})
    assert (await client.patch_status(thing, {"ready": True}))["metadata"]["generation"] == 1
    assert (await client.patch(thing, {"spec": {"size": 1}}))["metadata"]["generation"] == 2


async def test_a_custom_resource_takes_no_strategic_patch(client, thing):
    path = await path_of(client, thing)
    with pytest.raises(ApiError) as raised:
        await client._rest.connection.request(
            "PATCH", path, body=b"{}", content_type=STRATEGIC_PATCH
        )
    assert raised.value.status == 415


async def test_apply_removes_an_omitted_field_only_if_nobody_else_owns_it(client, namespace):
    await client.apply(config_map("a", namespace, mine="1", shared="1"))
    await client.apply(config_map("a", namespace, shared="1"), field_manager="other")
    assert (await client.apply(config_map("a", namespace)))["data"] == {"shared": "1"}


async def test_a_job_orphans_its_pods_unless_the_delete_says_otherwise(client, namespace):
    pod = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "none"}]}
    job = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": pod}}}
    job["metadata"] = {"generateName": "job-", "namespace": namespace, "finalizers": FINALIZERS}

    plain = await client.create(job)
    reply = await client._rest.connection.request("DELETE", await path_of(client, plain))
    assert "orphan" in json.loads(reply)["metadata"]["finalizers"]

    job["metadata"]["labels"] = {"deleted-by": "client"}
    ours = await client.create(job)
    await client.delete(ours)
    _, metadata = await event_after(client, ours, "deleted-by")
    assert metadata["deletionTimestamp"]
    assert metadata["finalizers"] == FINALIZERS


async def test_blocking_an_owners_deletion_can_need_update_on_its_finalizers():
    flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"
    account = ("default", "operator")
    async with (
        ControlPlane(api_server_flags=[flag]) as plane,
        Client.connect(kubeconfig=plane.kubeconfig) as admin,
    ):
        operator = admin.impersonate(user="system:serviceaccount:default:operator")
        await grant(admin, account, [rule("", "configmaps", ["create", "update", "delete"])])
        owner = await admin.create(config_map("owner", "default"))
        reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner"}
        reference |= {"uid": owner["metadata"]["uid"], "blockOwnerDeletion": True}
        child = config_map("child", "default")
        child["metadata"]["ownerReferences"] = [reference]

        with pytest.raises(Forbidden, match="cannot set blockOwnerDeletion"):
            await operator.create(child)
        await grant(admin, account, [rule("", "configmaps/finalizers", ["update"])])
        assert (await operator.create(child))["metadata"]["ownerReferences"] == [reference]


async def test_a_nested_default_needs_its_parent_and_must_validate(client):
    inner = record(size={"type": "integer", "default": 1})
    spec = record(bare=inner, defaulted=inner | {"default": {}})
    definition = await client.create(crd("Nest", "nests", spec))
    assert await established(client, definition) == "True"
    body = {"apiVersion": f"{GROUP}/v1", "kind": "Nest", "metadata": {"name": "a"}, "spec": {}}

    async def create():
        with contextlib.suppress(KindNotServed):
            return await client.create(body)

    assert (await eventually(create))["spec"] == {"defaulted": {"size": 1}}
    with pytest.raises(Invalid, match="default"):
        await client.create(crd("Bad", "bads", {"type": "integer", "minimum": 1, "default": 0}))


async def test_a_rule_over_unbounded_text_is_too_costly(client):
    rules = {"x-kubernetes-validations": [{"rule": "self.all(item, item.contains('needle'))"}]}
    unbounded = {"type": "array", "items": {"type": "string"}} | rules
    with pytest.raises(Invalid, match=r"exceeds budget.*maxItems"):
        await client.create(crd("Costly", "costlies", unbounded))

    bounded = unbounded | {"maxItems": 100, "items": {"type": "string", "maxLength": 100}}
    assert await client.create(crd("Costly", "costlies", bounded))


async def test_a_crd_that_was_accepted_is_not_served_unless_established(client, thing):
    clashing = await client.create(crd("Thing", "otherthings", record()))

    assert await established(client, clashing) == "False"
    with pytest.raises(KindNotServed):
        await client._rest.connection.request("GET", f"/apis/{GROUP}/v1/otherthings")
