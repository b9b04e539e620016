"""A user's computer: a project, and a small virtual environment to run it in."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.clouds import KINDS
from tests.kit import CLASSES
from tests.system import packages

CHECKOUT = Path(__file__).parents[2]
CLUSTER_CLASSES = {kind: CLASSES[kind] for kind in KINDS}


class User:
    def __init__(self, folder):
        self.project = shutil.copytree(Path(__file__).parent / "project", folder / "project")
        self.python = folder / "venv" / "bin" / "python"
        packages.uv("venv", "--python", sys.executable, folder / "venv")
        editable = ["--editable", f"{CHECKOUT}[azure]", "--editable", self.project / "library"]
        packages.install("--python", self.python, "pandas", *editable)

    def run_and_die(self, cloud, options, tasks, last_words=None):
        """Start a cluster, and return the results of ``tasks``: place, function and arguments.

        A worker then runs the shell script ``last_words``, and the client is killed.
        """
        job = {"cluster_class": CLUSTER_CLASSES[cloud.kind], "options": options, "tasks": tasks}
        command = [self.python, "script.py", json.dumps({**job, "last_words": last_words})]
        assert subprocess.run(command, cwd=self.project).returncode == -signal.SIGKILL
        return json.loads((self.project / "seen.json").read_text())

    def bake(self, cloud, name, **options):
        flags = [
            f"--option={key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in options.items()
        ]
        command = [self.python, "-m", "dask_vmprovider.cli", "bake", name, "--cloud", cloud.kind]
        return json.loads(subprocess.check_output([*command, *flags, "--json"], cwd=self.project))

    def get_cloud_init(self, cloud, **options):
        name = CLUSTER_CLASSES[cloud.kind]
        code = f"from dask_vmprovider import {name}; print({name}.get_cloud_init(**{options!r}))"
        return subprocess.check_output([self.python, "-c", code], cwd=self.project, text=True)
