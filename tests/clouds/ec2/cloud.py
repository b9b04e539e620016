"""The account: what it holds, and what tests can do to it."""

import math
import random
import time
from urllib.parse import quote

from tests.clouds.base import OFFLINE, Cloud
from tests.clouds.ec2 import access, identity, passthrough, wire
from tests.clouds.ec2.capacity import Capacity
from tests.clouds.ec2.catalog import Catalog
from tests.clouds.ec2.compute import Compute
from tests.clouds.ec2.door import Door, denial, form, service_of, throttled
from tests.clouds.ec2.iam import Iam
from tests.clouds.ec2.images import Images
from tests.clouds.ec2.limits import NEW_ACCOUNT, Limits
from tests.clouds.ec2.metadata import Metadata
from tests.clouds.ec2.network import Network
from tests.clouds.ec2.pricing import IOPS_PRICE, PRICES, THROUGHPUT_PRICE, Pricing
from tests.clouds.ec2.records import SpotRequest, Volume
from tests.clouds.ec2.saved import Saved
from tests.clouds.ec2.wire import Refusal

BUCKETS = {
    "describe": (100, 20),
    "unfiltered": (50, 10),
    "mutate": (50, 5),
    "RunInstances": (5, 2),
    "TerminateInstances": (100, 5),
    "RunInstances/instances": (1000, 2),
    "TerminateInstances/instances": (1000, 20),
}
"""The size of each token bucket, and its refill a second."""


