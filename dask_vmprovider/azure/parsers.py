"""Parsers for the values that only Azure has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dask_vmprovider._support.files import read_text
from dask_vmprovider.model import LABEL_PREFIX
from dask_vmprovider.options import parse

MOST_TAGS = 39
"""Azure allows 50 on a resource, and ours can be eleven."""
LARGEST_DISK_GB = 4095
_GUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_NAME = r"[\w()-][\w().-]{0,127}"
_IMAGE_PARTS = ("publisher", "offer", "sku", "version")
_ACCOUNT = (
    r"(?:https://|(?:abfss?|wasbs?|az)://[\w$-]+@)([a-z0-9]{3,24})\.(?:blob|dfs)\.core\.windows"
)


def _like(pattern: str, example: str) -> parse.Parser[str]:
    def read(value: Any) -> str:
        text = parse.text(value)
        if not re.fullmatch(pattern, text, re.IGNORECASE):
            raise ValueError(f"must look like {example!r}")
        return text

    return read


def _distinct(item: parse.Parser[str]) -> parse.Parser[tuple[str, ...]]:
    return lambda value: tuple(dict.fromkeys(parse.many(item)(value)))


def subscription(value: Any) -> str:
    return _like(_GUID, "01234567-89ab-cdef-0123-456789abcdef")(value).lower()


def _location(value: Any) -> str:
    """The portal writes "East US 2"."""
    return _like(r"[a-z][a-z0-9]+", "eastus")(parse.text(value).replace(" ", "")).lower()


def locations(value: Any) -> str | tuple[str, ...]:
    found = _distinct(_location)(value)
    if not found:
        raise ValueError("must look like 'eastus'")
    return found if found[1:] else found[0]


zones = _distinct(lambda value: _like(r"([a-z][a-z0-9]+-)?[1-9]", "1")(value).lower())
group_name = _like(r"[\w().-]{0,89}[\w()-]", "my-group")
sizes = _distinct(_like(r"[\w.-]+", "Standard_D4s_v5"))


def resource(kind: str) -> parse.Parser[str]:
    """A name, or a whole id."""
    whole = f"/subscriptions/{_GUID}/resourceGroups/{_NAME}/providers/{kind}/"

    def read(value: Any) -> str:
        if not re.fullmatch(f"({whole})?{_NAME}", text := parse.text(value), re.IGNORECASE):
            raise ValueError("must be a name, or the whole id of such a resource")
        return text

    return read


def image(value: Any) -> str | dict[str, str]:
    """A resource id, or as much of a marketplace image's name as was given."""
    if not isinstance(value, Mapping):
        text = parse.text(value)
        if re.fullmatch(f"(/{_NAME})+", text):
            return text
        if text.count(":") != 3:
            raise ValueError("must be an image's id, or 'PUBLISHER:OFFER:SKU:VERSION'")
        value = dict(zip(_IMAGE_PARTS, text.split(":"), strict=True))
    if value.get("id"):
        return image(value["id"])
    if unknown := value.keys() - set(_IMAGE_PARTS):
        raise ValueError(f"has {min(map(str, unknown))!r}, but takes {', '.join(_IMAGE_PARTS)}")
    return parse.mapping(_like(_NAME, "ubuntu-24_04-lts"))(value)


def plan(value: Any) -> dict[str, str]:
    found = parse.mapping(_like(_NAME, "nvidia"))(value)
    if found.keys() != {"name", "publisher", "product"}:
        raise ValueError("must have a name, a publisher and a product")
    return found


def tags(value: Any) -> dict[str, str]:
    found = parse.mapping(parse.verbatim)(value)
    if len(found) > MOST_TAGS:
        raise ValueError(f"may hold at most {MOST_TAGS} tags")
    for key, text in found.items():
        if key.lower().startswith(LABEL_PREFIX):
            raise ValueError(f"has the key {key!r}, but {LABEL_PREFIX!r} is reserved")
        if not re.fullmatch(r"[^<>%&\\?/\x00-\x1f]{1,512}", key) or len(text) > 256:
            raise ValueError(
                f"has the entry {key!r}, but a key takes 1 to 512 characters, none of <>%&\\?/, "
                "and a value up to 256"
            )
    if len({key.lower() for key in found}) < len(found):
        raise ValueError("has keys that differ only in letter case, which Azure ignores")
    return found


def disk_size(value: Any) -> int:
    if (size := parse.gigabytes(value)) > LARGEST_DISK_GB:
        raise ValueError(f"must be a size in GB, {LARGEST_DISK_GB} at most")
    return size


def public_key(value: Any) -> str:
    """The key itself, from its text or its file."""
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key  # slow to import

    text = parse.text(value)
    try:
        if not text.startswith(("ssh-", "ecdsa-", "-----")):
            text = read_text(Path(text).expanduser()).strip()
        if not text.startswith(("ssh-rsa ", "ssh-ed25519 ")):
            raise ValueError
        load_ssh_public_key(text.encode())
    except (OSError, ValueError):
        raise ValueError("must hold RSA or Ed25519 public keys, or their .pub files") from None
    return " ".join(text.split()[:2])


def storage_account(value: Any) -> str:
    """Only the account has a region. The rest is dropped, and with it any signature."""
    found = re.match(_ACCOUNT + r"\.net(?:[/?]|$)", parse.text(value), re.IGNORECASE)
    if not found:
        raise ValueError(
            "must be a bucket's URL with its storage account, such as "
            '"abfs://data@ACCOUNT.dfs.core.windows.net". For S3 or Cloud Storage, use the cluster '
            "class of the bucket's cloud"
        )
    return f"https://{found[1].lower()}.blob.core.windows.net"
