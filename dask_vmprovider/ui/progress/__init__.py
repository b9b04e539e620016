"""Showing each VM's stage: live in a terminal, as a widget in a notebook, or as plain lines."""

from __future__ import annotations

import importlib.util
import sys

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.session.listener import Listener, PlainListener


def for_options(options: Options) -> Listener:
    mode = options.progress
    if mode == "auto":
        mode = "plain" if options.debug else "none" if options.silence_logs else _fitting_mode()
    if mode == "rich":
        from dask_vmprovider.ui.progress.terminal import TerminalProgress

        return TerminalProgress()
    if mode == "widget":
        if not importlib.util.find_spec("ipywidgets"):
            raise ConfigurationError('progress="widget" needs ipywidgets.', "Install it.")
        from dask_vmprovider.ui.progress.notebook import NotebookProgress

        return NotebookProgress()
    return PlainListener(every_vm=options.debug) if mode == "plain" else Listener()


def _fitting_mode() -> str:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return "widget" if importlib.util.find_spec("ipywidgets") else "plain"
    return "rich" if sys.stderr and sys.stderr.isatty() else "plain"
