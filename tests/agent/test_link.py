"""What a VM's threads tell the hub, and fetch from it."""

import json
import threading
from types import SimpleNamespace

from dask_vmprovider.agent import link as module
from dask_vmprovider.agent.journal import Journal
from dask_vmprovider.agent.link import Link
from tests.kit import until


class Hub:
    def __init__(self):
        self.state = self.credentials = None
        self.manifest = {"version": 1, "overrides": {}, "files": {"old.whl": "a" * 64}}

    def call(self, path, message=None):
        if path == "/manifest":
            return self.manifest
        self.state = message["state"]
        orders = {"version": self.manifest["version"], "group": "worker", "interval": 3600}
        return {**orders, "credentials": self.credentials}

    def download(self, digest, folder):
        folder.mkdir(exist_ok=True)
        (folder / digest).write_text(digest)


def test_news_from_two_threads_at_once_is_all_reported(tmp_path, monkeypatch):
    def dumps(value):
        # Lets the other thread in at the worst moment: after the state has been read.
        if "stage" in value and value["stage"] == "joined" and other.ident is None:
            other.start()
            other.join(0.2)
        return json.dumps(value)

    link = Link(Hub(), tmp_path, Journal(), threading.Event())
    other = threading.Thread(target=link.tell, kwargs={"notice": "preempted"})
    monkeypatch.setattr(module, "json", SimpleNamespace(dumps=dumps))
    link.tell(stage="joined")
    other.join()
    assert link.report()
    assert link.hub.state == {"stage": "joined", "notice": "preempted"}


def test_an_install_gets_its_own_files_though_a_sync_has_come_since(tmp_path):
    link = Link(Hub(), tmp_path, Journal(), threading.Event())
    link.report()
    installing = link.manifest
    link.hub.manifest = {"version": 2, "overrides": {}, "files": {"new.whl": "b" * 64}}
    link.report()
    assert link.manifest["version"] == 2
    assert link.fetch(installing, "old.whl").read_text() == "a" * 64


def test_a_task_gets_a_token_that_reached_the_hub_after_the_last_report(tmp_path):
    link = Link(Hub(), tmp_path, Journal(), threading.Event())
    until(lambda: link.orders)
    assert link.credentials() == {}
    link.hub.credentials = {"token": "first"}
    assert link.credentials() == {"token": "first"}


def test_a_token_is_kept_until_a_restarted_hub_has_another(tmp_path):
    link = Link(Hub(), tmp_path, Journal(), threading.Event())
    for at_hub, for_tasks in ("first", "first"), (None, "first"), ("second", "second"):
        link.hub.credentials = at_hub and {"token": at_hub}
        link.report()
        assert link.credentials() == {"token": for_tasks}
