"""Finding out by dry runs what the credentials may do."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable

from dask_vmprovider.aws import metadata
from dask_vmprovider.aws.api import Api, Description
from dask_vmprovider.aws.failures import code_of
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.errors import PermissionDeniedError, VMProviderError
from dask_vmprovider.model import ClusterIdentity, Group, LaunchRequest, Offering
from dask_vmprovider.retry import retrying


class Trial:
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


def sample(cluster: ClusterIdentity, group: Group, offering: Offering) -> LaunchRequest:
    return LaunchRequest(cluster, group, 0, 1, offering, "#cloud-config\n", str(uuid.uuid4()))


def check_control(
    api: Api, options: EC2Options, launch_arguments: Callable[[], Description]
) -> None:
    trial = Trial(api)
    trial.reads(options)
    trial.dry_run("run_instances", launch_arguments)
    if api.on_vm:
        # A policy may go by tags, so the question needs a VM that has the cluster's.
        this = retrying(lambda: metadata.read("meta-data/instance-id"))
        trial.dry_run("terminate_instances", lambda: {"InstanceIds": [this]})
    if trial.missing:
        whose = options.iam_instance_profile or "made for the cluster"
        raise PermissionDeniedError(
            f"The scheduler's instance profile ({whose}) lacks {', '.join(trial.missing)}, so it "
            "cannot run the workers.",
            "Grant that to its role (see docs/ec2.md), or leave iam_instance_profile out."
            if options.iam_instance_profile
            else "Look for a service control policy that denies it, or drop detached=True.",
        )
