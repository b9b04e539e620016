"""What a call needs, and whether a role's policies allow it."""

import fnmatch
from dataclasses import dataclass, field

_BY_ID = {"i": "instance", "vol": "volume", "sg": "security-group", "sir": "spot-instances-request"}
_TARGETS = (
    "InstanceIds",
    "InstanceId",
    "Resources",
    "VolumeId",
    "SpotInstanceRequestIds",
    "GroupId",
)


@dataclass
class Need:
    permission: str
    resource: str = "*"
    context: dict = field(default_factory=dict)


def document(actions, denied=()):
    statements = [{"Effect": "Allow", "Action": actions, "Resource": "*"}]
    if denied:
        statements.append({"Effect": "Deny", "Action": list(denied), "Resource": "*"})
    return {"Version": "2012-10-17", "Statement": statements}


def allows(documents, need):
    statements = [s for each in documents for s in _list(each["Statement"])]
    return {s["Effect"] for s in statements if _applies(s, need)} == {"Allow"}


def _applies(statement, need):
    conditions = statement.get("Condition", {})
    assert conditions.keys() <= {"StringEquals"}, "the test cloud knows only StringEquals"
    actions = [each.lower() for each in _list(statement["Action"])]
    return (
        any(fnmatch.fnmatchcase(need.permission.lower(), each) for each in actions)
        and any(fnmatch.fnmatchcase(need.resource, each) for each in _list(statement["Resource"]))
        and all(
            need.context.get(key) in _list(values)
            for key, values in conditions.get("StringEquals", {}).items()
        )
    )


def _list(value):
    return value if isinstance(value, list) else [value]


def ec2_needs(cloud, action, arguments):
    """Each resource that a call touches is judged on its own."""

    def arn(kind, name="*"):
        account = "" if kind == "image" else cloud.account
        return f"arn:aws:ec2:{cloud.region}:{account}:{kind}/{name}"

    permission = f"ec2:{action}"
    tagged = {
        each.get("ResourceType"): {
            f"aws:RequestTag/{tag.get('Key')}": tag.get("Value", "") for tag in each.get("Tags", [])
        }
        for each in arguments.get("TagSpecifications", [])
    }
    needs = []
    if action == "RunInstances":
        kinds = ["instance", "volume", "network-interface", "image", "subnet", "security-group"]
        kinds += ["key-pair"] * ("KeyName" in arguments)
        kinds += ["spot-instances-request"] * ("spot-instances-request" in tagged)
        placed = arguments.get("Placement", {}).keys() & {"GroupName", "GroupId"}
        kinds += ["placement-group"] * bool(placed)
        needs += [Need(permission, arn(kind), tagged.get(kind, {})) for kind in kinds]
    elif not action.startswith("Describe"):
        for target in (each for key in _TARGETS for each in _list(arguments.get(key, []))):
            tags = {f"aws:ResourceTag/{k}": v for k, v in _tags(cloud, target).items()}
            needs.append(Need(permission, arn(_BY_ID.get(target.split("-")[0]), target), tags))
    needs = needs or [Need(permission)]
    for kind, tags in tagged.items():
        needs.append(Need("ec2:CreateTags", arn(kind), tags | {"ec2:CreateAction": action}))
    for given in arguments.get("IamInstanceProfile", {}).values():
        profile = cloud.iam.profiles.get(given.rpartition("/")[2])
        if profile and profile.role:
            context = {"iam:PassedToService": "ec2.amazonaws.com"}
            needs.append(Need("iam:PassRole", profile.role.arn, context))
    return needs


def key_needs(cloud):
    """What EC2 asks of KMS in the launcher's name, after the launch has been answered."""
    actions = "CreateGrant Decrypt DescribeKey GenerateDataKeyWithoutPlaintext ReEncryptFrom"
    key = f"arn:aws:kms:{cloud.region}:{cloud.account}:key/ebs"
    context = {"kms:ViaService": f"ec2.{cloud.region}.amazonaws.com"}
    return [Need(f"kms:{each}", key, context) for each in actions.split() if cloud.customer_key]


def _tags(cloud, target):
    others = cloud.volumes | cloud.spot_requests | cloud.network.groups
    if target in others:
        return others[target].tags
    return next((m.labels for m in cloud.machines if m.id == target), {})
