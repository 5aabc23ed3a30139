"""The HTTP routes of a running Manager."""

import contextlib
from collections.abc import AsyncIterator

import anyio
from aiohttp import web

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.operation import Operation
from reconcilekit.runtime.settings import address_of
from reconcilekit.telemetry.logs import get_logger


@contextlib.asynccontextmanager
async def serving_http(address: str | None, operation: Operation) -> AsyncIterator[None]:
    if not address:
        yield
        return
    runner = web.AppRunner(_application(operation), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address_of(address)).start()
        except OSError as error:
            raise SetupError(
                f"Cannot listen on {address}: {error.strerror}. Choose another with --http."
            ) from None
        get_logger().info("listening", port=runner.addresses[0][1])
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


def _application(operation: Operation) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        # An informer or dispatcher that dies ends the process, and a stuck loop cannot answer.
        return _verdict({"loop": None})

    async def readyz(_: web.Request) -> web.Response:
        return _verdict(operation.readiness())

    application = web.Application()
    application.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return application


def _verdict(checks: dict[str, str | None]) -> web.Response:
    lines = [
        f"[-]{name} failed: {problem}\n" if problem else f"[+]{name} ok\n"
        for name, problem in checks.items()
    ]
    return web.Response(text="".join(lines), status=503 if any(checks.values()) else 200)
