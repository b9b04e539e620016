"""Finding out who the user is, and in which project.

gcloud's settings are read from its variables and files: running it takes a second or more.
"""

from __future__ import annotations

import configparser
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from dask_vmprovider._support.files import read_text
from dask_vmprovider.agent.clouds.gce import ROOT, ComputeEngine
from dask_vmprovider.errors import ConfigurationError, CredentialsError, TransientError
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.parsers import CLOUD_PLATFORM

LOG_IN = (
    "Run `gcloud auth application-default login`, or give a valid key in "
    "GOOGLE_APPLICATION_CREDENTIALS or service_account_credentials."
)


@dataclass(frozen=True)
class Login:
    credentials: Any = field(repr=False)
    project: str


def log_in(options: GCPOptions) -> Login:
    if options.service_account_credentials:
        credentials = _from_key(options.service_account_credentials)
        project = credentials.project_id
    else:
        credentials, project = _application_default()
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
    return Login(credentials, project)


def log_in_as_vm(options: GCPOptions) -> Login:
    """google-auth's own class fixes the metadata host on import, which may have been too early."""
    from google.auth.credentials import Credentials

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
