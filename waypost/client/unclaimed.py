"""Messages that were acknowledged for a receive whose caller no longer waits for it.

`asyncio.gather`, and `wait_for` before Python 3.12, run a receive as a task of its own, and drop
its result once they have cancelled it. So such a task never returns messages after a cancellation.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from contextlib import suppress

from waypost.client.message import Message, outbound
from waypost.client.pool import Sessions
from waypost.client.reading import Read
from waypost.client.sending import sending
from waypost.client.session import Session
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError
from waypost.model.grammar import parse_name
from waypost.model.messages import Selector
from waypost.model.names import JOURNAL
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import unpack_refusal

log = logging.getLogger("waypost")

_SECONDS_KEPT = 1.0
_NO_QUEUE = "DIRECT=OS:.\\private$\\copy from a journal"


class Unclaimed:
    """Keeps them for the next such receive. If none comes soon, it sends them to their queue.

    They exist nowhere else, so it never gives up, not even when `asyncio.run` cancels its tasks.
    """

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._kept: dict[tuple[str, Selector], deque[Message]] = defaultdict(deque)
        self._returning: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._backoff = Backoff(first=_SECONDS_KEPT)

    def keep(self, read: Read, messages: list[Message]) -> None:
        self._kept[read.name, read.selector].extend(messages)
        self._returning.add(task := asyncio.create_task(self._send_back(read, messages)))
        task.add_done_callback(self._returning.discard)

    def take(self, read: Read) -> list[Message]:
        kept = self._kept.get((read.name, read.selector), deque())
        return [kept.popleft() for _ in range(min(len(kept), read.count))]

    async def close(self) -> None:
        self._closing.set()
        if self._returning:
            await asyncio.wait(self._returning)

    async def _send_back(self, read: Read, messages: list[Message]) -> None:
        # A program that ends cancels this task, and then there is no time to wait either.
        with suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(_SECONDS_KEPT):
                await self._closing.wait()
        key = read.name, read.selector
        for message in messages:
            while message in self._kept[key]:
                self._kept[key].remove(message)
                try:
                    await self._return(read.name, message)
                except MQError as error:
                    self._kept[key].appendleft(message)
                    await self._pause(message, error)
        self._backoff.reset()
        if not self._kept[key]:
            del self._kept[key]

    async def _return(self, name: str, message: Message) -> None:
        """If its queue refuses it, as a full one or a subqueue does, it becomes a dead letter."""
        session, sent = await self._send(name, message)
        if not sent.accepted and not session.is_first_release:
            # A retry of a journal's copy must not deliver the original again.
            meant_for = _NO_QUEUE if parse_name(name).suffix == JOURNAL else message.destination
            _, sent = await self._send(meant_for, message, as_dead_letter=True)
        if not sent.accepted:
            raise unpack_refusal(sent.refusal)

    async def _send(
        self, name: str, message: Message, as_dead_letter: bool = False
    ) -> tuple[Session, pb.Sent]:
        """Repeats one commit until its outcome is known, so that it takes effect only once."""
        # Its sender has had the acknowledgements that it asked for.
        again = outbound(message, {"dead_letter": True, "acknowledge": None})
        request, size, unanswered = pb.SessionRequest(), sum(map(len, again)), ""
        send = sending(name, [again], single=bool(message.transaction_id))
        request.commit.sends.add(**send, as_dead_letters=as_dead_letter)
        while True:
            with self._sessions.borrow(new=True) as session:
                try:
                    response = await (
                        session.resume(unanswered, request, time.monotonic(), size)
                        if unanswered
                        else session.submit(request, size)
                    )
                    return session, response.sent[0]
                except MQError as error:
                    if not error.in_doubt:
                        raise
                    await self._pause(message, error)
                except asyncio.CancelledError:
                    pass
                unanswered = session.id

    async def _pause(self, message: Message, error: MQError) -> None:
        self._sessions.connection.check_open()
        log.warning(
            "The receive of message %s was cancelled too late. This program must run until it has "
            "put that message back, and will try again. %s",
            message.id,
            error,
        )
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(self._backoff.next())
