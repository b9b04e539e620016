"""The report, the notebook's view and the dashboard."""

import asyncio
import importlib
import json
import os
import shutil
import urllib.request
from pathlib import Path

import nbformat
import pytest
import yaml
from distributed import Client, wait
from nbclient import NotebookClient
from rich.console import Console
from tornado.httpclient import AsyncHTTPClient
from tornado.websocket import websocket_connect

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.ui.progress import terminal
from tests.front.kit import HOSTILE, assert_inert, assert_is_text
from tests.kit import CHEAP, assert_nothing_left, until

ROOT = Path(__file__).parents[2]
CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--disable-gpu", "--disable-quic", "--no-first-run"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def test_the_report_and_the_view_tell_what_happened_as_text(launch, local, vm, tmp_path):
    secret = {"TOKEN": "hunter2-hunter2"}
    cluster = launch("local", name=HOSTILE, n_workers=1, env_vars=secret, prices={"process": 36})
    summary, controls, refusal = cluster._widget().children
    _, size, scale, least, most, adapt = controls.children

    def fail(text):
        print(text, flush=True)
        raise ValueError(text + os.environ["TOKEN"])

    with Client(cluster) as client:
        client.gather(client.map(abs, range(10)))
        wait(client.submit(fail, HOSTILE, key=HOSTILE))
        assert_is_text(client._repr_html_())
    logs = until(lambda: "[red]" in (text := vm("logs", HOSTILE).stdout) and text)
    assert_inert(logs)
    until(lambda: any(sample.threads for sample in cluster.report().samples))
    assert cluster.report().cost.hourly == 72
    assert "$72.00 an hour" in summary.value
    assert_is_text(summary.value)
    console = Console(force_terminal=True, width=200)
    with console.capture() as screen:
        console.print(terminal.render(cluster._session.snapshot()))
    assert "[red] OR" in screen.get()
    assert_inert(screen.get())

    least.value, most.value = 3, 2
    adapt.click()
    assert "above the maximum" in refusal.value
    size.value = 0
    scale.click()
    until(lambda: "0 of 0 worker VMs" in summary.value and not cluster.workers)
    cluster.close()
    until(lambda: ">ended<" in summary.value and scale.disabled)

    report = cluster.report()
    assert report.to_json() == local.report(HOSTILE).to_json()
    data = json.loads(report.save(tmp_path / "report.json").read_text())
    assert (data["name"], data["is_complete"], data["cost"]["hourly"]) == (HOSTILE, True, 0)
    assert {kind["name"]: kind["finished"] for kind in data["tasks"]}["abs"] == 10
    assert sum(each["tasks"] for each in data["computations"]) == 11
    assert "in fail" in data["exceptions"][0]["traceback"]
    assert "add-worker" in {event["action"] for event in data["events"]}
    assert data["cost"]["total"] == pytest.approx(sum(each["cost"] for each in data["vms"]))
    page = report.to_html()
    assert_is_text(page)
    assert "http:" not in page
    assert "https:" not in page
    assert "hunter2" not in page + report.to_json()
    with pytest.raises(ConfigurationError, match="html"):
        report.save(tmp_path / "report.pdf")


async def test_the_documented_labextension_factory_and_its_dashboard(start_cloud):
    cloud = start_cloud("ec2")
    manual = (ROOT / "docs" / "dask-tools.md").read_text(encoding="utf-8")
    factory = yaml.safe_load(manual.split("```yaml")[1].split("```")[0])["labextension"]["factory"]
    make = getattr(importlib.import_module(factory["module"]), factory["class"])

    # The calls that dask-labextension makes, on the server's own event loop.
    options = {**CHEAP, **factory["kwargs"], "scheduler_options": {}}
    cluster = await make(*factory["args"], **options, asynchronous=True)
    try:
        await cluster.scale(1)
        await cluster.wait_for_workers(1)
        (worker,) = cluster.scheduler_info["workers"].values()
        assert worker["nthreads"] * worker["memory_limit"] > 0
        adaptive = cluster.adapt(minimum=1, maximum=2)
        model = [cluster.scheduler_address, adaptive.minimum, adaptive.maximum]
        assert json.dumps(model).startswith('["tls://')

        address = cluster.dashboard_link.removesuffix("/status")
        assert address.startswith("http://127.0.0.1:")
        metrics = await AsyncHTTPClient().fetch(f"{address}/metrics", request_timeout=90)
        assert b"dask_scheduler_workers" in metrics.body
        socket = await websocket_connect(f"ws{address.removeprefix('http')}/eventstream")
        await socket.write_message(json.dumps({"name": "ping"}))
        heard = [json.loads(await asyncio.wait_for(socket.read_message(), 90)) for _ in range(2)]
        assert [event["name"] for event in heard] == ["add_worker", "pong"]
        socket.close()

        assert "Looking up prices" in cluster._repr_html_()
        await asyncio.to_thread(until, lambda: " an hour" in cluster._repr_html_())
        assert (await cluster.report()).cost.hourly > 0
    finally:
        await cluster.close()
    assert (cluster.dashboard_link, cluster.scheduler_address[:3]) == ("", "tls")
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_the_example_notebook_runs(local, tmp_path):
    for name, value in CHEAP.items():
        if name != "progress":
            os.environ[f"DASK_VMPROVIDER__LOCAL__{name.upper()}"] = str(value)
    os.environ["IPYTHONDIR"] = os.environ["JUPYTER_RUNTIME_DIR"] = str(tmp_path)
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    resources = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=200, startup_timeout=120, resources=resources).execute()

    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    views = [data for data in shown if "application/vnd.jupyter.widget-view+json" in data]
    assert any("1 of 1 worker VMs joined" in data.get("text/html", "") for data in views)
    assert "Timeline" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not local.list()


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
def test_a_browser_sees_live_updates_through_the_tunnel(launch, start_cloud):
    from playwright.sync_api import sync_playwright

    cluster = launch(start_cloud("ec2"), n_workers=1, scheduler_options={})
    drawn = """name => window.Bokeh?.documents[0]?.is_idle && [...Bokeh.documents[0].all_models]
        .some(model => model.type == "ColumnDataSource" && model.data.name?.includes(name))"""
    with urllib.request.urlopen(cluster.dashboard_link) as reply:
        assert b"Dask" in reply.read()
    with Client(cluster) as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page()
        page.set_default_timeout(120_000)
        held = [client.submit(abs, 1, key="before-1")]
        page.goto(cluster.dashboard_link)
        page.wait_for_function(drawn, arg="before")
        assert not page.evaluate(drawn, "after")

        held.append(client.submit(abs, 2, key="after-1"))
        page.wait_for_function(drawn, arg="after")
        browser.close()
