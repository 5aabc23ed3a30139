"""Nulls, zeros, defaults and quantities, on their way to the real server and back."""

import contextlib
import itertools
import json
import math

import anyio
import anyio.from_thread
import anyio.to_thread
import attrs
import hypothesis
import pytest
import structlog.testing
from hypothesis import strategies as st
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from reconcilekit.api import openapi
from reconcilekit.model.crd import crd_for
from tests.support.crates import Cargo, Crate, Slot, crate, exactly, plain, stored, without
from tests.support.gadgets import NO_RETRIES
from tests.support.waiting import eventually

NULLS = {"limits": {"cpu": None}, "list": [{"a": None}, None], "top": None}
FINALIZER = "values.example.com/cleanup"


@rk.resource(group="values.example.com", version="v1")
class Bare(rk.Resource):
    """Its CRD has no defaults and no nullable fields."""

    spec: Cargo = attrs.Factory(Cargo)
    status: Cargo = attrs.Factory(Cargo)


@rk.resource(group="values.example.com", version="v1", kind="Bare", external=True)
class View(rk.Resource):
    status: Cargo = attrs.Factory(Cargo)


def install(control_plane, crd):
    control_plane.kubectl("apply", "--server-side", "-f", "-", input=json.dumps(crd))


@pytest.fixture(scope="module", autouse=True)
def _crds(control_plane):
    install(control_plane, without({"default", "nullable"}, crd_for(Bare)))
    anyio.run(control_plane.install, Crate)


def reconciler(cls, act):
    class Acting(rk.Reconciler[cls]):
        passes = 0

        async def reconcile(self, obj, ctx):
            self.passes += 1
            if (pending := act(obj, ctx)) is not None:
                await pending

    return Acting()


def setting(**fields):
    def act(obj, ctx):
        for name, value in fields.items():
            setattr(obj.status, name, value)

    return act


@pytest.fixture
def settle(operate, proxy):
    """Runs an operator until it rests, and returns how many writes it made."""

    async def run(cls, act):
        earlier = len(proxy.seen(method="PATCH"))
        async with operate(reconciler(cls, act), through=proxy) as manager:
            await manager.wait_settled()
            assert not manager.failures()
        return len(proxy.seen(method="PATCH")) - earlier

    return run


@pytest.mark.parametrize("verb", ["create", "apply"])
async def test_none_is_null_where_the_schema_has_room_and_else_left_out(client, namespace, verb):
    spec = {"values": NULLS, "maybe": {"a": None}, "names": {"a": None, "b": ""}, "note": None}
    untyped = plain(namespace, "plain", **spec, slot={"full": None}, unknown=None)
    untyped["metadata"] |= {"labels": {"a": None}, "annotations": None}
    for obj, name in (crate(namespace, **spec), "one"), (untyped | {"status": None}, "plain"):
        await getattr(client, verb)(obj)
        found = (await stored(client, namespace, name))["spec"]
        assert (found["values"], found["maybe"], found["names"]) == (NULLS, {"a": None}, {"b": ""})
        assert "note" not in found


async def test_nulls_reach_a_child(client, namespace, settle):
    await client.create(crate(namespace, values=NULLS))
    await settle(Crate, lambda obj, ctx: ctx.apply(Bare(metadata={"name": "one"}, spec=obj.spec)))
    assert (await stored(client, namespace, kind="Bare"))["spec"]["values"] == NULLS


@pytest.mark.parametrize("verb", ["create", "apply"])
async def test_built_in_kinds_store_nulls_only_in_free_form_parts(client, namespace, verb):
    write, metadata = getattr(client, verb), {"name": "one", "namespace": namespace}
    revision = await write(k8s.V1ControllerRevision(metadata=metadata, revision=1, data=NULLS))
    assert revision.data == NULLS
    config = await write(k8s.V1ConfigMap(metadata=metadata, data={"a": None, "b": ""}))
    assert config.data == {"b": ""}
    limited = await write(
        crate(namespace, resources=k8s.V1ResourceRequirements(limits={"a": None}))
    )
    assert not limited.spec.resources.limits


