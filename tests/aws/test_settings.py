import importlib
import json
from types import MappingProxyType

import pytest

from dask_vmprovider import aws, errors
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.options.cloud import CloudOptions
from tests.aws.conftest import Driver

EVERYTHING = {
    "region": "us-east-2",
    "profile": "work",
    "availability_zone": "us-east-2a,us-east-2b",
    "ami": "arn:aws:ec2:us-east-2::image/ami-0123456789abcdef0",
    "instance_type": ["m6i.large", "m7i.large"],
    "scheduler_instance_type": "t3.large",
    "worker_instance_type": ("g5.xlarge",),
    "vpc": "main",
    "subnet_id": "subnet-0123456789abcdef0",
    "key_name": "mine",
    "iam_instance_profile": MappingProxyType({"Name": "reader"}),
    "iam_policies": "AmazonS3ReadOnlyAccess",
    "instance_tags": {"n": 4, "yes": True},
    "volume_tags": {"team": "data"},
    "enable_detailed_monitoring": "yes",
    "disk_type": "GP2",
    "extra_ports": "22,9100",
    "placement_group": "near",
    "launch_template": {"LaunchTemplateName": "base", "Version": 3},
    "instance_overrides": {"CpuOptions": {"ThreadsPerCore": 1}, "EbsOptimized": True},
    "detached": True,
    "spot": True,
    "max_spot_price": "0.5",
    "filesystem_size": "1TB",
    "worker_gpu": 1,
}


def test_the_cluster_is_also_where_dask_cloudprovider_has_it():
    assert importlib.import_module("dask_vmprovider.aws.ec2").EC2Cluster is aws.EC2Cluster


def test_every_option_survives_the_trip_to_a_vm():
    own = EC2Options.declarations().keys() - CloudOptions.declarations().keys()
    assert own - EVERYTHING.keys() == {"security_groups", "reservation", "disk_throughput"}
    rest = {"reservation": "cr-0123456789abcdef0", "disk_throughput": "400 MiB/s"}
    for arguments in (EVERYTHING, {"security_group": "sg-01234567, web", **rest}):
        options = EC2Options.load(arguments)
        assert EC2Options.from_arguments(json.loads(json.dumps(options.as_arguments()))) == options


def test_dask_cloudproviders_arguments_are_taken_in_their_usual_spellings():
    names = (
        "n_workers name worker_class worker_options scheduler_options docker_image docker_args "
        "extra_bootstrap env_vars security protocol bootstrap auto_shutdown debug silence_logs "
        "shutdown_on_close filesystem_size region availability_zone ami instance_type "
        "scheduler_instance_type worker_instance_type vpc subnet_id security_groups key_name "
        "iam_instance_profile instance_tags volume_tags use_private_ip enable_detailed_monitoring "
        "spot"
    )
    for blank in (None, ""):
        assert EC2Options.load(dict.fromkeys(names.split(), blank)) == EC2Options.load({})
    arn = "arn:aws:iam::111122223333:instance-profile/team/reader"
    options = EC2Options.load(
        {
            "iam_instance_profile": {"Arn": arn},
            "availability_zone": ["us-east-2b"],
            "docker_image": "public.ecr.aws/a/b:1\n",
            "worker_module": "dask_cuda.cli.dask_cuda_worker",
            "security": False,
        }
    )
    assert (options.iam_instance_profile, options.named_zones) == (arn, ("us-east-2b",))
    assert options.worker_class == "dask_cuda.CUDAWorker"


@pytest.mark.parametrize("by", ["name", "id", "arn"])
def test_resources_are_named_in_any_way(cloud, by):
    network = cloud.network
    vpc = network.add_vpc()
    subnet = network.add_subnet(vpc, "us-east-2b")
    for named in (network.vpcs[vpc], network.subnets[subnet]):
        named["Tags"] = [{"Key": "Name", "Value": "ours"}]
    image = cloud.catalog.add_image("ours")
    cloud.catalog.add_image("ours", owner="666666666666", day="2026-12-01")
    things = {
        "vpc": ("vpc", vpc),
        "subnet_id": ("subnet", subnet),
        "security_groups": ("security-group", network.add_group(vpc, "ours").id),
        "ami": ("image", image["ImageId"]),
        "key_name": ("key-pair", cloud.saved.add_key_pair("ours")),
        "placement_group": ("placement-group", cloud.saved.add_placement_group("ours")),
        "launch_template": (
            "launch-template",
            cloud.saved.add_template("ours", {"EbsOptimized": True}),
        ),
    }
    form = {"name": "ours", "id": "{1}", "arn": "arn:aws:ec2:us-east-2:111122223333:{0}/{1}"}[by]
    Driver(**{option: form.format(*thing) for option, thing in things.items()}).launch()

    (vm,) = cloud.vms
    assert (vm.subnet["SubnetId"], vm.image, vm.arguments["EbsOptimized"]) == (subnet, image, True)
    assert vm.groups[0].name == vm.placement_group == vm.arguments["KeyName"] == "ours"


