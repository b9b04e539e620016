"""A user's script. It saves what it sees of a cluster, and dies without closing it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from distributed import Client

import dask_vmprovider


def pandas_version():
    import pandas

    return pandas.__version__


def total():
    import beside
    import ledger
    import pandas

    return int(pandas.Series(beside.AMOUNTS).sum() * ledger.RATE)


def version(name):
    import importlib.metadata

    return importlib.metadata.version(name)


def read(path):
    return Path(path).read_text()


def getenv(name):
    return os.environ.get(name)


def shell(script):
    return subprocess.check_output(["sh", "-ec", script], text=True)


def spill(text):
    """Have Dask spill some megabytes of this text, and say where to."""
    from distributed import get_worker

    worker = get_worker()
    worker.data["spilled"] = text.encode() * 500_000
    while "spilled" in worker.data.fast:
        worker.data.evict()
    return worker.local_directory


def open_files():
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def main(cluster_class, options, tasks, last_words):
    cluster = getattr(dask_vmprovider, cluster_class)(**options)
    client = Client(cluster, timeout=60)
    seen = {"versions": client.get_versions(check=True)}
    for key, (place, function, *arguments) in tasks.items():
        if place == "scheduler":
            seen[key] = client.run_on_scheduler(globals()[function], *arguments)
        else:
            seen[key] = client.submit(globals()[function], *arguments).result()
    Path("seen.json").write_text(json.dumps(seen))
    if last_words:
        client.submit(shell, last_words).result()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
