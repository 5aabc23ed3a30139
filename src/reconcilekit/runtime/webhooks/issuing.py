"""Makes keys and certificates. Only this needs the `webhooks` extra."""

import datetime
import secrets

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from reconcilekit.runtime.webhooks.rotation import Pair, State

_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=True,
    crl_sign=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class X509Issuer:
    """Issues certificates with P-256 keys."""

    def authority(self, *, starts: float, expires: float) -> Pair:
        name = f"reconcilekit webhook authority {secrets.token_hex(4)}"
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return _issue(name, None, starts, expires, constraints, _SIGNS_CERTIFICATES)

    def leaf(self, authority: Pair, host: str, *, starts: float, expires: float) -> Pair:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        hosts = x509.SubjectAlternativeName([x509.DNSName(host)])
        # Not the host, which can be longer than a common name may be.
        return _issue("reconcilekit webhook server", authority, starts, expires, usage, hosts)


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
    builder = x509.CertificateBuilder(
        issuer_name=authority.subject if authority else subject,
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
    pem = serialization.Encoding.PEM
    return Pair(
        builder.sign(signing_key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode(),
        expires,
    )
