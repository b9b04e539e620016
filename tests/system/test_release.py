"""On a cloud that bills a VM which is off, systemd has it deleted when no agent can."""

import subprocess
import sys

import pytest

from tests.kit import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

LAUNCH = """
import dataclasses
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.transport import tls
from tests.azure.kit import Start

start = Start()
user_data = Boot(tls.boot_keys(start.cluster.id, None), 8788, 8786, {}).user_data(None, {})
start.provider.launch(dataclasses.replace(start.request(role="scheduler"), user_data=user_data))
"""
SHUT_DOWN = f"""[Service]
ExecStart=sh -c "until grep -q :{8788:X} /proc/net/tcp; do sleep 1; done; sleep 10; poweroff"
"""


def boot(cloud, boot_timeout, lifetime=None):
    """From a process of its own, which is in the guests' network."""
    subprocess.run([sys.executable, "-c", LAUNCH.format(boot_timeout, lifetime)], check=True)
    (machine,) = cloud.machines
    until(lambda: machine.ended, 900)
    return cloud.console(machine)


@pytest.mark.parametrize("cloud", ["azure"], indirect=True)
@pytest.mark.parametrize("why", ["no client", "lifetime"])
def test_a_vm_with_no_agent_deletes_itself_and_its_group(cloud, why):
    console = boot(cloud, 1) if why == "no client" else boot(cloud, 3600, lifetime=1)
    assert ("the bundle never arrived" in console) == (why == "no client")
    assert (cloud.vms, cloud.other_left()) == ([], [])


@pytest.mark.parametrize("cloud", ["azure"], indirect=True)
def test_a_shutdown_from_outside_deletes_nothing(cloud):
    cloud.host.units["shut-down.service"] = SHUT_DOWN
    console = boot(cloud, 3600)
    assert "listening for the client" in console
    assert "reboot: Power down" in console
    assert [machine.state for machine in cloud.machines] == ["stopped"]
