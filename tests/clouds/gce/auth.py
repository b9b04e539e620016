"""Accounts, the OAuth token endpoint, and the metadata service that gives VMs their tokens."""

import base64
import functools
import json
import secrets
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.clouds.web import Response

TOKEN_PATH = "/token"
DEFAULT_ACCOUNT = "123456789012-compute@developer.gserviceaccount.com"


@functools.cache
def _private_key():
    # It guards nothing, and a short key is much quicker to make and to load.
    return rsa.generate_private_key(public_exponent=65537, key_size=1024)


@dataclass
class Caller:
    email: str
    scopes: list
    expires: float
    machine: object = None


class Auth:
    def __init__(self, cloud):
        self.cloud = cloud
        self.user = f"user@{cloud.project}.iam.gserviceaccount.com"
        self.accounts = {DEFAULT_ACCOUNT: False}
        """The accounts that VMs may have, and whether each may use Compute Engine."""
        self.token_seconds = 3600
        self.revoked = False
        """Whether the user's key has stopped working."""
        self.key_id = "testing"
        """Of the one key that works."""
        self.tokens = {}

    def key(self):
        """The user's key file."""
        pem = _private_key().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return {
            "type": "service_account",
            "project_id": self.cloud.project,
            "private_key_id": self.key_id,
            "private_key": pem.decode(),
            "client_email": self.user,
            "token_uri": self.cloud.server.url + TOKEN_PATH,
        }

    def expire_tokens(self):
        for caller in list(self.tokens.values()):
            caller.expires = 0

    def caller(self, headers):
        """Who holds the request's token, or None if nobody does any more."""
        caller = self.tokens.get(headers.get("Authorization", "").removeprefix("Bearer "))
        return caller if caller and caller.expires > time.time() else None

    def log_in(self, request):
        assertion = dict(parse_qsl(request.body.decode())).get("assertion", "")
        try:
            signed, signature = assertion.rsplit(".", 1)
            verify = _private_key().public_key().verify
            verify(_decode(signature), signed.encode(), padding.PKCS1v15(), hashes.SHA256())
            claims = json.loads(_decode(signed.partition(".")[2]))
            claims |= json.loads(_decode(signed.partition(".")[0]))
        except (ValueError, InvalidSignature):
            claims = {}
        if self.revoked or claims.get("kid") != self.key_id or claims.get("iss") != self.user:
            refusal = {"error": "invalid_grant", "error_description": "Invalid JWT Signature."}
            return Response.json(refusal, 400)
        if not claims.get("scope"):
            return Response.json({"error": "invalid_scope"}, 400)
        return Response.json(self._issue(self.user, claims["scope"].split()))

    def metadata(self, machine, request):
        if request.headers.get("Metadata-Flavor") != "Google":
            response = Response(403, b"Missing Metadata-Flavor:Google header.")
        elif (value := self._look_up(machine, request)) is None:
            response = Response(404, b"Not Found")
        elif isinstance(value, dict):
            response = Response.json(value)
        else:
            response = Response(200, value.encode(), {"Content-Type": "application/text"})
        response.headers["Metadata-Flavor"] = "Google"
        return response

    def _look_up(self, machine, request):
        key = request.path.removeprefix("/computeMetadata/v1/")
        if key == "instance/preempted" and request.query.get("wait_for_change") == "true":
            deadline = time.time() + float(request.query.get("timeout_sec", 60))
            while not machine.noticed and machine.state == "running" and time.time() < deadline:
                time.sleep(0.05)
        items = machine.properties.body.get("metadata", {}).get("items", ())
        values = {
            "/": "computeMetadata/\n",
            "project/project-id": self.cloud.project,
            "project/numeric-project-id": "123456789012",
            "instance/id": machine.number,
            "instance/name": machine.name,
            "instance/zone": f"projects/123456789012/zones/{machine.zone}",
            "instance/preempted": "TRUE" if machine.noticed else "FALSE",
            "instance/network-interfaces/0/ip": machine.private_address,
            **{f"instance/attributes/{item['key']}": item.get("value", "") for item in items},
        }
        if account := machine.properties.account:
            email = DEFAULT_ACCOUNT if account["email"] == "default" else account["email"]
            scopes = account.get("scopes", [])
            for alias in ("default", email):
                folder = f"instance/service-accounts/{alias}/"
                if key == folder + "token":
                    return self._issue(email, scopes, machine)
                values[folder] = {"aliases": ["default"], "email": email, "scopes": scopes}
                values[folder + "email"] = email
        return values.get(key)

    def _issue(self, email, scopes, machine=None):
        token = "test-token-" + secrets.token_hex(16)
        self.tokens[token] = Caller(email, scopes, time.time() + self.token_seconds, machine)
        return {"access_token": token, "expires_in": self.token_seconds, "token_type": "Bearer"}


def _decode(text):
    return base64.urlsafe_b64decode(text + "==")