async def test_none_does_not_take_a_field_from_its_manager(client, namespace):
    def deployment(replicas):
        pod = {"containers": [{"name": "c", "image": "example.invalid/c"}]}
        template = {"metadata": {"labels": {"a": "b"}}, "spec": pod}
        spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template, "replicas": replicas}
        return plain(namespace, kind="Deployment", **spec) | {"apiVersion": "apps/v1"}

    await client.apply(deployment(7), field_manager="autoscaler")
    assert (await client.apply(deployment(None)))["spec"]["replicas"] == 7
    await client.apply(plain(namespace, count=7), field_manager="autoscaler")
    assert (await client.apply(plain(namespace, count=None)))["spec"]["count"] == 7


async def test_none_in_place_of_a_default_is_stored_if_the_crd_allows(client, namespace):
    spec = (await client.apply(crate(namespace, limit=None, mode=None))).spec
    assert (spec.limit, spec.mode) == (None, None)
    with pytest.raises(rk.Invalid, match=r"spec\.mode"):
        await client.apply(crate(namespace, mode="c"))
    bare = Bare(metadata=rk.ObjectMeta(name="one", namespace=namespace), spec=spec)
    assert (await client.apply(bare)).spec.limit == 3


async def test_rules_see_defaults_and_bytes_where_they_name_them(control_plane, client, namespace):
    rule = rk.Rule("self.spec.limit < 5 && self.spec.blob == b'hi'")

    @rk.resource(group="values.example.com", version="v1", rules=[rule])
    class Ruled(rk.Resource):
        spec: Cargo

    await control_plane.install(Ruled)
    ruled = Ruled(
        metadata={"name": "a", "namespace": namespace}, spec=Cargo(limit=None, blob=b"hi")
    )
    assert (await client.create(ruled)).spec.limit == 3


async def test_the_schema_is_asked_for_only_for_a_null_and_its_lack_is_told(
    namespace, proxy, monkeypatch
):
    monkeypatch.setattr(openapi, "_PUBLISHING_SECONDS", 0)
    refusal = proxy.answer(403, where=lambda request: "/openapi" in request.path)
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as client:
        await client.create(crate(namespace))
        assert not refusal.hits
        with structlog.testing.capture_logs() as logs:
            found = await client.apply(plain(namespace, note=None, values={"a": None, "b": 1}))
    assert found["spec"]["values"] == {"b": 1}
    assert any("nulls are left out" in line["event"] for line in logs)


@pytest.mark.parametrize("saves", [False, True])
async def test_a_null_in_a_status_is_saved_once(client, namespace, settle, saves):
    def act(obj, ctx):
        obj.status.values = NULLS
        return ctx.save(obj) if saves else None

    await client.patch_status(await client.create(crate(namespace)), {"note": "theirs"})
    assert [await settle(Crate, act), await settle(Crate, act)] == [1, 0]
    status = (await stored(client, namespace))["status"]
    assert (status["values"], status["note"]) == (NULLS, "theirs")


async def test_a_status_with_a_null_is_locked_on_its_version(client, namespace, operate, proxy):
    async def act(obj, ctx):
        proxy.hold_watches()
        await client.patch_status(obj, {"note": "theirs"})
        obj.status.values = NULLS

    await client.create(crate(namespace))
    async with operate(reconciler(Crate, act), through=proxy):
        await eventually(lambda: len(proxy.seen(method="PATCH")) == 2)
    status = (await stored(client, namespace))["status"]
    assert (status["values"], status["note"]) == (NULLS, "theirs")


async def test_none_in_an_untyped_status_removes_a_typed_field(client, namespace, settle):
    def act(obj, ctx):
        obj["status"] |= {"note": None, "values": {"a": None}}

    await client.patch_status(await client.create(plain(namespace, kind="Bare")), {"note": "old"})
    untyped = rk.Untyped.of("values.example.com/v1", "Bare")
    assert [await settle(untyped, act), await settle(untyped, act)] == [1, 0]
    assert (await stored(client, namespace, kind="Bare"))["status"] == {"values": {"a": None}}


async def test_a_change_from_one_to_true_is_saved(client, namespace, settle):
    await client.patch_status(await client.create(crate(namespace)), {"anything": 1})
    await settle(Crate, setting(anything=True))
    assert (await stored(client, namespace))["status"]["anything"] is True


def fill_slots(obj, ctx):
    obj.status.slot.full = obj.status.slots[1].full = False


