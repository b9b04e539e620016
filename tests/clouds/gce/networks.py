"""Networks, subnets and firewall rules."""

import ipaddress
import re
import time

from tests.clouds.gce import errors, listing
from tests.clouds.gce.catalog import REGIONS
from tests.clouds.gce.discovery import LINK, relative

NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_STOCK_RULES = {
    "internal": ("10.128.0.0/9", [{"IPProtocol": each} for each in ("tcp", "udp", "icmp")]),
    "ssh": ("0.0.0.0/0", [{"IPProtocol": "tcp", "ports": ["22"]}]),
    "rdp": ("0.0.0.0/0", [{"IPProtocol": "tcp", "ports": ["3389"]}]),
    "icmp": ("0.0.0.0/0", [{"IPProtocol": "icmp"}]),
}


class Networks:
    def __init__(self, cloud):
        self.cloud = cloud
        self.networks, self.subnets, self.rules = {}, {}, {}
        """Each by path."""
        self.made_by_api = set()
        self._effective_at = {}
        self.add("default")
        for name, (source, allowed) in _STOCK_RULES.items():
            self.add_rule(
                f"default-allow-{name}", priority=65534, sourceRanges=[source], allowed=allowed
            )
        self.handlers = {
            "networks.get": lambda q: _get(self.networks, _path(q, "network")),
            "subnetworks.get": lambda q: _get(self.subnets, _path(q, "subnetwork")),
            "firewalls.get": lambda q: _get(self.rules, _path(q, "firewall")),
            "networks.list": lambda q: self._list(q, "network", self.networks),
            "subnetworks.list": lambda q: self._list(q, "subnetwork", self.subnets),
            "firewalls.list": lambda q: self._list(q, "firewall", self.rules),
            "firewalls.insert": self._insert_rule,
            "firewalls.delete": self._delete_rule,
        }

    def add(self, name, subnets=None, project=None):
        """A network: in auto mode, or custom with ``{subnet: region}``. Shared if in a project."""
        project = project or self.cloud.project
        path = f"projects/{project}/global/networks/{name}"
        automatic = subnets is None
        links = []
        pairs = [(name, region) for region in REGIONS] if automatic else subnets.items()
        for number, (subnet, region) in enumerate(pairs):
            place = f"projects/{project}/regions/{region}"
            links.append(f"{LINK}{place}/subnetworks/{subnet}")
            self.subnets[relative(links[-1])] = {
                "kind": "compute#subnetwork",
                "name": subnet,
                "network": LINK + path,
                "region": LINK + place,
                "ipCidrRange": f"10.{128 * automatic + number}.0.0/20",
                "purpose": "PRIVATE",
                "selfLink": links[-1],
            }
        self.networks[path] = {
            "kind": "compute#network",
            "name": name,
            "autoCreateSubnetworks": automatic,
            "selfLink": LINK + path,
            **({"subnetworks": links} if links else {}),
        }
        self.cloud.projects.add(project)
        return path

    def remove(self, name):
        link = self.networks.pop(f"projects/{self.cloud.project}/global/networks/{name}")
        for table in (self.subnets, self.rules):
            for path in [p for p, each in table.items() if each["network"] == link["selfLink"]]:
                del table[path]

    def add_rule(self, name, network="default", project=None, **fields):
        base = f"projects/{project or self.cloud.project}/global"
        path = f"{base}/firewalls/{name}"
        self.rules[path] = {
            "kind": "compute#firewall",
            "direction": "INGRESS",
            "priority": 1000,
            "disabled": False,
            "description": "",
            **{key: value for key, value in fields.items() if value != []},
            "name": name,
            "creationTimestamp": listing.timestamp(time.time()),
            "network": f"{LINK}{base}/networks/{network}",
            "selfLink": LINK + path,
        }
        if not any(key.startswith("source") for key in self.rules[path]):
            self.rules[path]["sourceRanges"] = ["0.0.0.0/0"]
        return path

    def subnet_for(self, interface, region, where):
        """The subnet that a VM's network interface lands in."""
        network = self._qualify(interface.get("network", "global/networks/default"))
        uses_network = "network" in interface or "subnetwork" not in interface
        if uses_network and network not in self.networks:
            why = "The referenced network resource cannot be found."
            raise errors.invalid(f"{where}.network", network, why)
        if "subnetwork" in interface:
            path = self._qualify(interface["subnetwork"])
        elif self.networks[network]["autoCreateSubnetworks"]:
            path = network.replace("global/networks", f"regions/{region}/subnetworks")
        else:
            why = "Subnetwork should be specified for custom subnetmode network"
            raise errors.invalid(where, "", why)
        subnet = self.subnets.get(path)
        if not subnet:
            why = "The referenced subnetwork resource cannot be found."
        elif not subnet["region"].endswith("/" + region):
            why = "Subnetwork must be in the same region as the instance."
        elif "network" in interface and subnet["network"] != LINK + network:
            why = "Subnetwork does not belong to the network."
        elif subnet["purpose"] != "PRIVATE":
            why = "Subnetwork must have purpose=PRIVATE."
        else:
            return subnet
        raise errors.invalid(f"{where}.subnetwork", path, why)

    def admits(self, instance, port, source):
        """Whether TCP gets in from ``source``: an instance, or an address."""
        tags, address = set(), source
        if not isinstance(source, str):
            if source.subnet["network"] != instance.subnet["network"]:
                return False
            # Its real address is on loopback, so rules see one from its subnet instead.
            tags, address = source.tags, ipaddress.ip_network(source.subnet["ipCidrRange"])[2]
        address = ipaddress.ip_address(address)
        verdicts = [
            (rule["priority"], "allowed" in rule)
            for path, rule in self.rules.items()
            if self._effective_at.get(path, 0) <= time.time()
            and (rule["network"], rule["direction"]) == (instance.subnet["network"], "INGRESS")
            and not rule["disabled"]
            and ("targetTags" not in rule or instance.tags & {*rule["targetTags"]})
            and (
                tags & {*rule.get("sourceTags", ())}
                or any(address in _range(each) for each in rule.get("sourceRanges", ()))
            )
            and any(_covers(each, port) for each in rule.get("allowed") or rule["denied"])
        ]
        # The lowest number wins, and among equals a denial.
        return min(verdicts, default=(65535, False))[1]

    def _qualify(self, link, project=None):
        path = relative(link)
        project = project or self.cloud.project
        return path if path.startswith("projects/") else f"projects/{project}/{path}"

    def _list(self, query, kind, table):
        found = (item for path, item in table.items() if path.startswith(_folder(query, kind)))
        return listing.listed(self.cloud, query, kind, found)

    def _insert_rule(self, query):
        body, project = dict(query.body), query["project"]
        if "name" not in body:
            raise errors.required("resource.name")
        network = self._qualify(body.pop("network", "global/networks/default"), project)
        if not network.startswith(f"projects/{project}/"):
            raise errors.invalid("resource.network", network, "Cross-project references.")
        _get(self.networks, network)
        self.cloud.iam.require(query.caller, "compute.networks.updatePolicy", network)
        _check_rule(body)
        path = _folder(query, "firewall") + body["name"]
        if path in self.rules:
            raise errors.already_exists(path)
        self.add_rule(network=network.rpartition("/")[2], project=project, **body)
        self.made_by_api.add(path)
        operation = self.cloud.operations.start(query, "insert", path)
        self._effective_at[path] = operation.done_at
        return operation

    def _delete_rule(self, query):
        path = _path(query, "firewall")
        _get(self.rules, path)
        if self._effective_at.get(path, 0) > time.time():
            raise errors.not_ready(path)
        del self.rules[path]
        return self.cloud.operations.start(query, "delete", path)


