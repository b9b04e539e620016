"""What a VM asks of EC2: its spot notice and a registry login. It also serves forwarded keys."""

from __future__ import annotations

import base64
import hashlib
import hmac
import http.client
import json
import logging
import os
import re
import secrets
import socketserver
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, Callable, Mapping
from urllib.parse import urlsplit

from . import Cloud

logger = logging.getLogger(__name__)

_METADATA = "http://169.254.169.254"
_ROLES = "meta-data/iam/security-credentials/"
_REGISTRY = re.compile(
    r"\d{12}\.dkr[.-]ecr(?P<fips>-fips)?\.(?P<region>[a-z0-9-]+)\."
    r"(?:amazonaws\.com|on\.aws|amazonaws\.com\.cn|on\.amazonwebservices\.com\.cn)"
)


def create(settings: Mapping[str, Any]) -> Cloud:
    return EC2(settings["region"])


class EC2(Cloud):
    local_disk_links = "nvme-Amazon_EC2_NVMe_Instance_Storage_*"

    def __init__(self, region: str) -> None:
        self.region = region

    def preemption_notice(self) -> bool:
        try:
            return bool(_metadata("meta-data/spot/instance-action"))
        except OSError:  # 404 until there is a notice
            return False

    def registry_login(self, registry: str) -> tuple[str, str] | None:
        match = _REGISTRY.fullmatch(registry)
        if not match:
            return None
        region = match["region"]
        host = "ecr-fips" if match["fips"] else "api.ecr"
        suffix = ".cn" if region.startswith("cn-") else ""
        url = (
            os.environ.get("AWS_ENDPOINT_URL_ECR")
            or os.environ.get("AWS_ENDPOINT_URL")
            or f"https://{host}.{region}.amazonaws.com{suffix}"
        )
        for pause in (0.5, 1.5, None):
            try:
                return _ecr_login(url, region)
            except (OSError, ValueError, LookupError) as error:
                if pause is None or (isinstance(error, _Refused) and error.is_final):
                    logger.warning("No login to %s from the instance profile: %s", registry, error)
                    break
                time.sleep(pause)
        return None

    def serve_credentials(self, current: Callable[[], Mapping[str, Any]]) -> dict[str, str]:
        token = secrets.token_urlsafe(32)

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                given = self.headers.get("Authorization", "")
                if not hmac.compare_digest(given.encode(), token.encode()):
                    self.send_error(401)
                    return
                keys = current()
                if not keys:
                    self.send_error(503, "The client has forwarded no credentials yet")
                    return
                body = json.dumps(dict(keys)).encode()
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: Any) -> None:
                pass

        server = _Server(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{server.server_address[1]}/",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": token,
            # Without the file, object_store (under obstore and polars) ignores the URI.
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": _private_file(token),
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
        }


def _private_file(text: str) -> str:
    """Beside the agent's archive, since a container sees that folder and not /tmp."""
    home = next((each.parent for each in Path(__file__).parents if each.is_file()), None)
    descriptor, path = tempfile.mkstemp(prefix="aws-token-", dir=home)
    with open(descriptor, "w", encoding="ascii") as file:
        file.write(text)
    return path


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


class _Refused(OSError):
    def __init__(self, url: str, status: int, body: bytes) -> None:
        # What follows these words repeats the request, with its session token.
        words = body.decode(errors="replace").split("The Canonical String")[0][:400]
        super().__init__(f"{url} answered {status}: {words}")
        self.is_final = status < 500 and status != 429 and "Throttl" not in words


def _fetch(method: str, url: str, headers: Mapping[str, str], body: bytes = b"") -> bytes:
    """By http.client, which knows nothing of proxies or redirects."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=5 if secure else 2)
    try:
        connection.request(method, parts.path or "/", body or None, dict(headers))
        response = connection.getresponse()
        data = response.read()
    except http.client.HTTPException as error:
        raise OSError(f"{url} gave a broken reply ({type(error).__name__})") from error
    finally:
        connection.close()
    if response.status != 200:
        raise _Refused(url, response.status, data)
    return data


def _metadata(path: str) -> str:
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    if not endpoint and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise OSError("AWS_EC2_METADATA_DISABLED is set")
    root = (endpoint or _METADATA).rstrip("/") + "/latest/"
    token = _fetch("PUT", root + "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    return _fetch("GET", root + path, {"X-aws-ec2-metadata-token": token.decode()}).decode()


def _ecr_login(url: str, region: str) -> tuple[str, str]:
    keys = json.loads(_metadata(_ROLES + _metadata(_ROLES).split()[0]))
    body = b"{}"
    headers = {
        "content-type": "application/x-amz-json-1.1",
        "host": urlsplit(url).netloc,
        "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        "x-amz-security-token": keys["Token"],
        "x-amz-target": "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    }
    headers["authorization"] = _sign(urlsplit(url).path or "/", headers, body, region, keys)
    (grant, *_) = json.loads(_fetch("POST", url, headers, body))["authorizationData"]
    user, _colon, password = base64.b64decode(grant["authorizationToken"]).decode().partition(":")
    return user, password


def _sign(
    path: str, headers: Mapping[str, str], body: bytes, region: str, keys: Mapping[str, str]
) -> str:
    """Signature Version 4, for a POST to ECR with no query."""
    names = ";".join(sorted(headers))
    lines = "".join(f"{name}:{headers[name]}\n" for name in sorted(headers))
    canonical = "\n".join(["POST", path, "", lines, names, hashlib.sha256(body).hexdigest()])
    now = headers["x-amz-date"]
    scope = f"{now[:8]}/{region}/ecr/aws4_request"
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    signature = ("AWS4" + keys["SecretAccessKey"]).encode()
    for step in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"):
        signature = hmac.digest(signature, step.encode(), "sha256")
    return (
        f"AWS4-HMAC-SHA256 Credential={keys['AccessKeyId']}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hex()}"
    )
