import pytest

from reconcilekit.testing import ControlPlane
from tests.release.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return Release.export(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def control_plane():
    """Holds no CRD or role but those of one operator. It checks owner references strictly.

    It is not shared: once that check has run, it takes up to 30 s to learn of a new kind.
    """
    flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"
    with ControlPlane(api_server_flags=[flag]) as plane:
        yield plane


@pytest.fixture
def namespace(control_plane):
    return control_plane.create_namespace()
