"""HTML from the Jinja2 templates in ``templates/``."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from dask_vmprovider.agent.journal import printable

if TYPE_CHECKING:
    import jinja2


def render(template: str, /, **values: object) -> str:
    """Every value is shown as text: escaped, and with no control characters but line breaks."""
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2
    from markupsafe import Markup

    def as_text(value: object) -> object:
        if isinstance(value, Markup):  # the output of a macro
            return value
        return "\n".join(map(printable, str(value).splitlines()))

    return jinja2.Environment(
        loader=jinja2.PackageLoader("dask_vmprovider.ui"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
