"""The project as it is installed, outside the checkout."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
slow = pytest.mark.slow


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def source(kind, folder):
    """Something for pip to install."""
    if kind != "git":
        run(find_uv_bin(), "build", f"--{kind}", "--out-dir", folder, ROOT, cwd=folder)
        return next(folder.glob("dask_vmprovider-*"))
    repository = folder / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *words, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "kind",
    [
        "wheel",
        pytest.param("sdist", marks=slow),
        pytest.param("git", marks=slow),
    ],
)
def test_an_installed_copy_runs_the_demo_and_the_command_line(kind, tmp_path):
    uv, programs = find_uv_bin(), tmp_path / "venv" / "bin"
    run(uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(uv, "pip", "install", "--python", programs / "python", source(kind, tmp_path), cwd=tmp_path)
    (tmp_path / "work").mkdir()
    shutil.copy(ROOT / "examples" / "local.py", tmp_path / "work")

    assert run(programs / "python", "local.py", cwd=tmp_path / "work") == "sum: 49999995000000\n"
    assert "doctor" in run(programs / "dask", "vm", "--help", cwd=tmp_path)
    assert "doctor" in run(programs / "dask-vm", "--help", cwd=tmp_path)
    assert list(tmp_path.glob("venv/lib/*/site-packages/dask_vmprovider/py.typed"))


def test_what_runs_on_a_vm_is_python_3_8_syntax():
    paths = [*(ROOT / "dask_vmprovider/agent").rglob("*.py"), ROOT / "cloud-init/stub.py"]
    paths.append(ROOT / "dask_vmprovider/gcp/tpu/release.py")
    for path in paths:
        ast.parse(path.read_text(encoding="utf-8"), str(path), feature_version=(3, 8))
    assert len(paths) > 20


def test_the_client_imports_nothing_that_windows_lacks():
    script = """
import importlib, pkgutil, sys
import boto3, click, distributed, googleapiclient.discovery, rich.console
for name in ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"):
    sys.modules[name] = None
import dask_vmprovider
for module in pkgutil.walk_packages(dask_vmprovider.__path__, "dask_vmprovider."):
    if not module.name.endswith("__main__"):
        print(importlib.import_module(module.name).__name__)
"""
    assert "dask_vmprovider.aws.provider" in run(sys.executable, "-c", script, cwd=ROOT).split()
