import os
import uuid

import hypothesis
import pytest

from reconcilekit import Client
from reconcilekit.testing import ControlPlane
from tests.support.proxy import FaultProxy

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("deep", max_examples=2000, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def control_plane():
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
async def client(control_plane):
    async with Client.connect(kubeconfig=control_plane.kubeconfig) as client:
        yield client


@pytest.fixture
async def namespace(client):
    name = f"test-{uuid.uuid4().hex[:8]}"
    await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name


@pytest.fixture
async def proxy(control_plane):
    async with FaultProxy(control_plane) as proxy:
        yield proxy
