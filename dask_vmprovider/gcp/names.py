"""Reading Compute Engine's names and resource paths."""

from __future__ import annotations

import re

NAME = r"[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?"
PROJECT = r"(?:[-a-z0-9.]+:)?[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
REGION = r"[a-z]+-[a-z]+\d+"
ZONE = REGION + r"-[a-z][a-z0-9]*"
IAP_RANGE = "35.235.240.0/20"
IAP_RESUME_SECONDS = 300.0


def path_of(link: str) -> str:
    """``projects/...``, from a resource's URL."""
    return re.sub(r"^https?://[^/]+/compute/\w+/", "", link)


def last(link: str) -> str:
    return link.rpartition("/")[2]


def part(link: str, collection: str) -> str | None:
    """What follows ``collection`` in a path, such as the project or the region."""
    match = re.search(rf"(?:^|/){collection}/([^/]+)/", link)
    return match[1] if match else None


def is_region(place: str) -> bool:
    return bool(re.fullmatch(REGION, place))


def region_of(place: str) -> str:
    return place if is_region(place) else place.rpartition("-")[0]
