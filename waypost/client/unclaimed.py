"""Messages that were acknowledged for a receive whose caller no longer waits for it.

`asyncio.gather`, and `wait_for` before Python 3.12, run a receive as a task of its own, and drop
its result once they have cancelled it. So such a task never returns messages after a cancellation.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import cast

from waypost.client.message import Message, outbound
from waypost.client.pool import Sessions
from waypost.client.reading import Read, acknowledging, log_doubt
from waypost.client.sending import sending
from waypost.client.session import Answer, Session, closed, wait_to_the_end
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError
from waypost.model.grammar import parse_name
from waypost.model.messages import Selector
from waypost.model.names import JOURNAL
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import unpack_refusal

log = logging.getLogger("waypost")

_SECONDS_KEPT = 1.0
_NO_QUEUE = "DIRECT=OS:.\\private$\\copy from a journal"
_TEMPORARY = {
    Status.MQ_ERROR_SERVICE_NOT_AVAILABLE,
    Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE,
    Status.MQ_ERROR_NO_DS,
    Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
    Status.MQ_ERROR_MESSAGE_STORAGE_FAILED,
    Status.MQ_ERROR_OPERATION_CANCELLED,
}


@dataclass
class _Commit:
    request: pb.SessionRequest
    unanswered_on: Session | None = None
    """Where it was written, if its outcome is not known."""


@dataclass
class _Cancelled:
    read: Read
    messages: list[Message]
    ack: _Commit


class Unclaimed:
    """Keeps them for the next such receive. If none comes soon, it sends them to their queue.

    They exist nowhere else, so it outlasts any outage, and ignores cancellation.
    """

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._kept: dict[tuple[str, Selector], deque[Message]] = defaultdict(deque)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._backoff = Backoff(first=_SECONDS_KEPT)
        self._failure: MQError | None = None

    async def acknowledge(
        self, session: Session, read: Read, batch: pb.Batch, messages: list[Message]
    ) -> Answer:
        """Waits for the answer. If its task was cancelled meanwhile, it takes the messages over."""
        if self._closing.is_set():
            session.commit(finish=True)
            raise closed()
        cancelled: asyncio.Future[_Cancelled | None] = asyncio.Future()
        # `asyncio.run` waits only for the tasks that exist when it ends, so this one starts now.
        self._tasks.add(task := asyncio.create_task(self._stand_by(cancelled)))
        task.add_done_callback(self._tasks.discard)
        ack = _Commit(pb.SessionRequest(commit=cast(pb.Commit, acknowledging(batch))))
        try:
            await wait_to_the_end(answer := session.submit(ack.request))
            if not cast("asyncio.Task[object]", asyncio.current_task()).cancelling():
                return answer
            if not isinstance(error := answer.exception(), MQError):
                self._kept[read.name, read.selector].extend(messages)
            elif error.in_doubt:
                ack.unanswered_on = session
            cancelled.set_result(_Cancelled(read, messages, ack))
            raise asyncio.CancelledError
        finally:
            if not cancelled.done():
                cancelled.set_result(None)

    def take(self, read: Read) -> list[Message]:
        kept = self._kept.get((read.name, read.selector), deque())
        return [kept.popleft() for _ in range(min(len(kept), read.count))]

    async def close(self) -> None:
        """Raises, once, if some could not be sent back. The program can then still receive them."""
        self._closing.set()
        if self._tasks:
            await asyncio.wait(self._tasks)
        failure, self._failure = self._failure, None
        if failure and any(self._kept.values()):
            raise failure

    async def _stand_by(self, cancelled: "asyncio.Future[_Cancelled | None]") -> None:
        await wait_to_the_end(cancelled)
        if not (receive := cancelled.result()):
            return
        key = receive.read.name, receive.read.selector
        if receive.ack.unanswered_on and await self._took_effect(receive):
            self._kept[key].extend(receive.messages)
        with suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(_SECONDS_KEPT):
                await self._closing.wait()
        while messages := [each for each in receive.messages if each in self._kept[key]]:
            self._kept[key] = deque(each for each in self._kept[key] if each not in messages)
            try:
                await self._send_back(receive.read.name, messages)
            except MQError as error:
                self._kept[key].extendleft(reversed(messages))
                if not await self._paused_after(error):
                    self._give_up(receive.read, messages, error)
                    break
        self._backoff.reset()
        if not self._kept[key]:
            del self._kept[key]

    async def _took_effect(self, receive: _Cancelled) -> bool:
        """If that cannot be found out, a second copy is better than none."""
        try:
            await self._commit(receive.ack)
        except MQError as error:
            if error.in_doubt:
                log_doubt(receive.messages, error)
            return bool(error.in_doubt)
        return True

    async def _send_back(self, name: str, messages: list[Message]) -> None:
        """Removes from the list those that are stored.

        What their queue refuses, as a full one or a subqueue does, becomes dead letters.
        """
        session, refusal = await self._send(name, messages)
        if refusal and not session.is_first_release:
            # A retry of a journal's copy must not deliver the original again.
            meant_for = _NO_QUEUE if parse_name(name).suffix == JOURNAL else None
            _, refusal = await self._send(meant_for, messages, as_dead_letters=True)
        if refusal:
            raise refusal

    async def _send(
        self, name: str | None, messages: list[Message], as_dead_letters: bool = False
    ) -> tuple[Session, MQError | None]:
        """With no name, each goes to its own destination. It leaves only those that are refused."""
        request, runs, refusal = pb.SessionRequest(), [], None
        for (to, single), run in groupby(
            messages, lambda each: (name or each.destination, bool(each.transaction_id))
        ):
            runs.append(alike := list(run))
            # Their senders have had the acknowledgements that they asked for.
            again = [outbound(each, {"dead_letter": True, "acknowledge": None}) for each in alike]
            request.commit.sends.add(**sending(to, again, single), as_dead_letters=as_dead_letters)
        session, response = await self._commit(_Commit(request))
        messages.clear()
        for alike, sent in zip(runs, response.sent, strict=True):
            if refused := alike[sent.accepted :]:
                messages += refused
                refusal = unpack_refusal(sent.refusal)
        return session, refusal

    async def _commit(self, commit: _Commit) -> tuple[Session, pb.SessionResponse]:
        """Repeats it under the same number until it has an outcome, so it takes effect once."""
        request, size = commit.request, commit.request.ByteSize()
        while True:
            earlier = commit.unanswered_on
            with self._sessions.borrow(earlier.purpose[0] if earlier else "", new=True) as session:
                if earlier:
                    answer = session.resume(earlier.id, request, time.monotonic(), size)
                else:
                    answer = session.submit(request, size)
                await wait_to_the_end(answer)
            try:
                return session, answer.result()
            except MQError as error:
                if not (error.in_doubt and await self._paused_after(error)):
                    raise
                commit.unanswered_on = session

    async def _paused_after(self, error: MQError) -> bool:
        """False, at once, if waiting would not help."""
        if error.status not in _TEMPORARY or self._sessions.connection.closed:
            return False
        log.warning(
            "A receive was cancelled too late. This program must run until it has put the "
            "messages back, and will try again. %s",
            error,
        )
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(self._backoff.next())
        return True

    def _give_up(self, read: Read, messages: list[Message], error: MQError) -> None:
        self._failure = MQError(
            error.status,
            f"A receive from {read.name} was cancelled too late, and {len(messages):,} message(s), "
            f"from {messages[0].id}, cannot be put back. This client still has them: receive them "
            f"before it closes. {error.message}",
        )
        log.error("%s", self._failure)
