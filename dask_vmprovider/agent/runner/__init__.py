"""What runs in the installed environment: a scheduler or a worker, steered by the agent.

Only this package of the agent imports Dask.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import importlib
import inspect
import json
import os
import sys
import threading
import time
from typing import IO, Any, Callable, Mapping

from . import crashes, modules

_CLOSING_SECONDS = 8
_OPEN_FILES = 1 << 20
_FOR_TASKS = {
    "distributed.client.security-loader": f"{__name__}.addresses.load_security",
    # As get_client() names its own, so that one left open is not taken for the user's.
    "client-name": "worker",
}


def main() -> None:
    # Take the agent's channel away from tasks, which may print or read.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    spec = json.loads(requests.readline())
    crashes.dump_only_the_faulting_thread()
    _allow_many_open_files()
    modules.enter(spec.get("working_folder"))

    gc.disable()  # imports make many objects and little garbage
    import dask.config

    # Before distributed, which reads some settings as it is imported.
    dask.config.set(_FOR_TASKS if spec["role"] == "worker" else {})
    dask.config.set(spec["dask_config"])
    role = importlib.import_module("." + spec["role"], __name__)
    gc.enable()
    asyncio.run(_run(role.start, spec, requests, replies))
    os._exit(0)  # a task's thread may never end


def _allow_many_open_files() -> None:
    """A container may start with 1,024, and the scheduler needs two for each idle worker."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def security_of(spec: Mapping[str, Any]) -> Any:
    from distributed import Security

    if not spec["tls"]:
        return Security(require_encryption=False)
    # Tasks that open a client use their process's certificate.
    roles = ("client", "scheduler", "worker")
    keys = {f"tls_{role}_{part}": spec["tls"][part] for role in roles for part in ("cert", "key")}
    return Security(
        require_encryption=True,
        tls_ca_file=spec["tls"]["ca"],
        tls_ciphers=spec["tls"].get("ciphers"),
        **keys,
    )


async def _run(
    start: Callable[..., Any], spec: Mapping[str, Any], requests: IO[str], replies: IO[str]
) -> None:
    loop = asyncio.get_running_loop()
    stopping, released = asyncio.Event(), asyncio.Event()
    operations: dict[str, Callable[..., Any]] = {"release": released.set}

    def say(**message: Any) -> None:
        replies.write(json.dumps({"dask-vm": message}, default=str) + "\n")
        replies.flush()

    async def answer(number: int, operation: str, arguments: Mapping[str, Any]) -> None:
        try:
            result = operations[operation](**arguments)
            say(number=number, result=await result if inspect.isawaitable(result) else result)
        except Exception as error:
            say(number=number, error=repr(error))

    def listen() -> None:
        for line in requests:
            asyncio.run_coroutine_threadsafe(answer(**json.loads(line)), loop)
        # The agent has asked, or has died. Either way nothing may stay behind.
        loop.call_soon_threadsafe(stopping.set)
        loop.call_soon_threadsafe(released.set)
        time.sleep(_CLOSING_SECONDS)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    if spec.get("held"):
        await released.wait()
        if stopping.is_set():
            return
    server, ready = await start(spec, operations)
    say(ready=ready)
    ends = [asyncio.ensure_future(each) for each in (server.finished(), stopping.wait())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await server.close()
    sys.stderr.flush()
