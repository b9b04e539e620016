"""The states of a cluster in which its ticks are timed. Each leads to the next."""

import tempfile
from pathlib import Path

from benchmarks.tick.rig import Rig
from dask_vmprovider.session.waits import joined_vms

TICKS = 9


def booting(rig):
    """Before each tick, another share of the VMs reports a new stage."""
    for number in range(TICKS):
        rig.advance(rig.vms[number::TICKS], "installing")
        yield rig.tick()


def at_rest(rig):
    rig.advance(rig.vms, "joined")
    rig.settle()
    if joined_vms(rig.control.snapshot()) != len(rig.vms):
        raise RuntimeError("the cluster has not come to rest")
    for _ in range(TICKS):
        yield rig.tick()


def listing(rig):
    """Each tick takes in one listing, and makes the next."""
    rig.tick(listing=True)
    for _ in range(TICKS):
        yield rig.tick(listing=True)


PHASES = {"booting": booting, "at rest": at_rest, "at rest, with a listing": listing}


def ticks(claims):
    """Each tick's phase, and its seconds for the controller and for the hub."""
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(claims, Path(folder))
        for name, phase in PHASES.items():
            for seconds in phase(rig):
                yield name, seconds
