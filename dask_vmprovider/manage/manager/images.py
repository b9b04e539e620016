"""The methods of ``Manager`` that concern machine images."""

from __future__ import annotations

from typing import Any

from dask_vmprovider.abilities import Image
from dask_vmprovider.manage import images
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async


class ImageMethods(Base[IsAsync]):
    @sync_or_async
    def bake(self, name: str | None = None, /, **options: Any) -> Image:
        """Make a machine image that holds this computer's packages, and no key or secret.

        It runs one VM for some minutes. If it fails or is interrupted, nothing is left.

        Parameters
        ----------
        name
            The image's. By default "dask-vm-" and the time.
        **options
            Cluster options, which override the manager's. Those of the environment say what is
            installed, and those of the workers' machine which architecture and drivers it has.

        Returns
        -------
        Image
            Its ``option`` starts clusters from it.
        """
        return self._call(images.bake, name, options)

    @sync_or_async
    def images(self) -> list[Image]:
        """List the images that ``bake`` has made, the oldest first.

        Returns
        -------
        list of Image
            Each with its size and its cost a month.
        """
        return self._call(images.images)

    @sync_or_async
    def delete_image(self, name: str) -> Image:
        """Delete an image that ``bake`` has made, with its snapshots.

        VMs that run are not affected, but a cluster that uses it can launch no more.

        Parameters
        ----------
        name
            The image's name or id.

        Returns
        -------
        Image
            As it was.
        """
        return self._call(images.delete, name)
