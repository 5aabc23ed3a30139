"""Runs kopf at its lightest: one event handler, a semaphore, and the bodies kept in a dict."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.ipc.pipes import exit_with_driver

Body = dict[str, Any]
Handler = Callable[[Body, Body], Awaitable[None]]


def run(group: str, handle: Handler, *, webhook_server: object = None) -> None:
    """`handle` gets an object's body, and a patch to fill in."""
    exit_with_driver()
    kopf = import_kopf()
    bodies: dict[str, Body] = {}

    @kopf.on.event(group, "v1", "widgets")
    async def on_event(event: Body, patch: Body, **_: object) -> None:
        body = bodies[event["object"]["metadata"]["uid"]] = event["object"]
        await handle(body, patch)

    settings = lightest_settings()
    settings.admission.server = webhook_server
    kopf.run(settings=settings, standalone=True, clusterwide=True)


def import_kopf() -> Any:
    # kopf imports this client if it is installed, which its own users need not pay for.
    sys.modules["kubernetes_asyncio"] = None  # type: ignore[assignment]
    import kopf

    return kopf


def lightest_settings() -> Any:
    """Also sets up the login and the logs."""
    kopf = import_kopf()
    kopf.on.login()(kopf.login_with_kubeconfig)
    kopf.configure(quiet=True)  # Or it logs a line for each event.
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    # By default each object keeps a task for 5 s, which takes a quarter more memory at a start.
    settings.queueing.idle_timeout = 0.1
    return settings
