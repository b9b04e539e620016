"""The pure decisions behind scaling and control, with time as an argument."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from dask_vmprovider.agent.hub.lease import Lease
from dask_vmprovider.agent.protocol import LEASE_SECONDS
from dask_vmprovider.controller import demand, plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.model import Offering
from dask_vmprovider.placement import offerings

quick = settings(derandomize=True, max_examples=100, database=None, deadline=None)


@quick
@given(st.lists(st.integers(0, 30), min_size=1, max_size=60))
def test_adaptive_follows_a_rise_at_once_and_a_fall_only_after_the_cool_down(wishes):
    damper, policy = demand.Damper(0, now=0), demand.Policy(minimum=1, maximum=20)
    for now, wish in enumerate(wishes):
        lately = max(wishes[max(0, now - 10) : now + 1])
        assert damper.settle(wish, policy, cool_down=10, now=now) == max(1, min(20, lately))


@quick
@given(st.sets(st.integers(0, 40)))
def test_every_claim_is_in_one_batch_of_consecutive_numbers(numbers):
    batches = [[c.number for c in run] for run in plan.runs(Claim("", "", n) for n in numbers)]
    assert [number for batch in batches for number in batch] == sorted(numbers)
    assert all(batch == list(range(batch[0], batch[-1] + 1)) for batch in batches)
    assert len(batches) == sum(number - 1 not in numbers for number in numbers)


def test_an_offering_that_ran_out_ranks_last_until_it_has_cooled_down():
    best, second = (Offering("a", name, "x86_64", 4, 1) for name in ("best", "second"))
    shortages = offerings.Shortages()
    shortages.ran_out(best, now=0)
    assert shortages.worth_trying([best, second], now=100) == [second]
    shortages.ran_out(second, now=100)
    assert shortages.worth_trying([best, second], now=103) == [best]
    shortages.ran_out(best, now=103)
    shortages.ran_out(second, now=103)
    assert shortages.worth_trying([best, second], now=103.5) == []
    assert shortages.worth_trying([best, second], now=104 + offerings.COOL_DOWN) == [best, second]


def test_one_controller_leads_at_a_time_and_a_replaced_one_writes_nothing(tmp_path):
    def visit(name, term, now, **board):
        message = {
            "name": name,
            "term": term,
            "wants_lease": True,
            "board": board,
            "run": name,
            "sequence": next(polls),
        }
        return lease.visit({**message, "orders": [], "carried_out": []}, None, now)

    lease, polls = Lease(tmp_path / "board"), itertools.count()
    assert visit("founder", 0, now=0, size=1)["accepted"]
    assert visit("visitor", None, now=1)["term"] is None

    later = 2 + LEASE_SECONDS
    taken = visit("visitor", None, now=later)
    assert (taken["term"], taken["board"]) == (1, {"size": 1})
    assert visit("visitor", 1, now=later, size=2)["accepted"]
    woken = visit("founder", 0, now=later + 1, size=9)
    assert (woken["accepted"], woken["term"], woken["board"]) == (False, None, {"size": 2})

    with (tmp_path / "board").open("a") as journal:
        journal.write('\n[7, {}, {"si')
    lease = Lease(tmp_path / "board")
    rebooted = visit("founder", 0, now=0, size=9)
    assert (rebooted["accepted"], rebooted["board"]) == (False, {"size": 2})
