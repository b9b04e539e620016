"""Azure behind the provider protocol."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from dask_vmprovider.abilities import Allowance, Bucket, Finding, Quota
from dask_vmprovider.azure import auth, auto_shutdown, buckets, compute, diagnostics, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.images import DEFAULT_DISK_GB
from dask_vmprovider.azure.launch import Launcher
from dask_vmprovider.azure.leftovers import Leftovers
from dask_vmprovider.azure.lookups import Lookups
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.azure.prices import Prices, billed_gb
from dask_vmprovider.azure.quotas import Quotas
from dask_vmprovider.errors import PermissionDeniedError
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
    VMState,
)
from dask_vmprovider.placement import picking
from dask_vmprovider.provider import Launched, Site, TaskCredentials


class AzureProvider:
    """Azure in one region of one subscription. It cannot bake images, and has no tunnel."""

    def __init__(self, options: AzureOptions) -> None:
        self.options = options
        self._api = api = Api(options.subscription_id)
        self._lookups = lookups = Lookups(api, options)
        self._groups = lookups.groups
        self._launcher = Launcher(api, options, lookups)
        self._leftovers = Leftovers(api, lookups.groups)
        self._prices = Prices(api, lookups.groups.location)
        self._quotas = Quotas(api, lookups.catalog, lookups.groups.location)

    def site(self) -> Site:
        self._api.login.token()
        subscription, location = self._api.subscription_id, self._groups.location()
        group = self.options.resource_group
        within = f"resource group {group}" if group else f"subscription {subscription}"
        named = {"resource_group": group} if group else {}
        return Site(
            description=f"Azure in {location} ({within})",
            location={"subscription_id": subscription, "location": location, **named},
            guest={"kind": "azure"},
            identity_hint="" if self.options.managed_identity else "managed_identity",
            firewall_hint=diagnostics.firewall_hint(self.options),
        )

    def offerings(self, shape: Shape) -> list[Offering]:
        found = self._lookups.catalog.offerings(shape)
        for each in found:  # `prepare` is not told the shape, and a launch is too late
            self._lookups.images.disk_size(each, shape)
        return found

    def catalogue(self, shape: Shape) -> list[Offering]:
        found = self._lookups.catalog.catalogue(shape)
        for each in [each for each in found if bool(each.gpus) == bool(shape.gpus)][:1]:
            self._lookups.images.disk_size(each, shape)
        return found

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        self._lookups.prepare(cluster, offerings)

    def admit(self, cluster: ClusterIdentity, computer: str, ranges: Sequence[str]) -> None:
        self._lookups.security_groups.admit(cluster, computer, ranges)

    def launch(self, request: LaunchRequest) -> Launched:
        return self._launcher.launch(request)

    def list_vms(self, cluster_id: str | None) -> list[VM]:
        if self._api.login.is_vm_identity and cluster_id:
            return compute.list_vms(self._api, self._groups.of(cluster_id), cluster_id)
        if cluster_id and not self._groups.named:
            # Its own group is quicker to list and never lags, but it may be somewhere else.
            with contextlib.suppress(PermissionDeniedError):
                found = compute.list_vms(self._api, self._groups.of(cluster_id), cluster_id)
                is_here = cluster_id in self._lookups.placements
                if is_here or any(vm.state is not VMState.DELETING for vm in found):
                    return found
        return compute.list_vms(self._api, self._groups.scope, cluster_id)

    def delete(self, vms: Sequence[VM]) -> None:
        for vm in vms if self._api.login.is_vm_identity else ():
            # A controller that deletes its own VM can remove nothing afterwards.
            if vm.group == SCHEDULER and names.is_own_group(names.group_of(vm.id), vm.cluster_id):
                self._api.delete(names.group_of(vm.id), forceDeletionTypes=names.VMS)
        compute.delete(self._api, vms)

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        return self._leftovers.find(cluster_id)

    def remove(self, resource: Resource) -> None:
        self._leftovers.remove(resource)

    def removal_command(self, things: Sequence[VM | Resource]) -> str:
        return self._leftovers.command(things)

    def console(self, vm: VM) -> str:
        return compute.console(self._api, vm)

    def task_credentials(self) -> TaskCredentials:
        token = self._api.login.fresh_token(auth.STORAGE)
        return TaskCredentials({"token": token.secret, "expires": token.expires}, token.expires)

    def prices(self, offerings: Sequence[Offering], shape: Shape) -> dict[Offering, Price]:
        self._lookups.catalog.load()
        kinds = {each: self._lookups.images.disk_type(each, shape) for each in offerings}
        is_known = shape.disk_size or self._lookups.images.is_default
        disks = {
            kind: self._prices.disk(kind, shape.disk_size or DEFAULT_DISK_GB) if is_known else None
            for kind in set(kinds.values())
        }
        return {
            each: Price(price, disks[kinds[each]])
            for each, price in self._prices.machines(offerings).items()
        }

    def disk_size(self, offering: Offering, shape: Shape) -> int:
        return billed_gb(shape.disk_size or DEFAULT_DISK_GB)

    def allowance(self) -> Allowance:
        return self._quotas.allowance()

    def quota_use(self, offering: Offering, shape: Shape) -> Mapping[str, float]:
        return self._quotas.use(offering, shape)

    def quota_request(self, quota: Quota, wanted: float) -> str:
        return self._quotas.request(quota, wanted)

    def locate_bucket(self, url: str) -> Bucket:
        return buckets.locate(self._api, url)

    def read_price(self, bucket: Bucket, region: str) -> float:
        return buckets.read_price(bucket, region)

    def bucket_advice(self) -> str:
        return ""

    def stop(self, vms: Sequence[VM]) -> None:
        compute.deallocate(self._api, vms)

    def start(self, vms: Sequence[VM]) -> None:
        self.postpone_shutdown(vms)  # by now, its time of day may be at hand
        compute.start(self._api, vms)

    def relabel(self, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
        compute.relabel(self._api, vms, labels)

    def postpone_shutdown(self, vms: Sequence[VM]) -> float | None:
        return auto_shutdown.postpone(self._api, self.options, vms)

    def diagnose(self) -> list[Finding]:
        def candidates(shape: Shape) -> list[Offering]:
            if shape.machine_types:
                return self.offerings(shape)
            return picking.fitting(self.catalogue(shape), shape)

        checks = diagnostics.Diagnostics(
            self._api, self.options, self._lookups, self._quotas, candidates
        )
        return list(checks.findings())

    def console_url(self, cluster_id: str) -> str:
        return diagnostics.console_url(self._groups.of(cluster_id))

    def ssh_command(self, vm: VM) -> list[str]:
        return diagnostics.ssh_command(self.options, vm, self.list_vms(vm.cluster_id))

    def use_vm_identity(self) -> None:
        self._api.login.is_vm_identity = True

    def check_control(self, cluster: ClusterIdentity, group: Group, offering: Offering) -> None:
        self._lookups.guards.await_control(cluster)
