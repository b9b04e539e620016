"""Resource Manager's calls: who may make each, and what it does."""

import re
import time
import uuid

from tests.clouds.azure import catalog, models, resources, wire
from tests.clouds.azure.wire import ROOT, ArmError, Target
from tests.clouds.web import Response

PROVIDERS = "Microsoft.Resources/providers"
_VERBS = {"GET": "read", "PUT": "write", "PATCH": "write", "DELETE": "delete"}
_UNLISTED = re.compile(r"/subscriptions(/[\w-]+/providers/Microsoft.Authorization/permissions)?")
"""Calls that Azure answers, and that are in none of the packages."""


def operation_name(method, target):
    kind = target.kind.rpartition("/")[2]
    if kind == "locations":
        service = target.kind.split("/")[0].removeprefix("Microsoft.").lower()
        return f"{service}.usages" if target.rest[-1] == "usages" else "images.get"
    if target.rest:
        return f"{kind}.{target.rest[0]}"
    return f"{kind}.{method.lower() if target.name else 'list'}"


def action_of(method, target):
    if target.is_a(PROVIDERS) and target.rest:
        return f"{target.name}/register/action"
    kind = "/".join([target.kind, *target.rest[:1]])
    return f"{kind}/{_VERBS.get(method, 'action')}"


