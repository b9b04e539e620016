"""Records that the first release wrote. The reports beside them are what it made of each."""

import json
from pathlib import Path

import pytest

from dask_vmprovider import Manager, store
from tests.compat.released import KINDS

SAMPLES = Path(__file__).with_name("v1")

pytestmark = [
    pytest.mark.parametrize("kind", KINDS),
    pytest.mark.parametrize("state", ["live", "ended"]),
]


@pytest.fixture
def saved(kind, state):
    """The sample, where this computer keeps its records."""
    text = (SAMPLES / f"{kind}-record-{state}.json").read_text()
    path = store.state_folder("clusters") / f"{json.loads(text)['cluster']['id']}.json"
    path.write_text(text)
    return path


def assert_contains(found, expected, where="the top"):
    """Keys may have been added, at any depth. Nothing may be missing or different."""
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys(), where
        for key, value in expected.items():
            assert_contains(found[key], value, f"{where} > {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_contains(*pair, f"{where} > {number}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-12), where
    else:
        assert found == expected, where


def test_a_record_opens_and_is_saved_in_its_own_format(saved, state):
    before = json.loads(saved.read_text())
    record = store.read(saved)
    assert (record.cluster.name, record.has_ended) == ("sample", state == "ended")
    if state == "live":
        assert record.boot_keys.identity("client") == "dummy CERTIFICATEdummy PRIVATE KEY"

    store.update(record.cluster.id, lambda each: setattr(each, "expires", 5.0))
    after = json.loads(saved.read_text())
    assert after["format"] == 1
    assert_contains(after, {**before, "expires": 5.0})


def test_a_record_gives_the_history_errors_and_costs_that_it_gave(saved, start_cloud, kind, state):
    start_cloud(kind, guests="none")
    expected = json.loads((SAMPLES / f"{kind}-report-{state}.json").read_text())
    past = json.loads(saved.read_text())["past"]
    manager = Manager(kind)
    report = manager.report("sample")
    assert manager.history("sample") == report.history
    assert report.cost.total > 0
    assert report.errors

    found = json.loads(report.to_json())
    if state == "live":
        # The words for an ending that nobody saw depend on how old the record is.
        for each in (found, expected):
            each["ended"] = each["history"][-1]["reason"] = bool(each["ended"])
    assert_contains(found, expected)
    assert_contains(json.loads(saved.read_text()), {"format": 1, "past": past})
