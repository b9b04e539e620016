"""Listing, terminating, stopping, starting and retagging instances."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dask_vmprovider.aws.api import (
    CONSISTENCY_SECONDS,
    Api,
    Description,
    attempts,
    filters,
    tags_of,
)
from dask_vmprovider.aws.errors import code_of, death_remedy
from dask_vmprovider.errors import ConfigurationError, TransientError, VMProviderError
from dask_vmprovider.model import CLUSTER_LABEL, GROUP_LABEL, LABEL_PREFIX, VM, VMState, vm_name

FIRST_TAG = LABEL_PREFIX + "first"
"""A batch shares its tags, so a VM's number is this one plus its launch index."""
BATCH = 1000
"""The most instances on a page, or in one call to terminate."""
_REMEMBERED_SECONDS = 1800
"""EC2 lists a terminated VM for about an hour, so a younger one that it denies is still new."""
_MOST_DENIALS = 20
"""A policy that forbids terminating any VM of a cluster blames them one at a time."""
_STATES = {
    "pending": VMState.PENDING,
    "running": VMState.RUNNING,
    "stopping": VMState.STOPPED,
    "stopped": VMState.STOPPED,
    "shutting-down": VMState.DELETING,
    "terminated": VMState.DELETING,
}


def marked(cluster_id: str | None) -> dict[str, list[str]]:
    """The filter for what is one cluster's, or any cluster's."""
    if cluster_id is None:
        return {"tag-key": [CLUSTER_LABEL]}
    return {f"tag:{CLUSTER_LABEL}": [cluster_id]}


def describe(api: Api, wanted: Mapping[str, Iterable[str]]) -> list[Description]:
    batches = api.pages(
        "describe_instances", "Reservations", Filters=filters(wanted), MaxResults=BATCH
    )
    return [instance for batch in batches for instance in batch["Instances"]]


def as_vm(instance: Description, launched_with: Mapping[str, str] | None = None) -> VM:
    tags = {**(launched_with or {}), **tags_of(instance)}
    name = instance["InstanceId"]
    if tags.get(FIRST_TAG, "").removeprefix("-").isdecimal() and GROUP_LABEL in tags:
        number = int(tags[FIRST_TAG]) + instance.get("AmiLaunchIndex", 0)
        name = vm_name(tags[CLUSTER_LABEL], tags[GROUP_LABEL], number)
    # Every field is optional in EC2's model, and one odd VM must not fail a whole teardown.
    state = _STATES.get(instance.get("State", {}).get("Name"), VMState.PENDING)
    ended = state in (VMState.STOPPED, VMState.DELETING)
    why = instance.get("StateReason", {}) if ended else {}
    # LaunchTime moves with each start, while the first interface stays attached.
    attached = [each.get("Attachment", {}) for each in instance.get("NetworkInterfaces", [])]
    times = [instance.get("LaunchTime"), *(each.get("AttachTime") for each in attached)]
    return VM(
        id=instance["InstanceId"],
        name=name,
        labels={key: value for key, value in tags.items() if key != FIRST_TAG},
        zone=instance.get("Placement", {}).get("AvailabilityZone", ""),
        machine_type=instance.get("InstanceType", ""),
        state=state,
        created=min((each.timestamp() for each in times if each), default=time.time()),
        spot=instance.get("InstanceLifecycle") == "spot",
        private_address=instance.get("PrivateIpAddress") or None,
        public_address=instance.get("PublicIpAddress") or None,
        reason=why.get("Message", ""),
        remedy=death_remedy(why),
    )


