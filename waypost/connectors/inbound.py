"""Carries a RabbitMQ queue's messages to a Waypost name.

A quorum queue drops a message that it has got back 20 times, and a channel that closes gives back
all that it held. So while Waypost refuses, the deliveries are held here and the channel stays open.
"""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from aio_pika.abc import AbstractConnection
from aio_pika.exceptions import PublishError

from waypost import SINGLE, MQError, Status, aio
from waypost.connectors import amqp, broker
from waypost.connectors.broker import log
from waypost.connectors.fields import CopiedProperties
from waypost.connectors.subscription import Delivery, Subscription
from waypost.model import limits
from waypost.model.backoff import Backoff
from waypost.model.messages import Single

SET_ASIDE = ".set-aside"

# Well under the default limit of 20, since a policy may set a lower one.
_RETURNS_BEFORE_RENEWAL = 3
# More than what a queue manager adds to a message's size for its id, sender and other properties.
_OVERHEAD = 4 * limits.KIB
# What a queue manager says of a response queue that it will not accept.
_BAD_NAME = (
    Status.MQ_ERROR_QUEUE_NOT_FOUND,
    Status.MQ_ERROR_ACCESS_DENIED,
    Status.MQ_ERROR_UNSUPPORTED_FORMATNAME_OPERATION,
)


