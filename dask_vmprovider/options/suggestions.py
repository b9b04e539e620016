"""What to say about a keyword that is no option."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def meant(word: str, known: Iterable[str]) -> str | None:
    """The name that ``word`` is a typing slip of.

    Likeness alone is not enough: cluster_timeout is much like close_timeout, and means another
    thing. So each part of the name must be nearly right.
    """
    word = word.lower()
    for name in difflib.get_close_matches(word, list(known), n=5):
        ours, theirs = name.split("_"), word.split("_")
        if _likeness("".join(ours), "".join(theirs)) >= 0.9:
            return name
        if len(ours) == len(theirs) and min(map(_likeness, ours, theirs)) >= 0.75:
            return name
    return None


def _likeness(one: str, other: str) -> float:
    if sorted(one) == sorted(other):  # two letters have changed places
        return 0.8 if one != other else 1.0
    return difflib.SequenceMatcher(None, one, other).ratio()
