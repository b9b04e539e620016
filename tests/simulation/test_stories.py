"""Particular histories, with what must come of each beyond the invariants."""

import itertools

import pytest

from tests.simulation.history import play

UP = ("wait", 30)
FIRST, SECOND = 0, 1


def view(world, who=FIRST):
    return world.clients[who].control.snapshot()


def names(world):
    return [machine.name.removeprefix("dask-ours-") for machine in world.workers]


def test_a_leader_that_wakes_keeps_the_vms_that_another_has_added():
    steps = [UP, ("sleep", FIRST, 80), ("attach",), ("wait", 5), ("scale", 0, 4), ("wait", 60)]
    world = play([*steps, ("detach", 0), ("wait", 60)], n_workers=2)
    assert names(world) == ["worker-0", "worker-1", "worker-2", "worker-3"]
    assert view(world).status.leads


def test_a_command_outlives_the_term_of_the_leader_that_applied_it():
    steps = [UP, ("attach",), UP, ("cut_off", FIRST, 40), ("scale", FIRST, 5), ("wait", 100)]
    world = play(steps, n_workers=1)
    assert view(world, SECOND).status.leads
    assert len(world.workers) == 5


def test_a_refusal_reaches_the_process_that_sent_the_command():
    steps = [UP, ("attach",), UP, ("scale", SECOND, 1, False, "gpu"), UP]
    world = play(steps, n_workers=1)
    assert "no worker group 'gpu'" in str(view(world, SECOND).errors[-1])
    with pytest.raises(ValueError, match="no worker group 'gpu'"):
        world.clients[SECOND].control.raise_refusal()
    assert not view(world, FIRST).errors


def test_a_command_whose_result_has_been_forgotten_is_not_sent_again():
    lost = [("fault", "poll", "lose reply", 2), ("scale", SECOND, 3), ("wait", 1)]
    later = [("sleep", SECOND, 700), UP, ("scale", FIRST, 1), ("work", 9, 200), ("wait", 720)]
    world = play([UP, ("attach",), UP, *lost, *later], n_workers=1)
    assert len(world.workers) == 1
    assert "whether its command 'scale' took effect" in str(view(world, SECOND).errors[-1])


def test_a_poll_that_arrives_late_writes_nothing():
    late = [("fault", "poll", "late"), ("scale", FIRST, 3), ("wait", 12), ("scale", FIRST, 2)]
    world = play([UP, *late, ("wait", 60), ("attach",), UP], n_workers=1)
    assert view(world, SECOND).groups["worker"].target == 2


def test_a_slow_cloud_costs_neither_the_lease_nor_the_cluster():
    world = play([UP, ("attach",), ("fault", "list_vms", "drop", 5, 2), ("wait", 250)], n_workers=1)
    assert view(world).status.leads
    assert len(world.workers) == 1


def test_a_process_that_wakes_follows_a_pause_and_a_resume_by_another():
    asleep = [UP, ("attach",), UP, ("sleep", FIRST, 60), ("pause", 0), ("wait", 1000)]
    world = play(asleep, n_workers=1, max_cost=700)
    assert [machine.is_paused for machine in world.machines] == [True, True]
    assert view(world).status.paused
    assert all(each.paused or each.end for each in view(world).billing)

    back = [("resume", SECOND), ("wait", 60), ("detach", SECOND), ("wait", 150)]
    world = play([*asleep, *back], n_workers=1)
    assert world.clients[FIRST].session.phase == "running"
    assert names(world) == ["worker-0"]


@pytest.mark.parametrize("calls_before", [0, 1], ids=["workers", "scheduler"])
def test_a_pause_that_is_refused_is_undone(calls_before):
    refused = ("fault", "stop", "denied", 1, calls_before)
    world = play([UP, refused, ("pause", FIRST), ("wait", 60)], n_workers=2)
    assert not view(world).status.paused
    assert len(view(world).groups["worker"].working) == 2
    assert names(world) == ["worker-0", "worker-1"]
    assert not any("dask-vm-paused" in machine.labels for machine in world.machines)


def test_a_resume_that_is_refused_is_undone():
    refused = ("fault", "start", "denied", 1, 1)
    world = play([UP, ("pause", FIRST), UP, refused, ("resume", FIRST), ("wait", 500)], n_workers=1)
    assert [machine.is_paused for machine in world.machines] == [True, True]


def test_a_pause_whose_process_dies_leaves_the_vms_guarded():
    steps = [UP, ("fault", "stop", "drop"), ("pause", FIRST), ("wait", 10), ("kill", FIRST)]
    assert len(play([*steps, ("wait", 70)], n_workers=1).guests.agents) == 2
    assert not play([*steps, ("wait", 150)], n_workers=1).guests.agents


@pytest.mark.parametrize("spot", [False, True])
def test_vms_that_keep_dying_as_they_boot_trip_the_breaker(spot):
    steps = [("spoil_boots", "powers off", 99), ("scale", FIRST, 2), ("wait", 280)]
    world = play(steps, spot=spot)
    assert len(world.machines) <= 1 + 2 * 3
    assert "VMs keep failing" in str(view(world).groups["worker"].obstacle)


