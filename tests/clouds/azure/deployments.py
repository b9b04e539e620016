"""Deployments: a VM's step ends when it has booted, and only then do those that wait for it run."""

from dataclasses import dataclass, field

from tests.clouds.azure import compute, models, templates, wire
from tests.clouds.azure.wire import ArmError, child


@dataclass
class Step:
    resource: dict
    vm: compute.VM | None = None
    state: str = "Running"
    error: ArmError | None = None
    later: list = field(default_factory=list)


@dataclass
class Deployment:
    id: str
    tags: dict
    steps: list

    @property
    def state(self):
        states = {step.state for step in self.steps}
        return next((each for each in ("Running", "Failed") if each in states), "Succeeded")


class Deployments:
    def __init__(self, cloud):
        self._cloud = cloud
        self._all = {}

    def put(self, principal, target, body):
        cloud, before = self._cloud, self._all.get(target.id.lower())
        cloud.resources.group(target.id, to_write=True)
        models.check_body("Deployment", body)
        if before and before.state == "Running":
            raise ArmError(409, "DeploymentActive", "It would overwrite an active deployment.")
        if len(target.name) > 64 or body["properties"]["mode"] != "Incremental":
            raise ArmError(400, "InvalidDeployment", "Its name or its mode is not supported.")
        found = templates.evaluate(body["properties"])
        templates.preflight(cloud, principal, target.scope, found)
        fault = cloud.take_fault(("stockout", "dies-at-birth"), "launch")
        steps = {each["name"]: Step(each) for each in found if each["type"] == wire.VMS}
        for each in found:
            for name in each.get("dependsOn", ()):
                steps[name].later.append(each)
        for number, step in enumerate(steps.values()):
            self._begin(target.scope, step, fault if fault == "stockout" or not number else None)
        self._all[target.id.lower()] = Deployment(
            target.id, body.get("tags", {}), [*steps.values()]
        )
        return self.describe(target.id)

    def describe(self, deployment_id):
        found = self._get(deployment_id)
        properties = {"provisioningState": found.state}
        if found.state == "Failed":
            causes = [step.error for step in found.steps if step.error]
            properties["error"] = ArmError(200, "DeploymentFailed", "A step failed.", causes).json
        return {"id": found.id, "tags": found.tags, "properties": properties}

    def operations(self, deployment_id):
        def describe(step):
            target = {"resourceType": step.resource["type"], "resourceName": step.resource["name"]}
            properties = {"provisioningState": step.state, "targetResource": target}
            if step.error:
                why = ArmError(
                    200, "ResourceDeploymentFailure", "It ended as Failed.", [step.error]
                )
                properties["statusMessage"] = {"status": "Failed", "error": why.json}
            return {"properties": properties}

        return [describe(step) for step in self._get(deployment_id).steps]

    def settle(self):
        for deployment in self._all.values():
            for step in deployment.steps:
                if step.state == "Running":
                    self._advance(wire.group_of(deployment.id), step)

    def _get(self, deployment_id):
        if found := self._all.get(deployment_id.lower()):
            return found
        raise ArmError(404, "DeploymentNotFound", "The deployment could not be found.")

    def _begin(self, group, step, fault):
        cloud, body = self._cloud, templates.body_of(step.resource)
        vm_id, failure, delay = child(group, wire.VMS, step.resource["name"]), None, 0
        if fault == "stockout":
            failure = compute.stockout(compute.VM(vm_id, body))
        elif fault:
            failure = ArmError(500, "InternalExecutionError", "An internal error occurred.")
        if cloud.rate_limits:
            delay = cloud.throttles.queue("writes", "vm-creates", "network-writes")
        try:
            templates.check_references(cloud, body)
            step.vm = cloud.compute.create(vm_id, body, failure, delay)
        except ArmError as error:
            step.state, step.error = "Failed", error

    def _advance(self, group, step):
        cloud = self._cloud
        if step.vm.has_booted:
            step.state = "Succeeded"
            for each in () if step.vm.is_going else step.later:
                body, name = templates.body_of(each), each["name"]
                if each["type"] == wire.ASSIGNMENTS:
                    cloud.auth.assign(templates.scope_of(each, group), name, body["properties"])
                else:
                    cloud.resources.put(child(group, each["type"], name), each["type"], body)
        elif step.vm.failure or step.vm.is_going:
            preempted = ArmError(409, "OperationPreempted", "A more recent operation came first.")
            step.state, step.error = "Failed", step.vm.failure or preempted
