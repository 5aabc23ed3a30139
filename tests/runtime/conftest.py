import anyio
import pytest

import reconcilekit as rk
from tests.support.gadgets import Fleet, Gadget, running


@pytest.fixture(scope="session", autouse=True)
def _gadgets(control_plane):
    anyio.run(control_plane.install, Gadget, Fleet)


@pytest.fixture
def new_manager(control_plane, namespace):
    def make(**options):
        defaults = {"kubeconfig": control_plane.kubeconfig, "namespaces": [namespace]}
        return rk.Manager(**defaults | options)

    return make


@pytest.fixture
def operate(new_manager):
    """Runs reconcilers in the test's namespace, for the length of an `async with`."""

    def start(*reconcilers, through=None, **options):
        manager = new_manager(**({"kubeconfig": through.kubeconfig} if through else {}))
        for reconciler in reconcilers:
            manager.add(reconciler, **options)
        return running(manager)

    return start
