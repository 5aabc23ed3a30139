import contextlib
from typing import NamedTuple

import anyio
import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import (
    FINALIZER,
    NO_RETRIES,
    QUICK_RETRIES,
    Gadget,
    config_map,
    gadget,
)
from tests.support.waiting import eventually


class Call(NamedTuple):
    key: str
    due: str
    removed: str
    members: str


def names(objects):
    return " ".join(sorted(obj.metadata.name for obj in objects))


class BySource(rk.BatchReconciler[Gadget]):
    def __init__(self, act=None, **declared):
        self.calls = []
        self.act = act
        vars(self).update(declared)

    def batch_key(self, obj):
        if obj.spec.source == "unknowable":
            raise LookupError("no such source")
        return obj.spec.source

    async def reconcile_batch(self, batch, ctx):
        parts = batch.due, batch.removed, batch.members()
        self.calls.append(Call(batch.key, *map(names, parts)))
        return await self.act(batch, ctx) if self.act else None

    def drain(self):
        calls, self.calls = self.calls, []
        return sorted(calls)


@pytest.fixture
def create(client, namespace):
    async def create(source, *members, **options):
        for name in members:
            await client.create(gadget(namespace, name, source=source, **options))

    return create


@pytest.fixture
def move(client, namespace):
    return lambda name, source: client.patch(
        Gadget, name, {"spec": {"source": source}}, namespace=namespace
    )


@pytest.fixture
def stored(client, namespace):
    return lambda name: client.get_or_none(Gadget, name, namespace=namespace)


async def stamp(batch, ctx):
    for obj in batch.due:
        obj.status.note = batch.key


async def test_a_start_takes_one_call_a_batch_and_saves_each_status(create, operate, stored):
    await create("x", "a", "b")
    await create("y", "c")
    await create(None, "not-mine")
    reconciler = BySource(stamp, finalizer=FINALIZER)
    async with operate(reconciler) as manager:
        await manager.wait_settled()

    assert reconciler.drain() == [Call("x", "a b", "", "a b"), Call("y", "c", "", "c")]
    assert [(await stored(name)).status.note for name in "abc"] == ["x", "x", "y"]
    assert (await stored("not-mine")).metadata.finalizers == []
    metadata = (await stored("a")).metadata
    assert metadata.finalizers == [FINALIZER]


async def test_arrivals_join_the_next_call_while_other_batches_go_on(create, operate):
    may_return = anyio.Event()

    async def act(batch, ctx):
        if batch.key == "x":
            await may_return.wait()

    await create("x", "a")
    reconciler = BySource(act)
    async with operate(reconciler) as manager:
        await eventually(lambda: reconciler.calls)
        await create("x", "b", "c")
        await create("y", "d")
        await eventually(lambda: len(reconciler.calls) == 2)
        may_return.set()
        await manager.wait_settled()

    assert [call[:2] for call in reconciler.calls] == [("x", "a"), ("y", "d"), ("x", "b c")]


@pytest.mark.parametrize("finalizer", [None, FINALIZER])
async def test_moves_and_deletions_reach_removed_once(
    client, create, move, operate, stored, finalizer
):
    await create("x", "a", "b", "c", "d")
    reconciler = BySource(finalizer=finalizer)
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        reconciler.drain()

        await move("a", "y")
        await manager.wait_settled()
        assert reconciler.drain() == [Call("x", "", "a", "b c d"), Call("y", "a", "", "a")]
        assert (await stored("a")).metadata.finalizers == ([finalizer] if finalizer else [])

        await move("b", None)
        await manager.wait_settled()
        assert reconciler.drain() == [Call("x", "", "b", "c d")]
        metadata = (await stored("b")).metadata
        assert (metadata.finalizers, metadata.annotations) == ([], {})

        await client.delete(await stored("c"))
        await manager.wait_settled()
        assert reconciler.drain() == [Call("x", "", "c", "d")]
        assert await stored("c") is None
        work = runtime_of(manager).controllers[0].home.runner
        assert (work._membership.pending_removals, work._batcher.key_queue.items) == ({}, {})


