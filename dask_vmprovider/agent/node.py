"""The life of one VM's Dask: install it, run it, and say how it goes."""

from __future__ import annotations

import contextlib
import errno
import functools
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Mapping

from . import bootstrap, cloud_init, clouds, gpus, imaging, local_disks, network
from .install import explained, image, install, refresh, start_docker
from .journal import Journal
from .link import Link
from .process import DaskProcess
from .protocol import Manifest, Trouble
from .reporting import ProcessFailure, Reporter
from .steps import Context, Failure, Runtime
from .workdir import WorkingFolder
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
        self.on_scheduler_up: Callable[[], None] = lambda: None
        self._workers = Workers()
        self._has_joined = False
        """Whether all its workers have started, and some Dask process has run ever since."""
        self._controller: DaskProcess | None = None
        self._has_taken_control = False
        self._is_sealed = False
        self._home = home
        self._link = link
        self._journal = journal
        self._changed = changed
        self._runtime: Runtime | None = None
        self._installed: Manifest = {}
        self._work = WorkingFolder(home / "work", link.blob)
        self._scripts_version = ""
        self._env: dict[str, str] = {}
        self._reporter = Reporter(link, journal)
        self._scratch: Path | None = None
        """Where spill and temporary files go, once that is known."""
        self._tmpdir: dict[str, str] = {}

    @property
    def workers(self) -> list[DaskProcess]:
        return self._workers.processes

    @property
    def _is_scheduler(self) -> bool:
        return bool(self._link.orders["group"] == "scheduler")

    @property
    def _working_folder(self) -> str | None:
        """With no files in it, a container stays in its image's."""
        return str(self._work.path) if self._work.files else None

    def step(self) -> bool:
        """Move toward what the hub asks for. False once the scheduler has closed in good order."""
        if not self._link.orders:
            return True
        manifest = self._link.manifest
        if manifest["generation"] != self._installed.get("generation"):
            self._take(manifest)
        self._place_script_files()
        if manifest.get("seal") and not self._is_sealed:
            cloud_init.await_end(self._context(manifest))  # which writes until it ends
            with explained():
                imaging.seal(manifest, self._context(manifest))
            self._is_sealed = True
            self._link.tell(is_sealed=True)
        if self._is_scheduler:
            if self.scheduler is None:
                self.scheduler = self._spawn(manifest, "scheduler", manifest["scheduler"])
            if self.scheduler.status is not None:
                if has_crashed(self.scheduler):
                    raise ProcessFailure("scheduler", self.scheduler.exit)
                return False
            has_controller = self._keep_controller(manifest)
            if self.scheduler.ready is None:
                self._start_workers(manifest)
                return True
            self.on_scheduler_up()
            if not has_controller:
                return True
        self._keep_workers(manifest)
        return True

    def stop(self) -> None:
        self._workers.stop(for_good=True)
        if self.scheduler:
            self.scheduler.stop()

    def spawn_job(self, job: Mapping[str, Any]) -> DaskProcess:
        manifest = self._link.manifest
        files = {**manifest.get("working_files", {}), **job.get("working_files", {})}
        for name, digest in job["files"].items():
            files[name] = {"sha256": digest, "executable": False, "batch": ""}
        try:
            folder = WorkingFolder(Path(job["work"]), self._link.blob)
            folder.forget_edited()
            folder.update(files)
        except Failure as failure:
            raise OSError(
                errno.ENOSPC if failure.kind == "disk" else errno.EIO, failure.cause
            ) from None
        spec = {**job, "sent": list(files), "scheduler": manifest["scheduler_address"]}
        return self._spawn(manifest, "job", spec)

    def await_controller(self, seconds: float) -> None:
        """Give a detached cluster's controller the time to delete the VMs."""
        deadline = time.monotonic() + seconds
        while self._controller and self._controller.status is None and time.monotonic() < deadline:
            time.sleep(0.2)

    def describe(self, failure: Failure) -> Trouble:
        return self._reporter.describe(failure)

    def _take(self, manifest: Manifest) -> None:
        """Bring the environment and the working folder up to date, and the processes with them."""
        self._journal.hide(manifest["secrets"] + manifest["environment_secrets"])
        if not self._installed:
            self.cloud = clouds.load(manifest["cloud"])
            if manifest["forward_credentials"]:
                self._env = self.cloud.serve_credentials(self._link.credentials)
            way_out, address = manifest.get("network", {}), self._link.hub.local_address
            self._env.update(network.configure(way_out, address, self._context(manifest)))
        context = self._context(manifest)
        before, spec = self._installed.get("environment"), manifest["environment"]
        is_refreshed = before is not None and refresh(before, spec, context)
        if not is_refreshed:
            self._install(manifest, context)
        self._installed = manifest
        folder = self._working_folder
        self._tell_scheduler(self._update_working_folder())
        # A nanny keeps its folder, and starts its worker in half the time of a new process.
        if not (is_refreshed and folder == self._working_folder and self._ask_workers("restart")):
            self._stop_workers("starting")

    def _context(self, manifest: Manifest) -> Context:
        fetch = functools.partial(self._link.fetch, manifest)
        return Context(self._home, self.cloud, self._journal.system, fetch)

    def _install(self, manifest: Manifest, context: Context) -> None:
        self._stop_workers("installing")
        spec = manifest["environment"]
        lines = image.lines_to_run(manifest["extra_bootstrap"], context)
        if spec["kind"] == "docker" and bootstrap.runs_docker(lines):
            start_docker(spec, context)
        bootstrap.run_once(lines, manifest["env_vars"], context)
        group = manifest["groups"][self._link.orders["group"]]
        context.gpus = group["gpus"]
        if context.gpus:
            cloud_init.await_end(context)  # an image may install its driver as it boots
            gpus.check(context.gpus, context)
        with ThreadPoolExecutor(1) as pool:
            # After extra_bootstrap, which may want the local disks for itself.
            scratch = pool.submit(self._prepare_scratch, context, group.get("local_ssd"))
            self._runtime = install(spec, context, self._link.bytecode)
        scratch.result()

    def _prepare_scratch(self, context: Context, local_ssd: bool | None) -> None:
        if not self._scratch:
            self._scratch = local_disks.prepare(context, local_ssd) or self._home
            self._tmpdir = _temporary_folder(self._scratch / "tmp")

    def _stop_workers(self, stage: str) -> None:
        self._link.tell(stage=stage)
        self._workers.stop()
        self._has_joined = False

    def _place_script_files(self) -> None:
        """With no restart, since the cluster may hold the results of other work."""
        manifest = self._link.manifest
        is_current = manifest["generation"] == self._installed["generation"]
        if is_current and manifest["version"] != self._scripts_version:
            if changed := self._update_working_folder():
                self._tell_scheduler(changed)
                self._ask_workers("forget", folder=self._working_folder, paths=changed)
            self._link.tell(batches=sorted({each["batch"] for each in self._work.files.values()}))
            self._scripts_version = manifest["version"]

    def _update_working_folder(self) -> list[str]:
        scripts = {
            n: file for n, file in self._link.manifest.get("script_files", {}).items() if file
        }
        return self._work.update({**self._installed.get("working_files", {}), **scripts})

    def _tell_scheduler(self, changed: list[str]) -> None:
        if self.scheduler:
            arguments = {"folder": self._working_folder, "paths": changed}
            with contextlib.suppress(OSError):
                self.scheduler.ask("forget_changed_modules", arguments, timeout=30)

    def _ask_workers(self, operation: str, **arguments: Any) -> bool:
        """Whether each of them did it. One that is still starting cannot."""
        processes = self.workers
        with ThreadPoolExecutor(len(processes) or 1) as pool:
            asked = [pool.submit(each.ask, operation, arguments, 60) for each in processes]
        return not any(each.exception() for each in asked)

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
        self._start_workers(manifest)
        if self._workers.running == group["processes"]:
            self._has_joined = True
            ready = self.scheduler.ready if self.scheduler else {}
            self._link.tell(stage="joined", generation=self._installed["generation"], ready=ready)

    def _start_workers(self, manifest: Manifest) -> None:
        """While the scheduler starts, they get as far as their imports."""
        orders = self._link.orders
        is_held = not orders["wanted"]
        if is_held and not orders["is_early"]:
            return
        group = manifest["groups"][orders["group"]]
        spec = {
            **group,
            "claim": orders["name"],
            "host": self._link.hub.local_address,
            "scheduler": manifest["scheduler_address"],
            "held": is_held,
        }
        if is_held and group["processes"] and not self.workers:
            self._link.report_once_scheduler_is_up()
        self._workers.start_missing(
            group["processes"],
            lambda index: self._spawn(manifest, "worker", {**spec, "index": index}),
        )
        for process in () if is_held else self.workers:
            process.release()

    def _spawn(self, manifest: Manifest, role: str, spec: Mapping[str, Any]) -> DaskProcess:
        assert self._runtime
        self._journal.system(f"starting the {role}")
        whole = {
            **spec,
            "role": role,
            "secrets": manifest["secrets"] + manifest["environment_secrets"],
            "tls": manifest["tls"].get("worker" if role == "job" else role),
            "dask_config": manifest["dask_config"],
            "vm": self._link.orders["name"],
            "working_folder": self._working_folder,
            "local_directory": str((self._scratch or self._home) / "spill"),
        }
        env = {"PYTHONUNBUFFERED": "1", **self._tmpdir, **self._env, **manifest["env_vars"]}
        if role == "worker" and spec["gpus"] and not spec["worker_class"].endswith("CUDAWorker"):
            env = {**gpus.visible_to(spec["index"], spec["processes"], spec["gpus"]), **env}
        log, ended = self._reporter.log, self._reporter.worker_ended
        return DaskProcess(self._runtime, self._home, whole, env, log, self._changed, ended)
