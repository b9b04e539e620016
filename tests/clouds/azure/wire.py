"""Paths, errors and pages, as Resource Manager has them."""

import datetime
from dataclasses import dataclass
from urllib.parse import unquote, urlencode

from tests.clouds.web import Response

SUBSCRIPTION = "11111111-2222-3333-4444-555555555555"
TENANT = "99999999-8888-7777-6666-555555555555"
ROOT = f"/subscriptions/{SUBSCRIPTION}"
GROUPS = "Microsoft.Resources/subscriptions/resourceGroups"
VMS = "Microsoft.Compute/virtualMachines"
DISKS = "Microsoft.Compute/disks"
CARDS = "Microsoft.Network/networkInterfaces"
ADDRESSES = "Microsoft.Network/publicIPAddresses"
NETWORKS = "Microsoft.Network/virtualNetworks"
SECURITY_GROUPS = "Microsoft.Network/networkSecurityGroups"
APPLICATION_GROUPS = "Microsoft.Network/applicationSecurityGroups"
IDENTITIES = "Microsoft.ManagedIdentity/userAssignedIdentities"
ASSIGNMENTS = "Microsoft.Authorization/roleAssignments"
ROLES = "Microsoft.Authorization/roleDefinitions"
SCHEDULES = "Microsoft.DevTestLab/schedules"
DEPLOYMENTS = "Microsoft.Resources/deployments"
_SPELLINGS = {
    each.lower(): each
    for each in (VMS, DISKS, CARDS, ADDRESSES, SCHEDULES, ASSIGNMENTS, ROLES, DEPLOYMENTS)
}


class ArmError(Exception):
    def __init__(self, status, code, message, details=(), headers=None):
        super().__init__(f"{code}: {message}")
        self.status, self.headers = status, headers or {}
        self.json = {"code": code, "message": message}
        if details:
            self.json["details"] = [each.json for each in details]

    def response(self):
        response = Response.json({"error": self.json}, self.status)
        response.headers |= self.headers
        return response


@dataclass
class Target:
    """What a path names: ``SCOPE/providers/KIND/NAME/REST``, a group, or the subscription."""

    path: str
    scope: str
    kind: str
    name: str = ""
    rest: tuple = ()

    @classmethod
    def of(cls, path):
        path = unquote(path)
        words = path.split("/")
        marks = [n for n, word in enumerate(words) if word.lower() == "providers"]
        if not marks:
            kind = GROUPS if len(words) > 3 else "Microsoft.Resources/subscriptions"
            return cls(path, ROOT, kind, "".join(words[4:5]))
        scope, (namespace, *more) = "/".join(words[: marks[-1]]), words[marks[-1] + 1 :]
        if more in ([], ["register"]):
            return cls(path, scope, "Microsoft.Resources/providers", namespace, tuple(more))
        kind = f"{namespace}/{more[0]}"
        return cls(
            path, scope, _SPELLINGS.get(kind.lower(), kind), "".join(more[1:2]), tuple(more[2:])
        )

    @property
    def id(self):
        return self.path if self.kind == GROUPS else child(self.scope, self.kind, self.name)

    def is_a(self, kind):
        return self.kind.lower() == kind.lower()


def child(scope, kind, name):
    return f"{scope}/providers/{kind}/{name}"


def group_of(resource_id):
    return "/".join(resource_id.split("/")[:5])


def is_within(resource_id, scope):
    return f"{resource_id}/".lower().startswith(f"{scope}/".lower())


def shouted(resource_id):
    """As some services give an id back: with its group in capitals."""
    words = resource_id.split("/")
    return "/".join([*words[:4], words[4].upper(), *words[5:]])


def timestamp(seconds):
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime(
        "%Y-%m-%dT%H:%M:%S.%f0+00:00"
    )


def page(items, request, url, size):
    first = int(request.query.get("$skiptoken", 0))
    reply = {"value": items[first : first + size]}
    if items[first + size :]:
        query = urlencode({**request.query, "$skiptoken": first + size})
        reply["nextLink"] = f"{url}{request.path}?{query}"
    return Response.json(reply)
