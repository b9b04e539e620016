"""The hub of a real cluster, whose worker VMs are records for simulated agents to play."""

import hashlib
import os
import tempfile
from pathlib import Path

import psutil
import yaml

from benchmarks import processes
from benchmarks.hub import agents
from tests import kit
from tests.clouds.guests import boot_settings


class Rig:
    def __init__(self, cloud, cluster):
        """The cloud has ``guests="scheduler"``."""
        self._cluster = cluster
        self._session = cluster._session
        self._pid = cloud.scheduler_vm.guest.process.pid
        kit.until(lambda: all(vm.internal_ip for vm in cluster.workers.values()))
        self._session.control.flush()  # the hub turns away addresses that it has not been told of
        self._addresses = [vm.private_address for vm in cloud.worker_vms]
        self._door = _door_of(cloud.worker_vms[0], is_released=self._session.record.format == 1)

    @property
    def peak_megabytes(self):
        return processes.peak_megabytes(self._pid)

    @property
    def processor_seconds(self):
        return sum(psutil.Process(self._pid).cpu_times()[:2])

    def send_blob(self, megabytes):
        """Push a file of this size as the client does, and return its hash."""
        with tempfile.NamedTemporaryFile() as file, self._session.hub() as hub:
            seen = hashlib.sha256()
            for _ in range(megabytes):
                file.write(piece := os.urandom(10**6))
                seen.update(piece)
            file.flush()
            hub.send_blobs({seen.hexdigest(): Path(file.name)})
        return seen.hexdigest()

    def boot(self, count, digest):
        return processes.apart(agents.boot_all, self._door, self._addresses[:count], digest)

    def heard(self):
        """The VMs whose last stage, and whose last log line, have reached the client."""
        self._session.control.flush()
        stage = agents.STAGES[-1]
        last_line = f"{stage} {agents.LINES_A_REPORT - 1:060}"
        logs = self._cluster.get_logs(cluster=False, scheduler=False)
        staged = {event.vm for event in self._cluster.history if event.stage == stage}
        return {name for name in staged if logs.get(name, "").endswith(last_line)}


def _door_of(machine, is_released):
    files = yaml.safe_load(machine.user_data)["write_files"]
    contents = {Path(file["path"]).name: file["content"] for file in files}
    boot = boot_settings(machine)
    return agents.Door(
        boot["hub"], boot["port"], contents["ca.pem"], contents["boot.pem"], is_released
    )
