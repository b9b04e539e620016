"""Any order of scaling, faults and closing, next to a cluster that must not notice."""

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.kit import assert_nothing_left, until

FAULTS = [
    *(
        f"{kind}:{verb}"
        for kind in ("throttle", "server-error", "drop", "lose-reply")
        for verb in ("launch", "list", "delete")
    ),
    "dies-at-birth:launch",
    "denied:delete",
    "denied:list",
]


class Story(RuleBasedStateMachine):
    def __init__(self, cloud, launch, neighbours):
        super().__init__()
        self.cloud, self.neighbours = cloud, neighbours
        self.first, self.theirs = len(cloud.machines), list(cloud.other_left())
        self.cluster = launch(cloud)
        self.wanted = self.steps = 0
        self.is_open = True

    def workers(self):
        return [each for each in self.cloud.worker_vms if each not in self.neighbours]

    @precondition(lambda self: self.is_open)
    @rule(size=st.integers(0, 6), fault=st.none() | st.sampled_from(FAULTS))
    def scale(self, size, fault):
        if fault:
            self.cloud.inject(fault)
        self.cluster.scale(size)
        self.wanted = size

    @precondition(lambda self: self.is_open)
    @rule(fault=st.sampled_from(FAULTS), lag=st.sampled_from([0, 1]))
    def stumble(self, fault, lag):
        self.cloud.inject(fault)
        self.cloud.listing_lag = lag

    @precondition(lambda self: self.is_open)
    @rule(which=st.integers(0, 5), stops=st.booleans())
    def lose_a_worker(self, which, stops):
        for machine in self.workers()[which : which + 1]:
            (self.cloud.stop if stops else self.cloud.destroy)(machine)

    @precondition(lambda self: self.is_open)
    @rule()
    def settle(self):
        def is_settled():
            real = {each.private_address for each in self.workers() if each.state == "running"}
            believed = {vm.internal_ip for vm in self.cluster.workers.values()}
            return believed == real and len(self.workers()) == len(real) == self.wanted

        # A VM that dies before any listing shows it is given time to appear.
        until(is_settled, 150)

    @precondition(lambda self: self.steps > 6)
    @rule()
    def close(self):
        # Three refusals in a row are a leak by design, and have a test of their own.
        for refusal in [f for f in self.cloud.faults if f.kind == "denied" and not f.fired][2:]:
            refusal.times = 0
        self.cluster.close()
        self.is_open = False
        assert self.cloud.vms == self.neighbours
        assert list(self.cloud.other_left()) == self.theirs

    @invariant()
    def no_vm_is_doubled_and_the_neighbour_runs(self):
        self.steps += 1
        made = len(self.cloud.machines) - self.first
        assert made <= sum(event.stage == "requested" for event in self.cluster.history)
        assert {each.state for each in self.neighbours} == {"running"}

    def teardown(self):
        try:
            self.close()
        finally:
            self.cloud.faults.clear()
            self.cloud.listing_lag = 0


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stories", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_any_story_leaves_nothing(cloud, launch, stories):
    with launch(cloud, n_workers=2, wait_for_workers=False) as neighbour:
        until(lambda: len(cloud.vms) == 3)
        neighbours = cloud.vms
        run_state_machine_as_test(
            seed(stories)(lambda: Story(cloud, launch, neighbours)),
            settings=settings(
                max_examples=stories,
                stateful_step_count=14,
                deadline=None,
                database=None,
                phases=[Phase.generate],  # each attempt to shrink would start a scheduler
                suppress_health_check=list(HealthCheck),
            ),
        )
        assert "starting the scheduler" in neighbour.get_logs()["Scheduler"]
    assert_nothing_left(cloud)
