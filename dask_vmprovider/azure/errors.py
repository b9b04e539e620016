"""Azure's errors as ours."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from dask_vmprovider import errors

LOGIN = "Run `az login`, or set a service principal's AZURE_* variables."
UNREGISTERED = ("MissingSubscriptionRegistration", "SubscriptionNotRegistered")
_MORE_QUOTA = "Ask for more under Quotas in the Azure portal, or use fewer or other machines."
_ELSEWHERE = "Try another size, zone or region, or try again later."

# Each row has the codes, a pattern that the message must match, our error and its remedy.
_ROWS: tuple[tuple[str, str, type[errors.VMProviderError], str], ...] = (
    (
        "RequestDisallowedByAzure",
        "MFA|multi.?factor",
        errors.CredentialsError,
        "Run `az logout`, then `az login`, and sign in with your second factor.",
    ),
    (
        "ExpiredAuthenticationToken|InvalidAuthenticationToken.*|AuthenticationFailed",
        "",
        errors.CredentialsError,
        LOGIN,
    ),
    (
        "RequestDisallowedByAzure|LocationNotAvailable.*|LocationIsOfferRestricted",
        "",
        errors.ConfigurationError,
        "Pass a location that this subscription may use.",
    ),
    (
        "RequestDisallowedByPolicy",
        "",
        errors.ConfigurationError,
        "Meet the policy with options such as location, vm_size, tags or public_ip, or ask its "
        "owner for an exemption.",
    ),
    (
        "ReadOnlyDisabledSubscription|SubscriptionNotFound|DisallowedProvider",
        "",
        errors.ConfigurationError,
        "Check the subscription with `az account list`, or pass another subscription_id.",
    ),
    ("ScopeLocked", "", errors.PermissionDeniedError, "Remove the lock with `az lock delete`."),
    (
        "(Zonal)?AllocationFailed|Overconstrained(Zonal)?AllocationRequest|SkuNotAvailable|"
        "SpotPriceGreaterThanProvidedMaxPrice|SpotAllocationFailed",
        "",
        errors.CapacityError,
        _ELSEWHERE,
    ),
    ("OperationNotAllowed", "quota", errors.QuotaError, _MORE_QUOTA),
    ("QuotaExceeded|.*PublicI[Pp]CountLimitReached", "", errors.QuotaError, _MORE_QUOTA),
    ("SubnetIsFull", "", errors.QuotaError, "Use a larger subnet, or fewer workers."),
    (
        "MarketplacePurchaseEligibilityFailed|VMMarketplaceInvalidInput",
        "",
        errors.ImageError,
        "Accept the image's terms with `az vm image terms accept`, and check marketplace_plan.",
    ),
    (".*ImageNotFound", "", errors.ImageError, "Check vm_image."),
    ("InvalidResourceReference", "", errors.NetworkError, "Check vnet, subnet and security_group."),
    (
        "RetryableError.*|AnotherOperationInProgress|NicReservedForAnotherVm|InUse.*|NicInUse|"
        ".*InUse|PublicIPAddressCannotBeDeleted|ReferencedResourceNotProvisioned|Canceled.*|"
        "OperationPreempted|PrincipalNotFound|RoleDefinitionDoesNotExist|SecurityRuleConflict|"
        "Internal.*Error|NetworkingInternal.*|TooManyRequests|ConflictingUserInput",
        "",
        errors.TransientError,
        "Try again soon.",
    ),
    ("OperationNotAllowed", "in progress|is attached", errors.TransientError, "Try again soon."),
)


class Refusal(Exception):
    """Azure's own reply, which is the ``__cause__`` of our error."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(f"{status} {code}")
        self.status, self.code, self.message = status, code, message


def refusal_of(error: BaseException) -> Refusal:
    """With no status and no code, if Azure never answered."""
    return error.__cause__ if isinstance(error.__cause__, Refusal) else Refusal(0, "", "")


def translate(status: int, reply: Mapping[str, Any]) -> errors.VMProviderError:
    """``reply`` has an ``error``, whose deepest detail says most."""
    refusals = [Refusal(status, *each) for each in _innermost_first(reply.get("error") or reply)]
    for refusal in refusals:
        if error := _known(refusal):
            break
    else:
        refusal = refusals[0]
        error = _by_status(refusal)
    error.__cause__ = refusal
    return error


def quota_room(error: errors.VMProviderError) -> int | None:
    """The cores that a refusal says are free."""
    figures = re.search(r"Current Limit: (\d+), Current Usage: (\d+)", refusal_of(error).message)
    return max(0, int(figures[1]) - int(figures[2])) if figures else None


def namespace_in(refusal: Refusal) -> str:
    found = re.search(r"(?i)\bMicrosoft\.\w+", refusal.message)
    return found[0] if found else "Microsoft.Compute"


def _innermost_first(error: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(error, Mapping):
        yield "", str(error)
        return
    for detail in error.get("details") or ():
        yield from _innermost_first(detail)
    yield str(error.get("code", "")), str(error.get("message", ""))


def _cause(refusal: Refusal) -> str:
    words = " ".join(refusal.message.split())[:700].rstrip(".")
    return f"Azure answered {refusal.code or refusal.status}{words and ': '}{words}."


def _known(refusal: Refusal) -> errors.VMProviderError | None:
    if refusal.code in UNREGISTERED:
        command = f"az provider register --namespace {namespace_in(refusal)}"
        return errors.APIDisabledError(_cause(refusal), f"Have an administrator run `{command}`.")
    # The last is the one that is missing: a linked check first names the one that is held.
    if actions := re.findall(r"perform action(?:\(s\))? '([^']+)'", refusal.message):
        scope = re.findall(r"scope(?:\(s\))? '([^']+)'", refusal.message)
        return errors.PermissionDeniedError(
            f"The credentials lack {actions[-1]}{''.join(f' on {each}' for each in scope[-1:])}.",
            "Ask for a role that has it, such as Contributor.",
        )
    if refusal.status == 429:  # whatever its code: a throttle may speak of a quota
        return None
    for codes, words, kind, remedy in _ROWS:
        if re.fullmatch(codes, refusal.code) and re.search(words, refusal.message, re.IGNORECASE):
            is_absent = refusal.status == 404 and kind is errors.TransientError
            return None if is_absent else kind(_cause(refusal), remedy)
    return None


def _by_status(refusal: Refusal) -> errors.VMProviderError:
    if refusal.status in (408, 429) or refusal.status >= 500:
        return errors.TransientError(_cause(refusal), "Try again soon.")
    if refusal.status == 401:
        return errors.CredentialsError(_cause(refusal), LOGIN)
    if refusal.status == 403:
        return errors.PermissionDeniedError(
            _cause(refusal), "Check your roles in the subscription."
        )
    return errors.ConfigurationError(_cause(refusal), "Change the option that this is about.")
