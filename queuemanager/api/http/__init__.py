"""The HTTP API. Each route becomes a gRPC method's call, so the same rules hold for both."""

import asyncio

from queuemanager.engine.identity import Identity
from waypost.serving.calls import Dispatcher
from waypost.serving.server import Endpoint


def protocol(
    me: Identity, endpoint: Endpoint, dispatcher: Dispatcher, peer: str
) -> asyncio.Protocol:
    # A machine that gets no such call never pays for aiohttp.
    from queuemanager.api.http.connection import Connection

    return Connection(me, endpoint, dispatcher, peer).protocol
