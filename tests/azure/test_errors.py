import pytest

from dask_vmprovider import errors
from dask_vmprovider.azure.errors import translate


@pytest.mark.parametrize(
    ("status", "code", "message", "kind"),
    [
        (409, "OverconstrainedZonalAllocationRequest", "", errors.CapacityError),
        (409, "SkuNotAvailable", "", errors.CapacityError),
        (409, "OperationNotAllowed", "exceeding approved Cores quota", errors.QuotaError),
        (409, "OperationNotAllowed", "the VM is marked for deletion", errors.ConfigurationError),
        (429, "OperationNotAllowed", "the quota of calls is used up", errors.TransientError),
        (400, "PublicIPCountLimitReached", "", errors.QuotaError),
        (400, "NicReservedForAnotherVm", "", errors.TransientError),
        (400, "RoleDefinitionDoesNotExist", "", errors.TransientError),
        (404, "RoleDefinitionDoesNotExist", "", errors.ConfigurationError),
        (401, "RequestDisallowedByAzure", "sign in through MFA", errors.CredentialsError),
        (403, "RequestDisallowedByAzure", "best available regions", errors.ConfigurationError),
        (403, "RequestDisallowedByPolicy", "", errors.ConfigurationError),
        (409, "MissingSubscriptionRegistration", "'Microsoft.Network'", errors.APIDisabledError),
        (400, "MarketplacePurchaseEligibilityFailed", "", errors.ImageError),
        (503, "SomethingNew", "", errors.TransientError),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_code_has_its_class_at_any_depth(status, code, message, kind, is_nested):
    error = {"code": code, "message": message}
    if is_nested:
        error = {"code": "InvalidTemplateDeployment", "message": "See details.", "details": [error]}
    found = translate(status, {"error": error})
    assert type(found) is kind
    assert code in found.cause
    assert found.remedy


def test_a_linked_check_names_the_permission_that_is_missing():
    message = (
        "The client has permission to perform action 'a/write' on scope '/vm'; however, it does "
        "not have permission to perform action(s) 'b/join/action' on the linked scope(s) '/subnet'."
    )
    found = translate(403, {"error": {"code": "LinkedAuthorizationFailed", "message": message}})
    assert found.cause == "The credentials lack b/join/action on /subnet."
