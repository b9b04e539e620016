"""``doctor --live``: the smallest cluster, taken through its life on the user's own account."""

from __future__ import annotations

import contextlib
import getpass
import platform
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_vmprovider.abilities import Quotas
from dask_vmprovider.errors import ConfigurationError, LeakError, VMProviderError
from dask_vmprovider.manage import maintenance
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.redaction import redact
from dask_vmprovider.manage.views import SmokeTest, Step
from dask_vmprovider.model import SCHEDULER, WORKER, VMState
from dask_vmprovider.options import proxies
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.retry import pauses
from dask_vmprovider.session import waits

if TYPE_CHECKING:
    from dask_vmprovider.cluster.core import VMCluster

MOST_DOLLARS = 0.10
_MINUTES = 25
"""The VMs end themselves after this, whatever becomes of this process."""
_BILLED_HOURS = (_MINUTES + 1) / 60
_ADDRESS_AN_HOUR = 0.005
"""What the clouds ask for a public address, which a plan's price leaves out."""
_TASK_SECONDS = 120
_FIXED = {"n_workers": 1, "wait_for_workers": True, "max_lifetime": _MINUTES * 60}
_PACKAGES = ("dask-vmprovider", "dask", "distributed")


def run(account: Account, confirm: Callable[[str], bool] | None) -> SmokeTest | None:
    for name in _FIXED.keys() & account.given.keys():
        raise ConfigurationError(f"The live test sets {name} itself.", "Leave it out.")
    account = account.with_options({"progress": "none", **account.given, **_FIXED})
    test = _Run(account)
    try:
        with test.step("plan"):
            account = test.account = account.with_options(_smallest(account))
            question = test.quote()
        if test.has_passed and confirm and not confirm(question):
            return None
        if test.has_passed:
            test.live()
    except KeyboardInterrupt:
        pass  # it is among the steps, and the report is still worth having
    return test.result()


def _smallest(account: Account) -> dict[str, Any]:
    """The least machines for the roles whose type the user has not chosen."""
    provider, options = account.provider(), account.options
    if not isinstance(provider, Quotas):
        return {}
    types = account.deadline().call(provider.allowance).smaller_types
    return {
        name: types[-1]
        for role in (SCHEDULER, WORKER)
        if types and options.has_default_machine(role)
        for name in options.machine_type_options(role)[:1]
    }


class _Run:
    def __init__(self, account: Account) -> None:
        self.account = account
        self._steps: list[Step] = []
        self._machines: list[str] = []
        self._most_cost: float | None = None

    @property
    def has_passed(self) -> bool:
        return all(step.error is None for step in self._steps)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        began, problem = time.monotonic(), None
        try:
            yield
        except VMProviderError as error:
            problem = f"{type(error).__name__}: {error}"
        except BaseException as error:
            problem = "".join(traceback.format_exception(error))
            if not isinstance(error, Exception):
                raise
        finally:
            self._steps.append(Step(name, round(time.monotonic() - began, 1), problem))

    def quote(self) -> str:
        plan = maintenance.plan(self.account, {})
        self._machines = [str(group.offering) for group in plan.groups]
        addresses = 0 if self.account.options.runs_here else 2 * _ADDRESS_AN_HOUR
        what = f"It runs two VMs ({', '.join(self._machines)}) for {_MINUTES} minutes at most."
        if plan.hourly is None:
            return f"{what} Their price could not be read."
        self._most_cost = (plan.hourly + addresses) * _BILLED_HOURS
        if self._most_cost >= MOST_DOLLARS:
            raise ConfigurationError(
                f"{what} That could cost {dollars(self._most_cost)}, and the live test keeps under "
                f"{dollars(MOST_DOLLARS)}.",
                "Leave out the options that choose machines and disks, or name smaller ones.",
            )
        return f"{what} That costs {dollars(self._most_cost)} at most."

    def live(self) -> None:
        cluster: VMCluster | None = None
        with self.step("start"):
            cluster = self.account.cloud.cluster_class(**self.account.given)
        if cluster is None:
            return  # a start that fails clears up, or says what it has left
        try:
            for name, action in (("task", _run_task), ("replace a worker", _replace_worker)):
                if self.has_passed:
                    with self.step(name):
                        action(cluster)
        finally:
            with self.step("close"):
                cluster.shutdown()
            with self.step("nothing is left"):
                self._check_nothing_is_left(cluster._session.record.cluster.id)

    def result(self) -> SmokeTest:
        private = list(self._private())
        steps = [
            Step(step.name, step.seconds, step.error and redact(step.error, private))
            for step in self._steps
        ]
        versions = {name: version(name) for name in _PACKAGES}
        versions |= {"python": platform.python_version(), "system": platform.system()}
        return SmokeTest(self.account.cloud.name, versions, self._machines, self._most_cost, steps)

    def _check_nothing_is_left(self, cluster_id: str) -> None:
        """With a provider of its own, which has none of the cluster's beliefs."""
        provider, deadline = self.account.provider(), self.account.deadline("close_timeout")
        for pause in pauses(first=1):  # a VM that is being deleted can look stopped meanwhile
            vms = deadline.call(provider.list_vms, cluster_id)
            left: list[object] = [vm for vm in vms if vm.state is not VMState.DELETING]
            left += deadline.call(provider.leftovers, cluster_id)
            if not left:
                return
            if deadline.has_passed:
                raise LeakError(
                    f"This is left: {', '.join(map(str, left))}.",
                    f"`dask-vm down {cluster_id}` or `dask-vm reap` removes it.",
                )
            time.sleep(min(pause, deadline.left))

    def _private(self) -> Iterator[str]:
        options = self.account.options
        yield from (str(Path.home()), socket.gethostname())
        with contextlib.suppress(KeyError, OSError):
            yield getpass.getuser()
        named = [url for url in (options.route.proxy, proxies.from_variables()) if url]
        yield from (proxy.host for proxy in named)
        personal = options.having("credentials") + options.having("locates")
        public = {name for name, declared in options.declarations().items() if declared.public}
        for name, declared in options.declarations().items():
            if declared.secret or (name in personal and name not in public):
                yield from _texts(getattr(options, name))
        with contextlib.suppress(VMProviderError):
            site = self.account.deadline().call(self.account.provider().site)
            yield from (value for key, value in site.location.items() if key not in public)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def _run_task(cluster: VMCluster) -> None:
    from distributed import Client

    with Client(cluster, set_as_default=False) as client:
        answer = client.submit(sum, [1, 2, 3], pure=False).result(_TASK_SECONDS)
    if answer != 6:
        raise VMProviderError(f"The task gave {answer!r}, and not 6.", "Please report this.")


def _replace_worker(cluster: VMCluster) -> None:
    """Delete its VM behind the controller's back, as a preemption would."""
    session, seconds = cluster._session, cluster.options.start_timeout
    (old,) = session.snapshot().groups[WORKER].claims
    assert old.vm
    session.provider.delete([old.vm])
    session.control.expect(lambda now: old.name not in now.claims, seconds, "the loss to show")
    waits.for_workers(session.control, waits.joined_vms, 1, seconds)
    _run_task(cluster)
