"""Waits out a server that throttles or is overloaded. Behind one NAT, all VMs are one client."""

from __future__ import annotations

import random
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Callable, Sequence, TypeVar

from ..steps import Failure

T = TypeVar("T")
PATIENCE = 300
"""Seconds, which are half of the default boot_timeout."""
_LONGEST_PAUSE = 45
_REMEDY = (
    "Try later or with fewer VMs at once, use a mirror or registry of your own, "
    "or bake an image with get_cloud_init()."
)


class Throttled(Failure):
    def __init__(self, cause: str, retry_after: str = "", tail: Sequence[str] = ()) -> None:
        super().__init__("index", cause, _REMEDY, tail)
        date = parsedate_tz(retry_after)
        self.seconds = float(retry_after) if retry_after.isdecimal() else 0
        if date:
            self.seconds = max(0, mktime_tz(date) - time.time())


def retrying(call: Callable[[], T], log: Callable[[str], None], patience: float = PATIENCE) -> T:
    """Repeat ``call`` while it is throttled, for ``patience`` seconds from the first refusal."""
    deadline, ceiling = 0.0, 2
    while True:
        try:
            return call()
        except Throttled as refusal:
            deadline = deadline or time.monotonic() + patience
            left = deadline - time.monotonic()
            if refusal.seconds >= left:
                raise
            # The jitter keeps VMs that were refused together from coming back together.
            pause = min(refusal.seconds + random.uniform(ceiling / 2, ceiling), left)
            log(f"{refusal.cause} Trying again in {pause:.0f} s.")
        time.sleep(pause)
        ceiling = min(2 * ceiling, _LONGEST_PAUSE)
