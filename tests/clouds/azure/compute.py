"""VMs, with the disk, network card and address that Azure makes for each."""

import base64
import copy
import secrets
import time
from dataclasses import dataclass, field

from tests.clouds.azure import catalog, wire
from tests.clouds.azure.wire import ArmError, child, is_within, shouted
from tests.clouds.base import Machine


@dataclass(eq=False)
class VM:
    id: str
    body: dict
    machine: Machine | None = None
    """None until it has a host."""
    failure: ArmError | None = None
    created: float = field(default_factory=time.time)
    parts: dict = field(default_factory=dict)
    """Each one's delete option, by id."""
    is_deallocated: bool = False
    is_evicted: bool = False
    was_seen_starting: bool = False
    gone_at: float | None = None
    """For one that was deleted before it had a host."""

    @property
    def size(self):
        return catalog.SIZES[self.body["properties"]["hardwareProfile"]["vmSize"]]

    @property
    def is_spot(self):
        return self.body["properties"].get("priority") == "Spot"

    @property
    def zone(self):
        return "-".join([self.body["location"], *self.body.get("zones", ())])

    @property
    def tags(self):
        return self.machine.labels if self.machine else self.body["tags"]

    @property
    def is_going(self):
        return self.machine.state.startswith("delet") if self.machine else bool(self.gone_at)

    @property
    def has_booted(self):
        return bool(self.machine and self.machine.booted and self.machine.booted <= time.time())


