"""``Manager``: the public face of the blocking functions in ``manage``, a module to a topic."""

from __future__ import annotations

from typing import Any, Literal, overload

from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.manager.access import AccessMethods
from dask_vmprovider.manage.manager.account import AccountMethods
from dask_vmprovider.manage.manager.base import IsAsync
from dask_vmprovider.manage.manager.batches import BatchMethods
from dask_vmprovider.manage.manager.clusters import ClusterMethods
from dask_vmprovider.manage.manager.images import ImageMethods
from dask_vmprovider.manage.manager.nodes import NodeMethods
from dask_vmprovider.manage.manager.records import RecordMethods
from dask_vmprovider.manage.manager.scripts import ScriptMethods
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked


class Manager(
    ClusterMethods[IsAsync],
    NodeMethods[IsAsync],
    RecordMethods[IsAsync],
    ScriptMethods[IsAsync],
    BatchMethods[IsAsync],
    AccessMethods[IsAsync],
    AccountMethods[IsAsync],
    ImageMethods[IsAsync],
):
    """The clusters of one project or region, whoever started them.

    If the cloud's API hangs, a method raises ``TransientError`` after ``start_timeout``.
    ``delete`` and ``reap`` give up after ``close_timeout``.

    Parameters
    ----------
    cloud
        The cloud's name, such as "ec2", "gce" or "local".
    asynchronous
        Return a coroutine from every method. A call that is cancelled still runs to its end.
        To annotate such a manager, write ``Manager[Literal[True]]``.
    **options
        Cluster options. ``region``, ``projectid`` and the credentials choose where to look. The
        others become defaults for the clusters that ``create`` starts.

    Examples
    --------
    >>> manager = Manager("ec2", region="us-east-2")
    >>> [cluster.name for cluster in manager.list()]
    """

    @overload
    def __init__(
        self: Manager[Literal[False]],
        cloud: str,
        asynchronous: Literal[False] = False,
        **options: Any,
    ) -> None: ...
    @overload
    def __init__(
        self: Manager[Literal[True]], cloud: str, asynchronous: Literal[True], **options: Any
    ) -> None: ...
    @overload
    def __init__(self: Manager[bool], cloud: str, asynchronous: bool, **options: Any) -> None: ...
    def __init__(self, cloud: str, asynchronous: bool = False, **options: Any) -> None:
        self.asynchronous: bool = checked("asynchronous", parse.boolean, asynchronous)
        self._account = Account(cloud, options)

    def __repr__(self) -> str:
        return f"Manager({self._account.cloud.name!r})"
