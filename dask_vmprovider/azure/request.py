"""The deployment that creates a batch of VMs, as a pure function."""

from __future__ import annotations

import base64
import functools
import importlib.resources
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from dask_vmprovider.azure import auto_shutdown, iam, names
from dask_vmprovider.azure.iam import Identity
from dask_vmprovider.azure.images import Image
from dask_vmprovider.azure.lookups import Placement
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.boot import cloudinit
from dask_vmprovider.model import SCHEDULER, LaunchRequest

USER = "dask"
COUNT_TAG = "dask-vm-count"
MOST_VMS = 400
"""A template holds 800 resources, and a VM can bring a second one."""
_SCHEMA = "https://schema.management.azure.com/schemas/2019-04-01/deploymentTemplate.json#"
_CUSTOM_DATA = object()


@dataclass(frozen=True)
class Batch:
    request: LaunchRequest
    options: AzureOptions
    placement: Placement
    image: Image
    disk_size: int | None
    disk_type: str
    has_fast_network: bool

    def deployment(self, vm_names: Sequence[str]) -> Json:
        resources = [each for name in vm_names for each in (self._vm(name), *self._guard(name))]
        template = {
            "$schema": _SCHEMA,
            "contentVersion": "1.0.0.0",
            # A secure parameter stays out of the deployment's record.
            "parameters": {"customData": {"type": "securestring"}},
            "resources": _literal(resources),
        }
        return {
            "tags": {**self.request.labels, COUNT_TAG: str(len(vm_names))},
            "properties": {
                "mode": "Incremental",
                "template": template,
                "parameters": {"customData": {"value": self._custom_data()}},
            },
        }

    @property
    def _identity(self) -> Identity | None:
        guard = self.placement.guard
        return (self.request.group.name == SCHEDULER and guard.controller) or guard.identity

    def tags(self, name: str) -> dict[str, str]:
        guard = self.placement.guard
        tags = {**self.options.tags, **self.request.labels, names.VM_TAG: name}
        if self._identity:
            tags[names.IDENTITY_TAG] = self._identity.client_id
        if self.options.ssh_keys:
            tags[names.SSH_TAG] = "true"
        if not guard.deletes_itself:
            tags[names.SHUTDOWN_TAG] = "on" if guard.has_schedule else "off"
        return tags

    def _custom_data(self) -> str:
        text = self.request.user_data
        if self.placement.guard.deletes_itself:
            script = importlib.resources.files("dask_vmprovider.agent.clouds") / "azure_release.py"
            text = cloudinit.with_release(text, script.read_text(encoding="utf-8"))
        return base64.b64encode(text.encode()).decode()

    def _vm(self, name: str) -> Json:
        offering, shape = self.request.offering, self.request.group.shape
        keys = [
            {"path": f"/home/{USER}/.ssh/authorized_keys", "keyData": key}
            for key in self.options.ssh_keys or [_unusable_key()]
        ]
        disk = {
            "createOption": "FromImage",
            "deleteOption": "Delete",
            "diskSizeGB": self.disk_size,
            "managedDisk": {"storageAccountType": self.disk_type},
        }
        properties = {
            **shape.extras.get("extra_vm_options", {}),
            "hardwareProfile": {"vmSize": offering.machine_type},
            "storageProfile": {
                "imageReference": dict(self.image.reference),
                "osDisk": _given(disk),
            },
            "osProfile": {
                "computerName": name,
                "adminUsername": USER,
                "customData": _CUSTOM_DATA,
                "linuxConfiguration": {
                    "disablePasswordAuthentication": True,
                    "ssh": {"publicKeys": keys},
                },
            },
            "networkProfile": {
                "networkApiVersion": "2022-11-01",
                "networkInterfaceConfigurations": [self._card(name)],
            },
            "diagnosticsProfile": {"bootDiagnostics": {"enabled": True}},
        }
        if offering.spot:
            bid = {"maxPrice": shape.max_spot_price or -1}
            properties |= {"priority": "Spot", "evictionPolicy": "Delete", "billingProfile": bid}
        zone, identity = offering.zone.partition("-")[2], self._identity
        body = {
            "location": self.placement.location,
            "zones": [zone] if zone else None,
            "tags": self.tags(name),
            "identity": identity
            and {"type": "UserAssigned", "userAssignedIdentities": {identity.id: {}}},
            "plan": self.image.plan and dict(self.image.plan),
            "properties": properties,
        }
        return _resource(names.VMS, name, _given(body))

    def _card(self, name: str) -> Json:
        place = self.placement
        tags = names.stamped({**self.options.tags, **self.request.labels, names.VM_TAG: name})
        address = {
            "name": name,
            "sku": {"name": "Standard"},
            "tags": tags,
            "properties": {
                "deleteOption": "Delete",
                "publicIPAllocationMethod": "Static",
                "idleTimeoutInMinutes": 30,
            },
        }
        is_public = self.request.group.shape.extras.get("public_ip")
        configuration = {
            "primary": True,
            "subnet": {"id": place.subnet},
            "applicationSecurityGroups": place.application_group
            and [{"id": place.application_group}],
            "publicIPAddressConfiguration": address if is_public else None,
        }
        properties = {
            "primary": True,
            "deleteOption": "Delete",
            "enableAcceleratedNetworking": self.has_fast_network or None,
            "networkSecurityGroup": place.security_group and {"id": place.security_group},
            "ipConfigurations": [{"name": "primary", "properties": _given(configuration)}],
        }
        return {"name": name, "tags": tags, "properties": _given(properties)}

    def _guard(self, name: str) -> list[Json]:
        """Azure adds it once the VM has booted, even if this process has been killed by then."""
        place, guard = self.placement, self.placement.guard
        vm_id = names.path(place.group, names.VMS, name)
        if guard.has_schedule:
            at = time.time() + auto_shutdown.lead(self.options)
            schedule, body = auto_shutdown.schedule(vm_id, place.location, self.tags(name), at)
            return [_resource(names.SCHEDULES, schedule, {**body, "dependsOn": [name]})]
        if guard.role_for_each_vm and guard.identity:
            assignment, properties = iam.assignment(guard.identity, guard.role_for_each_vm, vm_id)
            body = {"scope": f"{names.VMS}/{name}", "dependsOn": [name], "properties": properties}
            return [_resource(names.ASSIGNMENTS, assignment, body)]
        return []


def _resource(kind: str, name: str, body: Json) -> Json:
    return {"type": kind, "apiVersion": names.api_version(kind), "name": name, **body}


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _literal(value: Any) -> Any:
    """A template takes text in square brackets for an expression, unless the first is doubled."""
    if value is _CUSTOM_DATA:
        return "[parameters('customData')]"
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_literal(each) for each in value]
    is_bracketed = isinstance(value, str) and value.startswith("[") and value.endswith("]")
    return f"[{value}" if is_bracketed else value


@functools.cache
def _unusable_key() -> str:
    """Azure insists on a key. Nobody has this one's private half."""
    key = rsa.generate_private_key(65537, 2048).public_key()
    return key.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()
