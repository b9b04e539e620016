"""What concerns a project or region as a whole: checks, plans and leftovers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dask_vmprovider import store
from dask_vmprovider.abilities import Finding, Helpdesk
from dask_vmprovider.errors import ConfigurationError, TransientError, VMProviderError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.model import VM, Resource
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import groups, planning, reaper, routes
from dask_vmprovider.transport import own_address


def diagnose(account: Account) -> list[Finding]:
    provider = account.provider()
    if not isinstance(provider, Helpdesk):
        return [Finding("cloud", True, "A local cluster needs no account."), _records()]
    try:
        findings = account.deadline().call(provider.diagnose)
        findings = [_unless_it_fits(each, account, provider) for each in findings]
        return [*findings, *_route(account, provider), _records()]
    except TransientError as error:
        return [Finding("cloud", False, error.cause, error.remedy), _records()]


def _route(account: Account, provider: Provider) -> Iterator[Finding]:
    options = account.options
    if not (options.is_indirect or options.is_behind_proxy or options.follows_address):
        return
    try:
        options = options.for_start()
        doubt = account.deadline().call(routes.check, options, provider)
        detail = f"Nothing in the way to port {options.hub_port} shows without a VM."
        if options.follows_address:
            ranges = own_address.public_ranges(routes.dialer(options, provider))
            detail += f' "me" is {", ".join(ranges)}.'
    except VMProviderError as error:
        yield Finding("route", False, error.cause, error.remedy)
    else:
        fix = "`dask-vm doctor --live` settles it with a real VM." if doubt else ""
        yield Finding("route", not doubt, doubt or detail, fix)


def _unless_it_fits(finding: Finding, account: Account, provider: Provider) -> Finding:
    """A quota is no obstacle if the defaults give way to it and every worker fits."""
    if finding.check == "quota" and not finding.passed:
        size = max(account.options.n_workers, 1)
        with contextlib.suppress(VMProviderError):
            fit = account.deadline().call(groups.first_groups, provider, account.options, size)
            if fit.note and fit.size == size:
                return Finding(finding.check, True, fit.note)
    return finding


def plan(account: Account, options: Mapping[str, Any]) -> planning.Plan:
    asked = account.with_options(options)
    return asked.deadline().call(
        planning.plan, asked.options, asked.cloud.provider_class(asked.options)
    )


def reap(
    account: Account, dry_run: bool, firewalls: bool, only: Iterable[VM | Resource] | None
) -> list[VM | Resource]:
    dry_run = checked("dry_run", parse.boolean, dry_run)
    firewalls = checked("firewalls", parse.boolean, firewalls)
    ids = None if only is None else {_id_of(each) for each in only}
    return reaper.reap_all(
        account.providers(), dry_run, firewalls, account.options.close_timeout, ids
    )


def _id_of(thing: object) -> str:
    if not isinstance(thing, VM | Resource):
        raise ConfigurationError(
            f"The argument 'only' has a {type(thing).__name__}.",
            "Pass what reap(dry_run=True) returned, or a part of it.",
        )
    return thing.id


def _records() -> Finding:
    try:
        folder = store.state_folder("clusters")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written")
    except OSError as error:
        return Finding("records", False, str(error), "Set DASK_VM_HOME to a folder of yours.")
    return Finding("records", True, f"They are kept in {folder}.")
