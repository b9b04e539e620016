"""A VM's metadata service."""

import email.utils
import time

from tests.clouds.web import Response


def answer(cloud, machine, request):
    if request.headers.get("Metadata") != "true" or "api-version" not in request.query:
        return _refusal("The header Metadata or the api-version is missing.")
    vm = cloud.compute.of(machine)
    if request.path == "/metadata/instance/compute":
        tags = [{"name": key, "value": value} for key, value in vm.tags.items()]
        return Response.json({"name": machine.id, "resourceId": vm.id, "tagsList": tags})
    if request.path == "/metadata/scheduledevents":
        soon = email.utils.formatdate(time.time() + 30, usegmt=True)
        events = [
            {
                "EventType": "Preempt",
                "EventStatus": "Scheduled",
                "Resources": [m.id],
                "NotBefore": soon,
            }
            for m in cloud.vms
            if m.noticed
        ]
        return Response.json({"DocumentIncarnation": len(events), "Events": events})
    if request.path == "/metadata/identity/oauth2/token":
        return _token(cloud, vm, request.query)
    return Response(404)


def _token(cloud, vm, query):
    ids = vm.body.get("identity", {}).get("userAssignedIdentities", ())
    held = [cloud.resources.things.get(each.lower(), {}).get("properties") for each in ids]
    for each in filter(None, held):
        if query.get("client_id", each["clientId"]) == each["clientId"]:
            secret, expires = cloud.auth.issue(each["principalId"], query["resource"])
            left = str(int(expires - time.time()))
            return Response.json(
                {"access_token": secret, "expires_on": str(expires), "expires_in": left}
            )
    return _refusal("Identity not found")


def _refusal(why):
    return Response.json({"error": "invalid_request", "error_description": why}, 400)
