"""The HTTPS server that the API server sends its reviews to."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio
from aiohttp import web

from reconcilekit.api.client import Client
from reconcilekit.api.rest import RestClient, connect
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.key import Key
from reconcilekit.model.versions import versions_by_kind
from reconcilekit.runtime.cluster import HOME
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.serving import Tls, serving_http
from reconcilekit.runtime.settings import WEBHOOK_ADDRESS, Settings
from reconcilekit.runtime.tracing.switch import is_tracing
from reconcilekit.runtime.webhooks import certificates, converting
from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration
from reconcilekit.runtime.webhooks.metrics import WebhookMetrics
from reconcilekit.runtime.webhooks.reads import review_client
from reconcilekit.runtime.webhooks.review import Request, Review, request_in
from reconcilekit.runtime.webhooks.reviewing import Reviewer, Step, mutate, validate

# A write has at most 3 MiB, and a review holds two objects.
MOST_BYTES = 7 * 1024 * 1024
# A conversion can hold a whole page of a list.
MOST_CONVERSION_BYTES = 64 * 1024 * 1024
# How long a Service may go on sending reviews to a pod that is stopping.
DRAIN_SECONDS = 3.0

Answer = Callable[[web.Request, bytes], Awaitable[bytes]]
Note = Callable[[str], None]
"""Tells a review's span its result."""


@contextlib.asynccontextmanager
async def serving_webhooks(runtime: ManagerRuntime, settings: Settings) -> AsyncIterator[None]:
    starting, has_ended = anyio.CancelScope(), anyio.Event()

    async def serve() -> None:
        with starting:
            # A connection of its own, so that a review's reads do not queue behind those of passes.
            async with (
                connect(settings.kubeconfig, settings.context) as live,
                certificates.serving_tls(runtime, settings) as context,
                serving_http(
                    settings.webhook_address or WEBHOOK_ADDRESS,
                    _Routes(runtime, live).all(),
                    tls=Tls(context),
                ) as runtime.webhook_port,
            ):
                runtime.changed.fire()
                await has_ended.wait()
                if runtime.is_webhook_probed and runtime.stopped_at is not None:
                    drain = min(DRAIN_SECONDS, runtime.spec.shutdown_grace)
                    await anyio.sleep(runtime.stopped_at + drain - time.monotonic())

    async with background_tasks(wait=True) as tasks:
        tasks.start_soon(serve)
        await runtime.changed.until(lambda: runtime.webhook_port or runtime.stopped_at)
        if not runtime.webhook_port:
            starting.cancel()
        yield
        has_ended.set()


class _Routes:
    """A path for each mutator and validator, and one for all conversions."""

    def __init__(self, runtime: ManagerRuntime, live: RestClient) -> None:
        self._runtime, self._live = runtime, live
        self._metrics = WebhookMetrics()
        self._reviewer = Reviewer()
        self._kinds = versions_by_kind(runtime.spec.conversions)
        self._is_tracing = is_tracing()
        runtime.metrics.registry.register(self._metrics)

    def all(self) -> list[web.RouteDef]:
        spec, routes = self._runtime.spec, []
        for one in spec.webhooks:
            if one.has_mutate:
                routes.append(self._admission_route(one.mutate_path, mutate, one))
            routes.append(self._admission_route(one.validate_path, validate, one))
        if spec.conversions:
            routes.append(self._route("/convert", self._convert, MOST_CONVERSION_BYTES))
        return routes

    def _route(self, path: str, answer: Answer, most_bytes: int = MOST_BYTES) -> web.RouteDef:
        metrics = self._metrics
        metrics.add_path(path)

        async def handle(request: web.Request) -> web.Response:
            began, code = time.monotonic(), 500
            metrics.in_flight[path] += 1
            try:
                response = await _respond(request, answer, most_bytes)
                code = response.status
            finally:
                metrics.in_flight[path] -= 1
                metrics.requests.labels(path, str(code)).value += 1
                metrics.latency.labels(path).observe(time.monotonic() - began)
            # While it drains, the API server's next connection should go to another replica.
            if code != 200 or self._runtime.stopped_at is not None:
                response.force_close()
            return response

        return web.post(path, handle)

    def _admission_route(
        self, path: str, step: Step, declaration: WebhookDeclaration
    ) -> web.RouteDef:
        codec, api_versions = declaration.codec, declaration.api_versions
        self._metrics.add_admission_path(path)

        async def admit(request: web.Request, body: bytes) -> bytes:
            asked = request_in(body, codec.kind, api_versions)
            review = Review(declaration.name, codec, declaration.versions, asked, self._client)
            seconds = _patience(request.rel_url.raw_query_string, declaration.timeout)
            with self._span(f"{step.__name__} {declaration.name}", request, asked) as note:
                result, reply = await self._reviewer.answer(step, declaration, review, seconds)
                note(result)
            self._metrics.reviewed(path, result)
            return reply

        return self._route(path, admit)

    async def _convert(self, request: web.Request, body: bytes) -> bytes:
        try:
            with self._span("convert", request) as note:
                is_converted, reply = await converting.review(self._kinds, body)
                note("converted" if is_converted else "error")
        except ValueError:
            raise DecodeError(
                "The body is no ConversionReview of apiextensions.k8s.io/v1."
            ) from None
        return reply

    def _span(
        self, name: str, request: web.Request, asked: Request | None = None
    ) -> contextlib.AbstractContextManager[Note]:
        if not self._is_tracing:
            return contextlib.nullcontext(lambda _: None)
        from reconcilekit.runtime.tracing.reviews import review_attributes, review_span

        if asked is None:
            return review_span(name, request.headers, {})
        key = Key(asked.namespace, asked.name)
        attributes = review_attributes(asked.kind.kind, key, asked.operation, asked.dry_run)
        return review_span(name, request.headers, attributes)

    def _client(self, request: Request) -> Client:
        return review_client(self._live, self._runtime.clusters.get(HOME), request)


async def _respond(request: web.Request, answer: Answer, most_bytes: int) -> web.Response:
    if request.content_type != "application/json":
        return web.Response(status=415, text="A review is sent as application/json.")
    if "Content-Encoding" in request.headers:
        return web.Response(status=415, text="A review is sent without Content-Encoding.")
    body = bytearray()
    if (request.content_length or 0) <= most_bytes:
        while len(body) <= most_bytes and (chunk := await request.content.readany()):
            body += chunk
    if max(len(body), request.content_length or 0) > most_bytes:
        return web.Response(status=413, text=f"A review has at most {most_bytes} bytes.")
    try:
        reply = await answer(request, bytes(body))
    except DecodeError as error:
        return web.Response(status=400, text=str(error))
    return web.Response(body=reply, content_type="application/json")


def _patience(query: str, declared: int) -> float:
    """A little less than the API server waits, so that our message reaches the user."""
    asked = query.removeprefix("timeout=").removesuffix("s")
    seconds = min(int(asked), declared) if asked.isdecimal() and len(asked) < 3 else declared
    return seconds - min(1.0, seconds / 4)
