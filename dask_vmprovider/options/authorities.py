"""The file of ``vm_ca_file``."""

from __future__ import annotations

import contextlib
from pathlib import Path

from dask_vmprovider._support.files import read_bytes
from dask_vmprovider.errors import ConfigurationError


def read(path: str) -> str:
    """Its certificates as PEM, and nothing else that the file holds, such as a key."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    remedy = "Export your company's root certificate as a .pem, .crt or .cer file."
    try:
        data = read_bytes(Path(path).expanduser())
    except OSError as error:
        raise ConfigurationError(f"vm_ca_file cannot be read: {error.strerror}.", remedy) from None
    with contextlib.suppress(ValueError):
        is_pem = b"-----BEGIN" in data
        found = (
            x509.load_pem_x509_certificates(data)
            if is_pem
            else [x509.load_der_x509_certificate(data)]
        )
        return "".join(each.public_bytes(Encoding.PEM).decode() for each in found)
    raise ConfigurationError("vm_ca_file holds no certificate in PEM or DER form.", remedy)
