"""The one connection of a machine that only dials out. Calls take it in both directions."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import cycle
from time import monotonic
from typing import Any

import grpc

from queuemanager.cluster.connections import (
    SECONDS_FOR_A_CALLER,
    UNTIL_IT_ENDS,
    Connection,
    Connections,
    NotConnected,
    StillDialling,
)
from queuemanager.engine.identity import Identity
from waypost.model import callers
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.serving.calls import Dispatcher
from waypost.serving.tasks import Signal
from waypost.tunnel.calls import Stream
from waypost.tunnel.tunnel import Tunnel
from waypost.v1 import link_pb2 as pb
from waypost.v1.link_pb2_grpc import LinkServiceStub
from waypost.v1.tunnel_pb2 import CallEnd
from waypost.wire.channels import responses
from waypost.wire.codec import encode
from waypost.wire.errors import CLOSED, OTHER_SERVER, cause, refusal_in

log = logging.getLogger("waypost.queuemanager")

_SECONDS_BEFORE_TRYING_ANOTHER = 1.0
RENEWED = "this machine has renewed its certificate"
_NO_HUB = "it is no queue manager, or its release is too old to be a hub"


class Uplink:
    def __init__(
        self, identity: Identity, addresses: Sequence[str], connections: Connections, tls: bool
    ) -> None:
        self.addresses = addresses
        """Alternatives for one hub."""
        self.address = addresses[0]
        self.hub = self.instance = ""
        """Its name and its start, once it has answered."""
        self.has_directory = True
        self.trust_version = b""
        self.on_attached: list[Callable[[], object]] = []
        self.on_refused: list[Callable[[MQError], object]] = []
        self._identity, self._connections, self._tls = identity, connections, tls
        self._connection: Connection | None = None
        self._is_accepted = self._expects_a_welcome = False
        self._failures: dict[str, str] = {}
        self._changed = Signal()

    @property
    def is_attached(self) -> bool:
        return bool(self._connection and not self._connection.is_closed)

    @property
    def failure(self) -> str:
        """Why it is not attached."""
        return " ".join(self._failures.values()) or f"The hub at {self.address} is being dialled."

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS_FOR_A_CALLER):
                while not self.is_attached and len(self._failures) < len(set(self.addresses)):
                    await self._changed.wait()
        if not (connection := self._connection) or connection.is_closed:
            raise MQError(Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE, self.failure)
        with connection.in_use():
            yield connection

    async def keep_attached(self, dispatcher: Dispatcher) -> None:
        backoff = Backoff(first=0.2)
        for address in cycle(self.addresses):
            started = monotonic()
            if await self._try(address, dispatcher):
                backoff.reset()
            # A try that met silence has waited already.
            await asyncio.sleep(started + backoff.next() / len(self.addresses) - monotonic())

    async def _try(self, address: str, dispatcher: Dispatcher) -> bool:
        """Stays attached for as long as it can, and says whether it was."""
        patience = _SECONDS_BEFORE_TRYING_ANOTHER if self.addresses[1:] else UNTIL_IT_ENDS
        refusal, why = None, CLOSED
        try:
            async with self._connections.to(address, patience) as connection:
                try:
                    await self._attach(address, connection, dispatcher)
                finally:
                    connection.close(CLOSED)
        except StillDialling:
            return False
        except (grpc.aio.AioRpcError, NotConnected) as error:
            refusal = refusal_in(error)
            why = _NO_HUB if cause(error) == OTHER_SERVER else cause(error)
        except MQError as error:
            refusal = error
        if refusal:
            for listener in self.on_refused:
                listener(refusal)
        was_attached, self._connection, self._is_accepted = self._is_accepted, None, False
        self._expects_a_welcome = was_attached or (self._expects_a_welcome and not refusal)
        failure = f"The hub at {address} " + (
            f"refuses this machine. {refusal.message}" if refusal else f"does not answer ({why})."
        )
        if failure != self._failures.get(address) and why != RENEWED:
            log.warning("%s", failure)
        if not was_attached:
            self._failures[address] = failure
        self._changed.notify()
        return was_attached

    async def _attach(self, address: str, connection: Connection, dispatcher: Dispatcher) -> None:
        if not connection.tunnel:
            raise NotConnected(OTHER_SERVER)
        named = asyncio.Event()

        async def serve(
            tunnel: Tunnel, method: str, headers: Mapping[str, Any], stream: Stream
        ) -> CallEnd:
            await named.wait()
            # Its certificate was checked against the address that was dialled.
            hub = callers.identified(self.hub, (callers.MACHINES,))
            peer = hub if self._tls else callers.WITHOUT_TLS
            return await dispatcher.serve_in_tunnel((peer, None), tunnel, method, headers, stream)

        connection.tunnel.serve = serve
        request = encode({"machine": self._identity.machine}, pb.AttachToHubRequest)
        call = LinkServiceStub(connection.channel).AttachToHub(request)
        if self._expects_a_welcome:
            # After a cut, messages need not wait a round trip for an answer that is known.
            self._use(address, connection)
        async with aclosing(responses(call)) as answers:
            async for answer in answers:
                if not self._is_accepted:
                    log.info("Attached to the hub %s, at %s", answer.name, address)
                self.trust_version, self.instance = answer.trust_version, answer.instance
                self.hub, self.has_directory = answer.name, answer.has_directory
                self._is_accepted = True
                self._failures.clear()
                named.set()
                self._use(address, connection)

    def _use(self, address: str, connection: Connection) -> None:
        self.address, self._connection = address, connection
        self._changed.notify()
        for listener in self.on_attached:
            listener()
