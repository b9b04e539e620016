"""Sphinx's settings for the manual: `make docs`."""

import re

from dask_vmprovider import __version__

project = "dask_vmprovider"
release = __version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinxcontrib.mermaid",
]
exclude_patterns = ["_build"]

html_theme = "furo"
html_title = project
html_show_copyright = False
html_show_sourcelink = False
copybutton_exclude = ".linenos, .gp, .go"

# The anchors and the diagrams are written as GitHub reads them.
myst_heading_anchors = 3
myst_fence_as_directive = ["mermaid"]

default_role = "code"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "groupwise"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
python_use_unqualified_type_names = True
napoleon_use_ivar = True


def add_menu(app, name, source):
    """Make the menu from the front page's lists, so that the page can stay plain Markdown."""
    if name != "index":
        return
    for caption, section in re.findall(r"^## (.*)\n\n((?:- .*\n)+)", source[0], re.MULTILINE):
        pages = "\n".join(re.findall(r"\]\((.*)\.md\)", section))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_menu)
