"""What the options of a route mean, with no cloud."""

import ssl

import pytest

from dask_vmprovider import EC2Cluster, GCPCluster, LocalVMCluster
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.firewall import Firewall
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.options import proxies
from tests.clouds.certificates import server_context

URL = "http://jo:hunter2@proxy.corp:3128"


def firewall(options_class, **given):
    return Firewall.of(options_class.load(given).for_start(), ClusterIdentity.new())


@pytest.mark.parametrize(
    ("variables", "given", "ports"),
    [
        ({}, {"proxy": URL}, (443,)),
        ({}, {"proxy": URL, "hub_port": 8788}, (8786, 8788)),
        ({}, {"proxy": URL, "scheduler_port": 9000}, (443, 9000)),
        ({}, {"proxy": URL, "scheduler_options": {"port": 9000}}, (443, 9000)),
        ({}, {"proxy": URL, "manage_firewall": False}, (8786, 8788)),
        ({}, {"proxy": URL, "security_groups": ["mine"]}, (8786, 8788)),
        ({"HTTPS_PROXY": URL}, {}, (443, 8786)),
        ({"all_proxy": "proxy.corp:3128"}, {}, (443, 8786)),
        ({"HTTPS_PROXY": URL}, {"proxy": False}, (8786, 8788)),
        ({"HTTPS_PROXY": URL}, {"proxy_command": "nc %h %p"}, (8786, 8788)),
        ({"HTTPS_PROXY": URL, "no_proxy": "*"}, {}, (8786, 8788)),
        ({"HTTPS_PROXY": URL, "no_proxy": "a, 10.0.0.0/8"}, {"public_ip": False}, (8786, 8788)),
        ({"HTTPS_PROXY": URL, "no_proxy": "::1,10.0.0.0/8"}, {}, (443, 8786)),
        ({"HTTPS_PROXY": "ftp://no/such/thing"}, {}, (8786, 8788)),
        ({"HTTP_PROXY": URL}, {}, (8786, 8788)),
    ],
)
def test_behind_a_proxy_the_cluster_listens_on_443(variables, given, ports, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert firewall(EC2Options, **given).ports == ports


def test_iap_opens_one_port_to_google_alone():
    made = firewall(GCPOptions, tunnel="IAP", proxy=URL)
    assert (made.ports, made.sources) == ((8788,), ("35.235.240.0/20",))


@pytest.mark.parametrize(
    ("listed", "host", "is_excepted"),
    [
        ("10.0.0.0/8", "10.2.3.4", True),
        ("localhost ; 10.2.3.9/24", "10.2.3.4", True),
        ("10.2.3.4:443", "10.2.3.4", True),
        ("10.2.3.4:80,10.3.0.0/16,::1", "10.2.3.4", False),
        ("*.CloudProxy.app", "tunnel.cloudproxy.app", True),
        ("proxy.app", "tunnel.cloudproxy.app", False),
    ],
)
def test_no_proxy_takes_ranges_and_names(listed, host, is_excepted, monkeypatch):
    monkeypatch.setenv("NO_PROXY", listed)
    assert proxies.is_excepted(host, 443) == is_excepted


@pytest.mark.parametrize(
    ("kind", "given", "words"),
    [
        (EC2Cluster, {"proxy": "ftp://jo:hunter2@proxy"}, "must be a URL"),
        (EC2Cluster, {"proxy": "http://jo:hunter2/x@proxy:3128"}, "percent-encoded"),
        (EC2Cluster, {"proxy": "http://jo:hunter2@proxy/wpad.pac"}, "must be a URL"),
        (EC2Cluster, {"proxy": True}, "must be a URL"),
        (EC2Cluster, {"proxy": URL, "proxy_command": "nc %h %p"}, "two ways"),
        (EC2Cluster, {"proxy_command": "nc hunter2 %r"}, "knows only %h"),
        (EC2Cluster, {"proxy_command": "nc %h %p", "allow_ingress_from": "me"}, "from elsewhere"),
        (EC2Cluster, {"tunnel": "iap"}, "an option of GCPCluster"),
        (EC2Cluster, {"vm_proxy": "socks5://jo:hunter2@proxy"}, "must be an http:// URL"),
        (EC2Cluster, {"vm_no_proxy": "corp"}, "no effect without vm_proxy"),
        (EC2Cluster, {"vm_ca_file": "missing.pem"}, "cannot be read"),
        (EC2Cluster, {"vm_ca_file": __file__}, "holds no certificate"),
        (EC2Cluster.get_cloud_init, {"vm_proxy": URL}, "dask-vm bake"),
        (GCPCluster, {"tunnel": "iap", "public_ingress": True}, "closes the cluster"),
        (GCPCluster, {"tunnel": "iap", "use_private_ip": False}, "needs a public address"),
        (GCPCluster, {"tunnel": "iap", "proxy_command": "nc %h %p"}, "from elsewhere"),
        (LocalVMCluster, {"proxy": URL}, "an option of EC2Cluster"),
    ],
)
def test_what_cannot_work_is_refused_with_no_password(kind, given, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        kind(**given)
    assert "hunter2" not in str(caught.value)
    assert "hunter2" not in repr(caught.value.__cause__)


def test_no_password_is_shown_or_recorded():
    options = EC2Options.load({"proxy": URL, "vm_proxy": URL})
    assert "hunter2" not in f"{options!r} {options.route!r} {options.as_arguments()}"


@pytest.mark.parametrize("form", ["crlf", "bom", "der", "with its key"])
def test_an_authority_is_read_as_people_export_it(form, tmp_path):
    server_context(tmp_path)
    pem = (tmp_path / "ca.pem").read_text()
    key = (tmp_path / "server.pem").read_text().partition("-----END CERTIFICATE-----")[2]
    saved = {
        "crlf": f"Bag Attributes\n\n{pem}\n\n".replace("\n", "\r\n").encode(),
        "bom": pem.encode("utf-8-sig"),
        "der": ssl.PEM_cert_to_DER_cert(pem),
        "with its key": (key + pem).encode(),
    }
    (tmp_path / "saved").write_bytes(saved[form])
    assert EC2Options.load({"vm_ca_file": tmp_path / "saved"}).vm_network == {"authorities": pem}
