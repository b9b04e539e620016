"""The errors of Compute Engine and of Google's newer APIs, as ours."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask_vmprovider import errors
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.gcp.auth import LOG_IN


class NotFoundError(errors.ConfigurationError):
    """Callers that know what they asked for say it better, or take it for success."""


class AlreadyExistsError(errors.ConfigurationError):
    """The name is taken."""


class BusyError(errors.TransientError):
    """Another operation has the resource, or another resource needs it."""


@dataclass(frozen=True)
class _Row:
    """Applies if the code matches, and the message holds ``words``."""

    codes: str
    error: type[VMProviderError]
    cause: str
    remedy: str
    words: str = ""


_INVALID = "invalid|badrequest|invalid(fieldvalue|usage)|(resource)?notfound"
FELL_SHORT = "VM_MIN_COUNT_NOT_REACHED"
_AGAIN = "Try again in a minute."
_SET_QUOTA_PROJECT = "`gcloud auth application-default set-quota-project {project}`"
_OTHER_QUOTA_PROJECT = (
    f"Your login charges its calls to project {{named}}. Run {_SET_QUOTA_PROJECT}, or ask for "
    "roles/serviceusage.serviceUsageConsumer in {named}."
)
# Codes are folded to lowercase letters, since a reply says notFound where an operation says
# NOT_FOUND. The first row that fits wins. The HTTP status decides little: 403 is also throttling
# and quota, and 503 is also a stock-out.
_TABLE = (
    _Row(
        r"\w*rate(limit)?exceeded|429",
        errors.TransientError,
        "Compute Engine is limiting the rate of requests",
        _AGAIN,
    ),
    _Row(
        r"\w*resourcepoolexhausted\w*|insufficientcapacity|resourceexhausted",
        errors.CapacityError,
        "Compute Engine has no such VMs to give now",
        "List more zones in zone=[...] or more types in machine_type=[...], or try later.",
    ),
    _Row(
        "unsupportedoperation",
        errors.CapacityError,
        "A spot VM was taken back while it was being created",
        'List more zones or machine types, or use spot_policy="spot_with_fallback".',
        words="preempt",
    ),
    _Row(
        "quotaexceeded",
        errors.QuotaError,
        "A quota of project {project} is used up",
        "Ask for more at https://console.cloud.google.com/iam-admin/quotas?project={project}, "
        "or use fewer or smaller VMs, or another region.",
    ),
    _Row(
        r"ipspaceexhausted\w*",
        errors.QuotaError,
        "The subnet has no free addresses",
        "Widen its range, or choose another subnetwork.",
    ),
    _Row(
        "userprojectdenied",
        errors.CredentialsError,
        "The credentials may not use their quota project",
        _OTHER_QUOTA_PROJECT,
    ),
    _Row(
        r"\w+",
        errors.APIDisabledError,
        "Billing is not enabled for project {named}",
        "Link an account with `gcloud billing projects link {named} --billing-account ID`.",
        words="billing (to be|must be|is not) enabled",
    ),
    _Row(
        "accessnotconfigured|servicedisabled",
        errors.APIDisabledError,
        "The Compute Engine API is not enabled",
        "Run `gcloud services enable compute.googleapis.com --project {named}`.",
    ),
    _Row(
        "401|autherror|insufficientpermissions",
        errors.CredentialsError,
        "Google Cloud did not accept the credentials",
        LOG_IN,
    ),
    _Row(
        "serviceaccountaccessdenied",
        errors.PermissionDeniedError,
        "The service account does not exist, or you lack iam.serviceAccounts.actAs on it",
        "Check service_account, and ask for roles/iam.serviceAccountUser on it.",
    ),
    _Row(
        r"\w+",
        errors.NetworkError,
        "Your organization forbids public addresses",
        "Pass public_ip=False, on a network that has Cloud NAT and that you can reach.",
        words="vmExternalIpAccess",
    ),
    _Row(
        "conditionnotmet",
        errors.ConfigurationError,
        "A policy of your organization forbids the request",
        "Change the option that the constraint is about, or ask for an exception.",
        words="constraints/",
    ),
    _Row(
        "forbidden|permissions?(error|denied)",
        errors.PermissionDeniedError,
        "The credentials lack a permission for firewall rules",
        "Ask for roles/compute.securityAdmin in the network's project, or pass "
        "manage_firewall=False and use rules of your own.",
        words=r"compute\.(firewalls\.|networks\.updatePolicy)",
    ),
    _Row(
        "forbidden|permissions?(error|denied)",
        errors.PermissionDeniedError,
        "The credentials lack a permission",
        "Check that {project} is the right project, and ask for roles/compute.instanceAdmin.v1 "
        "in it (and roles/compute.networkUser on a shared VPC).",
    ),
    _Row(
        r"resource(notready|inuse\w*)",
        BusyError,
        "The resource is busy",
        _AGAIN,
    ),
    _Row("conditionnotmet", BusyError, "Someone else has just changed the resource", _AGAIN),
    _Row("(resource)?alreadyexists", AlreadyExistsError, "The name is taken", "Use another."),
    _Row(
        "(resource)?notfound",
        errors.ConfigurationError,
        "The project does not exist",
        "Check projectid and network_projectid: `gcloud projects list` shows the IDs.",
        words="'projects/[^/']+' was not found",
    ),
    _Row(
        "(resource)?notfound",
        NotFoundError,
        "Something that the request names does not exist",
        "Check the option that names it.",
    ),
    _Row(
        _INVALID,
        errors.ImageError,
        "The image cannot be used",
        "Check source_image and filesystem_size.",
        words="sourceImage|image size|architecture",
    ),
    _Row(
        _INVALID,
        errors.MachineTypeError,
        "The machine type cannot be used like this",
        "Check machine_type, zone and disk_type.",
        words="machine ?type",
    ),
    _Row(
        _INVALID,
        errors.NetworkError,
        "The network cannot be used",
        "Check network, subnetwork and network_projectid.",
        words="network",
    ),
    _Row(
        "vmmincountnotreached",
        errors.CapacityError,
        "Compute Engine made none of the VMs, and did not say why",
        "Try other zones or machine types. `gcloud compute operations list` may show a cause.",
    ),
    _Row(
        r"5\d\d|408|internalerror|backenderror",
        errors.TransientError,
        "Compute Engine failed",
        _AGAIN,
    ),
    _Row(
        "403",
        errors.PermissionDeniedError,
        "The request was forbidden",
        "Check the account's roles in project {project}, and any proxy or service perimeter.",
    ),
)
_OTHERWISE = _Row(
    "", errors.ConfigurationError, "Compute Engine refused the request", "Change what it names."
)


def _translate(codes: list[str], status: int, message: str, project: str) -> VMProviderError:
    folded = [code.replace("_", "").lower() for code in (*codes, str(status))]
    fitting = (
        row
        for row in _TABLE
        if any(re.fullmatch(row.codes, code) for code in folded)
        and re.search(row.words, message, re.IGNORECASE)
    )
    row = next(fitting, _OTHERWISE)
    said = f"{codes[0] if codes else f'HTTP {status}'}: {' '.join(message.split()).rstrip('.')}"
    return _make(row.error, row.cause, f" ({said}).", row.remedy, project)


def _make(
    kind: type[VMProviderError], cause: str, said: str, remedy: str, project: str, service: str = ""
) -> VMProviderError:
    # A user's login has a quota project, and the reply may be about that one.
    found = re.search(r"\b[Pp]roject '?(?:projects/|#)?([a-z0-9][-a-z0-9:.]{4,}[a-z0-9])", said)
    named = found[1] if found else project
    if kind is errors.APIDisabledError and named != project:
        remedy += f" If {{named}} is not {{project}}, run {_SET_QUOTA_PROJECT} instead."
    words = {"project": project, "named": named, "service": service}
    error = kind(cause.format(**words) + said, remedy.format(**words))
    if isinstance(error, errors.QuotaError):
        error.zone_prefix = _zones_sharing(said)
    return error


def _zones_sharing(message: str) -> str | None:
    """From "Limit: 8.0 in region us-east1.", "Limit: 12.0 globally." or a full subnet's path."""
    if region := re.search(r"(?:in region |/regions/)([a-z]+-[a-z]+\d+)", message):
        return f"{region[1]}-"
    return "" if re.search(r"\bglobally\b|_ALL_REGIONS", message) else None


