"""``extra_vm_options``: raw fields of a VM, spelt as Azure's Python SDK or its JSON has them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dask_vmprovider.azure import names, parsers
from dask_vmprovider.azure.names import Json
from dask_vmprovider.options import parse

_ACRONYMS = {"Ssd": "SSD", "Gb": "GB", "Cpus": "CPUs"}
_SET_ELSEWHERE = {
    "location": "Use location",
    "tags": "Use tags",
    "plan": "Use marketplace_plan",
    "hardwareProfile": "Use vm_size",
    "storageProfile": "Use vm_image, filesystem_size and disk_type",
    "networkProfile": "Use vnet, subnet and security_group",
    "osProfile": "Use ssh_keys and extra_bootstrap",
    "diagnosticsProfile": "The serial console is always on",
    "properties": "Give its fields directly",
}
_AS_OPTIONS = ("priority", "evictionPolicy", "billingProfile", "zones", "identity")


def fields(value: Any) -> Json:
    found: Json = _camel_case(parse.keywords(value))
    for key in found.keys() & _SET_ELSEWHERE.keys():
        raise ValueError(f"cannot set {key!r}. {_SET_ELSEWHERE[key]}")
    as_options(found)
    return found


def as_options(given: Mapping[str, Any]) -> Json:
    """The options that these fields stand for, since the controller has to know of them."""
    options: Json = {}
    if str(given.get("priority", "regular")).lower() != "regular":
        options["spot_policy"] = "spot"
    if str(given.get("evictionPolicy", "delete")).lower() != "delete":
        raise ValueError("must leave eviction_policy at 'Delete', or evicted disks are billed")
    bid = parse.keywords(given.get("billingProfile") or {}).get("maxPrice", -1)
    if bid != -1:
        options["max_spot_price"] = parse.number(bid)
    if given.get("zones"):
        options["zone"] = parsers.zones(given["zones"])
    if identity := parse.keywords(given.get("identity") or {}):
        assigned = identity.get("userAssignedIdentities") or {}
        if len(assigned) != 1 or "system" in str(identity.get("type")).lower():
            raise ValueError("can give only one user-assigned identity, as managed_identity does")
        options["managed_identity"] = parsers.resource(names.IDENTITIES)(next(iter(assigned)))
    return options


def properties(given: Mapping[str, Any]) -> Json:
    return {key: value for key, value in given.items() if key not in _AS_OPTIONS}


def _camel_case(value: Any) -> Any:
    if isinstance(value, list):
        return [_camel_case(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {_key(key): _camel_case(each) for key, each in value.items()}


def _key(key: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]+", key):  # such as a resource's id
        return key
    first, *others = key.split("_")
    return first + "".join(_ACRONYMS.get(each.title(), each.title()) for each in others)
