"""Drives a session over a WebSocket, on the blocking caller's own thread.

A lone call through the event loop spends most of its time on threads that wake each other. So a
program that sends or receives one small message after another gets this way as well.

It handles only what goes well. Any other call takes the event loop's way, and a commit that gets no
answer is handed over to that, which resumes the session over gRPC. So waiting, retrying and
failing are done in one place.
"""

import asyncio
import logging
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any, cast

from waypost.client.loop_thread import Job, LoopThread
from waypost.client.message import Message, Outbound, received
from waypost.client.pool import Sessions
from waypost.client.protocol import SessionState, Step
from waypost.client.reading import Read, acknowledging, log_doubt
from waypost.client.sending import lane_for, sending
from waypost.model.errors import MQError, in_doubt
from waypost.model.limits import KIB
from waypost.model.messages import message_id
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import unpack_refusal

if TYPE_CHECKING:
    from waypost.client.websocket import WebSocket

log = logging.getLogger("waypost")

CALLS_BEFORE_OPENING: float = 20
"""So many in a row, with no long pause between them, repay the cost of another connection."""
_SECONDS_IDLE, _SECONDS_TO_OPEN, _SECONDS_AFTER_A_REFUSAL = 2.0, 2.0, 60.0
_LARGEST_MESSAGE = 16 * KIB
# It puts back what is locked, with no attempt counted, and lets the commits be forgotten.
_END = pb.SessionRequest(end=pb.End())
_SOCKET_MODULES = ("socket", "ssl", "websockets", "waypost.client.websocket")

_Committed = tuple[pb.SessionResponse | MQError, str]
"""A commit's result, and its machine's GUID."""


def _is_from_the_socket(error: BaseException) -> bool:
    """A program's own signal handler may raise TimeoutError too, and that must reach it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    is_ours = any(module == each or module.startswith(f"{each}.") for each in _SOCKET_MODULES)
    return is_ours and isinstance(error, Exception)


@dataclass
class _Unanswered:
    """A commit that may have been written."""

    session: str
    step: Step


class _Connection:
    """One session on one WebSocket, with one step at a time."""

    def __init__(self, socket: "WebSocket") -> None:
        self._socket, self.state = socket, SessionState[Step]()
        socket.send(pb.SessionRequest(begin=self.state.begin).SerializeToString(), _SECONDS_TO_OPEN)
        self.machine = pb.SessionResponse.FromString(socket.receive()).machine

    @property
    def is_open(self) -> bool:
        return self._socket.is_open

    def prepare(self, request: pb.SessionRequest) -> Step:
        self.state.add(step := Step(request))
        self.state.next_to_write(time.monotonic())
        return step

    def exchange(self, step: Step, timeout: float) -> pb.SessionResponse | MQError:
        self._socket.send(step.request.SerializeToString(), timeout)
        response = pb.SessionResponse.FromString(self._socket.receive())
        result = self.state.result_of(step, response)
        self.state.remove(step)
        return result

    def close(self, last: pb.SessionRequest | None = None) -> None:
        """It does not wait for the answer to a `last` request."""
        if last:
            with suppress(OSError):
                self._socket.send(last.SerializeToString(), 0)
        self._socket.close()


class Direct:
    def __init__(self, sessions: Sessions, loop_thread: LoopThread) -> None:
        self._sessions, self._loop_thread = sessions, loop_thread
        self._client = sessions.connection
        # A call takes the connection out, so that no lock is needed, and an interrupt can leave
        # none held. Other threads meanwhile take the event loop's way, where they share commits.
        self._idle: list[_Connection] = []
        self._current: _Connection | None = None
        """Whether it is idle or in use."""
        self._callers: set[int] = set()
        """The threads that are in a call."""
        self._calls, self._last_call, self._next_opening = 0, 0.0, 0.0

    def send(self, name: str, message: Outbound, single: bool) -> str | None:
        """Gives the id, or None if it has done nothing."""
        if len(message[0]) + len(message[1]) > _LARGEST_MESSAGE or lane_for(name):
            return None
        try:
            self._callers.add(get_ident())
            if not (connection := self._take()):
                return None
            result, machine = self._commit(connection, sends=[sending(name, [message], single)])
        finally:
            self._callers.discard(get_ident())
        if isinstance(result, MQError):
            raise result
        if not (sent := result.sent[0]).accepted:
            raise unpack_refusal(sent.refusal)
        return message_id(machine, sent.first_number)

    def receive(self, read: Read) -> list[Message]:
        """Takes messages that are there now, or else none.

        An interrupt can come between any two lines. As in `LoopThread.take`, one that comes too
        late to stop the acknowledgement is raised by the next read instead.
        """
        if read.handle or not self._sessions.is_local(read.name):
            return []
        attempt, interrupt = _Receive(self, read), None
        while True:
            try:
                if not interrupt:
                    self._callers.add(get_ident())
                    attempt.run()
                messages = attempt.finish()
                self._callers.discard(get_ident())
                break
            except BaseException as error:
                interrupt = interrupt or error
        if not messages and (failure := interrupt or attempt.refusal):
            raise failure
        # Python runs signal handlers at calls and loops, so there are none from here on.
        self._loop_thread.postponed.interrupt = interrupt
        return messages

    def close(self) -> None:
        """One that is in use is closed by its call."""
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop(), _END)

    def wait_for_other_threads(self) -> None:
        """Before the client closes, since their calls may yet need to be handed over."""
        deadline = time.monotonic() + self._client.timeout
        while self._callers - {get_ident()} and time.monotonic() < deadline:
            if self._client.is_forked():
                return
            time.sleep(0.001)

    def _commit(self, connection: _Connection, **commit: Any) -> _Committed:
        step = connection.prepare(pb.SessionRequest(commit=cast(pb.Commit, commit)))
        try:
            result = connection.exchange(step, self._patience())
        except BaseException as error:
            self._discard(connection)
            if not _is_from_the_socket(error):
                raise
        else:
            self._put_back(connection)
            return result, connection.machine
        unanswered = _Unanswered(connection.state.begin.session, step)
        return self._loop_thread.run(lambda: self._hand_over(unanswered))

    def _patience(self, allowed: float | None = None) -> float:
        """No longer than the call has, nor than gRPC takes to find that a server is silent."""
        client = self._client
        return min(allowed or client.timeout + client.pace.grace, client.seconds_to_notice)

    def _take(self) -> _Connection | None:
        self._client.check_open()
        now = time.monotonic()
        self._calls = self._calls + 1 if now - self._last_call < _SECONDS_IDLE else 1
        self._last_call = now
        is_wanted = not self._current and self._calls > CALLS_BEFORE_OPENING
        if is_wanted and now > self._next_opening and self._client.pace.is_near:
            self._next_opening = now + _SECONDS_AFTER_A_REFUSAL
            self._loop_thread.run(self._open, cancel=False)
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        if connection.is_open:
            return connection
        self._discard(connection)
        return None

    async def _open(self) -> None:
        """Not on the caller's thread, where an interrupt could cut an import in half."""

        def connect() -> _Connection:
            from waypost.client.websocket import WebSocket

            return _Connection(WebSocket(*self._client.address_and_credentials(), _SECONDS_TO_OPEN))

        try:
            self._current = connection = await asyncio.to_thread(connect)
        except Exception as error:  # As from an older daemon, or a proxy that passes only gRPC.
            log.debug("Going on with gRPC alone, since no WebSocket opened: %r", error)
            return
        self._next_opening = 0
        self._put_back(connection)
        self._loop_thread.loop.call_later(_SECONDS_IDLE, self._close_if_idle, connection)

    def _put_back(self, connection: _Connection) -> None:
        self._idle.append(connection)
        if self._client.closed:
            self.close()

    def _discard(self, connection: _Connection, last: pb.SessionRequest | None = None) -> None:
        self._calls = 0
        if connection is self._current:
            self._current = None
        connection.close(last)

    def _close_if_idle(self, connection: _Connection) -> None:
        """So it never has to outlast a NAT's patience, or prove that it is alive."""
        if connection is not self._current:
            return
        if time.monotonic() - self._last_call > _SECONDS_IDLE:
            self.close()
            if not self._callers:
                self._current = None  # An interrupt may have made a call drop it.
        self._loop_thread.loop.call_later(_SECONDS_IDLE, self._close_if_idle, connection)

    async def _hand_over(self, unanswered: _Unanswered) -> _Committed:
        step = unanswered.step
        try:
            with self._sessions.borrow(new=True) as session:
                result = await session.resume(unanswered.session, step.request, step.written)
                return result, session.machine
        except MQError as error:
            return in_doubt(error) if self._client.closed else error, ""


