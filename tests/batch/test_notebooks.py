"""``dask-vm notebook``."""

import asyncio
import json
import signal
import socket
import urllib.error
import urllib.request
from pathlib import Path

import nbformat
import psutil
import pytest
from tornado.websocket import websocket_connect

from dask_vmprovider.errors import ClusterEndedError
from tests.batch.kit import in_a_terminal
from tests.front.test_watching import CHROMIUM, QUIET
from tests.kit import assert_nothing_left, until

pytestmark = pytest.mark.filterwarnings("ignore:Mismatched versions")
SMALL = {"package_sync_only": "dask", "scheduler_options": {"dashboard": False}}


def save_book(name, source):
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(book, name)


def call(url, path, body=None, method=None, token=None):
    base, _, own = url.partition("/lab?token=")
    headers = {"Authorization": f"token {token or own}"}
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(
        urllib.request.Request(base + path, data, headers, method=method)
    ) as r:
        return json.load(r)


def test_a_port_in_use_is_refused_before_any_vm(start_cloud, vm):
    cloud = start_cloud("ec2", guests="none")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = vm("notebook", "--cloud", "ec2", "--port", taken.getsockname()[1], status=2)
    assert "Choose another --port" in said.stderr
    assert cloud.machines == []


@pytest.mark.slow
def test_a_browser_runs_a_cell_on_the_cluster_and_its_save_comes_back(start_cloud):
    from playwright.sync_api import sync_playwright

    cloud = start_cloud("ec2")
    Path("rates.py").write_text("def triple(x): return 3 * x")
    source = "import rates, distributed\n"
    source += "print('answer', distributed.Client().submit(rates.triple, 14).result())"
    save_book("study.ipynb", source)
    flags = ("--cloud", "ec2", "--no-open", "--cpu", "8", "-o", "package_sync_only=dask")
    with in_a_terminal("notebook", *flags) as client:
        try:
            url = client.stdout.readline().strip()
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
                page = browser.new_page()
                page.set_default_timeout(90_000)
                page.goto(url.replace("/lab?", "/lab/tree/study.ipynb?"))
                page.get_by_text("| Idle").wait_for()
                page.locator(".jp-Notebook .cm-content").first.click()
                page.keyboard.press("Shift+Enter")
                page.get_by_text("answer 42").wait_for()
                page.keyboard.press("Control+s")
                until(lambda: "answer 42" in Path("study.ipynb").read_text())
                browser.close()
            assert len(cloud.machines) == 1
        finally:
            client.send_signal(signal.SIGINT)
        assert client.wait(90) == 0
    assert {path.name for path in Path().iterdir()} == {"rates.py", "study.ipynb"}
    assert_nothing_left(cloud)


@pytest.mark.filterwarnings("ignore:.*has changed here too")
def test_it_needs_its_token_keeps_local_work_and_sends_the_last_save(local):
    Path("a.py").write_text("sent")
    Path("secrets.py").touch()
    with local.notebook(**SMALL) as notebook:
        url, token = notebook.url, notebook.url.partition("token=")[2]
        assert [each["name"] for each in call(url, "/api/contents")["content"]] == ["a.py"]
        with pytest.raises(urllib.error.HTTPError, match="403"):
            call(url, "/api/contents", token="wrong")
        (server,) = (
            process
            for process in psutil.Process().children(recursive=True)
            if process.status() != psutil.STATUS_ZOMBIE and "jupyterlab" in process.cmdline()
        )
        listening = {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        assert token not in f"{notebook!r} {server.cmdline()} {list(local.logs(notebook.name))}"

        Path("a.py").write_text("edited here")
        file = {"type": "file", "format": "text"}
        call(url, "/api/contents/a.py", file | {"content": "edited there"}, "PUT")
        until(Path("a (from the VM).py").exists)
        call(url, "/api/contents/last.py", file | {"content": "just now"}, "PUT")
    assert Path("a.py").read_text() == "edited here"
    assert Path("a (from the VM).py").read_text() == "edited there"
    assert Path("last.py").read_text() == "just now"
    assert not local.list()


@pytest.mark.slow
async def test_a_busy_kernel_holds_off_the_idle_timer_and_an_idle_one_does_not(local):
    notebook = await asyncio.to_thread(local.notebook, **SMALL, idle_timeout=8)
    with notebook:
        kernel = call(notebook.url, "/api/kernels", {})["id"]
        address = notebook.url.replace("http", "ws").replace(
            "/lab", f"/api/kernels/{kernel}/channels"
        )
        channel = await websocket_connect(address)
        header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
        content = {"code": "import time; time.sleep(20)", "silent": False}
        message = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
        await channel.write_message(json.dumps(message | {"channel": "shell"}))
        while json.loads(await channel.read_message())["msg_type"] != "execute_reply":
            pass
        channel.close()
        assert local.get(notebook.name).state == "running"
        with pytest.raises(ClusterEndedError, match="idle_timeout"):
            await asyncio.to_thread(notebook.wait)
