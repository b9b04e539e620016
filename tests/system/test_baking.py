"""``dask-vm bake`` under QEMU, with a proxy for the VM, and then a start with no way out."""

import mmap

import pytest

from tests.clouds.certificates import server_context
from tests.clouds.system import network
from tests.clouds.web import Server
from tests.kit import assert_nothing_left
from tests.network.proxy import Proxy
from tests.system.test_boot import HEAVY, PATIENT, TASKS, check_versions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

LINES = ["echo ran >> /etc/baked", "test -n hunter2-in-a-line"]
LOOK = """
cat /etc/baked /etc/machine-id
line=$(sed -n 2p /usr/local/share/ca-certificates/dask-vm.crt)
grep -c -F "$line" /etc/ssl/certs/ca-certificates.crt
stat --file-system --format %T /var/lib/dask-vm
"""


@pytest.mark.parametrize("cloud", ["gce"], indirect=True)
def test_an_image_holds_no_secret_and_computes_with_no_route_to_an_index(
    cloud, user, tmp_path, monkeypatch
):
    # On this side's loopback, which a guest can reach only through the proxy.
    index, proxy = (
        Server(cloud.host.index, "127.0.0.2"),
        Proxy(password="hunter2-proxy", address=network.GATEWAY),
    )
    monkeypatch.setenv("PIP_INDEX_URL", f"http://jo:hunter2-index@{index.address}/simple")
    server_context(tmp_path)
    common = {**PATIENT, "extra_bootstrap": LINES, "package_sync_only": ["pandas", "ledger"]}
    common["package_sync_ignore"] = HEAVY
    secrets = {"env_vars": {"TOKEN": "hunter2-variable"}, "vm_proxy": proxy.url}
    image = user.bake(cloud, "offline", **common, **secrets, vm_ca_file=str(tmp_path / "ca.pem"))
    proxy.close()
    assert_nothing_left(cloud)

    (baker,), (disk,) = cloud.machines, cloud.saved_disks.values()
    key = baker.user_data.partition("PRIVATE KEY-----")[2].split()[0][-28:]
    with disk.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as blocks:
        assert blocks.find(b"class DataFrame(") > 0
        assert [text for text in (b"hunter2", b"AMOUNTS = ") if blocks.find(text) >= 0] == []

    tasks = {
        **{name: TASKS[name] for name in ("pandas", "total")},
        "look": ("worker", "shell", f"{LOOK}! grep -r -l -F -e {key} /etc /var/log /var/lib/cloud"),
    }
    options = {**common, **image["option"], "worker_on_scheduler": True, "public_ip": False}
    seen = user.run_and_die(cloud, options, tasks)
    index.close()

    check_versions(seen)
    assert seen["total"] == 12
    ran, machine_id, authorities, file_system = seen["look"].split()
    assert (ran, len(machine_id), authorities, file_system) == ("ran", 32, "1", "ext2/ext3")
