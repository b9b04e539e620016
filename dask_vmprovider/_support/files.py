"""Reading the files that users name, without trusting them to be small."""

from __future__ import annotations

import errno
import hashlib
import io
import os

LARGEST_TEXT = 16 * 2**20


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Raises ``OSError`` for a file too large to be settings, a key or a list of packages."""
    with open(path, "rb") as file:
        data = file.read(LARGEST_TEXT + 1)
    if len(data) > LARGEST_TEXT:
        raise OSError(errno.EFBIG, f"Larger than {LARGEST_TEXT >> 20} MiB", os.fspath(path))
    return data


def read_text(path: str | os.PathLike[str], errors: str = "strict") -> str:
    return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig", errors).read()


def sha256_of(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
