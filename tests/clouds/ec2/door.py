"""The front door: who calls, whether they may, and which part answers."""

import base64
import json
import time
from urllib.parse import parse_qsl

from tests.clouds.ec2 import access, identity, passthrough, wire
from tests.clouds.ec2.access import Need
from tests.clouds.ec2.wire import Refusal
from tests.clouds.web import Response


class Door:
    def __init__(self, cloud, ec2_parts):
        self.cloud = cloud
        self._ec2_parts = ec2_parts

    def answer(self, service, action, request):
        cloud = self.cloud
        if service == "s3":
            return self._s3(request)
        caller = cloud.identities.authenticate(request, service)
        if service == "ec2":
            with cloud.lock:
                result = self._ec2(action, request, caller)
            return wire.write(action, result)
        if action != "GetCallerIdentity":  # which no policy can deny
            self._authorize(caller, [Need(f"{service}:{action}")], service)
        if service == "sts" and action in cloud.identities.actions:
            return cloud.identities.sts(action, form(request), caller)
        if (service, action) == ("ecr", "GetAuthorizationToken"):
            token = base64.b64encode(f"AWS:{cloud.registry_password}".encode()).decode()
            grant = {"authorizationToken": token, "expiresAt": time.time() + 43200}
            return Response.json({"authorizationData": [grant]})
        if service == "iam":
            with cloud.lock:
                result = _part([cloud.iam], action)(form(request))
            return wire.write_iam(action, result)
        if service in ("freetier", "pricing", "servicequotas"):
            region = identity.signed(request)["region"]
            answer = _part([cloud.pricing, cloud.limits], action)
            return Response.json(answer(json.loads(request.body), region))
        return self._forward(service, request, request.headers)

    def _authorize(self, caller, needs, service):
        for need in needs:
            self.cloud.authorize(need.permission, service)
            if caller.role and not access.allows(self.cloud.iam.documents(caller.role), need):
                raise denial(self.cloud, need.permission, service, caller.principal)

    def _ec2(self, action, request, caller):
        cloud = self.cloud
        if identity.signed(request)["region"] != cloud.region:
            # What EC2 says in a region that the account has not enabled.
            words = "AWS was not able to validate the provided access credentials"
            raise Refusal("AuthFailure", words, 401)
        answer = _part(self._ec2_parts if action in wire.MODEL.operation_names else (), action)
        arguments = wire.read(action, form(request))
        self._authorize(caller, access.ec2_needs(cloud, action, arguments), "ec2")
        reads = "describe" if arguments else "unfiltered"
        cloud.spend(action, kind=reads if action.startswith(("Describe", "Get")) else "mutate")
        # A launch checks its arguments first.
        if arguments.get("DryRun") and action != "RunInstances":
            raise wire.dry_run()
        if action == "RunInstances":
            return answer(arguments, self._may_encrypt(caller))
        return answer(arguments)

    def _may_encrypt(self, caller):
        try:
            self._authorize(caller, access.key_needs(self.cloud), "kms")
        except Refusal:
            return False
        return True

    def _s3(self, request):
        reads = request.method in ("GET", "HEAD")
        bucket, _, key = request.path.strip("/").partition("/")
        if request.method == "HEAD" and not key and bucket in self.cloud.bucket_regions:
            region = self.cloud.bucket_regions[bucket]
            # It names the region to anyone, and serves only those who have signed for it.
            if identity.signed(request).get("region", region) != region:
                return Response(301, b"", {"x-amz-bucket-region": region})
            if bucket in self.cloud.forbidden_buckets:
                return Response(403, b"", {"x-amz-bucket-region": region})
            if identity.signed(request) or bucket not in self.cloud.public_buckets:
                self.cloud.identities.authenticate(request, "s3")
            return Response(200, b"", {"x-amz-bucket-region": region})
        public = reads and request.path.split("/")[1] in self.cloud.public_buckets
        if identity.signed(request) or not public:
            caller = self.cloud.identities.authenticate(request, "s3")
            needs = [] if public else [Need("s3:GetObject" if reads else "s3:PutObject")]
            self._authorize(caller, needs, "s3")
        headers = {name.title(): value for name, value in request.headers.items()}
        return self._forward("s3", request, {"Authorization": "test", **headers})

    def _forward(self, service, request, headers):
        return passthrough.forward(
            self.cloud.account, service, request.method, request.target, headers, request.body
        )


def _part(parts, action):
    for part in parts:
        if hasattr(part, action):
            return getattr(part, action)
    raise Refusal("InvalidAction", f"The test cloud does not play the action {action}")


def denial(cloud, permission, service, principal="user/tester"):
    words = (
        f"User: arn:aws:iam::{cloud.account}:{principal} is not authorized to perform: "
        f"{permission} because no identity-based policy allows the {permission} action."
    )
    if service in wire.JSON_SERVICES:
        return Refusal("AccessDeniedException", words)
    if service != "ec2":
        return Refusal("AccessDenied", words, 403)
    words = f"You are not authorized to perform this operation. {words}"
    encoded = "Encoded authorization failure message: " + "x7Kq" * 200
    return Refusal("UnauthorizedOperation", f"{words} {encoded}", 403)


def service_of(request):
    """One endpoint plays them all. Only S3 is ever called without a signature."""
    return identity.signed(request).get("service", "s3")


def form(request):
    fields = parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True)
    return request.query | dict(fields)


def throttled(service):
    if service == "ec2":
        return Refusal("RequestLimitExceeded", "Request limit exceeded.", 503)
    if service == "s3":
        return Refusal("SlowDown", "Please reduce your request rate.", 503)
    code = "ThrottlingException" if service in wire.JSON_SERVICES else "Throttling"
    return Refusal(code, "Rate exceeded")
