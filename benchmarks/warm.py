"""How soon `dask-vm run` reaches its command on a warm VM, against the first time."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import processes, tables
from tests.clouds import KINDS, make_cloud

MOST = 0.1


def measure(kind, boot, rounds):
    program = [sys.executable, "-m", "dask_vmprovider.cli"]

    def until_command(number):
        Path("job.py").write_text(f"import time; print(time.time(), {number})")
        flags = ["--cloud", kind, "--name", "lab", "--keep-warm", "1h", "--progress", "none"]
        began = time.time()
        printed = subprocess.check_output([*program, "run", *flags, "--", "python", "job.py"])
        reached, ran = printed.split()
        assert int(ran) == number
        return float(reached) - began

    with make_cloud(kind, latency=0.1, boot_seconds=boot) as cloud:
        os.environ.update(cloud.environ())
        try:
            first = until_command(0)
            return first, [until_command(number + 1) for number in range(rounds)]
        finally:
            subprocess.run([*program, "down", "--cloud", kind, "lab"], capture_output=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm", description=__doc__)
    parser.add_argument("--boot", type=float, default=45, help="Seconds that a VM takes to boot.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with processes.offline(), tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runs = {kind: measure(kind, arguments.boot, arguments.rounds) for kind in KINDS}
    rows = [
        {
            "cloud": kind.upper(),
            "first run": f"{first:.1f} s",
            "second run": f"{later[0]:.1f} s",
            "ratio": f"{later[0] / first:.3f}",
            f"median of {len(later)} warm runs": f"{statistics.median(later):.1f} s",
        }
        for kind, (first, later) in runs.items()
    ]
    tables.table("Until the command runs", rows)
    worst = max(later[0] / first for first, later in runs.values())
    tables.verdicts([(f"at most {MOST} of the first run", f"{worst:.3f}", worst <= MOST)])
    tables.hardware()


if __name__ == "__main__":
    main()
