"""The HTTP routes of a running Manager."""

import msgspec
from aiohttp import web
from prometheus_client.exposition import choose_encoder

from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.debug.snapshot import snapshot
from reconcilekit.runtime.manager_runtime import ManagerRuntime

# Not all of 127.0.0.0/8: a service mesh's sidecar hands on outside callers from 127.0.0.6.
_LOOPBACK = ("127.0.0.1", "::1")


def routes_of(runtime: ManagerRuntime, *, open_debug: bool) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        return _verdict(runtime.health())

    async def readyz(_: web.Request) -> web.Response:
        return _verdict(runtime.readiness())

    async def webhooks_ready(_: web.Request) -> web.Response:
        return _verdict(runtime.webhook_readiness())

    async def metrics(request: web.Request) -> web.Response:
        # On the loop, not in a thread, because the gauges read the queues.
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = encode(runtime.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def top(request: web.Request) -> web.Response:
        _check_caller(request, open_debug)
        return _json(snapshot(runtime))

    async def why(request: web.Request) -> web.Response:
        _check_caller(request, open_debug)
        kind, namespace, name = (
            request.query.get(one, "") for one in ("kind", "namespace", "name")
        )
        if not (kind and name):
            raise web.HTTPBadRequest(text="Give kind= and name=.")
        try:
            return _json(await explain(runtime, kind, Key(namespace or "default", name)))
        except SetupError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

    return [
        web.get("/healthz", healthz),
        web.get("/readyz", readyz),
        *([web.get("/readyz/webhooks", webhooks_ready)] if runtime.spec.has_webhooks else []),
        web.get("/metrics", metrics),
        web.get("/debug/top", top),
        web.get("/debug/why", why),
    ]


def _check_caller(request: web.Request, open_debug: bool) -> None:
    """The Host header counts too, or a web page could read through a port-forward."""
    is_local = request.remote in _LOOPBACK and request.url.host in (*_LOOPBACK, "localhost")
    if not open_debug and (not is_local or "X-Forwarded-For" in request.headers):
        raise web.HTTPForbidden(
            text="The debug routes answer only callers on localhost. Use kubectl port-forward, or "
            "start the operator with --debug-access any."
        )


def _json(report: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(report), content_type="application/json")


def _verdict(checks: dict[str, str | None]) -> web.Response:
    lines = [
        f"[-]{name} failed: {problem}\n" if problem else f"[+]{name} ok\n"
        for name, problem in checks.items()
    ]
    return web.Response(text="".join(lines), status=503 if any(checks.values()) else 200)
