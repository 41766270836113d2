"""A daemon's background tasks, and how they wake each other."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any


class Tasks:
    """A daemon's background tasks. One that dies takes the daemon down."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._running: set[asyncio.Task[None]] = set()
        self._stopping = False

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        if self._stopping:
            work.close()
            return
        try:
            task = self._group.create_task(work)
        except RuntimeError:  # Another task has died, and the daemon is about to stop.
            work.close()
            return
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    def stop(self) -> None:
        self._stopping = True
        for task in self._running:
            task.cancel()
        if self._running:
            # A task group that meets an error as it is cancelled raises only the error.
            asyncio.get_running_loop().call_later(0.5, self.stop)


@asynccontextmanager
async def supervised() -> AsyncIterator[Tasks]:
    async with asyncio.TaskGroup() as group:
        tasks = Tasks(group)
        try:
            yield tasks
        finally:
            tasks.stop()


class Signal:
    """Wakes whoever is waiting now. Check a condition, then wait, with no await in between."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()
