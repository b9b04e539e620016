"""The main job: boot, compute, clean up."""

import asyncio
import os
import socket
import ssl
import urllib.request

import dask
import psutil
import pytest
from distributed import Client, Security, SpecCluster

import dask_vmprovider
from dask_vmprovider.agent.wire import HubConnection, Refused, tls_context
from dask_vmprovider.errors import VMProviderWarning
from dask_vmprovider.transport import tls
from tests.kit import (
    CHEAP,
    assert_nothing_left,
    cluster_class,
    machine_of,
    reachable_network,
    until,
)

AWKWARD = {
    "QUOTES": 'say "hi" it\'s',
    "DOLLAR": "$HOME $(true) `true` \\n",
    "LINES": "one\ntwo: #three\n",
    "TEXT": "naïve 日本語 🙂",
    "SPACES": "  x y  ",
}


def boot_keys(machine):
    """What anybody who can describe the VM can read."""
    home = machine.guest.root / "var/lib/dask-vm"
    return (home / "ca.pem").read_text(), (home / "boot.pem").read_text()


def answers(address, port, context):
    """Whether a port says anything but a TLS alert to a peer with this context, or with none."""
    try:
        with socket.create_connection((address, port), 10) as raw:
            peer = context.wrap_socket(raw) if context else raw
            peer.sendall(b"GET /agent HTTP/1.1\r\n\r\n")
            return peer.recv(1) not in (b"", b"\x15")
    except (ssl.SSLError, ConnectionError):
        return False


def trusting(context):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def test_options_reach_the_vms_and_never_the_user_data(cloud, launch):
    with dask.config.set({"array.chunk-size": "77MiB", "distributed.comm.retry.count": 3}):
        cluster = launch(
            cloud,
            n_workers=1,
            env_vars={**AWKWARD, "FLAG": True, "BIG": "s3cret" * 10_000},
            worker_class="dask.distributed.Nanny",
            worker_options={"nthreads": "3", "resources": {"FOO": 2}, "memory_limit": "1GB"},
            scheduler_options={"dashboard": False, "allowed_failures": 9},
            dask_config={"distributed": {"comm": {"retry": {"count": 5}}}},
            extra_bootstrap=["echo hello > bootstrap.txt", 'echo "$QUOTES" >> bootstrap.txt'],
        )
    assert isinstance(cluster, SpecCluster)
    prefix = type(cluster).__name__.removesuffix("Cluster")
    assert type(cluster.scheduler).__name__ == f"{prefix}Scheduler"
    ((name, worker),) = cluster.workers.items()
    assert type(worker).__name__ == f"{prefix}Worker"
    assert cluster.worker_spec[name]["cls"] is type(worker)
    assert cluster.plan == cluster.requested == cluster.observed == {name}

    with Client(cluster) as client:
        environ = client.submit(lambda: dict(os.environ)).result()
        assert environ.items() >= {**AWKWARD, "FLAG": "True"}.items()
        assert client.run_on_scheduler(lambda: os.environ["LINES"]) == AWKWARD["LINES"]
        assert client.submit(dask.config.get, "array.chunk-size").result() == "77MiB"
        assert client.submit(dask.config.get, "distributed.comm.retry.count").result() == 5
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures) == 9
        (info,) = client.scheduler_info()["workers"].values()
        assert (info["name"], info["nthreads"], info["resources"]) == (name, 3, {"FOO": 2})
        assert info["memory_limit"] == 10**9
        client.restart()
        assert client.submit(abs, -1).result() == 1
    assert cluster.status.name == "running"

    for machine in cloud.machines:
        written = machine.guest.root / "var/lib/dask-vm/bootstrap.txt"
        assert written.read_text() == f"hello\n{AWKWARD['QUOTES']}\n"
        assert len(machine.user_data.encode()) < (16_000 if cloud.kind == "azure" else 8000)
        assert not any(word in machine.user_data for word in ("s3cret", "naïve", "bootstrap.txt"))
    assert len(cloud.machines) == 2
    cluster.close()
    assert_nothing_left(cloud)


