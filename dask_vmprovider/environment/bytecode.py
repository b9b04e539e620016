"""The bytecode of the modules that this process has imported, which the VMs will import too.

Compiling them takes a new VM about as long as installing them, and this computer has done it.
"""

from __future__ import annotations

import marshal
import sys
import zipfile
from collections.abc import Iterable, Iterator
from importlib import machinery, util
from pathlib import Path

from dask_vmprovider.environment.client import Client

LARGEST = 16 << 20
"""More would seldom arrive before the VMs have compiled it themselves."""
_CHECKED_HASH = (0b11).to_bytes(4, "little")


def imported(client: Client, packages: Iterable[str]) -> list[str]:
    """The modules in use that belong to these packages, in the order of their import."""
    known = [client.packages[name] for name in packages if name in client.packages]
    tops = {top for package in known if not package.editable for top in package.modules}
    return [name for name in client.loaded if name.partition(".")[0] in tops]


def pack(modules: Iterable[str], archive: Path) -> None:
    """Each entry has its source's hash, so a VM ignores it unless its own file is the same."""
    with archive.open("wb") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, compiled in _compiled(modules):
            if file.tell() > LARGEST:
                break
            if name not in zipped.NameToInfo:  # a file may be imported under two names
                zipped.writestr(name, compiled)


def _compiled(modules: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    # With -O, the bytecode at hand lacks the assertions.
    for name in () if sys.flags.optimize else modules:
        try:
            spec = object.__getattribute__(sys.modules[name], "__spec__")  # getattr wakes some
            if not isinstance(spec.loader, machinery.SourceFileLoader):
                continue
            source = Path(spec.origin)
            code = spec.loader.get_code(spec.name)
            header = util.MAGIC_NUMBER + _CHECKED_HASH + util.source_hash(source.read_bytes())
        except (KeyError, AttributeError, ImportError, OSError, SyntaxError):
            continue
        depth = spec.name.count(".") + 1 + (source.stem == "__init__")
        yield "/".join(source.parts[-depth:]), header + marshal.dumps(code)
