"""Managed identities, roles, and who may do what."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from dask_vmprovider._support.threads import in_parallel
from dask_vmprovider.azure import errors, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.names import Json
from dask_vmprovider.errors import ConfigurationError


def _each(kind: str, verbs: str) -> tuple[str, ...]:
    return tuple(f"{kind}/{verb}" for verb in verbs.split())


DELETE_VM = f"{names.VMS}/delete"
ASSIGN_ROLES = f"{names.ASSIGNMENTS}/write"
WRITE_SCHEDULES = f"{names.SCHEDULES}/write"
RUN_VMS = (
    *_each(names.DEPLOYMENTS, "read write operations/read"),
    *_each(names.VMS, "read write delete instanceView/read"),
    *_each(names.DISKS, "read write delete"),
    *_each(names.CARDS, "read write delete join/action"),
    *_each(names.ADDRESSES, "read write delete join/action"),
    *_each(names.NETWORKS, "read subnets/join/action"),
    *_each(names.SECURITY_GROUPS, "read join/action"),
    *_each(names.APPLICATION_GROUPS, "read joinIpConfiguration/action"),
    f"{names.GROUPS}/read",
)
USE_IDENTITY = _each(names.IDENTITIES, "read assign/action")


class Role(NamedTuple):
    name: str
    actions: Sequence[str]


END_VM = Role("end one VM", _each(names.VMS, "delete deallocate/action"))
END_CLUSTER = Role(
    "end a cluster",
    (
        *END_VM.actions,
        *(f"{kind}/delete" for kind in (names.DISKS, names.CARDS, names.ADDRESSES, names.GROUPS)),
    ),
)
CONTROL = Role(
    "run a cluster",
    sorted(
        {
            *END_CLUSTER.actions,
            *RUN_VMS,
            *USE_IDENTITY,
            f"{names.VMS}/retrieveBootDiagnosticsData/action",
            "Microsoft.Authorization/permissions/read",
        }
    ),
)


class Identity(NamedTuple):
    id: str
    client_id: str
    principal_id: str

    @classmethod
    def of(cls, found: Json) -> Identity:
        return cls(found["id"], found["properties"]["clientId"], found["properties"]["principalId"])


class Rights:
    """What some roles allow together."""

    def __init__(self, permissions: Iterable[Json]) -> None:
        self._permissions = list(permissions)

    def allow(self, action: str) -> bool:
        def matches(patterns: Iterable[str] | None) -> bool:
            return any(fnmatchcase(action.lower(), each.lower()) for each in patterns or ())

        return any(
            matches(each.get("actions")) and not matches(each.get("notActions"))
            for each in self._permissions
        )

    def missing(self, actions: Iterable[str]) -> list[str]:
        return [each for each in actions if not self.allow(each)]


def callers_rights(api: Api, scope: str) -> Rights:
    return Rights(api.pages(names.path(scope, "Microsoft.Authorization/permissions")))


def rights_of(api: Api, identity: Identity, scope: str) -> Rights:
    condition = f"atScope() and assignedTo('{identity.principal_id}')"
    assignments = api.pages(names.path(scope, names.ASSIGNMENTS), filter=condition)
    # Asked for at this scope, since the caller may have no rights above it.
    roles = {names.name_of(each["properties"]["roleDefinitionId"]) for each in assignments}
    found = in_parallel(lambda name: api.find(names.path(scope, names.ROLES, name)), roles)
    return Rights(each for role in found if role for each in role["properties"]["permissions"])


def define(api: Api, role: Role, scope: str) -> str:
    """The id of a custom role. Clusters share it, since a tenant may have only 5,000."""
    name = _guid(scope, *role.actions)
    path = names.path(scope, names.ROLES, name)
    properties = {
        "roleName": f"dask-vm: {role.name} ({name[:8]})",
        "description": "Made by dask-vmprovider. It can be deleted when no cluster is running.",
        "type": "CustomRole",
        "permissions": [{"actions": list(role.actions)}],
        "assignableScopes": [scope],
    }
    if not api.find(path):
        api.put(path, {"properties": properties})
    return names.path(api.subscription, names.ROLES, name)


def assignment(identity: Identity, role_id: str, scope: str) -> tuple[str, Json]:
    """Its name, and its properties."""
    return _guid(scope, role_id, identity.principal_id), {
        "roleDefinitionId": role_id,
        "principalId": identity.principal_id,
        # Without this, an identity that was just made is not found.
        "principalType": "ServicePrincipal",
    }


def assign(api: Api, identity: Identity, role_id: str, scope: str) -> None:
    name, properties = assignment(identity, role_id, scope)
    try:
        api.put(names.path(scope, names.ASSIGNMENTS, name), {"properties": properties})
    except ConfigurationError as error:
        if errors.refusal_of(error).code != "RoleAssignmentExists":
            raise


def _guid(*parts: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, " ".join(parts).lower()))
