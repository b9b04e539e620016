"""Result files land inside their folder, whole or not at all, and over no newer work."""

import base64
import contextlib
import hashlib
import io
import json
from pathlib import Path

import pytest

from dask_vmprovider.agent.hub.jobs import Jobs
from dask_vmprovider.agent.runner import results
from dask_vmprovider.agent.wire import Refused
from dask_vmprovider.session.mirror import CarefulMirror, Mirror


def line(*paths, data=b"new", **more):
    files = [{"path": path, "data": base64.b64encode(data).decode()} for path in paths]
    return json.dumps({"files": files, **more}).encode() + b"\n"


def everything(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


class Hub:
    def __init__(self, data, missing=0):
        self.reply = io.BytesIO(data)
        self.reply.length = missing

    def get(self, _):
        return contextlib.nullcontext(self.reply)


def test_nothing_lands_outside(folder, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").write_text("old")
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "file").symlink_to(tmp_path / "outside/kept")
    said, bad = (
        [],
        ["../x", "a/../../x", str(tmp_path / "x"), "link/kept", "", ".", "a\0", "n" * 999],
    )
    mirror = Mirror(folder, said.append)
    lines = [line(name, "task/status.json") for name in bad]
    lines += [line("y", replaces=name) for name in ("..", "", "link")]
    mirror.take(None, "job", b"".join([*lines, line("file", "a/b")]))

    assert everything(tmp_path / "outside") == {"kept": "old"}
    assert {path.name for path in tmp_path.iterdir()} == {"outside", "work"}
    assert everything(folder) == {"file": "new", "a/b": "new"}
    assert (mirror.saved, mirror.unsaved, len(said)) == (2, 11, 11)


def test_a_file_that_is_cut_short_is_absent_and_is_fetched_again(folder):
    file = {"path": "big", "sha256": hashlib.sha256(b"whole").hexdigest()}
    data = json.dumps({"id": "1", "files": [file]}).encode() + b"\n"
    mirror = Mirror(folder, print)
    mirror.take(None, "job", data[:9])
    with pytest.raises(ConnectionError):
        mirror.take(Hub(b"who", missing=2), "job", data[9:])
    assert (everything(folder), mirror.offset, mirror.fetched) == ({}, 9, [])
    mirror.take(Hub(b"whole"), "job", data[9:])
    assert (everything(folder), mirror.fetched) == ({"big": "whole"}, ["1"])
    mirror.take(Hub(b"other"), "job", data)
    assert (everything(folder), mirror.unsaved) == ({"big": "whole"}, 1)


def test_newer_local_work_is_never_overwritten(folder):
    said, book = [], Path("a.ipynb")
    book.write_text("sent")
    mirror = CarefulMirror(folder, said.append, {"a.ipynb": hashlib.sha256(b"sent").hexdigest()})
    mirror.take(None, "job", line("a.ipynb", data=b"first"))
    assert (everything(folder), said) == ({"a.ipynb": "first"}, [])

    book.write_text("mine")
    Path("b.ipynb").write_text("never sent")
    mirror.take(None, "job", line("a.ipynb", data=b"second") + line("a.ipynb", "b.ipynb"))
    Path("a (from the VM).ipynb").write_text("mine too")
    mirror.take(None, "job", line("a.ipynb", data=b"last"))
    assert everything(folder) == {
        "a.ipynb": "mine",
        "a (from the VM).ipynb": "mine too",
        "a (from the VM 2).ipynb": "last",
        "b.ipynb": "never sent",
        "b (from the VM).ipynb": "new",
    }
    assert len(said) == 3


def test_files_past_the_limits_are_refused_unread(folder, monkeypatch):
    with open("huge", "wb") as file:
        file.truncate(results.MOST_BYTES + 1)  # sparse
    with pytest.raises(results.TooLarge, match="limit is 100 GiB"):
        results.refuse_large([Path("huge")])
    Path("huge").rename("small")
    Path("small").write_text("")
    monkeypatch.setattr(results, "MOST_FILES", 0)
    with pytest.raises(results.TooLarge, match="Over 0 files"):
        results.matches(folder, ["*"])


def test_a_task_waits_for_room_only_if_the_client_can_make_some(folder):
    jobs = Jobs(folder, spawn=None)
    assert jobs.has_room(1)
    with pytest.raises(Refused, match="raise filesystem_size"):
        jobs.has_room(1 << 60)
    (folder / "jobs/1/held/2").mkdir(parents=True)
    (folder / "jobs/1/held/2/file").touch()
    assert not jobs.has_room(1 << 60)
