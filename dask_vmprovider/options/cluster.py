"""The options of every cluster."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dask_vmprovider import clouds
from dask_vmprovider.agent.protocol import VMNetwork
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.model import SCHEDULER, WORKER, Group, Shape
from dask_vmprovider.options import coiled, parse, values
from dask_vmprovider.options.dask_settings import DaskSettings
from dask_vmprovider.options.declare import Alias, option
from dask_vmprovider.options.environment import EnvironmentOptions
from dask_vmprovider.options.proxies import Route

spot_policy = parse.choice("on-demand", "spot", "spot_with_fallback")
SPOT_ALIAS = Alias("spot_policy", lambda value: "spot" if parse.boolean(value) else "on-demand")

_ROLES = (f"{SCHEDULER}_", f"{WORKER}_")
_ORPHAN_LIMIT = 120
"""Seconds for which a worker waits for a scheduler that it cannot reach."""


def _is_local(credentials: Any) -> bool:
    if credentials != "local":
        raise ValueError('must be "local", which is forward_credentials=True')
    return True


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Options(EnvironmentOptions):
    """What every cluster takes, wherever it runs."""

    aliases: ClassVar[Mapping[str, Alias]] = {
        **EnvironmentOptions.aliases,
        "worker_module": Alias("worker_class", values.worker_module),
        "auto_shutdown": Alias("keep_failed_vms", lambda value: not parse.boolean(value)),
        "quiet": Alias("progress", lambda value: "none" if parse.boolean(value) else "auto"),
        # Coiled's
        "show_widget": Alias("progress", parse.boolean),
        "timeout": Alias("start_timeout"),
        "cluster_timeout": Alias("max_lifetime"),
        "credentials": Alias("forward_credentials", _is_local, secret=True),
    }

    runs_here: ClassVar[bool] = False
    """Whether the VMs are processes on this computer, and so share its platform."""

    n_workers: int = option(
        0,
        values.vm_count_or_range,
        """How many worker VMs to start with. At most 10,000. A range such as `[2, 20]` (as text,
        `2:20`) starts with the first number, and then adapts between the two.""",
    )
    adapt_range: tuple[int, int] | None = None
    """The minimum and the maximum, if ``n_workers`` was given as a range."""
    is_baking: bool = False
    """Whether the scheduler's disk is to become an image."""
    name: str | None = option(None, parse.text, "The cluster's name. By default `dask-ID`.")
    wait_for_workers: bool | int | float = option(
        True,
        values.share_of_workers,
        """How many of `n_workers` the start waits for: True for all, a count, a fraction such
        as 0.5, or False for none.""",
    )
    processes: int = option(
        1,
        values.processes,
        "Workers on each VM: 2,048 at most. They share out its cores and memory.",
        per_group=True,
    )
    worker_gpu: int | None = option(
        None,
        values.gpus,
        "GPUs on each worker VM. Each gets a worker of its own, with the Dask resource `GPU`.",
        per_group=True,
        narrows="ngpus",
        chooses_machine=True,
    )
    worker_on_scheduler: bool = option(
        False, parse.boolean, "Also run a worker on the scheduler's VM."
    )
    worker_class: str = option(
        "distributed.Nanny",
        parse.dotted_name,
        "The class of the workers, or its dotted name.",
        per_group=True,
    )
    worker_options: Mapping[str, Any] = option(
        {},
        values.dask_keywords,
        "Keywords for `worker_class`, such as `nthreads`.",
        secret=True,
        per_group=True,
    )
    scheduler_options: Mapping[str, Any] = option(
        {}, values.dask_keywords, "Keywords for `distributed.Scheduler`.", secret=True
    )
    dask_config: Mapping[str, Any] = option(
        {},
        parse.keywords,
        "Dask settings for the VMs, over those that you have changed on this computer.",
        secret=True,
    )
    extra_bootstrap: tuple[str, ...] = option(
        (),
        parse.many(parse.verbatim, commas=False),
        """Shell lines that run once as root on each VM, before the environment is installed. With
        `docker_image`, lines that run `docker` find it installed.""",
        secret=True,
    )
    forward_credentials: bool = option(
        False,
        parse.boolean,
        "Give tasks short-lived tokens of your cloud identity, renewed while the client lives.",
        credentials=False,
    )

    security: Any = option(
        True,
        values.security,
        """True makes certificates for this cluster. A `distributed.Security` replaces Dask's.
        False leaves traffic between the VMs unencrypted; the client still goes through TLS.""",
        secret=True,
    )
    protocol: str | None = option(
        None,
        lambda value: parse.choice("tls", "tcp")(str(value).removesuffix("://")),
        '"tls" or "tcp". It must agree with `security`.',
    )
    scheduler_port: int = option(
        8786,
        parse.port,
        "The scheduler's port. If it equals `hub_port`, only that one port is opened.",
    )
    hub_port: int = option(
        8788,
        parse.port,
        "The port of the hub, which serves the bundle. Behind a proxy the default is 443.",
    )

    multizone: bool = option(
        False, parse.boolean, "Spread the workers over the zones. Traffic between them is billed."
    )
    zone_fallback: bool | None = option(
        None,
        parse.boolean,
        """Let workers go to other zones when the scheduler's has no capacity. By default only with
        a list of zones or of regions.""",
    )
    spot_replacement: bool = option(True, parse.boolean, "Replace workers that are preempted.")

    prices: Mapping[str, float] = option(
        {},
        parse.mapping(parse.number),
        """Your own prices, which win over the cloud's: USD an hour by machine type, or by
        `spot:TYPE`, USD a GB-month for `disk`, and USD a month for each MiB/s of
        `throughput`.""",
    )
    max_cost: float | None = option(
        None,
        values.dollars,
        "End the cluster when it has cost this many USD, with the client gone too.",
    )
    max_hourly_cost: float | None = option(
        None,
        values.dollars,
        "Launch no VM that would take the cluster above this many USD an hour.",
    )

    boot_timeout: float = option(
        "10 minutes",
        parse.duration,
        """How long a VM may take to join before it is replaced. Raise it for large
        environments.""",
    )
    start_timeout: float = option(
        "20 minutes",
        parse.duration,
        """How long the start and `wait_for_workers` wait in all, and how long other calls wait for
        a cloud that does not answer.""",
        overridable=True,
    )
    drain_timeout: float = option(
        "10 minutes",
        parse.duration,
        "How long a VM may take to finish its tasks and move its results when scaling down.",
    )
    close_timeout: float = option(
        "5 minutes",
        parse.duration,
        "How long teardown tries before it reports a leak.",
        overridable=True,
    )
    no_client_timeout: float | None = option(
        "10 minutes",
        parse.limit,
        "End the cluster after this long with no client and no running task. None lifts it.",
        none_is_a_value=True,
    )
    idle_timeout: str | float | None = option(
        "auto",
        values.idle_limit,
        """End the cluster after this long with no task. "auto" is 20 minutes, or 2 hours while
        workers hold results. None lifts it. An idle timeout of Dask's scheduler takes the place of
        "auto" and None; of two times, the shorter holds.""",
        none_is_a_value=True,
    )
    max_lifetime: float | None = option(
        "7 days",
        parse.limit,
        "End the cluster after this long, whatever it is doing. None lifts it.",
        none_is_a_value=True,
    )
    keep_failed_vms: float | None = option(
        False,
        values.keep_time,
        "Leave a VM that reported a failure running, to debug it: True for an hour, or a time.",
    )
    detached: bool = option(
        False,
        parse.boolean,
        """Run scaling, spot replacement and teardown on the scheduler's VM, under its own cloud
        identity, so that they go on with no client.""",
    )
    shutdown_on_close: bool | None = option(
        None,
        parse.boolean,
        """Whether the cluster is deleted, or else detached, when Python exits without `close()`.
        By default it is deleted, unless it is `detached` or paused.""",
        of_this_computer=True,
    )

    progress: str = option(
        "auto",
        values.progress,
        'How progress is shown: "auto", "rich", "widget", "plain" or "none".',
        of_this_computer=True,
    )
    silence_logs: int = option(
        False,
        values.log_level,
        "Show no progress, and no log messages below this level (True: errors).",
        of_this_computer=True,
    )
    debug: bool = option(
        False, parse.boolean, "Print every VM's every stage as a plain line.", of_this_computer=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        counts: Any = self.n_workers
        if isinstance(counts, tuple):
            object.__setattr__(self, "n_workers", counts[-2])
            object.__setattr__(self, "adapt_range", (counts[0], counts[-1]))
        if self.protocol and (self.protocol == "tls") != bool(self.security):
            raise ConfigurationError(
                f"protocol={self.protocol!r} contradicts security={bool(self.security)}.",
                "Leave protocol out: it follows from security.",
            )
        if self.multizone and self.zone_fallback is False:
            raise ConfigurationError(
                "multizone spreads the workers over the zones, and zone_fallback=False keeps them "
                "in one.",
                "Drop one of them.",
            )
        if self.workers_to_await > self.n_workers:
            raise ConfigurationError(
                f"wait_for_workers={self.wait_for_workers} is more than "
                f"n_workers={self.n_workers}.",
                "Lower the one or raise the other.",
            )
        if "port" in self.scheduler_options:
            # dask-cloudprovider's way to choose the port, which the firewall must follow.
            keywords = dict(self.scheduler_options)
            try:
                object.__setattr__(self, "scheduler_port", parse.port(keywords.pop("port")))
            except ValueError as error:
                raise ConfigurationError(f"The port in scheduler_options {error}.") from None
            object.__setattr__(self, "scheduler_options", keywords)

    def for_start(self) -> Self:
        options = super().for_start()
        settings = DaskSettings(
            self.dask_config,
            options.env_vars,
            self.scheduler_options,
            self.worker_options,
            self.security,
        )
        settings.check()
        keywords = {k: v for k, v in self.scheduler_options.items() if k != "idle_timeout"}
        return options._with(
            idle_timeout=self._idle_timeout_beside(settings.idle_timeout),
            scheduler_options=keywords,
            dask_config={**self.dask_config, **settings.for_vms()},
        )

    def _idle_timeout_beside(self, schedulers: float | None) -> str | float | None:
        ours = self.idle_timeout
        if schedulers is None:
            return ours
        if ours is None or isinstance(ours, str):
            return parse.duration(schedulers)
        if ours != schedulers:
            warnings.warn(
                f"idle_timeout is {ours:g} s, and the idle timeout of Dask's scheduler is "
                f"{schedulers:g} s. The shorter holds. Set only one of them.",
                VMProviderWarning,
                stacklevel=2,
            )
        return min(ours, schedulers)

    @classmethod
    def instead_of(cls, word: str) -> str:
        types = [n for n in cls.having("lists_machine_types") if not n.startswith(_ROLES)]
        advice = coiled.ADVICE.get(word, "")
        if advice and (types or "{type}" not in advice):
            return advice.replace("{type}", "".join(types[:1]))
        others = [
            clouds.cluster_name(cloud.section)
            for cloud in clouds.CLOUDS
            if word in cloud.options_class.signature().parameters
        ]
        if not others:
            return super().instead_of(word)
        role = next((each for each in _ROLES if word.startswith(each)), "")
        is_type = re.fullmatch(clouds.TRAITS_BY_NAME["lists_machine_types"], word)
        here = f" Here, use {role}{types[0]}." if is_type and types else ""
        return f"It is an option of {' and '.join(', '.join(others).rsplit(', ', 1))}.{here}"

    def as_arguments(self) -> dict[str, Any]:
        arguments = super().as_arguments()
        if self.adapt_range:
            least, most = self.adapt_range
            arguments["n_workers"] = parse.plain(
                values.vm_count_or_range([least, self.n_workers, most])
            )
        return arguments

    @property
    def workers_to_await(self) -> int:
        share = self.wait_for_workers
        if isinstance(share, bool | float):
            return math.ceil(round(share * self.n_workers, 6))
        return share

    @property
    def runs_library(self) -> bool:
        return self.detached

    @property
    def owns_extras(self) -> bool:
        """Whether ``prepare`` makes things of the cluster's own, such as rules or a role."""
        asked = any(getattr(self, name) for name in self.having("makes_resources"))
        return not self.security or self.detached or self.follows_address or asked

    @property
    def is_capped(self) -> bool:
        return bool(self.max_cost or self.max_hourly_cost)

    @property
    def limits(self) -> dict[str, float | None]:
        """What the VMs enforce by themselves, in seconds and dollars."""
        idle = self.idle_timeout
        return {
            "no_client": self.no_client_timeout,
            "orphan": min(self.no_client_timeout or _ORPHAN_LIMIT, _ORPHAN_LIMIT),
            "cost": self.max_cost,
            "idle": 20 * 60 if isinstance(idle, str) else idle,
            "idle_with_results": 2 * 3600 if isinstance(idle, str) else idle,
            "keep_failed": self.keep_failed_vms,
        }

    @property
    def pipes_scheduler(self) -> bool:
        """Whether the client reaches the scheduler through the hub."""
        return not self.security or self.scheduler_port == self.hub_port

    @property
    def route(self) -> Route:
        return Route()

    @property
    def is_indirect(self) -> bool:
        """Whether the user has named a way to the VMs."""
        return bool(self.route.proxy or self.route.command or self.route.uses_cloud_tunnel)

    @property
    def is_behind_proxy(self) -> bool:
        """Whether a proxy may be asked for the scheduler's address."""
        return False

    @property
    def follows_address(self) -> bool:
        """Whether the firewall admits this computer, wherever it goes."""
        return False

    @property
    def vm_network(self) -> VMNetwork:
        """How the VMs reach the outside. This reads a file."""
        return {}

    @property
    def inner_scheduler_port(self) -> int:
        """The port that the scheduler listens on, and that workers connect to."""
        if self.scheduler_port != self.hub_port:
            return self.scheduler_port
        return 8785 if self.hub_port == 8786 else 8786

    @property
    def connects_privately(self) -> bool:
        """Whether the client connects to the scheduler VM's private address."""
        return True

    @property
    def named_zones(self) -> tuple[str, ...]:
        """The zones that the user listed. With none, workers stay in the scheduler's zone."""
        return ()

    @property
    def named_regions(self) -> tuple[str, ...]:
        """The regions that the user named, by themselves or through their zones."""
        return ()

    @property
    def bucket_url(self) -> str | None:
        """The bucket that the cluster should run beside."""
        return None

    @property
    def roams(self) -> bool:
        """Whether workers may be in other zones than the scheduler's."""
        if self.zone_fallback is not None:
            return self.zone_fallback
        return self.multizone or len(self.named_zones) > 1 or len(self.named_regions) > 1

    @property
    def needs_worker_vm(self) -> bool:
        """Whether the workers are bought in a way that the scheduler's VM never is."""
        return False

    def in_region(self, region: str) -> Self:
        """A copy for a cluster in this region."""
        raise NotImplementedError

    def by_region(self) -> list[Self]:
        """A copy for each region of a list, in the order in which they are tried."""
        if self.named_zones or len(self.named_regions) < 2:
            return [self]
        roaming = self._with(zone_fallback=self.roams)
        return [roaming.in_region(region) for region in self.named_regions]

    def shape(self, group: str) -> Shape:
        """The machines of the scheduler, or of the default workers."""
        raise NotImplementedError

    def machine_type_options(self, role: str | None) -> list[str]:
        """The options that name the machine types of one role alone, or with None of every VM."""
        roles = {name: name.partition("_")[0] for name in self.having("lists_machine_types")}
        return [
            n for n, own in roles.items() if role == (own if own in (SCHEDULER, WORKER) else None)
        ]

    def has_default_machine(self, role: str) -> bool:
        """Whether nothing that the user said has chosen this role's machine type."""
        naming = self.machine_type_options(None) + self.machine_type_options(role)
        shape = self.shape(role)
        return bool(shape.machine_types) and not shape.gpus and not any(map(self.is_stated, naming))

    def worker_group(self, name: str = WORKER) -> Group:
        return Group(
            name, self.shape(WORKER), self.processes, self.worker_class, self.worker_options
        )
