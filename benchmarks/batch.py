"""Trivial commands as a batch: against GNU parallel, and with ten times the inputs."""

import argparse
import os
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks import processes, tables

MOST, MOST_GROWTH, MOST_MEGABYTES = 1.5, 10, 300
COMMAND = ["/bin/echo", "{}"]


def parallel(count, keeps_results):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--results", folder, "--joblog", f"{folder}/log"] if keeps_results else []
        lines = "".join(f"{number}\n" for number in range(count))
        began = time.perf_counter()
        command = ["parallel", f"--jobs={os.cpu_count()}", *flags, *COMMAND]
        subprocess.run(command, input=lines, text=True, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began


def batch(count):
    """Seconds from the start of the job until the last result is on the client, and memory."""
    from dask_vmprovider import Manager

    peaks, is_over = {}, threading.Event()

    def watch_memory():
        while not is_over.wait(2):
            for process in psutil.Process().children(recursive=True):
                try:
                    peaks[process.pid] = processes.peak_megabytes(process.pid)
                except (OSError, TypeError):  # it has gone
                    continue

    threading.Thread(target=watch_memory, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        options = {"results": folder, "n_workers": 1, "bootstrap": False}
        manager, called = Manager("local"), time.time()
        status = manager.run_batch(COMMAND, range(count), **options)
        is_over.set()
        assert status.ok
        saved = [path.stat().st_mtime for path in Path(folder).glob("*/status.json")]
        assert len(saved) == count
    changes = manager.history(status.name)
    joined = max(change.time for change in changes if change.state == "joined")
    return {
        "seconds": max(saved) - joined,
        "start": joined - called,
        "client": processes.peak_megabytes(os.getpid()),
        "cluster": max(peaks.values()),
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    parser.add_argument("--inputs", type=int, default=10_000)
    parser.add_argument("--no-growth", action="store_true", help="Skip the run with 10x inputs.")
    arguments = parser.parse_args()
    count = arguments.inputs
    if not shutil.which("parallel"):
        parser.error("GNU parallel is not installed")
    with processes.offline():
        plain, keeping = parallel(count, False), parallel(count, True)
        counts = [count] if arguments.no_growth else [count, 10 * count]
        runs = {each: processes.apart(batch, each) for each in counts}
    rows = [
        {"tool": name, "inputs": f"{count:,}", "time": f"{seconds:.1f} s"}
        | dict.fromkeys(("before the start ended", "client", "largest VM process"), "")
        for name, seconds in (("`parallel`", plain), ("`parallel --results --joblog`", keeping))
    ]
    rows += [
        {
            "tool": "`run_batch`",
            "inputs": f"{each:,}",
            "time": f"{run['seconds']:.1f} s",
            "before the start ended": f"{run['start']:.1f} s",
            "client": f"{run['client']:.0f} MB",
            "largest VM process": f"{run['cluster']:.0f} MB",
        }
        for each, run in runs.items()
    ]
    tables.table("Trivial commands", rows)
    small, large = runs[count], runs[counts[-1]]
    ratio = small["seconds"] / plain
    targets = [(f"at most {MOST}x plain `parallel`", f"{ratio:.2f}x", ratio <= MOST)]
    for key in () if arguments.no_growth else ("seconds", "client", "cluster"):
        growth = large[key] / small[key]
        targets.append((f"{key}: at most {MOST_GROWTH}x", f"{growth:.1f}x", growth <= MOST_GROWTH))
    peak = large["client"]
    targets.append((f"client under {MOST_MEGABYTES} MB", f"{peak:.0f} MB", peak < MOST_MEGABYTES))
    tables.verdicts(targets)
    tables.hardware()


if __name__ == "__main__":
    main()
