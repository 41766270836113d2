"""Tells the directory which private queues here have a multicast address."""

import asyncio
from contextlib import suppress

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.engine import Engine
from waypost.model.cluster import Mode
from waypost.model.errors import MQError
from waypost.v1.directory_pb2 import PublishMulticastRequest


class MulticastPublisher:
    def __init__(self, engine: Engine, directory: DirectoryClient) -> None:
        self.is_due = asyncio.Event()
        self._engine, self._directory = engine, directory
        self._one_at_a_time = asyncio.Lock()

    async def after_a_change(self) -> None:
        """Tries at once, so that a send on any machine that follows the change goes by it."""
        if self._directory.mode is Mode.ONLINE:
            with suppress(MQError):
                return await self._publish()
        return self.is_due.set()

    async def keep_published(self) -> None:
        await self._directory.keep_telling(self.is_due, self._publish)

    async def _publish(self) -> None:
        async with self._one_at_a_time:
            addresses = self._engine.queues.private_multicast_addresses()
            me = str(self._engine.identity.guid)
            request = PublishMulticastRequest(machine=me, addresses=addresses)
            await self._directory.ask(lambda d: d.PublishMulticast, request)
