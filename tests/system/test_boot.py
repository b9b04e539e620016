"""The user-data that the SDKs sent, booted by real cloud-init and systemd."""

import importlib.metadata
import re
import subprocess
import time

import pytest

from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.transport import tls
from tests.batch.kit import outcomes, text_of
from tests.clouds.system import image
from tests.system import container

# An emulated boot takes minutes, and the first test also builds the image.
# So each cloud has one test of a whole cluster, and they share the checks of the cloud.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

AWKWARD = 'it\'s "$HOME" `id` %n \\ é: #{x}\n  second line '
PANDAS = importlib.metadata.version("pandas")
INICONFIG = importlib.metadata.version("iniconfig")  # Small, and no dependency of the image's.
NOTES = "/var/lib/dask-vm/notes"  # Containers see this folder too.
TAKE_NOTES = [
    f"exec > {NOTES}",
    'echo "user=$(id -un)"',
    "python3 -c \"import importlib.util as u; print('dask=%s' % u.find_spec('dask'))\"",
    "systemctl show dask-vm-lifetime.timer -p ActiveState -p NextElapseUSecMonotonic",
    "python3 -V",
    "systemctl show dask-vm -p TasksMax -p After | tr ' ' '\\n'",
    "systemctl show apt-daily.timer apt-daily-upgrade.timer -p ActiveState",
    "systemctl is-enabled apt-daily.timer apt-daily-upgrade.timer || true",
]
PATIENT = {"boot_timeout": "20 minutes", "start_timeout": "20 minutes"}
HEAVY = ["awscrt", "boto*", "google*", "py-rattler", "uv", "rich", "pygments", "cryptography"]
"""An emulated guest takes minutes to unpack these."""
OPTIONS = {
    **PATIENT,
    "n_workers": 1,
    "max_lifetime": "2 hours",
    "no_client_timeout": "30 seconds",
    "env_vars": {"AWKWARD": AWKWARD},
    "extra_bootstrap": TAKE_NOTES,
}
TASKS = {
    "pandas": ("worker", "pandas_version"),
    "total": ("worker", "total"),
    **{f"{place}'s variable": (place, "getenv", "AWKWARD") for place in ("scheduler", "worker")},
    **{f"{place}'s notes": (place, "read", NOTES) for place in ("scheduler", "worker")},
}
HASTEN_TIMER = """
systemctl stop dask-vm-lifetime.timer
sed -i s/^OnBootSec=.*/OnActiveSec=5/ /etc/systemd/system/dask-vm-lifetime.timer
systemctl daemon-reload
systemctl start dask-vm-lifetime.timer
"""
# This is a task, so its result arrives only if the VM lives through it.
UPDATE = """
exec 2>&1
systemctl restart dask-vm || true
cd /usr/lib/x86_64-linux-gnu
cp libutil.so.1 new && mv new libutil.so.1
systemd-run --quiet --wait --pipe needrestart -v -l | cat
sleep 3
echo "state=$(systemctl is-active dask-vm)"
"""
FILE_SYSTEMS = "stat --file-system --format %T /tmp $(mktemp)"
# It lets go soon after the agent has got as far as extra_bootstrap.
HOLD_APT_LOCKS = """[Service]
ExecStart=python3 -c "import fcntl, os, time; \\
files = [open('/var/lib/' + name, 'w') for name in ('apt/lists/lock', 'dpkg/lock-frontend')]; \\
[fcntl.lockf(file, fcntl.LOCK_EX) for file in files]; \\
[time.sleep(1) for _ in iter(lambda: os.path.exists('/etc/apt/apt.conf.d/90dask-vm'), True)]; \\
time.sleep(5)"
"""
HANG = """[Unit]
Before=cloud-config.service multi-user.target
[Service]
Type=oneshot
ExecStart=sleep infinity
"""


