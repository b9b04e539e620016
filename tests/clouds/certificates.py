"""A company's own certificate authority."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def server_context(folder, address="127.0.0.1", authority="corp"):
    """Writes the authority to ca.pem. It has neither a key usage nor a key identifier."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)

    def sign(name, public, extension):
        names = [x509.Name.from_rfc4514_string(f"CN={each}") for each in (authority, name)]
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(*names, public, len(name), now - day, now + day)
        certificate = builder.add_extension(extension, True).sign(key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM).decode()

    own = ec.generate_private_key(ec.SECP256R1())
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    secret = own.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca.pem").write_text(
        sign(authority, key.public_key(), x509.BasicConstraints(True, None))
    )
    (folder / "server.pem").write_text(sign("server", own.public_key(), host) + secret.decode())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context
