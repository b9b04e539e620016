"""``Report``: the report's data, and the forms in which it is shown and saved."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_vmprovider._support import codec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.ui.rendering import render
from dask_vmprovider.ui.report import page
from dask_vmprovider.ui.report.model import ReportData

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """What a cluster did: its VMs, their cost, and the work that they ran."""

    def to_dict(self) -> dict[str, Any]:
        """Give the report as plain data.

        Returns
        -------
        dict
            Its fields, with ``stage_times``, ``utilization`` and the number of the ``format``.
        """
        samples = [sample._asdict() for sample in self.samples]
        stages = [each._asdict() for each in self.stage_times]
        extras = {"samples": samples, "stage_times": stages, "utilization": self.utilization}
        return {"format": FORMAT, **codec.encode(self), **extras}

    def to_json(self) -> str:
        """Give ``to_dict()`` as JSON.

        Returns
        -------
        str
            Indented text.
        """
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        """Give the report as one page.

        Returns
        -------
        str
            HTML that runs no script and loads nothing.
        """
        return page.render(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report to a file.

        Parameters
        ----------
        path
            Its suffix, ".json" or ".html", chooses the format.

        Returns
        -------
        Path
            The file.
        """
        target = Path(path)
        writers = {".json": self.to_json, ".html": self.to_html}
        if target.suffix.lower() not in writers:
            raise ConfigurationError(
                f"The format of {target.name!r} is unknown.", "End the name in .html or .json."
            )
        target.write_text(writers[target.suffix.lower()](), encoding="utf-8", errors="replace")
        return target

    def _repr_html_(self) -> str:
        return render("frame.html", page=self.to_html())

    def __repr__(self) -> str:
        return f"<Report of {self.name!r}: {len(self.vms)} VMs, {dollars(self.cost.total)}>"
