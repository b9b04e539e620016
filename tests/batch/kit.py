"""What the tests of batches and commands share."""

import json
import subprocess
import sys
from pathlib import Path

from tests.front.kit import CHEAP_FLAGS

LOCAL = ("--cloud", "local", *CHEAP_FLAGS)
AWKWARD = [
    "two  words",
    'it\'s "quoted"',
    "$(touch hacked) `touch hacked`; touch hacked",
    "--help",
    "-",
    "naïve 数据 🙂",
    "../../outside",
    "a\\b {} * [x]",
]


def in_a_terminal(*words):
    """Start the command line so that it hears Ctrl-C, which a background job's children do not."""
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += "from dask_vmprovider.cli import main; main()"
    return subprocess.Popen([sys.executable, "-c", code, *words], stdout=subprocess.PIPE, text=True)


def outcomes(results="results"):
    """Each task's status and folder, by its input."""
    found = {}
    for path in Path(results).glob("*/status.json"):
        status = json.loads(path.read_text(encoding="utf-8"))
        key = status["input"] if isinstance(status["input"], str) else (*status["input"].values(),)
        assert key not in found
        found[key] = status | {"folder": path.parent}
    return found


def text_of(status, name="stdout"):
    return (status["folder"] / name).read_text(encoding="utf-8")
