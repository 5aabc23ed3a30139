import contextlib
import os

import anyio
import pytest

from examples.app_controller import main
from examples.app_controller.hosts import Hosts
from examples.app_controller.resources import App, Package, PackageRepository, TenantQuota
from examples.app_controller.settings import Settings
from reconcilekit.testing.binaries import fetch_packages
from tests.app_controller.servers import Server
from tests.app_controller.tenants import Tenant
from tests.support.gadgets import running


@pytest.fixture(scope="session")
def crds(control_plane):
    kinds = App, Package, PackageRepository, TenantQuota
    anyio.run(control_plane.install, *kinds)


@pytest.fixture
def helm(monkeypatch):
    monkeypatch.setenv("PATH", str(fetch_packages("kubernetes-helm 3.*")), prepend=os.pathsep)


@pytest.fixture
def kustomize(monkeypatch):
    monkeypatch.setenv("PATH", str(fetch_packages("kustomize 5.*")), prepend=os.pathsep)


@pytest.fixture
async def tenant(client, crds):
    return await Tenant.create(client)


@pytest.fixture
async def neighbour(client, crds):
    return await Tenant.create(client)


@pytest.fixture
async def server(tmp_path):
    """The host that the controller may fetch from."""
    async with Server(tmp_path / "server") as server:
        yield server


@pytest.fixture
async def bystander(tmp_path):
    """A host that is not allowed. A test fails if it is so much as connected to."""
    async with Server(tmp_path / "bystander") as bystander:
        yield bystander
    assert bystander.connections == 0


@pytest.fixture
def operate(control_plane, tenant, server):
    """Runs the controller for the length of an `async with`. Keywords are its settings."""

    @contextlib.asynccontextmanager
    async def start(*others, mode="namespace", through=control_plane, **settings):
        defaults = {"source_hosts": Hosts(server.url), "min_sync_seconds": 0.1}
        manager = main.new_manager(
            Settings(**defaults | settings),
            kubeconfig=through.kubeconfig,
            mode=mode,
            namespaces=[one.name for one in (tenant, *others)],
        )
        async with running(manager):
            yield manager

    return start
