"""Parsers for Google Cloud's own kinds of option. Each accepts its own output."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dask_vmprovider._support.files import read_text
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.names import NAME, PROJECT, REGION, ZONE
from dask_vmprovider.model import LABEL_PREFIX
from dask_vmprovider.options import parse

SCOPE_PREFIX = "https://www.googleapis.com/auth/"
CLOUD_PLATFORM = SCOPE_PREFIX + "cloud-platform"
PRIVATE_KEY = "PRIVATE KEY"
SHORTEST_QUEUE, LONGEST_QUEUE = 90, 7200
"""The seconds for which one flex-start request may wait."""
_GCLOUD_SCOPES = {
    "storage-ro": "devstorage.read_only",
    "storage-rw": "devstorage.read_write",
    "storage-full": "devstorage.full_control",
    "compute-ro": "compute.readonly",
    "compute-rw": "compute",
    "logging-write": "logging.write",
    "monitoring-write": "monitoring.write",
}
# A VM takes 64 labels and 64 tags, and some are ours.
_MOST_LABELS = 59
_MOST_TAGS = 62


def matching(pattern: str, wanted: str) -> parse.Parser[str]:
    def read(value: Any) -> str:
        text = names.path_of(parse.text(value))
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {wanted}")
        return text

    return read


def named(collection: str, pattern: str, wanted: str) -> parse.Parser[str]:
    """For what is the same in every project and zone: the name, also from a path or a URL."""
    read = matching(pattern, wanted)
    return lambda value: read(re.sub(rf"^(?:.*/)?{collection}/", "", parse.text(value)))


def distinct(item: parse.Parser[str]) -> parse.Parser[tuple[str, ...]]:
    return lambda value: tuple(dict.fromkeys(parse.many(item)(value)))


project = matching(PROJECT, 'a project\'s ID, such as "my-project-123", not its display name')
machine_types = distinct(named("machineTypes", NAME, 'a machine type such as "e2-standard-4"'))
IN_PROJECT = rf"(?:projects/{PROJECT}/)?"


def places(value: Any) -> tuple[str, ...]:
    wanted = 'a zone such as "us-central1-a", a region such as "us-central1", or a list of either'
    found = distinct(named("(?:zones|regions)", f"{ZONE}|{REGION}", wanted))(value)
    if len({*map(names.is_region, found)}) > 1:
        raise ValueError(f"must be {wanted}, but not of both")
    return found


def flex_start(value: Any) -> float | None:
    if isinstance(parse.typed(value), bool) or str(value).strip().isalpha():
        return 3600.0 if parse.boolean(value) else None
    if (seconds := parse.duration(value)) < SHORTEST_QUEUE:
        raise ValueError(f"must be true, or a time of {SHORTEST_QUEUE} seconds or more")
    return seconds


def labels(value: Any) -> dict[str, str]:
    found = parse.mapping(parse.verbatim)(value)
    for key, text in found.items():
        if isinstance(parse.typed(value.get(key)), bool):  # YAML's reading of `true`
            found[key] = text = text.lower()
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={text}"):
            raise ValueError(
                f"has the entry {key!r}, but keys and values take at most 63 lowercase letters, "
                "digits, '_' and '-', and keys start with a letter"
            )
        if key.startswith(LABEL_PREFIX):
            raise ValueError(f"has the entry {key!r}, but {LABEL_PREFIX}* labels are reserved")
    if len(found) > _MOST_LABELS:
        raise ValueError(f"must have at most {_MOST_LABELS} entries")
    return found


def tags(value: Any) -> tuple[str, ...]:
    found = distinct(matching(NAME, "names of lowercase letters, digits and '-'"))(value)
    if len(found) > _MOST_TAGS:
        raise ValueError(f"must have at most {_MOST_TAGS} entries")
    return found


def scope(value: Any) -> str:
    name = parse.text(value).removeprefix(SCOPE_PREFIX)
    if not re.fullmatch(r"[a-z][\w.-]*", name):
        raise ValueError(f'must hold scopes such as "cloud-platform" or "{SCOPE_PREFIX}bigquery"')
    return SCOPE_PREFIX + _GCLOUD_SCOPES.get(name, name)


def key_file(value: Any) -> dict[str, Any] | str | None:
    wanted = "must be a service account's key, or the path of its JSON file"
    try:
        if not isinstance(value, Mapping):
            path = parse.text(value)
            if not path.startswith("{"):
                return path
            value = json.loads(path)
        return parse.keywords(value) or None
    except ValueError:
        raise ValueError(wanted) from None


def ssh_key(value: Any) -> str:
    """``USER:KEY``, from that, from a public key alone or from the path of one."""
    line = r"(?:([a-z_][\w.-]*):)?((?:ssh|ecdsa|sk)-\S+ [A-Za-z0-9+/=]+(?: [^\n]*)?)"
    text = parse.text(value)
    if text.endswith(".pub") and not re.fullmatch(line, text):
        try:
            text = read_text(Path(text).expanduser()).strip()
        except (OSError, UnicodeError):
            raise ValueError("names a file that cannot be read") from None
    if PRIVATE_KEY in text:  # an error from here would quote it
        return PRIVATE_KEY
    if not (match := re.fullmatch(line, text)):
        raise ValueError('must hold public keys, as "USER:ssh-ed25519 AAAA...", or .pub files')
    return f"{match[1] or 'dask'}:{match[2]}"


def ports(value: Any) -> tuple[int, ...]:
    return tuple(sorted(set(parse.many(parse.port)(value))))
