"""Who calls Azure, and in which subscription."""

from __future__ import annotations

import configparser
import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from dask_vmprovider.agent.clouds import azure_release
from dask_vmprovider.azure import parsers
from dask_vmprovider.azure.errors import LOGIN
from dask_vmprovider.azure.names import Json
from dask_vmprovider.errors import ConfigurationError, CredentialsError, TransientError

MANAGEMENT = azure_release.MANAGEMENT
STORAGE = "https://storage.azure.com"
_MARGIN = 120
_CLI_SECONDS = 60  # a first `az` on a laptop takes longer than the library's own limit


class Token(NamedTuple):
    secret: str
    expires: float

    def __repr__(self) -> str:
        return "Token(***)"


class Login:
    def __init__(self, subscription: str | None) -> None:
        self.is_vm_identity = False
        self._named = subscription
        self._credential: Any = None
        self._token: Token | None = None
        self._lock = threading.Lock()

    def token(self) -> str:
        """For the management API. It is kept, since each one runs `az`."""
        with self._lock:
            if not self._token or self._token.expires < time.time() + _MARGIN:
                self._token = self.fresh_token(MANAGEMENT)
            return self._token.secret

    def forget(self, refused: str) -> None:
        """So that a new login reaches this process."""
        with self._lock:
            if self._token and self._token.secret == refused:
                self._token = self._credential = None

    def fresh_token(self, resource: str) -> Token:
        return self._vm_token(resource) if self.is_vm_identity else self._users_token(resource)

    def subscription(self) -> str | None:
        """The one that the user or the CLI has chosen."""
        if named := self._named or os.environ.get("AZURE_SUBSCRIPTION_ID", "").strip():
            try:
                return parsers.subscription(named)
            except ValueError as error:
                raise ConfigurationError(f"AZURE_SUBSCRIPTION_ID {error}.", "Mend it.") from None
        return next((each["id"] for each in _profile() if each.get("isDefault")), None)

    def _users_token(self, resource: str) -> Token:
        try:
            from azure.core.exceptions import AzureError, ClientAuthenticationError
            from azure.identity import DefaultAzureCredential
        except ImportError:
            raise ConfigurationError(
                "AzureVMCluster needs the package azure-identity.",
                'Install it with: pip install "dask-vmprovider[azure]"',
            ) from None
        tenant = self._other_tenant()
        credential = self._credential or DefaultAzureCredential(
            process_timeout=_CLI_SECONDS, additionally_allowed_tenants=[tenant] if tenant else []
        )
        try:
            found = credential.get_token(f"{resource}/.default", tenant_id=tenant)
        except ClientAuthenticationError as error:
            raise CredentialsError(f"There is no Azure login. {_gist(error)}", LOGIN) from None
        except AzureError as error:
            raise TransientError(f"Azure's login service did not answer: {error}") from None
        self._credential = credential
        return Token(found.token, found.expires_on)

    def _vm_token(self, resource: str) -> Token:
        try:
            found = azure_release.token(azure_release.instance(), f"{resource}/")
        except OSError as error:
            raise TransientError(f"This VM's identity gave no token: {error}.") from None
        return Token(found["access_token"], float(found["expires_on"]))

    def _other_tenant(self) -> str | None:
        """The CLI gives a token for its default subscription's, unless it is told another."""
        chosen = self.subscription()
        for each in _profile():
            if each["id"] == chosen:
                if each.get("environmentName", "AzureCloud") != "AzureCloud":
                    raise ConfigurationError(
                        f"The Azure CLI is set to {each['environmentName']}.",
                        "Only Azure's public cloud is supported: `az cloud set --name AzureCloud`.",
                    )
                return None if each.get("isDefault") else each.get("tenantId")
        return None


def default_location() -> str:
    settings = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error, UnicodeError):
        settings.read(_folder() / "config", encoding="utf-8-sig")
    saved = settings.get("defaults", "location", fallback="")
    try:
        return str(
            parsers.locations(os.environ.get("AZURE_DEFAULTS_LOCATION") or saved or "eastus")
        )
    except ValueError as error:
        raise ConfigurationError(
            f"The Azure CLI's default location {error}.", "Mend it, or pass location."
        ) from None


def _folder() -> Path:
    return Path(os.environ.get("AZURE_CONFIG_DIR") or "~/.azure").expanduser()


def _profile() -> list[Json]:
    try:
        return list(json.loads((_folder() / "azureProfile.json").read_bytes())["subscriptions"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _gist(error: Exception) -> str:
    """The library has a line for each of its many ways to log in."""
    lines = [line.strip() for line in str(error).splitlines()]
    about_cli = (line for line in lines if line.startswith("AzureCliCredential"))
    return next(about_cli, " ".join(lines[:3]))[:500].rstrip(".") + "."
