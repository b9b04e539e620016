"""The life of one VM's Dask: install it, run it, and say how it goes."""

from __future__ import annotations

import contextlib
import functools
import shutil
import threading
import time
from pathlib import Path
from typing import Any, Mapping

from . import bootstrap, clouds, gpus
from .install import install
from .journal import Journal
from .link import Link
from .process import DaskProcess
from .protocol import Manifest, Trouble
from .reporting import ProcessFailure, Reporter
from .steps import Context, Failure, Runtime
from .workers import Workers, has_crashed

_LONGEST_TMPDIR = 70
"""Python makes Unix sockets in it, whose paths may have only about a hundred bytes."""


def _temporary_folder(folder: Path) -> dict[str, str]:
    """Empty it, and return the variable that names it. /tmp may be memory that Dask cannot see."""
    if len(str(folder)) > _LONGEST_TMPDIR:  # only on the user's own computer
        return {}
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # a full disk is reported by the step that it stops
        folder.mkdir(exist_ok=True)
        folder.chmod(0o1777)
    return {"TMPDIR": str(folder)}


class Node:
    def __init__(self, home: Path, link: Link, journal: Journal, changed: threading.Event) -> None:
        self.cloud = clouds.Cloud()
        self.scheduler: DaskProcess | None = None
        self._workers = Workers()
        self._has_joined = False
        """Whether all its workers have started, and some Dask process has run ever since."""
        self._controller: DaskProcess | None = None
        self._has_taken_control = False
        self._home = home
        self._link = link
        self._journal = journal
        self._changed = changed
        self._runtime: Runtime | None = None
        self._generation: str | None = None
        self._env: dict[str, str] = {}
        self._reporter = Reporter(link, journal)
        self._tmpdir = _temporary_folder(home / "tmp")

    @property
    def workers(self) -> list[DaskProcess]:
        return self._workers.processes

    @property
    def _is_scheduler(self) -> bool:
        return bool(self._link.orders["group"] == "scheduler")

    def step(self) -> bool:
        """Move toward what the hub asks for. False once the scheduler has closed in good order."""
        if not self._link.orders:
            return True
        manifest = self._link.manifest
        if manifest["generation"] != self._generation:
            self._install(manifest)
        if self._is_scheduler:
            if self.scheduler is None:
                self.scheduler = self._spawn(manifest, "scheduler", manifest["scheduler"])
            if self.scheduler.status is not None:
                if has_crashed(self.scheduler):
                    raise ProcessFailure("scheduler", self.scheduler.exit)
                return False
            has_controller = self._keep_controller(manifest)
            if self.scheduler.ready is None or not has_controller:
                return True
        self._keep_workers(manifest)
        return True

    def stop(self) -> None:
        self._workers.stop(for_good=True)
        if self.scheduler:
            self.scheduler.stop()

    def spawn_job(self, job: Mapping[str, Any]) -> DaskProcess:
        manifest = self._link.manifest
        return self._spawn(manifest, "job", {**job, "scheduler": manifest["scheduler_address"]})

    def await_controller(self, seconds: float) -> None:
        """Give a detached cluster's controller the time to delete the VMs."""
        deadline = time.monotonic() + seconds
        while self._controller and self._controller.status is None and time.monotonic() < deadline:
            time.sleep(0.2)

    def describe(self, failure: Failure) -> Trouble:
        return self._reporter.describe(failure)

    def _install(self, manifest: Manifest) -> None:
        self._link.tell(stage="installing")
        self._journal.hide(manifest["secrets"] + manifest["environment_secrets"])
        self._workers.stop()
        self._has_joined = False
        if self._generation is None:
            self.cloud = clouds.load(manifest["cloud"])
            if manifest["forward_credentials"]:
                self._env = self.cloud.serve_credentials(lambda: self._link.orders["credentials"])
        fetch = functools.partial(self._link.fetch, manifest)
        context = Context(self._home, self.cloud, self._journal.system, fetch)
        bootstrap.run_once(manifest["extra_bootstrap"], manifest["env_vars"], context)
        context.gpus = manifest["groups"][self._link.orders["group"]]["gpus"]
        if context.gpus:
            gpus.check(context.gpus, context)
        self._runtime = install(manifest["environment"], context)
        if self.scheduler:
            with contextlib.suppress(OSError):
                self.scheduler.ask("forget_changed_modules", {}, timeout=30)
        self._generation = manifest["generation"]
        self._link.tell(stage="starting")

    def _keep_controller(self, manifest: Manifest) -> bool:
        """Run a detached cluster's controller, again if it crashes. False until it first starts."""
        spec, process = manifest.get("controller"), self._controller
        if not spec or self._link.orders["ended"]:
            return True
        # Once each, since its threads may set them at any moment.
        status, ready = (process.status, process.ready) if process else (None, None)
        if ready and not self._has_taken_control:
            raise Failure("identity", **ready["refusal"])
        self._has_taken_control |= ready is not None
        if status is not None and not self._has_taken_control:
            cause = f"The controller exited with status {status} as it started."
            raise Failure(
                "crash", cause, "detached=True needs dask_vmprovider's dependencies on the VM."
            )
        if process is None or status is not None:
            time.sleep(1 if process else 0)
            whole = {
                **spec,
                "library": str(self._home / "blobs" / spec["library"]),
                "checks": [] if self._has_taken_control else spec["checks"],
            }
            self._controller = self._spawn(manifest, "controller", whole)
        return self._has_taken_control

    def _keep_workers(self, manifest: Manifest) -> None:
        """Start the workers, and again each one that exits, for as long as the hub wants the VM."""
        exited = self._workers.take_exited()
        if self._has_joined and not (self.scheduler or self._workers.running):
            self._has_joined = False
            self._link.tell(stage="starting")
        if exited:
            self._link.report()  # a drain may have closed them, and the orders not say so yet
        for process in exited:
            # A VM that fails is deleted undrained, with all that its other processes hold.
            if has_crashed(process) and not self._has_joined and self._link.orders["wanted"]:
                raise ProcessFailure("worker", process.exit)
            self._reporter.worker_ended(process.exit)
        group = manifest["groups"][self._link.orders["group"]]
        if self._link.orders["wanted"]:
            spec = {
                **group,
                "claim": self._link.orders["name"],
                "host": self._link.hub.local_address,
                "scheduler": manifest["scheduler_address"],
            }
            self._workers.start_missing(
                group["processes"],
                lambda index: self._spawn(manifest, "worker", {**spec, "index": index}),
            )
        if self._workers.running == group["processes"]:
            self._has_joined = True
            ready = self.scheduler.ready if self.scheduler else {}
            self._link.tell(stage="joined", generation=self._generation, ready=ready)

    def _spawn(self, manifest: Manifest, role: str, spec: Mapping[str, Any]) -> DaskProcess:
        assert self._runtime
        self._journal.system(f"starting the {role}")
        whole = {
            **spec,
            "role": role,
            "secrets": manifest["secrets"] + manifest["environment_secrets"],
            "tls": manifest["tls"].get("worker" if role == "job" else role),
            "dask_config": manifest["dask_config"],
            "local_directory": str(self._home / "spill"),
        }
        env = {"PYTHONUNBUFFERED": "1", **self._tmpdir, **self._env, **manifest["env_vars"]}
        if role == "worker" and spec["gpus"] and not spec["worker_class"].endswith("CUDAWorker"):
            env = {**gpus.visible_to(spec["index"], spec["processes"], spec["gpus"]), **env}
        log, ended = self._reporter.log, self._reporter.worker_ended
        return DaskProcess(self._runtime, self._home, whole, env, log, self._changed, ended)
