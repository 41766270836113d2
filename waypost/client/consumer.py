"""`consume`: prefetches messages in batches, and acknowledges each as the loop moves on."""

import asyncio
import logging
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, Self

from waypost.client.message import Message, received
from waypost.client.reading import Read
from waypost.client.session import Answer, Session
from waypost.client.tracing import Processing
from waypost.model import limits, values
from waypost.model.errors import MQError, QueueNotFound
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb

log = logging.getLogger("waypost")

# A consumer prefetches about this many seconds of work. So a slow one takes one message at a time
# and leaves the rest to competing consumers, and a fast one gets whole batches.
_PREFETCH_SECONDS = 0.05
_PREFETCH_GROWTH = 8
# If a batch takes this many seconds, its remaining messages are requeued.
_STALL_SECONDS = 0.25
_TOO_LATE = "An acknowledgement came too late. %s"


class _Fetched(NamedTuple):
    response: pb.SessionResponse
    epoch: int
    asked: float


class Consumer:
    """An iterator over a queue's messages, for one task or thread. Use it in a `with` block."""

    def __init__(
        self,
        session: Session,
        read: Callable[[values.Duration | None, int], Read],
        timeout: values.Duration | None,
        from_anywhere: Callable[[Any], Any],
        on_close: Callable[[Session], None],
        spans: Processing | None,
    ) -> None:
        self._spans = spans
        self._session = session
        self._read = read
        self._timeout = timeout
        self._from_anywhere = from_anywhere
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._entered = self._stopping = self._closed = False
        self._iterator: object = None
        """The task, or the thread and function, that takes the messages."""
        self._batch: Iterator[Message] = iter(())
        self._expiries: dict[int, float] = {}
        self._epoch = session.epoch
        self._size, self._started = 0, 0.0
        self._fetch: asyncio.Task[_Fetched] | None = None
        self._requeuing: asyncio.Task[None] | None = None
        self._stall: asyncio.TimerHandle | None = None
        self._wakeup = asyncio.Event()
        self._current: Message | None = None
        self._to_acknowledge: deque[int] = deque()
        self._to_requeue: deque[int] = deque()
        self._flushing = False
        self._error: MQError | None = None

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    async def __aenter__(self) -> Self:
        self._entered = True
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            await self._end(failed=kind is not None)
        finally:
            self._leave_span()

    def __aiter__(self) -> AsyncIterator[Message]:
        return _Iteration(self)

    def stop(self) -> None:
        """Ends the loop after the current message. Safe in signal handlers and other threads."""
        self._stopping = True
        self._loop.call_soon_threadsafe(self._wakeup.set)

    async def close(self, failed: bool = False) -> None:
        """Ends the loop. With `failed`, the current message is requeued.

        Otherwise it is acknowledged once it is known to be done: when the loop moves on, when its
        `with` block ends with no exception, or, with no such block, when the loop's own code calls
        this.
        """
        by_loop = self._iterator is asyncio.current_task() and not sys.exception()
        await self._close(failed, by_loop)

    async def _close(self, failed: bool, by_loop: bool) -> None:
        self.stop()
        unsettled = self._current is not None and not self._current._settled
        if failed or not unsettled or (by_loop and not self._entered):
            await self._end(failed, done=by_loop)
        elif not self._closed:
            self._requeue_prefetched()
            if self._requeuing:
                await asyncio.shield(self._requeuing)

    async def _end(self, failed: bool, done: bool = True) -> None:
        """Closes. The current message is acknowledged if done and not failed, else requeued."""
        if self._closed or self._session.connection.is_forked():
            return
        self._closed, last, self._batch = True, self._current, iter(())
        self._wakeup.set()
        if self._spans:
            self._spans.end(failed)
        for pending in (self._fetch, self._requeuing, self._stall):
            if pending:
                pending.cancel()
        verdict = pb.VERDICT_ACK if done and not failed else pb.VERDICT_RELEASE
        ids = [last.lookup_id] if last and not last._settled else []
        try:
            if last:
                last._settled = True
            if not self._session.machine:
                await self._session.close()
            elif not self._session.error:
                settlements = self._settlements(pb.Settlement(verdict=verdict, lookup_ids=ids))
                await self._session.commit(settlements=settlements, finish=True)
            elif ids and verdict == pb.VERDICT_ACK:
                log.warning(_TOO_LATE, self._session.error)
        except MQError as error:
            # Lost locks only cause redelivery. After a failure, the caller has an error already.
            if error.status is not Status.MQ_ERROR_TRANSACTION_SEQUENCE and not failed:
                raise
            if ids and verdict == pb.VERDICT_ACK:
                log.warning(_TOO_LATE, error)
        finally:
            self._on_close(self._session)

    def _settle(self, settlement: pb.Settlement) -> Any:
        return self._from_anywhere(self._send_settlement(settlement, self._epoch))

    def _step(self) -> Message | None:
        """Gives the next prefetched message, on any one thread. None: `_refill` must run."""
        if (last := self._current) is not None and not last._settled:
            last._settled = True
            self._to_acknowledge.append(last.lookup_id)
            if not self._flushing:
                self._flushing = True
                self._loop.call_soon_threadsafe(self._flush)
        self._current = None
        # After a disconnect, the queue manager has requeued the rest of the batch.
        if self._epoch == self._session.epoch and not self._stopping:
            for message in self._batch:
                if not self._expiries or self._expiries[message.lookup_id] > time.monotonic():
                    self._current = message
                    if self._spans:
                        self._spans.move_on(message)
                    return message
                self._to_requeue.append(message.lookup_id)
        self._leave_span()
        return None

    def _leave_span(self) -> None:
        if self._spans:
            self._spans.move_on(None)

    def _take_back_current(self) -> None:
        """Undoes `_step`, since after an interrupt the caller may never have seen the message."""
        if (message := self._current) is not None and not message._settled:
            self._current, self._batch = None, chain([message], self._batch)

    async def _refill(self) -> bool:
        """Fetches the next batch, or says that the loop is over."""
        spent = time.monotonic() - self._started
        count = min(
            self._size * _PREFETCH_SECONDS / max(spent, 1e-6), self._size * _PREFETCH_GROWTH
        )
        count = int(min(max(count, 1), limits.BATCH_COUNT))
        self._watch_for_stall(False)
        self._flush()
        while not self._stopping and not self._closed:
            if self._error:
                raise self._error
            if self._requeuing:
                await asyncio.shield(self._requeuing)
                self._requeuing = None
            early = self._fetch is not None
            try:
                fetched = await self._fetched(
                    self._fetch or self._start_fetch(self._timeout, count)
                )
            except MQError as error:
                if early and not self._session.error:
                    continue  # Only a read that the loop waits for may fail it.
                if self._started and isinstance(error, QueueNotFound):
                    raise MQError(Status.MQ_ERROR_QUEUE_DELETED, error.message) from None
                raise
            if fetched and fetched.response.batch.bodies:
                if fetched.epoch == self._session.epoch:
                    self._take(fetched, count)
                    return True
            elif fetched and not early:
                return False
        await self._end(failed=False)
        return False

    def _start_fetch(self, timeout: values.Duration | None, count: int) -> "asyncio.Task[_Fetched]":
        async def fetch(read: Read) -> _Fetched:
            return _Fetched(*await read.with_retries(self._session), read.asked)

        self._fetch = task = asyncio.create_task(fetch(self._read(timeout, count)))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        task.add_done_callback(lambda _: self._wakeup.set())
        return task

    async def _fetched(self, fetch: "asyncio.Task[_Fetched]") -> _Fetched | None:
        """None if the consumer is stopped first. If this is cancelled, the read goes on."""
        try:
            while not fetch.done() and not self._stopping:
                self._wakeup.clear()
                await self._wakeup.wait()
        except asyncio.CancelledError:
            fetch.add_done_callback(lambda _: self._watch_for_stall(True))
            raise
        self._watch_for_stall(False)
        if self._stopping or self._closed:
            return None
        self._fetch = None
        return fetch.result()

    def _take(self, fetched: _Fetched, count: int) -> None:
        response = fetched.response
        messages = received(response.batch, self)
        lifetimes = zip(response.batch.lookup_ids, response.lifetimes, strict=False)
        self._expiries = {each: fetched.asked + left for each, left in lifetimes}
        self._batch, self._size, self._epoch = iter(messages), len(messages), fetched.epoch
        # A lone message means that the queue is drained, unless it filled the batch by itself.
        more = self._size > 1 or len(messages[0].body) >= limits.BATCH_BYTES
        if count > 1 and more and not response.no_prefetch:
            self._start_fetch(0, count)
        self._watch_for_stall(more)
        self._started = time.monotonic()

    def _watch_for_stall(self, watch: bool) -> None:
        if self._stall:
            self._stall.cancel()
        self._stall = (
            self._loop.call_later(_STALL_SECONDS, self._requeue_prefetched) if watch else None
        )

    def _requeue_prefetched(self) -> None:
        """Requeues the prefetch, so other consumers get it and higher priorities overtake it."""
        if self._session.is_first_release:
            return  # It would count an attempt for each.
        # One call into C, so the iterating thread cannot take a message from the middle.
        rest = list(self._batch)
        self._to_requeue.extend([message.lookup_id for message in rest])
        self._size -= len(rest)
        fetch, self._fetch = self._fetch, None

        async def requeue(earlier: "asyncio.Task[None] | None") -> None:
            with suppress(MQError):
                if earlier:
                    await earlier
                if settlements := self._settlements():
                    await self._commit(settlements)
            with suppress(MQError):
                if fetch and (fetched := await fetch).epoch == self._session.epoch:
                    await self._commit([_undelivered(fetched.response.batch.lookup_ids[:])])

        if not self._closed:
            self._requeuing = asyncio.create_task(requeue(self._requeuing))

    async def _abandoned(self) -> None:
        """Requeues the current message: with no `with` block, `break` looks like an exception."""
        if not self._entered:
            await self._end(failed=True)

    async def _send_settlement(self, settlement: pb.Settlement, epoch: int) -> None:
        if epoch != self._session.epoch or self._closed:
            raise MQError(
                Status.MQ_ERROR_TRANSACTION_SEQUENCE,
                "The consumer was closed or its connection lost. The message is back in its queue.",
            )
        if settlement.verdict == pb.VERDICT_EXTEND:
            self._requeue_prefetched()  # Their time would run out meanwhile.
        await self._session.commit(settlements=self._settlements(settlement))

    def _settlements(self, *more: pb.Settlement) -> list[pb.Settlement]:
        """The acknowledgements and releases that have not been sent yet, followed by `more`."""
        done, unseen = (
            [ids.popleft() for _ in range(len(ids))]
            for ids in (self._to_acknowledge, self._to_requeue)
        )
        if self._epoch != self._session.epoch:
            return []
        settlements = [pb.Settlement(verdict=pb.VERDICT_ACK, lookup_ids=done), _undelivered(unseen)]
        return [each for each in (*settlements, *more) if each.lookup_ids]

    def _commit(self, settlements: list[pb.Settlement]) -> Answer:
        """Sends settlements. The loop raises any error but lost locks, which cause redelivery."""

        def check(answer: Answer) -> None:
            error = None if answer.cancelled() else answer.exception()
            if not isinstance(error, MQError):
                return
            if error.status is not Status.MQ_ERROR_TRANSACTION_SEQUENCE:
                self._error = error
            elif settlements[0].verdict == pb.VERDICT_ACK and epoch == self._session.epoch:
                log.warning(_TOO_LATE, error)

        epoch = self._session.epoch

        (answer := self._session.commit(settlements=settlements)).add_done_callback(check)
        return answer

    def _flush(self, _: Answer | None = None) -> None:
        # Clear the flag before reading the lists. A concurrent `_step` then either schedules
        # another flush, or has its message included in this one.
        self._flushing = False
        if (
            (self._to_acknowledge or self._to_requeue)
            and not self._closed
            and (settlements := self._settlements())
        ):
            self._flushing = True
            self._commit(settlements).add_done_callback(self._flush)


class _Iteration:
    """Unlike a generator, it can go on after a wait for the next message was cancelled."""

    def __init__(self, consumer: Consumer) -> None:
        consumer._iterator = asyncio.current_task()
        self._consumer = consumer
        self._cleanup: AsyncGenerator[None, None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if not self._cleanup:
            self._cleanup = _when_dropped(self._consumer._abandoned)
            await anext(self._cleanup)
        while not (message := self._consumer._step()):
            if not await self._consumer._refill():
                raise StopAsyncIteration
        return message

    async def aclose(self) -> None:
        await self._consumer._abandoned()


async def _when_dropped(work: Callable[[], Awaitable[None]]) -> AsyncGenerator[None, None]:
    """asyncio closes a generator that is dropped, or is left when the loop ends."""
    try:
        yield
    finally:
        await work()


def _undelivered(ids: list[int]) -> pb.Settlement:
    return pb.Settlement(verdict=pb.VERDICT_RELEASE, lookup_ids=ids, unseen=True)
