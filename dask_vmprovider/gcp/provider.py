"""Compute Engine and Cloud TPU behind the ``Provider`` protocol."""

from __future__ import annotations

import functools
import logging
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dask_vmprovider.abilities import Allowance, Bucket, Finding, Image, Quota
from dask_vmprovider.errors import ConfigurationError, PermissionDeniedError, VMProviderError
from dask_vmprovider.firewall import Firewall
from dask_vmprovider.gcp import (
    buckets,
    capacity,
    compute,
    diagnostics,
    disks,
    families,
    iam,
    leftovers,
    names,
    quotas,
)
from dask_vmprovider.gcp.auth import log_in, log_in_as_vm
from dask_vmprovider.gcp.firewall import ALLOW_PRIORITY, network_tags
from dask_vmprovider.gcp.flex_start import launch_queued
from dask_vmprovider.gcp.launch import launch
from dask_vmprovider.gcp.lookups import Project
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.outages import partial_listing
from dask_vmprovider.gcp.request import bulk_insert
from dask_vmprovider.gcp.tpu.catalog import is_slice
from dask_vmprovider.gcp.tpu.launch import launch_slices, node_body
from dask_vmprovider.model import (
    SCHEDULER,
    VM,
    ClusterIdentity,
    Group,
    LaunchRequest,
    Offering,
    Price,
    Resource,
    Shape,
)
from dask_vmprovider.provider import Launched, Site, TaskCredentials

if TYPE_CHECKING:
    from dask_vmprovider.gcp.iap import IdentityAwareProxy

logger = logging.getLogger(__name__)
CONSOLE_BYTES = 64 * 1024


