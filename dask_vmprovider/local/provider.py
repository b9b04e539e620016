"""A cloud whose VMs are processes, and whose disks are folders."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from dask_vmprovider import store
from dask_vmprovider.agent.wire import write_atomically
from dask_vmprovider.errors import ConfigurationError, MachineTypeError
from dask_vmprovider.local import guest
from dask_vmprovider.local.options import MACHINE_TYPE, LocalOptions
from dask_vmprovider.model import (
    VM,
    Architecture,
    ClusterIdentity,
    Group,
    LaunchRequest,
    Offering,
    Resource,
    Shape,
    VMState,
)
from dask_vmprovider.provider import Launched, Site, TaskCredentials

_ADDRESS = "127.0.0.1"
_ZONE = "local"
_RECORD = "vm.json"


class LocalProvider:
    def __init__(self, options: LocalOptions) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._launching = threading.Lock()

    def site(self) -> Site:
        return Site("this computer", firewall_hint="Check that the ports are free.")

    def offerings(self, shape: Shape) -> list[Offering]:
        if shape.machine_types != (MACHINE_TYPE,) or shape.spot_policy != "on-demand":
            raise MachineTypeError(
                f"This computer has no {', '.join(shape.machine_types)}.",
                f"Its only machine type is {MACHINE_TYPE!r}, on demand.",
            )
        is_arm = platform.machine().lower() in ("arm64", "aarch64")
        architecture: Architecture = "aarch64" if is_arm else "x86_64"
        memory = psutil.virtual_memory().total
        cpus = os.cpu_count() or 1
        return [Offering(_ZONE, MACHINE_TYPE, architecture, cpus, memory, gpus=shape.gpus)]

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        """Loopback needs no firewall."""

    def launch(self, request: LaunchRequest) -> Launched:
        with self._launching:
            for name in request.names:
                if not (_root(name) / _RECORD).exists():
                    self._boot(name, request)
        return Launched([vm for name in request.names if (vm := _describe(_root(name)))])

    def list_vms(self, cluster_id: str | None) -> list[VM]:
        roots = store.state_folder("local").glob(f"dask-{cluster_id or '*'}-*")
        return [vm for root in sorted(roots) if (vm := _describe(root))]

    def delete(self, vms: Sequence[VM]) -> None:
        for vm in vms:
            with contextlib.suppress(FileNotFoundError):
                stamp = _read(vm.id)["process"]
                if hasattr(os, "getpgrp") and os.getpgrp() == stamp[0]:
                    # A detached cluster's controller is deleting its own VM, and will not get far.
                    shutil.rmtree(_root(vm.id), ignore_errors=True)
                    guest.cut_power(os.getpgrp())
                self._cut_power(vm.id)
                (_root(vm.id) / _RECORD).unlink()
            shutil.rmtree(_root(vm.id), ignore_errors=True)

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        return []

    def remove(self, resource: Resource) -> None:
        """There are never any."""

    def removal_command(self, things: Sequence[VM | Resource]) -> str:
        roots = [str(_root(thing.id)) for thing in things]
        return "\n".join(f"pkill -f {root}/; rm -rf {root}" for root in map(shlex.quote, roots))

    def console(self, vm: VM) -> str:
        try:
            with (_root(vm.id) / guest.CONSOLE).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 65536))
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def task_credentials(self) -> TaskCredentials:
        raise ConfigurationError("This computer has no cloud identity to forward.")

    def stop(self, vms: Sequence[VM]) -> None:
        for vm in vms:
            self._cut_power(vm.id)

    def start(self, vms: Sequence[VM]) -> None:
        for vm in vms:
            self._power_on(vm.id, _read(vm.id))

    def relabel(self, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
        for vm in vms:
            record = _read(vm.id)
            merged = {**record["labels"], **labels}
            record["labels"] = {key: value for key, value in merged.items() if value is not None}
            write_atomically(_root(vm.id) / _RECORD, json.dumps(record))

    def use_vm_identity(self) -> None:
        """Every process of the user's may do all of this."""

    def check_control(self, cluster: ClusterIdentity, group: Group, offering: Offering) -> None:
        """There are no permissions to lack."""

    def _cut_power(self, name: str) -> None:
        stamp = _read(name)["process"]
        # An id is ours for as long as we have not waited for it, even if it has exited.
        child = self._children.pop(name, None)
        if child or store.is_running(stamp):
            guest.cut_power(int(stamp[0]))
        if child:
            child.wait()

    def _boot(self, name: str, request: LaunchRequest) -> None:
        root = _root(name)
        root.mkdir(mode=0o700, exist_ok=True)
        guest.unpack(request.user_data, root)
        self._power_on(name, {"labels": request.labels, "created": time.time()})

    def _power_on(self, name: str, record: Mapping[str, Any]) -> None:
        env = {
            "DASK_VM_NAME": name,
            "DASK_VM_HOME": str(_root(name).parents[1]),
            # One cache for all, or each "VM" would download every package anew.
            "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR") or platformdirs.user_cache_dir("uv"),
        }
        child = self._children[name] = guest.power_on(_root(name), _ADDRESS, env)
        record = {**record, "process": store.process_stamp(child.pid)}
        write_atomically(_root(name) / _RECORD, json.dumps(record))


def _root(name: str) -> Path:
    return store.state_folder("local") / name


def _read(name: str) -> dict[str, Any]:
    record: dict[str, Any] = json.loads((_root(name) / _RECORD).read_text())
    return record


def _describe(root: Path) -> VM | None:
    try:
        record = _read(root.name)
    except FileNotFoundError:
        return None
    return VM(
        id=root.name,
        name=root.name,
        labels=record["labels"],
        zone=_ZONE,
        machine_type=MACHINE_TYPE,
        state=VMState.RUNNING if store.is_running(record["process"]) else VMState.STOPPED,
        created=record["created"],
        private_address=_ADDRESS,
    )
