"""The IAM roles that are made for a cluster, and dry runs that show what credentials may do.

Each role is in an instance profile of the same name.
"""

from __future__ import annotations

import json
import logging
import re
import shlex
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from dask_vmprovider.aws import auth
from dask_vmprovider.aws.api import CONSISTENCY_SECONDS, Api, Description, attempts
from dask_vmprovider.aws.errors import code_of
from dask_vmprovider.aws.names import partition
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.errors import ConfigurationError, PermissionDeniedError, VMProviderError
from dask_vmprovider.model import (
    CLUSTER_LABEL,
    SCHEDULER,
    ClusterIdentity,
    Group,
    LaunchRequest,
    Offering,
    Resource,
)
from dask_vmprovider.retry import retrying

logger = logging.getLogger(__name__)

ROLE = "IAM role"
_NAME = re.compile(r"dask-vm-(.+)-(?:tasks|controller)")
_INLINE = "run-the-cluster"
_MISSING = "NoSuchEntity"


class Roles:
    def __init__(self, api: Api, options: EC2Options) -> None:
        self._api = api
        self._options = options
        self._lock = threading.RLock()
        self._policies: list[str] | None = None
        self._ready: set[str] = set()
        self._made: set[str] = set()
        """Names that listings may not show yet."""
        self._seen: set[str] = set()
        """The clusters whose VMs have been seen with such a role."""

    @property
    def _path(self) -> str:
        # IAM is global, and a reap in one region cannot tell which clusters live in another.
        return f"/dask-vm/{self._api.region}/"

    def profile(self, cluster: ClusterIdentity, group: Group) -> str | None:
        options = self._options
        if options.detached and group.name == SCHEDULER:
            return options.iam_instance_profile or f"dask-vm-{cluster.id}-controller"
        if options.iam_policies:
            return f"dask-vm-{cluster.id}-tasks"
        return None if options.detached else options.iam_instance_profile

    def policies(self) -> list[str]:
        """The ARNs of ``iam_policies``, which are known to exist."""
        with self._lock:
            if self._policies is None:
                named = () if self._api.on_vm else self._options.iam_policies
                self._policies = [self._find_policy(each) for each in named]
            return self._policies

    def ensure(self, cluster: ClusterIdentity) -> None:
        options = self._options
        with self._lock:
            if self._api.on_vm or cluster.id in self._ready:
                return
            tasks = self._make(cluster, "tasks") if options.iam_policies else None
            if options.detached and not options.iam_instance_profile:
                raw = bool(options.launch_template or options.instance_overrides)
                document = controller_policy(self._api.region, cluster.id, tasks, raw)
                self._make(cluster, "controller", document)
            self._ready.add(cluster.id)

    def notice(self, instances: Iterable[Description]) -> None:
        """Lets a teardown that lacks the cluster's options know that it has roles."""
        for instance in instances:
            arn = instance.get("IamInstanceProfile", {}).get("Arn", "")
            if match := _NAME.fullmatch(arn.partition(self._path)[2]):
                self._seen.add(match[1])

    def find(self, cluster_id: str | None) -> list[Resource]:
        expected = self._options.makes_roles or cluster_id in self._seen
        if self._api.on_vm or (cluster_id and not expected):
            return []
        created = dict.fromkeys(self._made, time.time())
        try:
            for method, kind in (
                ("list_roles", "Role"),
                ("list_instance_profiles", "InstanceProfile"),
            ):
                listed = self._api.pages(method, f"{kind}s", service="iam", PathPrefix=self._path)
                created |= {each[f"{kind}Name"]: each["CreateDate"].timestamp() for each in listed}
        except VMProviderError as error:
            # Roles cost nothing, and many users may not call IAM, or have no route to it.
            is_barred = isinstance(error, ConfigurationError)
            if not is_barred and (cluster_id or code_of(error)):
                raise
            is_news = not is_barred or (expected and cluster_id not in self._ready)
            level = logging.WARNING if is_news else logging.DEBUG
            logger.log(level, "Not looking for leftover roles. %s", error)
        found = filter(None, map(_NAME.fullmatch, sorted(created)))
        return [
            Resource(ROLE, each[0], each[1], created=created[each[0]], prepared=True)
            for each in found
            if cluster_id in (None, each[1])
        ]

    def remove(self, resource: Resource) -> None:
        try:
            self._remove(resource)
        except PermissionDeniedError as error:
            if resource.id in self._made:
                raise
            # It costs nothing and may be a colleague's, so it need not fail a reap.
            logger.warning("Leaving the %s. %s", resource, error)

    def _remove(self, resource: Resource) -> None:
        role, profile = {"RoleName": resource.id}, {"InstanceProfileName": resource.id}
        self._unless(_MISSING, "remove_role_from_instance_profile", **role, **profile)
        self._unless(_MISSING, "delete_instance_profile", **profile)
        # A role holds at most 20 or so, which is one page.
        attached = self._unless(_MISSING, "list_attached_role_policies", **role)
        for each in attached.get("AttachedPolicies", []):
            self._unless(_MISSING, "detach_role_policy", **role, PolicyArn=each["PolicyArn"])
        if resource.id.endswith("-controller"):
            self._unless(_MISSING, "delete_role_policy", **role, PolicyName=_INLINE)
        self._unless(_MISSING, "delete_role", **role)
        self._made.discard(resource.id)
        self._ready.discard(str(resource.cluster_id))

    def _find_policy(self, name: str) -> str:
        start = f"arn:{partition(self._api.region)}:iam::"
        for owner in [""] if name.startswith("arn:") else ["aws", self._api.account()]:
            arn = f"{start}{owner}:policy/{name}" if owner else name
            if self._unless(_MISSING, "get_policy", PolicyArn=arn):
                return arn
        raise ConfigurationError(
            f"There is no IAM policy {name}.",
            "Check iam_policies=. A policy with a path needs that too, or its whole ARN.",
        )

    def _make(self, cluster: ClusterIdentity, use: str, inline: Description | None = None) -> str:
        """Returns the role's ARN. Every step may be repeated."""
        name, attached = f"dask-vm-{cluster.id}-{use}", self.policies()
        role, profile = {"RoleName": name}, {"InstanceProfileName": name}
        marks = {
            "Path": self._path,
            "Tags": [{"Key": key, "Value": value} for key, value in cluster.labels().items()],
        }
        trust = json.dumps(trust_policy(self._api.region))
        exists = "EntityAlreadyExists"
        self._unless(exists, "create_role", **role, **marks, AssumeRolePolicyDocument=trust)
        self._made.add(name)
        self._unless(exists, "create_instance_profile", **profile, **marks)
        for arn in attached:
            self._once_known("attach_role_policy", **role, PolicyArn=arn)
        if inline:
            document = json.dumps(inline)
            self._once_known("put_role_policy", **role, PolicyName=_INLINE, PolicyDocument=document)
        try:
            self._once_known("add_role_to_instance_profile", **role, **profile)
        except VMProviderError as error:
            # A profile holds one role, so this means that it has ours.
            if code_of(error) != "LimitExceeded":
                raise
        return f"arn:{partition(self._api.region)}:iam::*:role{self._path}{name}"

    def _unless(self, code: str, method: str, **arguments: Any) -> Description:
        try:
            return self._api.call(method, "iam", **arguments)
        except VMProviderError as error:
            if code_of(error) != code:
                raise
            return {}

    def _once_known(self, method: str, **arguments: Any) -> None:
        if not any(
            self._unless(_MISSING, method, **arguments) for _ in attempts(CONSISTENCY_SECONDS)
        ):
            self._api.call(method, "iam", **arguments)


