"""Lets a server change its certificate while it listens, and reloads one from a folder."""

import ssl
import tempfile
import weakref
from pathlib import Path
from typing import Any

import anyio
from prometheus_client import CollectorRegistry, Counter

from reconcilekit.model.errors import SetupError
from reconcilekit.telemetry.logs import get_logger

RELOAD_SECONDS = 2.0

# A registry takes each name once, and the webhooks and the metrics can both have a watcher.
_COUNTERS = weakref.WeakKeyDictionary[CollectorRegistry, tuple[Counter, Counter]]()


class TlsSwitch:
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

    def load_text(self, certificate_and_key: str) -> None:
        with tempfile.NamedTemporaryFile("w") as file:  # `ssl` loads keys only from files.
            file.write(certificate_and_key)
            file.flush()
            self.load(file.name)

    def _hand_over(self, connection: Any, _host: str | None, _context: object) -> None:
        connection.context = self._current


class CertWatcher:
    """The files that cert-manager, or anybody else, keeps in a folder."""

    def __init__(
        self, folder: Path, switch: TlsSwitch, registry: CollectorRegistry, *, of: str
    ) -> None:
        self._folder = folder
        self._switch = switch
        self._title = f"the {of}' certificate"
        self._loaded: list[bytes] = []
        self._reads, self._errors = _counters_in(registry)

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
                f"Cannot load {self._title} from {self._folder}: {error}. It must hold "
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
                    get_logger().info(f"reloaded {self._title}")
                problem = ""
            except SetupError as error:
                if problem != (problem := str(error)):
                    get_logger().warning("keeping the certificate that was loaded", error=problem)


def _counters_in(registry: CollectorRegistry) -> tuple[Counter, Counter]:
    if registry not in _COUNTERS:
        name = "certwatcher_read_certificate"
        _COUNTERS[registry] = (
            Counter(f"{name}_total", "Reads of the mounted certificate.", registry=registry),
            Counter(f"{name}_errors_total", "Those that failed.", registry=registry),
        )
    return _COUNTERS[registry]
