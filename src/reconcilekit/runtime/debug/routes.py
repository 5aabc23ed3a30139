"""The HTTP routes of a running Manager."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.debug.snapshot import members_of, snapshot
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.serving import serving_http
from reconcilekit.runtime.settings import Settings

if TYPE_CHECKING:
    from reconcilekit.runtime.checks import Checks, Probe

# Not all of 127.0.0.0/8: a service mesh's sidecar hands on outside callers from 127.0.0.6.
_LOOPBACK = ("127.0.0.1", "::1")


@contextlib.asynccontextmanager
async def serving_routes(runtime: ManagerRuntime, settings: Settings) -> AsyncIterator[None]:
    async with background_tasks() as tasks:
        checks = None
        if runtime.spec.checks:
            from reconcilekit.runtime.checks import Checks

            checks = Checks(runtime.spec.checks, tasks)
        routes = routes_of(
            runtime,
            open_debug=settings.debug_access == "any",
            open_metrics=not settings.metrics_address,
            checks=checks,
        )
        async with serving_http(str(settings.http), routes):
            yield


def routes_of(
    runtime: ManagerRuntime,
    *,
    open_debug: bool,
    open_metrics: bool = True,
    checks: "Checks | None" = None,
) -> list[web.RouteDef]:
    async def users(probe: "Probe", *, when: bool = True) -> dict[str, str | None]:
        return await checks.run(probe) if checks and when and runtime.stopped_at is None else {}

    async def healthz(_: web.Request) -> web.Response:
        # What they check may not exist before `lifespan` has opened, and a restart would not help.
        own = await users("health", when=runtime.has_started)
        return _verdict(runtime.health() | own)

    async def readyz(_: web.Request) -> web.Response:
        own = await users("ready")
        return _verdict(runtime.readiness() | own)

    async def webhooks_ready(_: web.Request) -> web.Response:
        # One may wait for the caches, which may wait for a conversion, which waits for this probe.
        own = await users("ready", when=runtime.has_started or not runtime.spec.conversions)
        return _verdict(runtime.webhook_readiness() | own)

    async def metrics(request: web.Request) -> web.Response:
        if not open_metrics:
            raise web.HTTPNotFound(text="The metrics are served over TLS, at --metrics-address.")
        return metrics_response(runtime.metrics.registry, request)

    async def top(request: web.Request) -> web.Response:
        _check_caller(request, open_debug)
        return _json(snapshot(runtime))

    async def why(request: web.Request) -> web.Response:
        _check_caller(request, open_debug)
        kind, namespace, name, cluster = (
            request.query.get(one, "") for one in ("kind", "namespace", "name", "cluster")
        )
        if not (kind and name):
            raise web.HTTPBadRequest(text="Give kind= and name=.")
        with _as_bad_request():
            return _json(await explain(runtime, kind, Key(namespace or "default", name), cluster))

    async def clusters(request: web.Request) -> web.Response:
        _check_caller(request, open_debug)
        with _as_bad_request():
            return _json(members_of(runtime).report())

    return [
        web.get("/healthz", healthz),
        web.get("/readyz", readyz),
        *([web.get("/readyz/webhooks", webhooks_ready)] if runtime.spec.has_webhooks else []),
        web.get("/metrics", metrics),
        web.get("/debug/top", top),
        web.get("/debug/why", why),
        web.get("/debug/clusters", clusters),
    ]


def metrics_response(registry: CollectorRegistry, request: web.Request) -> web.Response:
    # On the loop, not in a thread, because the gauges read the queues.
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(registry), headers={"Content-Type": content_type})


def _check_caller(request: web.Request, open_debug: bool) -> None:
    """The Host header counts too, or a web page could read through a port-forward."""
    is_local = request.remote in _LOOPBACK and request.url.host in (*_LOOPBACK, "localhost")
    if not open_debug and (not is_local or "X-Forwarded-For" in request.headers):
        raise web.HTTPForbidden(
            text="The debug routes answer only callers on localhost. Use kubectl port-forward, or "
            "start the operator with --debug-access any."
        )


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


def _json(report: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(report), content_type="application/json")


def _verdict(checks: dict[str, str | None]) -> web.Response:
    lines = [
        f"[-]{name} failed: {problem}\n" if problem else f"[+]{name} ok\n"
        for name, problem in checks.items()
    ]
    return web.Response(text="".join(lines), status=503 if any(checks.values()) else 200)
