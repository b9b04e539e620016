"""The HTML templates, with no cluster."""

import html
import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import jinja2
import pytest

from dask_vmprovider.boot import bundle
from dask_vmprovider.placement.cost import Cost
from dask_vmprovider.ui import rendering
from dask_vmprovider.ui.progress.notebook import NotebookProgress
from dask_vmprovider.ui.report import Report
from dask_vmprovider.ui.report.model import Change, Life, Sample
from tests.front.kit import HOSTILE, assert_is_text


def report_of(text, vms=1):
    """A report that has ``text`` wherever a cluster or its user can put some."""
    names = [f"{text}-{number}" for number in range(vms)]
    return Report(
        name=text,
        id=text,
        cloud=text,
        location={"region": text},
        created=0,
        until=100,
        ended=text,
        is_complete=False,
        cost=Cost(0, 2),
        vms=[Life(name, text, text, 0.5, 2) for name in names],
        history=[Change(25, name, "joined", text) for name in names],
        errors=[text],
        computations=[{"start": 30, "stop": 40, "tasks": 3, "names": [text]}],
        tasks=[{"name": text, "finished": 1200, "failed": 2, "seconds": 1.5}],
        exceptions=[{"exception": text, "task": text, "traceback": f"first\n{text}"}] * 2,
        events=[{"time": 30, "action": text, "worker": text}],
        samples=[Sample(50, 4, 1, 100, 2**30, 2**32, 0)],
    )


def test_text_stays_text_in_every_part_of_the_report():
    page = report_of(HOSTILE).to_html()
    assert_is_text(page)
    assert page.count("&lt;img src=x") == report_of("MARK").to_html().count("MARK") > 15
    assert "<pre>first\n&lt;img" in page


def test_a_notebook_gets_the_whole_report_in_a_frame():
    report = report_of(HOSTILE)
    (page,) = re.findall(r'<iframe sandbox [^>]*srcdoc="([^"<]*)">', report._repr_html_())
    assert html.unescape(page) == report.to_html().rstrip()


def test_a_note_in_a_notebook_stays_text():
    progress = NotebookProgress()
    progress.say(HOSTILE)
    assert_is_text(progress.widget.value)


def test_a_bar_covers_its_share_of_the_time():
    page = report_of("a").to_html()
    assert 'style="left:25.0%;width:75.000%;background:#1e8e3e" title="joined 1:15 a"' in page


def test_a_large_cluster_is_cut_short():
    page = report_of("a", vms=1600).to_html()
    assert page.count('title="joined') == 300
    for left_out in ("1,300", "1,100", "1,101"):  # lanes, VMs and events
        assert f"And {left_out} more" in page


def test_a_value_that_is_missing_is_an_error():
    with pytest.raises(jinja2.UndefinedError):
        rendering.render("report.html")


def test_the_library_of_a_detached_cluster_has_the_templates():
    templates = Path(rendering.__file__).with_name("templates").iterdir()
    with zipfile.ZipFile(io.BytesIO(bundle.library_zip())) as library:
        shipped = {Path(name).name for name in library.namelist() if "/ui/templates/" in name}
    assert shipped == {path.name for path in templates} >= {"report.html"}


def test_no_template_is_loaded_on_import():
    script = """
import sys
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
from dask_vmprovider import LocalVMCluster, Manager
assert not [path for path in opened if "/ui/templates/" in path]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
