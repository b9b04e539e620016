"""Python 3.13 and newer check certificates strictly by default."""

import contextlib
import datetime
import ipaddress
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dask_vmprovider.agent.install import download
from dask_vmprovider.agent.steps import Failure
from dask_vmprovider.transport import tls
from tests.environment.kit import write


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    def strict(*arguments, create=ssl.create_default_context, **keywords):
        context = create(*arguments, **keywords)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


def test_our_certificates_pass_a_strict_check(tmp_path):
    keys = tls.boot_keys("0123456789", None)
    up, down, ends = ssl.MemoryBIO(), ssl.MemoryBIO(), []
    for role, purpose, pipes in (
        ("client", ssl.Purpose.SERVER_AUTH, (down, up, False)),
        ("scheduler", ssl.Purpose.CLIENT_AUTH, (up, down, True)),
    ):
        context = ssl.create_default_context(purpose, cadata=keys.ca(role))
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_cert_chain(write(tmp_path, {role: keys.identity(role)}) / role)
        ends.append(context.wrap_bio(*pipes))
    for end in ends * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert [end.getpeercert()["subject"][0][0][1] for end in ends] == ["scheduler", "client"]


@pytest.fixture
def private_index(start_index, tmp_path):
    """Its authority, in ca.pem, has neither a key usage nor a key identifier."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)

    def sign(name, public, extension):
        names = [x509.Name.from_rfc4514_string(f"CN={each}") for each in ("corp", name)]
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(*names, public, len(name), now - day, now + day)
        certificate = builder.add_extension(extension, True).sign(key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    own = ec.generate_private_key(ec.SECP256R1())
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    secret = own.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    authority = sign("corp", key.public_key(), x509.BasicConstraints(True, None))
    identity = sign("index", own.public_key(), host) + secret.decode()
    write(tmp_path, {"ca.pem": authority, "index.pem": identity})
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "index.pem")
    index = start_index("private", tls=context)
    write(index.folder, {"file": "content"})
    return index


def test_an_index_with_a_homemade_authority_is_trusted(private_index, tmp_path):
    download.fetch(f"{private_index.url}file", tmp_path / "copy", {}, str(tmp_path / "ca.pem"))
    assert (tmp_path / "copy").read_text() == "content"


def test_an_unknown_authority_is_not_blamed_on_the_network(private_index, tmp_path):
    with pytest.raises(Failure, match="certificate") as caught:
        download.fetch(f"{private_index.url}file", tmp_path / "copy", {})
    assert "SSL_CERT_FILE" in caught.value.remedy
