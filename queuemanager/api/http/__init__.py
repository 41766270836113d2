"""The HTTP API. Each route becomes a gRPC method's call, so the same rules hold for both."""

import asyncio
import socket
import threading
from importlib import import_module

from queuemanager.engine.identity import Identity
from waypost.serving.calls import Dispatcher
from waypost.serving.server import Endpoint

_loaded = threading.Event()


async def serve(
    me: Identity, endpoint: Endpoint, dispatcher: Dispatcher, connection: socket.socket, peer: str
) -> None:
    # A machine that gets no such call never pays for aiohttp, and no other call waits for it.
    if not _loaded.is_set():
        await asyncio.to_thread(import_module, f"{__name__}.connection")
        _loaded.set()
    from queuemanager.api.http.connection import Connection

    await Connection(me, endpoint, dispatcher, peer).begin(connection)
