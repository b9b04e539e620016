"""No page or message sends its reader to something that is not there."""

import itertools
import re
import shutil
import subprocess

import pytest

from tests.docs.kit import DOCS, PAGES, ROOT, tokens

FOR_A_CLONE = {"README", "architecture", "adding-a-cloud", "testing", "faults", "benchmarks"}
REPOSITORY_FILE = re.compile(r"(?<![\w/])(?:docs|tests|examples|benchmarks)/\S*|\b[\w-]+\.md\b")


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in tokens(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-")
        for token, title in itertools.pairwise(tokens(page))
        if token.type == "heading_open"
    }


def broken(page):
    """A link may not leave the page's folder, since the site has nothing outside it."""
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        is_there = target.is_file() and target.is_relative_to(page.parent)
        if not is_there or (anchor and anchor not in anchors(target)):
            yield link


def test_every_link_and_anchor_leads_somewhere():
    assert [(page.name, link) for page in PAGES for link in broken(page)] == []


def test_the_quick_check_finds_each_kind_of_broken_link(tmp_path):
    bad = ["gone.md", "page.md#gone", "#gone", "../outside.md", "gone.png"]
    (tmp_path / "outside.md").touch()
    page = tmp_path / "docs" / "page.md"
    page.parent.mkdir()
    page.write_text(
        "# A `title`\n[fine](page.md#a-title) " + " ".join(f"[x]({each})" for each in bad)
    )
    assert list(broken(page)) == bad


def test_the_front_page_and_the_readme_list_every_page():
    names = {page.name for page in DOCS.glob("*.md")}
    assert names - set(links(DOCS / "index.md")) == {"index.md"}
    assert {f"docs/{name}" for name in names} - set(links(ROOT / "README.md")) == set()


def test_a_users_page_names_no_file_of_the_repository():
    named = [
        (page.name, found)
        for page in PAGES
        if page.stem not in FOR_A_CLONE
        for token in tokens(page)
        if token.type in ("text", "code_inline", "fence")
        for found in REPOSITORY_FILE.findall(token.content)
    ]
    assert named == []


def test_no_message_or_docstring_names_a_file_that_the_wheel_lacks():
    named = [
        (str(path.relative_to(ROOT)), found)
        for path in (ROOT / "dask_vmprovider").rglob("*.py")
        for found in REPOSITORY_FILE.findall(path.read_text(encoding="utf-8"))
    ]
    assert named == []


def build_site(folder, addition=""):
    docs = shutil.copytree(DOCS, folder / "docs", ignore=shutil.ignore_patterns("_build"))
    with (docs / "install.md").open("a") as page:
        page.write(addition)
    command = ["make", "site", f"DOCS={docs}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_site_builds_with_an_api_reference_from_the_docstrings(tmp_path):
    result = build_site(tmp_path)
    assert result.returncode == 0, result.stderr
    page = (tmp_path / "docs/_build/html/api.html").read_text(encoding="utf-8")
    for member in ("VMCluster.scale", "VMCluster.plan", "VMCluster.close", "Manager.update"):
        assert f'id="dask_vmprovider.{member}"' in page
    assert "Ask for a number of worker VMs" in page


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_site_does_not_build_with_a_broken_link_or_anchor(tmp_path):
    result = build_site(tmp_path, "\n[a](no-page.md) [b](cost.md#no-anchor) [c](#not-here)\n")
    assert result.returncode != 0
    warnings = "\n".join(line for line in result.stderr.splitlines() if "WARNING" in line)
    assert all(name in warnings for name in ("no-page", "no-anchor", "not-here")), result.stderr