def replace_slot(obj, ctx):
    obj.status.slot = Slot()


def save_ready(obj, ctx):
    obj.status.ready = False
    return ctx.save(obj)


SLOTS = [{"name": "a"}, {"name": "b"}]


@pytest.mark.parametrize(
    ("act", "added"),
    [
        (setting(), {}),
        (setting(note="x"), {"note": "x"}),
        (setting(ready=False, count=0, gaps=[]), {"ready": False, "count": 0, "gaps": []}),
        (save_ready, {"ready": False}),
        (replace_slot, {"slot": {"name": "", "full": False}}),
        (fill_slots, {"slot": {"full": False}, "slots": [SLOTS[0], SLOTS[1] | {"full": False}]}),
    ],
)
async def test_only_the_defaults_that_a_pass_sets_are_added(client, namespace, settle, act, added):
    status = {"slot": {}, "slots": SLOTS}
    await client.patch_status(await client.create(plain(namespace, kind="Bare")), status)
    assert [await settle(Bare, act), await settle(Bare, act)] == [bool(added), 0]
    assert (await stored(client, namespace, kind="Bare"))["status"] == status | added


@pytest.mark.parametrize(
    "act", [setting(ready=False), lambda obj, ctx: setattr(obj, "status", Cargo())]
)
async def test_a_default_reaches_an_object_without_a_status(client, namespace, settle, act):
    await client.create(crate(namespace))
    assert await settle(Crate, setting()) == 0
    assert [await settle(Crate, act), await settle(Crate, act)] == [1, 0]
    assert (await stored(client, namespace))["status"]["ready"] is False


def evolve_status(obj):
    obj.status = attrs.evolve(obj.status, count=1)


def evolve_slot(obj):
    obj.status.count = 1
    obj.status.slot = attrs.evolve(obj.status.slot, full=True)


def clear_text_and_evolve(obj):
    obj.status.text = ""
    evolve_status(obj)


@pytest.mark.parametrize("first", [None, {"note": "old"}])
@pytest.mark.parametrize(
    ("edit", "text"),
    [(evolve_status, "vol-123"), (evolve_slot, "vol-123"), (clear_text_and_evolve, "")],
)
async def test_a_default_replaces_what_another_writer_stored_only_if_it_was_assigned(
    client, namespace, settle, first, edit, text
):
    async def act(obj, ctx):
        if not obj.status.count:
            await client.patch_status(obj, {"text": "vol-123", "slot": {"name": "theirs"}})
            edit(obj)

    created = await client.create(plain(namespace, kind="Bare"))
    if first:
        await client.patch_status(created, first)
    await settle(Bare, act)
    status = (await stored(client, namespace, kind="Bare"))["status"]
    assert (status["count"], status["text"], status["slot"]["name"]) == (1, text, "theirs")
    assert ("ready" in status) == (edit is not evolve_slot)


async def test_an_external_view_writes_a_first_status_without_its_defaults(
    client, namespace, settle
):
    await client.create(plain(namespace, kind="Bare"))
    await settle(View, setting(ready=False, count=2))
    assert (await stored(client, namespace, kind="Bare"))["status"] == {"ready": False, "count": 2}


async def test_a_zero_that_a_built_in_kind_omits_comes_to_rest(client, namespace, settle):
    spec = {"selector": {"a": "b"}, "template": {"metadata": {"labels": {"a": "b"}}}}
    spec["template"]["spec"] = {"containers": [{"name": "c", "image": "example.invalid/c"}]}
    metadata = {"name": "one", "namespace": namespace}
    await client.create(k8s.V1ReplicationController(metadata=metadata, spec=spec))
    assert await settle(k8s.V1ReplicationController, setting(ready_replicas=0)) == 1


@pytest.mark.parametrize("value", [math.nan, -math.inf, 2**63 + 1, -(10**400), "7\ud800"], ids=type)
async def test_what_would_be_stored_as_something_else_is_refused(client, namespace, value):
    values = {"a": [value]}
    created = await client.create(crate(namespace))
    for write in (
        client.create(crate(namespace, "two", values=values)),
        client.apply(crate(namespace, values=values)),
        client.patch(created, {"spec": {"values": values}}),
    ):
        with pytest.raises(ValueError, match=r"^spec\.values\.a\[0\] "):
            await write


