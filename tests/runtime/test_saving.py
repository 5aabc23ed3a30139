import anyio
import attrs
import pytest
import structlog.testing
from kubernetes_asyncio.client import V1Service

import reconcilekit as rk
from tests.support.gadgets import NO_RETRIES, QUICK_RETRIES, Gadget, GadgetSpec, Noting, gadget
from tests.support.waiting import eventually


@pytest.fixture
def stored(client, namespace):
    return lambda: client.get(Gadget, "one", namespace=namespace)


async def raises():
    raise RuntimeError("no")


@pytest.mark.parametrize("ending", [raises, anyio.sleep_forever])
async def test_status_is_saved_after_an_exception_or_a_timeout(
    client, namespace, operate, stored, ending
):
    async def act(obj, ctx):
        obj.status.note = "id-42"
        await ending()

    await client.create(gadget(namespace))
    async with operate(Noting(act), timeout=0.05, backoff=NO_RETRIES) as manager:
        await eventually(manager.failures)

    assert (await stored()).status.note == "id-42"


async def test_a_pass_that_changes_nothing_writes_nothing(client, namespace, operate, proxy):
    await client.create(gadget(namespace))
    noting = Noting()
    async with operate(noting, through=proxy) as manager:
        await manager.wait_settled()

    assert noting.passes
    assert {request.method for request in proxy.requests} == {"GET"}


async def test_a_failed_save_fails_the_pass(client, namespace, operate, proxy, stored):
    async def act(obj, ctx):
        obj.status.note = "done"

    await client.create(gadget(namespace))
    broken = proxy.answer(500, method="PATCH")
    async with operate(Noting(act), through=proxy, backoff=QUICK_RETRIES) as manager:
        await eventually(manager.failures)
        broken.release()
        await eventually(lambda: not manager.failures())

    assert (await stored()).status.note == "done"


async def test_another_controllers_condition_survives_a_save_from_a_stale_copy(
    client, namespace, operate, proxy, stored
):
    async def act(obj, ctx):
        if ctx.cause is rk.Cause.INITIAL:
            proxy.hold_watches()
            await client.patch_status(obj, {"conditions": [{"type": "Theirs", "status": "True"}]})
            rk.set_condition(obj.status.conditions, "Ours", True, reason="Done")

    await client.create(gadget(namespace))
    async with operate(Noting(act), through=proxy):
        await eventually(lambda: len(proxy.seen(method="PATCH")) == 2)

    assert {one.type for one in (await stored()).status.conditions} == {"Theirs", "Ours"}


async def test_status_is_not_written_to_a_successor_of_the_same_name(
    client, namespace, operate, stored
):
    async def act(obj, ctx):
        if obj.spec.size == 1:
            await client.delete(obj)
            await client.create(gadget(namespace, size=2))
            obj.status.note = "about the first"

    await client.create(gadget(namespace))
    noting = Noting(act)
    async with operate(noting) as manager:
        await manager.wait_settled()

    assert noting.causes == [rk.Cause.INITIAL, rk.Cause.CREATE]
    assert (await stored()).status.note is None


async def test_fields_that_the_class_does_not_declare_survive(client, namespace, operate, stored):
    @attrs.define
    class OnlyGeneration:
        observed_generation: int = 0

    @rk.resource(group="runtime.example.com", version="v1", kind="Gadget")
    class Narrow(rk.Resource):
        status: OnlyGeneration = attrs.Factory(OnlyGeneration)

    class Stamper(rk.Reconciler[Narrow]):
        async def reconcile(self, obj, ctx):
            obj.status.observed_generation = obj.metadata.generation

    await client.patch_status(await client.create(gadget(namespace, size=7)), {"note": "kept"})
    async with operate(Stamper()) as manager:
        await manager.wait_settled()

    found = await stored()
    assert (found.spec.size, found.status.note, found.status.observed_generation) == (7, "kept", 1)


async def test_the_next_pass_sees_its_own_status_while_the_watch_lags(
    client, namespace, operate, proxy
):
    seen = []

    async def act(obj, ctx):
        proxy.hold_watches()
        seen.append(obj.status.note)
        obj.status.note = str(len(seen))
        return rk.Requeue() if len(seen) < 3 else None

    await client.create(gadget(namespace))
    async with operate(Noting(act), through=proxy):
        await eventually(lambda: len(seen) == 3)

    assert seen == [None, "1", "2"]


