"""Has one Manager's passes, and the process's requests, make spans."""

import contextlib
import functools
from collections.abc import AsyncIterator

from opentelemetry import context, trace

from reconcilekit.api.connection import Connection
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.tracing.passes import PassSpans, Writers
from reconcilekit.runtime.tracing.requests import request_span
from reconcilekit.runtime.tracing.spans import new_tracer


@contextlib.asynccontextmanager
async def instrumented(spec: ManagerSpec) -> AsyncIterator[None]:
    tracer, writers = new_tracer(), Writers()
    Connection.tracer = functools.partial(request_span, tracer)
    # A new list, because the test kit's runs of one Manager share the old one.
    spec.observers = [*spec.observers, lambda name: PassSpans(name, tracer, writers)]
    # A span around `manager.serve()` must not collect every list and Event for ever.
    outside = context.attach(context.Context())
    try:
        yield
    finally:
        context.detach(outside)
        # Only our provider has this. A program flushes its own.
        if flush := getattr(trace.get_tracer_provider(), "flush_briefly", None):
            await flush()
