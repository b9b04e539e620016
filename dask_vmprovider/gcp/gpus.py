"""GPU models: their spellings, and the ways in which they attach to a machine."""

from __future__ import annotations

import re

from dask_vmprovider.errors import ImageError, MachineTypeError
from dask_vmprovider.gcp import families
from dask_vmprovider.model import Offering, Shape
from dask_vmprovider.placement.gpus import gpu_matches

DEFAULT = "nvidia-l4"
# For each number of cards that an N1 machine can take, the most cores that it may then have.
ATTACHABLE = {
    "nvidia-tesla-t4": {1: 48, 2: 48, 4: 96},
    "nvidia-tesla-p4": {1: 24, 2: 48, 4: 96},
    "nvidia-tesla-v100": {1: 12, 2: 24, 4: 48, 8: 96},
}


def model(name: str) -> str:
    """``t4``, from "T4", "nvidia-tesla-t4" or "Nvidia Tesla T4"."""
    words = re.findall(r"[a-z0-9]+", name.rpartition("/")[2].lower())
    return "-".join(word for word in words if word not in ("nvidia", "tesla"))


def attachable(wanted: str | None) -> str | None:
    """Google's name for a model, if it is one that is attached and not built in. None is a T4."""
    return next((name for name in ATTACHABLE if gpu_matches(wanted, name)), None)


def check(shape: Shape) -> None:
    """Refuse GPUs that are gone, or that the default image's driver cannot run."""
    wanted = model(shape.gpu_type or "")
    if wanted in ("p100", "k80"):
        raise MachineTypeError(
            f"Google Cloud has retired the {wanted.upper()}.", 'Pass gpu_type="L4".'
        )
    if "source_image" in shape.extras:
        return
    if wanted in ("v100", "p4"):
        raise ImageError(
            f"The {wanted.upper()} needs NVIDIA's proprietary driver, not the open one of the "
            "default image.",
            'Pass gpu_type="L4", or a source_image with that driver, of branch 580 or older.',
        )
    for name in families.PART_OF_A_CARD.keys() & {*shape.machine_types}:
        raise ImageError(
            f"{name} has part of a GPU, which needs a vGPU driver that the default image lacks.",
            'Choose "g4-standard-48", or pass a source_image with that driver.',
        )


def check_market(sold: list[Offering], shape: Shape) -> None:
    """Refuse a few GPUs on demand, where only a machine with many more is sold that way."""
    if shape.spot_policy != "on-demand" or "flex_start" in shape.extras or not shape.gpu_type:
        return
    close = [
        each.machine_type
        for each in sold
        if gpu_matches(shape.gpu_type, each.gpu_type) and shape.gpus <= each.gpus <= 2 * shape.gpus
    ]
    if close and all(map(families.is_spot_only, close)):
        raise MachineTypeError(
            f"Machines with {shape.gpus} x {shape.gpu_type} are not sold on demand.",
            "Pass spot=True or flex_start=True, or ask for 8 GPUs.",
        )


def with_default_model(offerings: list[Offering], shape: Shape) -> list[Offering]:
    """With no model named, leave out the T4, which is being retired, if an L4 will do."""
    has_default = not shape.gpu_type and any(
        each.gpu_type == DEFAULT
        and shape.gpus <= each.gpus < 2 * shape.gpus
        and (each.cpus >= shape.cpus and each.memory >= shape.memory)
        for each in offerings
    )
    return [each for each in offerings if not (has_default and each.gpu_type in ATTACHABLE)]


def counts(machine_type: str, cpus: int, gpu_type: str) -> list[int]:
    """How many such cards the machine can take."""
    if families.family(machine_type) != "n1":
        return []
    return [count for count, most in ATTACHABLE[gpu_type].items() if cpus <= most]
