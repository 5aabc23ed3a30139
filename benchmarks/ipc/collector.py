"""An OTLP receiver on loopback, in a process of its own, which counts the passes in its spans."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import attrs
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.ipc.process import operator_process

_USUAL_DELAY_SECONDS = 5.0


@attrs.define
class Collector:
    """The driver's view of the receiver."""

    port: int = 0
    passes: int = 0

    def variables(self, window_seconds: float) -> dict[str, str]:
        """A small trial does not wait out the usual delay between exports."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}",
            "OTEL_BSP_SCHEDULE_DELAY": str(round(1000 * min(window_seconds, _USUAL_DELAY_SECONDS))),
            # Dropped spans would make tracing look cheaper than it is.
            "OTEL_BSP_MAX_QUEUE_SIZE": "1000000",
            "no_proxy": "127.0.0.1",
        }


@contextlib.asynccontextmanager
async def collector_process() -> AsyncIterator[Collector]:
    collector, is_listening = Collector(), asyncio.Event()

    def note(_: float, port: int, passes: int) -> None:
        collector.port, collector.passes = port, collector.passes + passes
        is_listening.set()

    async with operator_process(__name__, [], Path(os.devnull), note):
        await is_listening.wait()
        yield collector


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: HTTPServer

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
        resources = ExportTraceServiceRequest.FromString(body).resource_spans
        spans = (span for one in resources for scope in one.scope_spans for span in scope.spans)
        report(port=self.server.server_port, passes=sum(span.name == "pass" for span in spans))


if __name__ == "__main__":
    exit_with_driver()
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        report(port=server.server_port, passes=0)
        server.serve_forever()