async def test_a_move_and_a_deletion_during_downtime_reach_the_old_batch(
    client, create, move, operate, stored
):
    await create("x", "a", "b")
    async with operate(BySource(finalizer=FINALIZER)) as manager:
        await manager.wait_settled()
    await move("a", "y")
    await move("b", "z")
    await client.delete(await stored("b"))

    reconciler = BySource(finalizer=FINALIZER)
    async with operate(reconciler) as manager:
        await manager.wait_settled()

    assert reconciler.drain() == [Call("x", "", "a b", ""), Call("y", "a", "", "a")]
    assert await stored("b") is None


async def test_a_failed_removal_keeps_the_finalizer(client, create, operate, stored):
    refusals = [RuntimeError("in use")]

    async def act(batch, ctx):
        return {rk.Key.of(obj): refusals[0] for obj in batch.removed if refusals}

    await create("x", "a")
    async with operate(BySource(act, finalizer=FINALIZER), backoff=QUICK_RETRIES) as manager:
        await manager.wait_settled()
        await client.delete(await stored("a"))
        await manager.wait_settled()
        assert await stored("a")
        refusals.clear()
        await eventually(lambda: not manager.failures())

    assert await stored("a") is None


async def test_an_object_that_changes_process_empties_no_batch(
    client, create, move, operate, stored
):
    await create("x", "a", "b", labels={"at": "x"})
    first, second = BySource(finalizer=FINALIZER), BySource(finalizer=FINALIZER)
    async with operate(first, selector="at=x") as one, operate(second, selector="at=y") as two:
        await one.wait_settled()
        first.drain()
        edit = {"metadata": {"labels": {"at": "y"}}, "spec": {"source": "y"}}
        await client.patch(await stored("a"), edit)
        await client.patch(await stored("b"), {"metadata": {"labels": None}})
        await one.wait_settled()
        await two.wait_settled()

    assert {call.key for call in second.calls} == {"y"}
    assert " ".join(call.removed for call in first.calls) == "a b"
    assert (await stored("a")).metadata.finalizers == [FINALIZER]
    assert (await stored("b")).metadata.finalizers == []


async def test_results_and_backoff_are_per_object(create, namespace, operate):
    async def act(batch, ctx):
        if len(reconciler.calls) == 1:
            return {
                rk.Key(namespace, "bad"): RuntimeError("no"),
                rk.Key(namespace, "slow"): rk.Requeue(after=0.01),
            }
        return None

    await create("x", "bad", "good", "slow")
    reconciler = BySource(act)
    async with operate(reconciler, backoff=NO_RETRIES) as manager:
        await eventually(lambda: len(reconciler.calls) == 2)
        assert manager.failures() == {("gadget", rk.Key(namespace, "bad")): "RuntimeError: no"}

    assert reconciler.calls[1].due == "slow"


async def test_one_object_that_makes_the_call_raise_ends_up_failing_alone(
    create, namespace, operate
):
    async def act(batch, ctx):
        if any(obj.metadata.name == "g13" for obj in batch.due):
            raise ValueError("bad rule")

    await create("x", *(f"g{number}" for number in range(32)))
    reconciler = BySource(act)
    async with operate(reconciler, backoff=QUICK_RETRIES) as manager:
        await eventually(lambda: list(manager.failures()) == [("gadget", rk.Key(namespace, "g13"))])

    assert len([call for call in reconciler.calls if call.due != "g13"]) <= 2 * 5 + 1


async def test_a_batch_key_that_raises_fails_only_its_object_and_drops_no_member(
    create, move, namespace, operate
):
    await create("x", "a", "b")
    reconciler = BySource()
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        await move("a", "unknowable")
        await create("x", "c")
        await manager.wait_settled()
        failure = {("gadget", rk.Key(namespace, "a")): "LookupError: no such source"}
        assert manager.failures() == failure
        assert reconciler.calls[-1] == Call("x", "c", "", "a b c")

        await move("a", "x")
        await manager.wait_settled()
        assert not manager.failures()


async def test_no_predicate_hides_a_move(create, move, operate):
    await create("x", "a")
    reconciler = BySource(when=(rk.labels_changed,))
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        reconciler.drain()
        await move("a", "y")
        await manager.wait_settled()

    assert reconciler.drain() == [Call("x", "", "a", ""), Call("y", "a", "", "a")]


