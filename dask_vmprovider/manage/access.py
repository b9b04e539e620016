"""The ways into a cluster: its dashboard, a shell on a VM, and its keys."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Self

from dask_vmprovider.abilities import Helpdesk
from dask_vmprovider.controller.endings import Ending
from dask_vmprovider.errors import ClusterEndedError, ConfigurationError
from dask_vmprovider.manage import describe, queries
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import Summary
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import attach, endings, recorded_options
from dask_vmprovider.session.core import Session
from dask_vmprovider.store import Record


class Tunnel:
    """A port on this computer's loopback that leads to a cluster's dashboard.

    It is open until it is closed, its ``with`` block ends or Python exits.

    Attributes
    ----------
    url
        Such as "http://127.0.0.1:8787". The dashboard is at ``/status``, and Prometheus can
        read ``/metrics``.
    """

    def __init__(self, url: str, session: Session, release: Callable[[], None]) -> None:
        self.url = url
        self._session = session
        self._release = release

    @property
    def ending(self) -> Ending | None:
        """When and why the cluster has ended, if it did while the tunnel was open."""
        return endings.heard_by(self._session)

    def wait(self) -> None:
        """Block until the cluster ends or the tunnel is closed."""
        with contextlib.suppress(ClusterEndedError):
            while True:
                self._session.sleep(1)

    def close(self) -> None:
        """Free the port. The cluster is left as it is."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Tunnel {self.url}>"


def dashboard(account: Account, name: str, port: int) -> Tunnel:
    port = checked("port", parse.integer(0, 65535), port)
    with contextlib.ExitStack() as held:
        session = held.enter_context(account.watch(name))
        with session.hub() as hub:
            try:
                url = f"http://127.0.0.1:{hub.tunnel('dashboard', port)}"
            except OSError as error:
                raise ConfigurationError(
                    f"Port {port} cannot be used: {error.strerror}.", "Choose another `port`."
                ) from error
        return Tunnel(url, session, held.pop_all().close)


def ssh_command(account: Account, name: str, node: str) -> list[str]:
    provider, vms = account.find(name)
    record = account.records().get(vms[0].cluster_id)
    if record and endings.is_over(vms) and not any(vm.alive for vm in vms):
        ending = account.deadline().call(endings.find_out, record, provider, vms)
        raise endings.error(record, ending, has_vms=True)
    if not isinstance(provider, Helpdesk):
        raise ConfigurationError(
            "The VMs of a local cluster are processes on this computer, which take no login.",
            "`dask-vm logs` shows what they do.",
        )
    by_name = {vm.name: vm for vm in vms}
    vm = by_name[describe.pick(list(by_name), node)]
    return account.deadline().call(provider.ssh_command, vm)


def export(account: Account, name: str) -> str:
    return recorded_options.export(_record_with_keys(account, name))


def adopt(account: Account, name: str, record: str) -> Summary:
    recorded_options.adopt(record)
    return queries.get(account, _record_with_keys(account, name).cluster.id)


def _record_with_keys(account: Account, name: str) -> Record:
    cloud = account.cloud
    return attach.by_name(cloud.options_class, cloud.provider_class, name, account.given).record
