"""Gives the webhook server a certificate that stays current: a mounted one, or our own."""

import contextlib
import importlib.util
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

from reconcilekit.api.rest import connect
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.certwatcher import CertWatcher, TlsSwitch
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.webhooks.endpoint import Service


@contextlib.asynccontextmanager
async def serving_tls(runtime: ManagerRuntime, settings: Settings) -> AsyncIterator[ssl.SSLContext]:
    switch = TlsSwitch()
    if settings.webhook_cert_dir:
        folder = Path(settings.webhook_cert_dir)
        mounted = CertWatcher(folder, switch, runtime.metrics.registry, of="webhooks")
        mounted.load()
        async with background_tasks() as tasks:
            tasks.start_soon(mounted.run)
            yield switch.context
        return
    if not settings.webhook_service:
        raise SetupError(
            "Webhooks need a certificate. Give --webhook-service NAMESPACE/NAME to have one made, "
            "as `reconcilekit manifests` does, or --webhook-cert-dir for a folder with tls.crt and "
            "tls.key. `reconcilekit dev` needs neither."
        )
    if importlib.util.find_spec("cryptography") is None:
        # Never by bare name: on PyPI that is somebody else's package.
        raise SetupError(
            "Making certificates needs the `webhooks` extra (missing: cryptography). In a clone of "
            'reconcilekit, run: pip install ".[webhooks]". From git: pip install '
            '"reconcilekit[webhooks] @ git+URL". Or mount certificates, with --webhook-cert-dir.'
        )
    from reconcilekit.runtime.webhooks.injection import FIELD_MANAGER, injectables_of
    from reconcilekit.runtime.webhooks.keeper import Keeper

    service = Service.parse(settings.webhook_service)
    # A connection of its own, since this starts before the cluster's, and waits behind no pass.
    async with connect(
        settings.kubeconfig, settings.context, field_manager=FIELD_MANAGER
    ) as client:
        keeper = Keeper(
            client,
            service,
            injectables_of(runtime.spec, service),
            lambda leaf: switch.load_text(leaf.certificate + leaf.key),
        )
        await keeper.start()
        async with background_tasks() as tasks:
            tasks.start_soon(keeper.run)
            yield switch.context