def check_versions(seen):
    """``get_versions(check=True)`` has passed, but it only warns of most differences."""
    assert seen["pandas"] == PANDAS
    (worker,) = seen["versions"]["workers"].values()
    everyone = [seen["versions"]["client"], seen["versions"]["scheduler"], worker]
    client, *guests = (
        # Python's patch release is the image's.
        {**each["packages"], "python": each["packages"]["python"].split(".")[:2]}
        for each in everyone
    )
    assert guests == [client, client]


def check_the_clients_code_ran(seen):
    check_versions(seen)
    assert seen["total"] == 12
    for place in ("scheduler", "worker"):
        assert seen[f"{place}'s variable"] == AWKWARD
        notes = seen[f"{place}'s notes"]
        assert set(notes.splitlines()) >= {"user=root", "dask=None", "ActiveState=active"}
        assert "TasksMax=infinity" in notes
        assert re.search(r"^(After=)?docker.service$", notes, re.M)
        assert f"Python {image.AGENTS_PYTHON}." in notes
        assert notes.splitlines().count("masked") == 2
        assert notes.count("ActiveState=active") == 1, "an update timer still runs"
        # A minute after the lifetime, of which a worker has a few seconds less.
        assert re.search(r"^NextElapseUSecMonotonic=2h (1min|\d+s)$", notes, re.M)


def check_preemption_is_watched_for(cloud):
    notice = {"ec2": "/spot/instance-action", "gce": "/instance/preempted"}[cloud.kind]
    watching = {peer for peer, path in set(cloud.host.metadata.asked) if path.endswith(notice)}
    assert watching == {machine.private_address for machine in cloud.machines}


def last_consoles(cloud):
    """Wait for the guests to power themselves off, and return each group's console."""
    deadline = time.monotonic() + 240
    while any(machine.state == "running" for machine in cloud.machines):
        assert time.monotonic() < deadline, "a guest is still running"
        time.sleep(0.5)
    consoles = {machine.group: cloud.console(machine) for machine in cloud.machines}
    assert len(consoles) == len(cloud.machines), "a VM had to be replaced"
    for console in consoles.values():
        assert "reboot: Power down" in console
    # Compute Engine only stops a VM that powers itself off.
    assert [m.state for m in cloud.vms] == {"ec2": [], "gce": ["stopped"] * 2}[cloud.kind]
    return consoles


@pytest.mark.parametrize("cloud", ["ec2"], indirect=True)
@pytest.mark.two_guests
def test_bare_guests_run_the_clients_code_and_power_off_when_it_dies(cloud, user):
    cloud.host.units["hold-apt-locks.service"] = HOLD_APT_LOCKS
    # needrestart gets its turn in UPDATE, and is slow to emulate.
    install = f"NEEDRESTART_SUSPEND=1 apt-get -qq install {image.APT_PACKAGE}"
    lines = [*TAKE_NOTES, "apt-get -qq update", install, image.APT_PACKAGE]
    options = {**OPTIONS, "extra_bootstrap": [*lines, "cloud-init schema --system"]}
    options["package_sync_ignore"] = HEAVY
    tasks = {
        "update": ("worker", "shell", UPDATE),
        **TASKS,
        "ledger": ("worker", "version", "ledger"),
        "file systems": ("worker", "shell", FILE_SYSTEMS),
    }
    seen = user.run_and_die(cloud, options, tasks, last_words=HASTEN_TIMER)

    check_the_clients_code_ran(seen)
    assert seen["ledger"] == "1.2.3"
    for place in ("scheduler", "worker"):
        assert "Valid schema user-data" in seen[f"{place}'s notes"]
        assert "Hello, world!" in seen[f"{place}'s notes"]
    assert "Operation refused, unit dask-vm.service" in seen["update"]
    assert "systemd refuses restarts of dask-vm.service" in seen["update"]
    assert "state=active" in seen["update"]
    assert seen["file systems"].split() == ["tmpfs", "ext2/ext3"]
    check_preemption_is_watched_for(cloud)

    consoles = last_consoles(cloud)
    assert "ending: no client was in touch" in consoles["scheduler"]
    assert all("Waiting for apt" in console for console in consoles.values())
    assert "ending: the VM is shutting down" in consoles["worker"], "the timer did not end it"


