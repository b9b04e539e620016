"""Short-lived credentials for the user's tasks."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider.provider import TaskCredentials

SECONDS = 3600


@dataclass(frozen=True)
class Keys:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)
    expires: float | None


def for_tasks(keys: Keys, call: Callable[..., Any]) -> TaskCredentials:
    """A long-lived key is first exchanged for a session, by way of ``call``."""
    if not keys.token:
        issued = call("get_session_token", "sts", DurationSeconds=SECONDS)["Credentials"]
        keys = Keys(
            issued["AccessKeyId"],
            issued["SecretAccessKey"],
            issued["SessionToken"],
            issued["Expiration"].timestamp(),
        )
    # A session token in a variable or a file does not say when it ends.
    expires = keys.expires or time.time() + SECONDS
    secret = {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "Token": keys.token,
        "Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires)),
    }
    return TaskCredentials(secret, expires)