def test_a_template_lies_under_the_options_and_overrides_over_them(cloud):
    image = cloud.catalog.add_image("golden")
    group = cloud.network.add_group(cloud.network.default_vpc, "database")
    root = {"VolumeSize": 90, "VolumeType": "gp2", "Encrypted": True}
    tags = [{"Key": "team", "Value": "theirs"}, {"Key": "cost", "Value": "42"}]
    template = {
        "ImageId": image["ImageId"],
        "InstanceType": "c6i.large",
        "SecurityGroupIds": [group.id],
        "Monitoring": {"Enabled": True},
        "MetadataOptions": {"HttpPutResponseHopLimit": 3},
        "BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": root}],
        "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
    }
    cloud.saved.add_template("base", {}, template)
    disks = [
        {"DeviceName": "/dev/sda1", "Ebs": {"Throughput": 500}},
        {"DeviceName": "/dev/sdf", "Ebs": {"VolumeSize": 10}},
    ]
    driver = Driver(
        launch_template="base:$Latest",
        disk_type="gp3",
        instance_tags={"team": "ours"},
        instance_overrides={
            "BlockDeviceMappings": disks,
            "MetadataOptions": {"HttpPutResponseHopLimit": 1},
        },
    )
    driver.launch()

    (machine,) = cloud.vms
    sent = machine.arguments
    assert (machine.image, machine.machine_type) == (image, "c6i.large")
    assert sent["BlockDeviceMappings"][0]["Ebs"] == root | {
        "VolumeType": "gp3",
        "Throughput": 500,
        "DeleteOnTermination": True,
    }
    assert [volume.size for volume in machine.volumes] == [90, 10]
    assert (machine.labels["team"], machine.labels["cost"]) == ("ours", "42")
    assert (sent["Monitoring"]["Enabled"], sent["MetadataOptions"]["HttpTokens"]) == (
        True,
        "required",
    )
    assert group in machine.groups
    assert cloud.admits(machine, 8786, "203.0.113.7")
    assert len(driver.list()) == 1
    assert cloud.other_left() == []


def test_what_cannot_be_launched_is_named(cloud):
    cloud.saved.add_template("scripted", {"UserData": "aGk="})
    for arguments, words in [
        ({"launch_template": "scripted"}, "UserData.*extra_bootstrap"),
        ({"launch_template": "scripted:7"}, "that version"),
        ({"launch_template": "absent"}, "Check launch_template"),
        ({"placement_group": "absent"}, "Check placement_group"),
        ({"vpc": "absent"}, "named 'absent'"),
        ({"instance_overrides": {"CpuOption": {}}}, "Unknown parameter.*CpuOption"),
        ({"disk_type": "standard", "filesystem_size": 2000}, "at most 1024"),
    ]:
        with pytest.raises(errors.ConfigurationError, match=words):
            Driver(**arguments).launch()
    assert cloud.machines == []


@pytest.mark.parametrize(
    "fields",
    [
        {"TagSpecifications": []},
        {"UserData": "x"},
        {"MaxCount": 9},
        {"ClientToken": "x"},
        {"InstanceInitiatedShutdownBehavior": "stop"},
        {"DisableApiTermination": True},
        {"DisableApiStop": True},
        {"MetadataOptions": {"HttpEndpoint": "disabled"}},
        {"BlockDeviceMappings": [{"DeviceName": "d", "Ebs": {"DeleteOnTermination": False}}]},
        {"NetworkInterfaces": {"DeviceIndex": 0}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_overrides_that_would_break_a_cluster_are_refused(fields):
    with pytest.raises(errors.ConfigurationError, match=f"(cannot set|give) {next(iter(fields))}"):
        Driver(instance_overrides=fields)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"extra_ports": 22, "security_groups": "web"}, "no effect"),
        ({"extra_ports": 8786, "security": False}, "unprotected"),
        ({"iam_policies": "A", "iam_instance_profile": "b"}, "only one"),
        ({"vpc": "arn:aws:ec2:us-east-2:111122223333:subnet/subnet-01234567"}, "EC2 vpc"),
    ],
)
def test_settings_that_cannot_hold_are_refused(arguments, words):
    with pytest.raises(errors.ConfigurationError, match=words):
        Driver(**arguments)


def test_extra_ports_do_not_open_on_other_clusters(cloud):
    Driver().launch()
    Driver(extra_ports=[22, 9100]).launch()
    assert [cloud.admits(machine, 9100, "203.0.113.7") for machine in cloud.vms] == [False, True]