class GCPProvider:
    tunnel_resume_seconds = names.IAP_RESUME_SECONDS

    def __init__(self, options: GCPOptions) -> None:
        self.options = options
        self._opened: Project | None = None
        self._opening = threading.Lock()
        self._preparing = threading.Lock()
        self._is_on_vm = False
        self._networks: set[str] = set()
        self._tags: dict[str, str] = {}

    @property
    def _project(self) -> Project:
        with self._opening:
            if not self._opened:
                login = (log_in_as_vm if self._is_on_vm else log_in)(self.options)
                self._opened = Project(self.options, login)
            return self._opened

    def site(self) -> Site:
        project = self._project
        location = {"projectid": project.id, "zone": ",".join(project.places)}
        if project.host != project.id:
            location["network_projectid"] = project.host
        listing = f"`gcloud compute firewall-rules list --project {project.host}`"
        if self.options.manage_firewall:
            firewall_hint = (
                "Check allow_ingress_from, and look for a firewall policy or a rule with a "
                f"priority of {ALLOW_PRIORITY} or less that denies the port: {listing}."
            )
        else:
            firewall_hint = (
                "With manage_firewall=False a rule of your own must admit this computer to the "
                f"port, and the VMs to each other: see {listing}, and network_tags."
            )
        if self.options.tunnel:
            firewall_hint += f" IAP connects from {names.IAP_RANGE}."
        return Site(
            description=f"Compute Engine project {project.id} ({', '.join(project.places)})",
            location=location,
            guest={"kind": "gce", "project": project.id},
            identity_hint="" if project.options.service_account else "service_account",
            firewall_hint=firewall_hint,
        )

    def offerings(self, shape: Shape) -> list[Offering]:
        return self._project.offerings(shape)

    def catalogue(self, shape: Shape) -> list[Offering]:
        return self._project.catalogue(shape)

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        """The images depend on the shape, so ``offerings`` and ``catalogue`` have found those."""
        project = self._project
        with self._preparing:
            regions = dict.fromkeys(names.region_of(each.zone) for each in offerings)
            networks = sorted({*self._networks, *(project.subnet(r).network for r in regions)})
            if len(networks) > 1:
                raise ConfigurationError(
                    f"The zones' subnets are in different networks: {', '.join(networks)}.",
                    "Name the network, or keep to one region.",
                )
            self._networks.update(networks)
            if self.options.manage_firewall and networks and cluster.id not in self._tags:
                find = project.rules.tag if self._is_on_vm else project.rules.ensure
                self._tags[cluster.id] = find(Firewall.of(self.options, cluster), networks[0])
        for offering in offerings:
            if is_slice(offering.machine_type):
                project.slices.expect(cluster.id, offering.zone)
        project.slices.trust(cluster.id)

    def admit(self, cluster: ClusterIdentity, computer: str, ranges: Sequence[str]) -> None:
        self._project.rules.admit(Firewall.of(self.options, cluster), computer, ranges)

    def open_tunnel(self, vm: VM, port: int, timeout: float) -> socket.socket:
        return self._iap.open(vm.zone, vm.name, port, timeout)

    def check_tunnel(self, port: int) -> str:
        return self._iap.check(self._project.catalog.zones[0], port)

    @functools.cached_property
    def _iap(self) -> IdentityAwareProxy:
        from dask_vmprovider.gcp.iap import IdentityAwareProxy

        return IdentityAwareProxy(lambda: self._project.api, self.options.route.proxy)

    def launch(self, request: LaunchRequest) -> Launched:
        project, offering = self._project, request.offering
        # Free after the first time, and no VM is ever made without its firewall.
        self.prepare(request.cluster, [offering])
        tag = self._tags.get(request.cluster.id)
        ours = network_tags(tag, request.group.name) if tag else []
        tags = list(dict.fromkeys([*ours, *self.options.network_tags]))
        subnet = project.subnet(names.region_of(offering.zone))
        if is_slice(offering.machine_type):
            named = request.group.shape.extras.get("tpu_runtime")
            runtime = project.tpu_runtime(offering.zone, offering.machine_type, named)
            node = node_body(request, project.options, runtime, subnet, tags)
            return launch_slices(project.api, project.slices, request, node)
        shape = project.template.shape(request.group.shape)
        request = replace(request, group=replace(request.group, shape=shape))
        disk = project.images.boot_disk(offering, shape)
        rest = project.template.rest()
        reservation = project.reservation(shape)
        affinity = reservation.affinity if reservation else None
        wanted = bulk_insert(request, project.options, disk, subnet, tags, rest, affinity)
        if "flex_start" in shape.extras:
            return launch_queued(project.api, project.inventory, request, wanted)
        launched = launch(project.api, project.inventory, request, wanted)
        if tag and launched.vms and request.group.name == SCHEDULER:
            try:
                project.rules.restore(Firewall.of(self.options, request.cluster), subnet.network)
            except VMProviderError as error:  # the VM exists, so the caller must hear of it
                logger.warning("The firewall rules could not be checked again. %s", error)
        return launched

    def list_vms(self, cluster_id: str | None) -> list[VM]:
        project = self._project
        instances, missing = project.inventory.instances(cluster_id)
        slices, missing_tpus = project.slices.with_tags(cluster_id)
        vms = project.deletions.mark(instances) + [vm for vm, _ in slices]
        if missing or missing_tpus:
            error = partial_listing(missing | missing_tpus)
            error.vms = vms
            raise error
        return vms

    def delete(self, vms: Sequence[VM]) -> None:
        for vm in vms:
            if is_slice(vm.machine_type):
                self._project.slices.expect(vm.cluster_id, vm.zone)
            else:
                self._project.outages.note(vm.cluster_id, vm.zone, ends=vm.group == SCHEDULER)
            if vm.group == SCHEDULER:  # the end: another process may have added slices
                self._project.slices.survey_next(vm.cluster_id)
        try:
            if plain := [vm for vm in vms if not is_slice(vm.machine_type)]:
                self._project.deletions.delete(plain)
        finally:
            if slices := [vm for vm in vms if is_slice(vm.machine_type)]:
                self._project.slices.delete(slices)

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        found = leftovers.disks(self._project, cluster_id)
        if self._is_on_vm:
            return found
        found += self._project.baked.leftovers(cluster_id)
        return found + leftovers.rules(self._project, cluster_id)

    def remove(self, resource: Resource) -> None:
        leftovers.remove(self._project, resource)

    def removal_command(self, things: Sequence[VM | Resource]) -> str:
        return leftovers.removal_command(self._project, things)

    def console(self, vm: VM) -> str:
        if is_slice(vm.machine_type):
            return ""
        where = {"zone": vm.zone, "instance": vm.name, "start": -CONSOLE_BYTES}
        try:
            api = self._project.api
            # Not retried: a stopped VM is "not ready" for good, and an error is waiting on this.
            reply = api.send(api.request("instances.getSerialPortOutput", **where))
        except VMProviderError as error:
            logger.debug("No console for %s: %s", vm, error)
            return ""
        return str(reply.get("contents", ""))

    def task_credentials(self) -> TaskCredentials:
        token, expires = self._project.api.fresh_token()
        secret = {"token": token, "expires": expires, "project": self._project.id}
        return TaskCredentials(secret, expires)

    def prices(self, offerings: Sequence[Offering], shape: Shape) -> dict[Offering, Price]:
        prices = self._project.prices
        named = disks.boot_type(self._project.template.shape(shape))
        sizes: dict[tuple[str, bool, bool], int | None] = {}

        def disk(offering: Offering) -> float | None:
            if is_slice(offering.machine_type):
                return 0.0
            kind = (
                offering.architecture,
                bool(offering.gpus),
                families.has_tpus(offering.machine_type),
            )
            if kind not in sizes:
                try:
                    sizes[kind] = self.disk_size(offering, shape)
                except VMProviderError:  # an image that is missing is not looked for again
                    sizes[kind] = None
            disk_type = named or families.billed_disk_type(offering.machine_type)
            size = sizes[kind]
            return size and prices.disk(offering.zone, disk_type, size, shape.disk_throughput)

        is_flex = "flex_start" in shape.extras
        return {each: Price(prices.machine(each, is_flex), disk(each)) for each in offerings}

    def disk_size(self, offering: Offering, shape: Shape) -> int:
        if is_slice(offering.machine_type):
            return 0  # the chips' price covers the hosts' disks
        project = self._project
        return project.images.boot_disk(offering, project.template.shape(shape)).gigabytes

    def allowance(self) -> Allowance:
        try:
            found = self._project.quotas.read()
        except VMProviderError as error:
            logger.debug("The quotas could not be read: %s", error)
            return Allowance()
        if self.options.instance_template:  # what looks like a default may be the template's
            return Allowance(found)
        family = "n2" if self.options.on_host_maintenance == "TERMINATE" else "e2"
        sizes = () if self.options.source_image else (30,)  # another image may be larger
        return Allowance(found, smaller_types=(f"{family}-standard-2",), smaller_disks=sizes)

    def quota_use(self, offering: Offering, shape: Shape) -> Mapping[str, float]:
        return self._project.quota_use(offering, shape)

    def quota_request(self, quota: Quota, wanted: float) -> str:
        return quotas.request_command(self._project.id, quota, wanted)

    def obtainability(
        self, offerings: Sequence[Offering], shape: Shape, count: int
    ) -> Mapping[Offering, float]:
        return capacity.obtainability(self._project.api, offerings, shape, count)

    def locate_bucket(self, url: str) -> Bucket:
        project = self._project
        return buckets.locate(project.api, url, names.region_of(project.places[0]))

    def read_price(self, bucket: Bucket, region: str) -> float:
        return buckets.read_price(bucket, region)

    def bucket_advice(self) -> str:
        return ""  # traffic to Google's own APIs does not pass Cloud NAT

    def stop(self, vms: Sequence[VM]) -> None:
        compute.stop(self._project.api, vms)

    def start(self, vms: Sequence[VM]) -> None:
        compute.start(self._project.api, vms)

    def relabel(self, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
        compute.relabel(self._project.api, vms, labels)

    def use_vm_identity(self) -> None:
        with self._opening:
            self._is_on_vm, self._opened = True, None

    def check_control(self, cluster: ClusterIdentity, group: Group, offering: Offering) -> None:
        project = self._project
        shape = replace(group.shape, machine_types=(offering.machine_type,))
        if lacking := iam.missing(project, shape, firewall=False):
            raise PermissionDeniedError(
                f"The service account {project.options.service_account} lacks "
                f"{', '.join(lacking)}, so it cannot run the group {group.name!r}.",
                "Give it roles/compute.instanceAdmin.v1 in the project (and roles/tpu.admin for "
                "TPU slices), and roles/iam.serviceAccountUser on itself.",
            )

    def check_image_name(self, name: str) -> None:
        if lacking := iam.missing_to_bake(self._project):
            raise PermissionDeniedError(
                f"The credentials lack {', '.join(lacking)}.",
                "Ask for roles/compute.instanceAdmin.v1, which has them.",
            )
        self._project.baked.check_name(name)

    def create_image(self, cluster: ClusterIdentity, vm: VM, name: str) -> None:
        self._project.baked.create(cluster, vm, name)

    def finish_image(self, cluster: ClusterIdentity) -> Image | None:
        return self._project.baked.finish(cluster.id)

    def images(self) -> list[Image]:
        return self._project.baked.all()

    def delete_image(self, image: Image) -> None:
        self._project.baked.delete(image.name)

    def diagnose(self) -> list[Finding]:
        return diagnostics.diagnose(lambda: self._project)

    def console_url(self, cluster_id: str) -> str:
        return diagnostics.console_url(self._project, cluster_id)

    def ssh_command(self, vm: VM) -> list[str]:
        return diagnostics.ssh_command(self._project, vm)
