"""The options of clusters on a real cloud: network, disk and market."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from dask_vmprovider.agent.protocol import VMNetwork
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, WORKER, Shape, SpotPolicy
from dask_vmprovider.options import authorities, parse, proxies, values
from dask_vmprovider.options.cluster import SPOT_ALIAS, Options, spot_policy
from dask_vmprovider.options.declare import Alias, option

_ME = "me"
_HTTPS, _USUAL_PORT = 443, 8786
EVERYONE = ("0.0.0.0/0",)
PRIVATE_RANGES = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")
_SAME_SCHEMES = {"s3a": "s3", "gcs": "gs"}


def _least(value: Any) -> Any:
    if isinstance(value, list | tuple):
        raise ValueError("takes no range. Give the least, and the cheapest type with it is picked")
    return value


def _cores(value: Any) -> int:
    return parse.integer(1)(_least(value))


def _source(value: Any) -> str:
    return _ME if str(value).strip().lower() == _ME else parse.address_range(value)


def _memory(value: Any) -> int:
    size = parse.size(_least(value))
    if size < 2**27:
        raise ValueError('must have a unit, as in "64 GiB"')
    return size


def _bucket(value: Any) -> str:
    url = re.fullmatch(r"(?i:([a-z][a-z0-9]*))://([\w.-]{3,222})(/[^\s?#]*)?", parse.text(value))
    if not url:
        raise ValueError('must be a bucket\'s URL, such as "s3://my-data/2026" or "gs://my-data"')
    scheme = url[1].lower()
    # What follows a wildcard is no prefix that a right could be limited to.
    prefix = re.split(r"[*\[{]", url[3] or "")[0]
    return f"{_SAME_SCHEMES.get(scheme, scheme)}://{url[2]}{prefix}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CloudOptions(Options):
    """What every real cloud takes."""

    aliases: ClassVar[Mapping[str, Alias]] = {
        **Options.aliases,
        "worker_ngpus": Alias("worker_gpu"),
        "scheduler_ngpus": Alias("scheduler_gpu"),
        "disk_size": Alias("filesystem_size"),
        "spot": SPOT_ALIAS,
        "preemptible": SPOT_ALIAS,
        "use_scheduler_public_ip": Alias("use_private_ip", lambda value: not parse.boolean(value)),
    }

    worker_cpu: int | None = option(
        None,
        _cores,
        "Pick the cheapest machine types with at least this many cores for the workers.",
        per_group=True,
        chooses_machine=True,
    )
    worker_memory: int | None = option(
        None,
        _memory,
        'The same for memory, such as "64 GiB".',
        per_group=True,
        chooses_machine=True,
    )
    worker_gpu_type: str | None = option(
        None,
        parse.text,
        "`gpu_type` for the workers alone.",
        per_group=True,
        narrows="gpu_type",
        chooses_machine=True,
    )
    scheduler_cpu: int | None = option(
        None, _cores, "`worker_cpu` for the scheduler.", chooses_machine=True
    )
    scheduler_memory: int | None = option(
        None, _memory, "`worker_memory` for the scheduler.", chooses_machine=True
    )
    scheduler_gpu: int | None = option(
        None, values.gpus, "GPUs on the scheduler's VM.", narrows="ngpus", chooses_machine=True
    )
    scheduler_gpu_type: str | None = option(
        None,
        parse.text,
        "`gpu_type` for the scheduler alone.",
        narrows="gpu_type",
        chooses_machine=True,
    )
    ngpus: int | None = option(
        None, values.gpus, "GPUs on every VM.", per_group=True, chooses_machine=True
    )
    gpu_type: str | None = option(
        None,
        parse.text,
        'The GPUs\' model, such as "nvidia-tesla-t4" or "L4".',
        per_group=True,
        chooses_machine=True,
    )
    arm: bool = option(False, parse.boolean, "Use ARM machines.", per_group=True)
    filesystem_size: int | None = option(
        None,
        values.disk_size,
        """The boot disk in GB, which takes Dask's spill where there is no local disk. By default
        50, or the image's size if that is more. 65,536 at most.""",
        per_group=True,
    )
    local_ssd: bool | None = option(
        None,
        parse.boolean,
        """True picks machines with local NVMe disks, or attaches some, for spill and temporary
        files. By default those that a machine has are used. False leaves them alone.""",
        per_group=True,
    )
    near: str | None = option(
        None,
        _bucket,
        'A bucket, such as "s3://my-data" or "gs://my-data", in whose region to run.',
        locates=True,
    )
    spot_policy: SpotPolicy = option(
        "on-demand",
        spot_policy,
        """The workers' market: "on-demand", "spot" or "spot_with_fallback". The scheduler is
        never spot.""",
        per_group=True,
    )
    max_spot_price: float | None = option(
        None,
        parse.number,
        "The most to pay for one spot VM, in USD an hour, on clouds that take a bid.",
        per_group=True,
    )
    public_ip: bool = option(
        True,
        parse.boolean,
        "Give each VM a public address. Without one it needs NAT to reach a package index.",
    )
    public_ingress: bool | None = option(
        None,
        parse.boolean,
        """Accept connections to the mutual-TLS ports from the internet. False accepts them from
        private ranges only. By default true, unless the client connects by private address.""",
    )
    use_private_ip: bool | None = option(
        None,
        parse.boolean,
        """Connect to the scheduler's private address. By default only if `public_ip` or
        `public_ingress` is false.""",
        overridable=True,
    )
    allow_ingress_from: tuple[str, ...] = option(
        (),
        parse.many(_source),
        """The only addresses or ranges that may reach the mutual-TLS ports. "me" is this computer's
        public address, as checkip.amazonaws.com tells it, and follows it when it changes.""",
    )
    manage_firewall: bool = option(
        True, parse.boolean, "False makes no firewall rules: your own must admit the cluster."
    )
    proxy: str | Literal[False] | None = option(
        None,
        proxies.url_or_false,
        """An HTTP or SOCKS proxy through which this computer reaches the cluster, such as
        "http://user:password@proxy:3128". By default that of `https_proxy` or `all_proxy`, where
        there is no direct route. False uses none.""",
        secret=True,
        of_this_computer=True,
    )
    proxy_command: str | None = option(
        None,
        proxies.command,
        """A command that carries each connection, as OpenSSH's ProxyCommand does. `%h` and `%p` are
        the VM's address and port, and `%n`, `%i` and `%z` its name, id and zone.""",
        secret=True,
        of_this_computer=True,
    )
    vm_proxy: str | None = option(
        None,
        proxies.http_url,
        "An HTTP proxy through which the VMs install, and tasks reach the outside.",
        secret=True,
    )
    vm_no_proxy: tuple[str, ...] = option(
        (), parse.many(parse.text), "Hosts and domains that the VMs reach without `vm_proxy`."
    )
    vm_ca_file: str | None = option(
        None, parse.text, "A file of certificate authorities for the VMs to trust as well."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proxy and self.proxy_command:
            raise ConfigurationError(
                "proxy and proxy_command are two ways to the cluster.",
                "Give only one. proxy=False sets aside one from your configuration.",
            )
        if self.use_private_ip is False and self._has_no_public_way_in:
            raise ConfigurationError(
                "use_private_ip=False needs a public address that accepts connections.",
                "Leave it out, or drop public_ip=False and public_ingress=False.",
            )
        if self.public_ingress and not self.public_ip:
            raise ConfigurationError(
                "public_ingress=True needs a public address.", "Drop it, or drop public_ip=False."
            )
        if self.allow_ingress_from and not self.manage_firewall:
            raise ConfigurationError(
                "allow_ingress_from has no effect with manage_firewall=False.",
                "Drop one of them.",
            )
        if _ME in self.allow_ingress_from and not self.accepts_outside:
            raise ConfigurationError(
                'allow_ingress_from="me" is this computer\'s public address, but the cluster is '
                "reached by its private one.",
                'Give your private address or range, such as "10.0.0.0/16".',
            )
        for role in (SCHEDULER, WORKER):
            sized = [name for name in (f"{role}_cpu", f"{role}_memory") if getattr(self, name)]
            named = [
                name
                for name in self.having("lists_machine_types")
                if name.startswith(f"{role}_") and getattr(self, name)
            ]
            if sized and named:
                raise ConfigurationError(
                    f"{sized[0]} and {named[0]} both choose the machine.", "Give only one."
                )
        if self.max_spot_price is not None and self.spot_policy == "on-demand":
            raise ConfigurationError(
                "max_spot_price has no effect on on-demand VMs.", "Add spot=True, or drop it."
            )

    def for_start(self) -> Self:
        options = super().for_start()
        if self.proxy_command and (self.follows_address or self.route.uses_cloud_tunnel):
            other = 'allow_ingress_from="me"' if self.follows_address else "A tunnel"
            raise ConfigurationError(
                f"{other} cannot go with proxy_command, whose connections come from elsewhere.",
                "Drop one of them.",
            )
        if self.vm_no_proxy and not self.vm_proxy:
            raise ConfigurationError("vm_no_proxy has no effect without vm_proxy.", "Drop it.")
        if self.vm_ca_file:
            authorities.read(self.vm_ca_file)
        if not (self.is_behind_proxy and self.makes_firewall) or self.is_stated("hub_port"):
            return options
        # With a proxy from the variables, the direct route to the scheduler may be in use.
        has_own_port = self.is_stated("scheduler_port") or self.scheduler_port != _USUAL_PORT
        is_one_port = self.proxy and not has_own_port
        return options._with(
            hub_port=_HTTPS, scheduler_port=_HTTPS if is_one_port else self.scheduler_port
        )

    @property
    def route(self) -> proxies.Route:
        proxy = proxies.Proxy.at(self.proxy) if self.proxy else self.proxy
        return proxies.Route(proxy or (None if proxy is None else False), self.proxy_command)

    @property
    def is_behind_proxy(self) -> bool:
        route = self.route
        if route.command or route.uses_cloud_tunnel or route.proxy is not None:
            return bool(route.proxy) and not route.uses_cloud_tunnel
        private = [ipaddress.ip_network(each) for each in PRIVATE_RANGES]
        is_excepted = self.connects_privately and any(
            each.overlaps(ours) for each in proxies.excepted_ranges() for ours in private
        )
        return proxies.from_variables() is not None and not is_excepted

    @property
    def makes_firewall(self) -> bool:
        return self.manage_firewall

    @property
    def follows_address(self) -> bool:
        return _ME in self.allow_ingress_from

    @property
    def ingress_ranges(self) -> tuple[str, ...]:
        """Who may reach the cluster's ports, "me" aside."""
        if self.allow_ingress_from:
            return tuple(each for each in self.allow_ingress_from if each != _ME)
        return EVERYONE if self.accepts_outside else PRIVATE_RANGES

    @property
    def vm_network(self) -> VMNetwork:
        network: VMNetwork = {}
        if self.vm_proxy:
            network["proxy"], network["no_proxy"] = self.vm_proxy, list(self.vm_no_proxy)
        if self.vm_ca_file:
            network["authorities"] = authorities.read(self.vm_ca_file)
        return network

    def overridden(self, chosen: Mapping[str, Any]) -> Self:
        if chosen.get("use_private_ip", self.connects_privately) != self.connects_privately:
            # The firewall follows the founder's way in, and new workers must get the same one.
            chosen = {**chosen, "public_ingress": self.accepts_outside}
        return super().overridden(chosen)

    @property
    def _has_no_public_way_in(self) -> bool:
        return not self.public_ip or self.public_ingress is False

    @property
    def connects_privately(self) -> bool:
        return bool(self.use_private_ip) or self._has_no_public_way_in

    @property
    def accepts_outside(self) -> bool:
        if self.public_ingress is None:
            return not self.connects_privately
        return self.public_ingress

    @property
    def bucket_url(self) -> str | None:
        return self.near

    def gets_fast_disks(self, group: str) -> bool:
        """A scheduler that is a different machine from the workers has no use for their disks."""
        is_alike = self.machine_types(group) == self.machine_types(WORKER)
        return is_alike or self.worker_on_scheduler

    def refuse_beside_regions(self, *names: str) -> None:
        """For the options that name something of one region's."""
        for name in filter(lambda name: getattr(self, name), names):
            if len(self.named_regions) > 1 and not self.named_zones:
                raise ConfigurationError(
                    f"{name} names something in one region, and several are listed.",
                    f"Name one region, or drop {name}.",
                )

    def machine_types(self, group: str) -> tuple[str, ...]:
        """The machine types of the scheduler, or of the default workers, best first."""
        raise NotImplementedError

    def extras(self, group: str) -> Mapping[str, Any]:
        """The cloud's own settings for the scheduler's or the workers' ``Shape``."""
        return {}

    def shape(self, group: str) -> Shape:
        role = SCHEDULER if group == SCHEDULER else WORKER
        cpus, memory, gpus, gpu_type = (
            getattr(self, f"{role}_{part}") for part in ("cpu", "memory", "gpu", "gpu_type")
        )
        gpus = self.ngpus if gpus is None else gpus
        if gpus is None and (gpu_type or (self.gpu_type and role == WORKER)):
            gpus = 1
        types = self.machine_types(role)
        is_default = types == self.default_machine_types
        local_ssd = None if self.local_ssd and not self.gets_fast_disks(role) else self.local_ssd
        picked = cpus or memory or (is_default and (gpus or self.arm or local_ssd))
        return Shape(
            () if picked else types,
            self.spot_policy if role == WORKER else "on-demand",
            self.max_spot_price if role == WORKER else None,
            cpus=cpus or 0,
            memory=memory or 0,
            gpus=gpus or 0,
            gpu_type=(gpu_type or self.gpu_type) if gpus else None,
            arm=self.arm,
            disk_size=self.filesystem_size,
            extras=self.extras(role),
            local_ssd=local_ssd,
        )

    @property
    def default_machine_types(self) -> tuple[str, ...]:
        """What every VM gets if the user names no type. Empty if no option lists types."""
        for name in self.machine_type_options(None):
            return tuple(self.declarations()[name].parsed_default() or ())
        return ()
