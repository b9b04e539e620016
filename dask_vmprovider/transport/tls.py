"""A cluster's certificates.

Dask does not check a certificate's role, so any key that it accepts can run code on the cluster.
The keys in user-data therefore come from a second authority, which only the hub trusts.
"""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dask_vmprovider.errors import ConfigurationError

ROLES = ("client", "scheduler", "worker")
_CLOCK_SKEW = datetime.timedelta(days=1)
_LONGEST_LIFE = datetime.timedelta(days=3650)
_KEY_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


@dataclass(frozen=True)
class Keys:
    """One authority's certificate, and a certificate and a key for each role. All PEM text."""

    roles: Mapping[str, Mapping[str, str]] = field(repr=False)
    """By role: ``ca``, ``cert``, ``key`` and perhaps ``ciphers``."""

    def ca(self, role: str) -> str:
        return self.roles[role]["ca"]

    def identity(self, role: str) -> str:
        return self.roles[role]["cert"] + self.roles[role]["key"]


def mint(title: str, servers: tuple[str, ...], lifetime: float | None) -> Keys:
    """Make an authority, sign once for each role, and drop its key. ``servers`` may listen."""
    # Here, since it is slow to import and only a new cluster needs it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    now = datetime.datetime.now(datetime.UTC)
    life = _LONGEST_LIFE + datetime.timedelta(seconds=min(lifetime or 0, 1e9))
    ca_key = ec.generate_private_key(ec.SECP256R1())

    def named(name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])

    def sign(name: str, key: ec.EllipticCurvePrivateKey, *purposes: x509.ExtensionType) -> str:
        builder = x509.CertificateBuilder(
            issuer_name=named(title),
            subject_name=named(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + life,
        )
        for purpose in purposes:
            builder = builder.add_extension(purpose, critical=True)
        # Python 3.13 and newer ask for these by default, and for the authority's key usage.
        for identifier in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        ):
            builder = builder.add_extension(identifier, critical=False)
        certificate = builder.sign(ca_key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    only_signs = x509.KeyUsage(**{usage: usage == "key_cert_sign" for usage in _KEY_USAGES})
    ca = sign(title, ca_key, x509.BasicConstraints(ca=True, path_length=0), only_signs)
    roles = {}
    for role in ROLES:
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [x509.oid.ExtendedKeyUsageOID.CLIENT_AUTH]
        uses += [x509.oid.ExtendedKeyUsageOID.SERVER_AUTH] if role in servers else []
        secret = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        cert = sign(role, key, x509.ExtendedKeyUsage(uses))
        roles[role] = {"ca": ca, "cert": cert, "key": secret.decode()}
    return Keys(roles)


def boot_keys(cluster_id: str, lifetime: float | None) -> Keys:
    return mint(f"boot {cluster_id}", ("scheduler",), lifetime)


def dask_keys(security: Any, cluster_id: str, lifetime: float | None) -> Keys:
    """For the ``security`` option: new keys, none, or those of the user's ``Security``."""
    if isinstance(security, bool):
        return mint(f"dask {cluster_id}", ROLES[1:], lifetime) if security else Keys({})
    roles = {}
    for role in ROLES:
        config = security.get_tls_config_for_role(role)
        cert = _pem(config["cert"], f"tls_{role}_cert")
        roles[role] = {
            "ca": _pem(config["ca_file"], "tls_ca_file"),
            "cert": cert,
            "key": _pem(config["key"], f"tls_{role}_key") if config["key"] else cert,
            "ciphers": config["ciphers"],
        }
    return Keys(roles)


def _pem(text_or_path: str | None, setting: str) -> str:
    remedy = "Complete it, or pass security=True to have certificates made."
    if not text_or_path:
        raise ConfigurationError(f"The Security object has no {setting}.", remedy)
    try:
        return text_or_path if "\n" in text_or_path else Path(text_or_path).read_text()
    except OSError as error:
        cause = f"The Security object's {setting} cannot be read: {error.strerror}."
        raise ConfigurationError(cause, remedy) from error
