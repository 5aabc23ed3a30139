"""Objects that were stored under a loose CRD, after the CRD has become strict."""

import attrs
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from tests.support.gadgets import FINALIZER
from tests.support.waiting import eventually

MISFITS = {
    "no-containers": {},
    "nameless": {"containers": [{"image": "a"}]},
    "repeats": {"containers": [{"name": "a", "env": [{"name": "A"}, {"name": "A"}]}]},
}


@attrs.define
class Status:
    seen: bool = False
    conditions: list[rk.Condition] = attrs.Factory(list)


def runner_class(*, strict):
    @rk.resource(group="stricter.example.com", version="v1", strict=strict)
    class Runner(rk.Resource):
        spec: k8s.V1PodSpec
        status: Status = attrs.Factory(Status)

    return Runner


async def test_they_are_read_reconciled_and_deleted(control_plane, client, namespace, operate):
    loose, strict = runner_class(strict=False), runner_class(strict=True)

    def runner(name, spec, *finalizers):
        metadata = {"name": name, "namespace": namespace, "finalizers": list(finalizers)}
        header = {"apiVersion": "stricter.example.com/v1", "kind": "Runner"}
        return header | {"metadata": metadata, "spec": spec}

    async def is_strict():
        try:
            await client.delete(await client.create(runner("trial", {})))
        except rk.Invalid:
            return True

    async def is_empty():
        return not await client.list(strict, namespace=namespace)

    class Keeper(rk.Reconciler[strict]):
        finalizer = FINALIZER

        async def reconcile(self, obj, ctx):
            obj.status.seen = True
            rk.set_condition(obj.status.conditions, "Ready", True, reason="Seen")

        async def finalize(self, obj, ctx):
            pass

    await control_plane.install(loose)
    for name, spec in MISFITS.items():
        await client.create(runner(name, spec, FINALIZER))
    dying = await client.create(runner("dying", {}, FINALIZER))
    await client.patch_status(dying, {"conditions": [{"type": "Bare", "status": "True"}]})
    await client.delete(dying)
    await control_plane.install(strict)
    await eventually(is_strict)

    async with operate(Keeper()) as manager:
        await manager.wait_settled()
        assert not manager.failures()
        runners = await client.list(strict, namespace=namespace)
        assert [one.status.seen for one in runners] == [True] * len(MISFITS)
        for one in runners:
            await client.delete(one)
        await eventually(is_empty)
