"""Swaps the changed files of pure Python wheels, which needs no installer and no index."""

from __future__ import annotations

import csv
import io
import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any, Mapping

from .. import workdir
from . import packages
from .tools import Tools

_NEEDS_INSTALLER = re.compile(r"^[^/]+\.(dist-info|data)/|\.(so|pyd|dylib|dll|pth)$")
_RUNNING = ("dask", "distributed")
"""A nanny has imported these, so it has to start again."""


def swap(before: Mapping[str, Any], tools: Tools) -> bool:
    """Go from the installed spec to that of ``tools``. False, with nothing done, if it cannot."""
    if {**before, "targets": None} != {**tools.spec, "targets": None}:
        return False
    state = packages.read_state(tools.context.home)
    old, new = state["packages"], {each["name"]: each for each in tools.target["packages"]}
    if old.keys() != new.keys() or state["conda"] != tools.target["conda"]:
        return False
    changed = [name for name in new if new[name] != old[name]]
    swaps = []
    for name in changed:
        file = (new[name].get("wheels") or [{}])[0].get("file", "")
        if name in _RUNNING or not file.endswith("-any.whl"):
            return False
        swaps.append(_Swap(tools.context.fetch(file), tools.context.home / "env"))
        if not swaps[-1].is_possible:
            return False
    # Should this be cut short, they are neither the old version nor the new.
    tools.write(
        packages.STATE, json.dumps({**state, "packages": {**old, **dict.fromkeys(changed)}})
    )
    for name, each in zip(changed, swaps):
        each.apply()
        tools.context.log(f"Files replaced in {name}: {len(each.fresh) + len(each.gone)}.")
    tools.write(packages.STATE, json.dumps({**state, "packages": new}))
    return True


class _Swap:
    def __init__(self, wheel: Path, prefix: Path) -> None:
        self._wheel = wheel
        record = "-".join(wheel.name.split("-")[:2]) + ".dist-info/RECORD"
        found = [
            p for site in ("lib/*", "Lib") for p in prefix.glob(f"{site}/site-packages/{record}")
        ]
        self.is_possible = bool(found)
        if not found:
            return
        self._record = found[0]
        with zipfile.ZipFile(wheel) as archive:
            self._theirs = _rows(archive.read(record).decode())
        self._ours = _rows(self._record.read_text(encoding="utf-8"))
        self.fresh = [name for name, row in self._theirs.items() if self._ours.get(name) != row]
        # The installer has added launchers, and notes of its own.
        self.gone = [
            name
            for name in self._ours.keys() - self._theirs.keys()
            if not name.startswith(("../", record.partition("/")[0]))
        ]
        self.is_possible = not any(map(_NEEDS_INSTALLER.search, self.fresh + self.gone))

    def apply(self) -> None:
        site = self._record.parents[1]
        workdir.remove(site, self.gone)
        with zipfile.ZipFile(self._wheel) as archive:
            for name in self.fresh:
                executable = bool(archive.getinfo(name).external_attr >> 16 & 0o100)
                with archive.open(name) as source, workdir.replacing(
                    site / name, executable
                ) as copy:
                    shutil.copyfileobj(source, copy)
        rows, text = {**self._ours, **self._theirs}, io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            row for name, row in rows.items() if name not in self.gone
        )
        with workdir.replacing(self._record, False) as file:
            file.write(text.getvalue().encode())


def _rows(record: str) -> dict[str, list[str]]:
    return {row[0]: row for row in csv.reader(record.splitlines()) if row}
