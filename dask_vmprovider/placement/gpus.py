"""GPU models, as people and the clouds spell them."""

from __future__ import annotations

import math
import re

_VENDORS = {"nvidia", "tesla", "amd"}
_MEMORY = re.compile(r"(?<![a-z0-9])(\d+) ?gi?b\b")
_USUAL_GB = {
    "a100": 40,
    "a10g": 24,
    "b200": 180,
    "h100": 80,
    "h200": 141,
    "k80": 12,
    "l4": 24,
    "l40s": 48,
    "m60": 8,
    "p100": 16,
    "p4": 8,
    "t4": 16,
    "t4g": 16,
    "v100": 16,
}
"""The memory of a card whose name gives none."""


def gpu_matches(wanted: str | None, found: str) -> bool:
    """Whether a card is the one asked for. A name that gives no memory matches any."""
    words, memory = _parse(wanted or "")
    its_words, its_memory = _parse(found)
    if memory and not its_memory:
        its_memory = max((_USUAL_GB.get(word, 0) for word in its_words), default=0)
    # A card that is sold as 24 GB is listed with 22 GiB.
    return words <= its_words and (not memory or math.isclose(memory, its_memory, rel_tol=0.1))


def gpu_name(model: str, gib: int) -> str:
    """The model, with its memory where that does not go without saying."""
    full = f"{model} {gib}GB"
    return full if gib and not gpu_matches(full, model) else model


def _parse(name: str) -> tuple[set[str], int]:
    text = name.rpartition("/")[2].lower()
    memory = _MEMORY.search(text)
    words = set(re.findall(r"[a-z0-9]+", _MEMORY.sub("", text))) - _VENDORS
    return words, int(memory[1]) if memory else 0
