"""EC2 behind the provider protocol."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence

from dask_vmprovider.abilities import Allowance, Bucket, Finding, Image, Quota
from dask_vmprovider.aws import auth, buckets, capacity, compute, diagnostics, iam
from dask_vmprovider.aws.api import Api
from dask_vmprovider.aws.baking import BakedImages
from dask_vmprovider.aws.catalog import Catalog
from dask_vmprovider.aws.images import DEFAULT_DISK_GB
from dask_vmprovider.aws.launch import Launcher
from dask_vmprovider.aws.leftovers import Leftovers
from dask_vmprovider.aws.lookups import Lookups, firewall_of
from dask_vmprovider.aws.network import nat_advice
from dask_vmprovider.aws.options import EC2Options, check_spot_price
from dask_vmprovider.aws.prices import Prices
from dask_vmprovider.aws.quotas import SMALLER_TYPES, AccountQuotas
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import (
    SCHEDULER,
    VM,
    WORKER,
    ClusterIdentity,
    Group,
    LaunchRequest,
    Offering,
    Price,
    Resource,
    Shape,
)
from dask_vmprovider.placement import picking
from dask_vmprovider.provider import Launched, Site, TaskCredentials
from dask_vmprovider.retry import retrying

logger = logging.getLogger(__name__)


class EC2Provider:
    """Amazon EC2 in one region: a ``Provider`` with all of ``dask_vmprovider.abilities``."""

    def __init__(self, options: EC2Options) -> None:
        self.options = options
        self._api = api = Api(options)
        expected = options.machine_types(SCHEDULER) + options.machine_types(WORKER)
        self._catalog = Catalog(api, expected + SMALLER_TYPES)
        self._lookups = lookups = Lookups(api, options)
        self._launcher = Launcher(api, options, lookups)
        self._prices = Prices(api)
        self._baked = BakedImages(api, self._prices)
        self._leftovers = Leftovers(api, lookups.groups, lookups.roles, self._baked)
        self._quotas = AccountQuotas(api)

    def site(self) -> Site:
        retrying(self._api.keys)
        options, region, profile = self.options, self._api.region, self._api.profile
        named = {"profile": profile} if profile else {}
        if options.detached or options.iam_policies:
            hint = "" if options.iam_policies else "iam_policies"
        elif options.iam_instance_profile or options.launch_template:
            hint = ""
        else:
            hint = "iam_instance_profile or iam_policies"
        return Site(
            description=f"EC2 in {region}" + (f" (profile {profile})" if profile else ""),
            location={"region": region, **named},
            guest={"kind": "ec2", "region": region},
            identity_hint=hint,
            firewall_hint=diagnostics.firewall_hint(options),
        )

    def offerings(self, shape: Shape) -> list[Offering]:
        check_spot_price(shape.max_spot_price)
        reservation = self._reservation(shape)
        implied = (reservation or self._lookups.templates.get()).machine_type
        if implied and shape.machine_types == self.options.default_machine_types:
            shape = dataclasses.replace(shape, machine_types=(implied,))
        found = self._catalog.offerings(shape, list(self._lookups.network().subnets))
        self._check_disks(found, shape)
        return reservation.narrow(found) if reservation else found

    def catalogue(self, shape: Shape) -> list[Offering]:
        check_spot_price(shape.max_spot_price)
        if reservation := self._reservation(shape):
            return self.offerings(
                dataclasses.replace(shape, machine_types=(reservation.machine_type,))
            )
        found = self._catalog.catalogue(shape, list(self._lookups.network().subnets))
        usable = list(filter(self._lookups.images.suits, found))
        # The images that the shape is sure to need.
        arm = "aarch64" if shape.arm else "x86_64"
        self._check_disks(
            [o for o in usable if (o.architecture, bool(o.gpus)) == (arm, bool(shape.gpus))], shape
        )
        return usable

    def fitting(self, shape: Shape) -> list[Offering]:
        """The shape's named machine types, or else the part of the catalogue that meets it."""
        if shape.machine_types:
            return self.offerings(shape)
        return picking.fitting(self.catalogue(shape), shape)

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        self._lookups.prepare(cluster, offerings)

    def admit(self, cluster: ClusterIdentity, computer: str, ranges: Sequence[str]) -> None:
        ports = firewall_of(self.options, cluster).ports
        self._lookups.groups.admit(cluster.id, ports, f"me {computer}", ranges)

    def launch(self, request: LaunchRequest) -> Launched:
        return self._launcher.launch(request)

    def list_vms(self, cluster_id: str | None) -> list[VM]:
        found = compute.describe(self._api, compute.marked(cluster_id))
        self._lookups.roles.notice(found)
        return [self._launcher.named(compute.as_vm(each)) for each in found]

    def delete(self, vms: Sequence[VM]) -> None:
        compute.terminate(self._api, vms)

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        return self._leftovers.find(cluster_id)

    def remove(self, resource: Resource) -> None:
        self._leftovers.remove(resource)

    def removal_command(self, things: Sequence[VM | Resource]) -> str:
        return self._leftovers.command(things)

    def console(self, vm: VM) -> str:
        # Only Nitro machines have live output; the others post theirs when they change state.
        for latest in (True, False):
            try:
                reply = self._api.attempt(
                    "get_console_output", {"InstanceId": vm.id, "Latest": latest}
                )
            except VMProviderError as error:
                logger.debug("No console output for %s: %s", vm, error)
            else:
                if output := reply.get("Output"):
                    return str(output)
        return ""

    def task_credentials(self) -> TaskCredentials:
        self._api.reread_session_token()
        return auth.for_tasks(retrying(self._api.keys), self._api.call)

    def prices(self, offerings: Sequence[Offering], shape: Shape) -> dict[Offering, Price]:
        # The disk follows from the image, and that from these two.
        examples = {(each.architecture, bool(each.gpus)): each for each in offerings}
        disks = {key: self._disk_price(each, shape) for key, each in examples.items()}
        return {
            each: Price(price, disks[each.architecture, bool(each.gpus)])
            for each, price in self._prices.machines(offerings).items()
        }

    def disk_size(self, offering: Offering, shape: Shape) -> int:
        try:
            return int(self._lookups.boot_disk(offering, shape)["VolumeSize"])
        except VMProviderError:  # prepare or launch will say why
            return shape.disk_size or DEFAULT_DISK_GB

    def allowance(self) -> Allowance:
        return self._quotas.allowance([self.options.shape(SCHEDULER), self.options.shape(WORKER)])

    def quota_use(self, offering: Offering, shape: Shape) -> Mapping[str, float]:
        return self._quotas.use(offering, shape)

    def quota_request(self, quota: Quota, wanted: float) -> str:
        return self._quotas.request(quota, wanted)

    def obtainability(
        self, offerings: Sequence[Offering], shape: Shape, count: int
    ) -> Mapping[Offering, float]:
        if shape.spot_policy == "on-demand":  # EC2 has no advice on those
            return {}
        return capacity.spot_scores(self._api, self._lookups.network(), offerings, count)

    def locate_bucket(self, url: str) -> Bucket:
        return buckets.locate(self._api, url)

    def read_price(self, bucket: Bucket, region: str) -> float:
        return buckets.read_price(bucket, region)

    def bucket_advice(self) -> str:
        return "" if self.options.public_ip else nat_advice(self._api, self._lookups.network())

    def stop(self, vms: Sequence[VM]) -> None:
        compute.stop(self._api, vms)

    def start(self, vms: Sequence[VM]) -> None:
        compute.start(self._api, vms)

    def relabel(self, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
        compute.relabel(self._api, vms, labels)

    def check_image_name(self, name: str) -> None:
        self._baked.check_name(name)

    def create_image(self, cluster: ClusterIdentity, vm: VM, name: str) -> None:
        self._baked.create(cluster, vm, name)

    def finish_image(self, cluster: ClusterIdentity) -> Image | None:
        return self._baked.finish(cluster.id)

    def images(self) -> list[Image]:
        return self._baked.all()

    def delete_image(self, image: Image) -> None:
        self._baked.delete(image.id, image.bake)

    def diagnose(self) -> list[Finding]:
        return list(
            diagnostics.Diagnostics(self._api, self.options, self._lookups, self.fitting).findings()
        )

    def console_url(self, cluster_id: str) -> str:
        return diagnostics.console_url(self._api.region, cluster_id)

    def ssh_command(self, vm: VM) -> list[str]:
        return diagnostics.ssh_command(self._api, self.options, vm)

    def use_vm_identity(self) -> None:
        self._api.use_vm_identity()

    def check_control(self, cluster: ClusterIdentity, group: Group, offering: Offering) -> None:
        request = iam.sample_request(cluster, group, offering)
        iam.check_control(self._api, self.options, lambda: self._lookups.arguments(request))

    def _reservation(self, shape: Shape) -> capacity.Reservation | None:
        named = shape.extras.get("reservation")
        return self._lookups.reservation(named) if named else None

    def _check_disks(self, offerings: Sequence[Offering], shape: Shape) -> None:
        """``prepare`` is not told the shape, and a launch is too late."""
        if shape.disk_size or shape.disk_throughput or shape.extras or self.options.launch_template:
            for each in {(o.architecture, bool(o.gpus)): o for o in offerings}.values():
                self._lookups.boot_disk(each, shape)

    def _disk_price(self, offering: Offering, shape: Shape) -> float | None:
        try:
            disk = self._lookups.boot_disk(offering, shape)
        except VMProviderError as error:
            logger.debug("The disk of %s is unknown: %s", offering, error)
            return None
        return self._prices.disk(disk)
