"""What resolving an environment gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Environment:
    spec: Mapping[str, Any] = field(repr=False)
    """JSON for ``agent.install``. It holds credentials, and the hash of every file."""
    files: Mapping[str, Path] = field(default_factory=dict)
    """By their names in the bundle. Unchanged sources give the same bytes."""
    notes: Sequence[str] = ()
    """What the user should know, a line each."""
    secrets: Sequence[str] = field(default=(), repr=False)
    """What to mask in the VMs' logs."""
    working_files: Mapping[str, Path] = field(default_factory=dict)
    """By their paths in the VMs' working folder."""
    sources: Mapping[str, Path] = field(default_factory=dict)
    """The user's own code among ``files``, by its path under ``site-packages``."""
    imported: Sequence[str] = field(default=(), repr=False)
    """The modules of its packages that this process has imported."""
    resolutions: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What a later plan may reuse, by a digest of all that it depends on."""
