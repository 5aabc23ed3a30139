"""The HTTPS port for `/metrics`, and its certificate."""

import contextlib
import importlib.util
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry

from reconcilekit.api.rest import connect
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.certwatcher import CertWatcher, TlsSwitch
from reconcilekit.runtime.debug.routes import metrics_response
from reconcilekit.runtime.secure_metrics.access import ALLOWED, UNKNOWN, Access
from reconcilekit.runtime.serving import MOST_CONNECTIONS, Tls, serving_http
from reconcilekit.runtime.settings import Settings


@contextlib.asynccontextmanager
async def serving_metrics(registry: CollectorRegistry, settings: Settings) -> AsyncIterator[None]:
    async def metrics(request: web.Request) -> web.Response:
        verdict = await access.verdict_on(request.headers.get("Authorization", ""))
        if verdict is ALLOWED:
            return metrics_response(registry, request)
        challenge = {"WWW-Authenticate": "Bearer"} if verdict is UNKNOWN else None
        return web.Response(status=verdict.status, text=verdict.text, headers=challenge)

    async with (
        _certificate(registry, settings.metrics_cert_dir) as context,
        # A connection of its own, so that scrapes and passes do not wait for each other.
        connect(settings.kubeconfig, settings.context) as live,
    ):
        access = Access(live.connection)
        tls = Tls(context, serves="metrics", most_connections=MOST_CONNECTIONS, answer_seconds=1)
        routes = [web.get("/metrics", metrics)]
        async with serving_http(str(settings.metrics_address), routes, tls=tls):
            yield


@contextlib.asynccontextmanager
async def _certificate(
    registry: CollectorRegistry, folder: str | None
) -> AsyncIterator[ssl.SSLContext]:
    switch = TlsSwitch()
    async with background_tasks() as tasks:
        if folder:
            watcher = CertWatcher(Path(folder), switch, registry, of="metrics")
            watcher.load()
            tasks.start_soon(watcher.run)
        else:
            switch.load_text(_self_signed())
        yield switch.context


def _self_signed() -> str:
    if importlib.util.find_spec("cryptography") is None:
        raise SetupError(
            "Making a certificate for the metrics needs the package cryptography. Add it to the "
            "operator's dependencies, or mount a certificate, with --metrics-cert-dir."
        )
    from reconcilekit.runtime.webhooks.issuing import self_signed

    pair = self_signed("reconcilekit metrics server", "localhost")
    return pair.certificate + pair.key
