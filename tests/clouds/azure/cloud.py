"""One subscription, whose user has run `az login`."""

import json
import math
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from tests.clouds.azure import access, catalog, limits, metadata, models, routes, wire
from tests.clouds.azure.compute import Compute
from tests.clouds.azure.deployments import Deployments
from tests.clouds.azure.resources import Resources
from tests.clouds.azure.wire import ROOT, ArmError, Target, child
from tests.clouds.base import OFFLINE, Cloud
from tests.clouds.web import Response

SERVICES = [f"Microsoft.{each}" for each in ("Compute", "Network", "ManagedIdentity", "DevTestLab")]
_CLUSTER = "dask-vm-cluster"


class AzureCloud(Cloud):
    verbs = {  # noqa: RUF012
        "deployments.put": "launch",
        "virtualMachines.list": "list",
        "virtualMachines.delete": "delete",
    }

    def __init__(self, **settings):
        models.load()  # It downloads, so it comes before system guests close the way out.
        super().__init__(**settings)
        self.subscription = wire.SUBSCRIPTION
        self.subscriptions = [wire.SUBSCRIPTION]
        self.denied = set()
        """Actions that the user lacks, whatever their role."""
        self.unregistered = set(SERVICES if self.account == "new" else ())
        self.images = dict(catalog.IMAGES)
        self.page_size = 50
        self.operation_seconds = 0.0
        self.checks_linked_deletes = False
        """Whether deleting a VM takes the right to delete its disk, which nobody has confirmed."""
        self.operations = {}
        self.signature = secrets.token_hex(8)
        self.auth = access.Access(self)
        self.resources = Resources(self)
        self.compute = Compute(self)
        self.deployments = Deployments(self)
        self.quotas = limits.Quotas(self)
        self.throttles = limits.Throttles()
        self.config = Path(tempfile.mkdtemp(prefix="dask-vm-az-"))
        self.auth.install_cli(self.config)

    def __exit__(self, *exception):
        shutil.rmtree(self.config)
        super().__exit__(*exception)

    # For tests.

    @property
    def billed(self):
        """The VMs whose cores are being paid for."""
        return [m for m in self.vms if m.state == "running" or not m.record.is_deallocated]

    def add_group(self, name="team", location="eastus", **fields):
        path = f"{ROOT}/resourceGroups/{name}"
        return self.resources.add(path, wire.GROUPS, location=location, **fields)["id"]

    def add(self, kind, name, group="team", **body):
        """Something of the user's, made as they would make it."""
        path = f"{ROOT}/resourceGroups/{group}"
        if path.lower() not in self.resources.things:
            self.add_group(group)
        body, path = {"location": "eastus", **body}, child(path, kind, name)
        if kind in (wire.DISKS, "Microsoft.Storage/storageAccounts"):
            return self.resources.add(path, kind, **body)
        return self.resources.put(path, kind, body)

    def add_network(self, name="office", **subnet):
        has = {"addressPrefix": "10.1.0.0/16", "defaultOutboundAccess": True, **subnet}
        subnets = [
            {"name": "GatewaySubnet", "properties": {"addressPrefix": "10.2.0.0/27"}},
            {"name": "default", "properties": has},
        ]
        return self.add(wire.NETWORKS, name, properties={"subnets": subnets})["id"]

    def add_identity(self, actions, name="mine", scope=ROOT):
        made = self.add(wire.IDENTITIES, name)
        self.auth.grant(made["properties"]["principalId"], actions, scope)
        return made["id"]

    def controller_options(self, missing=()):
        """What ``detached=True`` needs beside itself."""
        if not missing:
            return {}
        self.add_identity(["*/read", "*/delete", "*/action", "Microsoft.Network/*"])
        return {"resource_group": "team", "managed_identity": "mine"}

    def made_by_vm(self, call):
        return call.principal != access.USER

    def hourly_price(self, machine):
        vm = machine.record
        disk = vm.body["properties"]["storageProfile"]["osDisk"]
        gb = 2 ** math.ceil(math.log2(disk["diskSizeGB"]))
        letter = "P" if disk["managedDisk"]["storageAccountType"] == "Premium_LRS" else "E"
        return vm.size.price * (0.2 if vm.is_spot else 1) + catalog.DISK_PRICES[letter] * gb / 730

    def backdate(self, cluster_id):
        for each in self.resources.things.values():
            if (
                each.get("tags", {}).get(_CLUSTER) == cluster_id
                and "dask-vm-created" in each["tags"]
            ):
                each["tags"]["dask-vm-created"] = "0"

    def pass_time(self, seconds):
        """For the shutdown schedules alone."""
        with self.lock:
            self.settle()
            self.resources.clock_offset += seconds
            self.settle()

    def preempt(self, machine, notice=0.0):
        machine.record.is_evicted = True
        super().preempt(machine, notice)

    def start(self, machine):
        address = machine.public_address  # a Standard one is static
        with self.lock:
            machine.record.is_deallocated = False
            super().start(machine)
            machine.public_address = address

    # For the other modules.

    def settle(self):
        with self.lock:
            self._finish_deletions()
            for part in (self.deployments, self.compute, self.resources):
                part.settle()

    def require_registered(self, namespace):
        if namespace in self.unregistered:
            raise _unregistered(namespace)

    def register_for(self, principal, namespace):
        """A deployment registers the services that it names, if its caller may."""
        if self.auth.allows(principal, f"{namespace}/register/action", ROOT):
            self.unregistered.discard(namespace)
        self.require_registered(namespace)

    # What a cloud fills in.

    def environ(self):
        return {
            **OFFLINE,
            "PATH": f"{self.config}{os.pathsep}{os.environ['PATH']}",
            "TEST_AZ_LOGIN": self.server.address,
            "AZURE_CONFIG_DIR": str(self.config),
            "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
            "DASK_VM_AZURE_URL": self.server.url,
            "DASK_VM_AZURE_PRICES_URL": f"{self.server.url}/prices",
        }

    def guest_environ(self, metadata_address):
        return {
            **OFFLINE,
            "AZURE_POD_IDENTITY_AUTHORITY_HOST": f"http://{metadata_address}",
            "DASK_VM_AZURE_URL": self.server.url,
            "DASK_VM_AZURE_PRICES_URL": f"{self.server.url}/prices",
        }

    def operation(self, request):
        first = request.path.split("/")[1]
        if first != "subscriptions":
            return {"operations": "operations.get", "prices": "prices.list"}.get(first)
        name = routes.operation_name(request.method, Target.of(request.path))
        # A fault that is meant for the client's deletions must not meet a VM's own.
        is_a_guests = request.headers.get("User-Agent", "").startswith("Python-urllib")
        return f"guest:{name}" if is_a_guests else name

    def handle(self, request):
        with self.lock:
            self.settle()
            try:
                return self._answer(request)
            except ArmError as error:
                return error.response()

    def refuse(self, fault, request):
        target = Target.of(request.path)
        return {
            "throttle": limits.throttled(0),
            "server-error": ArmError(500, "InternalServerError", "Encountered an error."),
            "expired-credentials": access.expired(),
            "api-disabled": _unregistered("Microsoft.Compute"),
            "denied": access.denied(
                access.USER, routes.action_of(request.method, target), target.path
            ),
        }[fault].response()

    def metadata(self, machine, request):
        with self.lock:
            return metadata.answer(self, machine, request)

    def powered_off(self, machine):
        self.stop(machine)

    def admits(self, machine, port, source):
        with self.lock:
            try:
                source = source if isinstance(source, str) else self.compute.card(source)
                return self.resources.admits(self.compute.card(machine), port, source)
            except ArmError:  # one of them has gone
                return False

    def other_left(self):
        with self.lock:
            self.settle()
            vms = self.compute.vms.values()
            going = {part for vm in vms for part in vm.parts}
            going -= {part for vm in vms if vm.is_going for part in self.compute.left_by(vm)}
            return [f"failed VM {vm.id}" for vm in self.compute.living() if not vm.machine] + [
                f"{each['type']} {each['name']}"
                for each in self.resources.things.values()
                if _CLUSTER in each.get("tags", ()) and each["id"] not in going
                if "_gone_at" not in self.resources.group(each["id"])
            ]

    def _call(self, call, request):
        token = self.auth.tokens.get(request.headers.get("Authorization", "")[len("Bearer ") :])
        call.principal = token and token.principal
        return super()._call(call, request)

    def _answer(self, request):
        _, first, *rest = request.path.split("/")
        if first == "login":
            secret, expires = self.auth.issue(access.USER, request.query["resource"])
            return Response.json({"accessToken": secret, "expires_on": expires})
        if first == "prices":
            return catalog.prices(request, self.server.url)
        if first == "console":
            found = [m for m in self.machines if m.id == rest[0] and m.state != "deleted"]
            if (
                not found
                or request.query["sig"] != self.signature
                or request.headers["Authorization"]
            ):
                return Response(403)
            return Response(200, self.console(found[-1]).encode().ljust(512, b"\0"))
        principal = self.auth.caller(request)
        if self.rate_limits:
            self._throttle(request)
        if first == "operations":
            ends, error = self.operations[rest[0]]
            status = "InProgress" if time.time() < ends else "Failed" if error else "Succeeded"
            return Response.json({"status": status, **({"error": error.json} if error else {})})
        return routes.Call(self, request, principal).answer(json.loads(request.body or "null"))

    def _throttle(self, request):
        more = {"virtualMachines.list": "vm-lists", "virtualMachines.delete": "vm-deletes"}
        general = {"GET": "reads", "DELETE": "deletes"}.get(request.method, "writes")
        self.throttles.refuse_if_empty(general, more.get(self.operation(request), general))


def _unregistered(namespace):
    message = f"The subscription is not registered to use namespace '{namespace}'."
    return ArmError(409, "MissingSubscriptionRegistration", message)
