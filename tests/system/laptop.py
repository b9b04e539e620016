"""A user's day on a laptop that reaches no VM directly. It prints what it sees, as JSON lines."""

import hashlib
import json
import logging
import random
import socket
import sys
import time
import urllib.request
from concurrent.futures import CancelledError

import dask.array
from distributed import Client
from distributed.comm import CommClosedError

import dask_vmprovider

PARTS, PART_BYTES = 10, 50_000_000


def say(**facts):
    print(json.dumps(facts), flush=True)


def part(seed):
    return random.Random(seed).randbytes(PART_BYTES)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def dashboard(cluster):
    with urllib.request.urlopen(cluster.dashboard_link, timeout=120) as reply:
        return b"Bokeh.embed" in reply.read()


def main(cluster_class, options, idle):
    logging.basicConfig()
    logging.getLogger("dask_vmprovider").setLevel(logging.DEBUG)
    with getattr(dask_vmprovider, cluster_class)(**options) as cluster, Client(cluster) as client:
        with socket.socket() as probe:
            host = cluster.scheduler.external_ip or cluster.scheduler.internal_ip
            say(is_direct=not probe.connect_ex((host, cluster.options.hub_port)))
        say(total=float(dask.array.ones((2000, 2000), chunks=500).sum().compute()))
        say(dashboard=dashboard(cluster))
        say(long_call=len(client.run(time.sleep, idle)))

        futures = client.map(part, range(PARTS))
        digests = client.gather(client.map(digest, futures))
        say(gathering=True)
        try:
            say(gathered=list(map(digest, client.gather(futures))) == digests)
        except (CommClosedError, CancelledError) as error:
            say(gathered=type(error).__name__)
        sys.stdin.readline()  # the gateway is back

        deadline = time.monotonic() + 60
        while client.status != "running" and time.monotonic() < deadline:
            time.sleep(0.1)
        say(total_after=client.submit(sum, [1, 2]).result(), dashboard_after=dashboard(cluster))
        cluster.scale(3)
        cluster.wait_for_workers(3)
        say(workers=len(cluster.scheduler_info["workers"]))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
