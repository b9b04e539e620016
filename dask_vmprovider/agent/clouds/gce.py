"""What a VM asks of Compute Engine."""

from __future__ import annotations

import http.client
import json
import os
import re
import socketserver
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler
from typing import Any, Callable, Mapping
from urllib.parse import unquote, urlsplit

from . import Cloud

METADATA_HOST = "metadata.google.internal"
ENDPOINT = "https://compute.googleapis.com/compute/v1/"
TPU_ENDPOINT = "https://tpu.googleapis.com/"
ROOT = "/computeMetadata/v1/"
FLAVOR = {"Metadata-Flavor": "Google"}
_REGISTRY = re.compile(r"([a-z]+\.)?gcr\.io|[a-z0-9-]+\.pkg\.dev")
_ACCOUNT = re.compile(ROOT + r"instance/service-accounts/(?:[^/]+/(.*))?")
_BROKEN = (OSError, http.client.HTTPException)


class ComputeEngine(Cloud):
    local_disk_links = "google-local-nvme-ssd-*"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        # Read now, before `serve_credentials` has the variable lead elsewhere.
        self._host = os.environ.get("GCE_METADATA_HOST") or METADATA_HOST
        self._endpoint = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE") or ENDPOINT
        self._tpu_endpoint = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU") or TPU_ENDPOINT
        self.project: str = settings.get("project", "")

    def preemption_notice(self) -> bool:
        return self._value("instance/preempted") == "TRUE"

    def delete_self(self) -> None:
        token = self._token()
        if not token:
            return
        url = self._own_url()
        if not url:
            return
        headers = {"Authorization": f"Bearer {token}"}
        for pause in (0.5, 1.5, 0):
            try:
                request = urllib.request.Request(url, headers=headers, method="DELETE")
                urllib.request.urlopen(request, timeout=5).close()
                return
            except urllib.error.HTTPError as error:
                with error:
                    if not _is_passing(error):
                        return
            except _BROKEN:
                pass
            time.sleep(pause)

    def registry_login(self, registry: str) -> tuple[str, str] | None:
        token = self._token() if _REGISTRY.fullmatch(registry) else ""
        return ("oauth2accesstoken", token) if token else None

    def serve_credentials(self, current: Callable[[], Mapping[str, Any]]) -> dict[str, str]:
        server = _LookAlike(self, current)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_address[1]}"
        # google-auth probes the second, and older releases and other languages read the third.
        names = ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT")
        # Some releases would speak TLS to it on a VM that has certificates for the real service.
        return {**dict.fromkeys(names, address), "GCE_METADATA_MTLS_MODE": "none"}

    def ask(self, target: str) -> tuple[int, str, bytes]:
        """The metadata service's status, content type and body. http.client uses no proxy."""
        connection = http.client.HTTPConnection(self._host, timeout=2)
        try:
            connection.request("GET", target, headers=FLAVOR)
            reply = connection.getresponse()
            return reply.status, reply.getheader("Content-Type", "text/plain"), reply.read()
        except _BROKEN:
            return 503, "text/plain", b"The metadata service did not answer."
        finally:
            connection.close()

    def _own_url(self) -> str:
        # A TPU host is an instance in a project of Google's. What is ours is the whole node.
        node = self._value("instance/attributes/dask-vm-self")
        if node:
            return f"{self._tpu_endpoint.rstrip('/')}/v2/{node}"
        keys = ("project/project-id", "instance/zone", "instance/name")
        project, zone, name = (self._value(key).rpartition("/")[2] for key in keys)
        if not (project and zone and name):
            return ""
        return f"{self._endpoint.rstrip('/')}/projects/{project}/zones/{zone}/instances/{name}"

    def _value(self, key: str) -> str:
        status, _, body = self.ask(ROOT + key)
        return body.decode(errors="replace").strip() if status == 200 else ""

    def _token(self) -> str:
        """The access token of the VM's service account, or "" if it has none."""
        try:
            reply = json.loads(self._value("instance/service-accounts/default/token"))
            return str(reply["access_token"])
        except (ValueError, KeyError, TypeError):
            return ""


def _is_passing(error: urllib.error.HTTPError) -> bool:
    try:
        # Throttling comes as a 403, just as a missing permission does.
        return error.code >= 500 or error.code == 429 or b"rateLimitExceeded" in error.read()
    except _BROKEN:
        return True


class _LookAlike(socketserver.ThreadingTCPServer):
    """A metadata service whose account is the user's. Other questions go to the real one."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, cloud: ComputeEngine, current: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._cloud = cloud
        self._current = current

    def answer(self, target: str) -> tuple[int, str, bytes]:
        path = unquote(urlsplit(target).path)
        if path == "/":
            return _text("computeMetadata/\n")
        if path == ROOT + "project/project-id" and self._cloud.project:
            return _text(self._cloud.project)
        account = _ACCOUNT.fullmatch(path)
        if not account:
            return self._cloud.ask(target)
        if account[1] == "token":
            return self._token()
        scope = "https://www.googleapis.com/auth/cloud-platform"
        if account[1] == "":
            return _json({"aliases": ["default"], "email": "default", "scopes": [scope]})
        known = {None: "default/\n", "email": "default", "scopes": scope}
        if account[1] in known:
            return _text(known[account[1]])
        return _text("Only access tokens are forwarded.", 404)

    def _token(self) -> tuple[int, str, bytes]:
        secret = self._current()
        seconds = int(secret.get("expires", 0) - time.time())
        if seconds <= 0:
            return _text("The forwarded token has expired: is the Dask client still running?", 404)
        return _json(
            {"access_token": secret["token"], "expires_in": seconds, "token_type": "Bearer"}
        )


def _text(text: str, status: int = 200) -> tuple[int, str, bytes]:
    return status, "application/text", text.encode()


def _json(data: Mapping[str, Any]) -> tuple[int, str, bytes]:
    return 200, "application/json", json.dumps(data).encode()


class _Handler(BaseHTTPRequestHandler):
    server: _LookAlike
    timeout = 10

    def do_GET(self) -> None:
        # As on the real service: a task that fetches a stranger's URL must not yield the token.
        if self.headers.get("Metadata-Flavor") != "Google" or "X-Forwarded-For" in self.headers:
            status, kind, body = _text("The header Metadata-Flavor: Google is missing.", 403)
        else:
            status, kind, body = self.server.answer(self.path)
        self.send_response(status)
        for name, value in {**FLAVOR, "Content-Type": kind, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def create(settings: Mapping[str, Any]) -> Cloud:
    return ComputeEngine(settings)
