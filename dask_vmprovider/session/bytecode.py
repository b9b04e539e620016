"""Sending the client's bytecode after the bundle. No VM waits for it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent import protocol
from dask_vmprovider.transport.hub_client import HubClient

logger = logging.getLogger(__name__)


def pack(modules: Sequence[str], folder: Path) -> Future[Path] | None:
    """In the background, while the VMs boot."""
    from dask_vmprovider.environment import bytecode

    def write() -> Path:
        bytecode.pack(modules, archive := folder / "bytecode.zip")
        return archive

    return in_thread(write) if modules else None


def send(packed: Future[Path], hub: HubClient) -> None:
    try:
        archive = packed.result()
        digest = sha256_of(archive)
        hub.send_blobs({digest: archive})
        hub.call(protocol.MANIFEST, protocol.Manifest(bytecode=digest))
    except OSError as error:
        logger.debug("The VMs compile for themselves, as no bytecode was sent: %s", error)
