import pytest

from reconcilekit.testing import ControlPlane
from tests.release.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return Release.export(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def old_plane(release):
    """Holds no CRD or role but those of the release. It checks owner references strictly."""
    flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"
    with ControlPlane(api_server_flags=[flag]) as plane:
        yield plane


@pytest.fixture(scope="module")
def control_plane(old_plane):
    return old_plane


@pytest.fixture
def namespace(old_plane):
    return old_plane.create_namespace()
