"""The hub's limits, with time as an argument."""

import json

from dask_vmprovider.agent.hub.watchdog import LONGEST_SILENCE, Watchdog

NONE = {"no_client": None, "idle": None, "idle_with_results": None, "cost": None, "boot": 600}


def restarted(watchdog, now):
    return Watchdog(0, json.loads(json.dumps(watchdog.dump(now))))


def test_the_spend_and_the_timers_go_on_after_a_restart():
    watchdog = Watchdog(1000, {})
    watchdog.saw_spending(total=10, hourly=3600, now=1000)
    watchdog = restarted(watchdog, 1030)
    for limit, value in (("cost", 60), ("idle", 50), ("no_client", 50)):
        assert watchdog.reason_to_end(NONE | {limit: value}, 19) is None
        assert limit in watchdog.reason_to_end(NONE | {limit: value}, 21)


def test_a_pause_holds_off_the_limits_only_until_its_deadline_and_anew_after_a_restart():
    watchdog, limits = Watchdog(0, {}), NONE | {"no_client": 15}
    watchdog.set_paused(True, now=10)
    assert watchdog.reason_to_end(limits, 609) is None
    assert "no_client" in watchdog.reason_to_end(limits, 611)

    watchdog = restarted(watchdog, 500)
    assert watchdog.reason_to_end(limits, 599) is None
    assert "no_client" in watchdog.reason_to_end(limits, 601)


def test_a_scheduler_that_gives_no_answer_is_taken_to_be_busy_but_not_for_good():
    watchdog, limits = Watchdog(0, {}), NONE | {"idle": 60, "no_client": 60}

    def ends(now):
        watchdog.missed_scheduler(True, limits, now)
        return watchdog.reason_to_end(limits, now)

    assert next(now for now in range(10 * LONGEST_SILENCE) if ends(now)) == LONGEST_SILENCE + 60
