"""Checks of an account, and ways to a VM for a person."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import quote

from dask_vmprovider.abilities import Finding
from dask_vmprovider.errors import (
    ConfigurationError,
    PermissionDeniedError,
    QuotaError,
    VMProviderError,
)
from dask_vmprovider.firewall import NAME_PREFIX
from dask_vmprovider.gcp import families, gpus, iam, names
from dask_vmprovider.gcp.firewall import ALLOW_PRIORITY
from dask_vmprovider.gcp.lookups import Project
from dask_vmprovider.gcp.prices import COMPUTE_ENGINE
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.model import CLUSTER_LABEL, SCHEDULER, VM, WORKER, Offering

IAP_RANGE = "35.235.240.0/20"


def diagnose(open_project: Callable[[], Project]) -> list[Finding]:
    findings: list[Finding] = []

    def check(name: str, look: Callable[[Project], str]) -> bool:
        try:
            findings.append(Finding(name, True, look(open_project())))
        except VMProviderError as error:
            findings.append(Finding(name, False, error.cause, error.remedy))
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
            "Ask for a role that has them. docs/gcp.md gives the least one.",
        )
    return "All that a cluster needs are granted."


def _network(project: Project) -> str:
    regions = dict.fromkeys(map(names.region_of, project.places))
    return f"Subnet: {', '.join(project.subnet(region).path for region in regions)}."


def _planned(project: Project) -> list[tuple[Offering, int, bool]]:
    """For each role, a machine that it could get, how many, and whether they are spot."""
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
                if each.gpus >= shape.gpus and gpus.matches(shape.gpu_type, each.gpu_type)
                if (each.architecture == "aarch64") == shape.arm
            ]
        if not found:
            raise ConfigurationError(
                f"No machine in these zones fits the {role}.", "Ask for less, or change zone."
            )
        smallest = min(found, key=lambda each: (each.gpus, each.cpus, each.memory))
        planned.append((smallest, count, shape.spot_policy != "on-demand"))
    return planned


def _machines(project: Project) -> str:
    return f"On sale: {', '.join(dict.fromkeys(str(each[0]) for each in _planned(project)))}."


def _quota(project: Project) -> str:
    planned = [each for each in _planned(project) if not tpu_catalog.is_slice(each[0].machine_type)]
    region = names.region_of(planned[0][0].zone)
    reply = project.api.call("regions.get", region=region, fields="quotas")
    quotas = {each["metric"]: each for each in reply.get("quotas", ())}
    if not quotas:
        return f"Unknown: Compute Engine does not report the quotas of {region} just now."
    needs: dict[str, int] = {}
    for offering, count, spot in planned:
        family = families.family(offering.machine_type)
        cpus = f"{family.upper()}_CPUS"
        if family in ("e2", "n1") and not quotas.get(cpus, {}).get("limit"):
            cpus = "CPUS"
        cards = f"NVIDIA_{gpus.model(offering.gpu_type).upper().replace('-', '_')}_GPUS"
        # Spot VMs use the ordinary quota unless the project has been given one for them.
        if spot and quotas.get("PREEMPTIBLE_CPUS", {}).get("limit"):
            cpus = "PREEMPTIBLE_CPUS"
        if spot and quotas.get(f"PREEMPTIBLE_{cards}", {}).get("limit"):
            cards = f"PREEMPTIBLE_{cards}"
        each_vm = {cpus: offering.cpus, cards: offering.gpus, "INSTANCES": 1}
        for metric, amount in {**each_vm, "IN_USE_ADDRESSES": project.options.public_ip}.items():
            needs[metric] = needs.get(metric, 0) + amount * count
    free = {m: quotas[m].get("limit", 0) - quotas[m].get("usage", 0) for m in needs if m in quotas}
    if short := [
        f"{m} has {n:g} free of {needs[m]} needed" for m, n in free.items() if n < needs[m]
    ]:
        raise QuotaError(
            f"In {region}, {', and '.join(short)}.",
            f"Ask for more at https://console.cloud.google.com/iam-admin/quotas?project={project.id}.",
        )
    return f"Free in {region}: {', '.join(f'{n:g} {metric}' for metric, n in free.items())}."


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
        source = "YOUR_ADDRESS/32" if vm.public_address else IAP_RANGE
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
