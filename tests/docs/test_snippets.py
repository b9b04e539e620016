"""The examples in the manual's pages agree with the code. Few can run, so they are read."""

import ast
import inspect
import re
import shlex

import pytest

import dask_vmprovider
from dask_vmprovider import Manager, VMCluster
from dask_vmprovider.cli import main
from tests.docs.kit import PAGES, blocks

CLASSES = ("GCPCluster", "EC2Cluster", "AzureVMCluster", "LocalVMCluster")
OBJECTS = {"cluster": VMCluster, "manager": Manager} | {
    name: getattr(dask_vmprovider, name) for name in CLASSES
}
KEY = "AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43


def calls():
    for page in PAGES:
        for block in blocks(page, "python"):
            for node in ast.walk(ast.parse(block, page.name)):
                if isinstance(node, ast.Call):
                    yield ast.unparse(node.func), node


def test_every_cluster_in_an_example_has_valid_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_ed25519.pub").write_text(f"ssh-ed25519 {KEY} me")
    (tmp_path / "requirements.txt").write_text("xarray")
    (tmp_path / "environment.yml").write_text("dependencies: [xarray]")

    made = [(name, call) for name, call in calls() if name.removesuffix(".plan") in CLASSES]
    assert len(made) > 30
    for name, call in made:
        options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        options.pop("asynchronous", None)
        OBJECTS[name.removesuffix(".plan")].options_class.load(options)


def test_every_method_in_an_example_takes_its_arguments():
    found = [(*name.split("."), call) for name, call in calls() if re.fullmatch(r"\w+\.\w+", name)]
    ours = [each for each in found if each[0] in OBJECTS]
    assert len(ours) > 30
    for owner, name, call in ours:
        method = getattr(OBJECTS[owner], name)
        self = [] if inspect.ismethod(method) else [None]
        inspect.signature(method).bind(*self, *call.args, **{k.arg: k for k in call.keywords})


COMMANDS = {
    line
    for page in PAGES
    for block in blocks(page, "sh", "console")
    for line in re.findall(r"^(?:\$ )?dask-vm (.*)", block.replace("\\\n", ""), re.MULTILINE)
}


@pytest.mark.parametrize("line", sorted(COMMANDS))
def test_a_command_line_in_an_example_is_understood(line):
    name, *words = shlex.split(line, comments=True)
    assert main.get_command(None, name).make_context(name, words).args == []
