"""The manual's fault table and these tests are kept in step."""

import ast
import re
from pathlib import Path

from dask_vmprovider import errors

TESTS = Path(__file__).parents[1]
DOCS = TESTS.parent / "docs"


def defined_in(folder):
    """The arguments of each test, by its name."""
    return {
        node.name: {argument.arg for argument in node.args.args}
        for path in folder.rglob("test_*.py")
        if path != Path(__file__)
        for node in ast.parse(path.read_text()).body
        if getattr(node, "name", "").startswith("test_")
    }


def cited(text):
    return set(re.findall(r"`(test_\w+)`", text))


def test_every_test_has_a_row_and_every_row_a_test_on_every_cloud():
    both, _, others = (DOCS / "faults.md").read_text().partition("## Tested in other ways")
    ours = defined_in(TESTS / "faults")
    assert cited(both) == {name for name, takes in ours.items() if takes & {"cloud", "kind"}}
    assert ours.keys() <= cited(both + others) <= defined_in(TESTS).keys()
    rows = re.findall(r"^\| (?!Fault \|).*", both + others, re.MULTILINE)
    assert [row for row in rows if not cited(row)] == []


def test_every_error_is_in_the_troubleshooting_page():
    named = set(re.findall(r"`(\w+Error)`", (DOCS / "troubleshooting.md").read_text()))
    assert named == {name for name in vars(errors) if name.endswith("Error")}
