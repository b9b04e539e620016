"""Histories: how Hypothesis draws one, and how one is played."""

import contextlib
import logging
import tempfile
import warnings
from pathlib import Path

from hypothesis import strategies as st

from tests.simulation.client import FAULTS
from tests.simulation.world import World

_MEMORY = Path("/dev/shm")
"""The hub waits for each write to reach its disk."""


def _step(name, *arguments):
    choices = (each if isinstance(each, st.SearchStrategy) else _of(each) for each in arguments)
    return st.tuples(st.just(name), *choices)


def _of(choices):
    return st.sampled_from(list(choices))


_WHO, _WHICH, _YES_OR_NO = range(3), range(4), (False, True)
_WEIGHTED = [
    (2, _step("wait", (0, 20, 100, 330))),
    (8, _step("scale", _WHO, range(1, 6))),
    (1, _step("scale", _WHO, range(4), _YES_OR_NO)),
    (1, _step("scale", _WHO, [1], [False], ["no such group"])),
    (1, _step("adapt", _WHO, range(1, 5))),
    (1, _step("release", _WHO, _WHICH, _YES_OR_NO)),
    (4, _step("attach", ["ATTACHED", "ATTACHED", "ATTACHED", "OBSERVER"])),
    (1, _step("detach", _WHO)),
    (1, _step("kill", _WHO)),
    (4, _step("sleep", _WHO, (10, 40, 80, 700), _YES_OR_NO)),
    (2, _step("scale_unheard", range(1, 6), (10, 30))),
    (2, _step("cut_off", _WHO, (10, 30, 70))),
    (3, _step("pause", _WHO)),
    (3, _step("resume", _WHO)),
    (3, _step("fault", ["poll"], [kind for kind in FAULTS if kind != "denied"], (1, 3))),
    (5, _step("fault", ["launch", "list_vms", "delete"], FAULTS, (1, 3))),
    (3, _step("fault", ["stop", "start", "relabel"], FAULTS, (1, 3), (0, 1))),
    (2, _step("limit_capacity", (0, 1, 2, None))),
    (1, _step("lag_listings", (0, 20, 60))),
    (1, _step("spoil_boots", ("hangs", "fails", "powers off"), (1, 4, 30))),
    (2, _step("preempt", _WHICH, (0, 20))),
    (1, _step("restart_hub")),
    (3, _step("work", (1, 4), (5, 50, 200))),
    (1, _step("block_scheduler", (10, 150))),
]
# Not one_of(), which drops repeats and with them the weights.
_STEPS = _of(step for weight, step in _WEIGHTED for _ in range(weight)).flatmap(lambda step: step)
_PAUSES = _of((0, 0.3, 0.5, 1, 1, 4, 12, 25))
_LAST_STEPS = _of([("wait", 0)] * 5 + [("close", 0), ("close", 1), ("lose_scheduler",)])

settings = st.fixed_dictionaries(
    {
        "n_workers": _of((1, 0, 2)),
        "power_off_deletes": _of(_YES_OR_NO),
        "spot": _of((False, False, False, True)),
        "max_hourly_cost": _of((None, None, 4 * World.price)),
        "max_cost": _of((None, None, None, 700)),
    }
)


def _history(steps, last, ending):
    spaced = (each for step, pause in steps for each in (step, ("wait", pause)))
    return [*spaced, last, ("wait", 1), (ending,)]


histories = st.builds(
    _history,
    st.lists(st.tuples(_STEPS, _PAUSES), min_size=12, max_size=30),
    _LAST_STEPS,
    _of(("converge", "converge", "converge", "abandon")),
)


def play(history, **settings):
    """Start a cluster and take the steps. Returns the world, or fails at the first breach."""
    with contextlib.ExitStack() as stack:
        parent = _MEMORY if _MEMORY.is_dir() else None
        home = stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
        world = World(Path(home), **settings)
        stack.enter_context(_crashes_as_breaches(world))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(world.shut_down)
        world.found()
        for name, *arguments in history:
            getattr(world, name)(*arguments)
            assert not world.checker.breaches, world.checker.breaches[0]
    return world


@contextlib.contextmanager
def _crashes_as_breaches(world):
    class Handler(logging.Handler):
        def emit(self, record):
            world.checker.require(not record.exc_info, self.format(record))

    logger, handler = logging.getLogger("dask_vmprovider"), Handler(logging.ERROR)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
