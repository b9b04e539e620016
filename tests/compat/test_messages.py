"""The state and the commands of protocol version 1, as that release wrote them."""

import json
from pathlib import Path

import pytest

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.controller import commands, wire
from dask_vmprovider.controller.outbox import Outbox
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.errors import UnreachableError
from dask_vmprovider.model import ClusterIdentity

V1 = Path(__file__).with_name("v1")
ORDERS = json.loads((V1 / "orders.json").read_text())

ADDED = {"local_ssd", "disk_throughput", "queue_timeout", "queue_attempts"}


def without_additions(entry):
    """That release passes over these keys of a shape or an offering."""
    assert not any(entry.pop(key) for key in ADDED & entry.keys())
    return entry


def through_json(message):
    return json.loads(json.dumps(message), object_hook=without_additions)


def empty_state():
    return ClusterState(ClusterIdentity("id", "name", "owner"))


@pytest.mark.parametrize("cloud", ["ec2", "gce"])
def test_a_board_is_read_and_written_back_unchanged(cloud):
    board, state = json.loads((V1 / f"{cloud}-board.json").read_text()), empty_state()
    later = {"novelty/1": {}, "pool/worker": {**board["pool/worker"], "novelty": 1}}
    wire.read(state, board | later, is_whole=True)

    written = {key: wire.encode_entry(content) for key, content, _ in wire.entries(state)}
    written = through_json(written | wire.history_entries(state, 0))
    for entry in (entry for key, entry in written.items() if key.startswith("claim/")):
        for key in ("remedy", "stopped"):  # which that release passes over
            assert not (entry["vm"] and entry["vm"].pop(key))
    assert written.pop("errors")[0] == board.pop("errors")[0]
    assert written == board


@pytest.mark.parametrize("verb", ORDERS)
def test_a_command_is_read_and_written_back_unchanged(verb):
    order = ORDERS[verb]
    again = through_json(wire.encode_command(order["id"], wire.decode_command(order)))
    if verb == "add_group":  # that release also sent the defaults of a new group's state
        sent, spec = order["arguments"]["pool"], again["arguments"]["pool"]
        assert not any(sent[key] for key in sent.keys() - spec.keys())
        again["arguments"]["pool"] = sent | spec
    if verb == "release":  # and left this default out
        assert again["arguments"].pop("replace") is False
    assert again == order


@pytest.mark.parametrize(("version", "outcome"), [(1, type(None)), (2, UnreachableError)])
def test_a_command_that_leaves_the_queue_with_no_result_is_done_only_in_version_1(version, outcome):
    outbox, now = Outbox(empty_state(), version), Instant(0, 0)
    outbox.add(wire.encode_command("id", commands.Scale("worker", 1)), leads=False)
    queue = outbox.to_send(now)
    assert list(outbox.resolve(queue, lambda _: False, now)) == []
    (resolved,) = outbox.resolve([], lambda _: False, now)
    assert type(resolved.error) is outcome
