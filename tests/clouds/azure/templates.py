"""Reading a deployment's template, and all that Azure checks before it accepts one."""

import base64
import collections
import re

from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from tests.clouds.azure import catalog, limits, models, resources, wire
from tests.clouds.azure.wire import ArmError

_OF_THE_TEMPLATE = ("type", "apiVersion", "name", "dependsOn", "scope")
_MODELS = {
    wire.VMS: "VirtualMachine",
    wire.SCHEDULES: "Schedule",
    wire.ASSIGNMENTS: "RoleAssignmentCreateParameters",
}


def evaluate(properties):
    """The template's resources. Of the expressions, only a parameter is known here."""
    template, given = properties["template"], properties.get("parameters", {})
    if template["parameters"].keys() != given.keys() or len(template["resources"]) > 800:
        raise _invalid("Its parameters do not match, or it has more than 800 resources.")

    def value(node):
        if isinstance(node, dict):
            return {value(key): value(each) for key, each in node.items()}
        if isinstance(node, list):
            return [value(each) for each in node]
        if not (isinstance(node, str) and node.startswith("[") and node.endswith("]")):
            return node
        if node.startswith("[["):
            return node[1:]
        if found := re.fullmatch(r"\[parameters\('(\w+)'\)]", node):
            return given[found[1]]["value"]
        raise _invalid(f"Unable to parse the expression '{node}'.")

    found = value(template["resources"])
    named = {each["name"] for each in found}
    if any(other not in named for each in found for other in each.get("dependsOn", ())):
        raise _invalid("A resource depends on one that it does not define.")
    return found


def body_of(resource):
    return {key: value for key, value in resource.items() if key not in _OF_THE_TEMPLATE}


def scope_of(resource, group):
    return f"{group}/providers/{resource['scope']}" if "scope" in resource else group


def preflight(cloud, principal, group, found):
    wanted = collections.Counter()
    try:
        for resource in found:
            path = wire.child(scope_of(resource, group), resource["type"], resource["name"])
            models.check_route("PUT", path, resource["apiVersion"])
            models.check_body(_MODELS[resource["type"]], body_of(resource))
            cloud.auth.require(principal, f"{resource['type']}/write", path)
            cloud.register_for(principal, resource["type"].partition("/")[0])
            if resource["type"] == wire.VMS:
                wanted.update(_check_vm(cloud, principal, resource))
        if cloud.take_fault(("quota",), "launch"):
            raise limits.exceeded("cores", found[0]["location"], 0, 0, wanted["cores"])
        cloud.quotas.check(found[0]["location"], wanted)
    except ArmError as error:
        message = "The template deployment is not valid. See inner errors for details."
        raise ArmError(400, "InvalidTemplateDeployment", message, [error]) from None


def check_references(cloud, vm):
    """Azure finds these out only as it creates the VM."""
    for card, joined in _network(vm):
        cloud.resources.referenced(joined["subnet"]["id"].rsplit("/", 2)[0], vm["location"])
        cloud.resources.subnet(joined["subnet"]["id"])
        for each in (
            card.get("networkSecurityGroup"),
            *joined.get("applicationSecurityGroups", ()),
        ):
            if each:
                cloud.resources.referenced(each["id"], vm["location"])
    for each in vm.get("identity", {}).get("userAssignedIdentities", ()):
        cloud.resources.referenced(each)


def _check_vm(cloud, principal, vm):
    resources.check_common(vm)
    has, location = vm["properties"], vm["location"]
    size = catalog.SIZES.get(has["hardwareProfile"]["vmSize"])
    _require(size, "vmSize")
    is_spot = has.get("priority") == "Spot"
    is_in_zone = {*vm.get("zones", ())} <= {*catalog.zones_of(size, location)}
    is_barred = size.is_retired and cloud.account == "new"
    if is_barred or not is_in_zone or (is_spot and not size.has_spot):
        raise ArmError(409, "SkuNotAvailable", f"{size.name} is not available in {location}.")
    _require(is_spot or not {"evictionPolicy", "billingProfile"} & {*has}, "evictionPolicy")
    _check_boot(cloud, vm, size)
    for card, joined in _network(vm):
        _require(size.cpus > 1 or not card.get("enableAcceleratedNetworking"), "networking")
        address = joined.get("publicIPAddressConfiguration")
        _require(not address or address["sku"]["name"] == "Standard", "publicIPAddress.sku")
        cloud.auth.require(
            principal, f"{wire.NETWORKS}/subnets/join/action", joined["subnet"]["id"]
        )
        if group := card.get("networkSecurityGroup"):
            cloud.auth.require(principal, f"{wire.SECURITY_GROUPS}/join/action", group["id"])
    for each in vm.get("identity", {}).get("userAssignedIdentities", ()):
        cloud.auth.require(principal, f"{wire.IDENTITIES}/assign/action", each)
    public = sum("publicIPAddressConfiguration" in joined for _, joined in _network(vm))
    return {**limits.needs(size, is_spot), "PublicIPAddresses": public}


def _check_boot(cloud, vm, size):
    storage, system = vm["properties"]["storageProfile"], vm["properties"]["osProfile"]
    reference, disk = storage["imageReference"], storage["osDisk"]
    image = catalog.Image() if "id" in reference else catalog.image(cloud.images, **reference)
    _require(image.architecture == size.architecture, "imageReference")
    if image.plan != vm.get("plan"):
        raise ArmError(400, "VMMarketplaceInvalidInput", "The plan must be that of the image.")
    _require(disk.get("diskSizeGB", image.gb) >= image.gb, "osDisk.diskSizeGB")
    is_premium = disk["managedDisk"]["storageAccountType"].startswith("Premium")
    _require(size.is_premium or not is_premium, "osDisk.managedDisk.storageAccountType")
    _require(
        re.fullmatch(r"[a-zA-Z0-9.-]{0,63}[a-zA-Z0-9]", system["computerName"]), "computerName"
    )
    _require(system["adminUsername"] not in ("admin", "root"), "adminUsername")
    _require(len(base64.b64decode(system["customData"], validate=True)) <= 65535, "customData")
    keys = system["linuxConfiguration"]["ssh"]["publicKeys"]
    home = f"/home/{system['adminUsername']}/.ssh/authorized_keys"
    _require(keys and all(each["path"] == home for each in keys), "ssh.publicKeys")
    for each in keys:
        load_ssh_public_key(each["keyData"].encode())


def _network(vm):
    for card in vm["properties"]["networkProfile"]["networkInterfaceConfigurations"]:
        for each in card["properties"]["ipConfigurations"]:
            yield card["properties"], each["properties"]


def _require(condition, parameter):
    if not condition:
        raise ArmError(400, "InvalidParameter", f"The value of parameter {parameter} is invalid.")


def _invalid(why):
    return ArmError(400, "InvalidTemplate", f"Deployment template validation failed. {why}")
