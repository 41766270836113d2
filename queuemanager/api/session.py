"""Serves one connection of a client's session: reads that lock, and numbered commits."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from queuemanager.api.publisher import Publisher
from queuemanager.api.reader import Reader
from queuemanager.engine import Nothing, StoredMessages
from queuemanager.engine.batches import for_wire
from queuemanager.engine.commands import sessions as commands
from queuemanager.engine.commands.reading import OpenExclusively
from queuemanager.engine.sessions import Session, TransactionState
from queuemanager.runner import Runner
from waypost.model import limits, values
from waypost.model.errors import MQError, invalid
from waypost.model.names import Name
from waypost.serving.calls import Call
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import pack_refusal

# A second's worth, on the slowest line that is to work.
_NOTICE_BYTES = 8000
# So many of a pipeline's commits may wait for the disk while the next is being read.
_PIPELINED_COMMITS = 3

_Answer = Awaitable[pb.SessionResponse] | MQError
FindHere = Callable[[str, bool], Awaitable[Name]]
"""Gives the name of a queue on this machine, or refuses. The flag is for a transaction."""


@dataclass
class Sessions:
    runner: Runner
    publisher: Publisher
    reader: Reader

    async def serve(
        self,
        key: str,
        name: Name | None,
        first: pb.SessionRequest,
        requests: AsyncIterator[pb.SessionRequest],
        call: Call,
        find_here: FindHere,
    ) -> None:
        session, begin, engine = (
            Session(call.caller, key, call.address),
            first.begin,
            self.runner.engine,
        )
        try:
            if name and begin.exclusive_handle:
                others = bool(self.reader.waiting.receivers(engine.queues.locate(name)))
                await self.runner.run(
                    OpenExclusively(session, name, begin.exclusive_handle, others)
                )
            begun = pb.SessionResponse(
                number=first.number,
                machine=str(engine.identity.guid),
                local=not call.caller.origin,
                notices=begin.notices,
            )
            await call.write(begun)
            await _Connection(self, session, call, find_here, begin.notices).serve(requests)
        finally:
            self.runner.start(commands.Disconnect(session))


class _Connection:
    def __init__(
        self, shared: Sessions, session: Session, call: Call, find_here: FindHere, notices: bool
    ) -> None:
        self._runner, self._publisher, self._reader = shared.runner, shared.publisher, shared.reader
        self._session, self._call, self._find_here, self._notices = (
            session,
            call,
            find_here,
            notices,
        )
        self._writing = asyncio.Lock()
        self._reading: asyncio.Task[None] | None = None
        self._read_timeout: asyncio.Timeout | None = None
        self._transaction_timer: asyncio.TimerHandle | None = None
        self._timed_out = self._has_asked_to_transact = False

    async def serve(self, requests: AsyncIterator[pb.SessionRequest]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                last_read = group.create_task(asyncio.sleep(0))
                pipeline: list[asyncio.Task[None]] = []
                async for request in requests:
                    step = request.WhichOneof("step")
                    if step == "read" and not self._reading:
                        # Its answer may be unsent, and a client that never reads must pile up none.
                        await last_read
                        last_read = group.create_task(self._read(request.number, request.read))
                        self._reading = last_read
                        continue
                    answer = await self._start(step, request)
                    if request.commit.follows and len(pipeline) < _PIPELINED_COMMITS:
                        pipeline.append(
                            group.create_task(self._answer(request.number, answer, pipeline[-1:]))
                        )
                        pipeline[-1].add_done_callback(pipeline.remove)
                    else:
                        await self._answer(request.number, answer, pipeline[-1:])
                    if step == "end":
                        break
                # A read that need not wait is still answered: this comes after its first look.
                await asyncio.sleep(0)
                await self._runner.run(Nothing())
                if self._reading:
                    self._reading.cancel()
        finally:
            self._stop_timer()

    async def _start(self, step: str | None, request: pb.SessionRequest) -> _Answer:
        """Hands a step to the engine, which carries steps out in that order."""
        try:
            if step == "commit":
                return await self._commit(request.number, request.commit)
            if step == "transact":
                self._stop_timer()
                self._has_asked_to_transact = True
                return self._runner.run(commands.BeginTransaction(self._session))
            if step == "end":
                await self._end_read()
                return self._runner.run(commands.EndSession(self._session))
            raise invalid("A session begins once, and has one read at a time.")
        except MQError as error:
            return error

    async def _answer(
        self, number: int, answer: _Answer, earlier: list[asyncio.Task[None]]
    ) -> None:
        try:
            response = _refusal(answer) if isinstance(answer, MQError) else await answer
        except MQError as error:
            response = _refusal(error)
        if earlier:
            await asyncio.wait(earlier)
        await self._respond(number, response)

    async def _respond(self, number: int, response: pb.SessionResponse) -> None:
        response.number = number
        async with self._writing:
            await self._call.write(response)

    async def _read(self, number: int, request: pb.Read) -> None:
        asked, messages = values.now(), StoredMessages()
        try:
            async with asyncio.timeout(None) as self._read_timeout:
                name = await self._find_here(request.what.name, self._has_asked_to_transact)
                messages, limited = await self._reader.read(
                    self._session, name, request, self._call.unread
                )
            in_transaction = self._session.transaction is TransactionState.OPEN
            if messages.ids and in_transaction and not self._transaction_timer:
                self._transaction_timer = asyncio.get_running_loop().call_later(
                    limits.TRANSACTION_SECONDS, self._time_out
                )
            response = pb.SessionResponse(
                batch=for_wire(messages, 0 if request.what.peek else 1),
                no_prefetch=limited and bool(messages.ids),
                lifetimes=_lifetimes(messages, asked),
            )
        except TimeoutError:
            response = _refusal(commands.aborted()) if self._timed_out else pb.SessionResponse()
        except MQError as error:
            response = _refusal(error)
        self._reading = self._read_timeout = None
        if self._notices and (size := messages.size) > _NOTICE_BYTES:
            await self._respond(number, pb.SessionResponse(coming=size))
        await self._respond(number, response)

    async def _end_read(self) -> None:
        """What it may have locked by then is put back by the command that follows."""
        if reading := self._reading:
            await asyncio.sleep(0)  # It may not have started.
            self._interrupt_read()
            await reading

    def _interrupt_read(self) -> None:
        if self._read_timeout and not self._read_timeout.expired():
            self._read_timeout.reschedule(0)

    async def _commit(self, number: int, commit: pb.Commit) -> _Answer:
        if not 0 < number < 2**63:
            raise invalid("A commit needs a number from 1 up.")
        if (
            len(commit.sends) > limits.COMMIT_COUNT
            or len(commit.settlements) > limits.LOCKS_PER_SESSION
        ):
            raise invalid("The commit has more parts than it may have messages.")
        if commit.finish:
            await self._end_read()
        sends = await self._publisher.prepare_commit(commit, self._call.caller)
        if commit.finish or commit.transaction:
            self._stop_timer()
            self._has_asked_to_transact = False
        answer = self._runner.run(commands.Commit(self._session, number, commit, sends))
        await self._publisher.wait_until_fanned_out(sends, answer)
        return answer

    def _time_out(self) -> None:
        self._timed_out = True
        self._interrupt_read()
        self._runner.start(commands.TimeOutTransaction(self._session))

    def _stop_timer(self) -> None:
        if self._transaction_timer:
            self._transaction_timer.cancel()
        self._transaction_timer, self._timed_out = None, False


def _refusal(error: MQError) -> pb.SessionResponse:
    return pb.SessionResponse(refusal=pack_refusal(error))


def _lifetimes(messages: StoredMessages, since: int) -> list[float]:
    if not any(messages.expires):
        return []
    return [(each - since) / 1e6 if each else math.inf for each in messages.expires]
