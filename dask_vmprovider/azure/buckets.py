"""Where a storage account is, and what it costs to read."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from dask_vmprovider.abilities import Bucket
from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.errors import PermissionDeniedError

_AMERICA_AND_EUROPE = re.compile(
    r".*(us\d?|europe)|(canada|mexico|uk|france|germany|sweden|norway|switzerland|poland|italy|"
    r"spain|austria|belgium|denmark).*"
)


def locate(api: Api, url: str) -> Bucket:
    account = urlsplit(url).netloc.partition(".")[0]
    for each in api.existing(names.path(api.subscription, "Microsoft.Storage/storageAccounts")):
        if each["name"] == account:
            return Bucket((each["location"],), each["location"])
    raise PermissionDeniedError(
        f"This subscription shows no storage account {account!r}.",
        "Check near. If it is someone else's, pass its region as location=, and drop near.",
    )


def read_price(bucket: Bucket, region: str) -> float:
    """What a GB costs that leaves its region, but stays on its continent."""
    (home,) = bucket.regions
    if region == home:
        return 0
    if _AMERICA_AND_EUROPE.fullmatch(home):
        return 0.02
    return 0.16 if home.startswith(("brazil", "chile")) else 0.08