def removal_lines(aws: str, name: str) -> list[str]:
    role, profile = (f"--{kind}-name {shlex.quote(name)}" for kind in ("role", "instance-profile"))
    arns = f"{aws} iam list-attached-role-policies {role} --query 'AttachedPolicies[].PolicyArn'"
    inline = [f"{aws} iam delete-role-policy {role} --policy-name {_INLINE}"]
    return [
        f"{aws} iam remove-role-from-instance-profile {profile} {role}",
        f"{aws} iam delete-instance-profile {profile}",
        f"for arn in $({arns} --output text); do "
        f'{aws} iam detach-role-policy {role} --policy-arn "$arn"; done',
        *(inline if name.endswith("-controller") else []),
        f"{aws} iam delete-role {role}",
    ]


_READS = (
    "CapacityReservations Images InstanceTypeOfferings InstanceTypes Instances KeyPairs "
    "LaunchTemplateVersions RouteTables SecurityGroups SpotInstanceRequests SpotPriceHistory "
    "Subnets Volumes Vpcs"
)
_ON_OUR_OWN = (
    "TerminateInstances StopInstances StartInstances GetConsoleOutput CreateTags DeleteTags "
    "DeleteVolume CancelSpotInstanceRequests"
)
_FOR_ENCRYPTED_DISKS = "CreateGrant Decrypt DescribeKey GenerateDataKeyWithoutPlaintext ReEncrypt*"
_USED_BY_A_LAUNCH = (
    "image subnet security-group network-interface key-pair placement-group "
    "capacity-reservation spot-instances-request"
)


