import pytest

import reconcilekit as rk


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("reconcilekit.cache.reflector.RETRY", rk.Backoff(first=0.01, cap=0.05))


@pytest.fixture
async def proxied(proxy):
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as client:
        yield client
