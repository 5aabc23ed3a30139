import os
import uuid

import hypothesis
import pytest

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("deep", max_examples=2000, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def control_plane():
    from reconcilekit.testing import ControlPlane

    with ControlPlane() as plane:
        yield plane


@pytest.fixture
async def client(control_plane):
    from reconcilekit.api.client import Client

    async with Client.connect(kubeconfig=control_plane.kubeconfig) as client:
        yield client


@pytest.fixture
async def namespace(client):
    name = f"test-{uuid.uuid4().hex[:8]}"
    await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name
