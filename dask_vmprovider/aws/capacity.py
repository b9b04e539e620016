"""Scarce machines: spot placement scores, and capacity reservations."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from dask_vmprovider.aws.api import Api
from dask_vmprovider.aws.network import Network
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.model import Offering

logger = logging.getLogger(__name__)
_FEWEST_TYPES = 3
"""With fewer, EC2 gives every zone a low score."""


def spot_scores(
    api: Api, network: Network, offerings: Sequence[Offering], count: int
) -> dict[Offering, float]:
    """EC2 scores a zone for all the types together."""
    types = sorted({each.machine_type for each in offerings})
    if len(types) < _FEWEST_TYPES:
        return {}
    question = {
        "InstanceTypes": types,
        "TargetCapacity": count,
        "SingleAvailabilityZone": True,
        "RegionNames": [api.region],
    }
    try:
        reply = api.attempt("get_spot_placement_scores", question)
    except VMProviderError as error:  # it needs a permission of its own, and is rationed
        logger.debug("Going on without spot placement scores: %s", error)
        return {}
    # A zone's name stands for different places in different accounts, so it answers with ids.
    scores = {
        network.zones_by_id.get(each.get("AvailabilityZoneId")): each["Score"] / 10
        for each in reply.get("SpotPlacementScores", ())
    }
    return {each: scores[each.zone] for each in offerings if each.zone in scores}


@dataclass(frozen=True)
class Reservation:
    id: str
    zone: str
    machine_type: str

    def narrow(self, offerings: Sequence[Offering]) -> list[Offering]:
        wanted = self.zone, self.machine_type
        if found := [each for each in offerings if (each.zone, each.machine_type) == wanted]:
            return found
        raise ConfigurationError(
            f"The reservation {self.id} is for {self.machine_type} in {self.zone}, which the other "
            "options rule out.",
            "Leave out the workers' machine type and zone: the reservation decides both.",
        )


def find_reservation(api: Api, reservation_id: str) -> Reservation:
    (found,) = api.pages(
        "describe_capacity_reservations",
        "CapacityReservations",
        CapacityReservationIds=[reservation_id],
    )
    objections = {
        f"is {found['State']}, not active": found["State"] != "active",
        "is a Capacity Block, which is not supported": found.get("ReservationType")
        == "capacity-block",
        f"is for {found['InstancePlatform']}": found["InstancePlatform"] != "Linux/UNIX",
    }
    for words in filter(objections.get, objections):
        raise ConfigurationError(
            f"The reservation {reservation_id} {words}.",
            "Name an active on-demand reservation for Linux/UNIX, or drop reservation.",
        )
    return Reservation(reservation_id, found["AvailabilityZone"], found["InstanceType"])
