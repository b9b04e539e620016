"""The options of a cluster of processes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from dask_vmprovider.agent.ports import free_port
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, Shape
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.options.declare import option

MACHINE_TYPE = "process"
_NEEDS_A_VM = {
    "extra_bootstrap": "Its lines would run on this computer.",
    "docker_image": "Docker would be set up on this computer.",
    "forward_credentials": "There is no cloud to get a token from; use env_vars.",
    "multizone": "There is only this computer.",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LocalOptions(Options):
    section: ClassVar[str] = "local"
    runs_here: ClassVar[bool] = True

    scheduler_port: int = option(0, parse.integer(0, 65535), "By default a free port.")
    hub_port: int = option(0, parse.integer(0, 65535), "By default a free port.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, why in _NEEDS_A_VM.items():
            if getattr(self, name):
                raise ConfigurationError(
                    f"LocalVMCluster refuses {name}. {why}", "Leave it out of the rehearsal."
                )
        for name in ("scheduler_port", "hub_port"):
            port = getattr(self, name) or free_port(but=(self.scheduler_port, self.hub_port))
            object.__setattr__(self, name, port)

    def shape(self, group: str) -> Shape:
        return Shape((MACHINE_TYPE,), gpus=0 if group == SCHEDULER else self.worker_gpu or 0)
