"""Turns sends into batches. A batch is whatever is ready when the previous one is answered."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from waypost.client.message import Outbound
from waypost.client.pool import Sessions
from waypost.client.session import Answer, Session
from waypost.model import limits, values
from waypost.model.errors import MQError, invalid
from waypost.model.grammar import parse_name
from waypost.model.messages import message_id
from waypost.model.names import fans_out
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import unpack_refusal

_WINDOW = 3


def sending(name: str, messages: Sequence[Outbound], single: bool = False) -> dict[str, Any]:
    """A `Sending` as a dict. Protobuf copies a nested message, but builds from a dict in place."""
    bodies, properties = zip(*messages, strict=True)
    batch = {"bodies": bodies, "properties": properties if any(properties) else ()}
    return {"name": name, "batch": batch, "single": single}


class _Send(NamedTuple):
    name: str
    single: bool
    message: Outbound
    result: "asyncio.Future[str]"
    alone: bool
    """Whether it gets a `Sending` of its own, so that an earlier refusal cannot skip it."""


class Sender:
    """Lets single sends from any number of tasks and threads share commits."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._waiting: dict[str, deque[_Send]] = {}
        """A name that fans out waits for the directory, so it is batched apart from the rest."""
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, name: str, message: Outbound, single: bool) -> "asyncio.Future[str]":
        loop = self._sessions.connection.loop
        lane = lane_for(name)
        if lane not in self._waiting:
            self._waiting[lane] = deque()
            self._tasks.add(task := loop.create_task(self._run(lane)))
            task.add_done_callback(self._tasks.discard)
        self._waiting[lane].append(
            send := _Send(name, single, message, loop.create_future(), single)
        )
        return send.result

    async def send_once(self, name: str, message: Outbound, single: bool, key: str) -> str:
        if not values.argument("idempotency_key", values.text, key):
            raise invalid("An idempotency key cannot be empty.")
        request = pb.SendRequest(name=name, body=message[0], transaction=single, request_id=key)
        if message[1]:
            request.properties.MergeFromString(message[1])
        (connection := self._sessions.connection).pace.sending(
            transfer := object(), len(message[0])
        )
        try:
            return (await connection.call(lambda s: s.Send, request)).id
        finally:
            connection.pace.end(transfer)

    async def drain(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _run(self, lane: str) -> None:
        waiting = self._waiting[lane]
        try:
            while runs := _next_batch(waiting, self._sessions.connection.pace.batch_bytes):
                try:
                    with self._sessions.borrow() as session:
                        sends = [
                            sending(r[0].name, [s.message for s in r], r[0].single) for r in runs
                        ]
                        response = await session.commit(sends=sends)
                except MQError as error:
                    for run in runs:
                        _refuse(run, error)
                else:
                    waiting.extendleft(reversed(_answer(session, runs, response)))
                # Tasks that send again at once then share the next commit with those that waited.
                await asyncio.sleep(0)
        finally:
            del self._waiting[lane]


@lru_cache(maxsize=1024)
def lane_for(name: str) -> str:
    """Empty for a name that stands for one queue."""
    return name if fans_out(parse_name(name)) else ""


def _next_batch(waiting: deque[_Send], size: int) -> list[list[_Send]]:
    batch: list[_Send] = []
    room = min(size, limits.BATCH_BYTES)
    while waiting and len(batch) < limits.BATCH_COUNT and room > 0:
        if not (send := waiting.popleft()).result.cancelled():
            batch.append(send)
            room -= len(send.message[0]) + len(send.message[1])
    return [list(run) for _, run in groupby(batch, lambda s: id(s) if s.alone else s.name)]


def _answer(session: Session, runs: list[list[_Send]], response: pb.SessionResponse) -> list[_Send]:
    """Gives each send its result, and returns those that were not tried."""
    untried: list[_Send] = []
    for run, sent in zip(runs, response.sent, strict=True):
        accepted = sent.accepted
        for number, send in enumerate(run[:accepted], sent.first_number):
            if not send.result.cancelled():
                send.result.set_result(message_id(session.machine, number))
        if accepted < len(run):
            _refuse(run[accepted : accepted + 1], unpack_refusal(sent.refusal))
            # Retry each alone. Batched again, a full queue would refuse only one in each commit.
            untried += [send._replace(alone=True) for send in run[accepted + 1 :]]
    return untried


def _refuse(sends: list[_Send], error: MQError) -> None:
    for send in sends:
        if not send.result.cancelled():
            send.result.set_exception(own := MQError(error.status, error.message))
            own.in_doubt = error.in_doubt


class Pipeline:
    """One `send_many`: batches in flight, accepted in order up to the first refusal.

    One thread may call `put` while the loop runs the rest, so a blocking caller's iterable is read
    on the caller's own thread, and a slow one holds nothing back.
    """

    def __init__(self, sessions: Sessions, name: str, single: bool) -> None:
        self._sessions = sessions
        self._session = sessions.take()
        self._loop = sessions.connection.loop
        self._pace = sessions.connection.pace
        self._name = name
        self._single = single
        self._ready: deque[Outbound] = deque()
        self._bytes_in = self._bytes_out = 0
        self._idle = True
        self._in_flight: deque[tuple[int, int]] = deque()
        """The number of each unanswered commit, and how many messages it has."""
        self._progress = asyncio.Event()
        self._accepted = self._in_doubt = 0
        self._error: MQError | None = None

    def put(self, message: Outbound) -> bool:
        """Buffers a message, and says whether the caller must now wait for room."""
        self._ready.append(message)
        self._bytes_in += len(message[0]) + (
            len(message[1]) + _COST_WITH_PROPERTIES if message[1] else _COST_PLAIN
        )
        if self._idle:
            self._idle = False
            self._loop.call_soon_threadsafe(self._send_buffered)
        return self._bytes_in - self._bytes_out >= _BUFFER_LIMIT or self._error is not None

    async def wait_for_room(self) -> bool:
        """Waits until more may be put, or says that nothing more will be accepted."""
        while self._send_buffered() >= _BUFFER_LIMIT and not self._error:
            self._progress.clear()
            await self._progress.wait()
        return not self._error

    async def drain(self) -> None:
        while (self._send_buffered() and not self._error) or self._in_flight:
            self._progress.clear()
            await self._progress.wait()

    async def finish(self, cause: BaseException | None = None) -> int:
        """Waits for every answer. `cause` is what ended the caller's iterable early."""
        try:
            if cause and not isinstance(cause, Exception):
                self._ready.clear()
            await self.drain()
        finally:
            self._ready.clear()
            self._sessions.put_back(self._session)
        account = f"The first {self._accepted:,} messages were accepted"
        if self._in_doubt:
            account += f", and the next {self._in_doubt:,} may have been"
        error = self._error or (cause if isinstance(cause, MQError) else None)
        if error and not isinstance(cause, asyncio.CancelledError):
            failure = MQError(error.status, f"{error.message} {account}.")
            failure.accepted, failure.in_doubt = self._accepted, self._in_doubt
            raise failure from None
        if cause:
            cause.add_note(f"{account}.")
        return self._accepted

    def _send_buffered(self) -> int:
        """Sends what the window allows, and gives how much is left."""
        ready = self._ready
        while len(self._in_flight) < _WINDOW and not self._error:
            # Set the flag before reading the buffer. A concurrent `put` then either wakes the loop,
            # or has its message seen below.
            self._idle = not self._in_flight
            if not ready or (self._in_flight and self._bytes_in - self._bytes_out < _BUFFER_LIMIT):
                break
            batch, size, cost, most = [], 0, 0, self._pace.batch_bytes
            for _ in range(1 if self._single else len(ready)):
                batch.append(message := ready.popleft())
                size += len(message[0]) + len(message[1])
                cost += _COST_WITH_PROPERTIES if message[1] else _COST_PLAIN
                if size >= most or size + cost >= _BUFFER_LIMIT:
                    break
            self._bytes_out += size + cost
            self._send(batch, size)
        return self._bytes_in - self._bytes_out if ready else 0

    def _send(self, batch: list[Outbound], size: int) -> None:
        request = pb.SessionRequest()
        request.commit.follows = self._in_flight[-1][0] if self._in_flight else 0
        request.commit.sends.add(**sending(self._name, batch, self._single))
        self._session.submit(request, size).add_done_callback(self._on_response)
        self._in_flight.append((request.number, len(batch)))

    def _on_response(self, answer: Answer) -> None:
        _, count = self._in_flight.popleft()
        if isinstance(error := answer.exception(), MQError):
            self._error = self._error or error
            self._in_doubt += count * error.in_doubt
        else:
            (sent,) = answer.result().sent
            self._accepted += sent.accepted
            if sent.accepted < count:
                self._error = self._error or unpack_refusal(sent.refusal)
        self._send_buffered()
        self._progress.set()


# Each message counts as this many extra bytes, so that one limit bounds both their number and their
# size. A message with properties is far more work for the queue manager than one without.
_COST_WITH_PROPERTIES, _COST_PLAIN = 2 * limits.KIB, limits.KIB // 4
_BUFFER_LIMIT = 2 * limits.BATCH_BYTES
