"""Azure's daily shutdown of a VM, as a dead man's switch: the client keeps moving its time."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from dask_vmprovider._support.threads import in_parallel
from dask_vmprovider.azure import errors, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import APIDisabledError, ConfigurationError, PermissionDeniedError
from dask_vmprovider.model import VM

_DAY = 86400
_FROZEN = 30 * 60
"""A change within this time of a shutdown takes effect only on the next day."""
_RENEW_AFTER = 15 * 60
_SLACK = 5 * 60
_LONGEST = 23 * 3600


def lead(options: AzureOptions) -> float:
    """How far ahead the time is set, so that a client may sleep for ``no_client_timeout``."""
    return min((options.no_client_timeout or _DAY) + _FROZEN + _RENEW_AFTER + _SLACK, _LONGEST)


def schedule(vm_id: str, location: str, tags: Mapping[str, str], at: float) -> tuple[str, Json]:
    """Its name, which Azure prescribes, and its body."""
    return f"shutdown-computevm-{names.name_of(vm_id)}", {
        "location": location,
        "tags": names.stamped(tags),
        "properties": {
            "status": "Enabled",
            "taskType": "ComputeVmShutdownTask",
            "dailyRecurrence": {"time": time.strftime("%H%M", time.gmtime(at))},
            "timeZoneId": "UTC",
            "targetResourceId": vm_id,
        },
    }


def obstacle(api: Api, group: str, location: str, tags: Mapping[str, str]) -> str:
    """Why no schedule can be made, if so. Rights in one group may not show what is registered.

    So this tries one for a VM that does not exist, which is the last thing that Azure checks.
    """
    name, body = schedule(names.path(group, names.VMS, "dask-vm-none"), location, tags, 0)
    path = names.path(group, names.SCHEDULES, name)
    try:
        api.call("PUT", path, body)
    except ConfigurationError as error:
        is_barred = errors.refusal_of(error).code == "RequestDisallowedByPolicy"
        is_barred |= isinstance(error, PermissionDeniedError | APIDisabledError)
        return error.cause if is_barred else ""
    api.delete(path)
    return ""


def postpone(api: Api, options: AzureOptions, vms: Sequence[VM]) -> float | None:
    """Also makes the schedule of a VM that has none."""
    guarded = [vm for vm in vms if vm.labels.get(names.SHUTDOWN_TAG) == "on"]
    if not guarded:
        return None
    group, now, ahead = names.group_of(guarded[0].id), time.time(), lead(options)
    seconds_left = {
        each["properties"].get("targetResourceId", "").lower(): _seconds_until(each, now)
        for each in api.existing(names.path(group, names.SCHEDULES))
    }

    def renew(vm: VM) -> float:
        left = seconds_left.get(vm.id.lower())
        if left is not None and ahead - _RENEW_AFTER < left <= ahead:
            return now + left
        name, body = schedule(vm.id, vm.zone.partition("-")[0], vm.labels, now + ahead)
        path = names.path(group, names.SCHEDULES, name)
        if left is not None and left < _FROZEN + 60:
            api.delete(path)
        if api.find(vm.id):  # one that has just gone takes no schedule
            api.put(path, body)
        return now + ahead

    return min(in_parallel(renew, guarded))


def _seconds_until(found: Json, now: float) -> float:
    digits = found["properties"].get("dailyRecurrence", {}).get("time", "0").replace(":", "")
    hours, minutes = divmod(int(digits), 100)
    return (hours * 3600 + minutes * 60 - now) % _DAY
