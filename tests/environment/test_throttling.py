"""Servers that refuse for a while. The installers are real, and the agent's clock is not."""

import email.utils
import io
import json
import os
import tarfile
import time

import pytest

from dask_vmprovider.agent.clouds import Cloud
from dask_vmprovider.agent.install import docker, interpreter, throttling
from dask_vmprovider.agent.install.tools import Tools
from dask_vmprovider.agent.steps import Context, Failure
from tests.environment.kit import write


class Clock:
    def __init__(self):
        self.pauses = []
        self.sleep = self.pauses.append
        self.time = time.time

    def monotonic(self):
        return sum(self.pauses)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(throttling, "time", clock := Clock())
    # uv would wait between tries of its own, by the real clock.
    env = Tools.uv_env.func
    hasty = property(lambda tools: {**env(tools), "UV_HTTP_RETRIES": "0"})
    monkeypatch.setattr(Tools, "uv_env", hasty)
    return clock


@pytest.fixture
def environment(index, laptop):
    index.add("lib")
    laptop.install("--no-cache", "lib")
    environment = laptop.resolve()
    os.environ.pop("UV_CACHE_DIR")
    return environment


def throttle(index, clock, prefix, seconds, status=429, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    index.refusal = lambda path: (
        path.startswith(prefix) and clock.monotonic() < seconds and (status, headers)
    )


@pytest.mark.parametrize(("prefix", "status"), [("/uv/", 503), ("/lib/", 429), ("/lib/", 503)])
def test_minutes_of_throttling_are_waited_out(index, environment, vm, clock, prefix, status):
    throttle(index, clock, prefix, 200, status)
    assert vm.install(environment).versions == {"lib": "1.0"}
    assert 200 <= clock.monotonic() < 300
    assert len(set(clock.pauses)) == len(clock.pauses) < 20
    assert any("Trying again in" in line for line in vm.log)


@pytest.mark.parametrize(("prefix", "form"), [("/uv/", "date"), ("/lib/", "seconds")])
def test_retry_after_is_obeyed(index, environment, vm, clock, prefix, form):
    when = {"seconds": 150, "date": email.utils.formatdate(time.time() + 150, usegmt=True)}
    throttle(index, clock, prefix, 1, Retry_After=when[form])
    assert vm.install(environment).versions == {"lib": "1.0"}
    (pause,) = clock.pauses
    assert 100 < pause < 160


@pytest.mark.parametrize(("prefix", "retry_after"), [("/uv/", "nan"), ("/lib/", 86400)])
def test_endless_throttling_is_the_indexs_fault(index, environment, vm, clock, prefix, retry_after):
    throttle(index, clock, prefix, float("inf"), Retry_After=retry_after)
    with pytest.raises(Failure) as caught:
        vm.install(environment)
    assert caught.value.kind == "index"
    assert "429" in caught.value.cause
    assert "mirror" in caught.value.remedy
    assert clock.monotonic() == (0 if retry_after == 86400 else pytest.approx(300))


@pytest.mark.parametrize("prefix", ["/uv/", "/lib/"])
def test_a_missing_file_is_not_waited_for(index, environment, vm, clock, prefix):
    throttle(index, clock, prefix, float("inf"), 404)
    with pytest.raises(Failure) as caught:
        vm.install(environment)
    assert (caught.value.kind, clock.pauses) == ("install", [])


def test_a_download_that_is_cut_short_is_repeated(index, environment, vm, clock):
    throttle(index, clock, "/uv/", 0.1, 200, Content_Length=1000)
    assert vm.install(environment).versions == {"lib": "1.0"}


@pytest.mark.slow
def test_uvs_python_is_waited_for_if_conda_forge_fails(index, environment, vm, clock, monkeypatch):
    throttle(index, clock, "/python/", float("inf"))
    source = {"url": f"{index.url}absent", "sha256": "", "channel": index.url}
    spec = {
        **environment.spec,
        **{"python": "3.12", "python_patch": "3.12.8", "python_mirror": f"{index.url}python"},
        "micromamba": dict.fromkeys(environment.spec["micromamba"], source),
    }
    monkeypatch.setattr(interpreter, "_on_image", lambda version: None)
    with pytest.raises(Failure) as caught:
        interpreter.create(Tools(spec, Context(vm.home, Cloud(), print, None)), vm.home / "env")
    assert (caught.value.kind, clock.monotonic()) == ("index", pytest.approx(300))
    assert "/absent" in index.requests


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["/channel/noarch/repodata", "/channel/noarch/lib-"])
def test_micromamba_waits_for_a_channel(index, environment, vm, clock, prefix):
    record = {"name": "lib", "version": "1.0", "build": "0", "build_number": 0, "depends": []}
    channel = index.folder / "channel"
    write(
        channel, {"noarch/repodata.json": json.dumps({"packages": {"lib-1.0-0.tar.bz2": record}})}
    )
    with tarfile.open(channel / "noarch/lib-1.0-0.tar.bz2", "w:bz2") as package:
        for name, text in {"info/index.json": json.dumps(record), "info/files": ""}.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            package.addfile(member, io.BytesIO(text.encode()))
    sources = environment.spec["micromamba"].items()
    sources = {name: {**each, "channel": f"{index.url}channel"} for name, each in sources}
    tools = Tools({"micromamba": sources}, Context(vm.home, Cloud(), print, None))
    command = tools.micromamba("create", vm.home / "env", "lib")
    throttle(index, clock, prefix, 0.1)
    tools.run(command, "Installing lib")
    assert (vm.home / "env/conda-meta/lib-1.0-0.json").exists()
    assert len(clock.pauses) == 1


_REFUSES_TWICE = """#!/bin/sh
case " $* " in *" inspect "*) exit 1;; *" {verb} "*) ;; *) exit 0;; esac
echo >> "$0.tries"
[ "$(wc -l < "$0.tries")" -gt 2 ] || {{ echo '{said}' >&2; exit 1; }}
"""


@pytest.mark.parametrize(
    ("verb", "said"),
    [
        ("pull", "Error response from daemon: toomanyrequests: You have reached your pull rate"),
        ("pull", "Error response from daemon: received unexpected HTTP status: 502 Bad Gateway"),
        ("update", "E: Could not get lock /var/lib/apt/lists/lock. It is held by process 7"),
        ("install", "E: Failed to fetch http://127.0.0.1:1/a.deb  503  Service Unavailable"),
    ],
)
def test_docker_and_apt_are_tried_again(tmp_path, monkeypatch, vm, clock, verb, said):
    script = _REFUSES_TWICE.format(verb=verb, said=said)
    programs = write(tmp_path / "bin", dict.fromkeys(["docker", "apt-get"], script))
    for program in programs.iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    tools = Tools({"image": "app"}, Context(vm.home, Cloud(), print, None))
    docker._apt_install(tools, "docker.io", "Installing Docker")
    docker.pull(tools)
    assert len(clock.pauses) == 2