async def test_a_watch_or_an_outside_event_wakes_a_whole_batch(client, create, namespace, operate):
    await create("x", "a", "b")
    reconciler = BySource(watches=(rk.Watch(V1ConfigMap, to=lambda obj, _: [obj.data["to"]]),))
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        reconciler.drain()
        await client.create(config_map(namespace, to="x"))
        reconciler.enqueue("empty")
        await manager.wait_settled()

    assert reconciler.drain() == [Call("empty", "", "", ""), Call("x", "a b", "", "a b")]


async def test_each_member_can_own_children(client, create, namespace, operate):
    async def act(batch, ctx):
        for obj in batch.due:
            await ctx.apply(config_map(namespace, obj.metadata.name), owner=obj)

    await create("x", "a", "b")
    reconciler = BySource(act, owns=(V1ConfigMap,))
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        reconciler.drain()
        await client.delete(V1ConfigMap, "b", namespace=namespace)
        await manager.wait_settled()

    assert {call.due for call in reconciler.calls} == {"b"}
    child = await client.get(V1ConfigMap, "b", namespace=namespace)
    assert child.metadata.owner_references[0].name == "b"


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ({"batch_limit": 0}, "batch_limit"),
        ({"batch_window": -1}, "batch_window"),
        ({"finalize": stamp}, "batch.removed"),
    ],
)
def test_a_bad_batch_declaration_is_refused_by_name(declared, told):
    with pytest.raises(rk.SetupError, match=told):
        rk.Manager().add(BySource(**declared))


async def test_a_copied_object_leaves_no_batch(client, create, namespace, operate, stored):
    await create("x", "a")
    reconciler = BySource(finalizer=FINALIZER)
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        reconciler.drain()
        copy = gadget(namespace, "copy", source="y")
        copy.metadata.finalizers = [FINALIZER]
        copy.metadata.annotations = (await stored("a")).metadata.annotations
        await client.create(copy)
        await manager.wait_settled()

    assert reconciler.drain() == [Call("y", "copy", "", "copy")]


async def test_after_a_restart_the_record_places_an_object_whose_batch_key_raises(
    client, create, move, operate, stored
):
    await create("x", "a", "b", "c")
    async with operate(BySource(finalizer=FINALIZER)) as manager:
        await manager.wait_settled()
    await move("a", "unknowable")
    await client.delete(await move("b", "unknowable"))

    reconciler = BySource(finalizer=FINALIZER)
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        assert reconciler.drain() == [Call("x", "c", "b", "a c")]
        assert [key.name for _, key in manager.failures()] == ["a"]

        await client.delete(await stored("a"))
        await manager.wait_settled()
        assert reconciler.drain() == [Call("x", "", "a", "c")]
        assert not manager.failures()

    assert [await stored(name) for name in "ab"] == [None, None]


async def test_a_member_that_does_not_fit_is_named_or_removed_as_last_read(
    client, create, move, namespace, operate, stored
):
    @attrs.define
    class Strict:
        source: str

    @rk.resource(group="runtime.example.com", version="v1", kind="Gadget")
    class StrictGadget(rk.Resource):
        spec: Strict

    seen = []

    class Reconciler(rk.BatchReconciler[StrictGadget]):
        finalizer = FINALIZER

        def batch_key(self, obj):
            return obj.spec.source

        async def reconcile_batch(self, batch, ctx):
            seen.append((names(batch.members()), names(batch.removed), batch.unreadable))

    await create("x", "a", "b")
    async with operate(Reconciler()) as manager:
        await manager.wait_settled()
    await move("a", None)
    async with operate(Reconciler()) as manager:
        await manager.wait_settled()
        await client.delete(await move("b", None))
        await manager.wait_settled()
        assert [key.name for _, key in manager.failures()] == ["a"]

    unreadable = [rk.Key(namespace, "a")]
    assert seen[1:] == [("b", "", unreadable), ("", "b", unreadable)]
    assert await stored("b") is None


async def test_a_terminal_error_of_the_whole_call_halts_only_its_cause(create, operate, stored):
    async def act(batch, ctx):
        if "c" in names(batch.due):
            raise rk.TerminalError("bad rule")
        await stamp(batch, ctx)

    class DueOnly(BySource):
        async def reconcile_batch(self, batch, ctx):
            await act(batch, ctx)

    await create("x", *"abcd")
    async with operate(DueOnly(), backoff=QUICK_RETRIES) as manager:
        await eventually(lambda: [key.name for _, key in manager.failures()] == ["c"])
        [item] = runtime_of(manager).controllers[0].batcher.key_queue.items.values()
        await eventually(lambda: item.state.name == "TERMINAL")

    assert [(await stored(name)).status.note for name in "abcd"] == ["x", "x", None, "x"]


