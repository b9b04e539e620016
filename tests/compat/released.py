"""The first release, which speaks version 1 of the protocol, built from git history."""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
import textwrap
import zipfile
from pathlib import Path

from tests.kit import CHEAP, CLASSES

COMMIT = "75f8601"
ROOT = Path(__file__).parents[2]

KINDS = ("ec2", "gce")
"""The clouds that it had."""


class NoHistory(Exception):
    """The commit cannot be had, as in an sdist or a shallow clone."""


def extract(folder, *paths):
    """Write these paths of the release into a folder, or all of it."""
    try:
        subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoHistory(f"needs git, and commit {COMMIT} in this folder's history") from error
    archive = subprocess.check_output(["git", "archive", COMMIT, *paths], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)


class Release:
    def __init__(self, folder):
        self.folder = Path(folder)
        extract(self.folder, "dask_vmprovider", "cloud-init")
        # It imports these two names of py-rattler's, but with bootstrap=False uses neither.
        (self.folder / "rattler.py").write_text("Channel = ChannelConfig = None\n")

    @contextlib.contextmanager
    def script(self, cloud, body, **variables):
        """A user's script that runs on this release. It has ``Cluster``, with cheap defaults."""
        prologue = (
            "import functools, json, sys, time\n"
            "import dask_vmprovider\n"
            f"assert dask_vmprovider.__file__.startswith({str(self.folder)!r})\n"
            f"Class = dask_vmprovider.{CLASSES[cloud.kind]}\n"
            f"Cluster = functools.partial(Class, **{CHEAP!r})\n"
            f"globals().update({variables!r})\n"
        )
        path = os.pathsep.join([str(self.folder), os.environ["PYTHONPATH"]])
        with subprocess.Popen(
            [sys.executable, "-u", "-c", prologue + textwrap.dedent(body)],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, cloud, body, **variables):
        """Run a script to its end, and return what it printed."""
        with self.script(cloud, body, **variables) as process:
            printed, _ = process.communicate(timeout=180)
        assert process.returncode == 0
        return printed.strip()

    def assert_runs_on_every_worker_and_the_scheduler(self, client):
        """Each process was imported from an archive that is this release's agent, byte for byte."""

        def archive():
            return sys.modules["dask_vm_agent"].__loader__.archive

        ours = _sources(self.folder / "dask_vmprovider" / "agent")
        for path in (client.run_on_scheduler(archive), *client.run(archive).values()):
            with zipfile.ZipFile(path) as agent:
                assert {n.partition("/")[2]: agent.read(n) for n in agent.namelist()} == ours

    def assert_controls(self, cloud):
        """The library that a detached cluster's controller runs from is this release's."""
        (library,) = cloud.scheduler_vm.guest.root.rglob("library/dask_vmprovider")
        assert _sources(library).items() >= _sources(self.folder / "dask_vmprovider").items()


def _sources(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")}
