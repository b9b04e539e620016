"""Python 3.13 and newer check certificates strictly by default."""

import contextlib
import ssl

import pytest

from dask_vmprovider.agent.install import download
from dask_vmprovider.agent.steps import Failure
from dask_vmprovider.transport import tls
from tests.clouds.certificates import server_context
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
    index = start_index("private", tls=server_context(tmp_path))
    write(index.folder, {"file": "content"})
    return index


def test_an_index_with_a_homemade_authority_is_trusted(private_index, tmp_path):
    download.fetch(f"{private_index.url}file", tmp_path / "copy", {}, str(tmp_path / "ca.pem"))
    assert (tmp_path / "copy").read_text() == "content"


def test_an_unknown_authority_is_not_blamed_on_the_network(private_index, tmp_path):
    with pytest.raises(Failure, match="certificate") as caught:
        download.fetch(f"{private_index.url}file", tmp_path / "copy", {})
    assert "SSL_CERT_FILE" in caught.value.remedy