async def test_members_recover_when_the_one_that_spoiled_every_call_is_mended(
    client, create, operate, stored
):
    async def act(batch, ctx):
        if any(obj.spec.size == 13 for obj in batch.members()):
            raise rk.TerminalError("unlucky")

    await create("x", "good")
    await create("x", "bad", size=13)
    reconciler = BySource(act)
    async with operate(reconciler, backoff=QUICK_RETRIES) as manager:
        await eventually(lambda: {"good", "bad"} <= {call.due for call in reconciler.calls})
        await client.patch(await stored("bad"), {"spec": {"size": 1}})
        await eventually(lambda: not manager.failures())


async def test_results_for_members_that_were_not_due_count(create, namespace, operate):
    async def act(batch, ctx):
        if names(batch.due) == "new":
            return {
                rk.Key(namespace, "bad"): rk.TerminalError("no"),
                rk.Key(namespace, "slow"): rk.Requeue(after=0.01),
            }
        return None

    await create("x", "bad", "slow")
    reconciler = BySource(act)
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        await create("x", "new")
        await manager.wait_settled()
        assert manager.failures() == {("gadget", rk.Key(namespace, "bad")): "no"}

    assert [call.due for call in reconciler.calls] == ["bad slow", "new", "slow"]


async def test_a_failed_save_of_a_member_that_was_not_due_is_retried(
    create, operate, proxy, stored
):
    async def act(batch, ctx):
        for obj in batch.members():
            obj.status.note = names(batch.members())

    await create("x", "a")
    async with operate(BySource(act), through=proxy, backoff=QUICK_RETRIES) as manager:
        await manager.wait_settled()
        broken = proxy.answer(403, method="PATCH", path="/gadgets/a/")
        await create("x", "b")
        await eventually(lambda: [key.name for _, key in manager.failures()] == ["a"])
        broken.release()
        await eventually(lambda: not manager.failures())

    assert (await stored("a")).status.note == "a b"


async def test_a_member_is_not_shown_until_it_has_the_finalizer(create, operate, proxy):
    await create("x", "a", "b")
    broken = proxy.answer(403, method="PATCH", path="/gadgets/a")
    reconciler = BySource(finalizer=FINALIZER)
    async with operate(reconciler, through=proxy, backoff=QUICK_RETRIES) as manager:
        await eventually(manager.failures)
        assert reconciler.drain() == [Call("x", "b", "", "b")]
        broken.release()
        await eventually(lambda: not manager.failures())

    assert reconciler.drain() == [Call("x", "a", "", "a b")]


async def test_after_an_outage_the_suspects_share_one_call(create, operate):
    async def act(batch, ctx):
        if len(reconciler.calls) <= 8:
            raise ConnectionError("the cloud is down")

    await create("x", *(f"g{number}" for number in range(16)))
    reconciler = BySource(act)
    async with operate(reconciler, backoff=QUICK_RETRIES) as manager:
        await eventually(lambda: len(reconciler.calls) > 8 and not manager.failures())

    assert len(reconciler.calls) == 8 + 2


async def test_a_call_that_always_conflicts_ends_up_failing(
    client, create, monkeypatch, operate, stored
):
    monkeypatch.setattr("reconcilekit.runtime.passes.failures.CONFLICTS_THAT_FAIL", 3)
    await create("x", "a")
    stale = await stored("a")
    await client.patch(stale, {"spec": {"size": 2}})

    async def act(batch, ctx):
        lock = {"resourceVersion": stale.metadata.resource_version}
        await ctx.client.patch(stale, {"metadata": lock, "spec": {"size": 3}})

    reconciler = BySource(act)
    async with operate(reconciler, backoff=NO_RETRIES) as manager:
        await eventually(manager.failures)

    assert len(reconciler.calls) == 3


async def test_a_batch_can_be_enqueued_while_the_lifespan_opens(operate):
    class Sweeping(BySource):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            self.enqueue("orphaned")
            yield

    async with operate(reconciler := Sweeping()) as manager:
        await manager.wait_settled()
    assert reconciler.calls == [Call("orphaned", "", "", "")]
