"""Finding out who the user is, and in which project.

gcloud's settings are read from its variables and files: running it takes a second or more.
"""

from __future__ import annotations

import configparser
import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from dask_vmprovider._support.files import read_text
from dask_vmprovider.errors import ConfigurationError, CredentialsError, TransientError
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.parsers import CLOUD_PLATFORM

LOG_IN = (
    "Run `gcloud auth application-default login`, or give a valid key in "
    "GOOGLE_APPLICATION_CREDENTIALS or service_account_credentials."
)


class Login:
    def __init__(self, credentials: Any, project: str) -> None:
        self.credentials = credentials
        self.project = project

    def reload(self) -> None:
        """Replace ``credentials`` if the user has logged in anew. The project stays."""


class _UserLogin(Login):
    """google-auth reads its file once, and a cluster can outlive the login in it."""

    def __init__(self, options: GCPOptions) -> None:
        self._key = options.service_account_credentials
        self._lock = threading.Lock()
        self._loaded = self._fingerprint()
        credentials, project = self._load()
        super().__init__(credentials, _choose_project(options, project))

    def reload(self) -> None:
        with self._lock:
            if (now := self._fingerprint()) != self._loaded:
                self.credentials, self._loaded = self._load()[0], now

    def _load(self) -> tuple[Any, str | None]:
        if not self._key:
            return _application_default()
        credentials = _from_key(self._key)
        return credentials, credentials.project_id

    def _fingerprint(self) -> bytes:
        """Loading may run gcloud, so it is done only when the file has changed."""
        usual = _folder() / "application_default_credentials.json"
        path = self._key or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual
        # A pipe would be drained.
        if isinstance(path, str | Path) and os.path.isfile(path := os.path.expanduser(path)):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        return b""


def log_in(options: GCPOptions) -> Login:
    return _UserLogin(options)


def _choose_project(options: GCPOptions, project: str | None) -> str:
    project = (
        options.projectid
        or gcloud_variable("core", "project")
        or project
        or gcloud_setting("core", "project")
    )
    if not project:
        raise ConfigurationError(
            "No Google Cloud project is set.",
            'Pass projectid="...", or run `gcloud config set project PROJECT`.',
        )
    return project


def log_in_as_vm(options: GCPOptions) -> Login:
    """google-auth's own class fixes the metadata host on import, which may have been too early."""
    from google.auth.credentials import Credentials

    from dask_vmprovider.agent.clouds.gce import ROOT, ComputeEngine

    metadata = ComputeEngine({})

    def ask(key: str) -> str:
        status, _, body = metadata.ask(ROOT + key)
        if status == 404:
            raise CredentialsError(
                "This VM has no service account.", "Start the cluster with service_account."
            )
        if status != 200:
            raise TransientError(f"This VM's metadata service failed (HTTP {status}).")
        return body.decode()

    class FromMetadata(Credentials):  # type: ignore[misc,unused-ignore]
        def refresh(self, request: object) -> None:
            reply = json.loads(ask("instance/service-accounts/default/token"))
            self.token = reply["access_token"]
            expiry = datetime.now(UTC) + timedelta(seconds=reply["expires_in"])
            self.expiry = expiry.replace(tzinfo=None)

    credentials = FromMetadata()  # type: ignore[no-untyped-call,unused-ignore]
    return Login(credentials, options.projectid or ask("project/project-id"))


def _application_default() -> tuple[Any, str | None]:
    import google.auth
    from google.auth.exceptions import GoogleAuthError

    try:
        return google.auth.default(scopes=[CLOUD_PLATFORM])
    except (GoogleAuthError, OSError, ValueError, AttributeError) as error:
        said = str(error.args[0] if isinstance(error, GoogleAuthError) else type(error).__name__)
        raise CredentialsError(
            f"No usable Google Cloud credentials were found ({said.rstrip('.')}).", LOG_IN
        ) from None


def _from_key(key: Mapping[str, Any] | str) -> Any:
    from google.oauth2.service_account import Credentials

    # No message or cause quotes the value: what was taken for a path may be the key itself.
    try:
        if isinstance(key, str):
            key = json.loads(read_text(os.path.expanduser(key)))
        return Credentials.from_service_account_info(key, scopes=[CLOUD_PLATFORM])
    except OSError as error:
        problem = f"names a file that cannot be read ({error.strerror})"
    except (ValueError, TypeError, AttributeError):
        problem = "is not a service account's JSON key"
    raise CredentialsError(
        f"service_account_credentials {problem}.",
        "Make one with `gcloud iam service-accounts keys create`, or drop the option and run "
        "`gcloud auth application-default login`.",
    )


def gcloud_variable(section: str, key: str) -> str | None:
    return os.environ.get(f"CLOUDSDK_{section}_{key}".upper(), "").strip() or None


def gcloud_setting(section: str, key: str) -> str | None:
    """What ``gcloud config get SECTION/KEY`` would print."""
    return gcloud_variable(section, key) or _active().get(section, key, fallback="").strip() or None


def _folder() -> Path:
    if chosen := os.environ.get("CLOUDSDK_CONFIG"):
        return Path(chosen)
    if os.name == "nt" and "APPDATA" in os.environ:
        return Path(os.environ["APPDATA"], "gcloud")
    return Path(os.path.expanduser("~/.config/gcloud"))


def _active() -> configparser.ConfigParser:
    name = os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
    if not name:
        try:
            name = (_folder() / "active_config").read_text("utf-8", "replace").strip()
        except OSError:
            name = None
    path = _folder() / "configurations" / f"config_{name or 'default'}"
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(path, encoding="utf-8")
    except (configparser.Error, UnicodeError):
        # The parser's message quotes the file, which may hold a proxy's password.
        raise ConfigurationError(
            f"gcloud's configuration in {path} cannot be read.", "Mend it with `gcloud init`."
        ) from None
    return parser
