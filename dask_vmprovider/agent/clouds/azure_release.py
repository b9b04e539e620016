"""Deletes this VM with its own identity, since Azure bills in full for one that is powered off.

It is also in the custom data, for systemd to run when no agent can, so it imports nothing of ours.
"""

from __future__ import annotations

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

MANAGEMENT = "https://management.azure.com"
COMPUTE_VERSION, GROUPS_VERSION = "2026-04-01", "2025-04-01"
IDENTITY_TAG = "dask-vm-identity"
"""The client id of the identity to use, since a policy may give the VM others."""
SHUTDOWN_TAG = "dask-vm-auto-shutdown"
"""On a VM that may not delete itself: "on" if Azure is to deallocate it, or else "off"."""
PATIENCE = 1800
"""A new role can take ten minutes to work, and giving up saves nothing."""


class Instance(NamedTuple):
    id: str
    name: str
    tags: dict[str, str]


def endpoint() -> str:
    return (os.environ.get("DASK_VM_AZURE_URL") or MANAGEMENT).rstrip("/")


def metadata(path: str, timeout: float = 5) -> Any:
    """Raises ``OSError``. http.client uses no proxy."""
    root = os.environ.get("AZURE_POD_IDENTITY_AUTHORITY_HOST") or "http://169.254.169.254"
    connection = http.client.HTTPConnection(urlsplit(root).netloc, timeout=timeout)
    try:
        connection.request("GET", f"/metadata/{path}", headers={"Metadata": "true"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise OSError(f"The metadata service answered {reply.status}")
        return json.loads(reply.read())
    except (http.client.HTTPException, ValueError) as error:
        raise OSError("The metadata service gave a broken reply") from error
    finally:
        connection.close()


def instance() -> Instance:
    found = metadata("instance/compute?api-version=2021-02-01")
    tags = {tag["name"].lower(): tag["value"] for tag in found["tagsList"]}
    return Instance(found["resourceId"], found["name"], tags)


def token(vm: Instance, resource: str = MANAGEMENT + "/") -> dict[str, str]:
    query = {"api-version": "2018-02-01", "resource": resource, "client_id": vm.tags[IDENTITY_TAG]}
    return dict(metadata(f"identity/oauth2/token?{urlencode(query)}", 30))


def release(patience: float = PATIENCE) -> None:
    deadline, pause, said = time.monotonic() + patience, 0.5, ""
    while True:
        try:
            return _release()
        except (OSError, http.client.HTTPException) as error:
            if str(error) != said:
                said = str(error)
                print(f"dask-vm: this VM cannot delete itself yet: {said}", flush=True)
        if time.monotonic() > deadline:
            return None
        time.sleep(pause)
        pause = min(pause * 1.5, 15)


def _release() -> None:
    vm = instance()
    if SHUTDOWN_TAG in vm.tags or IDENTITY_TAG not in vm.tags:
        return
    headers = {"Authorization": f"Bearer {token(vm)['access_token']}"}

    def refusal(method: str, target: str) -> str:
        request = urllib.request.Request(endpoint() + target, headers=headers, method=method)
        try:
            urllib.request.urlopen(request, timeout=30).close()
        except urllib.error.HTTPError as error:
            with error:
                return "" if error.code == 404 else f"{error.code} {error.read(400)!r}"
        return ""

    group = "/".join(vm.id.split("/")[:5])
    is_own = f"/dask-vm-{vm.tags.get('dask-vm-cluster')}-" in group.lower()
    if is_own and vm.tags.get("dask-vm-group") == "scheduler":
        # With it go the network, and any worker that is too broken to delete itself.
        force = "forceDeletionTypes=Microsoft.Compute/virtualMachines"
        refusal("DELETE", f"{group}?api-version={GROUPS_VERSION}&{force}")
    why = refusal("DELETE", f"{vm.id}?api-version={COMPUTE_VERSION}&forceDeletion=true")
    if "LinkedAuthorizationFailed" in why or "ScopeLocked" in why:
        why = refusal("POST", f"{vm.id}/deallocate?api-version={COMPUTE_VERSION}")
    if why:
        raise OSError(why)


if __name__ == "__main__":
    release()
