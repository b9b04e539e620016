"""Writes the samples in ``v1/``, by running the first release against the test clouds.

    python -m tests.compat.capture

They stand for what users already have, so a failing test is no reason to write them again.
"""

import json
import os
import re
import sys
import tempfile
import threading
from pathlib import Path

from tests.clouds import isolation, make_cloud
from tests.compat.released import KINDS, ROOT, Release
from tests.kit import LARGE_TYPE, MACHINE_OPTION

SAMPLES = Path(__file__).with_name("v1")

STORY = """
import distributed
from dask_vmprovider import Manager
from dask_vmprovider.hub_client import HubClient

orders, call = {}, HubClient.call

def listen(hub, path, message, *args, **kwargs):
    reply = call(hub, path, message, *args, **kwargs)
    for order in (*message["orders"], *reply["orders"]) if path == "/poll" else ():
        orders.setdefault(order["verb"], order)
    return reply

HubClient.call = listen

def say(name, content=None):
    print(json.dumps([name, content]))
    input()

def until(condition):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value

def board():
    message = dict(name="reader", is_client=False, wants_lease=False, term=None, cursor=None)
    return cluster._deployment.line.hub.call("/poll", {**message, "orders": []})["board"]

def has(entries, kind, field):
    return any(entry[field] for key, entry in entries.items() if key.startswith(kind))

def full_board():
    entries = board()
    wanted = [("pool/", "policy"), ("pool/", "obstacle"), ("claim/", "launch")]
    wanted.append(("claim/", "draining_since"))
    return entries["errors"] and all(has(entries, *each) for each in wanted) and entries

cluster = Cluster(name="sample", n_workers=2, max_cost=1000, **options)
manager = Manager(kind)
cluster.pause()
cluster.resume()
cluster.add_worker_group("large", **large)
cluster.adapt(group="large", minimum=1, maximum=3)
until(lambda: has(board(), "pool/", "obstacle"))
with cluster.get_client() as client:
    client.gather(client.map(abs, range(10)))
    distributed.wait(client.submit(int, "ten", key="parse-0"))
    gate = distributed.Event("gate")
    address, worker = next(iter(client.scheduler_info()["workers"].items()))
    task = client.submit(gate.wait, workers=[address], allow_other_workers=True)
    until(lambda: any(client.call_stack().values()))
    cluster.scale_down([worker["name"]])
    say("hold launches")
    cluster.add_worker_group("extra", 1)
    say("board", until(full_board))
    gate.set()
    task.result()
cluster.scale(0, group="large")
cluster.scale(0, group="extra")
until(lambda: len(cluster.workers) == 1)
manager.update("sample", spot=True)
cluster.sync()
cluster.report()
record = cluster._deployment.record.path
cluster.detach()
say("record-live", json.loads(record.read_text()))
live = record.read_text()

cluster = Class.from_name("sample", progress="none")
if options:
    cluster.submit_script("rattler.py", shutdown=True)
    until(lambda: board() and "wind_down" in orders)
    say("orders", orders)
cluster.shutdown()
say("record-ended", json.loads(record.read_text()))
say("report-ended", manager.report("sample").to_dict())
record.write_text(live)
say("report-live", manager.report("sample").to_dict())
"""


def capture(release, cloud):
    """Yields the name and the content of each sample."""
    flowing = threading.Event()
    flowing.set()
    cloud.before_call = lambda call: cloud.verbs.get(call.operation) != "launch" or flowing.wait()
    cloud.capacity[(LARGE_TYPE[cloud.kind],)] = 0
    large = {MACHINE_OPTION[cloud.kind]: LARGE_TYPE[cloud.kind]}
    # Only where another process leads do orders travel through the hub.
    options = {"detached": True, **cloud.controller_options()} if cloud.kind == "gce" else {}
    with release.script(cloud, STORY, kind=cloud.kind, large=large, options=options) as story:
        for name, content in map(json.loads, story.stdout):
            if name == "hold launches":
                flowing.clear()
            else:
                flowing.set()
                yield name, content
            print(file=story.stdin, flush=True)
        assert story.wait() == 0


def without_keys_and_paths(text):
    text = re.sub(r'"-----BEGIN ([A-Z ]+)-----[^"]*"', r'"dummy \1"', text)
    for place in (str(ROOT), sys.prefix, sys.base_prefix, tempfile.gettempdir()):
        text = text.replace(place, "/dummy")
    return text


def main():
    isolation.install_guard()
    with tempfile.TemporaryDirectory() as folder:
        environ = isolation.isolated(os.environ, folder)
        os.environ.clear()
        os.environ.update(environ, LOGNAME="someone", DASK_VM_HOME=f"{folder}/state")
        release = Release(Path(folder, "release"))
        for kind in KINDS:
            with make_cloud(kind) as cloud:
                cloud.kind = kind
                os.environ.update(cloud.environ())
                for name, content in capture(release, cloud):
                    path = SAMPLES / ("orders.json" if name == "orders" else f"{kind}-{name}.json")
                    path.write_text(without_keys_and_paths(json.dumps(content, indent=1)) + "\n")
        assert isolation.breaches(folder) == []


if __name__ == "__main__":
    main()
