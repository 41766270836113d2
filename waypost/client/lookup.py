"""Finding public queues: once, with a lookup, or for as long as wanted, with a watch."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self

import grpc

from waypost.client.connection import TRY_FAILED, Connection, RetryDeadline
from waypost.model import values
from waypost.model.errors import MQError
from waypost.model.query import Query, QueueEvent
from waypost.model.queues import QueueInfo
from waypost.model.status import Status
from waypost.v1 import queues_pb2 as pb
from waypost.wire.codec import decode, encode
from waypost.wire.errors import refusal_in

_TRANSIENT = (Status.MQ_ERROR_NO_DS, Status.MQ_ERROR_STALE_HANDLE)


def _request(criteria: Mapping[str, object]) -> pb.LookupQueuesRequest:
    return encode(Query.of(criteria).criteria(), pb.LookupQueuesRequest)


class Lookup:
    """The public queues that match, in GUID order. It raises only when it is iterated.

    It can be iterated again, and always leaves out queues created after it was pinned.
    """

    def __init__(self, connection: Connection, criteria: Mapping[str, object]) -> None:
        self._connection = connection
        self._criteria = criteria
        self._pin: int | None = None
        self._pinning = asyncio.create_task(self._try_to_pin())

    def __await__(self) -> Generator[Any, None, Self]:
        yield from asyncio.shield(self._pinning).__await__()
        return self

    async def __aiter__(self) -> AsyncIterator[QueueInfo]:
        async with aclosing(self._pages()) as pages:
            async for page in pages:
                for queue in page:
                    yield queue

    async def _try_to_pin(self) -> None:
        if not self._connection.closed:
            with suppress(grpc.aio.AioRpcError, MQError):
                request = pb.PinLookupRequest(fresh=bool(self._criteria.get("fresh")))
                self._pin = (
                    await self._connection.stubs.PinLookup(
                        request,
                        timeout=self._connection.pace.grace,
                        metadata=self._connection.metadata(),
                    )
                ).pin

    async def _pages(self) -> AsyncGenerator[list[QueueInfo], None]:
        request, retry = _request(self._criteria), RetryDeadline(self._connection)
        await self
        while True:
            if self._pin is not None:
                request.pin = self._pin
            stream = self._connection.stream(lambda s: s.LookupQueues, request)
            progressed = False
            try:
                async with aclosing(stream):
                    async for page in stream:
                        self._pin = page.pin
                        if page.queues:
                            progressed = True
                            retry.reset()
                            request.after = page.queues[-1].guid
                            yield [decode(queue, QueueInfo) for queue in page.queues]
                return
            except TRY_FAILED as error:
                # If the directory server was lost midway, failover may find another.
                await (
                    retry.pause()
                    if progressed and _is_transient(error)
                    else retry.after_failure(error)
                )


async def watch(
    connection: Connection, criteria: Mapping[str, object], timeout: values.Duration | None
) -> AsyncGenerator[QueueEvent, None]:
    clock = asyncio.get_running_loop().time
    idle = None if timeout is None else values.argument("timeout", values.seconds, timeout)
    last_event = clock()
    async with aclosing(_changes(connection, _request(criteria))) as changes:
        async for events in changes:
            for event in events:
                yield event
                last_event = clock()
            if not events and idle is not None and clock() - last_event >= idle:
                return


async def _changes(
    connection: Connection, query: pb.LookupQueuesRequest
) -> AsyncGenerator[list[QueueEvent], None]:
    """Yields events, or an empty list, about twice a second. It resyncs after a disconnect."""
    known: dict[str, QueueInfo] = {}
    retry, started = RetryDeadline(connection), False
    while True:
        stream = connection.stream(lambda s: s.WatchQueues, pb.WatchQueuesRequest(query=query))
        unconfirmed = set(known)
        try:
            async with aclosing(stream):
                async for response in stream:
                    started = True
                    retry.reset()
                    events = []
                    for message in response.queues:
                        queue, old = decode(message, QueueInfo), known.get(message.guid)
                        known[message.guid] = queue
                        unconfirmed.discard(message.guid)
                        if queue != old:
                            events.append(QueueEvent("changed" if old else "added", queue))
                    gone = [*response.gone, *(sorted(unconfirmed) if response.current else ())]
                    events += [QueueEvent("removed", known.pop(g)) for g in gone if g in known]
                    yield events
        except TRY_FAILED as error:
            if started and _is_transient(error):
                await retry.pause()
                yield []
            else:
                await retry.after_failure(error)


def _is_transient(error: Exception) -> bool:
    refusal = refusal_in(error)
    return refusal is not None and refusal.status in _TRANSIENT
