"""What a VM asks of Azure: its eviction notice and a registry login. It also serves tokens."""

from __future__ import annotations

import hmac
import http.client
import json
import logging
import re
import secrets
import socketserver
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler
from typing import Any, Callable, Mapping
from urllib.parse import parse_qs, urlencode, urlsplit

from . import Cloud, azure_release

logger = logging.getLogger(__name__)

_REGISTRY = re.compile(r"[a-z0-9-]+\.azurecr\.io")
_TOKEN_USER = "00000000-0000-0000-0000-000000000000"
_STORAGE = re.compile(r"https://(storage\.azure\.com|\w+\.(blob|dfs)\.core\.windows\.net)/*")


def create(settings: Mapping[str, Any]) -> Cloud:
    return Azure()


class Azure(Cloud):
    local_disk_links = "nvme-Microsoft_NVMe_Direct_Disk*"

    def __init__(self) -> None:
        self._name = ""

    def preemption_notice(self) -> bool:
        try:
            self._name = self._name or azure_release.instance().name
            # The first call turns the service on, which can take two minutes.
            events = azure_release.metadata("scheduledevents?api-version=2020-07-01", 130)
        except OSError:
            return False
        # It also tells of other VMs' events.
        return any(
            event["EventType"] == "Preempt" and self._name in event["Resources"]
            for event in events.get("Events", ())
        )

    def delete_self(self) -> None:
        azure_release.release()

    def registry_login(self, registry: str) -> tuple[str, str] | None:
        if not _REGISTRY.fullmatch(registry):
            return None
        try:
            token = azure_release.token(azure_release.instance())["access_token"]
            form = {"grant_type": "access_token", "service": registry, "access_token": token}
            url = f"https://{registry}/oauth2/exchange"
            with urllib.request.urlopen(url, urlencode(form).encode(), timeout=10) as reply:
                return _TOKEN_USER, json.load(reply)["refresh_token"]
        except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
            logger.warning("No login to %s from the VM's identity: %s", registry, error)
            return None

    def serve_credentials(self, current: Callable[[], Mapping[str, Any]]) -> dict[str, str]:
        server = _TokenServer(current)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # As App Service does, which azure-identity and object_store prefer to the VM's identity.
        return {
            "IDENTITY_ENDPOINT": f"http://127.0.0.1:{server.server_address[1]}/token",
            "IDENTITY_HEADER": server.secret,
        }


class _TokenServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, current: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = secrets.token_urlsafe(32)
        self._current = current

    def answer(self, secret: str, resource: str) -> tuple[int, dict[str, Any]]:
        if not hmac.compare_digest(secret.encode(), self.secret.encode()):
            return _refusal(401, "The header X-IDENTITY-HEADER is missing or wrong.")
        if not _STORAGE.fullmatch(resource):
            return _refusal(400, "forward_credentials gives tokens only for Azure Storage.")
        forwarded = self._current()
        seconds = int(forwarded.get("expires", 0) - time.time())
        if seconds <= 0:
            return _refusal(400, "The forwarded token has expired: is the Dask client running?")
        return 200, {
            "access_token": forwarded["token"],
            "expires_on": str(int(forwarded["expires"])),
            "expires_in": str(seconds),
            "resource": resource,
            "token_type": "Bearer",
        }


def _refusal(status: int, message: str) -> tuple[int, dict[str, Any]]:
    return status, {"statusCode": status, "message": message}


class _Handler(BaseHTTPRequestHandler):
    server: _TokenServer
    timeout = 10

    def do_GET(self) -> None:
        resource = parse_qs(urlsplit(self.path).query).get("resource", [""])[0]
        status, data = self.server.answer(self.headers.get("X-IDENTITY-HEADER", ""), resource)
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
