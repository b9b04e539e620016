"""Starting one worker, with its share of the machine."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from dask.system import CPU_COUNT
from distributed import Nanny, Worker
from distributed.system import MEMORY_LIMIT
from distributed.utils import import_term

from . import crashes, modules, security_of
from .nanny import report_worker_exits


async def start(
    spec: Mapping[str, Any], operations: dict[str, Callable[..., Any]]
) -> tuple[Any, dict[str, Any]]:
    worker_class: Any = import_term(spec["worker_class"])
    processes, index = spec["processes"], spec["index"]
    options = {
        "name": f"{spec['claim']}.{index}",
        "host": spec["host"],
        "security": security_of(spec),
        "local_directory": spec["local_directory"],
        # A worker's own web page asks for no certificate.
        "dashboard_address": "127.0.0.1:0",
    }
    # Other classes, such as dask_cuda.CUDAWorker, divide the machine and extend the name.
    if isinstance(worker_class, type) and issubclass(worker_class, (Nanny, Worker)):
        threads, spare = divmod(CPU_COUNT, processes)
        options["nthreads"] = max(1, threads + (index < spare))
        options["memory_limit"] = MEMORY_LIMIT // processes
        if processes == 1:
            options["name"] = spec["claim"]
    options.update(spec["worker_options"])
    if spec["worker_class"].endswith("CUDAWorker") and options.get("resources"):
        # It takes them as its command line does.
        options["resources"] = " ".join(f"{k}={v}" for k, v in options["resources"].items())
    report_worker_exits()
    crashes.extend_to_nannies_workers()
    worker = worker_class(spec["scheduler"], **options)
    await worker
    operations.update(modules.worker_operations(worker))
    return worker, {"address": getattr(worker, "address", None)}