def test_every_open_port_turns_strangers_away(cloud, launch):
    cluster = launch(cloud, n_workers=1, worker_class="distributed.Nanny")
    scheduler, (worker,) = cloud.scheduler_vm, cloud.worker_vms
    another = tls.boot_keys("another", None), tls.dask_keys(True, "another", None)
    strangers = [None, trusting(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))]
    strangers += [trusting(tls_context(k.ca("client"), k.identity("client"))) for k in another]

    listening = {
        connection.laddr
        for machine in (scheduler, worker)
        for stub in [psutil.Process(machine.guest.process.pid)]
        for process in (stub, *stub.children(recursive=True))
        for connection in process.net_connections("tcp")
        if connection.status == "LISTEN" and connection.laddr.ip != "127.0.0.1"
    }
    assert len(listening) == 4  # the hub, the scheduler, a nanny and its worker
    ours = trusting(cluster.security.get_connection_args("client")["ssl_context"])
    for address, port in listening:
        assert not any(answers(address, port, context) for context in strangers)
        if port != 8788:
            assert answers(address, port, ours)
            for machine in (scheduler, worker):
                assert not answers(address, port, trusting(tls_context(*boot_keys(machine))))

    # The keys in user-data open the hub only from the VM's own address, and only so far.
    for machine in (scheduler, worker):
        outside = HubConnection(scheduler.public_address, 8788, tls_context(*boot_keys(machine)))
        with pytest.raises(Refused, match="403"):
            outside.call("/manifest")
    context = tls_context(*boot_keys(worker))
    inside = HubConnection(scheduler.private_address, 8788, context, worker.private_address)
    assert list(inside.call("/manifest")["tls"]) == ["worker"]
    for path in ("/logs", "/poll", "/end", "/jobs/start", "/scheduler"):
        with pytest.raises(Refused, match="403"):
            inside.call(path, {})
    with pytest.raises(Refused, match="403"):
        inside._exchange("CONNECT", "/pipe/dashboard", None, {}, 10).__enter__()

    assert [p for p in (22, 8786, 8787, 8788) if cloud.admits(scheduler, p, "203.0.113.7")] == [
        8786,
        8788,
    ]


async def test_an_asynchronous_cluster_waits_until_it_is_awaited(cloud, launch):
    cluster = cluster_class(cloud)(n_workers=1, asynchronous=True, **CHEAP)
    await asyncio.sleep(0.1)
    assert cloud.calls == []

    async with cluster, Client(cluster, asynchronous=True) as client:
        assert await client.submit(pow, 2, 5) == 32
        await cluster.scale(2)
        await cluster.wait_for_workers(2)
        assert len(cluster.scheduler_info["workers"]) == 2
        assert "Scheduler" in await cluster.get_logs()
    assert_nothing_left(cloud)


async def test_a_synchronous_cluster_works_inside_a_notebooks_running_loop(launch):
    with launch("local", worker_on_scheduler=True) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(1)
        assert client.submit(pow, 2, 5).result() == 32
        assert cluster.workers == {}
        with urllib.request.urlopen(cluster.dashboard_link.replace("status", "health")) as page:
            assert page.read() == b"ok"
    assert dask_vmprovider.LocalVMCluster.reap(dry_run=True) == []


def test_without_security_no_plain_port_faces_the_outside(cloud, launch):
    with pytest.warns(VMProviderWarning, match="not encrypted"):
        cluster = launch(cloud, n_workers=1, security=False)
    with Client(cluster) as client:
        assert client.scatter(b"x" * 5_000_000).result() == b"x" * 5_000_000
    assert cluster.scheduler_address.startswith("tcp://127.0.0.1:")
    assert not cloud.admits(cloud.scheduler_vm, 8786, "203.0.113.7")
    assert cloud.other_left()
    cluster.close()
    assert_nothing_left(cloud)


