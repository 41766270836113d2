"""Takes deliveries from a RabbitMQ queue, and holds them for as long as Waypost needs.

RabbitMQ takes back a delivery that is not acknowledged within its consumer timeout, 30 minutes by
default, and a quorum queue counts that towards its delivery limit. RabbitMQ 4.2 lets no consumer
choose its timeout. But it does not time a delivery that is acknowledged in an open transaction, and
the queue keeps that message until the commit. Such a delivery is called parked here.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from aio_pika.abc import AbstractConnection
from aiormq.abc import DeliveredMessage

from waypost import Message
from waypost.connectors import amqp, broker

_PREFETCH = 100
# 49 days. Quorum queues take this from a consumer since RabbitMQ 4.3.
_CONSUMER_TIMEOUT_MS = 2**32 - 1


@dataclass(eq=False)
class Delivery:
    """A message that RabbitMQ has handed over, and keeps until it is acknowledged."""

    incoming: DeliveredMessage
    came: float = field(default_factory=time.monotonic)
    found_empty: bool = False
    """Whether, after its last refusal, nothing was stored under a quota that it nearly fills."""

    def message(self, with_response_queue: bool = True) -> Message:
        properties, held = self.incoming.header.properties, time.monotonic() - self.came
        return amqp.inward(self.incoming.body, properties, held, with_response_queue)

    @property
    def returns(self) -> int:
        """How often a quorum queue has got it back."""
        count = (self.incoming.header.properties.headers or {}).get("x-delivery-count")
        return count if self.incoming.redelivered and isinstance(count, int) else 0

    @property
    def tag(self) -> int:
        assert self.incoming.delivery_tag
        return self.incoming.delivery_tag


class Subscription:
    """One channel's consumer."""

    def __init__(self) -> None:
        self.held: deque[Delivery] = deque()
        """Those that wait to be sent to Waypost, oldest first."""
        self._unacknowledged: set[int] = set()
        self._parked: set[int] = set()
        self._lock = asyncio.Lock()
        self._changed = asyncio.Event()
        self._ended: str | None = None

    async def start(self, connection: AbstractConnection, queue: str) -> None:
        channel = await connection.channel(publisher_confirms=False)
        await channel.set_qos(prefetch_count=_PREFETCH)
        channel.close_callbacks.add(lambda _, why: self._end(repr(why)))
        # aio-pika's own consumer skips, for ever, a message whose properties it cannot convert.
        self._channel = await channel.get_underlay_channel()
        self._channel.on_consumer_cancel_callbacks.add(lambda _: self._end("RabbitMQ cancelled it"))
        await self._channel.tx_select()
        await self._channel.basic_consume(
            queue, self._add, arguments={"x-consumer-timeout": _CONSUMER_TIMEOUT_MS}
        )

    async def wait(self) -> None:
        """Returns when a delivery is held. Raises when no more can come or be acknowledged."""
        while not self.held and not self._ended:
            self._changed.clear()
            await self._changed.wait()
        if not self.held or self._channel.is_closed:
            raise ConnectionError(f"RabbitMQ's subscription ended ({self._ended})")

    async def park(self) -> None:
        """Stops the consumer timeout for all deliveries, and for those that come meanwhile."""
        async with self._transaction():
            await self._add_to_transaction(self._unacknowledged)

    async def acknowledge(self, deliveries: Iterable[Delivery]) -> None:
        """Has RabbitMQ delete these, and no others."""
        if not (tags := {each.tag for each in deliveries}):
            return
        async with self._transaction():
            # A commit deletes all that is parked, so the others must leave the transaction first.
            if others_parked := bool(self._parked - tags):
                await self._channel.tx_rollback()
                self._parked.clear()
            await self._add_to_transaction(tags)
            await self._channel.tx_commit()
            self._parked.clear()
            self._unacknowledged -= tags
            if others_parked:
                await self._add_to_transaction(self._unacknowledged)

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
        """The channel has one transaction, so only one task at a time may work on it."""
        async with self._lock:
            with broker.lost_connection_raises():
                yield

    async def _add_to_transaction(self, tags: set[int]) -> None:
        for tag in sorted(tags - self._parked):
            # Noted first, so that after an interruption no commit includes it by mistake.
            self._parked.add(tag)
            # Each waits until it is written. Otherwise they fill aiormq's buffer of ten frames,
            # and nothing wakes a wait for room there when the connection is lost.
            await self._channel.basic_ack(tag)

    async def _add(self, incoming: DeliveredMessage) -> None:
        self.held.append(delivery := Delivery(incoming))
        self._unacknowledged.add(delivery.tag)
        self._changed.set()
        with suppress(*broker.ERRORS):  # `wait` reports a closed channel.
            async with self._transaction():
                if self._parked:
                    await self._add_to_transaction(self._unacknowledged)

    def _end(self, why: str) -> None:
        self._ended = why
        self._changed.set()
