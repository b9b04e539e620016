import contextlib

import pytest
from distributed import Client, Worker

from dask_vmprovider.agent.runner import scheduler as runner


class Rig:
    """The runner's scheduler, with real workers and a client, all on the test's event loop."""

    def __init__(self, stack, scheduler, operations):
        self.scheduler = scheduler
        self.operations = operations
        self.leaving = []
        self._stack = stack

    def overview(self):
        return self.operations["overview"](self.leaving)

    async def connect(self, **options):
        client = Client(self.scheduler.address, asynchronous=True, **options)
        self._stack.push_async_callback(client.close)
        return await client

    async def add_worker(self, name, kind=Worker, **options):
        options = {"nthreads": 1, "dashboard_address": "127.0.0.1:0", **options}
        worker = kind(self.scheduler.address, name=name, **options)
        return await self._stack.enter_async_context(worker)


@pytest.fixture
async def rig():
    spec = {"host": "127.0.0.1", "port": 0, "tls": None, "secrets": []}
    operations = {}
    scheduler, _ = await runner.start({**spec, "options": {"dashboard": False}}, operations)
    async with scheduler, contextlib.AsyncExitStack() as stack:
        yield Rig(stack, scheduler, operations)
