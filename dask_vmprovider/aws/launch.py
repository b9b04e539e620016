"""Running a batch of instances exactly once."""

from __future__ import annotations

from dask_vmprovider.aws import compute
from dask_vmprovider.aws.api import CONSISTENCY_SECONDS, Api, Description, attempts
from dask_vmprovider.aws.errors import code_of
from dask_vmprovider.aws.firewall import NOT_FOUND
from dask_vmprovider.aws.lookups import Lookups
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.aws.quotas import UPGRADE, AccountQuotas, quota_code
from dask_vmprovider.errors import (
    CapacityError,
    MachineTypeError,
    QuotaError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.model import LaunchRequest
from dask_vmprovider.provider import Launched
from dask_vmprovider.retry import retrying

NEW_PROFILE_SECONDS = 12.0
"""EC2 refuses an instance profile made seconds ago just as one that does not exist."""
_TOKEN_USED = ("IdempotentInstanceTerminated", "IdempotentParameterMismatch")
_TURNED_AWAY = ("RequestLimitExceeded", "RequestResourceCountExceeded")


class Launcher:
    def __init__(self, api: Api, options: EC2Options, lookups: Lookups) -> None:
        self._api = api
        self._options = options
        self._lookups = lookups
        self._quotas = AccountQuotas(api)

    def launch(self, request: LaunchRequest) -> Launched:
        labels = {**request.labels, compute.FIRST_TAG: str(request.first)}
        batch = sorted(self._run_when_ready(request), key=lambda each: each["AmiLaunchIndex"])
        vms = [compute.as_vm(each, labels) for each in batch]
        if len(vms) >= request.count:
            return Launched(vms)
        # EC2 does not say why. If it is a quota, the next launch will.
        shortfall = CapacityError(
            f"EC2 gave only {len(vms)} of {request.count} {request.offering}.",
            "Add zones to availability_zone=[...] or machine types to instance_type=[...].",
        )
        return Launched(vms, shortfall)

    def _run_when_ready(self, request: LaunchRequest) -> list[Description]:
        """Launch, waiting for EC2 to hear of a new security group or instance profile."""
        group_wait = attempts(CONSISTENCY_SECONDS)
        # One of our own making is sure to come.
        ours = self._options.makes_roles
        profile_wait = attempts(2 * CONSISTENCY_SECONDS if ours else NEW_PROFILE_SECONDS)
        while True:
            try:
                return self._run(request, self._lookups.arguments(request))
            except VMProviderError as error:
                if code_of(error) == NOT_FOUND and self._options.makes_security_group:
                    if not next(group_wait, False):
                        raise
                    # A sweep may have removed the shared group while no VM used it.
                    self._lookups.security_groups(request.cluster, again=True)
                elif not _is_about_profile(error) or not next(profile_wait, False):
                    raise

    def _run(self, request: LaunchRequest, arguments: Description) -> list[Description]:
        unanswered = False

        def attempt() -> Description:
            nonlocal unanswered
            try:
                return self._api.attempt("run_instances", arguments, subject=str(request.offering))
            except TransientError as error:
                unanswered |= code_of(error) not in _TURNED_AWAY
                raise

        try:
            return list(retrying(attempt)["Instances"])
        except QuotaError as error:
            if code_of(error) == "MaxSpotInstanceCountExceeded":
                # Unlike the on-demand one, this reply does not give the limit.
                limit = self._quotas.limit(quota_code(request.offering.machine_type, spot=True))
                if limit is not None:
                    error.cause += f" Its limit is {limit} vCPUs."
            raise
        except (CapacityError, TransientError):
            raise
        except VMProviderError as error:
            if code_of(error) in _TOKEN_USED:
                return self._launched_earlier(request)
            if unanswered:
                # This refusal came before EC2 looked at the token, so it settles nothing.
                raise TransientError(
                    f"A launch went unanswered, so its VMs may exist. Then: {error.cause}",
                    error.remedy,
                ) from error
            free_plan = isinstance(error, MachineTypeError) and "Free Tier" in error.cause
            if free_plan and (eligible := self._quotas.free_plan_types()):
                error.remedy = (
                    f"Choose an instance_type from {', '.join(eligible)}, or move to the paid "
                    f"plan with {UPGRADE}."
                )
            raise

    def _launched_earlier(self, request: LaunchRequest) -> list[Description]:
        unknown = TransientError(
            "EC2 has launched this batch before, but does not list it.", "Try again."
        )
        try:
            found = compute.describe(self._api, {"client-token": [request.token]})
        except VMProviderError as error:
            raise unknown from error
        if not found:
            raise unknown
        return found


def _is_about_profile(error: VMProviderError) -> bool:
    # The second: EC2 has heard of the profile, but not yet of its role.
    return "iamInstanceProfile" in error.cause or "no associated IAM Roles" in error.cause
