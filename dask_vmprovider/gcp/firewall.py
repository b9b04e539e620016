"""A ``Firewall`` as rules that apply only to VMs with our network tag."""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from dask_vmprovider.errors import NetworkError, PermissionDeniedError, TransientError
from dask_vmprovider.firewall import EVERYONE, NAME_PREFIX, Firewall
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api, Json, creation_time
from dask_vmprovider.gcp.errors import AlreadyExistsError, NotFoundError
from dask_vmprovider.model import SCHEDULER

# The lowest number wins. The denial comes just before 1000, the default for a rule, so that no
# network-wide opening reaches our VMs unless someone has given it a priority on purpose.
ALLOW_PRIORITY = 990
DENY_PRIORITY = 995
FRESH_SECONDS = 3.0
"""Rules that were seen this recently are not listed again."""
_COMPARED = ("priority", "allowed", "denied", "sourceRanges", "sourceTags", "targetTags")
_FIELDS = ",".join(("name", "description", "network", "disabled", "creationTimestamp", *_COMPARED))
_NAME = re.compile(
    rf"({NAME_PREFIX}(?:shared-\w+|([-\w]+)))-(?:closed|members|(?:clients|extra)[0-9a-f]*)"
)


@dataclass(frozen=True)
class Rule:
    name: str
    tag: str
    cluster_id: str | None
    created: float | None = None

    @classmethod
    def named(cls, name: str, created: float | None = None) -> Rule | None:
        match = _NAME.fullmatch(name)
        return cls(name, match[1], match[2], created) if match else None


def network_tags(tag: str, group: str) -> list[str]:
    return [tag, f"{tag}-{SCHEDULER}"] if group == SCHEDULER else [tag]


