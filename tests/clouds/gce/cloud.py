"""The front of the test cloud: who is asking, whether they may, and which part answers."""

import collections
import json
import re
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from tests.clouds.base import OFFLINE, Call, Cloud
from tests.clouds.faults import REFUSALS
from tests.clouds.gce import batch, discovery, errors, iam, quotas
from tests.clouds.gce.auth import TOKEN_PATH, Auth
from tests.clouds.gce.billing import Billing
from tests.clouds.gce.capacity import Capacity
from tests.clouds.gce.catalog import Catalog
from tests.clouds.gce.images import Images
from tests.clouds.gce.instances import Instances
from tests.clouds.gce.networks import Networks
from tests.clouds.gce.operations import Operations
from tests.clouds.gce.power import Power
from tests.clouds.gce.storage import Storage
from tests.clouds.gce.tpu import Host, Tpus
from tests.clouds.web import Request, Response

_OTHER_APIS = {
    "tpu": "v2",
    "cloudbilling": "v1",
    "cloudresourcemanager": "v1",
    "iam": "v1",
    "storage": "v1",
}


class GCE(Cloud):
    """To add a method, give one of the parts a handler under the method's name.

    A batch is one call, named after its first part, as in ``batch.instances.delete``. A fault
    that names an operation, such as ``throttle:instances.delete``, also hits parts of batches.
    """

    verbs = {  # noqa: RUF012
        "instances.insert": "launch",
        "batch.instances.insert": "launch",
        "instances.bulkInsert": "launch",
        "instances.list": "list",
        "instances.aggregatedList": "list",
        "batch.instances.list": "list",
        "instances.delete": "delete",
        "batch.instances.delete": "delete",
        "tpu:projects.locations.nodes.create": "launch",
        "tpu:projects.locations.queuedResources.create": "launch",
        "tpu:projects.locations.nodes.delete": "delete",
        "tpu:projects.locations.queuedResources.delete": "delete",
    }
    project = "test-project"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.operation_seconds = 0.05
        self.stop_seconds = 0.1
        self.disabled_apis = set()
        """Such as "tpu" or "cloudbilling"."""
        self.quotas = quotas.limits(self.account)
        """By metric, the project's limits and each region's. ``cpu_quota`` is that of CPUS."""
        self.wait_seconds = 120
        """After how long ``operations.wait`` returns an unfinished operation."""
        self.page_size = 500
        self.requests_per_minute = 1500
        """With ``rate_limits``: for each of reads, lists, mutations and operations."""
        self.run_duration_scale = 1.0
        """Seconds that pass for each second of ``maxRunDuration``."""
        self.denied = set()
        """Permissions that the user lacks."""
        self.launch_failures = []
        """An HTTP status, a code and a message for each of the next launches' operations."""
        self.failing_deletions = 0
        """How many deletions will be accepted, and then fail."""
        self.hides_launch_causes = False
        """Whether a bulk insert that makes no VM says only VM_MIN_COUNT_NOT_REACHED."""
        self.dead_zones = set()
        """Their calls fail, and listings of every zone leave them out."""
        self.outage_sign = "unreachables"
        """How such a listing says so: that, "scope" or "page" for a warning, or "error"."""
        self.quota_projects = {self.project: True}
        """Those that the user may charge calls to, and whether their APIs are enabled."""
        self.batched = []
        """The calls inside batches."""
        self.projects = {self.project}
        self.document = discovery.load()
        self.auth = Auth(self)
        self.operations = Operations(self)
        self.catalog = Catalog(self)
        self.networks = Networks(self)
        self.instances = Instances(self)
        self.iam = iam.Iam(self)
        self.billing = Billing(self)
        self.tpus = Tpus(self)
        self.scarcity = Capacity(self)
        self.storage = Storage(self)
        self.images = Images(self)
        self.quota_checks = quotas.Quotas(self)
        parts = [self.quota_checks, self.operations, self.catalog, self.networks, self.instances]
        parts += [self.iam, self.billing, self.tpus, Power(self), self.scarcity, self.storage]
        parts += [self.images]
        self.handlers = {name: each for part in parts for name, each in part.handlers.items()}
        self._recent = collections.defaultdict(collections.deque)

    def __enter__(self):
        super().__enter__()
        self.endpoint = self.server.url + self.document.prefix
        self._folder = tempfile.TemporaryDirectory(prefix="dask-vm-gce-")
        self.key_file = Path(self._folder.name) / "key.json"
        self.key_file.write_text(json.dumps(self.auth.key()))
        return self

    def __exit__(self, *exception):
        self._folder.cleanup()
        super().__exit__(*exception)

    def image_of(self, machine):
        return getattr(machine.properties, "disk", {}).get("sourceImage")

    def environ(self):
        return {
            **OFFLINE,
            **self._endpoints(),
            "GOOGLE_APPLICATION_CREDENTIALS": str(self.key_file),
        }

    def guest_environ(self, metadata_address):
        return {
            **OFFLINE,
            **self._endpoints(),
            "GCE_METADATA_HOST": metadata_address,
            "GCE_METADATA_IP": metadata_address,
        }

    def _endpoints(self):
        urls = {"compute": self.endpoint, **{n: f"{self.server.url}/{n}/" for n in _OTHER_APIS}}
        urls["storage"] += "v1/"
        return {f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{n.upper()}": url for n, url in urls.items()}

    def hourly_price(self, machine):
        """In USD, with its disk. A TPU host has its share of the slice."""
        return self.billing.machine_price(machine) + self.hourly_disk_price(machine)

    def hourly_disk_price(self, machine):
        return self.billing.disk_price(machine)

    def made_by_vm(self, call):
        return call.machine is not None

    def controller_options(self, missing=()):
        """Keywords for a detached cluster, whose account lacks these verbs or permissions."""
        email = f"controller-{len(self.auth.accounts)}@{self.project}.iam.gserviceaccount.com"
        self.auth.accounts[email] = True
        self.iam.lacking[email] = {iam.RIGHTS.get(each, each) for each in missing}
        return {"service_account": email}

    def remove_default_network(self):
        self.networks.remove("default")

    def operation(self, request):
        if request.path == TOKEN_PATH:
            return None
        if request.path == self.document.batch_path:
            first = re.search(rb"^([A-Z]+) (\S+) HTTP/1", request.body, re.MULTILINE)
            verb, target = (each.decode() for each in first.groups()) if first else ("", "")
            return "batch." + self._name(verb, urlsplit(target).path)
        return self._name(_undo_override(request).method, request.path)

    def handle(self, request):
        try:
            if request.path == TOKEN_PATH:
                return self.auth.log_in(request)
            if request.path != self.document.batch_path:
                return self._answer(_undo_override(request))
            parts = batch.split(request)
            return batch.join({name: self._answer_part(part) for name, part in parts.items()})
        except errors.Refusal as refusal:
            return self._worded(refusal, request)

    def _worded(self, refusal, request):
        is_older_api = self._document(request.path).prefix in (self.document.prefix, "/storage/v1/")
        return (refusal if is_older_api else errors.as_status(refusal)).response()

    def _document(self, path):
        name = path.split("/")[1] if "/" in path else ""
        return (
            discovery.load(f"{name}.{_OTHER_APIS[name]}") if name in _OTHER_APIS else self.document
        )

    def refuse(self, fault, request):
        permission = iam.permission(self.operation(request).removeprefix("batch."))
        refusals = {
            "throttle": errors.throttled(),
            "server-error": errors.backend_error(),
            "expired-credentials": errors.unauthenticated(),
            "api-disabled": errors.api_disabled(self.project),
            "denied": iam.denial(permission, f"projects/{self.project}"),
        }
        return self._worded(refusals[fault], request)

    def metadata(self, machine, request):
        return self.auth.metadata(machine, request)

    def powered_off(self, machine):
        self.stop(machine)

    def guest_exited(self, machine):
        if isinstance(machine, Host) and machine.state == "running" and not self._closed:
            self.later(0, self.tpus.unit_ended, machine)
        super().guest_exited(machine)

    def stop(self, machine):
        with self.lock:
            machine.was_stopped |= machine.state == "running"
            super().stop(machine)

    def preempt(self, machine, notice=0.0):
        if isinstance(machine, Host):
            machine.noticed = bool(notice)
            self.later(notice, self.tpus.preempt, machine.node)
        elif machine.spot and machine.scheduling.get("instanceTerminationAction") != "DELETE":
            machine.noticed = True
            self.later(notice, self.stop, machine)
        else:
            super().preempt(machine, notice)

    def admits(self, machine, port, source):
        with self.lock:
            return self.networks.admits(machine, port, source)

    def other_left(self):
        with self.lock:
            disks = [
                disk.path
                for disk in self.instances.existing_disks()
                if not disk.auto_delete and disk.instance not in self.vms
            ]
            rules = self.networks.made_by_api & {*self.networks.rules}
            requests = [node.request for node in self.tpus.nodes if not node.hosts]
            requests += [vm.path for vm, *_ in self.scarcity.queue if vm.state == "queued"]
            disks += self.images.left()
        return disks + requests + sorted(path for path in rules if "/dask-vm-shared-" not in path)

    def _call(self, call, request):
        return super()._call(self._signed(call, request), request)

    def _signed(self, call, request):
        """Note the caller's account and, if a VM is calling, which."""
        caller = self.auth.caller(request.headers)
        call.caller, call.machine = (caller.email, caller.machine) if caller else (None, None)
        return call

    def _name(self, verb, path):
        method = self._document(path).route(verb, path)
        return discovery.name_of(method) if method else "unknown"

    def _answer_part(self, request):
        call = self._signed(Call(self.operation(request), time.time()), request)
        self.batched.append(call)
        with self.lock:
            aimed = (each for each in self.faults if each.on == call.operation)
            fault = next((f.kind for f in aimed if f.fires(REFUSALS, [call.operation])), None)
        response = self.refuse(fault, request) if fault else self.handle(request)
        call.answered, call.status = time.time(), response.status
        return response

    def _answer(self, request):
        document = self._document(request.path)
        if not (method := document.route(request.method, request.path)):
            return Response(404, b"Not Found", {"Content-Type": "text/html"})
        if not (caller := self.auth.caller(request.headers)):
            raise errors.unauthenticated()
        query = document.read(method, request.path, request.query, request.body)
        query.caller = caller
        mask = document.mask(query.get("fields", ""), method.get("response"))
        if query.operation not in self.handlers:
            raise NotImplementedError(query.operation)
        handler = self.handlers[query.operation]
        waits = query.operation.endswith("Operations.wait")
        with self.lock:
            self._check_quota_project(query, request.headers.get("x-goog-user-project"))
            self._authorize(query, method)
            if query.get("zone") in self.dead_zones:
                raise errors.backend_error()
            self._count(query, request.method)
            self.catalog.check_place(query)
            if "requestId" in method["parameters"] and document is self.document:
                result = self.operations.once(query, handler)
            elif not waits:
                result = handler(query)
        return Response.json(discovery.select(handler(query) if waits else result, mask))

    def _check_quota_project(self, query, project):
        if project and project not in self.quota_projects:
            raise errors.user_project_denied(project)
        if project and not self.quota_projects[project]:
            raise errors.api_disabled(project, query.operation.rpartition(":")[0] or "compute")

    def _authorize(self, query, method):
        caller, service = query.caller, query.operation.rpartition(":")[0] or "compute"
        if not {*method["scopes"]} & {*caller.scopes}:
            raise errors.insufficient_scopes()
        if service in self.disabled_apis:
            raise errors.api_disabled(self.project, service)
        project = query.get("project", self.project)
        if project not in self.projects and not query.operation.startswith("images."):
            raise errors.not_found(f"projects/{project}")
        if needed := iam.permission(query.operation):
            self.iam.require(caller, needed, f"projects/{project}")

    def _count(self, query, verb):
        if not self.rate_limits:
            return
        if "Operations." in query.operation:
            metric = "Operation read requests"
        elif query.operation.lower().endswith("list"):
            metric = "List requests"
        else:
            metric = "Read requests" if verb == "GET" else "Queries"
        limits = [(metric, self.requests_per_minute, 60)]
        if query.operation == "instances.bulkInsert":
            limits.append(("Bulk insert requests", 20, 1))
        for metric, most, seconds in limits:
            recent = self._recent[metric]
            while recent and recent[0] < time.time() - seconds:
                recent.popleft()
            if len(recent) >= most:
                raise errors.throttled(metric)
            recent.append(time.time())


def _undo_override(request):
    """The client sends a GET with a long URL as a POST with a form."""
    if request.headers.get("x-http-method-override") != "GET":
        return request
    return Request("GET", f"{request.path}?{request.body.decode()}", request.headers, b"")
