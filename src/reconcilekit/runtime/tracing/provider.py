"""The `TracerProvider` of a program that has none, as the `OTEL_*` variables describe it."""

import threading
import time
from collections.abc import Sequence
from importlib.metadata import entry_points

import anyio.to_thread
from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from reconcilekit.model.errors import SetupError

_FLUSH_SECONDS = 1.0


class _WatchedExporter(SpanExporter):
    """Knows how long its collector has been silent."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self.unanswered_since: float | None = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.unanswered_since = self.unanswered_since or time.monotonic()
        result = self._exporter.export(spans)
        if result is SpanExportResult.SUCCESS:
            self.unanswered_since = None
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class Provider(TracerProvider):
    """Exports in threads that the process never waits for."""

    def __init__(self, exporters: Sequence[SpanExporter], resource: Resource) -> None:
        # The SDK's own hook would hold the exit for as long as a dead collector is retried.
        super().__init__(resource=resource, shutdown_on_exit=False)
        self._exporters = [_WatchedExporter(one) for one in exporters]
        for exporter in self._exporters:
            self.add_span_processor(BatchSpanProcessor(exporter))

    async def flush_briefly(self) -> None:
        """Sends what is left. A collector that is already known to be silent gets no time."""
        now = time.monotonic()
        silence = min(now - (one.unanswered_since or now) for one in self._exporters)
        # In a thread that can be left behind, because `force_flush` ignores its timeout.
        thread = threading.Thread(target=self.force_flush, name="reconcilekit-spans", daemon=True)
        thread.start()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(thread.join, max(0.0, _FLUSH_SECONDS - silence))


def install_provider(exporter_names: Sequence[str], service: str, replica: str) -> None:
    """Makes it the process's, so that the program's own spans go the same way."""
    classes = [_exporter_class(name) for name in exporter_names]
    defaults = Resource.create({"service.name": service, "service.instance.id": replica})
    resource = defaults.merge(OTELResourceDetector().detect())
    trace.set_tracer_provider(Provider([cls() for cls in classes], resource))


def _exporter_class(name: str) -> type[SpanExporter]:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        cls: type[SpanExporter] = entry.load()
        return cls
    if name in ("otlp_proto_http", "otlp_proto_grpc"):
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
        raise SetupError(f"The exporter for this protocol is missing. Run: pip install {package}")
    raise SetupError(
        f"OTEL_TRACES_EXPORTER names {name!r}, which is not installed. Use otlp, console or none."
    )
