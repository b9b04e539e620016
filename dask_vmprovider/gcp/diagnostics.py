"""Checks of an account, and ways to a VM for a person."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from urllib.parse import quote

from dask_vmprovider.abilities import Finding, run_check
from dask_vmprovider.errors import (
    ConfigurationError,
    PermissionDeniedError,
    QuotaError,
    VMProviderError,
)
from dask_vmprovider.firewall import NAME_PREFIX
from dask_vmprovider.gcp import families, iam, names, quotas
from dask_vmprovider.gcp.firewall import ALLOW_PRIORITY
from dask_vmprovider.gcp.lookups import Project
from dask_vmprovider.gcp.prices import COMPUTE_ENGINE
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.model import CLUSTER_LABEL, SCHEDULER, VM, WORKER, Offering, Shape
from dask_vmprovider.placement.gpus import gpu_matches


def diagnose(open_project: Callable[[], Project]) -> list[Finding]:
    findings: list[Finding] = []

    def check(name: str, look: Callable[[Project], str]) -> bool:
        findings.append(run_check(name, lambda: look(open_project())))
        return findings[-1].passed

    # The others would only repeat a failure of these two.
    if check("credentials", _credentials) and check("Compute Engine API", _zones):
        check("permissions", _permissions)
        check("network", _network)
        if check("machines", _machines):
            check("quota", _quota)
        check("prices", _prices)
    return findings


def _credentials(project: Project) -> str:
    project.api.fresh_token()
    return f"Logged in, for project {project.id}."


def _zones(project: Project) -> str:
    return f"Enabled. Zones: {', '.join(project.catalog.zones)}."


def _permissions(project: Project) -> str:
    options = project.options
    if lacking := iam.missing(project, options.shape(WORKER), firewall=options.manage_firewall):
        raise PermissionDeniedError(
            f"The credentials lack {', '.join(lacking)}.",
            "Ask for a role that has them. Most are in roles/compute.instanceAdmin.v1, and those "
            "for firewalls in roles/compute.securityAdmin.",
        )
    return "All that a cluster needs are granted."


def _network(project: Project) -> str:
    regions = dict.fromkeys(map(names.region_of, project.places))
    return f"Subnet: {', '.join(project.subnet(region).path for region in regions)}."


def _planned(project: Project) -> list[tuple[Offering, int, Shape]]:
    """For each role, a machine that it could get, how many, and its shape."""
    options, planned = project.options, []
    for role, count in ((SCHEDULER, 1), (WORKER, max(options.n_workers, 1))):
        shape = options.shape(role)
        if shape.machine_types:
            found = project.offerings(shape)[:1]
        else:
            found = [
                each
                for each in project.catalogue(shape)
                if each.cpus >= shape.cpus and each.memory >= shape.memory and not each.burstable
                if each.gpus >= shape.gpus and gpu_matches(shape.gpu_type, each.gpu_type)
                if (each.architecture == "aarch64") == shape.arm
            ]
        if not found:
            raise ConfigurationError(
                f"No machine in these zones fits the {role}.", "Ask for less, or change zone."
            )
        smallest = min(found, key=lambda each: (each.gpus, each.cpus, each.memory))
        planned.append((replace(smallest, spot=shape.spot_policy != "on-demand"), count, shape))
    return planned


def _machines(project: Project) -> str:
    return f"On sale: {', '.join(dict.fromkeys(str(each[0]) for each in _planned(project)))}."


def _quota(project: Project) -> str:
    known = {quota.id: quota for quota in project.quotas.read()}
    needs: dict[str, float] = {}
    unknown = []
    for offering, count, shape in _planned(project):
        if tpu_catalog.is_slice(offering.machine_type) or families.has_tpus(offering.machine_type):
            unknown.append("TPUs")
        for key, amount in project.quota_use(offering, shape).items():
            needs[key] = needs.get(key, 0) + amount * count
    unknown += [quotas.name_of(key) for key in needs if key not in known]
    unchecked = f" Not checked, as Google did not report them: {', '.join(unknown)}."
    unchecked *= bool(unknown)
    free = {known[key]: known[key].limit - known[key].used for key in needs if key in known}
    if short := [quota for quota, amount in free.items() if amount < needs[quota.id]]:
        lacks = (f"{each.name} has {free[each]:g} free of {needs[each.id]:g}" for each in short)
        asks = (quotas.request_command(project.id, q, q.used + needs[q.id]) for q in short)
        raise QuotaError(
            f"{' needed, and '.join(lacks)} needed.{unchecked}",
            "\n".join(["Use fewer or smaller VMs, or ask for more:", *asks]),
        )
    listed = ", ".join(f"{amount:.0f} {quota.name}" for quota, amount in free.items())
    return f"Free: {listed or 'unknown'}.{unchecked}"


def _prices(project: Project) -> str:
    try:
        project.api.call("cloudbilling:services.skus.list", parent=COMPUTE_ENGINE, pageSize=1)
    except VMProviderError as error:
        if project.options.max_cost or project.options.max_hourly_cost:
            raise
        return f"Unknown, which only a budget needs. {error.summary}"
    return "The Cloud Billing catalogue answers."


def console_url(project: Project, cluster_id: str) -> str:
    query = quote(f"labels.{CLUSTER_LABEL}:{cluster_id}", safe="")
    page = "https://console.cloud.google.com/compute/instances"
    return f"{page}?project={quote(project.id, safe='')}&instancesquery={query}"


def ssh_command(project: Project, vm: VM) -> list[str]:
    is_slice = tpu_catalog.is_slice(vm.machine_type)
    if is_slice:
        listed = project.slices.in_zone(vm.zone)
        tags = {tag for each, its in listed if each.id == vm.id for tag in its}
    else:
        found = project.api.call("instances.get", zone=vm.zone, instance=vm.name, fields="tags")
        tags = set(found.get("tags", {}).get("items", ()))
    ours = min((tag for tag in tags if tag.startswith(NAME_PREFIX)), key=len, default=None)
    if ours and not project.rules.admit_ssh(tags):
        network = names.last(project.subnet(names.region_of(vm.zone)).network)
        source = "YOUR_ADDRESS/32" if vm.public_address else names.IAP_RANGE
        raise ConfigurationError(
            f"The cluster's firewall rules close SSH to {vm.name}.",
            "Start clusters with extra_ports=[22], or open it now:\n"
            f"gcloud compute firewall-rules create ssh-to-{ours} --project {project.host} "
            f"--network {network} --priority {ALLOW_PRIORITY} --allow tcp:22 "
            f"--target-tags {ours} --source-ranges {source}",
        )
    command = ["compute", "tpus", "tpu-vm", "ssh"] if is_slice else ["compute", "ssh"]
    command += [vm.name, "--zone", vm.zone, "--project", project.id]
    if vm.public_address:
        return ["gcloud", *command]
    # Only gcloud's alpha commands reach a TPU host through Identity-Aware Proxy.
    return ["gcloud", *["alpha"] * is_slice, *command, "--tunnel-through-iap"]
