"""What importing one cloud costs, against importing distributed. Each in a new interpreter."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks import tables

BASELINE = "import distributed"
SDKS = {
    "aws": {"boto3", "botocore"},
    "azure": {"azure", "msal"},
    "gcp": {"google", "googleapiclient", "google_auth_httplib2", "httplib2"},
}
CLASSES = {"aws": "EC2Cluster", "azure": "AzureVMCluster", "gcp": "GCPCluster"}
MOST = 1.2

_PROGRAM = """
import sys, time
before = set(sys.modules)
wall, used = time.perf_counter(), time.thread_time()
{statement}
wall, used = time.perf_counter() - wall, time.thread_time() - used
modules = sorted(set(sys.modules) - before)
import json
print(json.dumps({{"wall": wall, "processor": used, "modules": modules}}))
"""


def statements(cloud):
    package = f"dask_vmprovider.{cloud}"
    return f"import {package}", f"from {package} import {CLASSES[cloud]}"


def measure(statement):
    command = [sys.executable, "-c", _PROGRAM.format(statement=statement)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def foreign(cloud, modules):
    """Those of the modules that are another cloud's: its SDK, or our code for it."""
    return [
        name
        for name in modules
        for other in SDKS.keys() - {cloud}
        if name.partition(".")[0] in SDKS[other] or name.startswith(f"dask_vmprovider.{other}")
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.imports", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    clouds = {BASELINE: None} | {each: cloud for cloud in SDKS for each in statements(cloud)}
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has bytecode, and a checkout may not. The first round makes it.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        # In turns, so that a change of load hits all alike.
        runs = [{each: measure(each) for each in clouds} for _ in range(rounds + 1)][1:]

    def median(statement, clock):
        return statistics.median(run[statement][clock] for run in runs)

    ratios = {each: median(each, "processor") / median(BASELINE, "processor") for each in clouds}
    loaded = {each: runs[0][each]["modules"] for each in clouds}
    strays = {each: len(foreign(cloud, loaded[each])) for each, cloud in clouds.items() if cloud}
    rows = [
        {
            "statement": f"`{each}`",
            "wall": f"{median(each, 'wall') * 1000:.0f} ms",
            "processor": f"{median(each, 'processor') * 1000:.0f} ms",
            "ratio": f"{ratios[each]:.2f}x",
            "modules": len(loaded[each]),
            "other clouds'": strays.get(each, ""),
        }
        for each in clouds
    ]
    tables.table(f"Imports, median of {rounds}", rows)
    worst, most_strays = max(ratios[each] for each in strays), max(strays.values())
    tables.verdicts(
        [
            (f"at most {MOST}x `{BASELINE}`", f"{worst:.2f}x", worst <= MOST),
            ("no module of other clouds'", most_strays, not most_strays),
        ]
    )
    tables.hardware()


if __name__ == "__main__":
    main()
