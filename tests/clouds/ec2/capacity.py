"""Capacity reservations, and spot placement scores."""

from tests.clouds.ec2.listing import by_id, page
from tests.clouds.ec2.wire import Refusal, conflict, invalid, new_id, require


def zone_id(zone):
    """Ids and names are matched up differently in each account."""
    return f"{zone[:-1].replace('-', '')}-az{ord(zone[-1]) * 2 % 7}"


class Capacity:
    def __init__(self, cloud):
        self.cloud = cloud
        self.reservations = {}
        self.scores = {}
        """From 1 to 10, by zone. By default 9."""

    def reserve(self, zone, machine_type, count, **fields):
        reservation = new_id("cr")
        self.reservations[reservation] = {
            "CapacityReservationId": reservation,
            "AvailabilityZone": zone,
            "InstanceType": machine_type,
            "InstancePlatform": "Linux/UNIX",
            "InstanceMatchCriteria": "targeted",
            "TotalInstanceCount": count,
            "State": "active",
            **fields,
        }
        return reservation

    def room_for(self, arguments, zone, machine_type):
        """What the reservation that a launch names has left, or None if it names none."""
        if not (named := _target(arguments)):
            return None
        (found,) = self._find([named])
        if "InstanceMarketOptions" in arguments:
            raise conflict("Spot Instances cannot be launched into a Capacity Reservation.")
        if (found["AvailabilityZone"], found["InstanceType"]) != (zone, machine_type):
            raise invalid("The Capacity Reservation's attributes do not match the instance's.")
        used = sum(_target(machine.arguments) == named for machine in self.cloud.vms)
        if used + arguments["MinCount"] > found["TotalInstanceCount"]:
            words = "The requested reservation does not have sufficient capacity for this request."
            raise Refusal("ReservationCapacityExceeded", words)
        return found["TotalInstanceCount"] - used

    def _find(self, ids):
        code = "InvalidCapacityReservationId.NotFound"
        return by_id(self.reservations, ids, code, "capacity reservation ID")

    def DescribeCapacityReservations(self, arguments):
        key = "CapacityReservationIds"
        found = self._find(arguments.get(key, self.reservations))
        return page(self.cloud, "CapacityReservations", found, arguments, key)

    def GetSpotPlacementScores(self, arguments):
        types, _ = require(arguments, "InstanceTypes", "TargetCapacity")
        if not arguments.get("SingleAvailabilityZone"):
            raise NotImplementedError("scores of whole regions")
        scores = [
            {
                "Region": self.cloud.region,
                "AvailabilityZoneId": zone_id(zone),
                "Score": self.scores.get(zone, 9) if len(types) >= 3 else 1,
            }
            for zone in self.cloud.zones
        ]
        return {"SpotPlacementScores": sorted(scores, key=lambda each: -each["Score"])}


def _target(arguments):
    wish = arguments.get("CapacityReservationSpecification", {})
    return wish.get("CapacityReservationTarget", {}).get("CapacityReservationId")
