"""A span for each review that the API server asks of a webhook."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import structlog
from opentelemetry.trace import SpanKind

from reconcilekit.model.key import Key
from reconcilekit.runtime.tracing.headers import parent_in
from reconcilekit.runtime.tracing.spans import (
    Attributes,
    fail,
    inside,
    key_attributes,
    log_fields,
    new_tracer,
)


def review_attributes(kind: str, key: Key, operation: str, is_dry_run: bool) -> Attributes:
    return key_attributes(key) | {
        "reconcilekit.kind": kind,
        "reconcilekit.operation": operation,
        "reconcilekit.dry_run": is_dry_run,
    }


@contextlib.contextmanager
def review_span(
    name: str, headers: Mapping[str, str], attributes: Attributes
) -> Iterator[Callable[[str], None]]:
    """Under the writer's request, if that was traced. It gives a setter for the result."""
    parent, links = parent_in(headers)
    span = new_tracer().start_span(name, parent, SpanKind.SERVER, attributes, links)

    def note(result: str) -> None:
        span.set_attribute("reconcilekit.result", result)
        if result in ("error", "timeout"):
            fail(span, result)

    with inside(span), structlog.contextvars.bound_contextvars(**log_fields(span)):
        yield note
