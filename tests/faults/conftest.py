import anyio
import pytest

from tests.support.gadgets import Gadget
from tests.support.processes import Fleet


@pytest.fixture(scope="session")
def _gadget_kind(control_plane):
    anyio.run(control_plane.install, Gadget)


@pytest.fixture
async def fleet(_gadget_kind, control_plane, client, namespace, tmp_path):
    fleet = Fleet(client, namespace, control_plane.kubeconfig, tmp_path)
    await fleet.create_objects()
    yield fleet
    for process in fleet.processes:
        process.kill()
        # Shown only if the test fails.
        print(f"--- {process.log}\n{process.log.read_text()}")
