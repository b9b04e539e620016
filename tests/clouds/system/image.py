"""The guests' image: Debian, set up as the default Ubuntu is, with neither pip nor Dask.

Nothing in it is started here. Packages are unpacked in a chroot that forbids their services, and
the disk is formatted and filled by a guest.
"""

import asyncio
import json
import os
import shutil
import subprocess

from tests.clouds.cache import cached
from tests.clouds.system import network

RELEASE = "trixie"
PYTHON, _PYTHONS_RELEASE = "3.11", "bookworm"
"""The client's Python, which a guest could not fetch."""
AGENTS_PYTHON = "3.14"
"""The guests' ``python3``. It is the default Ubuntu's version, and comes from conda-forge."""
KERNEL, INITRD, DISK = "vmlinuz", "initrd.img", "disk.raw"
CONTAINER_BASE = "container.tar"
"""The same Debian with only Python, and a virtual environment in CONTAINER_PREFIX."""
CONTAINER_PREFIX = "/opt/env"
APT_PACKAGE = "hello"
"""The one package that a guest's apt can install."""

HOST_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "debootstrap": "debootstrap",
    "genisoimage": "genisoimage",
    "ip": "iproute2",
    "squid": "squid",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "openssl": "openssl",
}

_INSTALL = "apt-get install --yes --no-install-recommends"
_CONTAINER_STEPS = (
    f"sed -n '1s/{RELEASE}/{_PYTHONS_RELEASE}/p' /etc/apt/sources.list"
    " > /etc/apt/sources.list.d/python.list",
    "apt-get update",
    f"{_INSTALL} python{PYTHON} ca-certificates",
    f"python{PYTHON} -m venv --without-pip {CONTAINER_PREFIX}",
)
_GUEST_STEPS = (
    f"rm -r {CONTAINER_PREFIX} /etc/apt/sources.list.d/*",
    f"{_INSTALL} systemd systemd-sysv udev dbus libnss-myhostname cloud-init netplan.io iproute2"
    " linux-image-cloud-amd64 initramfs-tools kmod e2fsprogs zstd docker.io docker-cli"
    " needrestart unattended-upgrades",
    "systemctl enable systemd-networkd apt-daily.timer apt-daily-upgrade.timer",
    # Docker's socket starts it on first use, so other guests do not wait for it.
    "systemctl disable docker.service containerd.service",
    "systemctl mask e2scrub_reap.service getty.target ldconfig.service systemd-firstboot.service"
    " systemd-journal-catalog-update.service systemd-sysusers.service",
    f"mkdir /srv/apt && cd /srv/apt && apt-get download {APT_PACKAGE}",
    f"apt-cache show --no-all-versions {APT_PACKAGE}"
    ' | sed "s|^Filename: .*|Filename: $(ls *.deb)|" > Packages',
    f"ln -s /opt/python/bin/python{AGENTS_PYTHON} /usr/local/bin/python3",
    "python3 -m compileall -qq -j0 /opt/python/lib || true",
    "apt-get clean",
    "rm -r /var/lib/apt/lists/*",
)
_FILLED = "The disk is filled."
_BUILD_FILES = {
    "usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n",
    "etc/dpkg/dpkg.cfg.d/fast": "force-unsafe-io\n"
    + "".join(f"path-exclude=/usr/share/{name}/*\n" for name in ("doc", "info", "locale", "man")),
    "etc/initramfs-tools/conf.d/small": "MODULES=list\nRESUME=none\nFSTYPE=ext4\n",
    "usr/share/initramfs-tools/modules.d/virtio": "virtio_pci\nvirtio_blk\next4\n",
    "etc/initramfs-tools/hooks/fill-disk": """#!/bin/sh -e
[ "$1" != prereqs ] || exit 0
. /usr/share/initramfs-tools/hook-functions
copy_exec /usr/sbin/mke2fs /fill/mke2fs
copy_exec /usr/bin/tar /fill/tar
""",
    "etc/initramfs-tools/scripts/init-premount/fill-disk": f"""#!/bin/sh
[ "$1" != prereqs ] && [ "$FILL_DISK" = yes ] || exit 0
until [ -b /dev/vda ] && [ -b /dev/vdb ]; do sleep 1; done
/fill/mke2fs -q -t ext4 -E lazy_itable_init=0 /dev/vda && mount -t ext4 /dev/vda /root &&
    /fill/tar -xf /dev/vdb -b 2048 --numeric-owner -C /root && umount /root && echo {_FILLED}
sleep 1
poweroff -f || poweroff
""",
}
_GUEST_FILES = {
    # The guest looks for no cloud, and skips what is slow to emulate.
    "etc/cloud/cloud.cfg.d/99-test.cfg": (
        "datasource_list: [NoCloud]\nlocale: C.UTF-8\nssh_keys: {}\ngrub_dpkg: {enabled: false}\n"
        "apt: {preserve_sources_list: true}\n"
    ),
    "etc/apt/sources.list": "deb [trusted=yes] file:/srv/apt ./\n",
    # As on Ubuntu, it restarts services without asking.
    "etc/needrestart/conf.d/automatic.conf": "$nrconf{restart} = 'a';\n",
    "etc/docker/daemon.json": json.dumps({"insecure-registries": [network.PRIVATE_RANGE]}),
    "etc/hosts": f"127.0.0.1 localhost\n{network.METADATA} metadata.google.internal\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/machine-id": "",
    "etc/resolv.conf": "",
}


