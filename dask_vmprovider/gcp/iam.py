"""The IAM permissions behind each call that the provider makes, and which the caller lacks."""

from __future__ import annotations

from dask_vmprovider.errors import APIDisabledError
from dask_vmprovider.gcp.api import Api
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.lookups import Project
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.model import Shape

_NODES = "tpu:projects.locations."
ACT_AS = "iam.serviceAccounts.actAs"
USE_TUNNEL = "iap.tunnelInstances.accessViaIAP"
CALLS: dict[str, dict[str, tuple[str, ...]]] = {
    "every cluster": {
        "acceleratorTypes.list": ("compute.acceleratorTypes.list",),
        "disks.aggregatedList": ("compute.disks.list",),
        "disks.delete": ("compute.disks.delete",),
        "disks.list": ("compute.disks.list",),
        "images.get": ("compute.images.get",),
        "images.getFromFamily": ("compute.images.getFromFamily",),
        "instances.aggregatedList": ("compute.instances.list",),
        "instances.bulkInsert": (
            "compute.disks.create",
            "compute.disks.setLabels",
            "compute.images.useReadOnly",
            "compute.instances.create",
            "compute.instances.setLabels",
            "compute.instances.setMetadata",
            "compute.instances.setTags",
            "compute.subnetworks.use",
            "compute.subnetworks.useExternalIp",
        ),
        "instances.delete": ("compute.instances.delete",),
        "instances.get": ("compute.instances.get",),
        "instances.getSerialPortOutput": ("compute.instances.getSerialPortOutput",),
        "instances.list": ("compute.instances.list",),
        "machineTypes.get": ("compute.machineTypes.get",),
        "machineTypes.list": ("compute.machineTypes.list",),
        "networks.get": ("compute.networks.get",),
        "regions.get": ("compute.regions.get",),
        "subnetworks.get": ("compute.subnetworks.get",),
        "zoneOperations.get": ("compute.zoneOperations.get",),
        "zoneOperations.list": ("compute.zoneOperations.list",),
        # Anyone may ask these.
        "cloudbilling:services.skus.list": (),
        "cloudresourcemanager:projects.testIamPermissions": (),
        "iam:projects.serviceAccounts.testIamPermissions": (),
    },
    "checking global quotas": {"projects.get": ("compute.projects.get",)},
    "firewall rules": {
        "firewalls.delete": ("compute.firewalls.delete", "compute.globalOperations.get"),
        "firewalls.insert": ("compute.firewalls.create", "compute.networks.updatePolicy"),
        "firewalls.list": ("compute.firewalls.list",),
    },
    "service_account": {
        "instances.bulkInsert": ("compute.instances.setServiceAccount", ACT_AS),
    },
    "pause": {
        "instances.setLabels": ("compute.instances.setLabels",),
        "instances.start": ("compute.instances.start",),
        "instances.stop": ("compute.instances.stop",),
    },
    "instance_template": {
        "instanceTemplates.get": ("compute.instanceTemplates.get",),
        "regionInstanceTemplates.get": ("compute.instanceTemplates.get",),
    },
    "placement_policy": {
        "instances.bulkInsert": ("compute.resourcePolicies.use",),
        "resourcePolicies.get": ("compute.resourcePolicies.get",),
    },
    "reservation": {"reservations.get": ("compute.reservations.get",)},
    "flex_start": {"instances.insert": ("compute.instances.create",)},
    "capacity advice": {"advice.capacity": ("compute.advice.capacity",)},
    "bake": {
        "images.delete": ("compute.images.delete", "compute.globalOperations.get"),
        "images.insert": ("compute.images.create", "compute.disks.useReadOnly"),
        "images.list": ("compute.images.list",),
        "images.setLabels": ("compute.images.setLabels",),
    },
    "near": {"storage:buckets.getStorageLayout": ("storage.objects.list",)},
    "TPU slices": {
        _NODES + "acceleratorTypes.get": ("tpu.acceleratortypes.get",),
        _NODES + "nodes.create": ("tpu.nodes.create",),
        _NODES + "nodes.delete": ("tpu.nodes.delete",),
        _NODES + "nodes.list": ("tpu.nodes.list",),
        _NODES + "operations.get": ("tpu.operations.get",),
        _NODES + "queuedResources.create": ("tpu.nodes.create",),
        _NODES + "queuedResources.delete": ("tpu.nodes.delete",),
        _NODES + "queuedResources.list": ("tpu.nodes.list",),
        _NODES + "runtimeVersions.get": ("tpu.runtimeversions.get",),
    },
}


def needed_for(*purposes: str) -> set[str]:
    return {name for each in purposes for needed in CALLS[each].values() for name in needed}


_OF_THE_NETWORK = ("compute.firewalls.", "compute.networks.", "compute.globalOperations.")


def missing(project: Project, shape: Shape, *, firewall: bool) -> list[str]:
    """What the caller lacks to run such workers."""
    options, api = project.options, project.api
    wishes = {
        "every cluster": True,
        "firewall rules": firewall,
        "service_account": options.service_account,
        "instance_template": options.instance_template,
        "placement_policy": "placement_policy" in shape.extras,
        "reservation": "reservation" in shape.extras,
        "TPU slices": any(map(tpu_catalog.is_slice, shape.machine_types)),
    }
    needed = needed_for(*(purpose for purpose, wished in wishes.items() if wished))
    if not options.public_ip:
        needed.discard("compute.subnetworks.useExternalIp")
    on_network = {name for name in needed if name.startswith(_OF_THE_NETWORK)}
    if project.host != project.id:
        # A shared VPC often grants these on one subnet, which a project's answer does not show.
        needed = {name for name in needed if not name.startswith("compute.subnetworks.")}
    asked = {project.id: needed - on_network}
    asked[project.host] = asked.get(project.host, set()) | on_network
    held: set[str] = set()
    for each, names in asked.items():
        held |= granted(api, each, names)
    if ACT_AS in needed - held and _may_act_as(project):
        held.add(ACT_AS)
    return sorted(needed - held)


def missing_to_bake(project: Project) -> list[str]:
    """Nothing, where the project cannot be asked."""
    needed = needed_for("bake")
    try:
        return sorted(needed - granted(project.api, project.id, needed))
    except APIDisabledError:
        return []


def granted(api: Api, project: str, permissions: set[str]) -> set[str]:
    """Those of them that the caller has on the whole project."""
    method = "cloudresourcemanager:projects.testIamPermissions"
    reply = api.call(method, resource=project, body={"permissions": sorted(permissions)})
    return set(reply.get("permissions", ()))


def _may_act_as(project: Project) -> bool:
    """That is usually granted on the one account. Where it cannot be asked, the launch tells."""
    email = project.options.service_account
    if email == "default":
        return True
    try:
        reply = project.api.call(
            "iam:projects.serviceAccounts.testIamPermissions",
            resource=f"projects/-/serviceAccounts/{email}",
            body={"permissions": [ACT_AS]},
        )
    except NotFoundError:
        return False
    except APIDisabledError:
        return True
    return bool(reply.get("permissions"))
