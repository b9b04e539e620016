"""Keeps a run away from real clouds, and from the user's own settings and records."""

import os
import runpy
import urllib.request
from pathlib import Path

from tests.clouds.base import OFFLINE
from tests.clouds.guests import GUARD

_USERS_OWN = (
    "AWS_",
    "AZURE_",
    "IDENTITY_",
    "MSI_",
    "CLOUDSDK_",
    "GOOGLE_",
    "GCLOUD_",
    "GCE_",
    "DASK_",
)
_NO_PROXY = {f"DASK_VMPROVIDER__{section}__PROXY": "false" for section in ("EC2", "GCP", "AZURE")}


def install_guard():
    runpy.run_path(os.path.join(GUARD, "sitecustomize.py"))


def isolated(environ, folder):
    """``environ`` with dummy credentials and dead loopback endpoints, for a cloud's to go over."""
    folder = Path(folder)
    (folder / "breaches").touch()
    kept = {k: v for k, v in environ.items() if not k.startswith(_USERS_OWN)}
    return {
        **kept,
        **OFFLINE,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_CONFIG_FILE": str(folder / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "AZURE_CONFIG_DIR": str(folder / "azure"),
        "AZURE_AUTHORITY_HOST": "https://127.0.0.1:1",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": "http://127.0.0.1:1",
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
        "DASK_VM_AZURE_URL": "http://127.0.0.1:1",
        "DASK_VM_AZURE_PRICES_URL": "http://127.0.0.1:1",
        "CLOUDSDK_CONFIG": str(folder / "gcloud"),
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": "http://127.0.0.1:1/compute/v1/",
        **{
            f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}": "http://127.0.0.1:1/"
            for api in ("TPU", "CLOUDBILLING", "CLOUDRESOURCEMANAGER", "IAM")
        },
        "DASK_CONFIG": str(folder / "dask"),
        "DASK_VM_CHECKIP_URL": "http://127.0.0.1:1",
        "DASK_VM_IAP_URL": "wss://127.0.0.1:1/v4",
        # A proxy that is there for the package index must not move every cluster to port 443.
        **(_NO_PROXY if urllib.request.getproxies().keys() & {"https", "all"} else {}),
        "DASK_VM_HOME": environ.get("DASK_VM_HOME", str(folder / "state")),
        "PYTHONPATH": os.pathsep.join(filter(None, [GUARD, environ.get("PYTHONPATH")])),
        "TEST_GUARD_LOG": str(folder / "breaches"),
    }


def breaches(folder):
    return (Path(folder) / "breaches").read_text().splitlines()


def share_package_cache(environ):
    """Guests have homes of their own, so each would download every package again."""
    environ.setdefault("UV_CACHE_DIR", str(Path.home() / ".cache" / "uv"))
