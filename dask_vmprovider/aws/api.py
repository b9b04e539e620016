"""The connection to AWS: credentials, region, clients, retries and pages."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dask_vmprovider.aws.auth import Keys, RoleCredentials
from dask_vmprovider.aws.errors import code_of, login_hint, translate
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.errors import (
    ConfigurationError,
    CredentialsError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.retry import pauses, retrying

Description = dict[str, Any]
"""A resource or a reply, as boto3 gives it."""

FALLBACK_REGION = "us-east-1"
_PRICING_REGIONS = {"eu": "eu-central-1", "ap": "ap-south-1", "cn": "cn-northwest-1"}
"""The Price List API lives in few regions, and each knows the prices of all."""
CONSISTENCY_SECONDS = 60.0
"""How long to wait for EC2 to know something that it has just made."""


def filters(wanted: Mapping[str, Iterable[str]]) -> list[Description]:
    return [{"Name": name, "Values": list(values)} for name, values in wanted.items()]


def tags_of(description: Description) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in description.get("Tags", [])}


def tag_specification(kind: str, tags: Mapping[str, str]) -> Description:
    return {"ResourceType": kind, "Tags": [{"Key": k, "Value": v} for k, v in sorted(tags.items())]}


def attempts(seconds: float) -> Iterator[bool]:
    """Yields True at once, then after growing pauses until the time is up."""
    deadline = time.monotonic() + seconds
    for pause in pauses(longest=4.0):
        yield True
        left = deadline - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(pause, left))


@functools.cache
def _loader() -> Any:
    """Shared by all sessions, since EC2's service model is slow to read and large to hold."""
    from botocore.loaders import create_loader

    return create_loader(os.environ.get("AWS_DATA_PATH"))


