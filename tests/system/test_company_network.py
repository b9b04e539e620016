"""A laptop with no route to the VMs: through a real Squid, a real ssh -W, and IAP's stand-in."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clouds import guests, make_cloud
from tests.clouds.gce.iap import Iap
from tests.kit import CHEAP, CLASSES, assert_nothing_left, until
from tests.network.kit import assert_kept_secret
from tests.system import company

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def on_laptop(monkeypatch):
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("network namespaces need root on Linux")
    if not all(map(shutil.which, ("squid", "sshd", "ssh"))):
        pytest.fail("run `python -m tests.clouds.system` first, to install Squid and OpenSSH")
    monkeypatch.setattr(guests.ProcessHost, "api_address", company.GATEWAY)
    monkeypatch.setenv("TEST_GUARD_ALLOW", f"{company.GATEWAY}/32")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with company.laptop() as prefix:
        yield prefix


@pytest.mark.parametrize(
    ("kind", "route"), [("ec2", "squid"), ("gce", "variables"), ("ec2", "ssh"), ("gce", "iap")]
)
def test_a_days_work_goes_through_a_gateway_that_is_cut_in_a_gather(
    kind, route, on_laptop, tmp_path
):
    with make_cloud(kind) as cloud, contextlib.ExitStack() as stack:
        os.environ.update(cloud.environ())
        if route == "iap":
            gateway, options = Iap(cloud, tmp_path), {"tunnel": "iap", "public_ip": False}
            os.environ.update(gateway.environ)
        else:
            gateway = company.Bastion() if route == "ssh" else company.Squid()
            options = dict(gateway.options)
        stack.callback(gateway.close)
        variables = {"https_proxy": options.pop("proxy")} if route == "variables" else {}
        options |= {**CHEAP, "n_workers": 2, "scheduler_options": {}, "progress": "plain"}
        idle = company.IDLE_SECONDS + 10 if route == "squid" else 0
        job = json.dumps({"cluster_class": CLASSES[kind], "options": options, "idle": idle})
        log = stack.enter_context((tmp_path / "log").open("w+"))
        stack.callback(lambda: print((tmp_path / "log").read_text()))
        laptop = subprocess.Popen(
            [*on_laptop, sys.executable, Path(__file__).with_name("laptop.py"), job],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        stack.enter_context(laptop)
        stack.callback(laptop.kill)
        seen = {}
        for line in laptop.stdout:
            seen |= json.loads(line)
            if seen.pop("gathering", None):
                before = company.bytes_to_laptop()
                until(lambda: company.bytes_to_laptop() - before > 100_000_000)  # noqa: B023
                assert company.bytes_to_laptop() - before < 400_000_000, "the cut comes too late"
                gateway.cut()
                print(file=laptop.stdin, flush=True)
        assert laptop.wait() == 0

        gathered, said = seen.pop("gathered"), (tmp_path / "log").read_text()
        if route == "iap":
            assert gathered is True
            assert gateway.resumptions
        else:
            assert gathered in ("CommClosedError", "FutureCancelledError")
            assert "The connection to the scheduler was cut" in said
        assert seen == {
            **{"is_direct": False, "total": 4e6, "dashboard": True, "long_call": 2},
            **{"total_after": 3, "dashboard_after": True, "workers": 3},
        }
        is_proxied = route in ("squid", "variables")
        assert guests.boot_settings(cloud.machines[0])["port"] == (443 if is_proxied else 8788)
        assert_kept_secret("hunter2", cloud, said)
        assert_nothing_left(cloud)
