"""From power-on to the first result under QEMU, beside the first release on the same image.

It needs what ``make test-full`` needs. Each side has a client of its own, with pandas, and starts a
scheduler and one worker with no option but longer timeouts.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import processes, tables
from tests.clouds import make_cloud
from tests.clouds.system import image, index
from tests.compat import released
from tests.system import packages

THIS = "this checkout"
MOST = 0.7
_SCRIPT = """
import json, sys, time
import pandas
from dask_vmprovider import EC2Cluster

patience = dict.fromkeys(["boot_timeout", "start_timeout"], "30 minutes")
with EC2Cluster(n_workers=1, **patience) as cluster, cluster.get_client() as client:
    assert client.submit(pandas.Series.sum, pandas.Series([1, 2])).result() == 3
    seen = {"result": time.time()}
    seen |= {str(stage): at for at, vm, stage, _ in cluster.history if "-worker-" in vm}
json.dump(seen, open(sys.argv[1], "w"))
"""
_STAGES = {
    "boot": "installing",
    "install": "starting",
    "start and join": "joined",
    "first task": "result",
}
"""By what ends each."""


def client_for(source, folder):
    python = folder / "bin" / "python"
    packages.uv("venv", "--python", sys.executable, folder)
    packages.install("--compile-bytecode", "--python", python, "pandas", source)
    return python


def follow_consoles(cloud, client):
    shown = collections.Counter()
    while client.poll() is None:
        for machine in list(cloud.machines):
            for line in cloud.console(machine).split("\n")[shown[machine] : -1]:
                age = time.time() - cloud.machines[0].created
                print(f"{age:6.1f} {machine.group:9} {line}", file=sys.stderr)
                shown[machine] += 1
        time.sleep(0.2)


def measure(python, folder, show_consoles):
    result = folder / "result.json"
    with make_cloud("ec2", guests="system") as cloud:
        environ = os.environ | cloud.environ()
        with subprocess.Popen([python, "-c", _SCRIPT, result], cwd=folder, env=environ) as client:
            if show_consoles:
                follow_consoles(cloud, client)
        if client.returncode:
            sys.exit(client.returncode)
        last = powered_on = min(machine.created for machine in cloud.machines)
    seen, row = json.loads(result.read_text()), {}
    for stage, end in _STAGES.items():
        row[stage], last = seen[end] - last, seen[end]
    return row | {"in all": last - powered_on}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.boot", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only-this", action="store_true", help="leave out the first release")
    parser.add_argument("--consoles", action="store_true", help="print the guests' consoles")
    given = parser.parse_args()
    image.folder(), index.wheelhouse()  # they download, which is forbidden from here on
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clients = {THIS: client_for(released.ROOT, folder / "this")}
        if not given.only_this:
            released.extract(folder / "source")
            clients[released.COMMIT] = client_for(folder / "source", folder / "released")
        (folder / "work").mkdir()
        with processes.offline():
            runs = [
                {k: measure(each, folder / "work", given.consoles) for k, each in clients.items()}
                for _ in range(given.rounds)
            ]
    medians = {
        side: {key: statistics.median(run[side][key] for run in runs) for key in runs[0][side]}
        for side in clients
    }
    rows = [{"": side, **{k: f"{n:.0f} s" for k, n in r.items()}} for side, r in medians.items()]
    tables.table("From power-on to the first result", rows)
    if not given.only_this:
        ratio = medians[THIS]["in all"] / medians[released.COMMIT]["in all"]
        tables.verdicts([(f"at most {MOST}x {released.COMMIT}", f"{ratio:.2f}x", ratio <= MOST)])
    tables.hardware()


if __name__ == "__main__":
    main()