def test_vms_that_keep_dying_soon_after_they_join_trip_the_breaker():
    world = play([UP, ("preempt", 0, 0), ("wait", 10)] * 7, n_workers=1, spot=True)
    assert len(world.machines) == 1 + 6
    assert "soon after it joined" in str(view(world).groups["worker"].obstacle)


def test_tasks_that_wait_for_capacity_are_not_idleness_but_an_empty_wish_is():
    drought = [("limit_capacity", 0), ("adapt", FIRST, 1), ("work", 1, 5), ("wait", 2000)]
    assert play(drought).scheduler_vm.is_on
    world = play([("limit_capacity", 0), ("scale", FIRST, 1), ("wait", 2000)])
    assert "idle_timeout" in str(world.clients[FIRST].control.ended)


def test_a_process_that_slept_through_the_end_gives_the_true_reason_and_cost():
    world = play([UP, ("sleep", FIRST, 5000), ("wait", 5060)], n_workers=1, max_cost=2000)
    assert "no_client_timeout" in str(world.clients[FIRST].control.ended)
    really = sum(machine.since - machine.created for machine in world.machines)
    assert 0 < world.clients[FIRST].session.history().cost(0).total <= really


def test_the_budget_holds_across_a_restart_with_no_client():
    gone = [UP, ("work", 1, 1000), ("wait", 200), ("kill", FIRST), ("restart_hub",)]
    world = play([*gone, ("wait", 100)], n_workers=1, max_cost=600)
    assert world.checker.seen["max_cost"] == 1


def test_the_hub_powers_the_vms_off_when_the_cloud_refuses_to_delete():
    steps = [UP, ("work", 1, 1000), ("fault", "delete", "denied", 9), ("close", FIRST), UP]
    world = play(steps, n_workers=1)
    assert "dask-ours-worker-0" in str(world.checker.leaks[0])
    assert not world.guests.agents


def test_a_vm_that_joins_while_its_removal_is_on_its_way_is_drained():
    booting = [UP, ("scale", FIRST, 2), ("wait", 4), ("scale", FIRST, 1), ("wait", 0.5)]
    world = play([*booting, ("cut_off", FIRST, 30), ("work", 2, 20), ("wait", 100)], n_workers=1)
    assert sum(worker.results for worker in world.guests.scheduler.workers.values()) == 2
    assert len(world.workers) == 1


def test_a_vm_that_no_listing_shows_yet_survives_a_restart_of_the_hub():
    steps = [("lag_listings", 60), ("scale", FIRST, 1), ("wait", 25), ("restart_hub",), UP]
    assert names(play(steps)) == ["worker-0"]


def test_a_teardown_with_no_hub_sends_no_launch_that_the_hub_never_took():
    unseen = [("scale", FIRST, 4), ("wait", 0), ("cut_off", FIRST, 70), ("attach",), ("wait", 25)]
    world = play([*unseen, ("pause", SECOND), ("wait", 50), ("close", FIRST), UP], n_workers=1)
    assert [machine.state for machine in world.machines] == ["deleting"] * 5


def test_resume_works_at_once_in_a_process_that_slept_through_the_pause():
    steps = [UP, ("attach",), UP, ("sleep", FIRST, 60), ("pause", 0), ("wait", 60.1)]
    world = play([*steps, ("resume", FIRST), ("wait", 60)], n_workers=1)
    assert names(world) == ["worker-0"]


def test_a_process_lets_go_at_once_of_a_cluster_that_was_paused_behind_its_back():
    steps = [UP, ("attach",), UP, ("sleep", FIRST, 60), ("pause", 0), ("wait", 60.1)]
    world = play([*steps, ("detach", FIRST), ("wait", 10)], n_workers=1)
    assert world.clients[FIRST].session.phase == "detached"


def test_a_detached_clusters_controller_leads_again_at_once_after_a_crash():
    handed_over = [UP, ("attach", "SCHEDULER"), ("wait", 5), ("detach", FIRST), ("wait", 60)]
    world = play([*handed_over, ("kill", 0), ("attach", "SCHEDULER"), ("wait", 5)], n_workers=1)
    assert view(world, 2).status.leads


def test_a_released_vm_that_cannot_be_drained_does_not_undo_a_later_scale():
    busy = [UP, ("work", 1, 200), ("wait", 10), ("release", FIRST, 0, False), ("wait", 5)]
    world = play([*busy, ("scale", FIRST, 1), ("wait", 100)], n_workers=1)
    assert view(world).groups["worker"].target == 1


def test_a_pause_that_is_undone_bills_no_second_twice():
    world = play([UP, ("fault", "stop", "denied"), ("pause", FIRST), UP], n_workers=1)
    assert world.checker.seen["resume"] == 1
    intervals = [each for each in view(world).billing if each.group == "scheduler"]
    assert all(one.end == after.start for one, after in itertools.pairwise(intervals))
