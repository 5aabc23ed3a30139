"""Decides whether a Manager traces, without importing OpenTelemetry."""

import contextlib
import os
import sys

from reconcilekit.model.errors import SetupError, text_of
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings
from reconcilekit.telemetry.logs import get_logger

# Never by bare name: on PyPI that is somebody else's package.
_INSTALL = (
    'In a clone of reconcilekit, run: pip install ".[tracing]". '
    'From git: pip install "reconcilekit[tracing] @ git+URL".'
)


def tracing(
    runtime: ManagerRuntime, settings: Settings
) -> contextlib.AbstractAsyncContextManager[object]:
    """A `Server` that goes before all others, so that it sends their last spans too.

    Variables that cannot be obeyed do not stop the operator: a platform may set them on every pod.
    """
    try:
        if not (_is_disabled() or is_tracing()) and (names := _exporter_names()):
            from reconcilekit.runtime.tracing.provider import install_provider

            install_provider(names, _service_name(runtime), settings.replica_name)
    except SetupError as error:
        get_logger().warning("tracing is off", error=str(error))
    except ImportError as error:
        problem = f"The OTEL_ variables need the `tracing` extra (missing: {error.name})."
        get_logger().warning("tracing is off", error=f"{problem} {_INSTALL}")
    except Exception as error:  # The SDK reads some variables as early as its import.
        problem = f"OpenTelemetry cannot start. Check the OTEL_ variables: {text_of(error)}"
        get_logger().warning("tracing is off", error=problem)
    if not is_tracing():
        return contextlib.nullcontext()
    from reconcilekit.runtime.tracing.instrument import instrumented

    return instrumented(runtime.spec)


def is_tracing() -> bool:
    """Whether the process has a `TracerProvider`, be it the program's or ours."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or _is_disabled():
        return False
    placeholders = trace.ProxyTracerProvider, trace.NoOpTracerProvider
    return not isinstance(trace.get_tracer_provider(), placeholders)


def _variable(*names: str) -> str:
    """The first of these `OTEL_` variables that is set. An empty one is not."""
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip() for name in names)), "")


def _is_disabled() -> bool:
    return _variable("SDK_DISABLED").lower() == "true"


def _exporter_names() -> list[str]:
    has_endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    names = _variable("TRACES_EXPORTER").lower() or ("otlp" if has_endpoint else "")
    chosen = [name for name in names.replace(",", " ").split() if name != "none"]
    return [_otlp_exporter_name() if name == "otlp" else name for name in chosen]


def _otlp_exporter_name() -> str:
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL").lower()
    if protocol not in ("", "http/protobuf", "grpc"):
        raise SetupError(
            f"Spans cannot be sent as {protocol!r}. "
            "Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc."
        )
    return "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"


def _service_name(runtime: ManagerRuntime) -> str:
    names = [one.name for one in runtime.spec.declarations]
    names += [one.name for one in runtime.spec.webhooks]
    return names[0] if names else "reconcilekit"
