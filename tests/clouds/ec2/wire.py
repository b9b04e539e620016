"""EC2's query protocol, read and written by the service model that botocore ships."""

import functools
import json
import secrets
import time
import uuid
from xml.sax.saxutils import escape

import botocore.session

from tests.clouds.web import Response

XML = {"Content-Type": "text/xml;charset=UTF-8"}
JSON_SERVICES = ("ecr", "freetier", "pricing", "servicequotas")
_model = functools.cache(botocore.session.get_session().get_service_model)
MODEL = _model("ec2")


class Refusal(Exception):
    def __init__(self, code, message, status=400):
        self.code, self.message, self.status = code, message, status

    def response(self, service):
        """Each family of services has an envelope of its own."""
        request_id = str(uuid.uuid4())
        error = f"<Code>{self.code}</Code><Message>{escape(self.message)}</Message>"
        body = {
            "ec2": f"<Response><Errors><Error>{error}</Error></Errors>"
            f"<RequestID>{request_id}</RequestID></Response>",
            "s3": f"<Error>{error}<RequestId>{request_id}</RequestId></Error>",
            **dict.fromkeys(
                JSON_SERVICES, json.dumps({"__type": self.code, "message": self.message})
            ),
        }.get(
            service,
            f"<ErrorResponse><Error>{error}</Error>"
            f"<RequestId>{request_id}</RequestId></ErrorResponse>",
        )
        return Response(self.status, body.encode(), {**XML, "x-amzn-RequestId": request_id})


def invalid(message):
    return Refusal("InvalidParameterValue", message)


def conflict(message):
    return Refusal("InvalidParameterCombination", message)


def dry_run():
    return Refusal("DryRunOperation", "Request would have succeeded, but DryRun flag is set.", 412)


def require(arguments, *names):
    for name in names:
        if name not in arguments:
            raise Refusal("MissingParameter", f"The request must contain the parameter {name}")
    return [arguments[name] for name in names]


def new_id(prefix):
    return f"{prefix}-0{secrets.token_hex(8)}"


def timestamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def read(action, form):
    """A form's fields as the arguments that boto3 was given."""
    tree = {}
    for key, value in form.items():
        if key not in ("Action", "Version"):
            *path, last = key.split(".")
            functools.reduce(lambda node, step: node.setdefault(step, {}), path, tree)[last] = value
    return _read(MODEL.operation_model(action).input_shape, tree)


def _read(shape, node):
    if shape.type_name == "structure":
        members = _query_names(shape)
        for key in node.keys() - members.keys():
            raise Refusal("UnknownParameter", f"The parameter {key} is not recognized")
        return {members[k]: _read(shape.members[members[k]], value) for k, value in node.items()}
    if shape.type_name == "list":
        return [_read(shape.member, node[key]) for key in sorted(node, key=int)]
    if shape.type_name in ("integer", "long"):
        return int(node)
    return node == "true" if shape.type_name == "boolean" else node


def _query_names(shape):
    names = {}
    for name, member in shape.members.items():
        wire = member.serialization.get("queryName") or member.serialization.get("name", name)
        names[wire[0].upper() + wire[1:]] = name
    return names


def write(action, result):
    parts = [f'<{action}Response xmlns="{MODEL.metadata["xmlNamespace"]}">']
    parts.append(f"<requestId>{uuid.uuid4()}</requestId>")
    if shape := MODEL.operation_model(action).output_shape:
        _write(shape, result, parts)
    parts.append(f"</{action}Response>")
    return Response(200, "".join(parts).encode(), XML)


def write_iam(action, result):
    parts = [f"<{action}Response><{action}Result>"]
    if shape := _model("iam").operation_model(action).output_shape:
        _write(shape, result, parts)
    parts.append(f"</{action}Result></{action}Response>")
    return Response(200, "".join(parts).replace("item>", "member>").encode(), XML)


def _write(shape, value, parts):
    if shape.type_name == "structure":
        children = [
            (shape.members[name], name, each)
            for name, each in value.items()
            if each is not None and name in shape.members
        ]
    elif shape.type_name == "list":
        children = [(shape.member, "item", each) for each in value]
    elif shape.type_name == "timestamp" and not isinstance(value, str):
        return parts.append(timestamp(value))
    else:
        return parts.append(str(value).lower() if isinstance(value, bool) else escape(str(value)))
    for member, name, each in children:
        tag = member.serialization.get("name", name)
        parts.append(f"<{tag}>")
        _write(member, each, parts)
        parts.append(f"</{tag}>")
    return None
