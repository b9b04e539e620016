import base64
import lzma
import os
import subprocess
import sys

import pytest
import yaml

from dask_vmprovider.agent.install import packages
from dask_vmprovider.environment import baking, baking_config
from dask_vmprovider.errors import PackageError
from tests.environment.kit import HERE, load, make_wheel, write


def unpack(text, folder):
    """Write the config's files. Its commands are for a VM, and are not run."""
    for file in yaml.safe_load(text)["write_files"]:
        (folder / os.path.basename(file["path"])).write_text(file["content"])
    return lzma.decompress(base64.b85decode((folder / "bake.b85").read_text())).decode()


def test_an_image_gets_the_public_packages_and_no_secret(start_index, index, laptop, vm, tmp_path):
    private = start_index("private", login="jo:hunter2-long")
    index.add("lib")
    laptop.install("lib", make_wheel(tmp_path, "mine"), "-f", private.add("corp").parent, "corp")
    write(laptop.work, {"helpers.py": ""})
    os.environ["PIP_EXTRA_INDEX_URL"] = f"http://jo:hunter2-long@{private.host}/"
    options = load(env_vars={"TOKEN": "hunter2-too"})
    text = baking.render(options, HERE, ["echo ready"], laptop.client)

    comment = " ".join(line[2:] for line in text.splitlines() if line.startswith("# "))
    assert text.startswith("#cloud-config\n")
    assert "corp, mine, the modules beside the script" in comment
    assert set(yaml.safe_load(text)) == {"write_files", "runcmd"}
    assert "echo ready" in yaml.safe_load(text)["runcmd"]
    assert "hunter2" not in text + unpack(text, vm.home)

    subprocess.run([sys.executable, "-S", vm.home / "bake.py"], check=True)
    vm.runtime = packages.installed(vm.home)
    assert vm.versions == {"lib": "1.0"}


def test_a_login_among_the_extra_packages_is_refused(laptop):
    options = load(env_vars={"EXTRA_PIP_PACKAGES": "git+https://jo:hunter2@example.com/a"})
    with pytest.raises(PackageError, match="holds a login") as caught:
        baking.render(options, HERE, (), laptop.client)
    assert "hunter2" not in str(caught.value)


def test_a_container_image_is_baked_without_its_arguments(tmp_path):
    options = load(docker_image="example/app:1", docker_args="-e KEY=hunter2", bootstrap=False)
    text = baking_config(options, "aarch64")
    packed = unpack(text, tmp_path)
    assert "example/app:1" in packed
    assert "hunter2" not in packed
    assert len(text) < 16384

    docker = write(tmp_path / "bin", {"docker": "#!/bin/sh\n"}) / "docker"
    docker.chmod(0o755)
    bake = [sys.executable, "-S", tmp_path / "bake.py"]
    assert "is baked" in subprocess.check_output(bake, env={"PATH": docker.parent}, text=True)


@pytest.mark.parametrize(
    ("lines", "is_docker_first"),
    [
        (["echo $KEY | docker login -u me --password-stdin example.com"], True),
        (["apt-get install -y docker.io", "docker login example.com"], False),
        (["mkdir -p /etc/docker # before docker starts"], False),
    ],
)
def test_docker_is_installed_before_lines_that_run_it(lines, is_docker_first):
    text = baking_config(load(docker_image="example.com/app:1"), HERE, lines)
    steps = [str(step) for step in yaml.safe_load(text)["runcmd"]]
    assert any("bake.py" in step for step in steps[: steps.index(lines[0])]) == is_docker_first


@pytest.mark.slow
def test_this_whole_environment_fits_in_ec2s_user_data():
    assert len(baking_config(load(), HERE)) < 16384
