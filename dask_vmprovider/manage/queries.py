"""The questions that can be asked of an account and its clusters. Everything blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
from typing import Any

from dask_vmprovider import store
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Helpdesk
from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterNotFoundError,
    VMProviderError,
)
from dask_vmprovider.manage import describe
from dask_vmprovider.manage.account import CANNOT_BE_ASKED, Account, remember
from dask_vmprovider.manage.views import Details, Elsewhere, Node, Page, Summary, Usage, Utilization
from dask_vmprovider.model import VM, VMState, slug
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.provider import Provider, Site
from dask_vmprovider.session import endings, notices, recorded_options
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.history import History
from dask_vmprovider.ui import report
from dask_vmprovider.ui.report import gather
from dask_vmprovider.ui.report.model import Change

_ASKED_AT_ONCE = 8


def summaries(account: Account, owner: str | None = None, ended: bool = False) -> list[Summary]:
    records, deadline, found = account.records(), account.deadline(), []
    listings = [(each, deadline.call(each.list_vms, None)) for each in account.providers()]
    for provider, everything in listings:
        by_id: dict[str, list[VM]] = {}
        for vm in everything:
            if vm.state is not VMState.DELETING:
                by_id.setdefault(vm.cluster_id, []).append(vm)
        found += [
            summarize(account, provider, vms, records.pop(k, None)) for k, vms in by_id.items()
        ]
    for record in records.values() if ended else ():
        own = [each for each in listings if deadline.call(endings.is_listed_by, each[0], record)]
        if record.has_ended or (own and not record.holder):
            ending = deadline.call(endings.find_out, record, *(own or listings)[0])
            found.append(describe.summary_of_ended(account.cloud.name, record, ending))
    return sorted((s for s in found if owner is None or s.owner == slug(owner)), key=_place)


def site(account: Account) -> Site:
    return account.deadline().call(account.provider().site)


def elsewhere(account: Account) -> list[Elsewhere]:
    providers, deadline = account.providers(), account.deadline()
    return [
        Elsewhere(record.cluster.name, record.cluster.id, dict(record.location))
        for record in account.records().values()
        if not record.has_ended
        and (record.expires or math.inf) > time.time()
        and not any(deadline.call(endings.is_listed_by, each, record) for each in providers)
    ]


def page(account: Account, size: int, token: str | None, owner: str | None, ended: bool) -> Page:
    size = checked("page_size", parse.integer(1), size)
    # The token is the last cluster's place, so pages stay true while clusters come and go.
    after = checked("page_token", _read_token, token) if token else []
    rest = [each for each in summaries(account, owner, ended) if _place(each) > after]
    last = json.dumps(_place(rest[size - 1])).encode().hex() if len(rest) > size else None
    return Page(rest[:size], last)


def get(account: Account, name: str) -> Summary:
    return _summary(account, *account.find(name))


def details(account: Account, name: str) -> Details:
    provider, vms = account.find(name)
    cluster = _summary(account, provider, vms)
    found = Details(
        cluster, describe.listed_nodes(vms), _console_url(account, provider, cluster.id)
    )
    try:
        with account.watch(cluster.id) as session:
            return _with_insight(account, found, session)
    except CANNOT_BE_ASKED as error:
        return dataclasses.replace(found, note=error.summary)


def nodes(account: Account, name: str) -> list[Node]:
    with contextlib.suppress(*CANNOT_BE_ASKED), account.watch(name) as session:
        if not session.control.status().paused:
            return describe.nodes(session.snapshot(), session.ask_scheduler("usage"))
    return describe.listed_nodes(account.find(name)[1])


def utilization(account: Account, name: str) -> Utilization:
    with account.watch(name) as session:
        return describe.utilization(session.ask_scheduler("usage"))


def with_room(account: Account, cpus: Any, memory: Any, gpus: Any, one_node: bool) -> list[Summary]:
    cores, size = checked("cpus", parse.count, cpus), checked("memory", parse.size, memory)
    cards = checked("gpus", parse.count, gpus)

    def fits(usage: Usage) -> bool:
        return usage.cpu.free >= cores and usage.memory.free >= size and usage.gpu.free >= cards

    def has_room(cluster: Summary) -> bool:
        with account.watch(cluster.id) as session:
            figures = session.ask_scheduler("usage")
            each_node = describe.nodes(session.snapshot(), figures)
        if one_node:
            return any(node.usage and fits(node.usage) for node in each_node)
        return fits(describe.utilization(figures))

    running = [each for each in summaries(account) if each.state == "running" and each.has_keys]
    found = []
    for first in range(0, len(running), _ASKED_AT_ONCE):
        batch = running[first : first + _ASKED_AT_ONCE]
        for cluster, answer in [(each, in_thread(has_room, each)) for each in batch]:
            try:
                found += [cluster] if answer.result() else []
            except VMProviderError as error:
                notices.warn(f"{cluster.name!r} is left out, as it did not answer. {error.cause}")
    return found


def console_url(account: Account, name: str) -> str | None:
    provider, vms = account.find(name)
    return _console_url(account, provider, vms[0].cluster_id)


def report_of(account: Account, name: str) -> report.Report:
    try:
        with account.watch(name) as session:
            remember(session)
            return account.deadline().call(report.of_session, session)
    except (ClusterNotFoundError, ClusterEndedError) as error:
        record = _record_of_ended(account, name, error)
    options = recorded_options.options_of(record, account.cloud.options_class, account.given)
    provider = account.cloud.provider_class(options)
    return account.deadline().call(report.of_record, record, provider, options, record.ended)


def history(account: Account, name: str, node: str | None) -> list[Change]:
    try:
        with account.watch(name) as session:
            remember(session)
            changes = gather.history_of(session.record, session.history(), None)
    except (ClusterNotFoundError, ClusterEndedError) as error:
        record = _record_of_ended(account, name, error)
        past = History.decode(record.past)
        changes = gather.history_of(record, past, record.ended)
    if node is None:
        return changes
    wanted = describe.pick([change.vm for change in changes if change.vm], node)
    return [change for change in changes if change.vm == wanted]


def _with_insight(account: Account, found: Details, session: Session) -> Details:
    now = session.snapshot()
    past = account.deadline().call(session.history().priced, session.provider, session.options)
    found = dataclasses.replace(
        found,
        cost=past.cost(time.time()) if past.billing else None,
        detached=session.options.detached,
        expires=session.record.expires,
        errors=[error.summary for error in past.errors],
    )
    if now.status.paused:
        return found
    figures = session.ask_scheduler("usage")
    remember(session)
    live = describe.nodes(now, figures)
    return dataclasses.replace(
        found,
        nodes=live,
        groups=describe.groups(now, live),
        utilization=describe.utilization(figures),
    )


def _record_of_ended(account: Account, name: str, error: VMProviderError) -> store.Record:
    """With its ending, even if that is only a guess and so is not saved."""
    record, ending = account.ended(name, error)
    endings.note(record, ending)
    return record


def _summary(account: Account, provider: Provider, vms: list[VM]) -> Summary:
    return summarize(account, provider, vms, account.records().get(vms[0].cluster_id))


def summarize(
    account: Account, provider: Provider, vms: list[VM], record: store.Record | None
) -> Summary:
    found = describe.summary(account.cloud.name, vms, record)
    if record is None or not (record.ended or found.state == "leftover"):
        return found
    ending = account.deadline().call(endings.find_out, record, provider, vms)
    return dataclasses.replace(found, ending=ending)


def _console_url(account: Account, provider: Provider, cluster_id: str) -> str | None:
    if not isinstance(provider, Helpdesk):
        return None
    return account.deadline().call(provider.console_url, cluster_id)


def _place(cluster: Summary) -> list[str]:
    return [cluster.name, cluster.id]


def _read_token(token: Any) -> list[str]:
    try:
        return [str(part) for part in json.loads(bytes.fromhex(token))]
    except (TypeError, ValueError):
        raise ValueError("must be a page's next_token") from None
