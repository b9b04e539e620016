"""LocalVMCluster."""

import logging
from pathlib import Path

import pytest

from dask_vmprovider import LocalVMCluster
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.local.options import LocalOptions
from tests.kit import until


def test_shell_lines_are_refused():
    with pytest.raises(ConfigurationError, match="refuses extra_bootstrap"):
        LocalVMCluster(extra_bootstrap=["true"])


@pytest.mark.slow
def test_a_detached_rehearsal_pauses_resumes_and_runs_a_script(launch, tmp_path, capsys):
    cluster = launch("local", n_workers=1, detached=True)
    with pytest.warns(VMProviderWarning, match="results in memory"):
        cluster.pause()
    cluster.resume()
    script = tmp_path / "job.py"
    script.write_text("from distributed import Client\nprint(Client().submit(abs, -7).result())")

    assert cluster.submit_script(script, shutdown=True, keep_output=2).wait() == 0
    assert capsys.readouterr().out == "7\n"
    until(lambda: cluster.status.name == "closed")
    assert "its script has finished" in repr(cluster)
    until(lambda: LocalVMCluster.reap(dry_run=True) == [])


def test_silence_logs_hides_progress_and_warnings_until_the_close(launch, capsys):
    logger = logging.getLogger("dask_vmprovider.controller")
    cluster = launch("local", silence_logs=True, progress="auto")
    assert not logger.isEnabledFor(logging.WARNING)
    cluster.close()
    assert logger.isEnabledFor(logging.WARNING)
    assert capsys.readouterr().err == ""


def test_no_other_programs_connection_can_be_given_its_ports_while_it_starts():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    options = LocalOptions()
    ports = {options.scheduler_port, options.hub_port}
    assert len(ports) == 2
    assert ports.isdisjoint(range(first, last + 1))
