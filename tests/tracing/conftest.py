import os

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.util._once import Once

from reconcilekit.api.connection import Connection
from tests.support.collector import Collector
from tests.support.gadgets import Gadget


@pytest.fixture(scope="session", autouse=True)
def _gadgets(control_plane):
    anyio.run(control_plane.install, Gadget)


@pytest.fixture(autouse=True)
def _untraced_process(monkeypatch):
    """A provider is set once in a process, and must not reach the other tests."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())
    monkeypatch.setattr(Connection, "tracer", None)


@pytest.fixture
def collector(monkeypatch):
    """Turns tracing on, as a user would."""
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        yield collector
        collector.released.set()
        if shutdown := getattr(trace.get_tracer_provider(), "shutdown", None):
            shutdown()
