"""Instance templates.

The service would let a request replace a template's disks, metadata and interfaces whole, and
ours names them all. So the template is read here, and fills in what the options leave open.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.gcp import names, overrides
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.model import Shape


class Template:
    """With no ``instance_template``, an empty one."""

    def __init__(self, api: Api, options: GCPOptions) -> None:
        self._default_types = options.default_machine_types
        self._fields = _fetch(api, options.instance_template) if options.instance_template else {}
        self._disk = (self._fields.get("disks") or [{}])[0].get("initializeParams", {})
        scheduling = self._fields.get("scheduling", {})
        is_spot = scheduling.get("preemptible") or scheduling.get("provisioningModel") == "SPOT"
        if is_spot and options.spot_policy == "on-demand":
            raise ConfigurationError(
                "The instance template is for spot VMs, but the workers are on demand.",
                "Add spot=True, or use another template.",
            )
        items = self._fields.get("metadata", {}).get("items", ())
        for key in {item["key"] for item in items} & {*overrides.BOOT_KEYS}:
            raise ConfigurationError(
                f"The instance template sets {key}, which the cluster needs for its own boot.",
                "Use a template without it, and move its commands to extra_bootstrap.",
            )

    def options(self, options: GCPOptions) -> GCPOptions:
        """With the template's network and identity, where the options name none."""
        filled: dict[str, Any] = {}
        interface = (self._fields.get("networkInterfaces") or [{}])[0]
        if interface and not (options.network or options.subnetwork):
            filled |= {
                key: names.path_of(interface[key])
                for key in ("network", "subnetwork")
                if key in interface
            }
        if interface and not interface.get("accessConfigs") and options.public_ip:
            raise ConfigurationError(
                "The instance template gives no public address, but public_ip is true.",
                "Pass public_ip=False, or use another template.",
            )
        if not options.service_account:
            for account in self._fields.get("serviceAccounts", ()):
                filled["service_account"] = account["email"]
                scopes = options.instance_scopes or account.get("scopes", ())
                filled["instance_scopes"] = tuple(scopes)
            if options.instance_scopes:
                filled.setdefault("service_account", "default")
        return dataclasses.replace(options, **filled) if filled else options

    def shape(self, shape: Shape) -> Shape:
        """With the template's machine and boot disk, where the shape names none."""
        if not self._fields:
            return shape
        if shape.machine_types == self._default_types and "machineType" in self._fields:
            shape = dataclasses.replace(shape, machine_types=(self._fields["machineType"],))
            for cards in self._fields.get("guestAccelerators", ()):
                count, kind = cards["acceleratorCount"], cards["acceleratorType"]
                shape = dataclasses.replace(shape, gpus=count, gpu_type=kind)
        disk = {"source_image": "sourceImage", "disk_type": "diskType"}
        extras = {ours: names.path_of(self._disk[k]) for ours, k in disk.items() if k in self._disk}
        size = shape.disk_size or int(self._disk.get("diskSizeGb", 0)) or None
        return dataclasses.replace(shape, disk_size=size, extras={**extras, **shape.extras})

    def rest(self) -> Json:
        """The fields that neither the options nor a shape carry."""
        decided = [*overrides.MARKET_FIELDS, *overrides.LIFETIME_FIELDS]
        decided += ("onHostMaintenance", "automaticRestart", "preemptionNoticeDuration")
        taken_out = {
            **dict.fromkeys(("guestAccelerators", "serviceAccounts")),
            "scheduling": dict.fromkeys(decided),
            "metadata": {"fingerprint": None},
            "tags": {"fingerprint": None},
            "networkInterfaces": [{"accessConfigs": None}],
        }
        present = {key: each for key, each in taken_out.items() if key in self._fields}
        rest: Json = overrides.merge(self._fields, present)
        return rest


def _fetch(api: Api, path: str) -> Json:
    where = {
        "project": names.part(path, "projects") or api.project,
        "instanceTemplate": names.last(path),
    }
    try:
        if region := names.part(path, "regions"):
            found = api.call("regionInstanceTemplates.get", region=region, **where)
        else:
            found = api.call("instanceTemplates.get", **where)
    except NotFoundError as error:
        raise ConfigurationError(
            f"There is no instance template {path!r}. {error.cause}",
            "`gcloud compute instance-templates list --uri` shows them. Give a regional one's URL.",
        ) from error
    return dict(found.get("properties", {}))
