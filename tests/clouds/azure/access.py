"""Logins, tokens and roles. A role works only after a delay."""

import json
import re
import secrets
import sys
import time
import uuid
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tests.clouds.azure.wire import (
    ASSIGNMENTS,
    ROLES,
    ROOT,
    SUBSCRIPTION,
    TENANT,
    ArmError,
    child,
    is_within,
)

USER = "00000000-0000-0000-0000-00000000beef"
MANAGEMENT = "https://management.azure.com"
BUILT_IN = {
    "Owner": {"actions": ["*"], "notActions": []},
    "Contributor": {
        "actions": ["*"],
        "notActions": ["Microsoft.Authorization/*/Delete", "Microsoft.Authorization/*/Write"],
    },
}
_AZ = """#!{python} -IS
import os, socket, sys
words = sys.argv[1:]
if words[:2] != ["account", "get-access-token"] or "TEST_AZ_LOGIN" not in os.environ:
    sys.exit("ERROR: Please run 'az login' to setup account.")
host, port = os.environ["TEST_AZ_LOGIN"].split(":")
with socket.create_connection((host, int(port))) as login:
    resource = words[words.index("--resource") + 1]
    login.sendall(f"GET /login?resource={{resource}} HTTP/1.0\\r\\n\\r\\n".encode())
    print(login.makefile().read().partition("\\n\\n")[2])
"""


@dataclass
class Token:
    principal: str
    resource: str
    expires: float


@dataclass
class Assignment:
    id: str
    scope: str
    principal: str
    role: str
    works_at: float = 0


class Access:
    def __init__(self, cloud):
        self._cloud = cloud
        self.tokens = {}
        self.token_seconds = 3600
        self.role_seconds = 0.0
        """How long a new assignment takes to work."""
        self.has_mfa = True
        self.roles = {
            name.lower(): {"roleName": name, "permissions": [each], "assignableScopes": [""]}
            for name, each in BUILT_IN.items()
        }
        self.assignments = {}
        self.set_user("Owner")

    def set_user(self, role, scope=ROOT):
        self.assignments["user"] = Assignment("user", scope, USER, role.lower())

    def grant(self, principal, actions, scope=ROOT):
        name = str(uuid.uuid4())
        self.roles[name] = {
            "permissions": [{"actions": list(actions)}],
            "assignableScopes": [scope],
        }
        self.assignments[name] = Assignment(child(scope, ASSIGNMENTS, name), scope, principal, name)

    def install_cli(self, folder):
        """What `az login` leaves, with its byte-order mark, and an `az` that gives tokens."""
        entry = {"id": SUBSCRIPTION, "isDefault": True, "tenantId": TENANT, "state": "Enabled"}
        profile = {"subscriptions": [{**entry, "environmentName": "AzureCloud"}]}
        (folder / "azureProfile.json").write_text(json.dumps(profile), encoding="utf-8-sig")
        (folder / "az").write_text(_AZ.format(python=sys.executable))
        (folder / "az").chmod(0o755)

    def issue(self, principal, resource):
        secret = f"eyJ{secrets.token_urlsafe(24)}"
        self.tokens[secret] = Token(
            principal, resource.rstrip("/"), time.time() + self.token_seconds
        )
        return secret, int(self.tokens[secret].expires)

    def caller(self, request):
        token = self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if token is None:
            raise ArmError(401, "InvalidAuthenticationToken", "The access token is invalid.")
        if token.resource != MANAGEMENT:
            raise ArmError(401, "InvalidAuthenticationTokenAudience", "It is for another service.")
        if token.expires < time.time():
            raise expired()
        if token.principal == USER and request.method != "GET" and not self.has_mfa:
            message = "Resource was disallowed by Azure: You tried to change it without MFA."
            raise ArmError(401, "RequestDisallowedByAzure", message)
        return token.principal

    def permissions(self, principal, scope):
        taken = sorted(self._cloud.denied) if principal == USER else []
        return [
            {**each, "notActions": [*each.get("notActions", ()), *taken]}
            for held in self.assignments.values()
            if held.principal == principal and held.works_at <= time.time()
            if is_within(scope, held.scope)
            for each in self.roles[held.role]["permissions"]
        ]

    def allows(self, principal, action, scope):
        def has(patterns):
            return any(fnmatchcase(action.lower(), each.lower()) for each in patterns)

        found = self.permissions(principal, scope)
        return any(has(each["actions"]) and not has(each["notActions"]) for each in found)

    def require(self, principal, action, scope):
        if not self.allows(principal, action, scope):
            raise denied(principal, action, scope)

    def define(self, name, properties):
        if any(
            k != name and v.get("roleName") == properties["roleName"] for k, v in self.roles.items()
        ):
            raise ArmError(409, "RoleDefinitionWithSameNameExists", "That name is taken.")
        self.roles[name] = properties
        return self.role(name, properties["assignableScopes"][0])

    def role(self, name, scope):
        found = self.roles.get(name.lower())
        if not (found and any(is_within(scope, each) for each in found["assignableScopes"])):
            raise ArmError(404, "RoleDefinitionDoesNotExist", f"There is no role '{name}'.")
        return {"id": child(ROOT, ROLES, name), "name": name, "properties": found}

    def assign(self, scope, name, properties):
        role, principal = (
            properties["roleDefinitionId"].rpartition("/")[2],
            properties["principalId"],
        )
        try:
            self.role(role, scope)
        except ArmError as error:
            error.status = 400
            raise
        if properties.get("principalType") != "ServicePrincipal":
            raise ArmError(400, "PrincipalNotFound", f"{principal} is not in the directory.")
        for key, each in self.assignments.items():
            if (each.scope.lower(), each.principal, each.role) == (scope.lower(), principal, role):
                if key != name:
                    raise ArmError(409, "RoleAssignmentExists", "It already exists.")
                return self._describe(each)
        path, at = child(scope, ASSIGNMENTS, str(uuid.UUID(name))), time.time() + self.role_seconds
        self.assignments[name] = Assignment(path, scope, principal, role, at)
        return self._describe(self.assignments[name])

    def assigned(self, scope, condition):
        found = re.fullmatch(r"atScope\(\) and assignedTo\('([\w-]+)'\)", condition)
        if not found:
            raise ArmError(400, "UnsupportedQuery", f"The filter '{condition}' is not supported.")
        return [
            self._describe(each)
            for each in self.assignments.values()
            if each.principal == found[1] and is_within(scope, each.scope)
        ]

    def forget(self, scope):
        self.assignments = {
            k: v for k, v in self.assignments.items() if not is_within(v.scope, scope)
        }

    def _describe(self, held):
        properties = {"roleDefinitionId": child(ROOT, ROLES, held.role), "scope": held.scope}
        return {"id": held.id, "properties": {**properties, "principalId": held.principal}}


def expired():
    return ArmError(401, "ExpiredAuthenticationToken", "The access token has expired.")


def denied(principal, action, scope):
    return ArmError(
        403,
        "AuthorizationFailed",
        f"The client '{principal}' does not have authorization to perform action '{action}' over "
        f"scope '{scope}' or the scope is invalid.",
    )
