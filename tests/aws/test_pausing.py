import pytest

from dask_vmprovider import errors
from dask_vmprovider.model import PAUSED_LABEL, VMState
from tests.aws.conftest import Driver


def test_vms_stop_and_start_again_with_their_disks_and_birthdays(cloud):
    cloud.pending_seconds, cloud.stopping_seconds = 0.2, 0.3
    driver = Driver()
    vms = driver.launch(2)
    driver.provider.relabel(vms, {PAUSED_LABEL: "1", "note": "kept"})
    driver.provider.stop(vms)
    assert {(vm.state, vm.labels[PAUSED_LABEL]) for vm in driver.list()} == {(VMState.STOPPED, "1")}
    assert [machine.volumes[0].state for machine in cloud.vms] == ["in-use"] * 2

    for machine in cloud.vms:
        machine.created -= 3600
    driver.provider.start(vms)
    driver.provider.relabel(vms, {PAUSED_LABEL: None})
    for before, after in zip(vms, driver.list(), strict=True):
        assert (after.alive, after.name, after.reason) == (True, before.name, "")
        assert after.labels == {**before.labels, "note": "kept"}
        assert after.created == before.created - 3600


def test_a_vm_that_was_terminated_meanwhile_does_not_hold_up_the_rest(cloud):
    driver = Driver()
    vms = driver.launch(2)
    driver.provider.stop(vms)
    driver.provider.delete(vms[:1])
    driver.provider.start(vms)
    assert [(m.id, m.state) for m in cloud.vms] == [(vms[1].id, "running")]


def test_spot_vms_cannot_stop_and_a_restart_can_meet_a_quota(cloud):
    cloud.stopping_seconds = 0
    driver = Driver()
    usual, spot = driver.launch(), driver.launch(first=1, spot=True)
    with pytest.raises(errors.ConfigurationError, match=spot[0].name):
        driver.provider.stop([*usual, *spot])
    assert {machine.state for machine in cloud.vms} == {"running"}

    driver.provider.stop(usual)
    cloud.cpu_quota = 3
    with pytest.raises(errors.QuotaError, match="limit of 3"):
        driver.provider.start(usual)
