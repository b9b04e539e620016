"""botocore's errors, translated into ours."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dask_vmprovider import errors
from dask_vmprovider.errors import VMProviderError

if TYPE_CHECKING:
    from botocore.exceptions import ClientError

IN_USE = (
    "DependencyViolation",
    "VolumeInUse",
    "IncorrectState",
    "DeleteConflict",
    "InvalidSnapshot.InUse",
)
_RAISE_QUOTA = "Ask for more under Service Quotas in the AWS console, or use fewer or smaller VMs."
_ELSEWHERE = "Add zones to availability_zone=[...] or machine types to instance_type=[...]."

# Each row: the codes, our class, the cause and the remedy.
_TABLE: tuple[tuple[str, type[VMProviderError], str, str], ...] = (
    (
        "RequestLimitExceeded Throttling ThrottlingException RequestThrottled "
        "EC2ThrottledException RequestResourceCountExceeded TooManyRequestsException "
        "ConcurrentModification ConcurrentTagAccess EntityTemporarilyUnmodifiable",
        errors.TransientError,
        "AWS is limiting the rate of this account's calls",
        "Try again in a minute.",
    ),
    (
        " ".join(IN_USE),
        errors.TransientError,
        "The resource is still in use",
        "Try again once its VMs have terminated.",
    ),
    (
        "ExpiredToken ExpiredTokenException RequestExpired",
        errors.CredentialsError,
        "The AWS credentials have expired, or this computer's clock is wrong",
        "{login}",
    ),
    (
        "AuthFailure InvalidClientTokenId SignatureDoesNotMatch UnrecognizedClientException",
        errors.CredentialsError,
        "AWS does not accept the credentials in {region}",
        "{login} If they work elsewhere, check this computer's clock, and that the account has "
        "enabled the region.",
    ),
    (
        "PendingVerification",
        errors.AccountHoldError,
        "AWS is checking this account, and holds its launches in {region} until it has",
        "That usually takes minutes and at most 4 hours, and AWS sends an email when it is done.",
    ),
    (
        "OptInRequired Blocked",
        errors.APIDisabledError,
        "This account has yet to be enabled for EC2 in {region}, or for the image",
        "Finish the sign-up or the subscription in the AWS console, or choose another region.",
    ),
    (
        "UnauthorizedOperation AccessDenied AccessDeniedException",
        errors.PermissionDeniedError,
        "The AWS credentials lack the permission {permission}",
        "Have it granted. `dask-vm doctor` looks for others that you lack.",
    ),
    (
        "AuthFailure.ServiceLinkedRoleCreationNotPermitted",
        errors.PermissionDeniedError,
        "An account's first spot VM needs the permission iam:CreateServiceLinkedRole",
        "Have an administrator run "
        "`aws iam create-service-linked-role --aws-service-name spot.amazonaws.com`.",
    ),
    (
        "OperationNotPermitted",
        errors.PermissionDeniedError,
        "EC2 does not permit {operation} on this resource",
        "If it is a VM with termination or stop protection, turn that off: run `aws ec2 "
        "modify-instance-attribute` with --no-disable-api-termination or --no-disable-api-stop.",
    ),
    (
        "VcpuLimitExceeded InstanceLimitExceeded",
        errors.QuotaError,
        "The quota of on-demand vCPUs in {region} is used up",
        _RAISE_QUOTA,
    ),
    (
        "MaxSpotInstanceCountExceeded",
        errors.QuotaError,
        "The quota of spot vCPUs in {region} is used up",
        _RAISE_QUOTA,
    ),
    (
        "VolumeLimitExceeded MaxIOPSLimitExceeded",
        errors.QuotaError,
        "The quota of EBS storage in {region} is used up",
        f"Lower filesystem_size. {_RAISE_QUOTA}",
    ),
    (
        "SecurityGroupLimitExceeded RulesPerSecurityGroupLimitExceeded "
        "SecurityGroupsPerInterfaceLimitExceeded SecurityGroupsPerInstanceLimitExceeded",
        errors.QuotaError,
        "A quota on security groups or their rules in {region} is used up",
        "Remove groups that nothing uses, or shorten allow_ingress_from or security_groups.",
    ),
    (
        "InsufficientInstanceCapacity InsufficientCapacity InsufficientHostCapacity "
        "InsufficientReservedInstanceCapacity "
        "InsufficientVolumeCapacity UnfulfillableCapacity Unsupported",
        errors.CapacityError,
        "EC2 has no {subject} to give",
        _ELSEWHERE,
    ),
    (
        "ReservationCapacityExceeded",
        errors.CapacityError,
        "The reservation has no more {subject}",
        "Ask for fewer workers, enlarge the reservation, or add a group without it.",
    ),
    (
        "InvalidCapacityReservationId.NotFound InvalidCapacityReservationId.Malformed",
        errors.ConfigurationError,
        "The capacity reservation does not exist in {region}",
        "Check reservation= and region=.",
    ),
    (
        "InsufficientFreeAddressesInSubnet",
        errors.CapacityError,
        "The subnet has no address left for {subject}",
        "Add zones, or choose a larger subnet with subnet_id=.",
    ),
    (
        "SpotMaxPriceTooLow",
        errors.CapacityError,
        "The price of {subject} is above max_spot_price",
        'Raise it, or use spot_policy="spot_with_fallback".',
    ),
    (
        "InvalidAMIID.NotFound InvalidAMIID.Malformed InvalidAMIID.Unavailable",
        errors.ImageError,
        "The image does not exist in {region}, or is not shared with this account",
        "An image's id holds in one region only. Check ami=, or leave it out for Ubuntu.",
    ),
    (
        "InvalidBlockDeviceMapping",
        errors.ImageError,
        "The disk does not suit the image",
        "Check filesystem_size= and disk_type=.",
    ),
    (
        "InvalidInstanceType",
        errors.MachineTypeError,
        "The machine type does not exist in {region}",
        "Check instance_type=.",
    ),
    (
        "VPCIdNotSpecified InvalidVpcID.NotFound InvalidVpcID.Malformed InvalidSubnetID.NotFound "
        "InvalidSubnetID.Malformed InvalidGroup.NotFound InvalidGroupId.Malformed",
        errors.NetworkError,
        "The VPC, subnet or security group does not exist in {region}",
        "Check region=, vpc=, subnet_id= and security_groups=.",
    ),
    (
        "InvalidLaunchTemplateName.NotFoundException InvalidLaunchTemplateId.NotFound "
        "InvalidLaunchTemplateId.VersionNotFound InvalidLaunchTemplateId.Malformed",
        errors.ConfigurationError,
        "The launch template, or that version of it, does not exist in {region}",
        "Check launch_template=.",
    ),
    (
        "InvalidPlacementGroup.Unknown InvalidPlacementGroupId.Malformed",
        errors.ConfigurationError,
        "The placement group does not exist in {region}",
        "Check placement_group=, or make it with `aws ec2 create-placement-group`.",
    ),
    (
        "InvalidKeyPair.NotFound",
        errors.ConfigurationError,
        "The key pair does not exist in {region}",
        "Check key_name=, or leave it out: a cluster needs no SSH.",
    ),
)
_ROWS = {code: row for row in _TABLE for code in row[0].split()}


_KMS = (
    "Most often the disk's KMS key cannot be used. Check that the key is enabled, and that its "
    "policy and the launcher's allow kms:CreateGrant, kms:Decrypt, kms:DescribeKey, "
    "kms:GenerateDataKeyWithoutPlaintext and kms:ReEncrypt*."
)
_DEATHS = {
    "InternalError": _KMS,
    "InvalidKMSKey": _KMS,
    "VolumeLimitExceeded": f"The EBS quota is used up. Lower filesystem_size. {_RAISE_QUOTA}",
    "InvalidSnapshot": "A snapshot behind the image or a disk is gone. Check ami=.",
    # Somebody meant these.
    "InstanceInitiatedShutdown": "",
    "InstanceTerminated": "",
    "UserInitiatedHibernate": "",
    "UserInitiatedShutdown": "",
}


def death_remedy(state_reason: Mapping[str, str]) -> str:
    """For a VM that EC2 ended for a cause in the account, which the next VM will meet too."""
    # The code can be Server.InternalError where the message names a Client.* cause.
    for text in (state_reason.get("Message", ""), state_reason.get("Code", "")):
        if cause := re.match(r"Client\.(\w+)", text):
            return _DEATHS.get(cause[1], "Check the launch settings that EC2's reason names.")
    return ""


def login_hint(profile: str | None) -> str:
    flag = f" --profile {shlex.quote(profile)}" if profile else ""
    return f"Log in with `aws login{flag}`, `aws sso login{flag}` or `aws configure{flag}`."


def code_of(error: VMProviderError) -> str:
    """AWS's code for one of our errors, or "" if AWS gave none."""
    response = getattr(error.__cause__, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""


def translate(
    error: Exception, region: str, profile: str | None, subject: str, service: str
) -> VMProviderError:
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    if isinstance(error, boto.ClientError):
        return _refusal(error, region, profile, subject, service)
    passing = boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError
    if isinstance(error, (*passing, ResponseParserError)):
        return errors.TransientError(
            f"AWS did not answer in {region} ({error}).",
            "Check this computer's connection and the region's name.",
        )
    return errors.ConfigurationError(
        f"The AWS SDK could not make the call ({error}).",
        "Check the options, the AWS_* variables and ~/.aws/config.",
    )


def _refusal(
    error: ClientError, region: str, profile: str | None, subject: str, service: str
) -> VMProviderError:
    details = error.response.get("Error", {})
    metadata = error.response.get("ResponseMetadata", {})
    code, operation = details.get("Code", ""), error.operation_name
    # The first of these is noise, and the second repeats the session's token.
    words = re.split(
        "Encoded authorization failure|The Canonical String", details.get("Message") or ""
    )[0].strip()
    said = f"{code}: {words} [{operation}, request {metadata.get('RequestId', 'unknown')}]"
    error.args = (said,)

    kind: type[VMProviderError] = errors.ConfigurationError
    cause, remedy = "AWS refused {operation}", "Check the options that it names."
    if code in _ROWS:
        _, kind, cause, remedy = _ROWS[code]
    elif metadata.get("HTTPStatusCode", 500) >= 500 or metadata.get("HTTPStatusCode") == 429:
        kind, cause, remedy = errors.TransientError, "AWS had a passing fault", "Try again."
    elif code.endswith("LimitExceeded"):
        kind, cause, remedy = errors.QuotaError, "A quota in {region} is used up", _RAISE_QUOTA
    elif "iamInstanceProfile" in words:
        cause = "The instance profile does not exist"
        remedy = "Check iam_instance_profile=: `aws iam list-instance-profiles` lists them."
    elif "Free Tier" in words:
        kind, cause = errors.MachineTypeError, "The account's free plan does not allow {subject}"
        remedy = "Choose an instance_type that it allows, or move to a paid plan."

    named = re.search(r"not authorized to perform:? ([\w-]+:\w+)", words)
    prefix = "sts" if operation == "AssumeRole" else service.replace("-", "")
    facts = {
        "region": region,
        "operation": operation,
        "subject": subject or "such VM",
        "login": login_hint(profile),
        "permission": named[1] if named else f"{prefix}:{operation}",
    }
    ours = kind(f"{cause.format(**facts)} (AWS said {said}).", remedy.format(**facts))
    if isinstance(ours, errors.QuotaError):
        ours.zone_prefix = region
    return ours
