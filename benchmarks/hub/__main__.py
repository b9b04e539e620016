"""A real hub serves many agents that pull and report at once, and streams a large file."""

import argparse
import contextlib
import os
import statistics
import tempfile

from benchmarks import processes, tables
from benchmarks.hub.rig import Rig
from tests import kit
from tests.clouds import make_cloud
from tests.compat import released

SMALL_MEGABYTES = 1
PULLERS = (1, 8, 40)
"""The hub sends 32 files at a time, so the last also queue."""


@contextlib.contextmanager
def fresh_hub(workers, release=None):
    with make_cloud("gce", guests="scheduler") as cloud:
        os.environ.update(cloud.environ())
        options, cloud.kind = {"n_workers": workers, "wait_for_workers": False}, "gce"
        if release:
            release.run(cloud, "Cluster(name='first', **options).detach()", options=options)
            cluster = kit.cluster_class(cloud).from_name("first", progress="none")
        else:
            cluster = kit.cluster_class(cloud)(**options, **kit.CHEAP)
        try:
            yield Rig(cloud, cluster)
        finally:
            cluster.shutdown()


def crowd(count, release=None):
    """The hub's processor time, and a row of the table."""
    with fresh_hub(count, release) as rig:
        digest = rig.send_blob(SMALL_MEGABYTES)
        memory, used = rig.peak_megabytes, rig.processor_seconds
        outcomes = rig.boot(count, digest)
        reports = [seconds for outcome in outcomes for seconds in outcome.report_seconds]
        used = rig.processor_seconds - used
        return used, {
            "hub": released.COMMIT if release else "this checkout",
            "agents": f"{count:,}",
            "last one done": f"{max(outcome.seconds for outcome in outcomes):.1f} s",
            "retries": sum(outcome.retries for outcome in outcomes),
            "median report": f"{statistics.median(reports) * 1000:,.0f} ms",
            "slowest report": f"{max(reports) * 1000:,.0f} ms",
            "hub's processor": f"{used:.1f} s",
            "hub's peak memory": f"{memory:.0f} MB before, {rig.peak_megabytes:.0f} MB after",
            "heard by the client": f"{len(rig.heard()):,}",
        }


def streaming(sizes):
    """A fresh hub for each size, since a peak never comes down."""
    for megabytes in sizes:
        with fresh_hub(max(PULLERS)) as rig:
            row = {"file": f"{megabytes} MB", "at first": f"{rig.peak_megabytes:.1f} MB"}
            digest = rig.send_blob(megabytes)
            row["pushed"] = f"{rig.peak_megabytes:.1f} MB"
            for count in PULLERS:
                rig.boot(count, digest)
                row[f"pulled by {count}"] = f"{rig.peak_megabytes:.1f} MB"
        yield row


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hub", description=__doc__)
    parser.add_argument("--agents", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[SMALL_MEGABYTES, 200])
    parser.add_argument("--rounds", type=int, default=3, help="of the largest crowd")
    given = parser.parse_args()
    with processes.offline(), tempfile.TemporaryDirectory() as folder:
        *smaller, largest = given.agents
        runs, release = [crowd(count) for count in smaller], released.Release(folder)
        pairs = [(crowd(largest), crowd(largest, release)) for _ in range(given.rounds)]
        ratios = [ours[0] / theirs[0] for ours, theirs in pairs]
        ratio = statistics.median_high(ratios)
        runs += pairs[ratios.index(ratio)]
        tables.table("Agents at once, in the median round", [row for _, row in runs])
        print("\nThe ratio in each round:", ", ".join(f"{each:.2f}x" for each in ratios))
        target = f"at most a third of the processor time of {released.COMMIT}"
        tables.verdicts([(target, f"{ratio:.2f}x", ratio <= 1 / 3)])
        tables.table("The hub's peak memory", list(streaming(given.megabytes)))
    tables.hardware()


if __name__ == "__main__":
    main()
