"""Gives the webhook server a certificate that stays current: a mounted one, or our own."""

import contextlib
import importlib.util
import ssl
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from prometheus_client import CollectorRegistry, Counter

from reconcilekit.api.rest import connect
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.webhooks.endpoint import Service
from reconcilekit.telemetry.logs import get_logger

if TYPE_CHECKING:
    from reconcilekit.runtime.webhooks.rotation import Pair

RELOAD_SECONDS = 2.0


class _Switch:
    """A context that hands each new connection to the one that was loaded last.

    Loading into a context that is in use would break it if the key did not fit, and would keep an
    RSA certificate beside an elliptic one.
    """

    def __init__(self) -> None:
        self.context = self._current = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self._hand_over  # Called for a client that names no host too.

    def load(self, certificate: str | Path, key: Path | None = None) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would prompt for one.
        self._current = context

    def load_pair(self, pair: "Pair") -> None:
        with tempfile.NamedTemporaryFile("w") as file:  # `ssl` loads keys only from files.
            file.write(pair.certificate + pair.key)
            file.flush()
            self.load(file.name)

    def _hand_over(self, connection: Any, _host: str | None, _context: object) -> None:
        connection.context = self._current


@contextlib.asynccontextmanager
async def serving_tls(runtime: ManagerRuntime, settings: Settings) -> AsyncIterator[ssl.SSLContext]:
    switch = _Switch()
    if settings.webhook_cert_dir:
        mounted = _Mounted(Path(settings.webhook_cert_dir), switch, runtime.metrics.registry)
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
        keeper = Keeper(client, service, injectables_of(runtime.spec, service), switch.load_pair)
        await keeper.start()
        async with background_tasks() as tasks:
            tasks.start_soon(keeper.run)
            yield switch.context


class _Mounted:
    """The files that cert-manager, or anybody else, keeps in a folder."""

    def __init__(self, folder: Path, switch: _Switch, registry: CollectorRegistry) -> None:
        self._folder = folder
        self._switch = switch
        self._loaded: list[bytes] = []
        self._reads = Counter(
            "certwatcher_read_certificate_total",
            "Reads of the mounted certificate.",
            registry=registry,
        )
        self._errors = Counter(
            "certwatcher_read_certificate_errors_total", "Those that failed.", registry=registry
        )

    def load(self) -> bool:
        """Returns whether they had changed. It compares contents, since a kubelet swaps links."""
        certificate, key = self._folder / "tls.crt", self._folder / "tls.key"
        self._reads.inc()
        try:
            if (contents := [certificate.read_bytes(), key.read_bytes()]) == self._loaded:
                return False
            self._switch.load(certificate, key)
        except OSError as error:
            self._errors.inc()
            raise SetupError(
                f"Cannot load the webhooks' certificate from {self._folder}: {error}. It must hold "
                "tls.crt and its unencrypted key tls.key, as PEM."
            ) from None
        self._loaded = contents
        return True

    async def run(self) -> None:
        problem = ""
        while True:
            await anyio.sleep(RELOAD_SECONDS)
            try:
                if self.load():
                    get_logger().info("reloaded the webhooks' certificate")
                problem = ""
            except SetupError as error:
                if problem != (problem := str(error)):
                    get_logger().warning("keeping the certificate that was loaded", error=problem)
