"""The resource group and the region that a cluster lives in."""

from __future__ import annotations

import functools

from dask_vmprovider.azure import auth, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import ConfigurationError, PermissionDeniedError
from dask_vmprovider.model import ClusterIdentity


class Groups:
    def __init__(self, api: Api, options: AzureOptions) -> None:
        self._api = api
        self._options = options

    def location(self) -> str:
        return self._location

    @property
    def named(self) -> str | None:
        """The id of the user's group."""
        name = self._options.resource_group
        return self._api.group(name) if name else None

    @property
    def scope(self) -> str:
        """Where these options can have put a cluster."""
        return self.named or self._api.subscription

    def of(self, cluster_id: str) -> str:
        return self.named or self._api.group(names.own_group_name(cluster_id, self.location()))

    def check(self) -> Json:
        """The user's group, which must exist."""
        assert self.named
        if not (found := self._api.find(self.named)):
            raise ConfigurationError(
                f"There is no resource group {self._options.resource_group!r} in the subscription "
                f"{self._api.subscription_id}.",
                "`az group list` lists yours. Or leave it out, and one is made for the cluster.",
            )
        return found

    def ensure(self, cluster: ClusterIdentity) -> str:
        group = self.of(cluster.id)
        if self.named:
            self.check()
            return group
        tags = names.stamped({**self._options.tags, **cluster.labels()})
        try:
            if not self._api.find(group):
                self._api.put(group, {"location": self.location(), "tags": tags})
        except PermissionDeniedError as error:
            raise PermissionDeniedError(
                f"A resource group could not be made for the cluster. {error.cause}",
                "Pass resource_group= with one in which you are Owner or Contributor.",
            ) from error
        return group

    @functools.cached_property
    def _location(self) -> str:
        if self._options.named_regions:
            return self._options.named_regions[0]
        return str(self.check()["location"]) if self.named else auth.default_location()
