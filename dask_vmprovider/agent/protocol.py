"""What the client, the hub and the agents say to each other.

A cluster speaks for life the version that it started with. Readers pass over keys that they do
not know, so adding one needs no new version. A new command or a changed meaning does.

Version 2 differs from 1 in that a command leaves the hub's queue only with a result, a poll that
arrives after a later one is refused, and a pause holds off the limits only until a deadline.
"""

from __future__ import annotations

import re
from typing import Any, TypedDict

VERSION = 2
LEASE_SECONDS = 15

# For the client. Each is a POST of JSON, but for the two uploads and the pipe.
POLL = "/poll"
MISSING = "/missing"
MANIFEST = "/manifest"
CREDENTIALS = "/credentials"
SCHEDULER = "/scheduler"
END = "/end"
START_JOB = "/jobs/start"
READ_JOB = "/jobs/read"
STOP_JOB = "/jobs/stop"
LOGS = "/logs"
PIPE = "/pipe/"
"""Followed by ID/CUT/SERVICE, where CUT lists the ids of the client's pipes that have been cut.
A hub whose reply has no FRAMED line reads only the service, and sends bare bytes."""
FRAMED = b"Framed: yes\r\n"
# For the VMs, which also read MANIFEST.
REPORT = "/report"
AGENT = "/agent"
BLOBS = "/blobs/"
ROOM = "/room"
SCHEDULER_UP = "/scheduler-up"
# A job's result files, as JOB/DELIVERY/HASH. VMs put them, and the client gets them.
HELD = "/held/"

# Under a batch's results.
BATCH_SUMMARY = "batch.json"
BATCH_LOG = "batch.log"
TASK_STATUS = "status.json"
CLUSTER_ENDED = "its cluster has ended"
"""All that a batch's driver knows of why it is told to stop."""


def column_variable(column: str) -> str:
    """The environment variable in which a task finds a column of its row."""
    return "DASK_VM_INPUT_" + re.sub(r"\W", "_", column.upper())


class _FirstBootSettings(TypedDict):
    hub: str | None
    """The hub's private address. None on the scheduler's VM."""
    port: int
    scheduler_port: int
    patience: float
    """Seconds to wait for the bundle."""
    lifetime: float | None


class BootSettings(_FirstBootSettings, total=False):
    """``boot.json``, in user-data."""

    is_baking: bool
    """Whether the disk is to become an image."""


class Limits(TypedDict):
    """What the VMs enforce by themselves, in seconds and dollars. None lifts a limit."""

    no_client: float | None
    idle: float | None
    idle_with_results: float | None
    cost: float | None
    keep_failed: float | None
    orphan: float
    """How long a worker waits for a hub that it cannot reach."""
    boot: float
    """How long a boot, a pause or a resume may take."""


class _FirstGroupSettings(TypedDict):
    processes: int
    worker_class: str
    worker_options: dict[str, Any]
    gpus: int


class GroupSettings(_FirstGroupSettings, total=False):
    local_ssd: bool
    """Left out, local disks are used if they have more room than the boot disk."""


class WorkingFile(TypedDict):
    sha256: str
    executable: bool
    batch: str
    """A digest of the files that a script brought along with this one. Empty for the cluster's."""


class VMNetwork(TypedDict, total=False):
    """How the VMs reach the outside."""

    proxy: str
    no_proxy: list[str]
    authorities: str
    """PEM."""


class Manifest(TypedDict, total=False):
    """The bundle's index. The client may send any part of it, which replaces that part."""

    version: str
    """Changes with every update."""
    cloud: dict[str, Any]
    tls: dict[str, dict[str, str]]
    scheduler: dict[str, Any]
    scheduler_address: str
    controller: dict[str, Any]
    env_vars: dict[str, str]
    secrets: list[str]
    dask_config: dict[str, Any]
    extra_bootstrap: list[str]
    network: VMNetwork
    seal: bool
    """Tells a VM that is baking to make its disk ready."""
    forward_credentials: bool
    limits: Limits
    groups: dict[str, GroupSettings]
    environment: dict[str, Any]
    environment_secrets: list[str]
    files: dict[str, str]
    """Hashes, by name."""
    working_files: dict[str, WorkingFile]
    """By their paths in the working folder. Since version 2."""
    script_files: dict[str, WorkingFile | None]
    """The same, from scripts. They add up, and None removes one. Since version 2."""
    bytecode: str
    """The hash of an archive of the client's bytecode, once that has arrived."""
    generation: str
    """Changes with the environment and with ``working_files``."""
    overrides: dict[str, Manifest]
    """By group."""


class Trouble(TypedDict):
    kind: str
    cause: str
    remedy: str
    tail: list[str]


class Death(Trouble):
    """Of a worker. Since version 2."""

    id: str
    address: str
    """The worker's, or its nanny's."""
    status: int


class NodeState(TypedDict, total=False):
    stage: str
    is_sealed: bool
    generation: str | None
    batches: list[str]
    """Those of ``script_files`` that are in place. Since version 2."""
    ready: dict[str, Any]
    notice: str
    """Why the VM is about to go."""
    failure: Trouble
    trouble: Trouble
    """What Dask has survived."""
    deaths: list[Death]
    """The latest. Since version 2."""


class Report(TypedDict):
    """From a VM to the hub."""

    name: str | None
    state: NodeState
    lines: list[Any]


class ReportReply(TypedDict):
    name: str
    group: str
    version: str
    wanted: bool
    """Whether it should run workers."""
    is_early: bool
    """Whether it should, but for the scheduler not having started yet."""
    paused: bool
    ended: str | None
    credentials: Any
    interval: float