class EC2Cloud(Cloud):
    verbs = {  # noqa: RUF012
        "RunInstances": "launch",
        "DescribeInstances": "list",
        "TerminateInstances": "delete",
    }

    def __init__(self, region="us-east-2", **settings):
        super().__init__(**settings)
        self.region = region
        self.zones = [region + letter for letter in "abc"]
        new = self.account == "new"
        self.account = str(random.SystemRandom().randrange(10**11, 10**12))
        """From here on the account's number, as AWS uses the word."""
        self.quotas = dict(NEW_ACCOUNT) if new else {}
        """vCPUs, by class and market, such as ("g", "spot"). Each other has ``cpu_quota``."""
        self.part_fills_at_quota = not new
        """Whether a batch that passes a quota is cut short or refused whole. AWS does not say."""
        self.free_plan = new
        self.hold_seconds = 3.0 if new else 0.0
        """Whenever this is set, launches are held for so long, counted from the next one."""
        self.limits = Limits(self)
        self.refusals_bind_tokens = True
        """Whether a refused launch uses up its token. That is known only of a stock-out."""
        self.distinct_spot_indexes = True
        """Whether the VMs of a spot batch differ in their launch index. AWS does not say."""
        self.customer_key = False
        """Whether disks are encrypted with a KMS key that the launcher needs rights to."""
        self.launch_failure = None
        """The StateReason with which every new instance ends at once."""
        self.pending_seconds = 0.05
        """For how long a new instance is pending, and shows no public address."""
        self.stopping_seconds = 0.1
        """For how long an instance is stopping, and cannot be started."""
        self.page_size = None
        """The most items on a page, whatever the caller asks for."""
        self.empty_pages = False
        """Whether an empty page comes before each page."""
        self.not_sold = set()
        """Tuples of a zone, a machine type, or both in that order."""
        self.denied = set()
        """Permissions that every caller lacks, such as "ec2:CreateTags"."""
        self.prices = dict(PRICES)
        """USD an hour, by machine type. One that is removed has no known price."""
        self.spot_prices = {}
        """By zone and machine type. By default 30% of the on-demand price."""
        self.disk_prices = {"gp3": 0.08, "gp2": 0.10, "standard": 0.05}
        """USD a GB-month of 730 hours."""
        self.token_seconds = math.inf
        """The longest that temporary credentials last."""
        self.key_pairs = set()
        self.public_buckets = set()
        self.registry_password = wire.new_id("password")
        self.volumes = {}
        self.spot_requests = {}
        self.identities = identity.Identities(self)
        self.key = self.identities.issue()
        """The user's long-lived key."""
        self.catalog = Catalog(self)
        self.network = Network(self)
        self.imds = Metadata(self)
        self.iam = Iam(self)
        self.pricing = Pricing(self)
        self.saved = Saved(self)
        self.scarcity = Capacity(self)
        self.regions = {region: self}
        """The account's other regions too. Each is a cloud, with VMs and calls of its own."""
        self.bucket_regions = {}
        self.forbidden_buckets = set()
        parts = Compute(self), self.catalog, self.network, self.pricing, self.saved, self.scarcity
        self.images = Images(self)
        self._door = Door(self, (*parts, self.images))
        self._buckets = {}
        self._used_s3 = False

    def __exit__(self, *exception):
        for other in self.regions.values():
            if other is not self:
                other.power_down()
        if self._used_s3:
            passthrough.forget_buckets(self.account)
        super().__exit__(*exception)

    # For tests.

    def add_region(self, region):
        other = EC2Cloud(region, guests="none")
        other.host.close()
        for shared in ("host", "server", "account", "identities", "key", "iam", "regions", "bugs"):
            setattr(other, shared, getattr(self, shared))
        self.regions[region] = other
        return other

    def remove_default_vpc(self):
        self.network.remove_default_vpc()

    def add_instance_profile(self, name, policy=None):
        """Returns its ARN. Like all that is new, it is unknown for ``listing_lag``."""
        return self.iam.add_profile(name, policy or access.document("*"))

    def controller_options(self, missing=()):
        """Keywords for a detached cluster. ``missing`` holds verbs or permissions."""
        if not missing:
            return {}
        permissions = {verb: f"ec2:{action}" for action, verb in self.verbs.items()}
        denied = [permissions.get(each, each) for each in missing]
        name = wire.new_id("controller")
        self.add_instance_profile(name, access.document(["ec2:*", "iam:PassRole"], denied))
        return {"iam_instance_profile": name}

    def made_by_vm(self, call):
        key = self.identities.keys.get(getattr(call, "caller", None))
        return bool(key and key.role)

    def hourly_price(self, machine):
        """In USD, with its disks."""
        if machine.spot:
            return self.pricing.spot(machine.zone, machine.machine_type) + self.disk_price(machine)
        return self.prices[machine.machine_type] + self.disk_price(machine)

    def disk_price(self, machine):
        """In USD an hour: what it costs when stopped."""
        speed = sum(
            THROUGHPUT_PRICE * (each.throughput - 125) + IOPS_PRICE * (each.iops - 3000)
            for each in machine.volumes
        )
        return (speed + sum(self.disk_prices[v.type] * v.size for v in machine.volumes)) / 730

    def add_bucket(self, name, objects=(), public=False, region=None):
        """A bucket with bytes by key. Unless it is public, only valid credentials read it."""
        self._used_s3 = True
        headers = {"Authorization": "test", "Content-Type": "application/octet-stream"}
        for path, body in {
            "": b"",
            **{f"/{quote(k)}": v for k, v in dict(objects).items()},
        }.items():
            reply = passthrough.forward(self.account, "s3", "PUT", f"/{name}{path}", headers, body)
            assert reply.status == 200, reply.body
        self.bucket_regions[name] = region or self.region
        if public:
            self.public_buckets.add(name)

    def add_volume(self, tags):
        """A detached volume."""
        volume = Volume(self.zones[0], dict(tags))
        self.volumes[volume.id] = volume
        return volume

    def add_spot_request(self, tags):
        """An open spot request."""
        request = SpotRequest(dict(tags))
        self.spot_requests[request.id] = request
        return request

    def preempt(self, machine, notice=0.0):
        machine.reason = "Server.SpotInstanceTermination: Spot instance termination"
        super().preempt(machine, notice)

    # For the parts.

    def knows(self, created):
        """Whether news of something made at that time has reached the API."""
        return time.time() >= created + self.listing_lag

    def spend(self, name, tokens=1, kind=None):
        if not self.rate_limits:
            return
        size, refill = BUCKETS.get(name) or BUCKETS[kind]
        now = time.monotonic()
        level, then = self._buckets.get((name, kind), (size, now))
        level = min(size, level + (now - then) * refill)
        if level < tokens:
            raise throttled("ec2")
        self._buckets[name, kind] = level - tokens, now

    def authorize(self, permission, service):
        if permission in self.denied:
            raise denial(self, permission, service)

    # What the base class asks for.

    def image_of(self, machine):
        return machine.image["ImageId"]

    def environ(self):
        return {
            **OFFLINE,
            "AWS_ENDPOINT_URL": self.server.url,
            "AWS_ACCESS_KEY_ID": self.key.id,
            "AWS_SECRET_ACCESS_KEY": self.key.secret,
            "AWS_DEFAULT_REGION": self.region,
        }

    def guest_environ(self, metadata_address):
        return {
            **OFFLINE,
            "AWS_ENDPOINT_URL": self.server.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{metadata_address}",
        }

    def operation(self, request):
        if service_of(request) == "s3":
            return f"S3.{request.method}"
        target = request.headers.get("X-Amz-Target", "")
        return target.rpartition(".")[2] or form(request).get("Action", "Unknown")

    def _call(self, call, request):
        signed = identity.signed(request)
        other = self.regions.get(signed.get("region"), self)
        if other is not self and signed["service"] in ("ec2", "servicequotas"):
            return other._call(call, request)
        call.caller = identity.signed(request).get("key")
        return super()._call(call, request)

    def handle(self, request):
        service = service_of(request)
        self._used_s3 |= service == "s3"
        try:
            return self._door.answer(service, self.operation(request), request)
        except Refusal as refusal:
            return refusal.response(service)

    def refuse(self, fault, request):
        service = service_of(request)
        refusal = {
            "throttle": throttled(service),
            "server-error": Refusal("InternalError", "An internal error has occurred", 500),
            "expired-credentials": identity.expired(service),
            "api-disabled": Refusal(
                "OptInRequired", "You are not subscribed to this service.", 401
            ),
            "denied": denial(self, f"{service}:{self.operation(request)}", service),
        }[fault]
        return refusal.response(service)

    def metadata(self, machine, request):
        return self.imds.serve(machine, request)

    def powered_off(self, machine):
        machine.reason = "Client.InstanceInitiatedShutdown: Instance initiated shutdown"
        default = "terminate" if machine.spot else "stop"
        if machine.arguments.get("InstanceInitiatedShutdownBehavior", default) == "terminate":
            self.destroy(machine)
        else:
            self.stop(machine)

    def admits(self, machine, port, source):
        return self.network.admits(machine, port, source)

    def other_left(self):
        with self.lock:
            kept = [v for v in self.volumes.values() if not v.goes_with_instance]
            requests = [r for r in self.spot_requests.values() if not r.cancelled]
            requests = [r for r in requests if r.persistent or not r.instance]
            named = {
                "security group": [group.name for group in self.network.groups.values()],
                "role": list(self.iam.roles),
                "instance profile": list(self.iam.profiles),
            }
        return (
            self.images.left()
            + [
                each.id
                for each in (*kept, *requests)
                if each.instance or "dask-vm-cluster" in each.tags
            ]
            + [
                f"{kind} {name}"
                for kind, names in named.items()
                for name in names
                if name.startswith("dask-vm-") and not name.startswith("dask-vm-shared-")
            ]
        )
