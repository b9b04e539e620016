"""Random histories of several controllers, the hub and a cloud. ``checker`` has the invariants."""

import collections

import pytest
from hypothesis import HealthCheck, given, seed, settings

from tests.simulation import history

REACHED = (
    *("deposed leader", "done", "refusal", "pause", "resume", "restart", "converged", "close"),
    *("idle_timeout", "no_client_timeout", "max_cost"),
)


def play_histories(number, count):
    seen = collections.Counter()

    @seed(number)
    @settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(history.histories, history.settings)
    def play(steps, options):
        seen.update(history.play(steps, **options).checker.seen)
        seen["history"] += 1

    play()
    assert seen["history"] >= count
    assert [what for what in REACHED if not seen[what]] == []


def test_the_invariants_hold():
    play_histories(0, 200)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("number", range(1, 21))
def test_the_invariants_hold_in_ten_thousand_histories(number):
    play_histories(number, 500)
