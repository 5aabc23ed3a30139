"""Makes keys and certificates. Only this needs the `webhooks` extra."""

import datetime
import secrets
import time
from collections.abc import Iterable

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from reconcilekit.runtime.webhooks.rotation import Pair, State


class X509Issuer:
    """Issues certificates with P-256 keys."""

    def authority(self, *, starts: float, expires: float) -> Pair:
        name = f"reconcilekit webhook authority {secrets.token_hex(4)}"
        return _issue(name, None, starts, expires, *authority_extensions(crl_sign=False))

    def leaf(self, authority: Pair, host: str, *, starts: float, expires: float) -> Pair:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        hosts = x509.SubjectAlternativeName([x509.DNSName(host)])
        # Not the host, which can be longer than a common name may be.
        return _issue("reconcilekit webhook server", authority, starts, expires, usage, hosts)


def self_signed(name: str, host: str) -> Pair:
    """For a server that keeps it for as long as its process runs."""
    now, day = time.time(), 86_400
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    hosts = x509.SubjectAlternativeName([x509.DNSName(host)])
    return _issue(name, None, now - day, now + 3650 * day, usage, hosts)


def is_sound(state: State) -> bool:
    """Whether each key fits its certificate, and the authority signed the leaf."""
    try:
        authority, leaf = _load(state.authority)[0], _load(state.leaf)[0]
        leaf.verify_directly_issued_by(authority)
        if state.successor:
            _load(state.successor)
        x509.load_pem_x509_certificates(state.bundle.encode())
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _load(pair: Pair) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    certificate = x509.load_pem_x509_certificate(pair.certificate.encode())
    key = serialization.load_pem_private_key(pair.key.encode(), None)
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == certificate.public_key():
        return certificate, key
    raise ValueError("The key is not the certificate's.")


def _issue(
    name: str, signer: Pair | None, starts: float, expires: float, *extensions: x509.ExtensionType
) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    authority, signing_key = _load(signer) if signer else (None, key)
    issuer = authority.subject if authority else subject
    pem = serialization.Encoding.PEM
    return Pair(
        signed(subject, key, extensions, by=(issuer, signing_key), starts=starts, expires=expires),
        key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode(),
        expires,
    )


def authority_extensions(*, crl_sign: bool) -> list[x509.ExtensionType]:
    # Python 3.13 rejects an authority without key usage or key identifiers.
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=True,
        crl_sign=crl_sign,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return [x509.BasicConstraints(ca=True, path_length=0), usage]


def signed(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    extensions: Iterable[x509.ExtensionType],
    *,
    by: tuple[x509.Name, ec.EllipticCurvePrivateKey],
    starts: float,
    expires: float,
) -> str:
    """A certificate for `key`, as PEM."""
    issuer, signing_key = by
    builder = x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime.fromtimestamp(starts, datetime.UTC),
        not_valid_after=datetime.datetime.fromtimestamp(expires, datetime.UTC),
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
        *extensions,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical=critical)
    certificate = builder.sign(signing_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM).decode()