class Call:
    def __init__(self, cloud, request, principal):
        self.cloud, self.request, self.principal = cloud, request, principal
        self.method, self.target = request.method, Target.of(request.path)

    def answer(self, body):
        target, cloud = self.target, self.cloud
        if not _UNLISTED.fullmatch(target.path):
            models.check_route(self.method, target.path, self.request.query.get("api-version"))
        if target.path == "/subscriptions":
            return self._page(
                [{"subscriptionId": each, "state": "Enabled"} for each in cloud.subscriptions]
            )
        if not wire.is_within(target.path, ROOT):
            raise ArmError(404, "SubscriptionNotFound", "The subscription could not be found.")
        if not self._is_open_to_all():
            cloud.auth.require(self.principal, action_of(self.method, target), target.path)
        if target.scope != ROOT:
            cloud.resources.group(target.scope)
        if self.method == "PUT":
            cloud.require_registered(target.kind.partition("/")[0])
        name = target.kind.rpartition("/")[2]
        return getattr(self, f"_{name}", self._resource)(body)

    def _is_open_to_all(self):
        """A list of the whole subscription shows only what the caller may read."""
        target = self.target
        is_whole_list = (
            target.scope == ROOT and not target.name and "statusOnly" not in self.request.query
        )
        return is_whole_list or target.kind.endswith("/permissions")

    def _page(self, items):
        return wire.page(items, self.request, self.cloud.server.url, self.cloud.page_size)

    def _may_read(self, resource_id):
        return self.cloud.auth.allows(self.principal, f"{self.target.kind}/read", resource_id)

    def _accepted(self, body=None, status=202, seconds=0.0, error=None):
        name = uuid.uuid4().hex
        self.cloud.operations[name] = time.time() + seconds, error
        response = Response.json(body, status) if body else Response(status)
        response.headers["Azure-AsyncOperation"] = f"{self.cloud.server.url}/operations/{name}"
        return response

    def _resource(self, body):
        store, target = self.cloud.resources, self.target
        if not target.name:
            found = store.of_kind(target.kind, target.scope)
            if condition := self.request.query.get("$filter"):
                key, *value = re.findall(r"tag(?:Name|Value) eq '([^']*)'", condition)
                found = [
                    e for e in found if key in e.get("tags", ()) and value in ([], [e["tags"][key]])
                ]
            return self._page(
                [store.describe(each) for each in found if self._may_read(each["id"])]
            )
        if self.method == "GET":
            found = store.group(target.id) if target.kind == wire.GROUPS else store.get(target.id)
            return Response.json(store.describe(found))
        if self.method == "DELETE":
            if not store.delete(target.id):
                return Response(404 if target.kind == wire.GROUPS else 204)
            return self._accepted() if "Network" in target.kind else Response(202)
        if target.rest:
            return self._accepted(store.put_rule(target.id, target.rest[1], body), 201)
        made = store.describe(store.put(target.id, target.kind, body))
        if "Network" in target.kind:
            return self._accepted(made, 201, self.cloud.operation_seconds)
        return Response.json(made, 201)

    def _providers(self, body):
        namespace = self.target.name
        if self.target.rest:
            self.cloud.unregistered.discard(namespace)
            return Response.json({"registrationState": "Registering"})
        is_missing = namespace in self.cloud.unregistered
        return Response.json({"registrationState": "NotRegistered" if is_missing else "Registered"})

    def _skus(self, body):
        condition = self.request.query.get("$filter", "")
        return self._page(catalog.skus(condition, self.cloud.account == "new"))

    def _locations(self, body):
        target, namespace = self.target, self.target.kind.partition("/")[0]
        if target.name not in catalog.LOCATIONS:
            raise ArmError(400, "NoRegisteredProviderFound", f"There is no location {target.name}.")
        if target.rest == ("usages",):
            is_missing = namespace in self.cloud.unregistered
            return self._page(
                [] if is_missing else self.cloud.quotas.usages(namespace, target.name)
            )
        _, publisher, _, _, _, offer, _, sku, _, *version = target.rest
        image = catalog.image(self.cloud.images, publisher, offer, sku, *version)
        if not version:
            return Response.json([{"name": catalog.VERSION}])
        plan = {"plan": image.plan} if image.plan else {}
        return Response.json({"properties": {"architecture": image.architecture, **plan}})

    def _permissions(self, body):
        return self._page(self.cloud.auth.permissions(self.principal, self.target.scope))

    def _roleDefinitions(self, body):
        auth, target = self.cloud.auth, self.target
        if self.method == "GET":
            return Response.json(auth.role(target.name, target.scope))
        models.check_body("RoleDefinition", body)
        return Response.json(auth.define(target.name, body["properties"]), 201)

    def _roleAssignments(self, body):
        auth, target = self.cloud.auth, self.target
        if self.method == "GET":
            return self._page(auth.assigned(target.scope, self.request.query.get("$filter", "")))
        models.check_body("RoleAssignmentCreateParameters", body)
        return Response.json(auth.assign(target.scope, target.name, body["properties"]), 201)

    def _deployments(self, body):
        deployments, target = self.cloud.deployments, self.target
        if self.method == "PUT":
            return Response.json(deployments.put(self.principal, target, body), 201)
        if target.rest:
            return self._page(deployments.operations(target.id))
        return Response.json(deployments.describe(target.id))

    def _tags(self, body):
        models.check_body("TagsPatchResource", body)
        vm, given = self._vm(self.target.scope), body["properties"]["tags"]
        if body["operation"] == "Merge":
            resources.check_common({**vm.body, "tags": {**vm.tags, **given}})
            vm.tags.update(given)
        for key, value in given.items() if body["operation"] == "Delete" else ():
            if vm.tags.get(key) == value:
                del vm.tags[key]
        return Response.json({"properties": {"tags": vm.tags}})

    def _virtualMachines(self, body):
        cloud, compute, target = self.cloud, self.cloud.compute, self.target
        if not target.name:
            found = [vm for vm in compute.visible(target.scope) if self._may_read(vm.id)]
            if self.request.query.get("statusOnly") != "true":
                return self._page([compute.describe(vm) for vm in found])
            views = [{"instanceView": compute.instance_view(vm)} for vm in found]
            return self._page(
                [{"id": vm.id, "properties": v} for vm, v in zip(found, views, strict=True)]
            )
        if self.method == "DELETE":
            if cloud.checks_linked_deletes and not cloud.auth.allows(
                self.principal, f"{wire.DISKS}/delete", target.scope
            ):
                message = f"It may not perform action '{wire.DISKS}/delete' on the linked scope."
                raise ArmError(403, "LinkedAuthorizationFailed", message)
            for vm in compute.visible(target.id):
                compute.delete(vm)
                return self._accepted()
            return Response(204)
        vm, (verb,) = self._vm(target.id), target.rest or ("get",)
        if verb == "deallocate":
            compute.deallocate(vm)
            return self._accepted()
        if verb == "start":
            return self._accepted(error=compute.start(vm))
        if verb == "retrieveBootDiagnosticsData":
            link = f"{cloud.server.url}/console/{target.name}?sig={cloud.signature}"
            return Response.json({"serialConsoleLogBlobUri": link})
        return Response.json(compute.describe(vm) if verb == "get" else compute.instance_view(vm))

    def _vm(self, vm_id):
        if vm := self.cloud.compute.find(vm_id):
            return vm
        raise ArmError(404, "ResourceNotFound", f"The resource '{vm_id}' was not found.")
