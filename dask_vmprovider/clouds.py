"""The clouds by name. Each part is imported when it is first needed."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask_vmprovider.errors import ConfigurationError

if TYPE_CHECKING:
    from dask_vmprovider.cluster.core import VMCluster
    from dask_vmprovider.options.cluster import Options


@dataclass(frozen=True)
class Cloud:
    name: str
    section: str
    """What Dask's configuration and the records call it."""
    package: str
    prefix: str
    cluster_name: str

    @property
    def options_class(self) -> type[Options]:
        found: type[Options] = self._load(f"options:{self.prefix}Options")
        return found

    @property
    def provider_class(self) -> Any:
        return self._load(f"provider:{self.prefix}Provider")

    @property
    def cluster_class(self) -> type[VMCluster]:
        found: type[VMCluster] = self._load(f"cluster:{self.cluster_name}")
        return found

    def _load(self, path: str) -> Any:
        return pkgutil.resolve_name(f"dask_vmprovider.{self.package}.{path}")


CLOUDS = (
    Cloud("ec2", "ec2", "aws", "EC2", "EC2Cluster"),
    Cloud("gce", "gcp", "gcp", "GCP", "GCPCluster"),
    Cloud("local", "local", "local", "Local", "LocalVMCluster"),
)


def named(name: str) -> Cloud:
    for cloud in CLOUDS:
        if str(name).lower() in (cloud.name, cloud.section, cloud.package):
            return cloud
    raise ConfigurationError(f"There is no cloud {name!r}.", 'Choose "ec2", "gce" or "local".')