class _Receive:
    """One read and its acknowledgement. Each assignment leaves a state that `finish` can end."""

    def __init__(self, direct: Direct, read: Read) -> None:
        self.refusal: MQError | None = None
        self._direct, self._read = direct, read
        self._connection: _Connection | None = None
        self._messages: list[Message] = []
        self._ack: _Unanswered | None = None
        self._result: pb.SessionResponse | MQError | None = None
        self._is_reusable = False
        """Whether every request has had its answer, and nothing is locked."""
        self._settling: Job[_Committed] | None = None

    def run(self) -> None:
        direct, read = self._direct, self._read
        try:
            self._connection = connection = direct._take()
            if not connection:
                return
            step = connection.prepare(pb.SessionRequest(read=read.request(0)))
            found = connection.exchange(
                step, direct._patience(read.seconds_allowed(direct._client))
            )
            if isinstance(found, MQError) or not found.batch.lookup_ids:
                self._is_reusable = True
                return
            self._messages = received(found.batch)
            commit = cast(pb.Commit, acknowledging(found.batch))
            step = connection.prepare(pb.SessionRequest(commit=commit))
            self._ack = _Unanswered(connection.state.begin.session, step)
            self._result = connection.exchange(step, direct._patience())
            self._is_reusable = True
        except OSError as error:
            if not _is_from_the_socket(error):
                raise

    def finish(self) -> list[Message]:
        """It may be interrupted, and called again."""
        direct, connection, self._connection = self._direct, self._connection, None
        if connection and self._is_reusable:
            direct._put_back(connection)
        elif connection:
            # The acknowledgement may not have been written. A repeat of it changes nothing.
            unanswered = self._ack if self._result is None else None
            direct._discard(connection, unanswered.step.request if unanswered else _END)
        if not (ack := self._ack) or direct._client.is_forked():
            return []
        if self._result is None:
            job = self._settling or direct._loop_thread.job(lambda: direct._hand_over(ack))
            self._settling = job
            direct._loop_thread.loop.call_soon_threadsafe(job.begin)
            job.wait()
            unknown = in_doubt(MQError(Status.MQ_ERROR, "Its acknowledgement failed."))
            self._result = job.result()[0] if job.succeeded() else unknown
        if not isinstance(error := self._result, MQError):
            return self._messages
        if error.in_doubt:
            self._result = pb.SessionResponse()  # A log handler that raises is not called again.
            log_doubt(self._messages, error)
            return self._messages
        if error.status is not Status.MQ_ERROR_TRANSACTION_SEQUENCE:
            self.refusal = error
        return []