class WorkerLoad(TypedDict):
    claim: str
    address: str
    status: str
    threads: int
    running: int
    results: int
    bytes: int
    memory_limit: int
    actors: int
    """Since version 2."""


class Demand(TypedDict):
    """The tasks that could run now and ask for the same resources."""

    resources: dict[str, float]
    tasks: float
    seconds: float


class Overview(TypedDict):
    """From the scheduler."""

    workers: dict[str, WorkerLoad]
    drains: dict[str, str]
    """By claim: draining, stuck or drained."""
    demand: list[Demand]
    activity: Any
    """Changes whenever work is done."""
    client_silence: float | None
    calls: int
    """Those that the scheduler is running or relaying for users. Since version 2."""
    submissions: int
    """How many graphs clients have sent. Since version 2."""


class Order(TypedDict):
    """A command in the hub's queue. The hub reads only its id."""

    id: str
    verb: str
    arguments: dict[str, Any]


class RosterEntry(TypedDict):
    address: str
    group: str


class _FollowerPoll(TypedDict):
    name: str
    """Of the lease's holder, which a controller that is restarted may keep."""
    run: str
    sequence: int
    """Rises with each poll of one run of a controller."""
    is_client: bool
    """Whether it holds off ``no_client_timeout``."""
    wants_lease: bool
    term: int | None
    cursor: Any
    orders: list[Order]


class Poll(_FollowerPoll, total=False):
    """From a controller to the hub. Only one that has a term sends these keys too."""

    board: dict[str, Any]
    """The entries of the cluster's state that have changed. None removes one."""
    carried_out: list[str]
    roster: dict[str, RosterEntry] | None
    """None if it has not changed."""
    draining: list[str]
    starting: bool
    """Whether work, or the start, is waiting for a VM."""
    spending: list[float | None] | None
    """The total so far, and the hourly rate."""
    paused: bool


class LeaseReply(TypedDict):
    accepted: bool
    """Whether the poll's writes were taken."""
    term: int | None
    board: dict[str, Any]
    is_whole: bool
    serial: int
    orders: list[Order]
    has_company: bool


class _NewsReply(LeaseReply):
    cursor: Any
    is_new: bool
    """Whether this is the controller's first reply since the hub started."""
    reports: dict[str, NodeState]
    silent: dict[str, float]
    overview: Overview | None
    ended: str | None


class PollReply(_NewsReply, total=False):
    paused_for: float
    """Seconds for which the hub has been on though paused. Since version 2."""


class SchedulerRequest(TypedDict):
    operation: str
    arguments: dict[str, Any]


class _FirstJobRequest(TypedDict):
    id: str
    script: str
    """Empty if ``arguments`` are a whole command, since version 2."""
    arguments: list[str]
    files: dict[str, str]
    output: str | None
    ends_cluster: bool
    keep_output: float


class JobRequest(_FirstJobRequest, total=False):
    """These keys are since version 2."""

    working_files: dict[str, WorkingFile]
    """More files, in place of all of ``files`` but the script."""
    pull: list[str]
    results: str | None
    """Where the VM stores the files of ``pull``. With None the client fetches them."""
    keeps_folder: bool
    """Whether it works in the folder that the last such job left."""
    in_image_folder: bool
    driver: str
    """The module of the runner that runs in place of a command: batch or notebook."""
    settings: Any
    """The driver's."""


class _FirstJobRead(TypedDict):
    id: str | None
    """None for the latest."""
    stdout: int
    stderr: int
    """Both are offsets."""


class JobRead(_FirstJobRead, total=False):
    """These keys are since version 2."""

    results: int
    """An offset in its deliveries, which are lines of JSON."""
    fetched: list[str]
    """The deliveries whose files the hub need not hold any more."""


class JobOutput(TypedDict):
    id: str
    stdout: str
    stderr: str
    status: int | None
    results: str
    """In base64, like the two streams. This and what follows are since version 2."""
    progress: dict[str, Any]


class ResultFile(TypedDict, total=False):
    path: str
    data: str
    """In base64, for a small file."""
    sha256: str
    """For one that the hub holds."""


class Delivery(TypedDict, total=False):
    """Result files, to be saved in order."""

    id: str
    files: list[ResultFile]
    replaces: str
    """A folder to remove first."""


class TaskStatus(TypedDict):
    """``status.json``, which users keep. It has no error if the task succeeded."""

    input: Any
    generation: int
    exit_status: int | None
    error: str | None
    attempts: int
    seconds: float | None
    vm: str | None
    last_lines: list[str]


class BatchProgress(TypedDict):
    """``batch.json``, which users keep."""

    format: int
    command: list[str]
    generation: int
    """When all tasks were last asked to run again, in microseconds. Older successes are void."""
    total: int
    succeeded: int
    skipped: int
    """How many of the successes are from earlier runs."""
    failed: int
    retried: int
    running: int
    seconds_left: float | None
    is_over: bool
    stopped: str | None
    """Why it ended before every task had run."""
    failures: list[dict[str, Any]]
    note: str | None
    """The first sign that results are being thrown away."""


class BatchSettings(TypedDict):
    command: list[list[Any]]
    """Each word's parts: text, or a list of the column that goes there ("" for the input)."""
    inputs: str
    """The hash of a file with a line of JSON for each task: name, input, whether it ran before."""
    pull: list[str]
    results: str | None
    retries: int
    timeout: float | None
    processes: int
    variables: list[str]
    """The names in ``env_vars``."""
    in_image_folder: bool
    patience: float
    """Seconds with no worker after which it gives up."""
    progress: BatchProgress


class LogFilter(TypedDict, total=False):
    names: list[str]
    source: str | None
    since: float | None
    until: float | None
    errors_only: bool
    containing: str
    size: int
    """Only the last lines, up to this many bytes in all. Both are since version 2."""