class Inbound:
    """One `--inbound` route."""

    def __init__(self, client: aio.Client, url: str, source: str, target: str) -> None:
        self._client = client
        self._url = url
        self._source = source
        self._target = target
        self._warnings = broker.Warnings()
        self._publishing = asyncio.Lock()
        self._next_renewal = 0.0
        self._renewals = Backoff(first=60, longest=60)
        self._subscription: Subscription
        self._outbox: aio.Queue
        self._transaction: Single | None

    async def run(self, connection: AbstractConnection) -> None:
        # RabbitMQ drops what is published to no queue, so that must not wait for the target.
        await broker.declare(connection, self._source)
        # Nothing is taken while the target is known to be missing.
        await self._open_target()
        self._subscription = subscription = Subscription()
        await subscription.start(connection, self._source)
        held, backoff, refused = subscription.held, Backoff(longest=1), False
        async with asyncio.TaskGroup() as group:
            while True:
                await subscription.wait()
                # After a refusal, one message is enough to learn whether it still stands.
                sent, refusal = await self._send(list(islice(held, 1 if refused else None)))
                if refused and not refusal and len(held) > 1:
                    # One acknowledgement for all spares the others from being unparked.
                    more, refusal = await self._send(list(held)[1:])
                    sent += more
                await subscription.acknowledge([held.popleft() for _ in range(sent)])
                if sent:
                    refused = False
                    backoff.reset()
                if not refusal:
                    continue
                await subscription.park()
                if reason := await self._never_fits(held[0], refusal):
                    group.create_task(self._set_aside(held.popleft(), reason))
                else:
                    what = f"RabbitMQ's {self._source} waits for {self._target}"
                    self._warnings.warn(f"{what} ({refusal.status.name})", refusal.message)
                    await self._renew(held)
                    refused = True
                    await asyncio.sleep(backoff.next())
                    # It may have been made again, with a new format name.
                    with suppress(MQError):
                        await self._open_target()

    async def _open_target(self) -> None:
        outbox = await self._client.open(self._target)
        # A private queue elsewhere cannot be asked, and a transaction suits either kind of queue.
        transactional = "MULTICAST=" not in outbox.format_name
        with suppress(MQError):
            transactional = (await self._client.get_queue(outbox.format_name)).transactional
        self._outbox, self._transaction = outbox, SINGLE if transactional else None

    async def _send(self, batch: list[Delivery]) -> tuple[int, MQError | None]:
        """Gives how many Waypost took, from the first, and why it did not take the next."""
        messages = [each.message() for each in batch]
        try:
            return await self._outbox.send_many(messages, transaction=self._transaction), None
        except MQError as error:
            sent, refusal = error.accepted, error
        if refusal.status in _BAD_NAME and await self._is_bad(messages[sent].response_queue):
            plain = batch[sent].message(with_response_queue=False)
            try:
                await self._outbox.send(plain, transaction=self._transaction)
            except MQError as error:
                return sent, error
            return sent + 1, None
        return sent, refusal

    async def _is_bad(self, response_queue: str | None) -> bool:
        """A missing or denied target is refused with the same statuses, so this asks apart."""
        try:
            if response_queue:
                await self._client.open(response_queue)
        except MQError as error:
            return error.status in _BAD_NAME
        return False

    async def _never_fits(self, delivery: Delivery, refusal: MQError) -> str | None:
        """Why no amount of waiting would make room for it."""
        if refusal.status is not Status.MQ_ERROR_INSUFFICIENT_RESOURCES:
            return None
        message = delivery.message()
        if (size := len(message.body)) > limits.BODY:
            return f"Its body has {size:,} bytes, and Waypost's limit is {limits.BODY:,}."
        size += len(message.extension)
        size += sum(len(f"{key}{text}".encode()) for key, text in message.headers.items())
        was_empty, delivery.found_empty = delivery.found_empty, False
        for what, quota_kib, used in await self._quotas():
            # Only the queue manager knows its exact size. So in a close case the proof is a
            # refusal with nothing else stored, both before it and after.
            close = used == 0 and size + _OVERHEAD > quota_kib * limits.KIB
            if size > quota_kib * limits.KIB or (close and was_empty):
                return f"It is too large for the whole quota of {what}, {quota_kib:,} KiB."
            delivery.found_empty |= close
        return None

    async def _quotas(self) -> list[tuple[str, int, int | None]]:
        """Those that the connector may see, each with the bytes that it has in use."""
        quotas: list[tuple[str, int, int | None]] = []
        with suppress(MQError):
            if (queue := await self._client.get_queue(self._outbox.format_name)).quota_kib:
                quotas.append((queue.path, queue.quota_kib, queue.size))
        with suppress(MQError):
            if (machine := await self._client.admin.status()).quota_kib:
                quotas.append((f"machine {machine.name}", machine.quota_kib, machine.size))
        return quotas

    async def _set_aside(self, delivery: Delivery, reason: str) -> None:
        """Holds it for as long as this takes, while the messages behind it go on."""
        queue, backoff = self._source + SET_ASIDE, Backoff(first=5)
        while True:
            try:
                await self._move(delivery, queue, {"x-waypost-reason": reason})
            except broker.ERRORS as error:
                what = f"A message is held, since it cannot be moved to RabbitMQ's {queue}"
                self._warnings.warn(what, f"{broker.describe(error)} {reason}")
                await self._renew(held := deque([delivery]))
                if not held:
                    return
                await asyncio.sleep(backoff.next())
            else:
                log.warning("A message is set aside in RabbitMQ's %s: %s", queue, reason)
                return

    async def _renew(self, held: deque[Delivery]) -> None:
        """Swaps deliveries that near the delivery limit for copies, whose count starts at 0.

        Holding cannot prevent every return: each restart of the connector or the broker is one.
        """
        worn = [each for each in held if each.returns >= _RETURNS_BEFORE_RENEWAL]
        if not worn or time.monotonic() < self._next_renewal:
            return
        what = f"Messages of RabbitMQ's {self._source} near its delivery limit"
        try:
            for delivery in worn:
                await self._move(delivery, self._source, {})
                held.remove(delivery)
        except broker.ERRORS as error:
            self._next_renewal = time.monotonic() + self._renewals.next()
            log.warning("%s, and cannot be published again: %s", what, broker.describe(error))
        else:
            log.warning("%s. %d of them moved to the back of the queue.", what, len(worn))

    async def _move(self, delivery: Delivery, queue: str, headers: Mapping[str, str]) -> None:
        """Publishes a copy to a RabbitMQ queue, and then acknowledges the original."""
        body, original = delivery.incoming.body, delivery.incoming.header.properties
        # RabbitMQ would deliver to the queues in CC again, and refuses another user's user_id.
        changes = {**dict.fromkeys(("CC", "BCC", *amqp.DELIVERY_COUNTS)), **headers}
        if original.user_id:
            changes["x-waypost-user-id"] = original.user_id
        properties = CopiedProperties(original, changes)
        properties.user_id = None
        # Its own connection, because RabbitMQ may block or close one that publishes.
        async with (
            self._publishing,
            asyncio.timeout(broker.timeout_for(len(body))),
            broker.connect(self._url) as connection,
        ):
            not_declared = await broker.declare(connection, queue)
            channel = await (await connection.channel(on_return_raises=True)).get_underlay_channel()
            try:
                await channel.basic_publish(
                    body, routing_key=queue, properties=properties, mandatory=True
                )
            except PublishError as returned:
                raise not_declared or returned from None
        await self._subscription.acknowledge([delivery])
