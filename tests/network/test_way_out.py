"""VMs that install through a proxy of their own."""

import pytest
from distributed import Client

from dask_vmprovider import EC2Cluster
from dask_vmprovider.errors import InstallError
from tests.clouds.certificates import server_context
from tests.environment.kit import Index
from tests.kit import assert_nothing_left
from tests.network.kit import assert_kept_secret

pytestmark = pytest.mark.slow

FETCH = "python3 -c \"import urllib.request as r; r.urlopen('{}').read()\""


@pytest.fixture
def mirror(tmp_path, proxy):
    """A site with the company's certificate, at an address that only the proxy can reach."""
    index = Index(tmp_path / "mirror", tls=server_context(tmp_path, "127.0.0.2"))
    reach, port = proxy._reach, int(index.host.partition(":")[2])
    proxy._reach = lambda host, _: reach("127.0.0.1", port) if host == "127.0.0.2" else None
    yield "https://127.0.0.2:1/"
    index.close()


def test_the_vm_and_its_tasks_use_the_proxy_and_trust_the_authority(
    start_cloud, launch, proxy, mirror, tmp_path
):
    cloud, options = start_cloud("ec2"), {"vm_proxy": proxy.url, "vm_ca_file": tmp_path / "ca.pem"}
    lines = [FETCH.format(mirror), "echo the proxy is $https_proxy"]
    cluster = launch(
        cloud, worker_on_scheduler=True, extra_bootstrap=lines, forward_credentials=True, **options
    )

    def task():
        import urllib.request

        import boto3

        return urllib.request.urlopen(mirror).status, bool(boto3.Session().get_credentials())

    with Client(cluster) as client:
        assert client.submit(task).result() == (200, True)
    assert len(proxy.targets) == 2
    assert "the proxy is http://jo:" in cluster.get_logs()["Scheduler"]
    assert_kept_secret("hunter2", cloud, cluster.get_logs(), cloud.console(cloud.scheduler_vm))


def test_a_wrong_login_for_the_vms_proxy_is_named(start_cloud, proxy, tmp_path):
    cloud = start_cloud("ec2")
    cloud.host.env["UV_CACHE_DIR"] = str(tmp_path)
    with pytest.raises(InstallError, match=r"407.*login in vm_proxy") as caught:
        EC2Cluster(package_sync=False, vm_proxy=proxy.url_with("hunter2-wrong"))
    assert_kept_secret("hunter2", cloud, caught.value)
    assert_nothing_left(cloud)
