"""A transaction: receives are locks on one session, and sends wait here until the commit."""

import asyncio
from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Self

from waypost.client.message import Message, Outbound, received
from waypost.client.pool import Sessions
from waypost.client.reading import Read
from waypost.client.sending import sending
from waypost.client.session import Answer, Disconnected, Session
from waypost.model.errors import MQError
from waypost.model.messages import check_commit_size, message_id
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb

_ACK = pb.VERDICT_ACK, 0.0, ""


class Enlistable:
    """What `transaction=` takes: either client's transaction."""

    _inner: "Transaction"


class Transaction(Enlistable):
    """Receives and sends that all take effect, or none. Its block commits, unless it raises."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._session: Session | None = None
        self._epoch = 0
        self._opening: Answer
        self._turn = asyncio.Lock()
        self._over = False
        self._sends: list[tuple[str, list[Outbound]]] = []
        self._count = self._size = 0
        self._messages: list[Message] = []
        self._verdicts: dict[int, tuple[pb.Verdict.ValueType, float, str]] = {}
        """The verdict, delay and target of each message that is not to be acknowledged."""

    @property
    def _inner(self) -> "Transaction":  # type: ignore[override]
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if not self._over:
            await (self.commit() if kind is None else self.abort())

    async def commit(self) -> None:
        """Returns once all of it is on disk. After an error with `in_doubt`, it may be."""
        self._check_open()
        alike = defaultdict(list)
        for each in self._messages:
            alike[self._verdicts.get(each.lookup_id, _ACK)].append(each.lookup_id)
        await self._end(
            transaction=True,
            sends=[sending(name, messages) for name, messages in self._sends],
            settlements=[
                pb.Settlement(verdict=verdict, lookup_ids=ids, delay=delay, target=target)
                for (verdict, delay, target), ids in alike.items()
            ],
        )

    async def abort(self) -> None:
        """Puts back what was received, and sends nothing."""
        self._check_open()
        ids = [message.lookup_id for message in self._messages]
        # An error does not matter: a disconnect releases the locks too.
        with suppress(MQError):
            await self._end(settlements=[pb.Settlement(verdict=pb.VERDICT_RELEASE, lookup_ids=ids)])

    def _settle(self, settlement: pb.Settlement) -> Any:
        async def at_commit() -> None:
            await asyncio.sleep(0)

        async def at_once() -> None:
            await self._begin().commit(settlements=[settlement])

        if settlement.verdict == pb.VERDICT_EXTEND:
            return self._sessions.connection.from_anywhere(at_once())
        self._verdicts[settlement.lookup_ids[0]] = settlement.verdict, settlement.delay, ""
        return self._sessions.connection.from_anywhere(at_commit())

    async def _move(self, read: Read, target: str) -> bool:
        for message in (found := await self._receive(read)):
            self._verdicts[message.lookup_id] = pb.VERDICT_MOVE, 0, target
        return bool(found)

    async def _send(self, name: str, messages: list[Outbound]) -> str:
        """Gives the id that the first of them will have."""
        size = sum([len(body) + len(packed) for body, packed in messages])
        async with self._turn:
            first = await self._first_number()
            check_commit_size(self._count + len(messages), self._size + size)
            if self._sends and self._sends[-1][0] == name:
                self._sends[-1][1].extend(messages)
            elif messages:
                self._sends.append((name, messages))
            number = first + self._count
            self._count, self._size = self._count + len(messages), self._size + size
            return message_id(self._begin().machine, number)

    async def _receive(self, read: Read) -> list[Message]:
        async with self._turn:
            while True:
                session = self._begin()
                try:
                    messages = received((await read.once(session)).batch, self)
                except Disconnected:
                    continue
                except asyncio.CancelledError:
                    # The read may lock a message that nobody will see, so the transaction must end.
                    self._epoch = -1
                    raise
                self._messages += messages
                return messages

    def _begin(self) -> Session:
        """Opens the transaction at its first use. While it is empty, it survives a reconnect."""
        self._check_open()
        if self._session and self._epoch == self._session.epoch:
            return self._session
        if self._messages or self._sends:
            raise _aborted()
        if self._session:
            self._session.commit(finish=True)
            self._sessions.put_back(self._session)
        self._session = self._sessions.take()
        self._epoch = self._session.epoch
        # A read follows without waiting for this, which saves a round trip.
        self._opening = self._session.submit(pb.SessionRequest(transact=pb.Transact()))
        return self._session

    async def _first_number(self) -> int:
        while True:
            self._begin()
            try:
                return (await asyncio.shield(self._opening)).first_number
            except Disconnected:
                continue
            except MQError:
                self._epoch = -1
                raise

    async def _end(self, **commit: object) -> None:
        self._over = True
        for message in self._messages:
            message._settled = True
        if not (session := self._session):
            return
        try:
            if self._epoch == session.epoch:
                await session.commit(finish=True, **commit)
            else:
                if session.machine and self._epoch < 0:
                    session.commit(finish=True)
                if self._messages or self._sends:
                    raise _aborted()
        finally:
            self._sessions.put_back(session)

    def _check_open(self) -> None:
        if self._over:
            raise MQError(Status.MQ_ERROR_TRANSACTION_SEQUENCE, "The transaction has ended.")


def _aborted() -> MQError:
    return MQError(
        Status.MQ_ERROR_TRANSACTION_SEQUENCE,
        "The transaction was aborted, because its connection was lost or a receive in it was "
        "cancelled. Nothing in it took effect. Run it again.",
    )
