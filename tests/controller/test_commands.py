"""A command is applied wholly or not at all, and at most once."""

import pytest

from dask_vmprovider.controller import outbox
from dask_vmprovider.controller.state import ClusterState, GroupSpec, GroupState
from dask_vmprovider.model import ClusterIdentity, Group, Shape


@pytest.fixture
def state():
    state = ClusterState(ClusterIdentity("id", "name", "owner"))
    state.groups["worker"] = GroupState(GroupSpec(Group("worker", Shape(("medium",)))))
    carry_out(state, "first", "scale", group="worker", size=2, force=False)
    return state


def carry_out(state, command_id, verb, **arguments):
    outbox.carry_out(state, {"id": command_id, "verb": verb, "arguments": arguments})
    return state.results[command_id].error


@pytest.mark.parametrize(
    ("verb", "arguments", "words"),
    [
        ("scale", {"group": "worker", "size": 5, "gently": True}, "does not know scale"),
        ("hibernate", {}, "does not know hibernate"),
        ("scale", {"group": "worker"}, "makes no sense"),
        ("scale", {"group": "wroker", "size": 5}, "Did you mean 'worker'"),
        ("scale", {"group": "worker", "size": 10**9}, "10000"),
        ("adapt", {"group": "worker", "policy": {"minimum": 10**9}}, "10000"),
        ("adapt", {"group": "worker", "policy": 7}, "makes no sense"),
    ],
)
def test_a_bad_command_is_refused_and_changes_nothing(state, verb, arguments, words):
    assert words in str(carry_out(state, "bad", verb, **arguments))
    group = state.groups["worker"]
    assert (group.target, group.policy, len(group.claims)) == (2, None, 2)


def test_a_command_that_comes_again_is_not_applied_again(state):
    assert carry_out(state, "second", "scale", group="worker", size=3) is None
    assert carry_out(state, "first", "scale", group="worker", size=2) is None
    assert state.groups["worker"].target == 3


def test_a_paused_cluster_takes_only_a_resume(state):
    assert carry_out(state, "pause", "pause") is None
    assert "resume()" in str(carry_out(state, "early", "scale", group="worker", size=3))
    assert carry_out(state, "resume", "resume", since=0) is None
    assert carry_out(state, "late", "scale", group="worker", size=3) is None
