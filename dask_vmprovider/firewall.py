"""The firewall that a cluster needs, in words that every cloud can translate."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.options.cloud import EVERYONE as EVERYONE
from dask_vmprovider.options.cloud import PRIVATE_RANGES as PRIVATE_RANGES
from dask_vmprovider.options.cloud import CloudOptions

NAME_PREFIX = "dask-vm-"


@dataclass(frozen=True)
class Firewall:
    """Members reach each other on any port, ``sources`` reach ``ports``, and that is all."""

    ports: tuple[int, ...]
    sources: tuple[str, ...]
    """Empty admits nobody, until ``Admission.admit`` does."""
    cluster_id: str | None
    """Set if the rules are one cluster's own, and go with it. Otherwise clusters share them."""

    @classmethod
    def of(cls, options: CloudOptions, cluster: ClusterIdentity) -> Firewall:
        ports = {options.hub_port}
        if not options.pipes_scheduler:
            ports.add(options.scheduler_port)
        # Members of shared rules reach each other, which only mutual TLS makes harmless.
        is_shared = options.security and not options.follows_address
        sources = tuple(sorted(options.ingress_ranges))
        return cls(tuple(sorted(ports)), sources, None if is_shared else cluster.id)

    def name(self, network: str) -> str:
        """``dask-vm-shared-DIGEST``, the same for the same content, or ``dask-vm-CLUSTER_ID``."""
        if self.cluster_id:
            return NAME_PREFIX + self.cluster_id
        content = repr((network, self.ports, self.sources)).encode()
        return f"{NAME_PREFIX}shared-{hashlib.sha256(content).hexdigest()[:10]}"
