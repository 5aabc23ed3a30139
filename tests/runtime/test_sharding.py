import functools

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.coordination.formats import slot_of
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import FINALIZER, Gadget, Noting, config_map, gadget
from tests.support.replicas import replicas_of
from tests.support.waiting import eventually

SLOTS = 16
NAMES = [f"g{number}" for number in range(24)]


class Sharded(Noting):
    owns = (V1ConfigMap,)

    def __init__(self, act=None, **declared):
        super().__init__(act, **declared)
        self.gave_up, self.lost = [], []

    async def released(self, keys):
        self.gave_up += [key.name for key in keys]

    async def deleted(self, key, ctx):
        self.lost.append(key.name)


async def make_child(obj, ctx):
    await ctx.apply(config_map(obj.metadata.namespace, obj.metadata.name))


@pytest.fixture
def group(new_manager, namespace):
    def start(by=rk.by_object, name="gadgets", **options):
        sharding = rk.Sharding(group=name, by=by, slots=SLOTS)
        common = {"sharding": sharding, "lease_namespace": namespace, "lease_duration": 3}
        return replicas_of(new_manager, **common | options)

    return start


def key_in(replica):
    return next(key for key in map(str, range(999)) if slot_of(key, SLOTS) in replica.slots)


@pytest.mark.parametrize("by", [rk.by_object, rk.by_label("team")], ids=["object", "label"])
async def test_objects_and_their_children_follow_their_slots(client, namespace, group, by):
    for name in NAMES:
        await client.create(gadget(namespace, name, labels={"team": name}))
    async with group(by) as replicas:
        one = await replicas.start(Sharded(make_child))
        await replicas.settle(SLOTS)
        assert set(one.reconciler.names) == set(NAMES)

        one.reconciler.passes.clear()
        two = await replicas.start(Sharded(make_child))
        await replicas.settle(SLOTS)
        moved = set(two.reconciler.names)
        assert 0 < len(moved) < len(NAMES)
        assert two.reconciler.causes == [rk.Cause.INITIAL] * len(moved)
        assert (one.reconciler.passes, one.reconciler.lost) == ([], [])
        assert sorted(one.reconciler.gave_up) == sorted(moved)
        assert (two.stored("Gadget"), one.stored("Gadget")) == (moved, set(NAMES) - moved)
        for replica in (one, two):
            owners = replica.stored("Gadget") if by is rk.by_object else set(NAMES)
            assert replica.stored("ConfigMap") == owners

        two.reconciler.passes.clear()
        await client.delete(config_map(namespace, min(moved)))
        await eventually(lambda: client.get_or_none(V1ConfigMap, min(moved), namespace=namespace))
        assert (two.reconciler.names[0], one.reconciler.names) == (min(moved), [])

        await two.stop()
        await replicas.settle(SLOTS)
        assert sorted(two.reconciler.gave_up) == sorted(moved)
        assert sorted(one.reconciler.names) == sorted(moved)


async def test_what_another_replica_stores_is_read_live_and_not_taken(client, namespace, group):
    found, refusals = [], []

    async def look_around(obj, ctx):
        await make_child(obj, ctx)
        if obj.spec.source:
            found.append(await ctx.client.get_or_none(Gadget, obj.spec.source))
            found.append(len(await ctx.client.list(Gadget, namespace=namespace)))
            try:
                await ctx.apply(config_map(namespace, obj.spec.source))
            except rk.AlreadyExists as error:
                refusals.append(str(error))

    for name in NAMES:
        await client.create(gadget(namespace, name))
    async with group() as replicas:
        one, two = [await replicas.start(Sharded(look_around)) for _ in range(2)]
        await replicas.settle(SLOTS)
        ours, theirs = min(one.stored("Gadget")), min(two.stored("Gadget"))
        await client.patch(gadget(namespace, ours), {"spec": {"source": theirs}})
        await eventually(lambda: refusals)
    assert (found[0].metadata.name, found[1]) == (theirs, len(NAMES))
    assert f"belongs to Gadget {theirs}" in refusals[0]


async def test_by_namespace_a_replica_answers_for_its_own_from_the_cache(
    client, namespace, group, proxy
):
    async def look(obj, ctx):
        obj.status.note = str(await ctx.client.get_or_none(V1ConfigMap, "absent"))

    await client.create(gadget(namespace))
    async with group(rk.by_namespace, kubeconfig=proxy.kubeconfig) as replicas:
        await replicas.start(Sharded(look))
        await replicas.settle(SLOTS)
    assert (await client.get(Gadget, "one", namespace=namespace)).status.note == "None"
    assert not proxy.seen(path="/configmaps/absent")


