"""The IAM permissions behind each call that the provider makes, by what they are needed for."""

from __future__ import annotations

_NODES = "tpu:projects.locations."
ACT_AS = "iam.serviceAccounts.actAs"
CALLS: dict[str, dict[str, tuple[str, ...]]] = {
    "every cluster": {
        "acceleratorTypes.list": ("compute.acceleratorTypes.list",),
        "disks.aggregatedList": ("compute.disks.list",),
        "disks.delete": ("compute.disks.delete",),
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
