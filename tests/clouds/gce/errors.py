"""Compute Engine's errors: those of a request, and those inside an operation."""

from tests.clouds.web import Response

_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 503: "UNAVAILABLE"}
_HTTP = {
    **{name: status for status, name in _STATUSES.items()},
    **{"INVALID_ARGUMENT": 400, "FAILED_PRECONDITION": 400, "NOT_FOUND": 404},
    **{"ALREADY_EXISTS": 409, "ABORTED": 409, "RESOURCE_EXHAUSTED": 429},
}


class Refusal(Exception):
    """A request that is answered with an error at once."""

    def __init__(self, status, reason, message, domain="global", info=None):
        super().__init__(message)
        self.status, self.reason, self.domain, self.info = status, reason, domain, info

    def response(self):
        error = {
            "code": self.status,
            "message": str(self),
            "errors": [{"message": str(self), "domain": self.domain, "reason": self.reason}],
        }
        if self.info:
            kind = "type.googleapis.com/google.rpc.ErrorInfo"
            error["status"] = _STATUSES[self.status]
            error["details"] = [{"@type": kind, "reason": self.info, "domain": "googleapis.com"}]
        return Response.json({"error": error}, self.status)


class Status(Refusal):
    """An error of the newer APIs, which have a gRPC status and no ``errors``."""

    def __init__(self, name, message, info=None):
        super().__init__(_HTTP[name], name, message, info=info)

    def response(self):
        error = {"code": self.status, "message": str(self), "status": self.reason}
        if self.info:
            kind = "type.googleapis.com/google.rpc.ErrorInfo"
            error["details"] = [{"@type": kind, "reason": self.info}]
        return Response.json({"error": error}, self.status)


def as_status(refusal):
    """One of Compute Engine's refusals, as the newer APIs word it."""
    if isinstance(refusal, Status):
        return refusal
    name = next(name for name, status in _HTTP.items() if status == refusal.status)
    if refusal.reason == "rateLimitExceeded":
        name = "RESOURCE_EXHAUSTED"
    return Status(name, str(refusal), refusal.info)


def invalid(field, value, why=""):
    return Refusal(400, "invalid", f"Invalid value for field '{field}': '{value}'. {why}".strip())


def required(field):
    return Refusal(400, "required", f"Required field '{field}' not specified")


def bad_request(message):
    return Refusal(400, "badRequest", message)


def not_found(path):
    return Refusal(404, "notFound", f"The resource '{path}' was not found")


def not_ready(path):
    return Refusal(400, "resourceNotReady", f"The resource '{path}' is not ready")


def already_exists(path):
    return Refusal(409, "alreadyExists", f"The resource '{path}' already exists")


def forbidden(permission, path):
    return Refusal(403, "forbidden", f"Required '{permission}' permission for '{path}'")


def unauthenticated():
    message = "Request had invalid authentication credentials. Expected OAuth 2 access token."
    return Refusal(401, "authError", message, info="ACCESS_TOKEN_EXPIRED")


def insufficient_scopes():
    message = "Request had insufficient authentication scopes."
    return Refusal(403, "insufficientPermissions", message, info="ACCESS_TOKEN_SCOPE_INSUFFICIENT")


def throttled(metric="Queries"):
    message = (
        f"Quota exceeded for quota metric '{metric}' and limit '{metric} per minute' of service "
        "'compute.googleapis.com' for consumer 'project_number:123456789012'."
    )
    return Refusal(403, "rateLimitExceeded", message, "usageLimits", "RATE_LIMIT_EXCEEDED")


def api_disabled(project, service="compute"):
    message = (
        f"The {service} API has not been used in project {project} before or it is disabled. "
        "Enable it by visiting https://console.developers.google.com/apis/api/"
        f"{service}.googleapis.com/overview?project={project} then retry."
    )
    return Refusal(403, "accessNotConfigured", message, "usageLimits", "SERVICE_DISABLED")


def user_project_denied(project):
    message = (
        f"Caller does not have required permission to use project {project}. Grant the caller "
        "the roles/serviceusage.serviceUsageConsumer role, and then retry."
    )
    return Refusal(403, "forbidden", message, info="USER_PROJECT_DENIED")


def backend_error(status=503):
    reason = "backendError" if status == 503 else "internalError"
    return Refusal(status, reason, "Internal error. Please try again or contact Google Support.")


def failure(status, code, message, **details):
    """An entry of an operation's ``error.errors``, with its HTTP status."""
    extra = {"errorDetails": [details]} if details else {}
    return status, {"code": code, "message": message, **extra}


def stockout(project, zone):
    return failure(
        503,
        "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS",
        f"The zone 'projects/{project}/zones/{zone}' does not have enough resources available "
        "to fulfill the request.  '(resource type:compute)'.",
    )


def over_quota(limit, region, metric="CPUS"):
    """With no region, a global one."""
    where = f"in region {region}" if region else "globally"
    return failure(
        403,
        "QUOTA_EXCEEDED",
        f"Quota '{metric}' exceeded.  Limit: {limit:.1f} {where}.",
        quotaInfo={
            "metricName": f"compute.googleapis.com/{metric.lower()}",
            "limitName": f"{metric.replace('_', '-')}-per-project{'-region' * bool(region)}",
            "limit": limit,
            "dimensions": {"region": region} if region else {"global": "global"},
        },
    )


def internal_failure():
    message = "Internal error. Please try again or contact Google Support."
    return failure(503, "INTERNAL_ERROR", message)
