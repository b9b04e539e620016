"""What cannot work, as far as that is known without asking the cloud."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dask_vmprovider.errors import ConfigurationError, MachineTypeError
from dask_vmprovider.gcp import families, overrides, tpu_types
from dask_vmprovider.gcp.parsers import CLOUD_PLATFORM, PRIVATE_KEY
from dask_vmprovider.model import Shape

if TYPE_CHECKING:
    from dask_vmprovider.gcp.options import GCPOptions


def check_options(options: GCPOptions) -> None:
    try:
        overrides.check(options.instance_overrides)
    except ValueError as error:
        raise ConfigurationError(f"The option 'instance_overrides' {error}.") from None
    if PRIVATE_KEY in options.ssh_keys:
        raise ConfigurationError(
            "ssh_keys holds a private key, but takes public keys.", "Give the .pub file."
        )
    if options.extra_ports and not options.manage_firewall:
        raise ConfigurationError(
            "extra_ports has no effect with manage_firewall=False.", "Drop one of them."
        )
    if not options.security and options.inner_scheduler_port in options.extra_ports:
        raise ConfigurationError(
            "extra_ports would open a scheduler that has no TLS, and runs anyone's code.",
            f"Drop {options.inner_scheduler_port}: the client gets there through the hub.",
        )
    if options.tpu_type:
        for name in ("worker_machine_type", "worker_cpu", "worker_memory"):
            if getattr(options, name):
                raise ConfigurationError(
                    f"tpu_type and {name} both choose the machine.", "Give only one."
                )
    if options.detached and not _has_identity(options):
        raise ConfigurationError(
            "detached=True needs a service_account that may create and delete VMs, with the "
            "cloud-platform scope if instance_scopes is set.",
            "Make one, and pass its address:\n"
            + _account_commands(options.projectid, "roles/compute.instanceAdmin.v1"),
        )


def check_shape(options: GCPOptions, shape: Shape) -> None:
    if shape.max_spot_price is not None:
        raise ConfigurationError(
            "Compute Engine takes no max_spot_price: its spot prices are fixed.", "Drop it."
        )
    for machine_type in shape.machine_types:
        is_slice = tpu_types.is_slice(machine_type)
        if (is_slice or families.has_tpus(machine_type)) and (shape.gpus or shape.arm):
            raise MachineTypeError(
                f"{machine_type} has TPUs on x86 hosts, and takes neither GPUs nor arm=True.",
                "Ask for those in a group of their own.",
            )
        if is_slice:
            _check_slice(options, machine_type, shape)
        elif error := objection(options, machine_type, shape.gpus, shape):
            raise error


def objection(
    options: GCPOptions, machine_type: str, gpus: int, shape: Shape
) -> ConfigurationError | None:
    """Why a Compute Engine VM of this type cannot be had with these settings."""
    if machine_type.startswith("ct5l"):
        return MachineTypeError(
            f"Compute Engine lists {machine_type}, but only the TPU API makes v5e TPUs.",
            'Pass a tpu_type such as "v5litepod-4".',
        )
    disk_type = shape.extras.get("disk_type")
    if disk_type and not families.boots_from(machine_type, disk_type):
        return ConfigurationError(
            f"{machine_type} VMs cannot boot from a {disk_type} disk.",
            "Drop disk_type, and each machine type gets an SSD that suits it.",
        )
    if "placement_policy" in shape.extras and not families.takes_placement(machine_type):
        return ConfigurationError(
            f"{machine_type} VMs take no placement_policy.",
            'Drop it, or choose a worker_machine_type such as "n2-standard-8".',
        )
    markets = {shape.spot_policy != "on-demand", shape.spot_policy == "spot"}
    for spot in markets if options.on_host_maintenance else ():
        required = families.required_maintenance(machine_type, spot, gpus)
        if required not in (None, options.on_host_maintenance):
            return ConfigurationError(
                f"{'Spot' if spot else 'On-demand'} {machine_type} VMs{' with GPUs' * bool(gpus)} "
                f"do not allow on_host_maintenance={options.on_host_maintenance!r}.",
                "Drop it, and each VM gets the setting that it needs.",
            )
    return None


def _has_identity(options: GCPOptions) -> bool:
    scopes = options.instance_scopes or [CLOUD_PLATFORM]
    return bool(options.service_account) and CLOUD_PLATFORM in scopes


def _check_slice(options: GCPOptions, tpu_type: str, shape: Shape) -> None:
    tpu_types.describe(tpu_type)
    if (shape.disk_size or 0) > tpu_types.DISK_GB:
        raise ConfigurationError(
            f"The hosts of a TPU slice have {tpu_types.DISK_GB} GB disks, not {shape.disk_size}.",
            "Lower filesystem_size for this group.",
        )
    if "placement_policy" in shape.extras:
        raise ConfigurationError("TPU slices take no placement_policy.", "Drop it.")
    if not _has_identity(options) and not shape.extras.get("tpu_accept_leak_risk"):
        raise ConfigurationError(
            "A TPU slice is billed until it is deleted, even when powered off. To delete itself "
            "if this client dies, it needs a service_account with the cloud-platform scope.",
            "Pass tpu_accept_leak_risk=True to do without, or make one and pass its address:\n"
            + _account_commands(options.projectid, "roles/tpu.admin"),
        )


def _account_commands(project: str | None, role: str) -> str:
    """Shell lines that make a service account with this role, which may attach itself to VMs."""
    project = project or "PROJECT"
    email = f"dask-vm@{project}.iam.gserviceaccount.com"
    member = f"--member serviceAccount:{email}"
    return (
        "gcloud services enable cloudresourcemanager.googleapis.com iam.googleapis.com "
        f"--project {project}\n"
        f"gcloud iam service-accounts create dask-vm --project {project}\n"
        f"gcloud projects add-iam-policy-binding {project} {member} --role {role}\n"
        f"gcloud iam service-accounts add-iam-policy-binding {email} {member} "
        "--role roles/iam.serviceAccountUser"
    )
