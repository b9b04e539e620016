"""What an image of ``dask-vm bake`` holds, and what a start from it installs."""

import json
import shutil

import pytest

from dask_vmprovider.agent.install import image
from dask_vmprovider.agent.steps import Failure
from tests.environment.kit import Machine, write

LINES = ["apt-get install -y libgl1", "echo hunter2 > /dev/null"]


def machine(folder):
    return Machine(folder / "var/lib/dask-vm")


@pytest.fixture
def bake(laptop, tmp_path):
    """Bakes the laptop's environment, and gives a VM that has booted from the image."""

    def bake():
        environment = laptop.resolve()
        baker = machine(tmp_path / "baker").install(environment)
        image.save(environment.spec, LINES, environment.secrets, baker._context(environment))
        shutil.copytree(tmp_path / "baker/opt", tmp_path / "booted/opt", symlinks=True)
        return machine(tmp_path / "booted")

    return bake


def test_a_start_installs_only_what_has_changed_and_the_image_has_no_secret(
    bake, laptop, index, start_index, tmp_path, monkeypatch
):
    private = start_index("private", login="jo:hunter2-long")
    private.add("models")
    for name in ("kept", "raised", "dropped", "added"):
        index.add(name)
    index.add("raised", "2.0")
    monkeypatch.setenv("UV_INDEX", f"http://jo:hunter2-long@{private.host}/")
    laptop.install("kept", "raised==1.0", "dropped", "models")
    write(laptop.work, {"settings.py": "password = 'hunter2'"})
    vm = bake()
    files = [p for p in (tmp_path / "booted").rglob("*") if p.is_file() and not p.is_symlink()]
    assert any(path.name.startswith("models") for path in files)
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []

    laptop.install("raised==2.0", "added")
    laptop.uninstall("dropped")
    write(laptop.work, {"settings.py": "password = 'changed'"})
    environment = laptop.resolve()
    monkeypatch.delenv("UV_CACHE_DIR")
    index.requests[:], private.requests[:] = [], []
    vm.install(environment)

    fetched = {path.split("/")[1] for path in index.requests + private.requests}
    assert fetched - {"uv"} == {"raised", "added"}
    assert {"kept": "1.0", "raised": "2.0", "models": "1.0"}.items() <= vm.versions.items()
    assert "dropped" not in vm.versions
    assert vm.python("import settings; print(settings.password)") == "changed"
    assert "The image lacks this release of: added, raised." in vm.log


def test_only_the_lines_that_follow_the_baked_ones_run(tmp_path):
    context = machine(tmp_path)._context(None)
    image.save({"kind": "docker"}, LINES, [], context)
    assert image.lines_to_run([*LINES, "mount /data"], context) == ["mount /data"]
    assert image.lines_to_run(LINES[::-1], context) == LINES[::-1]

    contents = tmp_path / "opt/dask-vm/image/contents.json"
    contents.write_text(json.dumps({"format": image.FORMAT + 1}))
    with pytest.raises(Failure, match="A later release baked this image"):
        image.lines_to_run(LINES, context)
