"""The options page, the schema, and the docstrings of which the API reference is made."""

import inspect
import json
import pkgutil
import re
import runpy
import typing

import jsonschema
import pytest
import yaml

from tests.docs.kit import DOCS, ROOT, blocks

LISTED = re.findall(r"^\.\. auto\w+:: ([\w.]+)", (DOCS / "api.md").read_text(), re.MULTILINE)


def listed():
    for each in map(pkgutil.resolve_name, LISTED):
        if not inspect.ismodule(each):
            yield each
        elif each.__name__ != "dask_vmprovider.errors":
            yield from (v for v in vars(each).values() if inspect.getmodule(v) is each)


def members(cls):
    """Its public methods and properties by name, but for Dask's own."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dask_vmprovider.")]
    names = sorted({name for base in ours for name in vars(base)})
    found = {name: getattr(cls, name) for name in names if name[0] != "_" or name == "__call__"}
    return {k: v for k, v in found.items() if inspect.isroutine(v) or isinstance(v, property)}


PUBLIC = {each.__name__: each for each in listed() if inspect.isfunction(each)} | {
    f"{cls.__name__}.{name}": member
    for cls in listed()
    if inspect.isclass(cls) and not re.fullmatch("(GCP|EC2|AzureVM|LocalVM)Cluster", cls.__name__)
    for name, member in members(cls).items()
}


def sections(docstring):
    """A numpydoc docstring's texts by title."""
    parts = re.split(r"^(\w+)\n-{3,}\n", docstring, flags=re.MULTILINE)[1:]
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_member_has_a_real_type_and_documents_its_parameters_and_result(name):
    member = PUBLIC[name]
    assert member.__doc__
    call = member.fget if isinstance(member, property) else member
    result = inspect.signature(next(iter(typing.get_overloads(call)), call)).return_annotation
    assert result not in ("Any", inspect.Signature.empty)

    found = sections(inspect.getdoc(member))
    documented = re.findall(r"^\**(\w+)\n +\S", found.get("Parameters", ""), re.MULTILINE)
    assert documented == [each for each in inspect.signature(call).parameters if each != "self"]
    if not isinstance(member, property):
        gives_nothing = result in ("None", "awaitable.Nothing", "Awaitable[None] | None")
        assert ("Returns" in found) != gives_nothing


def test_the_api_reference_covers_the_main_classes():
    wanted = {"VMCluster.plan", "VMCluster.close", "Manager.list", "Job.wait", "function"}
    assert wanted <= PUBLIC.keys()


def test_the_options_page_and_the_schema_are_current():
    for name, render in runpy.run_path(str(DOCS / "generate.py"))["PAGES"].items():
        assert (DOCS / name).read_text(encoding="utf-8") == render(), "run `make docs`"


def test_the_schema_tells_good_from_bad():
    schema = json.loads((DOCS / "vmprovider.schema.json").read_text())
    example = (ROOT / "examples/vmprovider.yaml").read_text()
    for good in (example, *blocks(DOCS / "configuration.md", "yaml")):
        jsonschema.validate(yaml.safe_load(good), schema)
    for bad in ({"n_worker": 1}, {"name": ["a"]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"vmprovider": {"gcp": bad}}, schema)
