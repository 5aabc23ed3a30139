"""A span for each request to an API server that is made inside another span."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, Tracer
from yarl import URL

from reconcilekit.api.responses import Action
from reconcilekit.model.key import Key
from reconcilekit.runtime.tracing.headers import current_headers
from reconcilekit.runtime.tracing.spans import Attributes, fail, inside, key_attributes

# A shorter time before a request is sent is only our own work.
_LEAST_DELAY_SECONDS = 0.005


class _Attempts:
    """Notes on a request's span how often it was sent, how late, and what came back."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._began = time.monotonic()
        self._sent = 0
        self.status = 0

    def sending(self) -> Mapping[str, str]:
        if self._sent:
            self._span.set_attribute("http.request.resend_count", self._sent)
        if (delay := time.monotonic() - self._began) >= _LEAST_DELAY_SECONDS:
            self._span.set_attribute("reconcilekit.delay_seconds", delay)
        self._sent += 1
        return current_headers()

    def answered(self, status: int) -> None:
        self.status = status
        self._span.set_attribute("http.response.status_code", status)


@contextlib.contextmanager
def request_span(tracer: Tracer, server: str, method: str, path: str) -> Iterator[_Attempts | None]:
    """Lists, heartbeats and Events belong to no change, and get none."""
    if not trace.get_current_span().get_span_context().is_valid:
        yield None
        return
    # Never the URL: its query, or the path behind `proxy`, may hold a credential.
    action = Action.of(method, path)
    resource = "/".join(filter(None, (action.plural, action.subresource)))
    attributes = _address_of(server) | key_attributes(Key(action.namespace, action.name))
    attributes["http.request.method"] = method
    if action.group:
        attributes["reconcilekit.api_group"] = action.group
    name = f"{action.verb} {resource}" if resource else method
    span = tracer.start_span(name, kind=SpanKind.CLIENT, attributes=attributes)
    with inside(span):
        yield (attempts := _Attempts(span))
        if attempts.status >= 400:  # kubernetes-asyncio's calls raise only later.
            fail(span, str(attempts.status))


@functools.lru_cache(maxsize=1024)
def _address_of(server: str) -> Attributes:
    url = URL(server)
    return {"server.address": url.host or "", "server.port": url.port or 0}
