"""Text that may go into a public bug report."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable

_SHORTEST = 3
_PATTERNS = {
    "key": r"(?s:-----BEGIN .*?(?:-----END [A-Z ]*-----|\Z))|\b(?:AKIA|ASIA)[A-Z0-9]{12,}",
    "url": r"\b[a-z][a-z0-9+.-]*://[^\s'\"<>`]+",
    "arn": r"\barn:[^\s'\"`]+",
    "email": r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    "token": r"\bya29\.[\w.-]+|[\w+=-]{60,}",
    "project": r"(?<=projects/)[\w.:-]+",
    "id": r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    "address": r"\b(?:ip|ec2)(?:-\d{1,3}){4}[\w.-]*|(?<![\d.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)",
    "number": r"(?<![\w.])\d{10,}\b",
}
_MAYBE_IPV6 = re.compile(r"(?<![\w:])[0-9a-fA-F]*:[0-9a-fA-F:]+(?!\w)")


def redact(text: str, private: Iterable[str]) -> str:
    """Without keys, addresses, account numbers, or any line of the ``private`` texts."""
    for kind, pattern in _PATTERNS.items():
        text = re.sub(pattern, f"<{kind}>", text)
    text = _MAYBE_IPV6.sub(lambda found: "<address>" if _is_address(found[0]) else found[0], text)
    lines = {line for each in private for line in each.splitlines() if len(line) >= _SHORTEST}
    for line in sorted(lines, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(line)}(?![A-Za-z0-9])", "<private>", text)
    return text


def _is_address(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
