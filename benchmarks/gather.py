"""``gather`` through a real Squid, beside the direct route to the same cluster.

    python -m benchmarks.gather [--rounds N] [--megabytes N]

It needs root, for a network namespace and port 443, and Squid.
"""

import argparse
import contextlib
import math
import os
import random
import statistics
import tempfile
import time

from distributed import Client

from benchmarks import tables
from dask_vmprovider import EC2Cluster
from tests.clouds import isolation, make_cloud
from tests.clouds.system import network
from tests.kit import CHEAP
from tests.system.company import Squid

PARTS = 10
LINKS = {"1 Gbit/s": 1e9 / 8, "unlimited": math.inf}


def seconds_to_gather(client, megabytes):
    size = megabytes * 1_000_000 // PARTS
    futures = client.map(lambda seed: random.Random(seed).randbytes(size), range(PARTS), pure=False)
    client.gather(client.map(len, futures))
    began = time.monotonic()
    assert sum(map(len, client.gather(futures))) == size * PARTS
    return time.monotonic() - began


def compare(link, clients, rounds, megabytes):
    times = [[seconds_to_gather(each, megabytes) for each in clients] for _ in range(rounds)]
    direct, proxied = (megabytes / statistics.median(each) for each in zip(*times, strict=True))
    ratio = statistics.median(one / other for one, other in times)
    speeds = {"direct": f"{direct:.0f} MB/s", "through Squid": f"{proxied:.0f} MB/s"}
    return {"link": link, **speeds, "ratio": f"{ratio:.2f}x"}


def main(rounds, megabytes):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(isolation.isolated(os.environ, folder))
        isolation.install_guard()
        stack.enter_context(network.namespace())
        cloud = stack.enter_context(make_cloud("ec2"))
        os.environ.update(cloud.environ())
        squid = stack.enter_context(contextlib.closing(Squid("127.0.0.1")))
        direct = stack.enter_context(EC2Cluster(**CHEAP, n_workers=1, hub_port=443, proxy=False))
        proxied = EC2Cluster.from_name(direct.name, progress="none", **squid.options)
        clusters = direct, stack.enter_context(proxied)
        clients = [stack.enter_context(Client(each, set_as_default=False)) for each in clusters]
        rows = []
        for link, rate in LINKS.items():
            cloud.scheduler_vm.guest.nat.rate = rate
            rows.append(compare(link, clients, rounds, megabytes))
    tables.table(f"Gathering {megabytes} MB", rows)
    tables.hardware()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=500)
    main(**vars(parser.parse_args()))
