"""What all our spans share. They hold names and numbers, never an object's or an error's text."""

import contextlib
from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.trace import Span, StatusCode, Tracer

from reconcilekit.model.key import Key

Attributes = dict[str, str | int | float | bool | list[str]]


def new_tracer() -> Tracer:
    return trace.get_tracer("reconcilekit")


def key_attributes(key: Key) -> Attributes:
    named = {"k8s.namespace.name": key.namespace, "reconcilekit.name": key.name}
    return {name: value for name, value in named.items() if value}


def log_fields(span: Span) -> dict[str, str]:
    ids = span.get_span_context()
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}


def fail(span: Span, error_type: str) -> None:
    """Takes no message, which may quote a Secret. The log has it, under the trace's ID."""
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


@contextlib.contextmanager
def inside(span: Span) -> Iterator[None]:
    """Makes it the current span for the block, and then ends it."""
    with trace.use_span(
        span, end_on_exit=True, record_exception=False, set_status_on_exception=False
    ):
        try:
            yield
        except BaseException as error:
            fail(span, type(error).__name__)
            raise