@pytest.mark.parametrize("saves", [False, True])
async def test_nan_in_a_status_fails_the_pass_and_the_rest_is_stored(
    client, namespace, operate, saves
):
    def act(obj, ctx):
        obj.status.text, obj.status.ratio = "vol-9", math.nan
        obj.status.values = {"a": [{"id": 1, "big": 2**63 + 1}], "b": [math.inf], "\ud800": 1}
        obj.status.values["none"] = None
        return ctx.save(obj) if saves else None

    await client.patch_status(await client.create(crate(namespace)), {"ratio": 0.5})
    async with operate(reconciler(Crate, act), backoff=NO_RETRIES) as manager:
        await eventually(manager.failures)
        assert "status.ratio is NaN" in str(manager.failures())
    status = (await stored(client, namespace))["status"]
    assert (status["text"], status["ratio"]) == ("vol-9", 0.5)
    assert status["values"] == {"a": [{"id": 1}], "none": None}


async def test_a_large_float_that_was_read_can_be_written_again(client, namespace):
    created = await client.create(crate(namespace, anything=1.5e19))
    assert (await client.apply(created)).spec.anything == 15 * 10**18


@pytest.mark.parametrize(
    "spec",
    [
        {"resources": {"limits": {"cpu": "lots"}}},
        {"resources": {"limits": {"cpu": "1 Gi"}}},
        {"probe": {"port": True}},
        {"blob": "!"},
    ],
)
async def test_the_crd_refuses_what_is_no_value_of_its_type(client, namespace, spec):
    with pytest.raises(rk.Invalid, match=next(iter(spec))):
        await client.create(plain(namespace, **spec))


async def test_a_quantity_is_text_in_python_and_stays_a_number_on_the_server(client, namespace):
    await client.apply(plain(namespace, resources={"limits": {"cpu": 1, "gpu": 1, "memory": "1"}}))
    found = await client.get(Crate, "one", namespace=namespace)
    assert found.spec.resources.limits == {"cpu": "1", "gpu": "1", "memory": "1"}
    assert (await client.apply(found)).metadata.generation == found.metadata.generation
    found.spec.resources.limits["gpu"] = "2"
    await client.apply(found)
    limits = (await stored(client, namespace))["spec"]["resources"]["limits"]
    assert limits == {"cpu": 1, "gpu": "2", "memory": "1"}


async def test_an_object_that_an_earlier_crd_let_in_is_reconciled_and_deleted(
    control_plane, client, namespace, operate
):
    @rk.resource(group="values.example.com", version="v1")
    class Upgraded(rk.Resource):
        spec: Cargo
        status: Cargo = attrs.Factory(Cargo)

    class Keeper(rk.Reconciler[Upgraded]):
        finalizer = FINALIZER

        async def reconcile(self, obj, ctx):
            obj.status.note = obj.spec.resources.limits["cpu"]

        async def finalize(self, obj, ctx):
            pass

    async def is_served():
        with contextlib.suppress(rk.KindNotServed):
            return await is_gone()

    async def is_refused():
        try:
            await client.delete(await client.create(old | {"metadata": trial}))
        except rk.Invalid:
            return True

    async def is_gone():
        return not await client.list(Upgraded, namespace=namespace)

    install(control_plane, without({"pattern"}, crd_for(Upgraded)))
    old = plain(namespace, kind="Upgraded", resources={"limits": {"cpu": "lots"}})
    trial = {"name": "trial", "namespace": namespace}
    old["metadata"]["finalizers"] = [FINALIZER]
    await eventually(is_served)
    await client.create(old)
    dying = await client.create(old | {"metadata": old["metadata"] | {"name": "dying"}})
    await client.delete(await client.patch_status(dying, old["spec"]))
    install(control_plane, crd_for(Upgraded))
    await eventually(is_refused)
    async with operate(Keeper()) as manager:
        await manager.wait_settled()
        assert (await stored(client, namespace, kind="Upgraded"))["status"]["note"] == "lots"
        await client.delete(old)
        await eventually(is_gone)


