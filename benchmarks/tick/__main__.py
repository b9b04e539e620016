"""The processor time of a controller's tick, with its poll of the hub, by the number of claims."""

import argparse
import statistics

from benchmarks import processes, tables
from benchmarks.tick.phases import PHASES, TICKS, ticks

MOST_A_CLAIM = 1.5
"""How much dearer a claim may be in the large cluster, which outgrows the processor's caches."""


def milliseconds(costs):
    sides = zip(*costs, strict=True)
    return " + ".join(f"{statistics.median(side) * 1000:.0f}" for side in sides) + " ms"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tick", description=__doc__)
    parser.add_argument("--claims", nargs=2, type=int, default=[1000, 10000])
    few, many = sorted(parser.parse_args().claims)
    pairs = {name: [] for name in PHASES}
    with processes.offline():
        # Apart, so that each collects its own garbage. In turns, so that load hits both alike.
        clusters = [processes.stepwise_apart(ticks, claims) for claims in (few, many)]
        for (name, small), (_, large) in zip(*clusters, strict=True):
            pairs[name].append((small, large))
    ratios = {
        name: statistics.median(sum(large) / sum(small) for small, large in each)
        for name, each in pairs.items()
    }
    rows = [
        {
            "controller + hub": name,
            f"{few:,} claims": milliseconds(small for small, _ in each),
            f"{many:,} claims": milliseconds(large for _, large in each),
            "ratio": f"{ratios[name]:.1f}x",
        }
        for name, each in pairs.items()
    ]
    tables.table(f"A tick's processor time, median of {TICKS}", rows)
    worst, most = max(ratios.values()), MOST_A_CLAIM * many / few
    target = f"linear: at most {most:g}x for {many / few:g}x the claims"
    tables.verdicts([(target, f"{worst:.1f}x", worst <= most)])
    tables.hardware()


if __name__ == "__main__":
    main()
