import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_vmprovider import errors
from tests.aws.conftest import Driver

OUTSIDE = "203.0.113.7"


def our_groups(cloud):
    return [g for g in cloud.network.groups.values() if g.name.startswith("dask-vm-")]


def test_no_default_vpc_is_named_with_the_command_that_makes_one(cloud):
    cloud.remove_default_vpc()
    with pytest.raises(errors.NetworkError, match="aws ec2 create-default-vpc"):
        Driver().prepare()


def test_a_subnet_is_chosen_by_its_route_to_the_internet(cloud):
    vpc = cloud.network.add_vpc()
    private = cloud.network.add_subnet(vpc, "us-east-2a", route="nat")
    cloud.network.add_subnet(vpc, "us-east-2b", route=None)
    public = cloud.network.add_subnet(vpc, "us-east-2b", addresses=20)

    assert [each.zone for each in Driver(vpc=vpc).prepare()] == ["us-east-2b"]
    Driver(vpc=vpc).launch()
    Driver(vpc=vpc, public_ip=False).launch()
    assert [machine.subnet["SubnetId"] for machine in cloud.vms] == [public, private]


def test_a_vpc_with_no_way_in_is_refused_unless_the_client_is_inside(cloud):
    vpc = cloud.network.add_vpc()
    cloud.network.add_subnet(vpc, "us-east-2c", route=None)
    with pytest.raises(errors.NetworkError, match="internet gateway"):
        Driver(vpc=vpc).prepare()
    assert Driver(vpc=vpc, use_private_ip=True).launch()[0].zone == "us-east-2c"


def test_a_subnet_alone_decides_the_vpc_and_the_zone(cloud):
    vpc = cloud.network.add_vpc()
    subnet = cloud.network.add_subnet(vpc, "us-east-2c")
    assert Driver(subnet_id=subnet).launch()[0].zone == "us-east-2c"
    assert [group.vpc for group in our_groups(cloud)] == [vpc]
    with pytest.raises(errors.NetworkError, match="does not list"):
        Driver(subnet_id=subnet, availability_zone="us-east-2a").prepare()
    with pytest.raises(errors.NetworkError, match=f"is in {vpc}"):
        Driver(subnet_id=subnet, vpc=cloud.network.default_vpc).prepare()


def test_offerings_keep_the_users_order_and_skip_what_is_not_sold(cloud):
    cloud.not_sold.add(("us-east-2c", "m6i.large"))
    driver = Driver(
        instance_type=["r6i.large", "m6i.large"], availability_zone=["us-east-2c", "us-east-2a"]
    )
    assert list(map(str, driver.prepare())) == [
        "r6i.large in us-east-2c",
        "r6i.large in us-east-2a",
        "m6i.large in us-east-2a",
    ]


def test_a_policy_without_the_optional_permissions_is_enough(cloud):
    optional = "RouteTables InstanceTypeOfferings Volumes SpotInstanceRequests"
    cloud.denied |= {f"ec2:Describe{each}" for each in optional.split()}
    driver = Driver()
    driver.provider.delete(driver.launch())
    assert driver.leftovers() == cloud.vms == []


@pytest.mark.parametrize("security", [True, False])
def test_the_users_groups_are_used_and_never_changed(cloud, security):
    group = cloud.network.add_group(cloud.network.default_vpc, "mine")
    for spelling in (group.id, "mine"):
        Driver(security_group=spelling, security=security).launch()
    assert [machine.groups for machine in cloud.vms] == [[group], [group]]
    assert group.rules == our_groups(cloud) == []


def test_an_unmanaged_firewall_is_the_vpcs_default_group(cloud):
    Driver(manage_firewall=False).launch()
    assert [group.name for group in cloud.vms[0].groups] == ["default"]
    assert our_groups(cloud) == []


def test_starts_that_race_share_one_complete_group(cloud):
    cloud.listing_lag, cloud.latency = 0.1, 0.02
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: Driver(allow_ingress_from="203.0.113.0/24").launch(), range(3)))
    (group,) = our_groups(cloud)
    assert len(group.rules) == 3
    first, second, _ = cloud.vms
    assert cloud.admits(first, 40000, second)
    assert cloud.admits(first, 8786, OUTSIDE)
    assert not cloud.admits(first, 8786, "198.51.100.1")


def test_a_group_whose_maker_died_before_adding_rules_is_finished(cloud):
    cloud.inject("denied:AuthorizeSecurityGroupIngress")
    with pytest.raises(errors.PermissionDeniedError):
        Driver().prepare()
    Driver().launch()
    assert len(our_groups(cloud)) == 1
    assert cloud.admits(cloud.vms[0], 8788, OUTSIDE)


def test_a_group_with_our_name_but_not_our_tag_is_left_alone(cloud):
    Driver().prepare()
    (group,) = our_groups(cloud)
    group.tags, group.rules = {}, []
    driver = Driver()
    with pytest.raises(errors.NetworkError, match="not ours"):
        driver.prepare()
    assert group.rules == driver.provider.leftovers(None) == []


def test_a_shared_group_that_was_swept_before_the_launch_is_made_again(cloud):
    driver, sweeper = Driver(), Driver().provider
    request = driver.request()
    (unused,) = sweeper.leftovers(None)
    sweeper.remove(unused)

    driver.provider.launch(request)
    assert cloud.admits(cloud.vms[0], 8788, OUTSIDE)
    assert sweeper.leftovers(None) == []


def test_a_clusters_own_group_goes_once_its_vms_have_terminated(cloud):
    driver = Driver(security=False)
    vms = driver.launch()
    assert not cloud.admits(cloud.vms[0], 8786, OUTSIDE)
    (group,) = driver.leftovers()
    driver.provider.delete(vms)
    with pytest.raises(errors.TransientError, match="DependencyViolation"):
        driver.provider.remove(group)
    time.sleep(cloud.deletion_seconds)
    driver.provider.remove(group)
    assert driver.leftovers() == cloud.other_left() == []


def test_a_group_too_new_to_be_listed_is_still_a_leftover(cloud):
    driver = Driver(security=False)
    driver.prepare()
    cloud.listing_lag = 60
    (group,) = driver.leftovers()
    with pytest.raises(errors.TransientError):
        driver.provider.remove(group)
    assert len(cloud.other_left()) == 1


def test_a_private_network_is_told_once_how_to_reach_s3_for_free(cloud):
    def advice(**options):
        return Driver(vpc=vpc, **options).provider.bucket_advice()

    vpc = cloud.network.add_vpc()
    cloud.network.add_subnet(vpc, "us-east-2a", route="nat")
    cloud.network.add_subnet(vpc, "us-east-2a")
    cloud.network.add_gateway_endpoint(vpc, "dynamodb")
    assert advice() == ""
    assert f"create-vpc-endpoint --region us-east-2 --vpc-id {vpc} " in advice(public_ip=False)
    assert advice(public_ip=False).count("rtb-") == 1
    cloud.network.add_gateway_endpoint(vpc, "s3")
    assert advice(public_ip=False) == ""
