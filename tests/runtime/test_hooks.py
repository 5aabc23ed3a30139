"""Each of a user's hooks misbehaves in turn for one object, and the others are still served."""

import asyncio
import itertools
import sys

import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import FINALIZER, NO_RETRIES, Gadget, Noting, config_map, gadget, running
from tests.support.looking import Port
from tests.support.waiting import eventually


class Mute(Exception):
    def __str__(self):
        return None

    def __repr__(self):
        sys.exit(1)


class MuteTerminal(Mute, rk.TerminalError):
    pass


class Elusive(rk.Conflict):
    """It is false, cannot be compared, and has none of an ApiError's attributes."""

    def __init__(self):
        pass

    def __bool__(self):
        return False

    def __eq__(self, other):
        raise ValueError


class Unusable:
    def __repr__(self):
        raise Mute

    __bool__ = __iter__ = __hash__ = __repr__


class Abort(BaseException):
    pass


def raising(make):
    def misdeed():
        raise make()

    return misdeed


MISDEEDS = [
    *map(raising, (Mute, MuteTerminal, Elusive, Abort, SystemExit, GeneratorExit, StopIteration)),
    raising(asyncio.CancelledError),
    raising(lambda: OSError("\udc80 \x1b[2J \0" * 10_000)),
    raising(lambda: BaseExceptionGroup("several", [Abort(), Mute()])),
    Unusable,
    lambda: "\udc80",
    lambda: [rk.Key([], {})],
    lambda: {rk.Key("", ""): Unusable()},
    Mute,
]
BAD = {f"bad-{number}": misdeed for number, misdeed in enumerate(MISDEEDS)}


class Hooks:
    """Every hook there is. The one that is named misbehaves for the bad objects."""

    def __init__(self, culprit):
        self.culprit, self.met, self.served = culprit, set(), set()

    def run(self, hook, name, usual=None):
        if hook != self.culprit or name not in BAD:
            return usual
        self.met.add(name)
        return BAD[name]()

    def kind(self):
        @attrs.define
        class Spec:
            size: int = 1
            source: str = attrs.field(
                default="", validator=lambda _, __, name: self.run("validator", name)
            )

        @rk.resource(group="runtime.example.com", version="v1", kind="Gadget")
        class Checked(rk.Resource):
            spec: Spec

        return Checked

    def declared(hooks, base):  # noqa: N805
        kind = hooks.kind()

        class Declared(base[kind]):
            finalizer = FINALIZER
            when = (lambda old, new: hooks.run("predicate", new.metadata.name, True),)
            indexes = (rk.Index(kind, by=lambda obj: hooks.run("index", obj.metadata.name)),)
            watches = (
                rk.Watch(V1ConfigMap, to=lambda obj, _: hooks.run("to", obj.metadata.name, [])),
            )

            async def released(self, keys):
                hooks.run("released", min(BAD.keys() - hooks.met, default=""))

        return Declared

    def objects(hooks):  # noqa: N805
        class Objects(hooks.declared(rk.Reconciler)):
            async def reconcile(self, obj, ctx):
                hooks.served.add((obj.metadata.name, obj.spec.size))
                return hooks.run("reconcile", obj.metadata.name)

            async def finalize(self, obj, ctx):
                return hooks.run("finalize", obj.metadata.name)

            async def deleted(self, key, ctx):
                return hooks.run("deleted", key.name)

        return Objects()

    def batches(hooks):  # noqa: N805
        class Batches(hooks.declared(rk.BatchReconciler)):
            def batch_key(self, obj):
                return hooks.run("batch_key", obj.metadata.name, obj.metadata.name)

            async def reconcile_batch(self, batch, ctx):
                hooks.served |= {(obj.metadata.name, obj.spec.size) for obj in batch.due}
                return hooks.run("reconcile_batch", batch.key)

        return Batches()


SHARED = ["predicate", "to", "index", "validator"]
OBJECTS = ["reconcile", "finalize", "deleted", "fairness", "sharding", "released", *SHARED]
BATCHES = ["reconcile_batch", "batch_key", *SHARED]


