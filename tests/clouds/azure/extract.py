"""Prints the routes and the request models of Microsoft's management packages, as JSON.

It runs in a process of its own, since importing those takes seconds and hundreds of megabytes.
"""

import enum
import importlib
import json
import re
import sys
import typing
from pathlib import Path

ROOTS = {
    "compute": ["VirtualMachine"],
    "network": [
        "ApplicationSecurityGroup",
        "NetworkSecurityGroup",
        "SecurityRule",
        "VirtualNetwork",
    ],
    "resource.resources": ["ResourceGroup", "TagsPatchResource"],
    "resource.deployments": ["Deployment"],
    "authorization.v2022_04_01": ["RoleAssignmentCreateParameters", "RoleDefinition"],
    "msi.v2024_11_30": ["Identity"],
    "devtestlabs": ["Schedule"],
    "storage": [],
}
BUILDER = re.compile(
    r'"api-version", "([\d-]+)"\)(?:(?!\ndef ).)*?"(/[^"]*)"(?:(?!\ndef ).)*?method="(\w+)"', re.S
)
PLAIN = {"str": str, "int": int, "long": int, "float": float, "bool": bool}


class Package:
    def __init__(self, name, found):
        self.name, self.found = name, found
        self.models = importlib.import_module(f"azure.mgmt.{name}.models")

    def model(self, cls):
        key = f"{self.name}.{cls.__name__}"
        if key not in self.found:
            self.found[key] = fields = {}
            (self._older if hasattr(cls, "_attribute_map") else self._newer)(cls, key, fields)
        return ["model", key]

    def _newer(self, cls, key, fields):
        cls()  # which fills in the wire names
        hints = typing.get_type_hints(cls, localns={"_models": self.models})
        for name, field in cls._attr_to_rest_field.items():
            if field._visibility != ["read"]:
                fields[field._rest_name] = self._hint(hints[name])

    def _hint(self, hint):
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if origin in (list, dict):
            return [origin.__name__, self._hint(parts[-1])]
        if parts:  # of "text or an enumeration", the enumeration
            return self._hint([each for each in parts if each is not type(None)][-1])
        if isinstance(hint, type) and issubclass(hint, enum.Enum):
            if hint.__name__ == "VirtualMachineSizeTypes":  # no longer kept up to date
                return ["str"]
            return ["enum", [str(each.value).lower() for each in hint]]
        if hasattr(hint, "as_dict"):
            return self.model(hint)
        return [hint.__name__ if hint in PLAIN.values() else "any"]

    def _older(self, cls, key, fields):
        for name, field in cls._attribute_map.items():
            if not getattr(cls, "_validation", {}).get(name, {}).get("readonly"):
                outer, _, inner = field["key"].partition(".")
                if inner:
                    fields[outer] = ["model", f"{key}.{outer}"]
                    self.found.setdefault(f"{key}.{outer}", {})[inner] = self._text(field["type"])
                else:
                    fields[outer] = self._text(field["type"])

    def _text(self, kind):
        if kind[0] in "[{":
            return ["list" if kind[0] == "[" else "dict", self._text(kind[1:-1])]
        if hasattr(self.models, kind):
            return self.model(getattr(self.models, kind))
        return [PLAIN[kind].__name__ if kind in PLAIN else "any"]


def main(folder):
    sys.path.insert(0, folder)
    models, roots, routes = {}, {}, set()
    for name, classes in ROOTS.items():
        for path in Path(folder, "azure/mgmt", *name.split("."), "operations").glob("*.py"):
            builders = re.split(r"\nclass \w+Operations", path.read_text())[0]
            routes |= {(verb, url, version) for version, url, verb in BUILDER.findall(builders)}
        if classes:
            package = Package(name, models)
            roots |= {each: package.model(getattr(package.models, each)) for each in classes}
    print(json.dumps({"models": models, "roots": roots, "routes": sorted(routes)}))


if __name__ == "__main__":
    main(sys.argv[1])
