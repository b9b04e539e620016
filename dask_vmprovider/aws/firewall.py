"""Security groups: finding the user's, and making ours."""

from __future__ import annotations

import time
from collections.abc import Sequence

from dask_vmprovider.aws.api import (
    CONSISTENCY_SECONDS,
    Api,
    Description,
    attempts,
    filters,
    tag_specification,
    tags_of,
)
from dask_vmprovider.aws.errors import code_of
from dask_vmprovider.errors import NetworkError, TransientError, VMProviderError
from dask_vmprovider.firewall import NAME_PREFIX, Firewall
from dask_vmprovider.model import FORMAT_LABEL, LABEL_FORMAT, LABEL_PREFIX, ClusterIdentity

NOT_FOUND = "InvalidGroup.NotFound"
_DUPLICATE, _NO_RULE = "InvalidPermission.Duplicate", "InvalidPermission.NotFound"
_CREATED_TAG = LABEL_PREFIX + "created"
"""EC2 does not say when a group was made."""

Rule = tuple[int | None, str]
"""A TCP port and an address range, or None (all traffic) and a group's id."""


class SecurityGroups:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.made: dict[str, tuple[str | None, float]] = {}
        """The cluster and the time of each group made here, which listings may not show yet."""

    def find(self, vpc: str, wanted: Sequence[str]) -> list[str]:
        """The ids of the user's own groups, given by id or by name."""
        groups = self._describe({"vpc-id": [vpc]})
        ids = {group[key]: group["GroupId"] for group in groups for key in ("GroupName", "GroupId")}
        if missing := [each for each in wanted if each not in ids]:
            raise NetworkError(
                f"There is no security group {', '.join(missing)} in {vpc} ({self._api.region}).",
                "Check security_groups=. For groups of another VPC, pass vpc= or subnet_id= too.",
            )
        return list(dict.fromkeys(ids[each] for each in wanted))

    def ensure(self, vpc: str, firewall: Firewall, cluster: ClusterIdentity) -> str:
        """The id of our group, with all its rules. Other processes may be doing the same."""
        name = firewall.name(vpc)
        for _ in attempts(CONSISTENCY_SECONDS):
            group = self._existing(vpc, name) or self._create(vpc, name, firewall, cluster)
            if group and self._complete(group, firewall):
                return str(group["GroupId"])
        raise TransientError(
            f"EC2 has made the security group {name}, but still does not show it after "
            f"{CONSISTENCY_SECONDS:.0f} s.",
            "Try again.",
        )

    def admit(
        self, cluster_id: str, ports: Sequence[int], note: str, ranges: Sequence[str]
    ) -> None:
        """Make these the only ranges whose rules have this description."""
        wanted = {(port, source) for port in ports for source in ranges}
        for _ in attempts(CONSISTENCY_SECONDS):
            groups = self._describe({"group-name": [NAME_PREFIX + cluster_id]})
            own = [each for each, (owner, _) in self.made.copy().items() if owner == cluster_id]
            if groups or not any(map(self.is_new, own)):
                break
        for group in groups:
            changes = (
                ("authorize_security_group_ingress", wanted - _rules(group), note, _DUPLICATE),
                ("revoke_security_group_ingress", _rules(group, note) - wanted, "", _NO_RULE),
            )
            for method, rules, description, done_already in changes:
                permissions = [_permission(rule, description) for rule in rules]
                for _ in attempts(CONSISTENCY_SECONDS) if rules else ():
                    try:
                        self._api.call(method, GroupId=group["GroupId"], IpPermissions=permissions)
                    except VMProviderError as error:
                        if code_of(error) == NOT_FOUND and self.is_new(group["GroupId"]):
                            continue
                        if code_of(error) != done_already:
                            raise
                    break

    def is_new(self, group_id: str) -> bool:
        """Whether EC2 may deny that the group exists only because it is so young."""
        made = self.made.get(group_id)
        return made is not None and time.monotonic() - made[1] < CONSISTENCY_SECONDS

    def _describe(self, wanted: dict[str, list[str]]) -> list[Description]:
        return self._api.pages(
            "describe_security_groups", "SecurityGroups", Filters=filters(wanted)
        )

    def _existing(self, vpc: str, name: str) -> Description | None:
        for group in self._describe({"vpc-id": [vpc], "group-name": [name]}):
            if FORMAT_LABEL not in tags_of(group):
                raise NetworkError(
                    f"The security group {name} ({group['GroupId']}) lacks our tag "
                    f"{FORMAT_LABEL}, so it is not ours to change.",
                    "Delete it, or use it as it is with security_groups=.",
                )
            return group
        return None

    def _create(
        self, vpc: str, name: str, firewall: Firewall, cluster: ClusterIdentity
    ) -> Description | None:
        own = {**cluster.labels(), _CREATED_TAG: str(int(time.time()))}
        tags = own if firewall.cluster_id else {FORMAT_LABEL: LABEL_FORMAT}
        try:
            group = self._api.call(
                "create_security_group",
                GroupName=name,
                Description="Dask clusters made by dask-vmprovider",
                VpcId=vpc,
                TagSpecifications=[tag_specification("security-group", tags)],
            )
        except VMProviderError as error:
            if code_of(error) == "InvalidGroup.Duplicate":
                return None
            raise
        self.made[group["GroupId"]] = firewall.cluster_id, time.monotonic()
        return group

    def _complete(self, group: Description, firewall: Firewall) -> bool:
        """Add the missing rules: its maker may have died first. False means look again."""
        group_id = group["GroupId"]
        wanted: list[Rule] = [(None, group_id)]
        wanted += [(port, source) for port in firewall.ports for source in firewall.sources]
        present = _rules(group)
        missing = [_permission(rule) for rule in dict.fromkeys(wanted) if rule not in present]
        if not missing:
            return True
        for _ in attempts(CONSISTENCY_SECONDS):
            try:
                self._api.call(
                    "authorize_security_group_ingress", GroupId=group_id, IpPermissions=missing
                )
            except VMProviderError as error:
                if code_of(error) not in (NOT_FOUND, _DUPLICATE):
                    raise
                if code_of(error) != NOT_FOUND or not self.is_new(group_id):
                    break
            else:
                return True
        return False


def creation_time(group: Description) -> float | None:
    """None for a shared group, and for one that an earlier release made."""
    text = tags_of(group).get(_CREATED_TAG, "")
    return float(text) if text.isdecimal() else None


def _rules(group: Description, note: str | None = None) -> set[Rule]:
    """With a ``note``, only those that have it for their description."""
    rules: set[Rule] = set()
    for each in group.get("IpPermissions", []):
        if each["IpProtocol"] == "-1" and note is None:
            rules |= {(None, pair["GroupId"]) for pair in each.get("UserIdGroupPairs", [])}
        elif each["IpProtocol"] == "tcp" and each["FromPort"] == each["ToPort"]:
            sources = (s for s in each.get("IpRanges", []) if note in (None, s.get("Description")))
            rules |= {(each["FromPort"], source["CidrIp"]) for source in sources}
    return rules


def _permission(rule: Rule, note: str = "") -> Description:
    port, source = rule
    if port is None:
        return {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": source}]}
    ranges = [{"CidrIp": source, **({"Description": note} if note else {})}]
    return {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, "IpRanges": ranges}
