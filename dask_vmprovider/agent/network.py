"""A VM's way out: the company's proxy, and its certificate authorities."""

from __future__ import annotations

import os
import shutil

from . import apt
from .install.tools import with_system_authorities, write_private
from .protocol import VMNetwork
from .steps import Context

_NEAR = ("localhost", "127.0.0.1", "::1", "169.254.169.254", "metadata.google.internal")
_TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY"),
)
_STORES = {
    "update-ca-certificates": "usr/local/share/ca-certificates",
    "update-ca-trust": "etc/pki/ca-trust/source/anchors",
}


def configure(network: VMNetwork, own_address: str, context: Context) -> dict[str, str]:
    """Set the variables for all that the agent runs, and return them for containers."""
    env = {}
    if "proxy" in network:
        direct = ",".join(filter(None, [*_NEAR, own_address, *network["no_proxy"]]))
        env = {"http_proxy": network["proxy"], "https_proxy": network["proxy"], "no_proxy": direct}
        env.update({name.upper(): value for name, value in env.items()})
    if "authorities" in network:
        text = with_system_authorities(network["authorities"])
        bundle = write_private(context.home / "authorities.pem", text)
        env.update(dict.fromkeys(_TRUST_VARIABLES, bundle))
    os.environ.update(env)
    if env and context.is_vm:
        _tell_system(network, env, context)
    return env


def _tell_system(network: VMNetwork, env: dict[str, str], context: Context) -> None:
    """apt and Docker read only the system's authorities, and Docker none of our variables."""
    for program, store in _STORES.items():
        if "authorities" in network and shutil.which(program):
            apt.prepare(context)  # which may be updating the store itself
            (context.root / store / "dask-vm.crt").write_text(network["authorities"])
            context.run([program], kind="install", doing="Adding vm_ca_file")
    # Under /run, so that the login is never on the disk.
    drop_in = context.root / "run/systemd/system/docker.service.d"
    drop_in.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"{k}={v}\n" for k, v in env.items() if k.endswith("_PROXY"))
    variables = write_private(drop_in / "dask-vm.env", lines)
    (drop_in / "dask-vm.conf").write_text(f"[Service]\nEnvironmentFile={variables}\n")
    if shutil.which("docker"):
        for command in (["daemon-reload"], ["try-restart", "docker"]):
            context.run(
                ["systemctl", *command], kind="install", doing="Telling Docker of the proxy"
            )
