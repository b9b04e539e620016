"""What ends the billing once the client is gone, since a VM that powers off is billed in full.

Best is an identity with which each VM deletes itself. Without the right to assign it a role, Azure
deallocates the VMs on a schedule that the client keeps putting off.
"""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.azure import auto_shutdown, errors, iam, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.groups import Groups
from dask_vmprovider.azure.iam import Identity
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import (
    APIDisabledError,
    ConfigurationError,
    PermissionDeniedError,
    VMProviderWarning,
)
from dask_vmprovider.firewall import NAME_PREFIX
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.retry import pauses

ROLE_SECONDS = 540
"""How long a new role may take to work, within the default ``boot_timeout``."""
BETTER = (
    "Ask for the role Owner or User Access Administrator, or have an administrator make an "
    f"identity that has {iam.DELETE_VM} here, and pass it as managed_identity."
)
_NOT_FOR_US = (
    "RequestDisallowedByPolicy",
    "RoleDefinitionLimitExceeded",
    "RoleAssignmentLimitExceeded",
)


@dataclass(frozen=True)
class Guard:
    identity: Identity | None
    deletes_itself: bool = True
    role_for_each_vm: str | None = None
    """In the user's group, where a role on the whole group would reach their other VMs."""
    has_schedule: bool = False
    controller: Identity | None = None
    """The scheduler's identity, if it is not the workers'."""


class Guards:
    def __init__(self, api: Api, options: AzureOptions, groups: Groups) -> None:
        self._api = api
        self._options = options
        self._groups = groups

    def named_identity(self) -> Identity | None:
        if not self._options.managed_identity:
            return None
        path = names.resolve(self._options.managed_identity, self._groups.scope, names.IDENTITIES)
        if not (found := self._api.find(path)):
            raise ConfigurationError(
                f"There is no managed identity {path}.", "`az identity list` lists yours."
            )
        return Identity.of(found)

    def ensure(self, cluster: ClusterIdentity, named: Identity | None) -> Guard:
        group = self._groups.of(cluster.id)
        if self._api.login.is_vm_identity:
            return Guard(named or self._find(cluster))
        rights = iam.callers_rights(self._api, group)
        ready = named
        if not (named or rights.allow(iam.ASSIGN_ROLES)) and rights.allow(
            f"{names.IDENTITIES}/read"
        ):
            ready = self._find(cluster)  # a colleague who attaches uses what the founder made
        if ready and not (missing := self._lacks(ready, group, is_named=bool(named))):
            return Guard(ready)
        if named and self._options.detached and self._groups.named:
            raise PermissionDeniedError(
                f"managed_identity lacks {', '.join(missing)}, which detached=True needs.",
                f"Give it a role with those on {group}, such as Contributor.",
            )
        why = f"You lack {iam.ASSIGN_ROLES}."
        if rights.allow(iam.ASSIGN_ROLES):
            try:
                return self._with_roles(cluster, named)
            except ConfigurationError as error:
                is_denied = isinstance(error, PermissionDeniedError | APIDisabledError)
                if not (is_denied or errors.refusal_of(error).code in _NOT_FOR_US):
                    raise
                why = error.cause
        return self._fall_back(cluster, named, why)

    def _lacks(self, identity: Identity, group: str, is_named: bool) -> list[str]:
        needed = iam.RUN_VMS if is_named and self._options.detached else [iam.DELETE_VM]
        return iam.rights_of(self._api, identity, group).missing(needed)

    def _with_roles(self, cluster: ClusterIdentity, named: Identity | None) -> Guard:
        api, group, is_detached = self._api, self._groups.of(cluster.id), self._options.detached
        if self._groups.named:
            role = iam.define(api, iam.END_VM, group)
            return Guard(named or self._make(cluster), role_for_each_vm=role)

        def empowered(identity: Identity | None, role: iam.Role, suffix: str = "") -> Identity:
            role_id = iam.define(api, role, api.subscription)
            identity = identity or self._make(cluster, suffix)
            iam.assign(api, identity, role_id, group)
            return identity

        if named:
            return Guard(empowered(named, iam.CONTROL if is_detached else iam.END_CLUSTER))
        controller = empowered(None, iam.CONTROL, "-controller") if is_detached else None
        return Guard(empowered(None, iam.END_CLUSTER), controller=controller)

    def _fall_back(self, cluster: ClusterIdentity, named: Identity | None, why: str) -> Guard:
        if self._options.detached:
            raise PermissionDeniedError(
                f"detached=True needs an identity that may run VMs in the group. {why}",
                "Ask for the role Owner, or pass a managed_identity that is a Contributor there.",
            )
        problem = f"The VMs cannot be given the right to delete themselves. {why}"
        place = self._groups.of(cluster.id), self._groups.location()
        if not (obstacle := auto_shutdown.obstacle(self._api, *place, self._options.tags)):
            limit = in_words(auto_shutdown.lead(self._options))
            _warn(
                f"{problem} Instead, Azure deallocates them at most {limit} after the last client "
                f"has gone, even in mid-task. Their disks are then billed until reap(). {BETTER}"
            )
            return Guard(named, deletes_itself=False, has_schedule=True)
        problem += (
            f" Nor can Azure shut them down. {obstacle} So if this process is killed, they are "
            "billed until you delete them."
        )
        if not self._options.accept_billing_risk:
            raise PermissionDeniedError(problem, f"{BETTER} Or pass accept_billing_risk=True.")
        _warn(problem)
        return Guard(named, deletes_itself=False)

    def await_control(self, cluster: ClusterIdentity) -> None:
        """On the scheduler's VM. Only a role that was assigned for this cluster is waited for."""
        deadline = time.monotonic() + (0 if self._groups.named else ROLE_SECONDS)
        group, needed = self._groups.of(cluster.id), [*iam.RUN_VMS]
        for pause in pauses(1, 10):
            try:
                missing = iam.callers_rights(self._api, group).missing(needed)
            except PermissionDeniedError:
                missing = needed
            if not missing:
                return
            if time.monotonic() > deadline:
                raise PermissionDeniedError(
                    f"The scheduler's identity lacks {', '.join(missing)}.",
                    f"Give it a role with those on {group}, or try again if the role is new.",
                )
            time.sleep(pause)

    def _path(self, cluster: ClusterIdentity, suffix: str = "") -> str:
        name = f"{NAME_PREFIX}{cluster.id}{suffix}"
        return names.path(self._groups.of(cluster.id), names.IDENTITIES, name)

    def _find(self, cluster: ClusterIdentity) -> Identity | None:
        found = self._api.find(self._path(cluster))
        return Identity.of(found) if found else None

    def _make(self, cluster: ClusterIdentity, suffix: str = "") -> Identity:
        tags = names.stamped({**self._options.tags, **cluster.labels()})
        body = {"location": self._groups.location(), "tags": tags}
        return Identity.of(self._api.put(self._path(cluster, suffix), body))


def _warn(message: str) -> None:
    warnings.warn(message, VMProviderWarning, stacklevel=2)
