"""`recreate` deletes a child only where that is the one way to change it."""

import contextlib

import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from tests.support.children import (
    PRUNES,
    child,
    job,
    set_source,
    workload,
)
from tests.support.gadgets import NO_RETRIES, Noting, gadget
from tests.support.waiting import eventually


@pytest.fixture
def recreating(client, namespace, operate):
    """Gives the Manager, the first Job, and a list of the images in Jobs that applies returned."""

    @contextlib.asynccontextmanager
    async def start():
        images = []

        async def act(obj, ctx):
            image, _, policy = obj.spec.source.partition(" ")
            stored = await ctx.apply(job(image, restartPolicy=policy or "Never"), recreate=True)
            images.append(stored["spec"]["template"]["spec"]["containers"][0]["image"])

        await client.create(gadget(namespace, source="first"))
        async with operate(Noting(act, **PRUNES), backoff=NO_RETRIES) as manager:
            await manager.wait_settled()
            yield manager, await client.get(k8s.V1Job, "job", namespace=namespace), images

    return start


async def test_a_changed_job_is_made_anew(client, namespace, recreating):
    async with recreating() as (manager, first, images):
        await set_source(client, namespace, "second")
        await manager.wait_settled()
        assert (images[-1], manager.failures()) == ("second", {})
    assert (
        await client.get(k8s.V1Job, "job", namespace=namespace)
    ).metadata.uid != first.metadata.uid


async def test_a_typo_recreates_nothing(client, namespace, recreating):
    async with recreating() as (manager, first, _):
        await set_source(client, namespace, "second Nevr")
        assert "Nevr" in str(await eventually(manager.failures))
    assert (await client.get(k8s.V1Job, "job", namespace=namespace)).metadata == first.metadata


async def test_a_job_that_is_not_ours_is_not_recreated(client, namespace, recreating):
    async with recreating() as (manager, first, _):
        foreign = job("foreign")
        foreign["metadata"]["namespace"] = namespace
        await set_source(client, namespace, "first Nevr")
        await eventually(manager.failures)
        await client.delete(first)
        foreign = await client.create(foreign)
        await set_source(client, namespace, "second")
        await eventually(lambda: "Nevr" not in str(manager.failures()) and manager.failures())
    assert (await client.get(k8s.V1Job, "job", namespace=namespace)).metadata.uid == foreign[
        "metadata"
    ]["uid"]


async def test_a_pass_ends_until_the_old_child_has_gone(client, namespace, recreating):
    async with recreating() as (manager, first, images):
        await client.patch(first, {"metadata": {"finalizers": ["example.com/hold"]}})
        await set_source(client, namespace, "second")
        await manager.wait_settled()
        assert (images[-1], manager.failures()) == ("first", {})
        await client.patch(first, {"metadata": {"finalizers": None}})
        await eventually(lambda: images[-1] == "second")


def recreator(documents, cls, **watch):
    async def act(obj, ctx):
        for document in documents:
            await ctx.apply(document, recreate=True)

    return Noting(act, owns=(rk.Watch(cls, **watch),), prunes=(cls,))


async def uid_of(client, namespace, cls, name="child"):
    return (await client.get(cls, name, namespace=namespace)).metadata.uid


def service(**spec):
    return child("v1", "Service", spec={"ports": [{"port": 80}], **spec})


def balancer(name):
    ports = [{"port": 80, "nodePort": 30777}]
    return service(type="LoadBalancer", loadBalancerClass=f"example.com/{name}", ports=ports)


def binding(role):
    reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role}
    return child("rbac.authorization.k8s.io/v1", "RoleBinding", roleRef=reference)


def pod(*containers, **spec):
    return child(
        "v1",
        "Pod",
        spec={"containers": [{"name": name, "image": "a"} for name in containers], **spec},
    )


def stateful(name):
    return workload("StatefulSet", spec={"serviceName": name})


@pytest.mark.parametrize(
    ("cls", "before", "after", "told"),
    [
        (k8s.V1Service, service(), service(clusterIP="None"), ""),
        (k8s.V1RoleBinding, binding("view"), binding("edit"), ""),
        (k8s.V1StatefulSet, stateful("a"), stateful("b"), ""),
        (k8s.V1Pod, pod("a"), pod("a", "b"), ""),
        (
            k8s.V1Deployment,
            workload(),
            workload(spec={"strategy": {"type": "Recreate"}}),
            "rollingUpdate",
        ),
        (k8s.V1Service, balancer("a"), balancer("b"), "not deleted while the server would refuse"),
    ],
)
async def test_only_an_immutable_field_of_a_creatable_child_counts(
    client, namespace, operate, cls, before, after, told
):
    await eventually(
        lambda: client.get_or_none(k8s.V1ServiceAccount, "default", namespace=namespace)
    )
    await client.create(gadget(namespace))
    async with operate(recreator(documents := [before], cls), backoff=NO_RETRIES) as manager:
        await manager.wait_settled()
        first, documents[:] = await uid_of(client, namespace, cls), [after]
        await set_source(client, namespace, "changed")
        if told:
            assert told in str(await eventually(manager.failures))
        else:
            await manager.wait_settled()
            assert not manager.failures()
    assert (await uid_of(client, namespace, cls) == first) == bool(told)


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_what_admission_changed_is_not_made_anew(client, namespace, operate, metadata_only):
    adding = {"handler": "a", "scheduling": {"nodeSelector": {"added": "yes"}}}
    await client.create(
        child("node.k8s.io/v1", "RuntimeClass", metadata={"name": namespace}, **adding)
    )
    await eventually(
        lambda: client.get_or_none(k8s.V1ServiceAccount, "default", namespace=namespace)
    )
    await client.create(gadget(namespace))
    uids = []
    for selector in "aab":
        wanted = pod("a", runtimeClassName=namespace, nodeSelector={"ours": selector})
        async with operate(recreator([wanted], k8s.V1Pod, metadata_only=metadata_only)) as manager:
            await manager.wait_settled()
            assert not manager.failures()
        uids.append(await uid_of(client, namespace, k8s.V1Pod))
    assert uids[0] == uids[1] != uids[2]


async def test_another_reconcilers_child_is_not_recreated(client, namespace, operate):
    await client.create(gadget(namespace))

    async def theirs(obj, ctx):
        await ctx.apply(job("theirs"))

    async with operate(Noting(theirs, name="other", **PRUNES)) as manager:
        await manager.wait_settled()
    first = await uid_of(client, namespace, k8s.V1Job, "job")
    async with operate(recreator([job("ours")], k8s.V1Job), backoff=NO_RETRIES) as manager:
        assert "immutable" in str(await eventually(manager.failures))
    assert await uid_of(client, namespace, k8s.V1Job, "job") == first
