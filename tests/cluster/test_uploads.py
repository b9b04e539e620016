"""Sending many files to the hub."""

import hashlib

import pytest

from dask_vmprovider.agent import protocol


@pytest.mark.slow
def test_every_file_arrives_and_a_refused_one_is_raised(launch, tmp_path):
    blobs = {}
    for number in range(100):
        (path := tmp_path / str(number)).write_text(str(number))
        blobs[hashlib.sha256(path.read_bytes()).hexdigest()] = path
    hub = launch("local")._session.control.hub()
    hub.send_blobs(blobs)
    assert hub.call(protocol.MISSING, list(blobs)) == []
    with pytest.raises(OSError):  # noqa: PT011
        hub.send_blobs({"0" * 64: path})
