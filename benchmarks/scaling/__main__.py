"""Start and delete clusters of 10, 100 and 1,000 workers, beside dask-cloudprovider.

Each case has a test cloud of its own, with the documented rate limits. The scheduler is real, and
the workers are records.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import processes, tables
from benchmarks.scaling import results
from benchmarks.scaling.case import Case, run
from benchmarks.scaling.libraries import LIBRARIES
from tests.clouds import KINDS


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    add("--clouds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--workers", nargs="+", type=int, default=[10, 100, 1000])
    add("--latency", type=float, default=Case.latency, help="seconds a call")
    add("--boot", type=float, default=Case.boot_seconds, help="seconds a boot")
    add("--start-deadline", type=float, default=Case.start_deadline, help="seconds")
    add("--close-deadline", type=float, default=Case.close_deadline, help="seconds")
    add("--stagger", type=float, default=12, help="the most seconds from one case to the next")
    add("--by-operation", action="store_true", help="also list the requests")
    return parser.parse_args()


def run_side_by_side(cases, stagger):
    """A case is busy when it begins and when its scheduler boots, and mostly waits in between."""
    futures = []
    with ThreadPoolExecutor(len(cases)) as pool:
        for case in cases:
            deadline = time.monotonic() + stagger
            while futures and not futures[-1].done() and time.monotonic() < deadline:
                time.sleep(0.1)
            print(f"starting: {case.library}, {case.cloud}, {case.workers}", file=sys.stderr)
            futures.append(pool.submit(processes.apart, run, case))
    for case, future in zip(cases, futures, strict=True):
        if future.exception():
            print(f"{case} was not measured: {future.exception()}", file=sys.stderr)
    return [future.result() for future in futures if not future.exception()]


def main():
    given = parse_arguments()
    timings = given.latency, given.boot, given.start_deadline, given.close_deadline
    # The peer's largest cases can keep a core busy for minutes, so they come last.
    cases = [
        Case(library, cloud, workers, *timings)
        for library in LIBRARIES
        if library in given.libraries
        for workers in sorted(given.workers)
        for cloud in given.clouds
        if cloud in LIBRARIES[library].kinds
    ]
    for library in given.libraries:
        LIBRARIES[library].install()
    with processes.offline():
        measured = run_side_by_side(cases, given.stagger)
    if measured:
        results.show(measured, given.by_operation)
    print(f"\nThe floor is {cases[0].floor:g} s.")
    tables.hardware()
    return int(len(measured) < len(cases))


if __name__ == "__main__":
    sys.exit(main())