def terminate(api: Api, vms: Sequence[VM]) -> None:
    failures: list[VMProviderError] = []
    left = {vm.id: vm for vm in vms}
    for _ in attempts(CONSISTENCY_SECONDS):
        pending = list(left.values())
        unknown = [
            vm
            for start in range(0, len(pending), BATCH)
            for vm in _terminate_batch(api, pending[start : start + BATCH], failures)
        ]
        left = {vm.id: vm for vm in unknown if _may_yet_appear(vm)}
        if not left:
            break
    if failures:
        raise failures[0]
    if left:
        raise TransientError(
            f"EC2 launched {', '.join(left)} but still denies it after "
            f"{CONSISTENCY_SECONDS:.0f} s, so it may be running.",
            "Try again.",
        )


def _may_yet_appear(vm: VM) -> bool:
    return vm.state != VMState.DELETING and time.time() - vm.created < _REMEMBERED_SECONDS


def _terminate_batch(api: Api, vms: list[VM], failures: list[VMProviderError]) -> list[VM]:
    """Returns those that EC2 does not know. One bad id fails a call, so the rest go again."""
    unknown: list[VM] = []
    denials: Counter[str | None] = Counter()
    parts = [vms]
    while parts:
        part = [vm for vm in parts.pop() if denials[vm.labels.get(CLUSTER_LABEL)] < _MOST_DENIALS]
        if not part:
            continue
        try:
            api.call("terminate_instances", InstanceIds=[vm.id for vm in part])
        except VMProviderError as error:
            named = set(re.findall(r"\bi-\w+", error.cause))
            blamed = [vm for vm in part if vm.id in named or len(part) == 1]
            if code_of(error).startswith("InvalidInstanceID."):
                unknown += blamed
            else:
                failures.append(error)
                if code_of(error) != "OperationNotPermitted":
                    denials.update(vm.labels.get(CLUSTER_LABEL) for vm in blamed)
                    if not blamed:
                        continue
            if not blamed:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
            elif len(part) > 1:
                parts.append([vm for vm in part if vm.id not in named])
    return unknown


SETTLING_SECONDS = 600.0
"""A guest may take minutes to shut down, and cannot be started until it has."""
_FILTER_VALUES = 200


def stop(api: Api, vms: Sequence[VM]) -> None:
    if spot := [vm.name for vm in vms if vm.spot]:
        raise ConfigurationError(
            f"EC2 cannot stop a one-time spot VM: {', '.join(spot)}.", "Scale those away first."
        )
    _change_state(api, "stop_instances", vms)


def start(api: Api, vms: Sequence[VM]) -> None:
    _change_state(api, "start_instances", vms)


def relabel(api: Api, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
    changes = {
        "create_tags": [{"Key": k, "Value": v} for k, v in labels.items() if v is not None],
        "delete_tags": [{"Key": k} for k, v in labels.items() if v is None],
    }
    for ids in _batches(vms, BATCH):
        for method, tags in changes.items():
            if tags:
                _once_known(api, method, Resources=ids, Tags=tags)


def _change_state(api: Api, method: str, vms: Sequence[VM]) -> None:
    """One instance in the wrong state fails a call. Most get over it; terminated ones do not."""
    for ids in _batches(vms, _FILTER_VALUES):
        wait = attempts(SETTLING_SECONDS)
        while ids:
            try:
                _once_known(api, method, InstanceIds=ids)
                break
            except VMProviderError as error:
                if code_of(error) != "IncorrectInstanceState" or not next(wait, False):
                    raise
            ended = {"instance-id": ids, "instance-state-name": ["shutting-down", "terminated"]}
            gone = {each["InstanceId"] for each in describe(api, ended)}
            ids = [each for each in ids if each not in gone]


def _once_known(api: Api, method: str, **arguments: Any) -> None:
    wait = attempts(CONSISTENCY_SECONDS)
    while True:
        try:
            api.call(method, **arguments)
            return
        except VMProviderError as error:
            new = re.fullmatch(r"Invalid(Instance)?ID\.NotFound", code_of(error))
            if not new or not next(wait, False):
                raise


def _batches(vms: Sequence[VM], size: int) -> list[list[str]]:
    return [[vm.id for vm in vms[at : at + size]] for at in range(0, len(vms), size)]