async def test_save_writes_now_and_refreshes_the_object(client, namespace, operate, stored):
    seen = []

    async def act(obj, ctx):
        obj.status.note = "id-42"
        obj.metadata.annotations["example.com/id"] = "42"
        obj.metadata.labels["tier"] = "gold"
        await ctx.save(obj)
        seen.append((obj.metadata.resource_version, await stored()))

    await client.create(gadget(namespace))
    async with operate(Noting(act)) as manager:
        await manager.wait_settled()

    version, found = seen[0]
    assert found.metadata.resource_version == version
    assert found.metadata.annotations == {"example.com/id": "42"}
    assert (found.metadata.labels, found.status.note) == ({"tier": "gold"}, "id-42")


async def test_a_save_that_conflicts_raises_and_still_loses_nothing(
    client, namespace, operate, stored
):
    conflicts = []

    async def act(obj, ctx):
        if obj.spec.size == 1:
            await client.patch(obj, {"spec": {"size": 2}})
            obj.metadata.annotations["example.com/id"] = "42"
            try:
                await ctx.save(obj)
            except rk.Conflict as conflict:
                conflicts.append(conflict)
                raise

    await client.create(gadget(namespace))
    async with operate(Noting(act), backoff=NO_RETRIES) as manager:
        await manager.wait_settled()
        assert not manager.failures()

    assert len(conflicts) == 1
    assert (await stored()).metadata.annotations == {"example.com/id": "42"}


async def test_other_edits_touch_neither_cache_nor_server_and_are_warned_of(
    client, namespace, operate, stored
):
    async def act(obj, ctx):
        obj.spec.size = 99
        obj.metadata.labels["lost"] = "yes"

    await client.create(gadget(namespace))
    with structlog.testing.capture_logs() as logs:
        async with operate(Noting(act)) as manager:
            await manager.wait_settled()
            cached = await manager.client.get(Gadget, "one", namespace=namespace)

    assert cached.spec.size == (await stored()).spec.size == 1
    [warning] = [line for line in logs if line["log_level"] == "warning"]
    assert warning["fields"] == ["metadata.labels", "spec"]
    bound = {name: warning[name] for name in ("controller", "key", "cause", "lane")}
    assert list(bound.values()) == ["gadget", f"{namespace}/one", "initial", "catch_up"]


class Services(rk.Reconciler[V1Service]):
    async def reconcile(self, service, ctx):
        service.status.load_balancer.ingress = [{"hostname": "lb.example.com"}]


class UntypedServices(rk.Reconciler[rk.Untyped.of("v1", "Service")]):
    async def reconcile(self, service, ctx):
        service["status"]["loadBalancer"] = {"ingress": [{"hostname": "lb.example.com"}]}


@pytest.mark.parametrize("reconciler", [Services, UntypedServices])
async def test_built_in_and_untyped_kinds_are_saved_alike(client, namespace, operate, reconciler):
    metadata = {"name": "web", "namespace": namespace}
    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    await client.create(V1Service(metadata=metadata, spec=spec))
    async with operate(reconciler()) as manager:
        await manager.wait_settled()

    service = await client.get(V1Service, "web", namespace=namespace)
    assert service.status.load_balancer.ingress[0].hostname == "lb.example.com"


async def test_the_tenth_conflict_in_a_row_is_a_failure(client, namespace, operate):
    was_failing = []

    async def act(obj, ctx):
        was_failing.append(bool(manager.failures()))
        if len(was_failing) <= 10:
            await client.patch(obj, {"spec": {"size": obj.spec.size + 1}})
            lock = {"resourceVersion": obj.metadata.resource_version}
            await ctx.client.patch(obj, {"metadata": lock, "spec": {"source": "late"}})

    async with operate(Noting(act), backoff=QUICK_RETRIES) as manager:
        await client.create(gadget(namespace))
        await eventually(lambda: len(was_failing) > 10 and not manager.failures())

    assert was_failing[:11] == [False] * 10 + [True]


@pytest.mark.parametrize("sort", ["private", "random"])
async def test_only_what_a_pass_changed_is_saved_whatever_the_class(
    client, namespace, operate, sort
):
    tickets = iter(range(1, 1000))

    @attrs.define
    class Private:
        _note: str | None = None

    @attrs.define
    class Random:
        note: str | None = None
        observed_generation: int = attrs.Factory(lambda: next(tickets))

    status_class = {"private": Private, "random": Random}[sort]

    @rk.resource(group="runtime.example.com", version="v1", kind="Gadget")
    class Odd(rk.Resource):
        spec: GadgetSpec
        status: status_class = attrs.Factory(status_class)

    class Noter(rk.Reconciler[Odd]):
        async def reconcile(self, obj, ctx):
            setattr(obj.status, "_note" if sort == "private" else "note", "seen")

    await client.patch_status(await client.create(gadget(namespace)), {"note": "old"})
    async with operate(Noter()) as manager:
        await manager.wait_settled()

    status = (await client.get(Gadget, "one", namespace=namespace)).status
    assert (status.note, status.observed_generation) == ("seen", 0)