class Compute:
    def __init__(self, cloud):
        self._cloud = cloud
        self.vms = {}
        """By id, in lower case."""
        self.failing_deletions = 0

    def find(self, vm_id):
        return self.vms.get(vm_id.lower())

    def of(self, machine):
        return machine.record

    def living(self):
        return [vm for vm in list(self.vms.values()) if not vm.is_going]

    def visible(self, scope):
        since = time.time() - self._cloud.listing_lag
        return [vm for vm in self.vms.values() if is_within(vm.id, scope) and vm.created <= since]

    def card(self, machine):
        (found,) = (each for each in machine.record.parts if wire.CARDS in each)
        return self._cloud.resources.get(found)

    def create(self, vm_id, body, failure=None, delay=0.0):
        if self.find(vm_id):
            raise ArmError(409, "PropertyChangeNotAllowed", "Changing 'customData' is not allowed.")
        vm = self.vms[vm_id.lower()] = VM(vm_id, copy.deepcopy(body))
        if delay:
            self._cloud.later(delay, self._allocate, vm, failure)
        else:
            self._allocate(vm, failure)
        return vm

    def delete(self, vm):
        if self.failing_deletions:
            self.failing_deletions -= 1
        elif vm.machine:
            self._cloud.destroy(vm.machine)
        else:
            vm.gone_at = vm.gone_at or time.time() + self._cloud.deletion_seconds

    def delete_all(self, group):
        for vm in self.living():
            if is_within(vm.id, group):
                self.delete(vm)

    def deallocate(self, vm):
        if vm.machine:
            self._cloud.stop(vm.machine)
            vm.is_deallocated = True

    def start(self, vm):
        """The operation's error, if any."""
        if self._cloud.take_fault(("stockout",), "start"):
            return stockout(vm)
        self._cloud.start(vm.machine)
        return None

    def settle(self):
        for key, vm in list(self.vms.items()):
            is_gone = (
                vm.machine.state == "deleted"
                if vm.machine
                else (vm.gone_at or 2**62) <= time.time()
            )
            if is_gone:
                del self.vms[key]
                self._cloud.auth.forget(vm.id)
                self._release_parts(vm)

    def left_by(self, vm):
        """Nobody has confirmed that a card goes after an eviction or a failed allocation."""
        keeps_network = vm.is_evicted or vm.failure
        return [
            part
            for part, option in vm.parts.items()
            if option != "Delete" or (keeps_network and wire.DISKS not in part)
        ]

    def describe(self, vm):
        shown = copy.deepcopy({k: v for k, v in vm.body.items() if k != "properties"})
        hidden = ("osProfile", "networkProfile")
        has = {k: v for k, v in vm.body["properties"].items() if k not in hidden}
        state = self._provisioning(vm).partition("/")[0].title()
        has |= {"provisioningState": state, "timeCreated": wire.timestamp(vm.created)}
        name = vm.id.rpartition("/")[2]
        return {
            **shown,
            "id": shouted(vm.id),
            "name": name,
            "tags": dict(vm.tags),
            "properties": has,
        }

    def instance_view(self, vm):
        at = vm.machine.ended if vm.machine and vm.machine.ended else vm.created
        statuses = [
            {"code": f"ProvisioningState/{self._provisioning(vm)}", "time": wire.timestamp(at)}
        ]
        if vm.failure:
            statuses[0]["message"] = vm.failure.json["message"]
        if vm.machine and not vm.is_going:
            off = "deallocated" if vm.is_deallocated else "stopped"
            on = "running" if vm.was_seen_starting else "starting"
            statuses.append({"code": f"PowerState/{off if vm.machine.state == 'stopped' else on}"})
            vm.was_seen_starting = True
        return {"statuses": statuses}

    def _provisioning(self, vm):
        if vm.is_going:
            return "deleting"
        if vm.failure:
            return f"failed/{vm.failure.json['code']}"
        return "succeeded" if vm.has_booted and vm.was_seen_starting else "creating"

    def _allocate(self, vm, failure):
        cloud, has = self._cloud, vm.body["properties"]
        with cloud.lock:
            if vm.is_going:
                return
            (card,) = has["networkProfile"]["networkInterfaceConfigurations"]
            (joined,) = (each["properties"] for each in card["properties"]["ipConfigurations"])
            if not (failure or cloud.room_for(vm.zone, vm.size.name, vm.is_spot)):
                failure = stockout(vm)
            vm.failure = failure
            if not failure:
                data = base64.b64decode(has["osProfile"]["customData"]).decode()
                name = vm.id.rpartition("/")[2]
                vm.machine = Machine(name, vm.zone, vm.size.name, vm.body["tags"], data, vm.is_spot)
                vm.machine.record = vm
                cloud.create(vm.machine, "publicIPAddressConfiguration" in joined)
                disk = has["storageProfile"]["osDisk"]
                fields = {"name": f"{name}_OsDisk_1", "tags": dict(vm.tags)}
                created = {"timeCreated": wire.timestamp(vm.created)}
                self._part(vm, wire.DISKS, fields, disk, created, managedBy=vm.id)
            self._connect(vm, card, joined)

    def _connect(self, vm, card, joined):
        machine, wanted = vm.machine, joined.get("publicIPAddressConfiguration")
        inner = {k: v for k, v in joined.items() if k != "publicIPAddressConfiguration"}
        inner["privateIPAddress"] = machine.private_address if machine else "10.213.255.1"
        has = {
            **card["properties"],
            "virtualMachine": {"id": vm.id},
            "ipConfigurations": [{"properties": inner}],
        }
        made = self._part(vm, wire.CARDS, card, card["properties"], has)
        if wanted:
            has = {"ipConfiguration": {"id": f"{made['id']}/ipConfigurations/primary"}}
            has["ipAddress"] = machine.public_address if machine else "192.0.2.1"
            address = self._part(vm, wire.ADDRESSES, wanted, wanted["properties"], has)
            inner["publicIPAddress"] = {"id": shouted(address["id"])}

    def _part(self, vm, kind, fields, options, properties, **more):
        part_id = child(wire.group_of(vm.id), kind, f"{fields['name']}-{secrets.token_hex(4)}")
        vm.parts[part_id] = options.get("deleteOption", "Detach")
        common = {"location": vm.body["location"], "tags": fields.get("tags", {})}
        return self._cloud.resources.add(part_id, kind, **common, properties=properties, **more)

    def _release_parts(self, vm):
        resources, left = self._cloud.resources, self.left_by(vm)
        for part in vm.parts:
            if part not in left:
                resources.drop(part)
            elif thing := resources.things.get(part.lower()):
                thing.pop("managedBy", None)
                thing["properties"].pop("virtualMachine", None)


def stockout(vm):
    code = "ZonalAllocationFailed" if vm.body.get("zones") else "AllocationFailed"
    return ArmError(409, code, f"Allocation failed: there is no capacity for {vm.size.name}.")
