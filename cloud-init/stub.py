"""Gets the agent over mutual TLS and runs it. When this exits, the VM powers off."""

from __future__ import annotations

import contextlib
import http.client
import importlib
import json
import os
import socket
import ssl
import sys
import threading
import time
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parent
AGENT = HOME / "agent.zip"
BOOT = json.loads((HOME / "boot.json").read_text())
ADDRESS = os.environ.get("DASK_VM_ADDRESS", "")
DEADLINE = time.monotonic() + BOOT["patience"]
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if BOOT["hub"] else ssl.PROTOCOL_TLS_SERVER)
TLS.check_hostname = False
TLS.verify_mode = ssl.CERT_REQUIRED
TLS.load_verify_locations(HOME / "ca.pem")
TLS.load_cert_chain(HOME / "boot.pem")


def waiting() -> bool:
    return not AGENT.exists() and time.monotonic() < DEADLINE


def save(code: bytes) -> None:
    part = HOME / f"agent.{threading.get_ident()}"
    part.write_bytes(code)
    part.replace(AGENT)


def pull() -> http.client.HTTPSConnection | None:
    said, pause = "", 0.1
    TLS.set_ecdh_curve("prime256v1")
    while waiting():
        hub = http.client.HTTPSConnection(
            BOOT["hub"], BOOT["port"], timeout=10, source_address=(ADDRESS, 0), context=TLS
        )
        try:
            hub.request("GET", "/agent")
            reply = hub.getresponse()
            if reply.status != 200:
                raise OSError(reply.reason)
            save(reply.read())
            return hub
        except (OSError, http.client.HTTPException) as error:
            hub.close()
            if str(error) != said:
                said = str(error)
                print(f"dask-vm: no answer yet from the hub at {hub.host}: {said}", flush=True)
            time.sleep(pause)
            pause = min(pause * 1.1, 1)
    return None


def receive(raw: socket.socket) -> None:
    raw.settimeout(10)
    with contextlib.suppress(Exception), raw, TLS.wrap_socket(raw, server_side=True) as peer:
        certificate: Any = peer.getpeercert()
        stream = peer.makefile("rb")
        is_client = certificate["subject"] == ((("commonName", "client"),),)
        if is_client and stream.readline(99).startswith(b"PUT /agent "):
            size = int(http.client.parse_headers(stream)["Content-Length"])
            code = stream.read(size)
            if len(code) == size:
                save(code)
                peer.sendall(b"HTTP/1.0 204 OK\r\n\r\n")


def listen() -> None:
    with socket.create_server((ADDRESS, BOOT["port"])) as server:
        print("dask-vm: listening for the client", flush=True)
        server.settimeout(0.05)
        while waiting():
            with contextlib.suppress(OSError, RuntimeError):
                threading.Thread(target=receive, args=server.accept()[:1], daemon=True).start()


connection = None if AGENT.exists() else (pull if BOOT["hub"] else listen)()
if not AGENT.exists():
    sys.exit("dask-vm: the bundle never arrived")
sys.path[0] = str(AGENT)
agent: Any = importlib.import_module("dask_vm_agent.main")
agent.stub_connection = connection  # no argument, since an older agent takes none
agent.main(HOME)
