"""The HTTP API. Each route becomes a gRPC method's call, so the same rules hold for both."""

import socket

from queuemanager.engine.identity import Identity
from waypost.serving.calls import Dispatcher
from waypost.serving.server import Endpoint


async def serve(
    me: Identity, endpoint: Endpoint, dispatcher: Dispatcher, connection: socket.socket, peer: str
) -> None:
    # A machine that gets no such call never pays for aiohttp.
    from queuemanager.api.http.connection import Connection

    await Connection(me, endpoint, dispatcher, peer).begin(connection)
