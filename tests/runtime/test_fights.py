"""A fight over a field is damped and named."""

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Secret

import reconcilekit as rk
from reconcilekit.runtime.controller.fights import rival_among
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.debug.reports import describe
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.scheduling import fight
from tests.support.gadgets import Gadget, Noting, config_map, gadget
from tests.support.waiting import eventually

Event = rk.Untyped.of("events.k8s.io/v1", "Event")


@pytest.fixture(autouse=True)
def _long_delays(monkeypatch):
    monkeypatch.setattr(fight, "FIRST_DELAY", 600)
    monkeypatch.setattr(fight, "LONGEST_DELAY", 600)
    monkeypatch.setattr(fight, "QUICK_SECONDS", 30)


def applying(password, name):
    async def act(obj, ctx):
        await ctx.apply(V1Secret(metadata={"name": "child"}, string_data={"key": password}))

    return Noting(act, name=name, owns=(V1Secret,))


def noting(note, name):
    async def act(obj, ctx):
        obj.status.note = note

    return Noting(act, name=name)


async def told_of_fight(client, namespace):
    async def notes():
        events = await client.list(Event, namespace=namespace)
        return [one for one in events if one["reason"] == "FieldFight"]

    return (await eventually(notes))[0]


@pytest.mark.parametrize(
    ("make", "field"), [(applying, '"data.key" of Secret'), (noting, '"status.note" of Gadget')]
)
async def test_two_operators_are_slowed_and_told_whom_they_fight(
    client, namespace, operate, capsys, make, field
):
    await client.create(gadget(namespace))
    sides = {"left": make("hunter2", "left"), "right": make("swordfish", "right")}
    async with operate(sides["left"]) as left, operate(sides["right"]) as right:
        event = await told_of_fight(client, namespace)
        name = event["reportingController"].rpartition("/")[2]
        manager, rival = (left, "right") if name == "left" else (right, "left")

        async def waiting():
            [found] = await explain(runtime_of(manager), "gadget", rk.Key(namespace, "one"))
            return found.state == "waiting" and found

        why = describe(await eventually(waiting))
        passes = len(sides[name].passes)
        assert passes < 100

        await client.patch(Gadget, "one", {"spec": {"size": 2}}, namespace=namespace)
        await eventually(lambda: len(sides[name].passes) > passes)
    log = capsys.readouterr().err.replace('\\"', '"')
    for text in (event["note"], why, log):
        assert f'The field manager "{rival}" keeps overwriting {field}' in " ".join(text.split())
        assert not [secret for secret in ("hunter2", "swordfish", "aHVudGVy") if secret in text]


async def test_a_fight_over_what_a_transform_drops_is_seen(client, namespace, operate):
    await client.create(gadget(namespace))
    left, right = applying("hunter2", "left"), applying("swordfish", "right")
    left.owns = right.owns = (rk.Watch(V1Secret, transform=lambda _: {}),)
    async with operate(left), operate(right):
        await told_of_fight(client, namespace)


@pytest.mark.parametrize("edited", [Gadget, V1ConfigMap])
async def test_a_person_who_edits_quickly_is_not_slowed(client, namespace, operate, edited):
    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, size=str(obj.spec.size)))
        obj.status.observed_generation = obj.metadata.generation

    async def has_size(size):
        child = await client.get_or_none(V1ConfigMap, "one", namespace=namespace)
        return child and child.data["size"] == str(size)

    await client.create(gadget(namespace))
    async with operate(Noting(act, owns=(V1ConfigMap,))):
        await eventually(lambda: has_size(1))
        for size in range(2, 2 * fight.ROUNDS_FOR_A_FIGHT):
            change = {"spec": {"size": size}} if edited is Gadget else {"data": {"size": str(size)}}
            await client.patch(edited, "one", change, namespace=namespace)
            await eventually(lambda size=size: has_size(size if edited is Gadget else 1))


async def test_two_controllers_that_take_turns_at_each_edit_are_not_slowed(
    client, namespace, operate
):
    async def asking(obj, ctx):
        if obj.status.observed_generation != obj.metadata.generation:
            obj.status.observed_generation, obj.status.note = obj.metadata.generation, "Pending"
        elif obj.status.note == "Provisioned":
            obj.status.note = "Ready"

    async def providing(obj, ctx):
        if obj.status.note == "Pending":
            obj.status.note = "Provisioned"

    async def is_ready():
        one = await client.get(Gadget, "one", namespace=namespace)
        is_current = one.status.observed_generation == one.metadata.generation
        return is_current and one.status.note == "Ready"

    await client.create(gadget(namespace))
    async with operate(Noting(asking, name="asking"), Noting(providing, name="providing")):
        for size in range(2, 2 * fight.ROUNDS_FOR_A_FIGHT):
            await eventually(is_ready)
            await client.patch(Gadget, "one", {"spec": {"size": size}}, namespace=namespace)


async def test_a_fight_over_the_objects_own_spec_is_seen(client, namespace, operate):
    def sizing(size):
        async def act(obj, ctx):
            await ctx.client.patch(Gadget, "one", {"spec": {"size": size}})

        return Noting(act, name=f"size-{size}")

    await client.create(gadget(namespace))
    async with operate(sizing(2)), operate(sizing(3)):
        assert '"spec.size"' in (await told_of_fight(client, namespace))["note"]


@pytest.mark.parametrize("is_quick", [True, False])
async def test_a_fight_is_told_to_its_writer_and_delays_no_reader(
    client, namespace, operate, monkeypatch, is_quick
):
    monkeypatch.setattr(fight, "QUICK_SECONDS", 30 if is_quick else 0)
    monkeypatch.setattr(fight, "ROUNDS_FOR_A_FIGHT", 3)

    async def act(obj, ctx):
        if obj.metadata.name == "one":
            await ctx.apply(config_map(namespace, labels={"shared": "yes"}, size="1"))
        elif child := await ctx.client.get_or_none(V1ConfigMap, "one"):
            seen.update(child.data)

    async def told_or_overwritten():
        child = await client.get_or_none(V1ConfigMap, "one", namespace=namespace)
        if child and child.data["size"] == "1":
            await client.patch(child, {"data": {"size": "9"}})
        events = await client.list(Event, namespace=namespace)
        return [one["regarding"]["name"] for one in events if one["reason"] == "FieldFight"]

    seen = {}
    watch = rk.Watch(
        V1ConfigMap, to=lambda *_: rk.Key(namespace, "reader"), selector={"shared": "yes"}
    )
    for name in ("one", "reader"):
        await client.create(gadget(namespace, name))
    async with operate(Noting(act, owns=(V1ConfigMap,), watches=(watch,))):
        assert await eventually(told_or_overwritten) == ["one"]
        await client.patch(V1ConfigMap, "one", {"data": {"news": "x"}}, namespace=namespace)
        await eventually(lambda: "news" in seen)


def test_the_rival_is_who_owns_the_field_or_else_who_wrote_last():
    def entry(manager, time, fields):
        return {"manager": manager, "time": f"2026-01-01T00:00:0{time}Z", "fieldsV1": fields}

    entries = [
        entry("ours", 3, {"f:spec": {"f:replicas": {}}}),
        entry("injector", 1, {"f:spec": {"f:containers": {'k:{"name":"a"}': {"f:image": {}}}}}),
        entry("scheduler", 2, {"f:status": {}}),
    ]
    assert rival_among(entries, {("spec", "containers", 0, "image")}, "ours") == "injector"
    assert rival_among(entries, {("metadata", "labels", "gone")}, "ours") == "scheduler"
    assert rival_among(entries, {("spec", "replicas")}, "ours") == "ours"