def from_reply(status: int, content: bytes, project: str) -> VMProviderError:
    try:
        body = json.loads(content)["error"]
        entries = (*body.get("errors", ()), *body.get("details", ()))
        codes = [entry["reason"] for entry in entries if "reason" in entry]
        message = body["message"]
    except (ValueError, KeyError, TypeError, AttributeError):  # a proxy's page, perhaps
        codes, message = [], content[:200].decode(errors="replace")
    return _translate(codes, status, message, project)


def from_operation(operation: Mapping[str, Any], project: str) -> VMProviderError | None:
    """Why a finished operation failed, or None if it did not."""
    entries = operation.get("error", {}).get("errors")
    if not entries:
        return None
    # A bulk insert first says that it fell short, and only then why.
    entry = next((e for e in entries if e.get("code") != FELL_SHORT), entries[0])
    status = operation.get("httpErrorStatusCode", 0)
    return _translate([entry.get("code", "UNKNOWN")], status, entry.get("message", ""), project)


# Google's newer APIs answer with gRPC statuses. An operation gives only the number.
_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND"),
    *("ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"),
    *("ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"),
    "UNAUTHENTICATED",
)
_ELSEWHERE = "List more zones, wait in the queue with tpu_queue_timeout, or try later."
# A pattern for the code, the message and the details. The first row that fits wins.
_STATUS_TABLE: tuple[tuple[str, type[VMProviderError], str], ...] = (
    (
        "SERVICE_DISABLED|BILLING_DISABLED",
        errors.APIDisabledError,
        "Run `gcloud services enable {service}.googleapis.com --project {named}`.",
    ),
    ("USER_PROJECT_DENIED", errors.CredentialsError, _OTHER_QUOTA_PROJECT),
    ("RATE_LIMIT_EXCEEDED|per minute", errors.TransientError, _AGAIN),
    ("^UNAUTHENTICATED|^HTTP 401|SCOPE_INSUFFICIENT", errors.CredentialsError, LOG_IN),
    (
        # The second is about one type in one zone, for which the project has no quota.
        "^RESOURCE_EXHAUSTED.*[Qq]uota|permission to submit requests into this queue",
        errors.QuotaError,
        "Ask for more at https://console.cloud.google.com/iam-admin/quotas?project={project}.",
    ),
    ("(?i:insufficient reserved capacity)", errors.CapacityError, _ELSEWHERE),
    ("^RESOURCE_EXHAUSTED|^INVALID_ARGUMENT.*(?i:preempt)", errors.CapacityError, _ELSEWHERE),
    (
        "^PERMISSION_DENIED|^HTTP 403",
        errors.PermissionDeniedError,
        "Ask for the permission in project {project}. `dask-vm doctor` names any others you lack.",
    ),
    ("^NOT_FOUND|^HTTP 404", NotFoundError, "Check the option that names it."),
    ("^ALREADY_EXISTS", AlreadyExistsError, "Use another name."),
    ("^ABORTED|^FAILED_PRECONDITION.*(?i:state)", BusyError, _AGAIN),
    (
        r"^(CANCELLED|UNKNOWN|DEADLINE_EXCEEDED|INTERNAL|UNAVAILABLE|HTTP (5\d\d|408|429))",
        errors.TransientError,
        _AGAIN,
    ),
    ("", errors.ConfigurationError, "Change what it names."),
)


def from_status(service: str, status: Mapping[str, Any], project: str) -> VMProviderError:
    number = status.get("code", 2)
    code = status.get("status") or (_CODES[number] if number < len(_CODES) else f"HTTP {number}")
    said = f"{code}: {' '.join(status.get('message', '').split()).rstrip('.')}"
    text = f"{said} {json.dumps(status.get('details', ''))}"
    error, remedy = next(row[1:] for row in _STATUS_TABLE if re.search(row[0], text))
    cause = "A request to {service}.googleapis.com failed"
    return _make(error, cause, f" ({said}).", remedy, project, service)


def from_status_reply(service: str, status: int, content: bytes, project: str) -> VMProviderError:
    try:
        body = dict(json.loads(content)["error"])
    except (ValueError, KeyError, TypeError):  # a proxy's page, perhaps
        body = {"message": content[:200].decode(errors="replace")}
    return from_status(service, {**body, "code": status}, project)
