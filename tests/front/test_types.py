"""What a user's type checker and editor see."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    "has_script('a')": "bool",
    "script_output('a', follow=True, timeout='1 hour')": "int | None",
    "dashboard('a', port=8787)": "Tunnel",
    "ssh_command('a')": "list[str]",
    "export('a')": "str",
    "adopt('a', 'secret')": "Summary",
    "plan(n_workers=2)": "Plan",
    "diagnose()": "list[Finding]",
    "reap(dry_run=True)": "list[VM | Resource]",
    "site()": "Site",
}

# Under --strict, a "type: ignore" on a line that has no such error is itself an error.
PROGRAM = """
from collections.abc import Coroutine
from typing import Any, Literal, assert_type

from dask_vmprovider import Manager
from dask_vmprovider.abilities import Finding
from dask_vmprovider.manage import LogStream, Tunnel
from dask_vmprovider.manage.views import Details, Elsewhere, Node, Page, Preempted, StartedScript
from dask_vmprovider.manage.views import Summary, Utilization
from dask_vmprovider.model import VM, Resource
from dask_vmprovider.provider import Site
from dask_vmprovider.session.groups import Plan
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

METHODS = [name for name in vars(Manager) if not name.startswith("_")]


def test_a_managers_results_have_their_types(tmp_path):
    assert {call.partition("(")[0] for call in RESULTS} == set(METHODS)
    program = tmp_path / "program.py"
    checks = (
        f"assert_type(blocking.{call}, {kind})\n"
        f"_{n} = assert_type(awaiting.{call}, Coroutine[Any, Any, {kind}])\n"
        for n, (call, kind) in enumerate(RESULTS.items())
    )
    program.write_text(PROGRAM + "".join(checks))
    # From the root, to share the settings and the cache of "make lint".
    command = [sys.executable, "-m", "mypy", "--strict", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", METHODS)
def test_a_managers_method_documents_its_parameters_and_its_result(name):
    method = getattr(Manager, name)
    signature, text = inspect.signature(method), inspect.getdoc(method)
    section = text.partition("Parameters\n----------\n")[2].partition("\n\n")[0]
    assert re.findall(r"^\**(\w+)$", section, re.MULTILINE) == list(signature.parameters)[1:]
    assert ("Returns\n-------\n" in text) == (signature.return_annotation != "None")
