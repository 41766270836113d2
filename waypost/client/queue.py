"""An open queue."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any, Self, Unpack

from waypost.client import tracing
from waypost.client.connection import RetryDeadline
from waypost.client.consumer import Consumer
from waypost.client.message import Body, Message, Outbound, outbound, received
from waypost.client.pool import Sessions
from waypost.client.reading import Read, acknowledging, log_doubt
from waypost.client.sending import Pipeline, Sender
from waypost.client.session import Answer, Session, wait_to_the_end
from waypost.client.transaction import Enlistable, Transaction
from waypost.client.unclaimed import Unclaimed
from waypost.model import limits, values
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import parse_name
from waypost.model.messages import SINGLE, MessageOptions, Seek, Selector, Single, check_commit_size
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.v1 import queues_pb2

InTransaction = Enlistable | Single | None


Pack = Callable[[Message | Body], Outbound]


class Queue:
    """Sends to a queue and receives from it, wherever it is. `Client.open` makes one."""

    def __init__(
        self, sessions: Sessions, sender: Sender, unclaimed: Unclaimed, name: str, exclusive: bool
    ) -> None:
        self._name = parse_name(name)
        self.format_name = self._given_name = str(self._name)
        self._sessions = sessions
        self._connection = sessions.connection
        self._sender = sender
        self._unclaimed = unclaimed
        self._handle = str(uuid.uuid4()) if exclusive else ""
        self._opened = self._closed = False
        self._reading: set[Session] = set()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._opened:
            request = queues_pb2.ResolveNameRequest(name=self.format_name)
            response = await self._connection.call(lambda s: s.ResolveName, request)
            self.format_name = response.format_name
            if self._handle:
                await self._peek(
                    Read(self.format_name, self._handle, 0, peek=True, fail_fast=False)
                )
            self._opened = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends waiting receives, with `MQ_ERROR_OPERATION_CANCELLED`, and any exclusive use."""
        if self._connection.is_forked():
            return
        self._closed, sessions = True, list(self._reading)
        await asyncio.gather(*(session.close() for session in sessions))
        for session in sessions:
            self._put_back(session)
        await self._sessions.end_idle(self.format_name, self._handle)

    async def send(
        self,
        body: Message | Body = b"",
        *,
        transaction: InTransaction = None,
        idempotency_key: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> str:
        """Sends a body or a `Message`, and gives its id once it is on this machine's disk.

        For a day, a repeat with the same `idempotency_key` sends nothing and gives the same id.
        """
        with tracing.sending(self._given_name) as span:
            message = span.traced(outbound)(body, options)
            span.sent(id := await self._send(message, transaction, idempotency_key))
            return id

    async def _send(
        self, message: Outbound, transaction: InTransaction, idempotency_key: str | None
    ) -> str:
        open_transaction = self._enlisted(transaction)
        if idempotency_key is not None:
            if open_transaction:
                raise invalid("An idempotency key is for a lone send, or one with SINGLE.")
            # A private queue's format name depends on whether its machine is online.
            name = self._given_name if getattr(self._name, "private", False) else self.format_name
            return await self._sender.send_once(
                name, message, transaction is SINGLE, idempotency_key
            )
        if open_transaction:
            return await open_transaction._send(self.format_name, [message])
        return await self._sender.send(self.format_name, message, transaction is SINGLE)

    async def send_many(
        self,
        messages: Iterable[Message | Body] | AsyncIterable[Message | Body],
        *,
        transaction: InTransaction = None,
    ) -> int:
        """Sends in order, and gives the count. An error's `accepted` says how many got through."""
        with tracing.sending(self._given_name) as span:
            span.sent(count := await self._send_many(messages, transaction, span.traced(outbound)))
            return count

    async def _send_many(
        self,
        messages: Iterable[Message | Body] | AsyncIterable[Message | Body],
        transaction: InTransaction,
        outbound: Pack,
    ) -> int:
        if self._enlisted(transaction):
            if not isinstance(messages, AsyncIterable):
                return await self._send_all(gather(messages, outbound), transaction)
            gathered = Gathered()
            async for each in messages:
                gathered.add(outbound(each))
            return await self._send_all(gathered, transaction)
        pipeline = await self._pipeline(messages, transaction)
        try:
            if isinstance(messages, AsyncIterable):
                async for each in messages:
                    if pipeline.put(outbound(each)) and not await pipeline.wait_for_room():
                        break
            else:
                for each in messages:
                    if pipeline.put(outbound(each)) and not await pipeline.wait_for_room():
                        break
            await pipeline.drain()
        except BaseException as error:
            await pipeline.finish(error)
            raise
        return await pipeline.finish()

    async def receive(
        self,
        timeout: values.Duration | None = None,
        *,
        lookup_id: int | None = None,
        seek: Seek | str | None = None,
        correlation_id: str | None = None,
        id: str | None = None,
        transaction: InTransaction = None,
    ) -> Message:
        """Takes one message, waiting for ever unless told otherwise.

        Outside a transaction it is acknowledged before this returns. A cancellation that comes
        during the acknowledgement takes effect after the message has been returned.
        """
        read = self._read(timeout, 1, Selector.of(lookup_id, seek, correlation_id, id))
        return (await self._receive(read, transaction))[0]

    async def receive_many(
        self,
        count: int,
        timeout: values.Duration | None = None,
        *,
        transaction: InTransaction = None,
    ) -> list[Message]:
        """Like `receive`, but also takes what else is ready, up to `count` and one batch in all."""
        return await self._receive(self._read_many(count, timeout), transaction)

    async def peek(
        self,
        timeout: values.Duration | None = None,
        *,
        lookup_id: int | None = None,
        seek: Seek | str | None = None,
        correlation_id: str | None = None,
        id: str | None = None,
    ) -> Message:
        """Like `receive`, but leaves the message in the queue."""
        read = self._read(timeout, 1, Selector.of(lookup_id, seek, correlation_id, id), peek=True)
        if not (messages := await self._peek(read)):
            raise read.no_message_error()
        return messages[0]

    async def browse(self) -> AsyncGenerator[Message, None]:
        """Iterates from head to tail, removing nothing. It skips locked and delayed messages."""
        async with aclosing(self._pages()) as pages:
            async for page in pages:
                for message in page:
                    yield message

    def consume(
        self,
        timeout: values.Duration | None = None,
        *,
        lookup_id: int | None = None,
        seek: Seek | str | None = None,
        correlation_id: str | None = None,
        id: str | None = None,
    ) -> Consumer:
        """Iterates at full speed, at least once, until the queue has been idle for `timeout`."""
        read = partial(
            self._read, selector=Selector.of(lookup_id, seek, correlation_id, id), fail_fast=False
        )
        read(timeout, 1)
        spans, anywhere = tracing.Processing.of(self._given_name), self._connection.from_anywhere
        return Consumer(self._take(), read, timeout, anywhere, self._put_back, spans)

    async def depth(self) -> int:
        """How many messages the queue holds, locked and delayed ones included."""
        return (await self._count()).depth

    async def _count(self) -> pb.CountMessagesResponse:
        self._check_open()
        request = pb.CountMessagesRequest(name=self.format_name)
        return await self._connection.call(lambda s: s.CountMessages, request)

    async def _purge(self) -> None:
        """Unlike the client's call, this works while this queue is open exclusively."""
        request = pb.PurgeMessagesRequest(name=self.format_name, handle=self._handle)
        await self._connection.call(lambda s: s.PurgeMessages, request, slow=True)

    async def _pipeline(self, messages: object, transaction: InTransaction) -> Pipeline:
        _check_iterable(messages)
        self._enlisted(transaction)
        return Pipeline(self._sessions, self.format_name, transaction is SINGLE)

    async def _send_all(self, messages: list[Outbound], transaction: InTransaction) -> int:
        if open_transaction := self._enlisted(transaction):
            await open_transaction._send(self.format_name, messages)
        return len(messages)

    async def _receive(self, read: Read, transaction: InTransaction) -> list[Message]:
        if open_transaction := self._enlisted(transaction):
            messages = await open_transaction._receive(read)
        elif not (messages := self._unclaimed.take(read)):
            messages = await self._take_and_acknowledge(read)
        if not messages:
            raise read.no_message_error()
        return messages

    async def _take_and_acknowledge(self, read: Read) -> list[Message]:
        retry = RetryDeadline(self._connection)
        while True:
            with self._session() as session:
                response, epoch = await read.with_retries(session)
                if not (messages := received(response.batch)):
                    return []
                if epoch != session.epoch:
                    continue
                # The session stays out of the pool meanwhile, where another call might end it.
                if _is_a_task_of_its_own():
                    ack = await self._unclaimed.acknowledge(session, read, response.batch, messages)
                else:
                    ack = session.commit(**acknowledging(response.batch))
                    await _despite_cancellation(ack)
            try:
                ack.result()
            except MQError as error:
                if error.status is Status.MQ_ERROR_TRANSACTION_SEQUENCE:
                    await retry.after_failure(ConnectionError("each try was cut off half way"))
                    continue
                if not error.in_doubt:
                    raise
                log_doubt(messages, error)
            return messages

    async def _move(self, selector: Selector, target: str, transaction: InTransaction) -> None:
        read = self._read(0, 1, selector)
        if open_transaction := self._enlisted(transaction):
            is_found = await open_transaction._move(read, target)
        else:
            with self._session() as session:
                ids = (await read.with_retries(session))[0].batch.lookup_ids
                move = pb.Settlement(verdict=pb.VERDICT_MOVE, lookup_ids=ids, target=target)
                try:
                    if is_found := bool(ids):
                        await session.commit(settlements=[move])
                except MQError:
                    with suppress(MQError):  # This puts it back, with no attempt counted.
                        await session.commit(finish=True)
                    raise
        if not is_found:
            raise MQError(Status.MQ_ERROR_MESSAGE_NOT_FOUND, read.no_message_error().message)

    async def _pages(self) -> AsyncGenerator[list[Message], None]:
        position = 0
        while page := await self._peek(
            self._read(
                0, limits.BATCH_COUNT, Selector(position, Seek.NEXT), peek=True, fail_fast=False
            )
        ):
            position = page[-1].lookup_id
            yield page

    async def _peek(self, read: Read) -> list[Message]:
        with self._session() as session:
            return received((await read.with_retries(session))[0].batch)

    def _read(
        self,
        timeout: values.Duration | None,
        count: int,
        selector: Selector | None = None,
        peek: bool = False,
        fail_fast: bool = True,
    ) -> Read:
        self._check_open()
        selector = selector or Selector()
        return Read(self.format_name, self._handle, timeout, count, selector, peek, fail_fast)

    def _read_many(self, count: int, timeout: values.Duration | None) -> Read:
        count = values.argument("count", values.integer(1, 2**31), count)
        return self._read(timeout, min(count, limits.BATCH_COUNT))

    @contextmanager
    def _session(self) -> Iterator[Session]:
        session = self._take()
        try:
            yield session
        except asyncio.CancelledError:
            session.commit(finish=True)
            raise
        finally:
            self._put_back(session)

    def _take(self) -> Session:
        self._reading.add(session := self._sessions.take(self.format_name, self._handle))
        return session

    def _put_back(self, session: Session) -> None:
        self._reading.discard(session)
        self._sessions.put_back(session)

    def _enlisted(self, transaction: InTransaction) -> Transaction | None:
        self._check_open()
        if transaction is None or transaction is SINGLE:
            return None
        if isinstance(transaction, Enlistable) and transaction._inner._sessions is self._sessions:
            return transaction._inner
        raise MQError(
            Status.MQ_ERROR_TRANSACTION_USAGE,
            f"transaction must be SINGLE or from this client's transaction(), not "
            f"{quote(transaction)}.",
        )

    def _check_open(self) -> None:
        self._connection.check_open()
        if self._closed or not self._opened:
            state = "has been closed" if self._closed else "is not open yet: await client.open()"
            raise MQError(Status.MQ_ERROR_INVALID_HANDLE, f"The queue {state}.")


async def _despite_cancellation(answer: Answer) -> None:
    """Waits to the end. A cancellation is then raised at the task's next await instead."""
    task = asyncio.current_task()
    assert task

    def again() -> None:
        # A timeout that has been left by now has withdrawn its cancellation.
        if task.cancelling():
            task.uncancel()
            task.cancel()

    if await wait_to_the_end(answer):
        task.get_loop().call_soon(again)


def _is_a_task_of_its_own() -> bool:
    task = asyncio.current_task()
    assert task
    receives = (Queue.receive.__code__, Queue.receive_many.__code__)
    return getattr(task.get_coro(), "cr_code", None) in receives


class Gathered(list[Outbound]):
    """Messages for a transaction, which are refused as soon as they are too much for one."""

    _size = 0

    def add(self, message: Outbound) -> None:
        self.append(message)
        self._size += len(message[0]) + len(message[1])
        check_commit_size(len(self), self._size)


def gather(messages: Iterable[Message | Body], outbound: Pack) -> Gathered:
    _check_iterable(messages)
    gathered = Gathered()
    for each in messages:
        gathered.add(outbound(each))
    return gathered


def _check_iterable(messages: object) -> None:
    if isinstance(messages, Body) or not isinstance(messages, Iterable | AsyncIterable):
        raise invalid("send_many takes an iterable of bodies or messages. For one, use send.")
