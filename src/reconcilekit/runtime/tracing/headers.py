"""Carries a trace from a request, through the API server, to a webhook.

The server passes on only an administrator's `traceparent`, but anybody's `baggage`. So that holds a
copy. The program's own baggage is not sent, since it may hold anything.
"""

from collections.abc import Mapping

from opentelemetry import baggage, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace import Link
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_TRACE, _BAGGAGE = TraceContextTextMapPropagator(), W3CBaggagePropagator()
_COPY = "reconcilekit.traceparent"


def current_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    _TRACE.inject(headers)
    if traceparent := headers.get("traceparent"):
        headers["baggage"] = f"{_COPY}={traceparent}"
    return headers


def parent_in(headers: Mapping[str, str]) -> tuple[Context, list[Link]]:
    """The writer's request, and a link to the server's own trace if that is another."""
    server = _TRACE.extract(headers, Context())
    copy = baggage.get_baggage(_COPY, _BAGGAGE.extract(headers, Context()))
    writer = _TRACE.extract({"traceparent": str(copy or "")}, Context())
    theirs, ours = (trace.get_current_span(one).get_span_context() for one in (server, writer))
    if not ours.is_valid or ours.trace_id == theirs.trace_id:
        return server, []
    return writer, [Link(theirs)] if theirs.is_valid else []
