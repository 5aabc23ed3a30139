"""Keeps the token and the TLS state current while they rotate."""

import math
import ssl
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import anyio
import attrs

from reconcilekit.api.config import ClientConfig, Cluster, Exec, User
from reconcilekit.api.execplugin import run_plugin
from reconcilekit.model.errors import SetupError

# How often files are read again, and how long a plugin's failure stands.
_RECHECK_SECONDS = 1.0
_RENEW_AHEAD_SECONDS = 60.0


class _Pems(NamedTuple):
    """The certificates and key that a TLS context is built from."""

    authority: bytes
    certificate: bytes
    key: bytes


@attrs.frozen(repr=False)
class Identity:
    """What one request presents. The pool keeps connections apart by their TLS context."""

    headers: tuple[tuple[str, str], ...]
    tls: ssl.SSLContext
    pems: _Pems


class FileCredentials:
    """Credentials written in the kubeconfig, or in files that it names."""

    def __init__(self, cluster: Cluster, user: User) -> None:
        self._cluster = cluster
        self._user = user
        self._identity = self._load(previous=None)
        self._read_at = time.monotonic()

    async def current(self, *, rejected: Identity | None = None) -> Identity:
        if rejected is self._identity or time.monotonic() - self._read_at > _RECHECK_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._identity = self._load(previous=self._identity)
            except SetupError:
                # Files are missing or mismatched halfway through a rotation.
                if rejected is self._identity:
                    raise
        return self._identity

    def _load(self, *, previous: Identity | None) -> Identity:
        user = self._user
        token = _read(user.token_file, "tokenFile").decode(errors="replace").strip()
        if user.token_file and not token:
            raise SetupError(f"The tokenFile {user.token_file} is empty. Put a token in it.")
        pems = _Pems(
            _authority(self._cluster),
            user.client_certificate_data or _read(user.client_certificate, "client-certificate"),
            user.client_key_data or _read(user.client_key, "client-key"),
        )
        return _identity(self._cluster, user, token or user.token, pems, previous)


class PluginCredentials:
    """Credentials from an exec plugin, which runs for one caller at a time."""

    def __init__(self, cluster: Cluster, user: User, plugin: Exec) -> None:
        self._cluster = cluster
        self._user = user
        self._plugin = plugin
        self._lock = anyio.Lock()
        # Built now, so that a bad certificate-authority is reported at the start.
        self._identity = _identity(cluster, user, "", _Pems(_authority(cluster), b"", b""), None)
        # Wall-clock times: that is what plugins state, and it runs on while a laptop sleeps.
        self._renew_at = self._expires_at = -math.inf
        self._failure = ""

    async def current(self, *, rejected: Identity | None = None) -> Identity:
        if rejected is self._identity and not self._failure:
            self._renew_at = self._expires_at = -math.inf
        # Nobody waits for another's renewal while the old credentials still hold.
        if time.time() >= (self._expires_at if self._lock.locked() else self._renew_at):
            async with self._lock:
                if time.time() >= self._renew_at:
                    await self._renew()
        if self._failure and time.time() >= self._expires_at:
            raise SetupError(self._failure)
        return self._identity

    async def _renew(self) -> None:
        try:
            authority = _authority(self._cluster)
            issued = await run_plugin(self._plugin, self._cluster, authority)
            certificate, key = issued.client_certificate_data or "", issued.client_key_data or ""
            pems = _Pems(authority, certificate.encode(), key.encode())
            self._identity = _identity(
                self._cluster, self._user, issued.token or "", pems, self._identity
            )
        except SetupError as error:
            self._failure = str(error)
            self._renew_at = time.time() + _RECHECK_SECONDS
            return
        self._failure = ""
        now, expiry = time.time(), issued.expiration_timestamp
        lifetime = max(expiry.timestamp() - now, _RECHECK_SECONDS) if expiry else math.inf
        self._expires_at = now + lifetime
        self._renew_at = self._expires_at - min(_RENEW_AHEAD_SECONDS, lifetime / 2)


def credentials_for(config: ClientConfig) -> FileCredentials | PluginCredentials:
    """Its `current()` gives the identity to use. Tell it which one was `rejected` after a 401."""
    cluster, user = config.cluster, config.user
    if not cluster.server.lower().startswith("https:"):
        # As in kubectl, secrets never travel in the clear.
        user = User(
            as_user=user.as_user,
            as_uid=user.as_uid,
            as_groups=user.as_groups,
            as_user_extra=user.as_user_extra,
        )
    if user.plugin:
        return PluginCredentials(cluster, user, user.plugin)
    return FileCredentials(cluster, user)


def _authority(cluster: Cluster) -> bytes:
    return cluster.certificate_authority_data or _read(
        cluster.certificate_authority, "certificate-authority"
    )


def _read(path: str, field: str) -> bytes:
    try:
        return Path(path).read_bytes() if path else b""
    except OSError as error:
        raise SetupError(
            f"Cannot read the {field} {path}: {error.strerror}. "
            "Restore the file, or correct the kubeconfig."
        ) from None


def _identity(
    cluster: Cluster, user: User, token: str, pems: _Pems, previous: Identity | None
) -> Identity:
    # A new context would abandon every pooled connection.
    tls = previous.tls if previous and previous.pems == pems else _tls_context(cluster, pems)
    return Identity(_headers(user, token.strip()), tls, pems)


def _headers(user: User, token: str) -> tuple[tuple[str, str], ...]:
    headers = [
        ("Authorization", token and f"Bearer {token}"),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
        *(("Impersonate-Group", group) for group in user.as_groups),
    ]
    for name, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    if not all(value.isprintable() for _, value in headers):
        raise SetupError(
            "The token or an impersonated name holds a line break or control character. Remove it."
        )
    return tuple((name, value) for name, value in headers if value)


def _tls_context(cluster: Cluster, pems: _Pems) -> ssl.SSLContext:
    # Comments between the certificates may be in any encoding, but ssl takes only ASCII.
    authority = pems.authority.decode("ascii", "backslashreplace")
    try:
        context = ssl.create_default_context(cadata=authority or None)
    except ssl.SSLError:
        raise SetupError(
            f"The certificate-authority for {cluster.server} is not a PEM certificate. "
            "Fetch the kubeconfig again."
        ) from None
    # Older clusters' certificates lack key identifiers, and kubectl accepts them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if cluster.insecure_skip_tls_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if pems.certificate:
        _load_client_certificate(context, pems)
    return context


def _load_client_certificate(context: ssl.SSLContext, pems: _Pems) -> None:
    # ssl takes keys from files only. This folder is private, and gone when the call returns.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "client.pem")
        path.write_bytes(pems.certificate + b"\n" + pems.key)
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(path, password="")
        except ssl.SSLError:
            raise SetupError(
                "The client-certificate and client-key are not a matching, unencrypted PEM pair. "
                "Fetch the kubeconfig again."
            ) from None