@pytest.mark.parametrize(
    ("sort", "culprit"),
    [*(("objects", one) for one in OBJECTS), *(("batches", one) for one in BATCHES)],
)
async def test_the_other_objects_are_served(client, namespace, new_manager, sort, culprit):
    hooks, port = Hooks(culprit), Port()

    def shard_key(metadata):
        return hooks.run("sharding", metadata.name, metadata.labels.get("team", ""))

    sharded = {"lease_namespace": namespace, "lease_duration": 3}
    sharded["sharding"] = rk.Sharding(group="hooks", by=shard_key, slots=4)
    manager = new_manager(http=port.address, **sharded if culprit == "sharding" else {})
    fairness = rk.Fairness(by=lambda metadata: hooks.run("fairness", metadata.name, ""))
    manager.add(getattr(hooks, sort)(), fairness=fairness, backoff=NO_RETRIES)
    for name in [*BAD, "good"]:
        await client.create(gadget(namespace, name, source=name))

    async with running(manager):
        await eventually(lambda: ("good", 1) in hooks.served)
        for name in BAD:
            await client.create(config_map(namespace, name))
            await client.patch(gadget(namespace, name), {"spec": {"size": 2}})
            if culprit in ("finalize", "deleted"):
                await eventually(lambda name=name: (name, 2) in hooks.served)
                await client.delete(gadget(namespace, name))
            if culprit == "released":
                await (
                    runtime_of(manager)
                    .controllers[0]
                    .home.runner._tombstones.call_released([rk.Key("", name)])
                )
        await eventually(lambda: hooks.met == BAD.keys())
        await client.patch(gadget(namespace, "good"), {"spec": {"size": 3}})
        await eventually(lambda: ("good", 3) in hooks.served)

        whys = [f"/debug/why?kind=gadget&namespace={namespace}&name={name}" for name in BAD]
        for path in ["/healthz", "/readyz", "/metrics", "/debug/top", *whys]:
            assert (await port.get(path))[0] == 200, path
        assert "good" not in {key.name for _, key in manager.failures()}


async def test_a_member_that_stops_fitting_fails_alone(client, namespace, operate):
    reads, calls = itertools.count(), []

    def only_once(_, __, source):
        if source == "fickle" and next(reads):
            raise ValueError

    @attrs.define
    class Spec:
        source: str = attrs.field(default="", validator=only_once)

    @rk.resource(group="runtime.example.com", version="v1", kind="Gadget")
    class Fickle(rk.Resource):
        spec: Spec

    class Batches(rk.BatchReconciler[Fickle]):
        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            calls.append(([one.metadata.name for one in batch.members()], batch.unreadable))

    await client.create(gadget(namespace, "bad", source="fickle"))
    await client.create(gadget(namespace, "good"))
    async with operate(Batches(), backoff=NO_RETRIES) as manager:
        assert list(await eventually(manager.failures)) == [("gadget", rk.Key(namespace, "bad"))]
    assert calls == [(["good"], [rk.Key(namespace, "bad")])]


async def test_a_pass_that_cancels_its_own_task_fails_alone(client, namespace, operate):
    async def act(obj, ctx):
        obj.status.note = "seen"
        if obj.metadata.name == "bad":
            asyncio.current_task().cancel()

    await client.create(gadget(namespace, "bad"))
    async with operate(noting := Noting(act), backoff=NO_RETRIES) as manager:
        assert "CancelledError" in str(await eventually(manager.failures))
        await client.create(gadget(namespace, "good"))
        await eventually(lambda: "good" in noting.names)


async def test_a_frozen_reconciler_is_heard_by_each_of_its_managers(client, namespace, operate):
    @attrs.frozen
    class Frozen(rk.Reconciler[Gadget]):
        causes: list

        async def reconcile(self, obj, ctx):
            self.causes.append(ctx.cause)

    async def enqueues_heard(*managers):
        for manager in managers:
            await manager.wait_settled()
        frozen.causes.clear()
        frozen.enqueue(rk.Key(namespace, "one"))
        for manager in managers:
            await manager.wait_settled()
        return len(frozen.causes)

    frozen = Frozen([])
    await client.create(gadget(namespace))
    async with operate(frozen) as first:
        async with operate(frozen) as second:
            assert await enqueues_heard(first, second) == 2
        assert await enqueues_heard(first) == 1


async def test_a_request_from_before_the_start_is_served_once(client, namespace, operate):
    calls = []

    class Batches(rk.BatchReconciler[Gadget]):
        def batch_key(self, obj):
            return None

        def lifespan(self):
            self.enqueue("empty")
            return super().lifespan()

        async def reconcile_batch(self, batch, ctx):
            calls.append(batch.key)

    async with operate(Batches()) as manager:
        await manager.wait_settled()
        await runtime_of(manager).controllers[0].open_slots({0})  # As when a Lease is regained.
        await manager.wait_settled()
    assert calls == ["empty"]


async def test_a_predecessors_bare_finalizer_is_taken_over(client, namespace, operate):
    finalized = []

    class Port(Noting):
        finalizer = "finalizer.runtime.example.com"

        async def finalize(self, obj, ctx):
            finalized.append(obj.metadata.name)

    obj = gadget(namespace)
    obj.metadata.finalizers = [Port.finalizer]
    await client.delete(await client.create(obj))
    async with operate(Port()) as manager:
        await manager.wait_settled()
    assert (finalized, await client.list(Gadget, namespace=namespace)) == (["one"], [])