def _folder(query, kind):
    scope = f"regions/{query['region']}" if query.get("region") else "global"
    return f"projects/{query['project']}/{scope}/{kind}s/"


def _path(query, kind):
    return _folder(query, kind) + query[kind]


def _get(table, path):
    if path not in table:
        raise errors.not_found(path)
    return table[path]


def _range(text):
    return ipaddress.ip_network(text, strict=False)


def _covers(entry, port):
    spans = (each.split("-") for each in entry.get("ports") or ["0-65535"])
    return entry["IPProtocol"] in ("tcp", "6", "all") and any(
        int(span[0]) <= port <= int(span[-1]) for span in spans
    )


def _check_rule(rule):
    if bool(rule.get("allowed")) == bool(rule.get("denied")):
        raise errors.bad_request("Exactly one of 'allowed' and 'denied' must be specified.")
    if not 0 <= rule.get("priority", 0) <= 65535:
        raise errors.invalid("resource.priority", rule["priority"])
    for entry in rule.get("allowed") or rule["denied"]:
        protocol = entry.get("IPProtocol", "")
        if not re.fullmatch(r"tcp|udp|icmp|esp|ah|ipip|sctp|all|\d+", protocol):
            raise errors.invalid("resource.allowed[0].IPProtocol", protocol)
        for ports in entry.get("ports", ()):
            valid = re.fullmatch(r"(?:\d+-)?(\d+)", ports)
            if not valid or int(valid[1]) > 65535 or protocol not in ("tcp", "udp", "sctp"):
                raise errors.invalid("resource.allowed[0].ports[0]", ports)
    for tag in (*rule.get("sourceTags", ()), *rule.get("targetTags", ())):
        if not NAME.fullmatch(tag):
            raise errors.invalid("resource.targetTags", tag)
    for each in rule.get("sourceRanges", ()):
        try:
            _range(each)
        except ValueError:
            raise errors.invalid("resource.sourceRanges[0]", each, "Must be a CIDR.") from None
    if {"sourceServiceAccounts", "targetServiceAccounts", "destinationRanges"} & {*rule}:
        raise NotImplementedError("rules by service account or by destination")
