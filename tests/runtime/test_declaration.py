from typing import TypeVar

import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import spec_of
from tests.support.gadgets import Gadget, Noting

T = TypeVar("T")


async def finalize(self, obj, ctx): ...


async def bare_lifespan(self):
    yield


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"reconcile": lambda self, obj, ctx: None}, "is not async.*run_blocking"),
        ({"reconcile": rk.Reconciler.reconcile}, "has no reconcile method"),
        ({"finalizer": "example.com/cleanup"}, "both or neither"),
        ({"finalize": finalize}, "both or neither"),
        ({"finalize": finalize, "finalizer": "orphan"}, "a domain and a name"),
        ({"finalize": finalize, "finalizer": "example..com/a"}, "a domain and a name"),
        ({"lifespan": bare_lifespan}, "asynccontextmanager"),
        ({"owns": V1ConfigMap}, "needs its comma"),
        ({"owns": (str,)}, "not a kind of Kubernetes object"),
        ({"watches": (rk.Watch(V1ConfigMap),)}, "needs `to=`"),
        ({"indexes": (rk.Index(V1ConfigMap, by=str),)}, "ConfigMap is not cached"),
        ({"when": lambda obj: True}, r"function of \(old, new\)"),
        ({"name": "has spaces"}, "letters, digits"),
    ],
)
def test_a_bad_declaration_is_refused_with_the_way_out(body, told):
    with pytest.raises(rk.SetupError, match=told):
        rk.Manager().add(type("Mine", (Noting,), body)())


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"timeout": -1}, {"resync": 0}, {"selector": "a in ("}]
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(rk.SetupError, match=next(iter(options))):
        rk.Manager().add(Noting(), **options)


def test_a_class_a_missing_type_and_a_repeated_name_are_refused():
    class Vague(rk.Reconciler):
        async def reconcile(self, obj, ctx): ...

    manager = rk.Manager()
    manager.add(Noting())
    for mistake, told in [(Noting, "instance"), (Vague(), "does not say"), (Noting(), "Two")]:
        with pytest.raises(rk.SetupError, match=told):
            manager.add(mistake)


def test_the_type_is_found_through_generic_bases():
    class Base(rk.Reconciler[T]):
        async def reconcile(self, obj, ctx): ...

    class Gadgets(Base[Gadget]):
        pass

    manager = rk.Manager()
    manager.add(Gadgets())
    manager.add(Base[V1ConfigMap]())

    assert spec_of(manager).types() == [Gadget, V1ConfigMap]
