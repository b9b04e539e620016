"""What a user's type checker and editor see."""

import subprocess
import sys
from pathlib import Path

from dask_vmprovider import Manager

ROOT = Path(__file__).parents[2]

RESULTS = {
    "list(owner='me')": "Page",
    "get('a')": "Summary",
    "details('a')": "Details",
    "create('a', n_workers=2)": "Summary",
    "update('a', size=3)": "None",
    "delete('a')": "Summary",
    "pause('a')": "None",
    "resume('a')": "None",
    "nodes('a')": "list[Node]",
    "utilization('a')": "Utilization",
    "with_room(memory='1 GiB')": "list[Summary]",
    "cordon('a', 'worker-0')": "None",
    "uncordon('a', 'worker-0')": "None",
    "drain('a', 'worker-0', replace=True)": "None",
    "preempt('a')": "Preempted",
    "console_url('a')": "str | None",
    "history('a')": "list[Change]",
    "report('a')": "Report",
    "list_elsewhere()": "list[Elsewhere]",
    "logs('a', follow=True, nodes='worker-0', since='1 hour')": "LogStream",
    "run_script('a.py', ['-v'], adapt=(0, 4), spot=True)": "int",
    "start_script('a.py', keep_output='1 hour')": "StartedScript",
    "run_command(['ls'], pull='*.csv', keep_warm='1 hour')": "int",
    "start_command(['ls'])": "StartedScript",
    "notebook(port=8888)": "Notebook",
    "run_batch(['echo', '{}'], range(3), retries=1)": "BatchStatus",
    "start_batch(['echo', '{}'], 'list.txt')": "BatchStatus",
    "has_batch('a')": "bool",
    "batch_status('a')": "BatchStatus",
    "wait_batch('a', timeout='1 hour')": "BatchStatus",
    "batch_log('a')": "str",
    "has_script('a')": "bool",
    "script_output('a', follow=True, timeout='1 hour')": "int | None",
    "dashboard('a', port=8787)": "Tunnel",
    "ssh_command('a')": "list[str]",
    "export('a')": "str",
    "adopt('a', 'secret')": "Summary",
    "plan(n_workers=2)": "Plan",
    "diagnose()": "list[Finding]",
    "bake()": "Image",
    "images()": "list[Image]",
    "delete_image('a')": "Image",
    "smoke_test()": "SmokeTest | None",
    "reap(dry_run=True)": "list[VM | Resource]",
    "site()": "Site",
    "spend(since='30 days')": "Spend",
}

# Under --strict, a "type: ignore" on a line that has no such error is itself an error.
PROGRAM = """
from collections.abc import Coroutine
from typing import Any, Literal, assert_type

from dask_vmprovider import Manager
from dask_vmprovider.abilities import Finding, Image
from dask_vmprovider.manage import LogStream, Notebook, Tunnel
from dask_vmprovider.manage.views import Details, Elsewhere, Node, Page, Preempted, StartedScript
from dask_vmprovider.manage.views import BatchStatus, SmokeTest, Spend, Summary, Utilization
from dask_vmprovider.model import VM, Resource
from dask_vmprovider.provider import Site
from dask_vmprovider.session.planning import Plan
from dask_vmprovider.ui.report import Report
from dask_vmprovider.ui.report.model import Change

blocking = Manager("ec2", region="us-east-2")
awaiting = Manager("ec2", asynchronous=True)
blocking.get(3)  # type: ignore[arg-type]
blocking.update("a", workers=3)  # type: ignore[call-arg]
awaiting.pause("a")  # type: ignore[unused-coroutine]

async def annotated(plain: Manager, other: Manager[Literal[True]], flag: bool) -> None:
    assert_type(plain.get("a"), Summary)
    assert_type(await other.get("a"), Summary)
    assert_type(Manager("gce", flag).get("a"), Any)
    await annotated(blocking, awaiting, True)
    await annotated(awaiting, awaiting, True)  # type: ignore[arg-type]
"""

CLUSTER_RESULTS = {
    "scale(3, group='gpu')": "None",
    "scale_up(3)": "None",
    "scale_down(['a'])": "None",
    "add_worker_group('gpu', 2, worker_gpu=1)": "None",
    "wait_for_workers(3, timeout='30s')": "None",
    "close(timeout='30s')": "None",
    "shutdown('30s')": "None",
    "detach()": "None",
    "pause()": "None",
    "resume()": "None",
    "sync()": "None",
    "submit_script('a.py', ['-v'])": "Job",
    "get_logs(since='1 hour')": "Logs",
    "report()": "Report",
}

CLUSTER_PROGRAM = """
import asyncio
from collections.abc import Iterator
from pathlib import Path

from distributed import Client, Future
from distributed.utils import Logs

from dask_vmprovider import EC2Cluster, GCPCluster, VMInterface, function
from dask_vmprovider.cluster.adaptive import Adaptive
from dask_vmprovider.placement.cost import Cost
from dask_vmprovider.session.jobs import Job

assert_type(GCPCluster.plan(n_workers=2), Plan)
assert_type(GCPCluster.from_name("a"), GCPCluster)
assert_type(GCPCluster.reap(dry_run=True), list[VM | Resource])
with EC2Cluster(n_workers=2) as cluster:
    assert_type(cluster, EC2Cluster)
    assert_type(cluster.get_client(), Client)
    assert_type(cluster.name, str)
    assert_type(cluster.plan, set[str])
    assert_type(cluster.cost, Cost)
    assert_type(cluster.workers["a"], VMInterface)
    assert_type(cluster.adapt(maximum=3), Adaptive)
    assert_type(cluster.submit_script("a.py").wait(), int)
    assert_type(cluster.report().save("a.html"), Path)
    assert_type(cluster.sync(asyncio.sleep, 1), Any)
    cluster.scale("3")  # type: ignore[arg-type]
    cluster.report().safe("a.html")  # type: ignore[attr-defined]

@function(cloud="ec2")
def length(text: str) -> int:
    return len(text)

assert_type(length("a"), int)
assert_type(length.submit("a"), Future[int])
assert_type(length.map("ab"), Iterator[int])
length(3)  # type: ignore[arg-type]

async def asynchronously() -> None:
    async with EC2Cluster(asynchronous=True) as cluster:
        assert_type(cluster, EC2Cluster)
        await asyncio.create_task(cluster.wait_for_workers(1))
"""

METHODS = [name for name in dir(Manager) if not name.startswith("_")]


def test_results_have_their_types(tmp_path):
    assert {call.partition("(")[0] for call in RESULTS} == set(METHODS)
    program = tmp_path / "program.py"
    checks = (
        f"assert_type(blocking.{call}, {kind})\n"
        f"_{n} = assert_type(awaiting.{call}, Coroutine[Any, Any, {kind}])\n"
        for n, (call, kind) in enumerate(RESULTS.items())
    )
    awaited, blocking = "", ""
    for n, (call, kind) in enumerate(CLUSTER_RESULTS.items()):
        awaited += f"        assert_type(await cluster.{call}, {kind})\n"
        blocking += f"cluster.{call}\n" if kind == "None" else f"_c{n}: {kind} = cluster.{call}\n"
        blocking += f"cluster.{call}.absent  # type: ignore[attr-defined]\n"  # Any would have it
    program.write_text(PROGRAM + "".join(checks) + CLUSTER_PROGRAM + awaited + blocking)
    # From the root, to share the settings and the cache of "make lint".
    command = [sys.executable, "-m", "mypy", "--strict", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