def test_one_port_and_a_security_of_the_users_own(cloud, launch):
    security = Security.temporary()
    cluster = launch(cloud, n_workers=1, security=security, scheduler_port=8443, hub_port=8443)
    with Client(cluster.scheduler_address, security=security) as client:
        assert client.submit(abs, -3).result() == 3
    ports = (8443, 8786, 8788)
    assert [p for p in ports if cloud.admits(cloud.scheduler_vm, p, "203.0.113.7")] == [8443]
    assert security.tls_worker_key.splitlines()[1] not in cloud.worker_vms[0].user_data


@pytest.mark.parametrize(
    ("options", "has_public_address", "is_open", "goes_privately"),
    [
        ({"public_ingress": False}, True, False, True),
        ({"public_ip": False}, False, False, True),
        pytest.param({"use_private_ip": True}, True, False, True, marks=pytest.mark.slow),
        pytest.param(
            {"use_private_ip": True, "public_ingress": True},
            True,
            True,
            True,
            marks=pytest.mark.slow,
        ),
        ({"allow_ingress_from": "203.0.113.7"}, True, False, False),
    ],
)
def test_address_ingress_and_route_are_separate_choices(
    cloud, launch, options, has_public_address, is_open, goes_privately
):
    cluster = launch(cloud, **options, **reachable_network(cloud))
    vm = cloud.scheduler_vm
    if cloud.kind == "azure" and options.get("public_ingress") is False:
        has_public_address = False  # as in dask-cloudprovider, and it needs none to get out
    assert bool(vm.public_address) == has_public_address
    assert cloud.admits(vm, 8786, "198.51.100.9") == is_open
    address = vm.private_address if goes_privately else vm.public_address
    assert cluster.scheduler_address == f"tls://{address}:8786"


def test_the_start_replaces_vms_until_its_share_has_joined(cloud, launch):
    cloud.inject("powers-off:worker")
    cloud.inject("never-boots:worker:skip=1")
    cluster = launch(cloud, n_workers=3, wait_for_workers=0.6)

    assert len(cluster.observed) == 2
    assert cloud.count("launch") == 3
    assert "before it joined" in str(cluster.errors[0])


@pytest.mark.slow
def test_a_start_with_some_workers_warns_why_the_rest_are_missing(cloud, launch):
    cloud.capacity[("on-demand",)] = 2
    with pytest.warns(VMProviderWarning, match=r"(?s)1 of 3 workers.*(apacity|available)"):
        cluster = launch(cloud, n_workers=3, start_timeout=25)
    assert cluster.get_client().submit(abs, -1).result() == 1

    cloud.capacity.clear()
    cluster.wait_for_workers(3, timeout=150)
    assert len(cloud.worker_vms) == 3


def test_a_vm_survives_a_restart(start_cloud, launch):
    cloud = start_cloud("ec2")
    cluster = launch(cloud, n_workers=1, extra_bootstrap="echo once >> boots")
    (worker,) = cluster.workers.values()
    machine = machine_of(cloud, worker)
    client = cluster.get_client()

    def worker_pids():
        return set(client.run(os.getpid, on_error="ignore").values())

    before = worker_pids()
    with cloud.lock:
        cloud.stop(machine)
        cloud.start(machine)
    # It can be back between two polls, so the history need not show that it was away.
    until(lambda: worker_pids() - before)

    assert client.submit(abs, -1).result() == 1
    assert (machine.guest.root / "var/lib/dask-vm/boots").read_text() == "once\n"
    assert len(cloud.machines) == 2


def test_progress_says_the_limits_the_stages_and_the_lack_of_credentials(cloud, launch, capsys):
    os.environ["LOGNAME"] = "Jo.Doe"
    launch(cloud, progress="plain").close()
    assert cloud.machines[0].labels["dask-vm-owner"] == "jo-doe"
    said = capsys.readouterr().err
    for words in ("10 minutes with no client", "20 minutes idle", "7 days", "forward_credentials"):
        assert said.count(words) == 1
    assert said.index("scheduler-0: requested") < said.index("booting") < said.index("joined")