async def test_an_object_that_does_not_fit_is_finalized_unless_that_reads_the_misfit(
    client, namespace, operate
):
    @attrs.define
    class Narrow:
        text: str
        anything: int = 0

    @rk.resource(group="values.example.com", version="v1", kind="Crate", external=True)
    class Strict(rk.Resource):
        spec: Narrow
        status: Cargo = attrs.Factory(Cargo)

    class Cleaner(rk.Reconciler[Strict]):
        finalizer = FINALIZER

        async def reconcile(self, obj, ctx):
            pass

        async def finalize(self, obj, ctx):
            obj.status.note = "cleaning"
            await ctx.save(obj)
            cleaned.append(getattr(obj.spec, obj.spec.text))

    async def is_one_left():
        found = await client.list(Crate, namespace=namespace)
        return [(one.metadata.name, one.status.note) for one in found] == [("anything", "cleaning")]

    cleaned = []
    for name in "text", "anything":
        misfit = crate(namespace, name, text=name, anything="keep")
        misfit.metadata.finalizers = [FINALIZER]
        await client.delete(await client.create(misfit))
    async with operate(Cleaner(), backoff=NO_RETRIES) as manager:
        await eventually(lambda: cleaned and manager.failures())
        await eventually(is_one_left)
    assert cleaned == ["text"]


texts = st.text(max_size=8) | st.text("\0\x7f\x85\u2028\ufeff ~/:#<'\"\\\n", max_size=4)
integers = st.integers(-(2**63), 2**63 - 1) | st.just(0)
# A whole float reads back as an integer, which only a field's type can undo.
fractions = st.floats(allow_nan=False, allow_infinity=False).filter(lambda x: not x.is_integer())
free_form = st.recursive(
    st.none() | st.booleans() | integers | fractions | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
quantities = st.integers(0, 2**40) | st.sampled_from(["0", "1", "500m", "1.5Gi", ".5", "+1e3"])
slots = st.builds(Slot, name=texts, full=st.booleans())
cargoes = st.builds(
    Cargo,
    ready=st.booleans(),
    count=integers,
    text=texts,
    note=st.none() | texts,
    ratio=st.none() | st.floats(allow_nan=False, allow_infinity=False),
    limit=st.none() | integers,
    mode=st.sampled_from(["a", "b", None]),
    share=st.sampled_from([0.5, 1.0]),
    blob=st.none() | st.binary(max_size=4),
    anything=free_form,
    values=st.dictionaries(texts, free_form, max_size=3),
    names=st.dictionaries(texts, texts, max_size=2),
    maybe=st.dictionaries(texts, st.none() | integers, max_size=2),
    gaps=st.lists(st.none() | integers, max_size=3),
    slot=slots,
    slots=st.lists(slots, max_size=2),
    resources=st.none() | st.fixed_dictionaries({"limits": st.dictionaries(texts, quantities)}),
    probe=st.none() | st.builds(k8s.V1TCPSocketAction, port=st.integers(0, 9) | texts),
)


async def test_generated_objects_read_back_as_they_were_meant(client, namespace, operate):
    statuses, numbers = {}, itertools.count()

    def act(obj, ctx):
        obj.status = statuses[obj.metadata.name]

    async def check(name, part, meant):
        raw = (await stored(client, namespace, name))[part]
        for field in "anything", "values", "resources":
            assert exactly(raw.get(field)) == exactly(getattr(meant, field))
        found = getattr(await client.get(Crate, name, namespace=namespace), part)
        assert attrs.evolve(found, resources=None) == attrs.evolve(meant, resources=None)

    async def send(first, second):
        for write in client.create, client.apply:
            name = f"c{next(numbers)}"
            statuses[name] = second
            await write(Crate(metadata={"name": name, "namespace": namespace}, spec=first))
            await check(name, "spec", first)
        # A first status, and then one that has to replace it.
        for status in second, first:
            statuses[name] = status
            nudge = {"spec": {"text": f"pass {next(numbers)}"}}
            await manager.client.patch(Crate, name, nudge, namespace=namespace)
            await manager.wait_settled()
            assert not manager.failures()
            await check(name, "status", status)

    @hypothesis.given(cargoes, cargoes)
    @hypothesis.settings(max_examples=hypothesis.settings().max_examples // 3)
    def search(first, second):
        anyio.from_thread.run(send, first, second)

    async with operate(reconciler(Crate, act)) as manager:
        await anyio.to_thread.run_sync(search)
