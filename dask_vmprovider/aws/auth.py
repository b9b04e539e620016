"""Credentials: short-lived ones for tasks, and a VM's own, from IMDSv2 and nowhere else."""

from __future__ import annotations

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider.errors import CredentialsError, TransientError
from dask_vmprovider.provider import TaskCredentials

_SESSION_SECONDS = 3600


@dataclass(frozen=True)
class Keys:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)
    expires: float | None


def for_tasks(keys: Keys, call: Callable[..., Any]) -> TaskCredentials:
    """A long-lived key is first exchanged for a session, by way of ``call``."""
    if not keys.token:
        issued = call("get_session_token", "sts", DurationSeconds=_SESSION_SECONDS)["Credentials"]
        keys = Keys(
            issued["AccessKeyId"],
            issued["SecretAccessKey"],
            issued["SessionToken"],
            issued["Expiration"].timestamp(),
        )
    # A session token in a variable or a file does not say when it ends.
    expires = keys.expires or time.time() + _SESSION_SECONDS
    secret = {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "Token": keys.token,
        "Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires)),
    }
    return TaskCredentials(secret, expires)


_ROLES = "meta-data/iam/security-credentials/"


def read_metadata(path: str) -> str:
    base = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or "http://169.254.169.254"
    # A proxy would answer for its own machine, if at all.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(method: str, path: str, headers: dict[str, str]) -> str:
        url = f"{base.rstrip('/')}/latest/{path}"
        request = urllib.request.Request(url, headers=headers, method=method)
        with opener.open(request, timeout=5) as reply:
            return str(reply.read().decode())

    try:
        token = send("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        return send("GET", path, {"X-aws-ec2-metadata-token": token})
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            if error.code == 404:
                raise _no_identity(f"it has no {path}") from error
        raise TransientError(
            f"This VM's metadata service did not answer ({error}).", "Try again."
        ) from error


class RoleCredentials:
    """A link for botocore's chain of credentials. Its own obeys variables that tasks may set."""

    METHOD = "iam-role"

    def load(self) -> Any:
        from botocore.credentials import RefreshableCredentials

        return RefreshableCredentials.create_from_metadata(_keys(), _keys, self.METHOD)


def _keys() -> dict[str, Any]:
    found = json.loads(read_metadata(_ROLES + read_metadata(_ROLES).strip()))
    if found.get("Code") != "Success":
        raise _no_identity(f"it said {found.get('Code')}")
    return {
        "access_key": found["AccessKeyId"],
        "secret_key": found["SecretAccessKey"],
        "token": found["Token"],
        "expiry_time": found["Expiration"],
    }


def _no_identity(why: str) -> CredentialsError:
    return CredentialsError(
        f"This VM's metadata service gives it no identity ({why}).",
        "Check that its instance profile holds a role that trusts ec2.amazonaws.com.",
    )
