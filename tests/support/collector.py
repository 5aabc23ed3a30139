"""An OTLP receiver on loopback, which keeps the spans that it is sent."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.waiting import eventually


def _value(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [_value(one) for one in inner.values] if value.HasField("array_value") else inner


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


@attrs.frozen
class Span:
    name: str
    trace: str
    id: str
    parent: str
    links: list[str]
    start: int
    end: int
    has_failed: bool
    attributes: dict
    resource: dict

    @classmethod
    def of(cls, span, resource):
        return cls(
            span.name,
            *(one.hex() for one in (span.trace_id, span.span_id, span.parent_span_id)),
            [link.span_id.hex() for link in span.links],
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            span.status.code == span.status.STATUS_CODE_ERROR,
            _attributes(span.attributes),
            _attributes(resource.attributes),
        )

    @property
    def seconds(self):
        return (self.end - self.start) / 1e9

    def __getitem__(self, name):
        return self.attributes.get(name if "." in name else f"reconcilekit.{name}")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        collector, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        collector.bodies.append(body)
        collector.released.wait(120)
        for one in ExportTraceServiceRequest.FromString(body).resource_spans:
            spans = (span for scope in one.scope_spans for span in scope.spans)
            collector.spans.extend([Span.of(span, one.resource) for span in spans])
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    """It hangs while `released` is clear."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.bodies, self.released = [], [], threading.Event()
        self.released.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def named(self, name, /, **attributes):
        found = [
            span
            for span in list(self.spans)
            if span.name == name and all(span[key] == value for key, value in attributes.items())
        ]
        return sorted(found, key=lambda span: span.end)

    async def wait_for(self, name, count=1, /, **attributes):
        await eventually(lambda: len(self.named(name, **attributes)) >= count)
        return self.named(name, **attributes)

    def children(self, parent):
        """By name. It leaves out discovery, which only a client's first request needs."""
        found = [one for one in list(self.spans) if one.parent == parent.id and one.name != "GET"]
        return sorted(found, key=lambda span: span.name)

    def child(self, parent, name):
        [found] = [span for span in self.children(parent) if span.name == name]
        return found

    def tree(self, span, depth=0):
        """One indented line for each span."""
        below = "".join(self.tree(child, depth + 1) for child in self.children(span))
        return f"{'  ' * depth}{span.name}\n{below}"
