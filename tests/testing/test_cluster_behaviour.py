"""What a cluster's controller manager does for RBAC and deletion, the local plane does too."""

import json

import pytest

import reconcilekit as rk
from reconcilekit.testing import ControlPlane
from tests.support.waiting import eventually

Role = rk.Untyped.of("rbac.authorization.k8s.io/v1", "ClusterRole")
DISK = {"accessModes": ["ReadWriteOnce"]}


def grants(role):
    return {
        (verb, resource)
        for rule in role.get("rules") or ()
        for verb in rule["verbs"]
        for resource in rule["resources"]
    }


def test_the_default_roles_are_filled_when_the_plane_is_handed_over():
    with ControlPlane() as plane:
        found = plane.kubectl("get", "clusterroles", "view", "edit", "admin", "--output=json")
    view, edit, admin = map(grants, json.loads(found)["items"])
    assert view < edit < admin
    assert ("list", "pods") in view
    assert ("get", "secrets") in edit - view
    assert ("create", "rolebindings") in admin - edit


async def test_a_role_that_is_added_later_is_aggregated(client, namespace):
    labels = {"rbac.authorization.k8s.io/aggregate-to-view": "true"}
    rule = {"apiGroups": ["example.com"], "resources": [namespace], "verbs": ["get"]}
    role = await client.create(Role(metadata={"name": namespace, "labels": labels}, rules=[rule]))

    async def has_reached_admin():
        return ("get", namespace) in grants(await client.get(Role, "admin"))

    await eventually(has_reached_admin)
    await client.delete(role)


async def delete_and_wait(client, kind, name):
    async def is_gone():
        return await client.get_or_none(kind, name) is None

    await client.delete(kind, name)
    await eventually(is_gone, timeout=60, every=0.1)


async def test_a_namespace_with_a_claim_ends(client, namespace):
    claim = rk.Untyped.of("v1", "PersistentVolumeClaim")
    spec = DISK | {"resources": {"requests": {"storage": "1Gi"}}}
    stored = await client.create(claim(metadata={"name": "a", "namespace": namespace}, spec=spec))
    assert stored["metadata"]["finalizers"]
    await delete_and_wait(client, rk.Untyped.of("v1", "Namespace"), namespace)


@pytest.fixture
def protected_kinds(control_plane):
    """The cluster-scoped kinds that this version of Kubernetes gives a protection finalizer."""
    volume = DISK | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}}
    kinds = {rk.Untyped.of("v1", "PersistentVolume"): {"spec": volume}}
    if "volumeattributesclasses" in control_plane.kubectl("api-resources", "--output=name"):
        kind = rk.Untyped.of("storage.k8s.io/v1", "VolumeAttributesClass")
        kinds[kind] = {"driverName": "example.com", "parameters": {"speed": "high"}}
    return kinds


async def test_what_has_a_protection_finalizer_can_be_deleted(client, namespace, protected_kinds):
    for kind, fields in protected_kinds.items():
        stored = await client.create(kind(metadata={"name": namespace}, **fields))
        assert stored["metadata"]["finalizers"]
        await delete_and_wait(client, kind, namespace)
