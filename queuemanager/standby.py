"""A daemon that waits for its turn, and meanwhile passes connections on to the active one.

It passes bytes unread, so TLS and the caller's identity end at the active daemon.
"""

import asyncio
import logging
from contextlib import closing, suppress

from waypost.model.limits import KIB
from waypost.model.values import host_and_port
from waypost.serving.storage import CannotRun

log = logging.getLogger("waypost.queuemanager")


class Standby:
    def __init__(self) -> None:
        self._target = ""
        self._relays: set[asyncio.Task[None]] = set()

    async def listen(self, address: str) -> asyncio.Server:
        host, port = host_and_port(address)
        try:
            return await asyncio.start_server(self._accept, host, port, backlog=1024)
        except OSError as error:
            raise CannotRun(f"Cannot listen on {address}: {error.strerror}.") from None

    def pass_on_to(self, address: str) -> None:
        """With no address it turns callers away. A change ends the connections to the last one."""
        if address != self._target:
            self._target = address
            for relay in self._relays:
                relay.cancel()
            if address:
                log.info("Standing by for the daemon at %s", address)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._target:
            return writer.close()
        self._relays.add(relay := asyncio.create_task(self._relay(reader, writer)))
        relay.add_done_callback(self._relays.discard)
        return relay.add_done_callback(lambda _: writer.close())

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port = host_and_port(self._target)
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while (data := await reader.read(256 * KIB)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
