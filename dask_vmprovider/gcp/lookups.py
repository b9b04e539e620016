"""The parts of the provider that need credentials, and what they have looked up."""

from __future__ import annotations

import dataclasses
import functools

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.gcp import disks, families, gpus, names, overrides
from dask_vmprovider.gcp.api import Api, schemas
from dask_vmprovider.gcp.auth import Login
from dask_vmprovider.gcp.baking import BakedImages
from dask_vmprovider.gcp.capacity import Reservation, find_reservation
from dask_vmprovider.gcp.catalog import Catalog, places
from dask_vmprovider.gcp.compute import Deletions, Inventory
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.firewall import Rules
from dask_vmprovider.gcp.images import DEFAULT_DISK_GB, Images
from dask_vmprovider.gcp.network import Subnet, find_subnet
from dask_vmprovider.gcp.options import GCPOptions, check_shape, objection
from dask_vmprovider.gcp.outages import Outages
from dask_vmprovider.gcp.prices import Prices
from dask_vmprovider.gcp.quotas import ProjectQuotas
from dask_vmprovider.gcp.template import Template
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.gcp.tpu.compute import Slices
from dask_vmprovider.gcp.tpu.launch import find_runtime, slice_offerings
from dask_vmprovider.model import Offering, Shape


class Project:
    def __init__(self, options: GCPOptions, login: Login) -> None:
        self.api = Api(login)
        self.id = self.api.project
        self.template = Template(self.api, options)
        self.options = options = self.template.options(options)
        self.host = options.host_project or self.id
        self.places = places(options)
        self.catalog = Catalog(self.api, self.places)
        self.images = Images(self.api)
        self.prices = Prices(self.api)
        self.baked = BakedImages(self.api, self.prices)
        self.quotas = ProjectQuotas(self.api, self.places)
        self.rules = Rules(self.api, self.host, options.extra_ports)
        self.outages = Outages(self.places)
        self.inventory = Inventory(self.api, self.outages, lambda: self.catalog.zones)
        self.deletions = Deletions(self.api, self.inventory)
        self.slices = Slices(self.api, self.places, lambda: self.catalog.zones)
        self.tpu_runtime = functools.cache(functools.partial(find_runtime, self.api))
        self.subnet = functools.cache(self._find_subnet)
        self._reservations = functools.cache(self._find_reservation)

    def reservation(self, shape: Shape) -> Reservation | None:
        named = shape.extras.get("reservation")
        return self._reservations(named) if named else None

    def offerings(self, shape: Shape) -> list[Offering]:
        if reservation := self.reservation(shape):
            is_default = shape.machine_types in ((), self.options.default_machine_types)
            return reservation.narrow(self._named(reservation.shape(shape, is_default)))
        return self._named(shape)

    def _named(self, shape: Shape) -> list[Offering]:
        shape = self.template.shape(shape)
        check_shape(self.options, shape)
        gpus.check(shape)
        found = []
        for name in shape.machine_types:
            if tpu_catalog.is_slice(name):
                found += slice_offerings(self.api, self.catalog.zones, name)
                self.tpu_runtime(found[-1].zone, name, shape.extras.get("tpu_runtime"))
            else:
                found += self.catalog.offerings(name, shape)
                self.images.boot_disk(found[-1], shape)
        return self._placed(found, shape)

    def catalogue(self, shape: Shape) -> list[Offering]:
        if self.reservation(shape):
            return self.offerings(shape)
        shape = self.template.shape(shape)
        check_shape(self.options, shape)
        gpus.check(shape)
        # `prepare` is not told the shape, so an image or a disk that cannot work must show now.
        typical = Offering("", "a machine of this shape", "x86_64", 0, 0, gpus=shape.gpus)
        if shape.arm:
            typical = dataclasses.replace(typical, architecture="aarch64")
        self.images.boot_disk(typical, shape)
        sold = self.catalog.everything(shape)
        gpus.check_market(sold, shape)
        found = [
            each
            for each in sold
            if not objection(self.options, each.machine_type, each.gpus, shape)
            if each.architecture == typical.architecture or "source_image" not in shape.extras
        ]
        return self._placed(gpus.with_default_model(found, shape), shape)

    def quota_use(self, offering: Offering, shape: Shape) -> dict[str, float]:
        if tpu_catalog.is_slice(offering.machine_type):
            return {}  # the TPU API has quotas of its own, which it does not report
        shape = self.template.shape(shape)
        disk = disks.boot_type(shape) or families.billed_disk_type(offering.machine_type)
        size = shape.disk_size or DEFAULT_DISK_GB
        if "flex_start" in shape.extras:  # it draws on the quota of spot VMs
            offering = dataclasses.replace(offering, spot=True)
        if "reservation" in shape.extras:  # which has taken its share of these already
            offering = dataclasses.replace(offering, cpus=0, gpus=0, local_ssd=0)
        return self.quotas.use(offering, disk, size, self.options.public_ip)

    def _find_reservation(self, path: str) -> Reservation:
        return find_reservation(self.api, self.catalog.zones, path)

    def _find_subnet(self, region: str) -> Subnet:
        return find_subnet(self.api, self.options, region)

    def _placed(self, offerings: list[Offering], shape: Shape) -> list[Offering]:
        """Those where the shape's placement policy is, once its raw fields have been checked."""
        offerings = [disks.with_local_ssd(each, shape) for each in offerings]
        if fields := shape.extras.get("instance_overrides"):
            schema = {"$ref": "InstanceProperties"}
            if unknown := list(overrides.unknown_fields(fields, schema, schemas())):
                raise ConfigurationError(
                    f"instance_overrides has unknown fields: {', '.join(unknown)}.",
                    "Spell them as in the REST reference of InstanceProperties. For a new field, "
                    "upgrade google-api-python-client.",
                )
        if not (policy := shape.extras.get("placement_policy")):
            return offerings
        regions = {names.region_of(each.zone) for each in offerings}
        having = {region for region in regions if self._has_policy(region, policy)}
        if not having:
            raise ConfigurationError(
                f"There is no placement policy {policy!r} in {', '.join(sorted(regions))}.",
                f"Run `gcloud compute resource-policies create group-placement "
                f"{names.last(policy)} --collocation collocated --region REGION`.",
            )
        return [each for each in offerings if names.region_of(each.zone) in having]

    def _has_policy(self, region: str, policy: str) -> bool:
        if names.part(policy, "regions") not in (None, region):
            return False
        if names.part(policy, "projects") not in (None, self.id):
            return False
        try:
            self.api.call("resourcePolicies.get", region=region, resourcePolicy=names.last(policy))
        except NotFoundError:
            return False
        return True
