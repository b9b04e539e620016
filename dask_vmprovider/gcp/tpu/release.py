"""Runs alone on a TPU host when its unit ends, and deletes the node: powered off, it is billed.

It must work where the agent never arrived, on Python 3.8 with only the standard library.
"""

from __future__ import annotations

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Mapping

SELF_KEY = "dask-vm-self"
"""The metadata key that holds the path to delete."""


def release(environ: Mapping[str, str]) -> bool:
    host = environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    endpoint = environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU") or "https://tpu.googleapis.com/"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(key: str) -> str:
        url = f"http://{host}/computeMetadata/v1/instance/{key}"
        request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
        with direct.open(request, timeout=2) as reply:
            return str(reply.read().decode())

    for pause in (1, 2, 4, 0):  # systemd allows 30 s
        try:
            token = json.loads(ask("service-accounts/default/token"))["access_token"]
            url = f"{endpoint.rstrip('/')}/v2/{ask('attributes/' + SELF_KEY)}"
            headers = {"Authorization": f"Bearer {token}"}
            request = urllib.request.Request(url, headers=headers, method="DELETE")
            urllib.request.urlopen(request, timeout=4).close()
            return True
        except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
            print(f"dask-vm: the TPU node was not deleted: {error}", flush=True)
            if isinstance(error, urllib.error.HTTPError) and error.code in (403, 404):
                break
        time.sleep(pause)
    return False


if __name__ == "__main__":
    release(os.environ)
