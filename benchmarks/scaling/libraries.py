"""The two libraries, and what each needs of the harness."""

import subprocess
import sys
import time
from importlib import metadata

import platformdirs
from uv import find_uv_bin

from tests import kit
from tests.clouds import KINDS

PEER = "dask-cloudprovider[aws,gcp]==2025.9.0"


class Ours:
    name = "dask-vmprovider"
    python = sys.executable
    kinds = KINDS

    def install(self):
        """It is this checkout."""

    def cluster(self, kind, cloud):
        """The class's module and name, and its options."""
        # Workers that are records never join.
        options = kit.CHEAP | {"wait_for_workers": False}
        return "dask_vmprovider", kit.CLASSES[kind], options

    def scheduler_command(self, cloud):
        """None: the test cloud runs our user-data."""


class Peer:
    """It has an environment of its own, since aiobotocore pins botocore."""

    name = "dask-cloudprovider"
    _prefix = platformdirs.user_cache_path("dask-vmprovider-benchmarks") / "peer"
    python = str(_prefix / "bin" / "python")
    kinds = ("ec2", "gce")
    """Its Azure class makes each VM, card and address with calls that the test cloud lacks."""

    def install(self):
        uv, dask = [find_uv_bin(), "--quiet"], f"distributed=={metadata.version('distributed')}"
        make = [*uv, "venv", "--allow-existing", "--python", sys.executable, self._prefix]
        fill = [*uv, "pip", "install", "--compile-bytecode", "--python", self.python, PEER, dask]
        for command in (make, fill):
            subprocess.run(command, check=True, timeout=600)

    def cluster(self, kind, cloud):
        # Its keys would make user-data too large for EC2, and its scheduler is ours to start.
        options = {"security": False}
        if kind == "gce":
            # Its default GPU counts are "", which raises TypeError.
            options |= {"projectid": cloud.project, "scheduler_ngpus": 0, "worker_ngpus": 0}
            return "benchmarks.scaling.peer_gcp", "GCPCluster", options
        # Making its default group raises TypeError.
        options["security_groups"] = list(cloud.network.groups)
        return "dask_cloudprovider.aws", "EC2Cluster", options

    def scheduler_command(self, cloud):
        """Its user-data runs Docker, so this stands in for it once the first VM has booted."""
        if not cloud.machines or cloud.machines[0].booted > time.time():
            return None
        return [
            *(self.python, "-m", "distributed.cli.dask_scheduler", "--no-dashboard"),
            *("--host", cloud.machines[0].public_address, "--port", "8786"),
            *("--dashboard-address", "127.0.0.1:0"),
        ]


LIBRARIES = {"ours": Ours(), "peer": Peer()}
