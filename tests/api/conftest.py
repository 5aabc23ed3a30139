import pytest

from reconcilekit.api.client import Client
from tests.api.helpers import Plugin


@pytest.fixture
async def proxied(proxy):
    """A client behind the proxy, which already knows the core kinds."""
    async with Client.connect(kubeconfig=proxy.kubeconfig) as client:
        await client._rest.discovery.resolve("v1", "ConfigMap")
        proxy.requests.clear()
        yield client


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


@pytest.fixture
def no_defaults(monkeypatch, tmp_path):
    """Hides this machine's own kubeconfig and service account."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("reconcilekit.api.kubeconfig.SERVICE_ACCOUNT", tmp_path / "account")
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        monkeypatch.delenv(name, raising=False)
