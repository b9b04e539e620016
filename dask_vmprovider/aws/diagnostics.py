"""Help for people: what is wrong with an account, its quotas, and the ways to a VM."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from urllib.parse import quote

from dask_vmprovider.abilities import Finding, run_check
from dask_vmprovider.aws import compute
from dask_vmprovider.aws.api import Api
from dask_vmprovider.aws.iam import PermissionCheck, sample_request
from dask_vmprovider.aws.lookups import Lookups, firewall_of
from dask_vmprovider.aws.names import partition
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.aws.quotas import AccountQuotas
from dask_vmprovider.errors import (
    ConfigurationError,
    PermissionDeniedError,
    QuotaError,
)
from dask_vmprovider.model import CLUSTER_LABEL, SCHEDULER, VM, ClusterIdentity, Offering, Shape

SSH_PORT = 22
_CONSOLES = {
    "aws": "console.aws.amazon.com",
    "aws-cn": "console.amazonaws.cn",
    "aws-us-gov": "console.amazonaws-us-gov.com",
}


class Diagnostics:
    def __init__(
        self,
        api: Api,
        options: EC2Options,
        lookups: Lookups,
        candidates: Callable[[Shape], list[Offering]],
    ) -> None:
        self._options = options
        self._candidates = candidates
        self._api = api
        self._lookups = lookups
        self._chosen: list[Offering] = []
        """The scheduler's offering and the workers', once they are found."""

    def findings(self) -> Iterator[Finding]:
        for check, step in (("credentials", self._credentials), ("API", self._reaches_ec2)):
            yield (finding := run_check(check, step))
            if not finding.passed:
                return
        yield run_check("network", self._network)
        yield run_check("machines", self._machines)
        yield run_check("permissions", self._permissions)
        if self._chosen:
            yield run_check("quota", self._quota)

    def _credentials(self) -> str:
        return f"Logged in as {self._api.call('get_caller_identity', 'sts')['Arn']}."

    def _reaches_ec2(self) -> str:
        PermissionCheck(self._api).dry_run("describe_instances")
        return f"EC2 answers in {self._api.region}."

    def _network(self) -> str:
        network = self._lookups.network()
        return f"{network.vpc} has usable subnets in {', '.join(network.subnets)}."

    def _machines(self) -> str:
        shapes = self._options.shape(SCHEDULER), self._options.worker_group().shape
        self._chosen = [self._example(shape) for shape in shapes]
        image = self._lookups.images.suited_to(self._chosen[1])
        return f"{self._chosen[1]} is sold, and boots {image.id}."

    def _example(self, shape: Shape) -> Offering:
        fitting = self._candidates(shape)
        if shape.machine_types:
            return fitting[0]
        return min(fitting, key=lambda each: (each.gpus, each.cpus, each.memory))

    def _permissions(self) -> str:
        options, trial = self._options, PermissionCheck(self._api)
        trial.reads(options)
        if self._chosen:
            request = sample_request(ClusterIdentity.new(), options.worker_group(), self._chosen[1])
            trial.dry_run("run_instances", lambda: self._lookups.arguments(request, True))
        if self._chosen and options.makes_security_group:
            vpc = self._lookups.network().vpc
            group = {"GroupName": "dask-vm-trial", "Description": "A dry run", "VpcId": vpc}
            trial.dry_run("create_security_group", lambda: group)
        trial.run(self._lookups.roles.policies)
        if trial.missing:
            raise PermissionDeniedError(
                f"The credentials lack {', '.join(trial.missing)}.",
                "Have those actions allowed in an IAM policy of your user or role.",
            )
        tried = "Listing and launching pass" if self._chosen else "Listing passes"
        return f"{tried} a dry run. Terminating and IAM cannot be tried without a cluster."

    def _quota(self) -> str:
        options, quotas = self._options, AccountQuotas(self._api)
        shapes = options.shape(SCHEDULER), options.worker_group().shape
        allowance = quotas.allowance(shapes)
        counts = 1, max(options.n_workers, 1)
        needs: Counter[str] = Counter()
        for offering, shape, count in zip(self._chosen, shapes, counts, strict=True):
            bought = dataclasses.replace(offering, spot=shape.spot_policy == "spot")
            needs.update({key: int(n) * count for key, n in quotas.use(bought, shape).items()})
        known = [each for each in allowance.quotas if each.id in needs]
        said = [
            f"The limit is {each.limit:.0f} {each.name}, of which {each.used:.0f} are in use, and "
            f"this cluster needs {needs[each.id]}."
            for each in known
        ]
        fixes = [
            f"Ask for more with `{quotas.request(each, each.used + needs[each.id])}`."
            for each in known
            if each.used + needs[each.id] > each.limit
        ]
        allowed = allowance.machine_types
        if allowed is not None and any(each.machine_type not in allowed for each in self._chosen):
            said.append(allowance.restriction)
            fixes.append("Choose an instance_type that the plan allows.")
        if fixes:
            raise QuotaError(" ".join(said), " ".join(fixes))
        return " ".join(said) or "Unknown: Service Quotas does not give it to these credentials."


def console_url(region: str, cluster_id: str) -> str:
    page = f"https://{_CONSOLES[partition(region)]}/ec2/home?region={region}"
    return f"{page}#Instances:tag:{CLUSTER_LABEL}={quote(cluster_id, safe='')}"


def ssh_command(api: Api, options: EC2Options, vm: VM) -> list[str]:
    address = vm.private_address if options.connects_privately else vm.public_address
    address = address or vm.private_address
    if not (vm.alive and address):
        raise ConfigurationError(f"{vm} is {vm.state}.", "Only a running VM takes a login.")
    # The VM is asked, since whoever found it by name may not have its options.
    found = compute.describe(api, {"instance-id": [vm.id]})
    has_key = found[0].get("KeyName") if found else options.key_name
    if not has_key:
        raise ConfigurationError(
            f"{vm} has no key pair.",
            f"Start the cluster with key_name= and extra_ports=[{SSH_PORT}].",
        )
    ids = [group["GroupId"] for each in found for group in each.get("SecurityGroups", [])]
    if ids and not _opens_ssh(api, ids):
        raise ConfigurationError(
            f"No security group of {vm} opens port {SSH_PORT}.",
            f"Start the cluster with extra_ports=[{SSH_PORT}], or add a group that opens it.",
        )
    return ["ssh", f"ubuntu@{address}"]


def _opens_ssh(api: Api, groups: list[str]) -> bool:
    return any(
        rule["IpProtocol"] == "-1"
        or (rule["IpProtocol"] == "tcp" and rule["FromPort"] <= SSH_PORT <= rule["ToPort"])
        for group in api.pages("describe_security_groups", "SecurityGroups", GroupIds=groups)
        for rule in group.get("IpPermissions", [])
        if rule.get("IpRanges")
        or rule.get("PrefixListIds")
        or any(pair["GroupId"] != group["GroupId"] for pair in rule.get("UserIdGroupPairs", []))
    )


def firewall_hint(options: EC2Options) -> str:
    firewall = firewall_of(options, ClusterIdentity("", "", ""))
    ports = " and ".join(map(str, firewall.ports))
    if options.makes_security_group:
        rules = f"The security group admits {', '.join(firewall.sources)} to TCP {ports}."
    else:
        names = ", ".join(options.security_groups) or "the VPC's default"
        rules = (
            f"Your security groups ({names}) must admit this computer to TCP {ports}, and "
            "the VMs to one another on every port."
        )
    route = (
        "this computer has a route to the VPC's private addresses"
        if options.connects_privately
        else "the subnet has a route to an internet gateway"
    )
    return f"{rules} Check also that {route}, and that no network ACL blocks those ports."
