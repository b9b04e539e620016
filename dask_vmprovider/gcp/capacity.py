"""Scarce machines: capacity advice, and reservations."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.gcp import disks, families, names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.quotas import READ_SECONDS
from dask_vmprovider.gcp.tpu.catalog import is_slice
from dask_vmprovider.model import Offering, Shape

logger = logging.getLogger(__name__)
_MOST_QUESTIONS = 20


def obtainability(
    api: Api, offerings: Sequence[Offering], shape: Shape, count: int
) -> dict[Offering, float]:
    """A reply scores one recommendation, so each offering is a question. One batch, tried once."""
    asked = [each for each in offerings if not is_slice(each.machine_type)][:_MOST_QUESTIONS]
    model = "SPOT" if shape.spot_policy != "on-demand" else "STANDARD"
    model = "FLEX_START" if "flex_start" in shape.extras else model

    def question(offering: Offering) -> Json:
        selection: Json = {"machineTypes": [offering.machine_type]}
        if offering.gpus and families.family(offering.machine_type) == "n1":
            cards = {"acceleratorType": offering.gpu_type, "acceleratorCount": offering.gpus}
            selection["guestAccelerators"] = [cards]
        if attached := disks.to_attach(offering):
            selection["disks"] = [{"type": "SCRATCH"}] * attached
        return {
            "size": count,
            "instanceProperties": {"scheduling": {"provisioningModel": model}},
            "instanceFlexibilityPolicy": {"instanceSelections": {"workers": selection}},
            "distributionPolicy": {
                "targetShape": "ANY_SINGLE_ZONE",
                "zones": [{"zone": f"zones/{offering.zone}"}],
            },
        }

    try:
        requests = {
            index: api.request("advice.capacity", region=names.region_of(o.zone), body=question(o))
            for index, o in enumerate(asked)
        }
    except AttributeError:  # an older google-api-python-client
        return {}
    scores = {}
    for index, reply in (api.send_batch(requests, READ_SECONDS) if requests else {}).items():
        if isinstance(reply, VMProviderError):
            logger.debug("Going on without advice on %s: %s", asked[index], reply)
        elif "scores" in (first := (reply.get("recommendations") or [{}])[0]):
            scores[asked[index]] = float(first["scores"].get("obtainability", 0))
    return scores


@dataclass(frozen=True)
class Reservation:
    name: str
    """As a VM's affinity gives it: a shared one with its project."""
    zone: str
    machine: Json
    must_be_named: bool

    def shape(self, shape: Shape, is_default: bool) -> Shape:
        """With the reserved machine, if the user has chosen none. A VM must match it exactly."""
        if is_default:
            shape = replace(shape, machine_types=(self.machine["machineType"],))
        if families.family(self.machine["machineType"]) == "n1" and not shape.gpus:
            for cards in self.machine.get("guestAccelerators", ()):
                kind = names.last(cards["acceleratorType"])
                shape = replace(shape, gpus=cards["acceleratorCount"], gpu_type=kind)
        return shape

    def narrow(self, offerings: Sequence[Offering]) -> list[Offering]:
        wanted = self.zone, self.machine["machineType"]
        size = len(self.machine.get("localSsds", ())) * disks.LOCAL_SSD_GB
        for each in offerings:
            if (each.zone, each.machine_type) == wanted:
                is_bundled = each.local_ssd and not disks.to_attach(each)
                return [each if is_bundled else replace(each, local_ssd=size)]
        raise ConfigurationError(
            f"The reservation {self.name} is for {wanted[1]} in {self.zone}, which the other "
            "options rule out.",
            "Leave out the workers' machine type and GPUs: the reservation decides them.",
        )

    @property
    def affinity(self) -> Json:
        if not self.must_be_named:  # the service refuses a VM that names such a one
            return {"consumeReservationType": "ANY_RESERVATION"}
        key = "compute.googleapis.com/reservation-name"
        return {"consumeReservationType": "SPECIFIC_RESERVATION", "key": key, "values": [self.name]}


def find_reservation(api: Api, zones: Sequence[str], path: str) -> Reservation:
    project, name = names.part(path, "projects") or api.project, names.last(path)
    zones = [zone] if (zone := names.part(path, "zones")) else zones
    requests = [
        api.request("reservations.get", project=project, zone=zone, reservation=name)
        for zone in zones
    ]
    for zone, reply in zip(zones, api.batch(requests), strict=True):
        if isinstance(reply, NotFoundError):
            continue
        if isinstance(reply, VMProviderError):
            raise reply
        machine = reply.get("specificReservation", {}).get("instanceProperties")
        if not machine or reply["status"] not in ("READY", "UPDATING"):
            raise ConfigurationError(
                f"The reservation {name} is not ready, or is not for one type of VM.",
                "Name another, or drop reservation.",
            )
        known_as = name if project == api.project else f"projects/{project}/reservations/{name}"
        return Reservation(known_as, zone, machine, reply.get("specificReservationRequired", False))
    raise ConfigurationError(
        f"Project {project} has no reservation {name!r} in {', '.join(zones)}.",
        "Set zone to the reservation's: `gcloud compute reservations list` shows it.",
    )
