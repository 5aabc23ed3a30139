"""A throwaway certificate authority."""

import ipaddress
import time
from collections.abc import Iterable

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from reconcilekit.runtime.webhooks.issuing import authority_extensions, signed

_YEAR = 365 * 86_400


class Authority:
    """A certificate authority, which issues (certificate, key) as PEM. Its key stays in memory."""

    def __init__(self) -> None:
        self._key = _new_key()
        self._name = _name("reconcilekit local CA")
        self.certificate = self._sign(self._name, self._key, *authority_extensions(crl_sign=True))

    def issue_server(self) -> tuple[str, str]:
        key = _new_key()
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        names = x509.SubjectAlternativeName(hosts)
        return self._sign(_name("kube-apiserver"), key, usage, names), _pem(key)

    def issue_client(self, user: str, groups: Iterable[str]) -> tuple[str, str]:
        key = _new_key()
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return self._sign(_name(user, groups), key, usage), _pem(key)

    def new_signing_key(self) -> str:
        """For the API server to sign service account tokens with."""
        return _pem(_new_key())

    def _sign(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> str:
        now, by = time.time(), (self._name, self._key)
        return signed(subject, key, extensions, by=by, starts=now - 3600, expires=now + _YEAR)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _pem(key: ec.EllipticCurvePrivateKey) -> str:
    # The API server finds a public key only in this format.
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    ).decode()


def _name(user: str, groups: Iterable[str] = ()) -> x509.Name:
    organizations = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
    return x509.Name([*organizations, x509.NameAttribute(NameOID.COMMON_NAME, user)])
