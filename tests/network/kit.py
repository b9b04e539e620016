"""What the tests of routes share."""

import os
import shlex
import sys
import urllib.request
from pathlib import Path

from tests.clouds.guests import boot_settings

NETCAT = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("netcat.py"))])
USUAL_PORT = {"hub_port": 8788}
"""Only root may listen on 443."""


def page(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=60
    ) as reply:
        return reply.read()


def assert_kept_secret(secret, cloud, *texts):
    """It is in no text, no file of the state folder, and no user-data."""
    saved = [p.read_text() for p in Path(os.environ["DASK_VM_HOME"]).rglob("*") if p.is_file()]
    assert saved
    assert all(map(boot_settings, cloud.machines))
    for text in (*texts, *saved, *(machine.user_data for machine in cloud.machines)):
        assert secret not in str(text)