class Rules:
    def __init__(self, api: Api, host_project: str, extra_ports: tuple[int, ...]) -> None:
        self._extra_ports = extra_ports
        self._api = api
        self._project = host_project
        self._has_listed = False
        self._last_seen = 0.0
        # Rules take no labels. Projects that share a VPC cannot see each other's VMs, so each
        # keeps rules of its own.
        self._mark = f"Made by dask-vmprovider for project {api.project}."

    def tag(self, firewall: Firewall, network: str) -> str:
        return firewall.name(" ".join([self._api.project, network, *map(str, self._extra_ports)]))

    def admit_ssh(self, vm_tags: Set[str]) -> bool:
        """Whether one of the rules for these tags comes before our denial, and opens port 22."""
        return any(
            protocol["IPProtocol"] in ("tcp", "all")
            and any(
                int(span.split("-")[0]) <= 22 <= int(span.split("-")[-1])
                for span in protocol.get("ports", ["22"])
            )
            for rule in self._list(".*")
            if rule["priority"] < DENY_PRIORITY and rule.get("sourceRanges")
            if not rule.get("disabled") and vm_tags & {*rule.get("targetTags", vm_tags)}
            for protocol in rule.get("allowed", ())
        )

    def ensure(self, firewall: Firewall, network: str) -> str:
        """Make whichever of the rules are missing, and return their tag."""
        tag = self.tag(firewall, network)
        wanted = self._bodies(firewall, tag, network)
        for _ in range(3):
            existing = {rule["name"]: rule for rule in self._list(f"{tag}-.*")}
            self._has_listed = True
            for body in wanted:
                if body["name"] in existing:
                    self._check(existing[body["name"]], body)
            missing = [body for body in wanted if body["name"] not in existing]
            if not (problem := self._insert(missing)):
                self._last_seen = time.monotonic()
                return tag
        raise TransientError(f"The firewall rules {tag}-* could not be made. {problem}")

    def admit(self, firewall: Firewall, computer: str, ranges: Sequence[str]) -> None:
        """A computer's rules are copies of those for clients, with its name at the end."""
        tag = firewall.name("")
        for _ in range(3):
            existing = {rule["name"]: rule for rule in self._list(f"{tag}-.*")}
            if f"{tag}-members" not in existing:
                return
            network = names.path_of(existing[f"{tag}-members"]["network"])
            missing = []
            for body in self._bodies(replace(firewall, sources=tuple(ranges)), tag, network):
                name = body["name"] + computer
                is_for_clients = "allowed" in body and "sourceRanges" in body
                if is_for_clients and {*existing.get(name, {}).get("sourceRanges", ())} != {
                    *ranges
                }:
                    if name in existing:
                        self.delete(name)
                    missing.append({**body, "name": name})
            if not (problem := self._insert(missing)):
                return
        raise TransientError(f"The firewall rules {tag}-* could not be changed. {problem}")

    def restore(self, firewall: Firewall, network: str) -> None:
        """Once a VM has the tag: a reap may have taken shared rules while no VM had it."""
        if not firewall.cluster_id and time.monotonic() - self._last_seen > FRESH_SECONDS:
            self.ensure(firewall, network)

    def ours(self) -> list[Rule]:
        try:
            found = self._list(f"{NAME_PREFIX}.*")
        except PermissionDeniedError:
            if self._has_listed:
                raise
            return []  # `ensure` lists first, so this account has made none
        rules = (
            Rule.named(r["name"], creation_time(r))
            for r in found
            if r.get("description") == self._mark
        )
        return [rule for rule in rules if rule]

    def delete(self, name: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._api.complete(self._mutate("firewalls.delete", firewall=name))

    def _bodies(self, firewall: Firewall, tag: str, network: str) -> list[Json]:
        everything = [{"IPProtocol": "all"}]
        ports = [{"IPProtocol": "tcp", "ports": [str(port) for port in firewall.ports]}]
        common = {
            "description": self._mark,
            "network": network,
            "direction": "INGRESS",
            "priority": ALLOW_PRIORITY,
            "targetTags": [tag],
        }
        own: dict[str, Json] = {
            "closed": {
                "denied": everything,
                "sourceRanges": [*EVERYONE],
                "priority": DENY_PRIORITY,
            },
            "members": {"allowed": everything, "sourceTags": [tag]},
            "clients": {
                "allowed": ports,
                "sourceRanges": [*dict.fromkeys(firewall.sources)],
                "targetTags": network_tags(tag, SCHEDULER)[1:],
            },
        }
        if self._extra_ports:
            own["extra"] = {
                "allowed": [{"IPProtocol": "tcp", "ports": [*map(str, self._extra_ports)]}],
                "sourceRanges": own["clients"]["sourceRanges"],
            }
        return [
            {**common, **fields, "name": f"{tag}-{role}"}
            for role, fields in own.items()
            if fields.get("sourceRanges") != []  # which Compute Engine would take for everyone
        ]

    def _insert(self, bodies: list[Json]) -> str:
        """Returns why the rules must be looked at again, or "" if all were made."""
        operations, problem = [], ""
        try:
            for body in bodies:
                try:
                    operations.append(self._mutate("firewalls.insert", body=body))
                except AlreadyExistsError as error:  # another cluster is starting too
                    problem = error.cause
        finally:
            # Even after an error: a rule that is still being made cannot be removed.
            finished = [self._api.finish(operation) for operation in operations]
        for failure in filter(None, map(self._api.failure, finished)):
            if not isinstance(failure, AlreadyExistsError | TransientError):
                raise failure
            problem = failure.cause
        return problem

    def _check(self, found: Json, wanted: Json) -> None:
        same = all(_unordered(found.get(key)) == _unordered(wanted.get(key)) for key in _COMPARED)
        if (
            not same
            or found.get("disabled")
            or names.path_of(found["network"]) != wanted["network"]
        ):
            raise NetworkError(
                f"The firewall rule {found['name']} has been changed or disabled.",
                f"Run `gcloud compute firewall-rules delete {found['name']} --project "
                f"{self._project}` to have it made again, or pass manage_firewall=False.",
            )

    def _list(self, pattern: str) -> list[Json]:
        where = {"project": self._project, "filter": f'name eq "{pattern}"'}
        return list(self._api.items("firewalls.list", _FIELDS, **where))

    def _mutate(self, method: str, **parameters: Any) -> Json:
        request_id = str(uuid.uuid4())
        return self._api.call(method, project=self._project, requestId=request_id, **parameters)


def _unordered(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _unordered(each)) for key, each in value.items())
    return frozenset(map(_unordered, value)) if isinstance(value, list) else value
