"""Gives the webhook server its certificate."""

import contextlib
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings


@contextlib.asynccontextmanager
async def serving_tls(runtime: ManagerRuntime, settings: Settings) -> AsyncIterator[ssl.SSLContext]:
    if not settings.webhook_cert_dir:
        raise SetupError("Webhooks need a certificate. Give --webhook-cert-dir.")
    folder = Path(settings.webhook_cert_dir)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    yield context
