import contextlib

import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Secret
from structlog.testing import capture_logs

import reconcilekit as rk
from tests.support.gadgets import Gadget, Noting

WATCH = rk.Watch(V1Secret, to=lambda obj, cache: [])
INDEX = rk.Index(Gadget, by=lambda obj: "a")


async def on_object(self, obj, ctx): ...
async def on_key(self, key, ctx): ...
async def on_keys(self, keys): ...


@contextlib.asynccontextmanager
async def context(self):
    yield


class Pruning(rk.Reconciler[Gadget]):
    async def reconcile(self, obj, ctx):
        await ctx.prune()


class Batching(rk.BatchReconciler[Gadget]):
    def batch_key(self, obj): ...
    async def reconcile_batch(self, batch, ctx): ...


def warnings_for(reconciler):
    with capture_logs() as logs:
        rk.Manager().add(reconciler)
    return [f"{one['event']} {one['hint']}" for one in logs]


def having(base=Pruning, **attributes):
    return type("Mine", (base,), attributes)()


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("own", (V1ConfigMap,), "owns"),
        ("own", V1ConfigMap, "owns"),
        ("Owns", [V1ConfigMap], "owns"),
        ("onws", (rk.Watch(V1ConfigMap),), "owns"),
        ("watch", (WATCH,), "watches"),
        ("finalizers", ("example.com/a",), "finalizer"),
        ("finaliser", "example.com/a", "finalizer"),
        ("index", (INDEX,), "indexes"),
        ("indices", (INDEX,), "indexes"),
        ("whne", rk.generation_changed, "when"),
        ("When", (rk.labels_changed, lambda old, new: True), "when"),
        ("prune", (V1ConfigMap,), "prunes"),
        ("takeover", ("kubectl",), "takes_over"),
        ("permission", rk.Permission(V1Secret, verbs=["get"]), "permissions"),
        ("finalise", on_object, "finalize"),
        ("delete", on_key, "deleted"),
        ("release", on_keys, "released"),
        ("life_span", context, "lifespan"),
    ],
)
def test_a_misspelt_declaration_is_named_with_the_likely_word(name, value, meant):
    for reconciler in having(**{name: value}), type("Mine", (type(having(**{name: value})),), {})():
        [warning] = warnings_for(reconciler)
        assert warning.startswith(f"Mine.{name} ")
        assert f"`{meant}`" in warning
        assert vars(reconciler) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("own", True),
        ("owner", "team-a"),
        ("owners", ("jo", "al")),
        ("watcher", object()),
        ("watched", set()),
        ("index", 0),
        ("index", {"a": 1}),
        ("prune", True),
        ("prune", on_object),
        ("permission", "admin"),
        ("namespace", "default"),
        ("names", ("a", "b")),
        ("game", "chess"),
        ("note", "text"),
        ("node", "node-1"),
        ("finalized", False),
        ("finalize_dns", on_object),
        ("reconcile_dns", on_object),
        ("delete", on_object),
        ("release", "v1.2"),
        ("release", on_key),
        ("_own", (V1ConfigMap,)),
        ("batch_limits", 5),  # It is no batch reconciler.
        ("own", property(lambda self: 1 / 0)),
    ],
)
def test_an_ordinary_attribute_gets_no_warning(name, value):
    assert warnings_for(having(**{name: value})) == []


def test_an_attribute_that_the_class_reads_or_declares_from_is_its_own():
    class Reads(rk.Reconciler[Gadget]):
        own = (V1ConfigMap,)
        watch = WATCH
        watches = (watch,)
        finalise = on_object

        async def reconcile(self, obj, ctx):
            [await self.finalise(obj, ctx) for _ in self.own]

    assert warnings_for(Reads()) == []


def test_instances_batches_and_overrides_are_checked_too():
    assert "`owns`" in warnings_for(Noting(own=(V1ConfigMap,)))[0]
    assert "`batch_limit`" in warnings_for(having(Batching, batch_limits=5))[0]
    owning = type(having(owns=(V1Secret,)))
    assert "`owns`" in warnings_for(having(owning, own=(V1ConfigMap,)))[0]


def test_a_reconciler_with_slots_is_accepted():
    @attrs.frozen
    class Frozen(Pruning):
        own: int = 1

    assert warnings_for(Frozen()) == []


def test_the_warning_comes_before_the_error_that_the_mistake_causes():
    with capture_logs() as logs, pytest.raises(rk.SetupError, match="both or neither"):
        rk.Manager().add(having(finalizer="example.com/a", finalise=on_object))
    assert "`finalize`" in logs[0]["hint"]
