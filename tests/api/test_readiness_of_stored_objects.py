"""`readiness` on what the API server defaults. No workload controller runs, so tests stand in."""

import pytest
from kubernetes_asyncio import client as models

import reconcilekit as rk
from tests.support.waiting import eventually

LABELS = {"app": "one"}
POD = {"containers": [{"name": "one", "image": "one"}]}
TEMPLATE = {"metadata": {"labels": LABELS}, "spec": POD}
SELECTOR = {"selector": {"matchLabels": LABELS}}
WORKLOAD = SELECTOR | {"template": TEMPLATE}
JOB = {"template": {"spec": POD | {"restartPolicy": "Never"}}}
CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
SERVICE = {"ports": [{"port": 80}]}

SEEN = {"observedGeneration": 1}
AVAILABLE = SEEN | {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}
UPDATED = AVAILABLE | {"updatedReplicas": 1}
NODES = {"desiredNumberScheduled": 1, "updatedNumberScheduled": 1, "numberAvailable": 1}
COMPLETE = {
    "startTime": "2025-01-01T00:00:00Z",
    "completionTime": "2025-01-01T00:00:01Z",
    "conditions": [{"type": one, "status": "True"} for one in ("SuccessCriteriaMet", "Complete")],
}
RUNNING = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
ADDRESS = {"loadBalancer": {"ingress": [{"ip": "127.0.0.1"}]}}


async def create(client, namespace, kind, spec):
    api_version, name = kind.split()
    metadata = {"name": "one", "namespace": namespace}
    return await client.create(rk.Untyped.of(api_version, name)(metadata=metadata, spec=spec))


async def stored_readiness(client, obj):
    """The same from a model as from plain JSON."""
    metadata = obj["metadata"]
    name, namespace = metadata["name"], metadata.get("namespace")
    [found] = {
        rk.readiness(await client.get(cls, name, namespace=namespace))
        for cls in (type(obj), getattr(models, f"V1{obj['kind']}"))
    }
    return found


@pytest.mark.parametrize(
    ("kind", "spec", "reason", "status"),
    [
        ("apps/v1 Deployment", WORKLOAD, "NotObserved", UPDATED),
        ("apps/v1 Deployment", WORKLOAD | {"replicas": 0}, "NotObserved", SEEN),
        ("apps/v1 StatefulSet", WORKLOAD, "NotObserved", UPDATED),
        ("apps/v1 DaemonSet", WORKLOAD, "NotObserved", SEEN | NODES),
        ("apps/v1 ReplicaSet", WORKLOAD, "NotObserved", AVAILABLE),
        ("v1 ReplicationController", {"template": TEMPLATE}, "NotObserved", AVAILABLE),
        ("policy/v1 PodDisruptionBudget", SELECTOR, "NotObserved", SEEN),
        ("batch/v1 Job", JOB, "JobNotComplete", COMPLETE),
        ("v1 Pod", POD, "PodNotReady", RUNNING),
        ("v1 PersistentVolumeClaim", CLAIM, "NotBound", {"phase": "Bound"}),
        ("v1 Service", SERVICE | {"type": "LoadBalancer"}, "NoAddress", ADDRESS),
    ],
)
async def test_a_new_object_waits_for_its_status(client, namespace, kind, spec, reason, status):
    obj = await create(client, namespace, kind, spec)
    found = await stored_readiness(client, obj)
    assert (found.state, found.reason) == ("progressing", reason)

    await client.patch_status(obj, status)
    assert await stored_readiness(client, obj)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("v1 Service", SERVICE),
        ("batch/v1 CronJob", {"schedule": "@daily", "jobTemplate": {"spec": JOB}}),
    ],
)
async def test_some_kinds_are_ready_at_once(client, namespace, kind, spec):
    assert await stored_readiness(client, await create(client, namespace, kind, spec))


async def test_an_edit_or_a_deletion_ends_readiness(client, namespace):
    obj = await create(client, namespace, "apps/v1 Deployment", WORKLOAD)
    assert rk.readiness(await client.patch_status(obj, UPDATED))

    edit = {"metadata": {"finalizers": ["example.com/hold"]}, "spec": {"minReadySeconds": 1}}
    assert rk.readiness(await client.patch(obj, edit)).reason == "NotObserved"

    await client.delete(obj)
    assert (await stored_readiness(client, obj)).reason == "Terminating"
    await client.patch(obj, {"metadata": {"finalizers": None}})


async def test_the_servers_own_statuses_are_ready(client, namespace):
    home = await client.get(models.V1Namespace, namespace)
    assert rk.readiness(home).message == f"Namespace {namespace} is ready"
    assert rk.readiness(
        await eventually(lambda: client.get_or_none(models.V1APIService, "v1.apps"))
    )


async def test_a_crd_is_ready_once_established_and_fails_if_its_kind_is_taken(client, namespace):
    group = f"{namespace}.example.com"
    cls = rk.Untyped.of("apiextensions.k8s.io/v1", "CustomResourceDefinition")
    schema = {"openAPIV3Schema": {"type": "object"}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}

    async def settled(plural):
        names = {"plural": plural, "kind": "Thing"}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
        crd = await client.create(cls(metadata={"name": f"{plural}.{group}"}, spec=spec))
        assert rk.readiness(crd).reason == "NotEstablished"

        async def is_decided():
            return rk.readiness(await client.get(cls, f"{plural}.{group}")).state != "progressing"

        await eventually(is_decided)
        return crd

    first, second = await settled("things"), await settled("others")
    assert await stored_readiness(client, first)
    assert (await stored_readiness(client, second)).state == "failed"
    await client.delete(second)
    await client.delete(first)
