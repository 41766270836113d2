"""Passes a client's call on to the machine that it is about."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from queuemanager.cluster.connections import NotConnected
from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.peers import Route
from queuemanager.cluster.routing import Routing
from queuemanager.engine.identity import Identity
from waypost.model.errors import MQError, in_doubt
from waypost.model.refusals import needs_upgrade
from waypost.model.status import Status
from waypost.serving.calls import Call
from waypost.v1.messaging_pb2 import ReceiveRequest, ReceiveResponse, SessionRequest
from waypost.wire.channels import responses, write
from waypost.wire.credentials import TO, WAIT, Metadata, on_behalf
from waypost.wire.errors import cause, is_too_new, never_sent, refusal_in
from waypost.wire.stubs import Stubs

T = TypeVar("T")
Q = TypeVar("Q")

# One frozen machine must not hold up the view of all, so these calls allow only so much silence.
_SECONDS_OF_SILENCE = {"GetStatus": 3.0, "Explain": 5.0, "InspectQueue": 3.0}
_SECONDS_IF_NOT_SILENT = 30.0


def _unavailable(message: str) -> MQError:
    return MQError(Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE, message)


def _receive(channel: grpc.aio.Channel) -> Any:
    return channel.unary_stream(
        "/waypost.v1.MessageService/Receive",
        request_serializer=ReceiveRequest.SerializeToString,
        response_deserializer=ReceiveResponse.FromString,
    )


@dataclass
class Relay:
    identity: Identity
    directory: DirectoryClient
    routing: Routing

    def arrived(self, call: Call, even_offline: bool = False) -> bool:
        """Whether another machine made this call. Refuses one that this one must not answer."""
        caller = call.caller
        # An edge's call is never passed on as if it were a client's.
        if not (caller.edge or (TO in call.metadata and (caller.origin or caller.is_machine))):
            return False
        if not even_offline:
            self._check_connected()
        if (meant := call.metadata.get(TO)) and meant != str(self.identity.guid):
            raise _unavailable(
                f"{self.identity.address} is now machine {self.identity.name} "
                f"({self.identity.guid}), not {meant[:36]}."
            )
        return True

    async def call(self, route: Route, call: Call, method: str, request: Any) -> Any:
        """Gives the answer or, if there are several, writes them."""
        async with self.towards(route, method, self._for(call)) as (channel, metadata):
            # As a stream, since its host takes a large message only after the client has seen it.
            start = _receive(channel) if method == "Receive" else getattr(Stubs(channel), method)
            onward = start(request, metadata=metadata)
            try:
                if inspect.isawaitable(onward):
                    return await onward
                async with aclosing(responses(onward)) as answers:
                    async for answer in answers:
                        await call.write(answer)
                return None
            except grpc.aio.AioRpcError as error:
                if is_too_new(request, error):
                    raise needs_upgrade(self.routing.describe(route.address)) from None
                if not hasattr(request, "request_id") or refusal_in(error) or never_sent(error):
                    raise
                where = self.routing.describe(route.address)
                lost = f"The connection to {where} was lost ({cause(error)})."
                raise in_doubt(_unavailable(lost)) from None

    async def session(
        self, route: Route, call: Call, first: SessionRequest, rest: AsyncIterator[SessionRequest]
    ) -> None:
        """Passes steps and answers through unchanged, so locks and outcomes stay with the host."""
        async with self.towards(route, "Session", self._for(call)) as (channel, metadata):
            await write(onward := Stubs(channel).Session(metadata=metadata), first)
            await self.pipe(onward, rest, call.write)

    async def pipe(
        self,
        onward: "grpc.aio.StreamStreamCall[Q, T]",
        requests: AsyncIterator[Q],
        respond: Callable[[T], Awaitable[None]],
    ) -> None:
        async def upwards() -> None:
            async for request in requests:
                await write(onward, request)
            await onward.done_writing()

        async def until_offline() -> None:
            while not self.directory.taken_offline:
                await self.directory.changed.wait()
            onward.cancel()

        helpers = [asyncio.create_task(upwards()), asyncio.create_task(until_offline())]
        try:
            async with aclosing(responses(onward)) as answers:
                async for answer in answers:
                    await respond(answer)
        finally:
            for helper in helpers:
                helper.cancel()
        self._check_connected()

    def _check_connected(self) -> None:
        if self.directory.taken_offline:
            raise _unavailable(
                f"Machine {self.identity.name} has been taken offline. `waypost online`, run "
                f"there, brings it back."
            )

    def _for(self, call: Call) -> Metadata:
        return on_behalf(call.caller, self.identity.name)

    @asynccontextmanager
    async def towards(
        self, route: Route, method: str, metadata: Metadata, hops: tuple[str, ...] = ()
    ) -> AsyncIterator[tuple[grpc.aio.Channel, Metadata]]:
        self._check_connected()
        address, headers = self.routing.next_hop(route, hops)
        wait = WAIT in dict(metadata)
        try:
            async with self.routing.connect(address, wait) as connection, AsyncExitStack() as stack:
                if silence := _SECONDS_OF_SILENCE.get(method):
                    await stack.enter_async_context(asyncio.timeout(_SECONDS_IF_NOT_SILENT))
                    await stack.enter_async_context(connection.while_answering(silence))
                yield connection.channel, (*metadata, *headers)
        except (grpc.aio.AioRpcError, TimeoutError, NotConnected) as error:
            refusal = refusal_in(error)
            what = "machine" if address == route.address else "routing server"
            where = self.routing.describe(address)
            raise refusal or _unavailable(
                f"The {what} at {where} does not answer {self.identity.name} ({cause(error)})."
            ) from None
