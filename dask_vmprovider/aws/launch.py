"""Running a batch of instances exactly once."""

from __future__ import annotations

import dataclasses
import logging
import time
from dataclasses import dataclass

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
from dask_vmprovider.model import VM, LaunchRequest
from dask_vmprovider.provider import Launched
from dask_vmprovider.retry import retrying

logger = logging.getLogger(__name__)

NEW_PROFILE_SECONDS = 12.0
"""EC2 refuses an instance profile made seconds ago just as one that does not exist."""
_TOKEN_USED = ("IdempotentInstanceTerminated", "IdempotentParameterMismatch")
_TURNED_AWAY = ("RequestLimitExceeded", "RequestResourceCountExceeded")
_SPOT_QUOTA = "MaxSpotInstanceCountExceeded"
_VCPU_QUOTAS = ("VcpuLimitExceeded", "InstanceLimitExceeded", _SPOT_QUOTA)
_MOST_TOKENS = 20


@dataclass
class _Progress:
    """How far one request has come, so that a repeat sends what was last sent."""

    count: int
    tokens_used: int = 0
    """A refusal may tie a token to its arguments. Other arguments then need the next token."""
    was_refused: bool = False
    may_exist: bool = False
    unlisted_since: float | None = None
    quota: QuotaError | None = None
    """Set if the quota has room for no more than ``count``."""