def trust_policy(region: str) -> Description:
    service = "ec2.amazonaws.com" + (".cn" if partition(region) == "aws-cn" else "")
    statement = {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}
    return {"Version": "2012-10-17", "Statement": [statement]}


def controller_policy(
    region: str, cluster_id: str, workers_role: str | None, raw: bool
) -> Description:
    """Lets a VM run one cluster's VMs. ``raw`` launches may also name snapshots."""

    def ec2(kinds: str) -> list[str]:
        # An image's ARN has no account.
        return [f"arn:{partition(region)}:ec2:{region}:*:{kind}/*" for kind in kinds.split()]

    def allow(actions: list[str], on: list[str], where: Description | None = None) -> Description:
        condition = {"Condition": {"StringEquals": where}} if where else {}
        return {"Effect": "Allow", "Action": actions, "Resource": on, **condition}

    reads = [f"ec2:Describe{each}" for each in _READS.split()]
    statements = [
        allow([*reads, "pricing:GetProducts", "servicequotas:GetServiceQuota"], ["*"]),
        allow(["ec2:RunInstances"], ec2(_USED_BY_A_LAUNCH + " snapshot" * raw)),
        allow(
            ["ec2:RunInstances"],
            ec2("instance volume"),
            {f"aws:RequestTag/{CLUSTER_LABEL}": cluster_id},
        ),
        allow(["ec2:CreateTags"], ec2("*"), {"ec2:CreateAction": "RunInstances"}),
        allow(
            [f"ec2:{each}" for each in _ON_OUR_OWN.split()],
            ec2("instance volume spot-instances-request"),
            {f"aws:ResourceTag/{CLUSTER_LABEL}": cluster_id},
        ),
        allow(["iam:CreateServiceLinkedRole"], ["*"], {"iam:AWSServiceName": "spot.amazonaws.com"}),
        # For accounts that encrypt disks with a key of their own.
        allow(
            [f"kms:{each}" for each in _FOR_ENCRYPTED_DISKS.split()],
            ["*"],
            {"kms:ViaService": f"ec2.{region}.amazonaws.com"},
        ),
    ]
    if workers_role:
        statements.append(allow(["iam:PassRole"], [workers_role]))
    return {"Version": "2012-10-17", "Statement": statements}


class PermissionCheck:
    """Collects the permissions that are missing. Other errors are raised."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.missing: list[str] = []

    def run(self, step: Callable[[], object]) -> None:
        try:
            step()
        except VMProviderError as error:
            named = re.search(r"lack the permission (\S+)", error.cause)
            if isinstance(error, PermissionDeniedError) and named:
                self.missing += [] if named[1] in self.missing else [named[1]]
            elif code_of(error) not in ("DryRunOperation", "InvalidInstanceID.NotFound"):
                raise

    def dry_run(self, method: str, arguments: Callable[[], Description] = dict) -> None:
        self.run(lambda: self._api.call(method, DryRun=True, **arguments()))

    def reads(self, options: EC2Options) -> None:
        for method in (
            "describe_instances",
            "describe_images",
            "describe_instance_types",
            "describe_subnets",
            "describe_security_groups",
            *([] if options.subnet_id or options.vpc else ["describe_vpcs"]),
        ):
            self.dry_run(method)


def sample_request(cluster: ClusterIdentity, group: Group, offering: Offering) -> LaunchRequest:
    return LaunchRequest(cluster, group, 0, 1, offering, "#cloud-config\n", str(uuid.uuid4()))


def check_control(
    api: Api, options: EC2Options, launch_arguments: Callable[[], Description]
) -> None:
    trial = PermissionCheck(api)
    trial.reads(options)
    trial.dry_run("run_instances", launch_arguments)
    if api.on_vm:
        # A policy may go by tags, so the question needs a VM that has the cluster's.
        this = retrying(lambda: auth.read_metadata("meta-data/instance-id"))
        trial.dry_run("terminate_instances", lambda: {"InstanceIds": [this]})
    if trial.missing:
        whose = options.iam_instance_profile or "made for the cluster"
        raise PermissionDeniedError(
            f"The scheduler's instance profile ({whose}) lacks {', '.join(trial.missing)}, so it "
            "cannot run the workers.",
            "Grant that to its role, or leave iam_instance_profile out."
            if options.iam_instance_profile
            else "Look for a service control policy that denies it, or drop detached=True.",
        )
