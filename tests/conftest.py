import os

import hypothesis
import pytest
import structlog

from reconcilekit import Client
from tests.support.proxy import SpyProxy

pytest.register_assert_rewrite("tests.scheduling.helpers")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("deep", max_examples=2000, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def _unconfigured_logs():
    """`capture_logs` leaves structlog configured, which would send later logs to stdout."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def control_plane(rk_control_plane):
    return rk_control_plane


@pytest.fixture
async def client(control_plane):
    async with Client.connect(kubeconfig=control_plane.kubeconfig) as client:
        yield client


@pytest.fixture
def namespace(rk_namespace):
    return rk_namespace


@pytest.fixture
async def proxy(control_plane):
    async with SpyProxy(control_plane) as proxy:
        yield proxy