class Launcher:
    def __init__(self, api: Api, options: EC2Options, lookups: Lookups) -> None:
        self._api = api
        self._options = options
        self._lookups = lookups
        self._quotas = AccountQuotas(api)
        self._progress: dict[str, _Progress] = {}
        self._renamed: dict[str, str] = {}

    def launch(self, request: LaunchRequest) -> Launched:
        progress = self._progress.setdefault(request.token, _Progress(request.count))
        if not progress.may_exist:
            progress.count, progress.quota = request.count, None
        vms = self._with_distinct_names(request, self._run_what_fits(request, progress))
        if len(vms) >= request.count:
            return Launched(vms)
        if progress.quota and len(vms) == progress.count:
            return Launched(vms, progress.quota)
        # EC2 does not say why. If it is a quota, the next launch will.
        shortfall = CapacityError(
            f"EC2 gave only {len(vms)} of {request.count} {request.offering}.",
            "Add zones to availability_zone=[...] or machine types to instance_type=[...].",
        )
        return Launched(vms, shortfall)

    def named(self, vm: VM) -> VM:
        """With the name that its launch gave it, which a listing may not show yet."""
        return dataclasses.replace(vm, name=self._renamed[vm.id]) if vm.id in self._renamed else vm

    def _with_distinct_names(self, request: LaunchRequest, batch: list[Description]) -> list[VM]:
        """Nothing promises that the launch indexes of a spot batch differ."""
        labels = {**request.labels, compute.FIRST_TAG: str(request.first)}
        batch = sorted(batch, key=lambda each: each["InstanceId"])
        vms = [self.named(compute.as_vm(each, labels)) for each in batch]
        taken = {vm.name for vm in vms}
        numbers = {name: number for number, name in enumerate(request.names, request.first)}
        free = (name for name in numbers if name not in taken)
        seen: set[str] = set()
        for instance, vm in zip(batch, vms, strict=True):
            if vm.name in seen and (name := next(free, None)):
                self._renamed[vm.id] = name
                first = numbers[name] - instance.get("AmiLaunchIndex", 0)
                try:
                    compute.relabel(self._api, [vm], {compute.FIRST_TAG: str(first)})
                except VMProviderError as error:
                    logger.warning("Other processes will not know %s as %s. %s", vm.id, name, error)
            seen.add(vm.name)
        return sorted(map(self.named, vms), key=lambda vm: numbers.get(vm.name, 0))

    def _run_what_fits(self, request: LaunchRequest, progress: _Progress) -> list[Description]:
        """EC2 promises to fill part of a batch when it lacks capacity, but not at a quota."""
        offering = request.offering
        code = quota_code(offering.machine_type, offering.spot)
        while True:
            try:
                return self._run_when_ready(request, progress)
            except QuotaError as error:
                of_vcpus = code_of(error) in _VCPU_QUOTAS
                can_shrink = progress.count > 1 and (of_vcpus or "VolumeLimit" in code_of(error))
                # Unlike the on-demand one, the spot reply does not give the limit.
                needs_limit = code_of(error) == _SPOT_QUOTA or (of_vcpus and can_shrink)
                limit = self._quotas.limit(code) if needs_limit else None
                if limit is not None and code_of(error) == _SPOT_QUOTA:
                    error.cause += f" Its limit is {limit} vCPUs."
                if not can_shrink:
                    raise
                most = progress.count - 1
                if code and limit is not None:
                    room = (limit - self._quotas.usage()[code]) // offering.cpus
                    progress.count = max(1, room) if room <= most else progress.count // 2
                    most = min(most, max(1, room))
                else:
                    progress.count //= 2
                progress.quota = error if progress.count == most else None

    def _run_when_ready(self, request: LaunchRequest, progress: _Progress) -> list[Description]:
        """Launch, waiting for EC2 to hear of a new security group or instance profile."""
        group_wait = attempts(CONSISTENCY_SECONDS)
        # One of our own making is sure to come.
        ours = self._options.makes_roles
        profile_wait = attempts(2 * CONSISTENCY_SECONDS if ours else NEW_PROFILE_SECONDS)
        while True:
            try:
                return self._run(request, progress)
            except VMProviderError as error:
                if code_of(error) in _TOKEN_USED:
                    if found := self._launched_earlier(request, progress):
                        return found
                    progress.tokens_used += 1
                    progress.was_refused = progress.may_exist = False
                    progress.unlisted_since = None
                elif code_of(error) == NOT_FOUND and self._options.makes_security_group:
                    if not next(group_wait, False):
                        raise
                    # A sweep may have removed the shared group while no VM used it.
                    self._lookups.security_groups(request.cluster, again=True)
                elif not _is_about_profile(error) or not next(profile_wait, False):
                    raise

    def _run(self, request: LaunchRequest, progress: _Progress) -> list[Description]:
        token = _token(request, progress.tokens_used)
        arguments = self._lookups.arguments(
            dataclasses.replace(request, token=token, count=progress.count)
        )
        unanswered = False

        def attempt() -> Description:
            nonlocal unanswered
            try:
                return self._api.attempt("run_instances", arguments, subject=str(request.offering))
            except TransientError as error:
                unanswered |= code_of(error) not in _TURNED_AWAY
                progress.may_exist |= unanswered
                raise

        try:
            batch = list(retrying(attempt)["Instances"])
        except VMProviderError as error:
            if isinstance(error, TransientError) or code_of(error) in _TOKEN_USED:
                raise
            progress.was_refused = True
            if unanswered and not isinstance(error, CapacityError | QuotaError):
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
        progress.may_exist = True
        return batch

    def _launched_earlier(self, request: LaunchRequest, progress: _Progress) -> list[Description]:
        """The VMs behind a token that EC2 knows. Empty only if it is sure that there are none."""
        unknown = TransientError(
            "EC2 may have launched this batch before, but does not list it.", "Try again."
        )
        # Another process may have come further with the same request.
        tokens = [_token(request, used) for used in range(progress.tokens_used + _MOST_TOKENS)]
        try:
            found = compute.describe(self._api, {"client-token": tokens})
        except VMProviderError as error:
            raise unknown from error
        if found:
            progress.may_exist = True
        elif progress.may_exist or not progress.was_refused:
            progress.unlisted_since = progress.unlisted_since or time.monotonic()
            if time.monotonic() - progress.unlisted_since < CONSISTENCY_SECONDS:
                raise unknown
        return found


def _token(request: LaunchRequest, used: int) -> str:
    return f"{request.token}-{used}" if used else request.token


def _is_about_profile(error: VMProviderError) -> bool:
    # The second: EC2 has heard of the profile, but not yet of its role.
    return "iamInstanceProfile" in error.cause or "no associated IAM Roles" in error.cause