async def test_an_object_whose_label_changes_is_released_and_its_timer_dropped(
    client, namespace, group
):
    async def keep_asking(obj, ctx):
        return rk.Poll(after=0.02)

    async with group(rk.by_label("team")) as replicas:
        one, two = [
            await replicas.start(Sharded(keep_asking, when=rk.generation_changed)) for _ in range(2)
        ]
        await replicas.settle(SLOTS)
        obj = await client.create(gadget(namespace, labels={"team": key_in(one)}))
        await eventually(lambda: len(one.reconciler.passes) > 2)
        await client.patch(obj, {"metadata": {"labels": {"team": key_in(two)}}})
        await eventually(lambda: one.reconciler.gave_up)
        passes = len(one.reconciler.passes)
        await eventually(lambda: len(two.reconciler.passes) > 10)
        assert len(one.reconciler.passes) == passes
        assert (one.reconciler.gave_up, one.reconciler.lost) == (["one"], [])
        assert two.reconciler.causes[0] is rk.Cause.UPDATE


async def test_the_next_holder_waits_for_the_last_pass_and_sees_its_writes(
    client, namespace, group, proxy
):
    may_end, seen = anyio.Event(), []

    async def slow(obj, ctx):
        await may_end.wait()
        obj.status.note = "the first holder's last word"

    async def look(obj, ctx):
        seen.append(obj.status.note)

    await client.create(gadget(namespace))
    async with group() as replicas:
        one = await replicas.start(Sharded(slow))
        await eventually(lambda: one.reconciler.passes)
        # The second replica's watch tells it nothing, so only a new list can.
        proxy.hold_watches(path="/gadgets")
        two = await replicas.start(Sharded(look), kubeconfig=proxy.kubeconfig)
        one.manager.stop()
        await eventually(lambda: len(two.slots) == SLOTS - 1)
        assert not seen
        may_end.set()
        await eventually(lambda: seen)
    assert seen == ["the first holder's last word"]


async def test_a_replica_that_is_cut_off_cancels_its_passes_and_comes_back(
    client, namespace, group, proxy
):
    ended = []

    async def stuck_once(obj, ctx):
        if not ended:
            obj.status.note = "must never be saved"
            try:
                await anyio.sleep_forever()
            finally:
                ended.append(obj.metadata.name)

    await client.create(gadget(namespace))
    async with group() as replicas:
        one = await replicas.start(Sharded(stuck_once), kubeconfig=proxy.kubeconfig)
        await eventually(lambda: one.reconciler.passes)
        proxy.stall(path="/leases")
        await eventually(lambda: one.reconciler.gave_up)
        assert (ended, one.slots, one.is_ready) == (["one"], set(), False)
        two = await replicas.start(Sharded())
        await eventually(lambda: two.reconciler.passes)
        proxy.heal()
        await replicas.settle(SLOTS)
        assert one.is_ready
    assert not proxy.seen(method="PATCH", path="/gadgets/")


async def test_two_groups_share_a_namespace(client, namespace, group):
    for tier in "ab":
        await client.create(gadget(namespace, tier, labels={"tier": tier}))
    async with group(name="a", selector="tier=a") as a, group(name="b", selector="tier=b") as b:
        one, two = await a.start(Sharded()), await b.start(Sharded())
        await a.settle(SLOTS)
        await b.settle(SLOTS)
        assert (one.reconciler.names, two.reconciler.names) == (["a"], ["b"])


async def test_a_replica_that_disagrees_with_the_table_says_so_and_ends(
    new_manager, namespace, group
):
    async with group() as replicas:
        await replicas.start(Sharded())
        await replicas.settle(SLOTS)
        manager = new_manager(sharding=rk.Sharding(group="gadgets"), lease_namespace=namespace)
        manager.add(Sharded())
        with pytest.raises(rk.SetupError, match=r"16 slots by object.*1024 by namespace"):
            await manager.serve()


async def test_an_object_whose_shard_key_fails_still_has_one_owner(
    client, namespace, group, capsys
):
    await client.create(gadget(namespace))
    async with group(lambda metadata: metadata.labels["team"]) as replicas:
        both = [await replicas.start(Sharded()) for _ in range(2)]
        await replicas.settle(SLOTS)
        assert sorted(len(one.stored("Gadget")) for one in both) == [0, 1]
        assert any(one.reconciler.passes for one in both)
    assert "Sharding(by=) failed" in capsys.readouterr().err


class BySource(rk.BatchReconciler[Gadget]):
    finalizer = FINALIZER

    def __init__(self):
        self.calls, self.gave_up = [], []

    def batch_key(self, obj):
        return obj.spec.source

    async def reconcile_batch(self, batch, ctx):
        parts = batch.members(), batch.removed
        self.calls.append((batch.key, *([obj.metadata.name for obj in part] for part in parts)))

    async def released(self, keys):
        self.gave_up += keys


async def test_a_batch_stays_on_one_replica_and_a_move_reaches_both(client, namespace, group):
    async with group() as replicas:
        one, two = [await replicas.start(BySource()) for _ in range(2)]
        await replicas.settle(SLOTS)
        first, second = key_in(one), key_in(two)
        for name in "abc":
            await client.create(gadget(namespace, name, source=first))
        await replicas.settle(SLOTS)
        assert (one.reconciler.calls[-1], two.reconciler.calls) == ((first, list("abc"), []), [])

        await client.patch(gadget(namespace, "a"), {"spec": {"source": second}})
        await eventually(lambda: (first, list("bc"), ["a"]) in one.reconciler.calls)
        await eventually(lambda: (second, ["a"], []) in two.reconciler.calls)
        await replicas.settle(SLOTS)
        assert {call[0] for call in one.reconciler.calls} == {first}

        two.reconciler.calls.clear()
        await one.stop()
        await replicas.settle(SLOTS)
        assert one.reconciler.gave_up == [first]
        assert [call for call in two.reconciler.calls if call[0] == first] == [
            (first, list("bc"), [])
        ]
        await client.delete(gadget(namespace, "a"))
        await eventually(functools.partial(is_gone, client, namespace, "a"))


