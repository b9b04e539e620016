"""What sync() of one changed line costs on four workers, against client.restart()."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import processes, tables

WORKERS = 4
MOST = 1.5
RATE = "__import__('pricing').rate"


def measure(rounds, module):
    from dask_vmprovider import LocalVMCluster

    def until_all_have(rate, change):
        began = time.perf_counter()
        change()
        client.wait_for_workers(WORKERS)
        assert list(client.run(eval, RATE, {}).values()) == [rate] * WORKERS
        return time.perf_counter() - began

    options = {"n_workers": WORKERS, "package_sync_only": "dask", "progress": "none"}
    with LocalVMCluster(**options) as cluster, cluster.get_client() as client:
        for rate in range(rounds + 1):
            restart = until_all_have(rate, client.restart)
            module.write_text(f"rate = {rate + 1}\n")
            yield restart, until_all_have(rate + 1, cluster.sync)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sync", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with processes.offline(), tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        module = Path(folder, "pricing.py")
        module.write_text("rate = 0\n")
        sys.path.insert(0, folder)
        __import__("pricing")
        # The first round shares the cores with the VMs' compiling of bytecode.
        runs = list(measure(rounds, module))[1:]
    restart, sync = map(statistics.median, zip(*runs, strict=True))
    ratio = sync / restart
    row = {"`client.restart()`": f"{restart:.1f} s", "`sync()`": f"{sync:.1f} s"}
    tables.table(f"Sync, median of {rounds}", [row | {"ratio": f"{ratio:.2f}x"}])
    tables.verdicts([(f"at most {MOST}x `client.restart()`", f"{ratio:.2f}x", ratio <= MOST)])
    tables.hardware()


if __name__ == "__main__":
    main()
