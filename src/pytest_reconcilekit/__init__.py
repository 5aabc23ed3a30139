"""pytest fixtures for operators.

pytest loads this in every run. It stands outside `reconcilekit`, and imports that only inside its
fixtures, so that a run which uses none of them does not pay for the library's imports.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from reconcilekit import Client, Result
    from reconcilekit.testing import ControlPlane, FaultProxy, LocalFleet, Operator
    from reconcilekit.testing.harness import Harness
    from reconcilekit.testing.plane_pool import PlanePool


@pytest.fixture(scope="session")
def rk_control_plane() -> Iterator[ControlPlane]:
    """A real control plane, shared by the whole run."""
    from reconcilekit.testing import ControlPlane

    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def rk_namespace(rk_control_plane: ControlPlane) -> str:
    """The name of a namespace that was made for this test."""
    return rk_control_plane.create_namespace()


@pytest.fixture
def rk_client(request: pytest.FixtureRequest, _rk_harness: Harness) -> Client:
    """An administrator's client, which defaults to this test's namespace."""
    client: Client = _on_the_tests_loop(request, "rk_client")
    return client


@pytest.fixture
def rk_proxy(request: pytest.FixtureRequest, _rk_harness: Harness) -> FaultProxy:
    """Misbehaves on command: `rk_run(manager, kubeconfig=rk_proxy.kubeconfig)` goes through it."""
    proxy: FaultProxy = _on_the_tests_loop(request, "rk_proxy")
    return proxy


@pytest.fixture
def rk_fleet(
    request: pytest.FixtureRequest, _rk_harness: Harness, _rk_pool: PlanePool
) -> LocalFleet:
    """`await rk_fleet.join("paris")` gives the test's operator a member: a real control plane."""
    fleet: LocalFleet = _on_the_tests_loop(request, "rk_fleet")
    return fleet


@pytest.fixture
def rk_run(_rk_harness: Harness) -> Callable[..., AbstractAsyncContextManager[Operator]]:
    """`async with rk_run(manager) as operator:` runs a Manager or reconciler in the background."""
    return _rk_harness.run


@pytest.fixture
def rk_reconcile(_rk_harness: Harness) -> Callable[..., Awaitable[Result | None]]:
    """`await rk_reconcile(manager, obj)` runs one pass, and returns its result or raises."""
    return _rk_harness.reconcile


@pytest.fixture
def _rk_harness(
    rk_control_plane: ControlPlane, rk_namespace: str, monkeypatch: pytest.MonkeyPatch
) -> Harness:
    from reconcilekit.testing.harness import Harness

    # A client that the operator opens by itself must not find the developer's own cluster.
    monkeypatch.setenv("KUBECONFIG", str(rk_control_plane.kubeconfig))
    for name in ("KUBERNETES_SERVICE_HOST", "RECONCILEKIT_KUBECONFIG", "RECONCILEKIT_CONTEXT"):
        monkeypatch.delenv(name, raising=False)
    return Harness(rk_control_plane, rk_namespace)


@pytest.fixture
def _rk_pool(rk_control_plane: ControlPlane, _rk_pools: dict[ControlPlane, PlanePool]) -> PlanePool:
    from reconcilekit.testing.plane_pool import PlanePool

    for home in [home for home in _rk_pools if home is not rk_control_plane]:
        _rk_pools.pop(home).close()
    return _rk_pools.setdefault(rk_control_plane, PlanePool(rk_control_plane))


@pytest.fixture(scope="session")
def _rk_pools() -> Iterator[dict[ControlPlane, PlanePool]]:
    """The pool of the last home. An override of `rk_control_plane` may have a narrower scope."""
    pools: dict[ControlPlane, PlanePool] = {}
    yield pools
    for pool in pools.values():
        pool.close()


def _on_the_tests_loop(request: pytest.FixtureRequest, name: str) -> Any:
    """Only the plugin that runs the test can open something on the test's event loop."""
    if "anyio_backend" in request.fixturenames:
        return request.getfixturevalue(f"_{name}_for_anyio")
    if request.config.pluginmanager.has_plugin("asyncio"):
        return request.getfixturevalue(f"_{name}_for_asyncio")
    pytest.fail(f"{name} needs pytest-asyncio, or a test marked anyio.", pytrace=False)


def _async_fixtures(runner: str, fixture: Callable[..., Any]) -> object:
    class Fixtures:
        """A plugin with the fixtures that need the test's event loop."""

        @fixture(name=f"_rk_client_for_{runner}")  # type: ignore[untyped-decorator]
        async def client(self, _rk_harness: Harness) -> AsyncIterator[Client]:
            async with _rk_harness.connect() as client:
                yield client

        @fixture(name=f"_rk_proxy_for_{runner}")  # type: ignore[untyped-decorator]
        async def proxy(self, rk_control_plane: ControlPlane) -> AsyncIterator[FaultProxy]:
            from reconcilekit.testing import FaultProxy

            async with FaultProxy(rk_control_plane) as proxy:
                yield proxy

        @fixture(name=f"_rk_fleet_for_{runner}")  # type: ignore[untyped-decorator]
        async def fleet(
            self, _rk_harness: Harness, _rk_pool: PlanePool
        ) -> AsyncIterator[LocalFleet]:
            async with _rk_harness.fleet(_rk_pool) as fleet:
                yield fleet

    return Fixtures()


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_async_fixtures("anyio", pytest.fixture))
    if config.pluginmanager.has_plugin("asyncio"):
        import pytest_asyncio

        config.pluginmanager.register(_async_fixtures("asyncio", pytest_asyncio.fixture))
