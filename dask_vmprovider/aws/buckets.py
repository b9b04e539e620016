"""Where an S3 bucket is, and what it costs to read."""

from __future__ import annotations

from dask_vmprovider.abilities import Bucket
from dask_vmprovider.aws.api import Api, Description
from dask_vmprovider.errors import (
    ConfigurationError,
    CredentialsError,
    PermissionDeniedError,
    TransientError,
    VMProviderError,
)

_OUT_OF = {"us": 0.02, "ca": 0.02, "mx": 0.02, "eu": 0.02, "ap": 0.09}
"""About what a GB costs that leaves a region for another, by the start of its name."""
_OUT_OF_OTHERS = 0.14


def locate(api: Api, url: str) -> Bucket:
    """S3 names a bucket's region to anyone, in a refusal too."""
    scheme, _, path = url.partition("://")
    if scheme != "s3":
        raise ConfigurationError(
            f"near={url!r} is no S3 bucket, so no region of EC2 is beside it.",
            "Use the cluster class of the bucket's cloud, or drop near.",
        )
    name = path.partition("/")[0]
    try:
        reply: Description = api.call("head_bucket", "s3", Bucket=name)
    except (CredentialsError, TransientError):
        raise
    except VMProviderError as error:
        reply = getattr(error.__cause__, "response", None) or {}
        if not reply:
            raise
    answer = reply["ResponseMetadata"]
    if region := answer.get("HTTPHeaders", {}).get("x-amz-bucket-region"):
        return Bucket((region,), region)
    if answer["HTTPStatusCode"] == 404:
        raise ConfigurationError(f"There is no S3 bucket {name!r}.", "Check near.")
    raise PermissionDeniedError(
        f"S3 does not say where the bucket {name!r} is (HTTP {answer['HTTPStatusCode']}).",
        "Pass its region as region=, and drop near.",
    )


def read_price(bucket: Bucket, region: str) -> float:
    (home,) = bucket.regions
    if region == home:
        return 0
    if {region, home} == {"us-east-1", "us-east-2"}:
        return 0.01
    return _OUT_OF.get(home[:2], _OUT_OF_OTHERS)
