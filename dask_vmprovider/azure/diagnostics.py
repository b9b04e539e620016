"""Help for people: what is wrong with a subscription, and the ways to a VM."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from dask_vmprovider.abilities import Finding, run_check
from dask_vmprovider.azure import iam, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.firewall import firewall_of
from dask_vmprovider.azure.guards import BETTER
from dask_vmprovider.azure.lookups import Lookups
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.azure.quotas import Quotas
from dask_vmprovider.azure.request import USER
from dask_vmprovider.errors import ConfigurationError, PermissionDeniedError, QuotaError
from dask_vmprovider.model import SCHEDULER, VM, ClusterIdentity, Offering, Shape

SSH_PORT = 22


class Diagnostics:
    def __init__(
        self,
        api: Api,
        options: AzureOptions,
        lookups: Lookups,
        quotas: Quotas,
        candidates: Callable[[Shape], list[Offering]],
    ) -> None:
        self._api = api
        self._options = options
        self._lookups = lookups
        self._quotas = quotas
        self._candidates = candidates
        self._shapes = options.shape(SCHEDULER), options.worker_group().shape
        self._chosen: list[Offering] = []
        """The scheduler's offering and the workers', once they are found."""

    def findings(self) -> Iterator[Finding]:
        for check, step in (("credentials", self._credentials), ("API", self._reaches_azure)):
            yield (finding := run_check(check, step))
            if not finding.passed:
                return
        yield run_check("network", self._network)
        yield run_check("machines", self._machines)
        yield run_check("permissions", self._permissions)
        yield run_check("ending", self._ending)
        if self._chosen:
            yield run_check("quota", self._quota)

    def _credentials(self) -> str:
        self._api.login.token()
        return f"Logged in to the subscription {self._api.subscription_id}."

    def _reaches_azure(self) -> str:
        self._lookups.catalog.sizes()
        self._api.existing(names.path(self._lookups.groups.scope, names.VMS))
        return f"Azure answers for {self._lookups.groups.location()}."

    def _network(self) -> str:
        self._lookups.named_security_group()
        subnet = self._lookups.networks.named_subnet()
        return f"The VMs join {subnet}." if subnet else "A virtual network will be made."

    def _machines(self) -> str:
        self._chosen = [self._candidates(shape)[0] for shape in self._shapes]
        image = self._lookups.images.suited_to(self._chosen[1])
        return f"{self._chosen[1]} is sold, and boots {image}."

    def _permissions(self) -> str:
        options, needed = self._options, [*iam.RUN_VMS]
        if not options.resource_group:
            needed += [f"{names.GROUPS}/write", f"{names.GROUPS}/delete"]
        if not (options.vnet or options.subnet):
            needed.append(f"{names.NETWORKS}/write")
        if options.makes_firewall:
            needed += [f"{names.SECURITY_GROUPS}/write", f"{names.APPLICATION_GROUPS}/write"]
        if missing := self._rights().missing(needed):
            raise PermissionDeniedError(
                f"The credentials lack {', '.join(missing)} on {self._lookups.groups.scope}.",
                "Ask for the role Contributor there, or pass a resource_group where you have it.",
            )
        return "Your roles allow all that a cluster does."

    def _ending(self) -> str:
        rights, named = self._rights(), self._lookups.guards.named_identity()
        scope = self._lookups.groups.scope
        if rights.allow(iam.ASSIGN_ROLES) or (
            named and iam.rights_of(self._api, named, scope).allow(iam.DELETE_VM)
        ):
            return "With no client, the VMs delete themselves."
        if rights.allow(iam.WRITE_SCHEDULES):
            return f"With no client, Azure only deallocates the VMs, and later. {BETTER}"
        cause = "With no client, nothing would end the VMs' billing."
        if self._options.accept_billing_risk:
            return cause
        raise PermissionDeniedError(cause, BETTER)

    def _rights(self) -> iam.Rights:
        return iam.callers_rights(self._api, self._lookups.groups.scope)

    def _quota(self) -> str:
        quotas = self._quotas.allowance().quotas
        free = {each.id: each.limit - each.used for each in quotas}
        needs: Counter[str] = Counter()
        for shape, count in zip(self._shapes, (1, max(self._options.n_workers, 1)), strict=True):
            spot = shape.spot_policy == "spot"
            offered = (dataclasses.replace(each, spot=spot) for each in self._candidates(shape))
            uses = [self._quotas.use(each, shape) for each in offered]
            # Of several sizes, the first whose family has any room.
            use = min(uses, key=lambda each: any(free.get(key) == 0 for key in each))
            needs.update({key: int(amount) * count for key, amount in use.items()})
        known = [each for each in quotas if each.id in needs]
        said = " ".join(
            f"The quota {each.name} is {each.limit:g}, with {each.used:g} in use, and this "
            f"cluster needs {needs[each.id]}."
            for each in known
        )
        fixes = [
            f"Ask for more with `{self._quotas.request(each, each.used + needs[each.id])}`."
            for each in known
            if needs[each.id] > free[each.id]
        ]
        if fixes:
            raise QuotaError(said, " ".join(fixes))
        return said or "Unknown: Azure does not give it to these credentials."


def console_url(group: str) -> str:
    return f"https://portal.azure.com/#@/resource{group}/overview"


def ssh_command(options: AzureOptions, vm: VM, cluster: Sequence[VM]) -> list[str]:
    if not (vm.alive and vm.private_address):
        raise ConfigurationError(f"{vm} is {vm.state}.", "Only a running VM takes a login.")
    # The VM is asked, since a cluster's record holds no key.
    if names.SSH_TAG not in vm.labels:
        raise ConfigurationError(
            f"{vm} has no key of yours.",
            f"Start the cluster with ssh_keys= and extra_ports=[{SSH_PORT}].",
        )
    if options.makes_firewall and SSH_PORT not in options.extra_ports:
        raise ConfigurationError(
            f"The security group of {vm} does not open port {SSH_PORT}.",
            f"Start the cluster with extra_ports=[{SSH_PORT}].",
        )
    if options.connects_privately or vm.public_address:
        address = vm.private_address if options.connects_privately else vm.public_address
        return ["ssh", f"{USER}@{address}"]
    jumps = [f"{USER}@{each.public_address}" for each in cluster if each.public_address]
    return ["ssh", *(["-J", jumps[0]] if jumps else ()), f"{USER}@{vm.private_address}"]


def firewall_hint(options: AzureOptions) -> str:
    firewall = firewall_of(options, ClusterIdentity("", "", ""))
    ports = " and ".join(map(str, firewall.ports))
    if options.makes_firewall:
        rules = f"The network security group admits {', '.join(firewall.sources)} to TCP {ports}."
    else:
        rules = (
            f"Your network security group must admit this computer to TCP {ports}, and the VMs to "
            "one another on every port."
        )
    route = " and a route from this computer" if options.connects_privately else ""
    return f"{rules} Check also any security group on the subnet{route}."