async def is_gone(client, namespace, name):
    return await client.get_or_none(Gadget, name, namespace=namespace) is None


async def test_the_last_pass_before_a_label_moves_cannot_undo_the_next_holders_status(
    client, namespace, group, proxy
):
    may_end, children = anyio.Event(), []

    async def slow(obj, ctx):
        await make_child(obj, ctx)
        await may_end.wait()
        obj.status.note = f"size {obj.spec.size}"

    async def quick(obj, ctx):
        children.extend(ctx.cache.list(V1ConfigMap))
        obj.status.note = f"size {obj.spec.size}"

    async with group(rk.by_label("team")) as replicas:
        one = await replicas.start(Sharded(slow), kubeconfig=proxy.kubeconfig)
        two = await replicas.start(Sharded(quick, when=rk.generation_changed))
        await replicas.settle(SLOTS)
        obj = await client.create(gadget(namespace, labels={"team": key_in(one)}))
        await eventually(lambda: two.stored("ConfigMap"))
        proxy.hold_watches(path="/gadgets")
        await client.patch(
            obj, {"metadata": {"labels": {"team": key_in(two)}}, "spec": {"size": 2}}
        )
        await two.manager.wait_settled()
        may_end.set()
        await one.stop()
        await two.manager.wait_settled()
    assert children
    assert (await client.get(Gadget, "one", namespace=namespace)).status.note == "size 2"
    assert len(proxy.seen(method="PATCH", path="/gadgets/one/status")) == 1


async def test_a_replica_that_may_not_list_takes_no_slots(client, namespace, group, proxy):
    for name in NAMES:
        await client.create(gadget(namespace, name))
    async with group() as replicas:
        one = await replicas.start(Sharded())
        await replicas.settle(SLOTS)
        refusal = proxy.answer(403, path=f"{namespace}/gadgets", where=lambda _: has_joined())

        def has_joined():
            return proxy.seen(path="/leases")

        two = await replicas.start(Sharded(), kubeconfig=proxy.kubeconfig)
        await eventually(lambda: refusal.hits > 2)
        assert (len(one.slots), len(two.slots)) == (SLOTS, 0)
        refusal.release()
        await replicas.settle(SLOTS)
        assert set(two.reconciler.causes) == {rk.Cause.INITIAL}


async def test_a_namespace_that_is_refused_at_a_handover_waits_alone(
    client, namespace, group, proxy
):
    other = f"{namespace}-b"
    await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other}})
    await client.create(gadget(namespace, "open"))
    await client.create(gadget(other, "refused"))
    async with group(namespaces=[namespace, other]) as replicas:
        refusal = proxy.answer(
            403, path=f"{other}/gadgets", where=lambda _: proxy.seen(path="/leases")
        )
        one = await replicas.start(Sharded(), kubeconfig=proxy.kubeconfig)
        await eventually(lambda: one.reconciler.names == ["open"])
        refusal.release()
        await eventually(lambda: one.reconciler.names == ["open", "refused"])
        assert set(one.reconciler.causes) == {rk.Cause.INITIAL}


async def test_claimed_slots_open_while_later_releases_keep_coming(client, namespace, group, proxy):
    # With two namespaces a release leaves no marks, so each asks for a new list.
    names = list({slot_of(f"{namespace}/{name}", SLOTS): name for name in NAMES}.values())[:3]
    may_end = {name: anyio.Event() for name in names}

    async def wait(obj, ctx):
        await may_end[obj.metadata.name].wait()

    for name in names:
        await client.create(gadget(namespace, name))
    async with group(namespaces=[namespace, "kube-public"]) as replicas:
        one = await replicas.start(Sharded(wait))
        await eventually(lambda: len(one.reconciler.passes) == 3)
        two = await replicas.start(Sharded(), kubeconfig=proxy.kubeconfig)
        handover = runtime_of(two.manager).handover
        one.manager.stop()
        await eventually(lambda: len(two.slots) == SLOTS - 3)

        def hold_next_list():
            return proxy.hold_reply(path=f"{namespace}/gadgets", watch=False, times=1)

        async def release(name):
            slot = slot_of(f"{namespace}/{name}", SLOTS)
            may_end[name].set()
            await eventually(lambda: slot in handover.assignment.serve)
            return slot

        # The first list may have begun before the claim. The second cannot have.
        held = hold_next_list()
        first = await release(names[0])
        for name in names[1:]:
            await eventually(lambda held=held: held.hits)
            await release(name)
            held, earlier = hold_next_list(), held
            earlier.release()
        await eventually(lambda: first in two.slots)
