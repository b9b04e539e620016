"""Spend across clusters."""

import datetime
import json
import os
import time
from pathlib import Path

import click
import pytest

from dask_vmprovider import Manager, store
from dask_vmprovider.controller.claims import Event
from dask_vmprovider.model import Offering, Price, Shape, Stage
from dask_vmprovider.placement.cost import BillingInterval, price_key
from dask_vmprovider.session.history import History
from tests.front.kit import HOSTILE, assert_inert, plant
from tests.front.test_endings import put_on_record

SAMPLES = Path(__file__).parents[1] / "compat" / "v1"
MACHINE = Offering("local", "process", "x86_64", 1, 1)
CLOSED = "The cluster has ended: it was closed."


@pytest.fixture
def in_berlin():
    """Its clocks went forward on 2025-03-30."""
    before = os.environ.get("TZ")
    os.environ["TZ"] = "CET-1CEST,M3.5.0,M10.5.0/3"
    time.tzset()
    yield
    os.environ.pop("TZ") if before is None else os.environ.update(TZ=before)
    time.tzset()


def at(text):
    return text and datetime.datetime.fromisoformat(f"2025-{text}").timestamp()


def ran(name, *spans, price=Price(1.5, 0.5), **fields):  # noqa: B008
    """One VM, with a start, an end and perhaps "paused" for each span."""
    billing = [
        BillingInterval("dask-a-worker-0", "worker", MACHINE, at(start), at(end), bool(paused))
        for start, end, *paused in spans
    ]
    events = [Event(billing[0].start, "dask-a-worker-0", Stage.BOOTING, "")]
    prices = {"worker": {price_key(MACHINE): price}}
    past = History(events, [], billing, {"worker": Shape(("process",))}, prices).encode()
    return put_on_record(
        name, **{"created": billing[0].start, "past": past, "ended": CLOSED, **fields}
    )


def costs(subtotals):
    return {key: each.cost for key, each in subtotals.items()}


@pytest.mark.usefixtures("in_berlin")
def test_spend_is_split_by_local_day_and_gathered_by_name(vm):
    ran("Nightly", ("03-28 22:00", "03-29 01:00"))
    ran("nightly", ("03-29 23:00", "03-30 00:00"), ("03-30 00:00", "03-31 02:00", "paused"))
    ran(None, ("03-28 10:00", "03-28 10:30"))
    ran(None, ("03-28 11:00", "03-28 11:30"))
    manager = Manager("local")

    spend = manager.spend()
    by_day = {"2025-03-28": 6, "2025-03-29": 4, "2025-03-30": 23 * 0.5, "2025-03-31": 1}
    assert costs(spend.by_day) == by_day
    assert list(costs(spend.by_name).items()) == [("nightly", 20.5), ("", 2)]
    assert [len(each.clusters) for each in spend.by_name.values()] == [2, 2]
    assert (spend.total.cost, spend.total.is_complete, spend.notes) == (22.5, True, [])
    some = manager.spend(since="2025-03-29", until="2025-03-29T23:30")
    assert costs(some.by_day) == {"2025-03-29": 3}
    assert manager.spend(since="1 day").total.cost == 0

    assert {day: each["cost"] for day, each in vm.json("cost")["by_day"].items()} == by_day
    rows = [line.split() for line in click.unstyle(vm("cost").stdout).splitlines()]
    assert ["2025-03-30", "1", "23.00", "$11.50"] in rows
    assert ["(no", "name)", "2", "1.00", "$2.00"] in rows
    assert rows[-1] == ["In", "all:", "$22.50"]
    assert "--since='lately' is no time" in vm("cost", "--since", "lately", status=2).stderr
    assert "later than" in vm("cost", "--since", "1h", "--until", "2h", status=2).stderr
    assert "Leave out CLUSTER" in vm("cost", "nightly", "--since", "1h", status=2).stderr


def test_spend_says_what_it_leaves_out(vm):
    ran("known", ("01-01 10:00", "01-01 11:00"))
    ran(HOSTILE, ("01-01 10:00", "01-01 13:00"), price=Price())
    ran("unseen", ("01-02 10:00", None), ended=None, last_seen=at("01-02 12:00"))
    ran("timed", ("01-03 10:00", None), ended_between=[at("01-03 14:00")] * 2)
    put_on_record("adopted", created=at("01-04 10:00"))
    (store.state_folder("clusters") / "damaged.json").write_text("{")

    spend = Manager("local").spend()
    assert costs(spend.by_name) == {
        "timed": 8,
        "unseen": 4,
        "known": 2,
        HOSTILE: None,
        "adopted": None,
    }
    assert [name for name, each in spend.by_name.items() if each.is_complete] == ["timed", "known"]
    first = spend.by_day["2025-01-01"]
    assert (first.cost, first.hours, first.unpriced_hours) == (2, 4, 3)
    unseen, timed, adopted, unpriced, damaged = spend.notes
    assert "It counts only until 2025-01-02 12:00:00" in unseen
    assert "ended unseen, at 2025-01-03 14:00:00" in timed
    assert adopted.endswith("It is left out.")
    assert "no known price" in unpriced
    assert "damaged" in damaged
    printed = vm("cost")
    assert "In all: $14.00 or more" in printed.stdout
    assert_inert(printed.output)


@pytest.mark.parametrize(("kind", "state"), [("ec2", "live"), ("gce", "ended")])
def test_the_first_releases_records_count_as_its_reports_did(kind, state, start_cloud):
    cloud = start_cloud(kind, guests="none")
    record = store.read(SAMPLES / f"{kind}-record-{state}.json")
    store.create(record)
    plant(cloud, "theirs", workers=0)
    expected = json.loads((SAMPLES / f"{kind}-report-{state}.json").read_text())["cost"]["total"]

    spend = Manager(kind).spend()
    assert spend.by_name["sample"].cost == pytest.approx(expected)
    assert spend.total.is_complete == (state == "ended")
    assert spend.notes[-1] == "Left out, with no record on this computer: 'theirs'."
    assert store.find(record.cluster.id) == record
    if kind == "ec2":
        assert Manager(kind, region="us-east-1").spend().by_name == {}
        cloud.inject("expired-credentials:times=always")
        spend = Manager(kind).spend()
        assert spend.total.cost == pytest.approx(expected)
        assert "could not be looked for" in spend.notes[0]


@pytest.mark.slow
def test_a_running_cluster_counts_up_to_now_beside_its_ended_namesake(cloud, launch):
    launch(cloud, name="twice").close()
    launch(cloud, name="twice", n_workers=1)
    manager = Manager(cloud.kind)
    before = manager.report("twice").cost.total
    spend = manager.spend()
    after = manager.report("twice").cost.total

    ended = manager.report(spend.total.clusters[0]).cost.total
    assert 0 < ended + before <= spend.by_name["twice"].cost <= ended + after
    assert (len(spend.total.clusters), spend.total.is_complete, spend.notes) == (2, True, [])
