import anyio
import pytest

import reconcilekit as rk
from reconcilekit.runtime.fleet import health, member_cache
from reconcilekit.testing import ControlPlane
from tests.support.gadgets import Gadget
from tests.support.members import kubeconfig_of, member_secret
from tests.support.proxy import SpyProxy


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    for module in (health, member_cache):
        monkeypatch.setattr(module, "RETRY", rk.Backoff(first=0.05, cap=0.2))


@pytest.fixture(scope="module")
def member_plane(control_plane):
    with ControlPlane() as plane:
        anyio.run(control_plane.install, Gadget)
        anyio.run(plane.install, Gadget)
        yield plane


@pytest.fixture
async def member(member_plane, namespace):
    """A client for the member's server, which has the test's namespace too."""
    async with rk.Client.connect(kubeconfig=member_plane.kubeconfig) as client:
        metadata = {"name": namespace}
        await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        yield client


@pytest.fixture
async def member_proxy(member_plane):
    async with SpyProxy(member_plane) as proxy:
        yield proxy


@pytest.fixture
def new_manager(control_plane, namespace):
    """Its members' Secrets, and all the objects that it serves, are in the test's namespace."""

    def make(*, timeout=10.0, **options):
        fleet = rk.Fleet(namespace=namespace, timeout=timeout)
        usual = {"kubeconfig": control_plane.kubeconfig, "namespaces": [namespace], "fleet": fleet}
        return rk.Manager(**usual | options)

    return make


@pytest.fixture
def join(client, namespace, member_plane):
    async def apply(name, plane=member_plane, **options):
        await client.apply(member_secret(namespace, name, kubeconfig_of(plane, **options)))

    return apply
