"""What clusters leave that is no VM: disks, firewall rules and unfinished images."""

from __future__ import annotations

import contextlib
import shlex
import uuid
from collections import defaultdict
from collections.abc import Sequence

from dask_vmprovider.errors import ConfigurationError, TransientError
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import creation_time
from dask_vmprovider.gcp.baking import IMAGE
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.firewall import Rule
from dask_vmprovider.gcp.lookups import Project
from dask_vmprovider.gcp.outages import partial_listing
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.gcp.tpu.compute import REQUESTS
from dask_vmprovider.model import CLUSTER_LABEL, VM, Resource, VMState

DISK = "disk"
RULE = "firewall rule"
_COMMANDS = {DISK: "disks", RULE: "firewall-rules", IMAGE: "images"}


def disks(project: Project, cluster_id: str | None) -> list[Resource]:
    fields = "name,zone,labels,users,status,creationTimestamp"
    listed, missing = project.inventory.everywhere("disks.aggregatedList", fields, cluster_id)
    if hiding := project.outages.hiding(cluster_id, missing):
        raise partial_listing(hiding)
    return [
        Resource(
            DISK,
            disk["name"],
            disk["labels"][CLUSTER_LABEL],
            names.last(disk["zone"]),
            creation_time(disk),
        )
        for disk in listed
        if "zone" in disk and not disk.get("users") and disk["status"] in ("READY", "FAILED")
    ]


def rules(project: Project, cluster_id: str | None) -> list[Resource]:
    ours = [rule for rule in project.rules.ours() if cluster_id in (None, rule.cluster_id)]
    used = _tags_in_use(project, None) if any(not rule.cluster_id for rule in ours) else set()
    unused = (rule for rule in ours if rule.cluster_id or rule.tag not in used)
    return [
        Resource(RULE, rule.name, rule.cluster_id, created=rule.created, prepared=True)
        for rule in unused
    ]


def remove(project: Project, resource: Resource) -> None:
    api = project.api
    if resource.kind == DISK:
        where = {"zone": resource.zone, "disk": resource.id}
        with contextlib.suppress(NotFoundError):
            api.complete(api.call("disks.delete", requestId=str(uuid.uuid4()), **where))
    elif resource.kind == IMAGE:
        project.baked.delete(resource.id)
    elif resource.kind == RULE and (rule := Rule.named(resource.id)):
        # Compute Engine would allow it, and leave those VMs cut off or wide open.
        if rule.tag in _tags_in_use(project, rule.cluster_id):
            raise TransientError(f"VMs still use the {resource}.", "Delete them first.")
        project.rules.delete(rule.name)
    else:
        raise ConfigurationError(f"The {resource} was not made by this library.")


def removal_command(project: Project, things: Sequence[VM | Resource]) -> str:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    commands = []
    for thing in sorted(things, key=lambda thing: not isinstance(thing, VM)):
        if isinstance(thing, Resource):
            groups[_COMMANDS[thing.kind], thing.zone].append(thing.id)
        elif tpu_catalog.is_slice(thing.machine_type):
            is_request = f"/{REQUESTS}/" in thing.id
            verb = ["queued-resources", "delete", "--force"] if is_request else ["tpu-vm", "delete"]
            commands.append(
                ["tpus", *verb, thing.name, "--zone", thing.zone, "--project", project.id]
            )
        else:
            groups["instances", thing.zone].append(thing.name)
    for (kind, zone), members in groups.items():
        where = ["--zone", zone] if zone else []
        where += ["--project", project.host if kind == _COMMANDS[RULE] else project.id]
        commands.append([kind, "delete", *members, *where])
    return "\n".join(shlex.join(["gcloud", "compute", *command]) for command in commands)


def _tags_in_use(project: Project, cluster_id: str | None) -> set[str]:
    """The tags of the VMs that are not on their way out."""
    instances, missing = project.inventory.instances(cluster_id)
    slices, missing_tpus = project.slices.with_tags(cluster_id)
    if missing or missing_tpus:
        raise partial_listing(missing | missing_tpus)
    tags = (instance.get("tags", {}).get("items", []) for instance in instances)
    tagged = [*zip(project.deletions.mark(instances), tags, strict=True), *slices]
    return {tag for vm, its in tagged if vm.state is not VMState.DELETING for tag in its}