def install_host_packages():
    missing = [package for tool, package in HOST_PACKAGES.items() if not shutil.which(tool)]
    if missing:
        subprocess.run(["apt-get", "update"], check=True)
        subprocess.run([*_INSTALL.split(), *missing], check=True)


def folder():
    """The folder of the image's files. The first call builds them, in a few minutes."""
    recipe = RELEASE, _CONTAINER_STEPS, _GUEST_STEPS, _BUILD_FILES, _GUEST_FILES
    return cached("image", recipe, _build)


def _build(folder):
    root = folder / "root"
    _apart("debootstrap", "--variant=minbase", RELEASE, root)
    _write(root, _BUILD_FILES)
    _chroot(root, _CONTAINER_STEPS)
    unneeded = ["./var/cache", "./var/lib/apt", "./usr/lib/*/gconv", "./usr/lib/*/perl*"]
    _pack(root, folder / CONTAINER_BASE, unneeded)
    asyncio.run(_add_python(root / "opt/python"))
    _chroot(root, _GUEST_STEPS)
    (root / "usr/sbin/policy-rc.d").unlink()
    _write(root, _GUEST_FILES)
    for name in (KERNEL, INITRD):
        (versioned,) = (root / "boot").glob(f"{name}-*")
        shutil.copyfile(versioned, folder / name)
    _fill_disk(folder, root)
    shutil.rmtree(root)


async def _add_python(prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [f"python={AGENTS_PYTHON}", "python-gil"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, show_progress=False)


def _pack(root, archive, unneeded):
    documents = [f"./usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]
    excludes = [f"--exclude={pattern}" for pattern in ("./dev/*", *documents, *unneeded)]
    subprocess.run(["tar", "-cf", archive, *excludes, "-C", root, "."], check=True)


def _fill_disk(folder, root):
    """Boot the initial RAM disk alone, with an empty disk and an archive to unpack on it."""
    _pack(root, folder / "root.tar", ["./boot/*"])
    with (folder / DISK).open("wb") as disk:
        disk.truncate(8 << 30)
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-m", "2048", "-nodefaults", "-no-reboot"),
        *("-display", "none", "-serial", "stdio", "-kernel", KERNEL, "-initrd", INITRD),
        *("-append", "console=ttyS0 quiet mitigations=off panic=-1 FILL_DISK=yes"),
        *("-drive", f"file={DISK},format=raw,if=virtio,cache=unsafe,discard=unmap"),
        *("-drive", "file=root.tar,format=raw,if=virtio,readonly=on"),
    ]
    console = subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL, timeout=1200)
    assert _FILLED.encode() in console, console.decode(errors="replace")
    (folder / "root.tar").unlink()


def _write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(content)
        path.chmod(0o755 if content.startswith("#!") else 0o644)


def _chroot(root, steps):
    _apart("chroot", root, "sh", "-ec", "\n".join(["mount -t proc proc /proc", *steps]))


def _apart(*command):
    """Run a command whose mounts and processes end with it."""
    proxies = {k: v for k, v in os.environ.items() if k.lower().endswith("_proxy")}
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive", **proxies}
    subprocess.run(["unshare", "--mount", "--pid", "--kill-child", *command], env=env, check=True)