@pytest.mark.parametrize("cloud", ["gce"], indirect=True)
@pytest.mark.two_guests
def test_a_container_runs_the_clients_code_with_extra_packages(cloud, user, tmp_path):
    modules = [user.project / "beside.py", user.project / "library" / "src" / "ledger"]
    options = {
        **OPTIONS,
        "docker_image": container.push(cloud.host, modules, tmp_path),
        "docker_args": "--env PLACE='in a container' --ulimit nofile=1024:524288",
        "env_vars": {"AWKWARD": AWKWARD, "EXTRA_PIP_PACKAGES": f"iniconfig=={INICONFIG}"},
    }
    tasks = {
        **TASKS,
        "place": ("worker", "getenv", "PLACE"),
        "extra": ("worker", "version", "iniconfig"),
        "open files": ("scheduler", "open_files"),
    }
    seen = user.run_and_die(cloud, options, tasks)

    check_the_clients_code_ran(seen)
    assert seen["place"] == "in a container"
    assert seen["extra"] == INICONFIG
    assert seen["open files"] == 524288
    check_preemption_is_watched_for(cloud)

    consoles = last_consoles(cloud)
    assert "ending: no client was in touch" in consoles["scheduler"]
    assert "ending: the cluster no longer needs this VM" in consoles["worker"]


@pytest.mark.parametrize("cloud", ["ec2"], indirect=True)
@pytest.mark.two_guests
def test_a_batch_runs_in_a_container_and_its_files_come_back(cloud, user, tmp_path):
    (tmp_path / "job.sh").write_text(
        "echo \"$1 $PLACE\"\npython -c \"open('out', 'wb').write(bytes(1_000_000))\"\n"
    )
    flags = ["--docker-image", container.push(cloud.host, [], tmp_path), "--pull", "out"]
    flags += ["-o", "docker_args=--env PLACE=inside", "--values", "a,b", "--max-workers", "1"]
    flags += [f"--option={key}={value}" for key, value in PATIENT.items()]
    command = [user.python, "-m", "dask_vmprovider.cli", "batch", "--cloud", "ec2", *flags]
    subprocess.run([*command, "--", "job.sh", "{}"], cwd=tmp_path, check=True)

    found = outcomes(tmp_path / "results")
    assert {key: text_of(each) for key, each in found.items()} == {
        key: f"{key} inside\n" for key in "ab"
    }
    assert (found["b"]["folder"] / "files/out").read_bytes() == bytes(1_000_000)
    assert cloud.vms == []


@pytest.mark.parametrize("cloud", ["ec2"], indirect=True)
def test_a_baked_image_starts_with_nothing_downloaded(cloud, user, tmp_path):
    user_data = user.get_cloud_init(cloud, package_sync_only=["pandas"])
    baker = cloud.host.bake(user_data + "power_state: {mode: poweroff}\n", tmp_path, 1800)
    assert "The environment is baked." in baker.console()
    assert "failed schema validation" not in baker.console()
    cloud.host.disk = baker.disk
    requests = cloud.host.index.requests

    options = {**PATIENT, "bootstrap": False, "worker_on_scheduler": True}
    seen = user.run_and_die(cloud, options, {"pandas": TASKS["pandas"]})

    check_versions(seen)
    assert cloud.host.index.requests == requests


@pytest.mark.parametrize("cloud", ["ec2"], indirect=True)
def test_a_boot_that_hangs_before_runcmd_ends_with_no_client(cloud, tmp_path):
    boot = Boot(tls.boot_keys("0123456789", None), 8788, 8786, boot_timeout=1)
    vm = cloud.host.bake(boot.user_data(None, None), tmp_path, 600, {"hang.service": HANG})

    assert "modules:config" not in vm.console(), "the boot did not hang"
    assert "dask-vm: the bundle never arrived" in vm.console()
    assert "reboot: Power down" in vm.console()