class Api:
    """Calls that raise only our errors. Thread-safe."""

    def __init__(self, options: EC2Options) -> None:
        self._options = options
        self._lock = threading.RLock()
        self._session: Any = None
        self._clients: dict[str, Any] = {}
        self._region: str | None = None
        self._account: str | None = None
        self._owner: str | None = None
        """The account whose VMs have been seen."""
        self._checked: Any = None
        """The session that is known to be of that account."""
        self.on_vm = False

    def use_vm_identity(self) -> None:
        with self._lock:
            self.on_vm = True
            self._forget()

    def account(self) -> str:
        """The account's id or, where STS is out of reach, something else that is its alone."""
        if self._account is None:
            try:
                self._account = str(self.attempt("get_caller_identity", {}, "sts")["Account"])
            except VMProviderError:
                return hashlib.sha256(self.keys().access_key.encode()).hexdigest()
        return self._account

    def place(self, service: str = "ec2") -> list[str]:
        """The endpoint and the region, which an answer kept on disk is filed under."""
        retrying(self.keys)
        return [self._client(service).meta.endpoint_url, self.region]

    @property
    def profile(self) -> str | None:
        """The named profile that the credentials come from, if any."""
        if self.on_vm:
            return None
        # Keys in the environment beat AWS_PROFILE, but not a profile given by name.
        ambient = None if os.environ.get("AWS_ACCESS_KEY_ID") else os.environ.get("AWS_PROFILE")
        return self._options.profile or ambient or None

    @property
    def region(self) -> str:
        with self._lock:
            if self._region is None:
                self._region = (
                    next(iter(self._options.named_regions), None)
                    # The CLI reads this variable, and boto3 does not.
                    or os.environ.get("AWS_REGION")
                    or self._open().region_name
                    or FALLBACK_REGION
                )
            return self._region

    def keys(self) -> Keys:
        """The user's credentials, refreshed if they are about to expire."""
        from botocore import exceptions as boto

        try:
            with self._lock:
                found = self._open().get_credentials()
            if found is None:
                raise boto.NoCredentialsError
            frozen = found.get_frozen_credentials()
        except VMProviderError:
            raise
        # botocore raises the last three for a broken credential_process or a stale token.
        except (boto.BotoCoreError, boto.ClientError, OSError, RuntimeError, ValueError) as error:
            translated = translate(error, self.region, self.profile, "", "sts")
            if isinstance(translated, TransientError):
                raise translated from error
            self._forget()
            raise CredentialsError(
                f"There are no usable AWS credentials ({error}).", login_hint(self.profile)
            ) from error
        # botocore has no public way to ask when credentials expire.
        expiry = getattr(found, "_expiry_time", None)
        expires = expiry.timestamp() if expiry else None
        return Keys(frozen.access_key, frozen.secret_key, frozen.token, expires)

    def reread_session_token(self) -> None:
        """One in a file does not say when it ends, so a new login may have replaced it."""
        keys = retrying(self.keys)
        if keys.token and keys.expires is None:
            self._forget()

    def call(self, method: str, service: str = "ec2", **arguments: Any) -> Description:
        """Make a call that is safe to repeat, and wait out passing faults."""
        return retrying(lambda: self.attempt(method, arguments, service))

    def attempt(
        self, method: str, arguments: Description, service: str = "ec2", subject: str = ""
    ) -> Description:
        """Make a call once. ``subject`` is what errors say that it was for."""
        try:
            return self._send(method, arguments, service, subject)
        except CredentialsError as error:
            if not code_of(error):
                raise
        # The user or a tool may have logged in again since we read the credentials.
        self._forget()
        return self._send(method, arguments, service, subject)

    def pages(
        self, method: str, key: str, service: str = "ec2", **arguments: Any
    ) -> list[Description]:
        """The items of every page. An empty page need not be the last."""
        token = "Marker" if service == "iam" else "NextToken"
        items: list[Description] = []
        while True:
            reply = self.call(method, service, **arguments)
            if key not in reply and not reply["ResponseMetadata"].get("RequestId"):
                raise TransientError(
                    f"Something other than AWS answered {method} in {self.region}.",
                    "Check this computer's connection and proxy.",
                )
            items += reply.get(key, [])
            if not reply.get(token):
                return items
            arguments[token] = reply[token]

    def _send(self, method: str, arguments: Description, service: str, subject: str) -> Description:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        self.keys()
        session = self._session
        if service == "ec2" and self._owner and session is not self._checked:
            self._check_account()
        try:
            reply: Description = getattr(self._client(service), method)(**arguments)
        except (BotoCoreError, ClientError, ResponseParserError) as error:
            raise translate(error, self.region, self.profile, subject, service) from error
        if service == "ec2":
            self._checked = session
            if method in ("run_instances", "describe_instances"):
                self._owner = self._owner or (reply.get("Reservations") or [reply])[0].get(
                    "OwnerId"
                )
        return reply

    def _check_account(self) -> None:
        """Another account lists none of our VMs, which would look as if they had all gone."""
        try:
            account = self._send("get_caller_identity", {}, "sts", "").get("Account")
        except (TransientError, ConfigurationError):  # a VPC may have no route to STS
            return
        if account and account != self._owner:
            self._forget()
            raise CredentialsError(
                "The AWS credentials are now those of another account than the one with the VMs.",
                login_hint(self.profile),
            )

    def _open(self) -> Any:
        import boto3
        import botocore.session
        from botocore.credentials import CredentialResolver
        from botocore.exceptions import BotoCoreError, ProfileNotFound

        with self._lock:
            if self._session is None:
                if self.on_vm:
                    # Not even AWS_PROFILE is heeded.
                    core = botocore.session.Session({"profile": (None, None, None, None)})
                    chain: list[Any] = [RoleCredentials()]
                    core.register_component("credential_provider", CredentialResolver(chain))
                else:
                    core = botocore.session.Session(profile=self._options.profile)
                core.register_component("data_loader", _loader())
                try:
                    core.get_scoped_config()
                except ProfileNotFound as error:
                    raise CredentialsError(f"{error}.", login_hint(core.profile)) from error
                except BotoCoreError as error:
                    raise ConfigurationError(f"{error}.", "Mend that file.") from error
                self._session = boto3.Session(botocore_session=core)
                # Roles are assumed in the session's region, which must be in our partition.
                core.set_config_variable("region", self.region)
            return self._session

    def _client(self, service: str) -> Any:
        from botocore.config import Config

        with self._lock:
            if service not in self._clients:
                # botocore would repeat a launch that found no capacity, until it is throttled.
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": 1},
                    connect_timeout=5,
                    read_timeout=30,
                    user_agent_extra="dask-vmprovider",
                )
                region = self.region
                if service == "pricing":
                    region = _PRICING_REGIONS.get(region[:2], FALLBACK_REGION)
                elif service == "freetier":
                    region = FALLBACK_REGION
                try:
                    self._clients[service] = self._open().client(service, region, config=config)
                except ValueError as error:
                    raise ConfigurationError(
                        f"The AWS SDK's settings are wrong ({error}).",
                        "Check the AWS_* variables and ~/.aws/config.",
                    ) from error
            return self._clients[service]

    def _forget(self) -> None:
        with self._lock:
            self._session = None
            self._clients = {}
