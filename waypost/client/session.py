"""Drives a session over gRPC: it keeps the stream up, and times out what is not answered."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import grpc

from waypost.client.connection import Connection, RetryDeadline
from waypost.client.failures import unreachable
from waypost.client.pace import Timer
from waypost.client.protocol import SessionState, Step
from waypost.model import limits
from waypost.model.errors import MQError, in_doubt
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.channels import read, write
from waypost.wire.errors import refusal_in

# A gRPC stream that stays up this many seconds counts as healthy, even with no responses.
_HEALTHY_SECONDS = 1.0
# A commit gets its full time again after this many disconnects in a row. There must be an end to
# it, since a line that is often cut may never carry a large one.
_RESENDS = 2

Answer = asyncio.Future[pb.SessionResponse]


class Disconnected(Exception):
    """The session's gRPC stream broke, which released its locks and aborted its transaction."""


def closed() -> MQError:
    return MQError(Status.MQ_ERROR_OPERATION_CANCELLED, "The queue or client was closed.")


async def wait_to_the_end(future: "asyncio.Future[Any]") -> bool:
    """Waits even if its task is cancelled, and says whether it was."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    return cancelled


@dataclass(slots=True, eq=False)
class _Step(Step):
    answer: Answer
    deadline: float | None
    """When to give up on the queue manager, by the loop's clock."""
    size: int = 0
    """The bytes of the messages that it sends."""
    timer: Timer | None = None


class Session:
    """A session with a queue manager. It reconnects, and its commits are deduplicated by number."""

    def __init__(self, connection: Connection, name: str = "", exclusive_handle: str = "") -> None:
        self.purpose = name, exclusive_handle
        self.connection = connection
        self.machine = ""
        self.local = False
        """Whether it is known to run on the machine that the client calls."""
        self.is_first_release = False
        """Whether its machine is known to run release 0.1.0, which gives no notices."""
        self.epoch = 0
        """Counts disconnects. A lock is valid only in the epoch in which it was taken."""
        self.error: MQError | None = None
        """Why the session is over, once it is."""
        self._state = SessionState[_Step](name, exclusive_handle, notices=True)
        self._resends = 0
        self._pace = connection.pace
        self._wakeup = asyncio.Event()
        self._runner: asyncio.Task[None] | None = None
        self._begun = self._got_response = self._relayed = False
        self._failure: Exception | None = None
        """Why the last stream ended, until another has begun."""

    def submit(self, request: pb.SessionRequest, size: int = 0) -> Answer:
        """Queues a step that sends `size` bytes, and that should be answered at once."""
        deadline = self._full_time()
        return self._queue(request, deadline, deadline, size)

    def resume(
        self, session: str, commit: pb.SessionRequest, written: float, size: int = 0
    ) -> Answer:
        """As a first step: goes on with another driver's session, whose commit has no answer."""
        self._state.continue_from(session, commit)
        deadline = self._full_time() - (time.monotonic() - written)
        answer = self._queue(commit, deadline, deadline, size)
        for step in self._commits:
            step.written = written
        return answer

    def read(self, read: pb.Read, until: float | None, fail_fast: bool) -> Answer:
        """Queues a read that waits until a time. With `fail_fast`, it gives up soon after that."""
        if until is None:
            return self._queue(pb.SessionRequest(read=read), None, None)
        deadline = until + self.connection.lateness(fail_fast=False)
        due = until + self.connection.lateness(fail_fast and not self.is_first_release)
        return self._queue(pb.SessionRequest(read=read), deadline, due)

    def commit(self, **fields: Any) -> Answer:
        """Takes the fields of a `Commit`."""
        size = sum(
            sum(map(len, column))
            for send in fields.get("sends", ())
            for column in send["batch"].values()
        )
        return self.submit(pb.SessionRequest(commit=cast(pb.Commit, fields)), size)

    async def close(self) -> None:
        """Lets commits finish and ends reads. Locked messages go back, with no attempt counted."""
        self.error = self.error or closed()
        for step in [each for each in self._state.steps.values() if each.request.HasField("read")]:
            self._finish(step, closed())
        # `End` erases the stored outcomes, and a commit that is resent needs its own.
        if unanswered := [step.answer for step in self._commits]:
            await asyncio.wait(unanswered)
        if self._begun:
            with suppress(MQError, Disconnected):
                await self.submit(pb.SessionRequest(end=pb.End()))
                if self._runner:
                    await asyncio.wait([self._runner], timeout=1)
        self._fail(closed())

    @property
    def id(self) -> str:
        return self._state.begin.session

    @property
    def is_free(self) -> bool:
        """Whether another call may use it. A step that times out would fail that call too."""
        is_ending = self._runner and self._runner.cancelling()
        return not (self.error or self._state.steps or is_ending)

    @property
    def _commits(self) -> list[_Step]:
        return [step for step in self._state.steps.values() if step.is_commit]

    def _full_time(self) -> float:
        return self.connection.loop.time() + self.connection.timeout + self._pace.grace

    def _queue(
        self, request: pb.SessionRequest, deadline: float | None, due: float | None, size: int = 0
    ) -> Answer:
        """Queues a request. It times out at `due`, which a notice can extend to `deadline`."""
        answer: Answer = self.connection.loop.create_future()
        # Retrieve any exception, or asyncio would log it if the caller was cancelled.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self.error and not request.HasField("end"):
            answer.set_exception(MQError(self.error.status, self.error.message))
            return answer
        self._state.add(step := _Step(request, answer, deadline, size))
        self._set_timer(step, due)
        self._wakeup.set()
        if not self._runner:
            self._start()
        return answer

    def _start(self) -> None:
        self._runner = self.connection.loop.create_task(self._run())
        self._runner.add_done_callback(self._on_runner_done)

    def _on_runner_done(self, runner: asyncio.Task[None]) -> None:
        """`asyncio.run` cancels every task as it ends. Whoever still waits must get an answer."""
        if runner.cancelled() and runner is self._runner:
            self._runner = None
            if any(step.written and not step.answer.cancelled() for step in self._commits):
                self._on_disconnect()
                self._start()
            else:
                self._fail(closed())

    def _set_timer(self, step: _Step, due: float | None) -> None:
        if step.timer:
            step.timer.cancel()
        step.timer = None if due is None else Timer(self._pace, due, self._time_out)

    def _allow_full_time(self) -> None:
        for step in self._state.steps.values():
            self._set_timer(step, step.deadline)

    @property
    def _has_work(self) -> bool:
        # An exclusive handle is taken again at once, not at the next read.
        return bool(self._state.steps or (self._state.begin.exclusive_handle and not self.error))

    async def _run(self) -> None:
        retry, clock = RetryDeadline(self.connection), self.connection.loop.time
        try:
            while self._has_work:
                start, self._got_response = clock(), False
                self._failure = error = await self._run_stream()
                refusal = refusal_in(error)
                relayed = refusal and refusal.status is Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE
                if refusal and not (relayed and (self._begun or self._commits)):
                    # A commit that was passed on to another machine needs its answer from there.
                    raise refusal
                worked = self._begun and (self._got_response or clock() - start > _HEALTHY_SECONDS)
                if self._begun:
                    self._on_disconnect()
                if not worked:
                    await retry.after_failure(refusal or error)
                elif self._has_work:
                    retry.reset()
                    await retry.pause()
        except MQError as error:
            self._runner = None
            self._fail(error)
        self._runner = None

    async def _run_stream(self) -> Exception:
        """Runs one gRPC stream until it ends, and gives the reason."""
        stubs = self.connection.stubs
        call = stubs.Session(metadata=self.connection.metadata())
        writer = None
        try:
            async with self._pace.timeout(self.connection.timeout):
                await write(call, pb.SessionRequest(begin=self._state.begin))
                while (response := await read(call)) is not None and response.HasField("coming"):
                    self._relayed = True
                    self._allow_full_time()
            if response is not None:
                self.machine, self.local = response.machine, response.local
                self._begun, self._failure = True, None
                self.is_first_release = not response.notices
                if self.is_first_release:
                    self._allow_full_time()
                writer = asyncio.create_task(self._write(call))
                while (response := await read(call)) is not None:
                    self._on_response(response)
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            return error
        finally:
            call.cancel()
            if writer:
                writer.cancel()
        return ConnectionError("it stopped answering" if stubs.closed else "it ended the session")

    async def _write(
        self, call: "grpc.aio.StreamStreamCall[pb.SessionRequest, pb.SessionResponse]"
    ) -> None:
        while True:
            while not (step := self._state.next_to_write(time.monotonic())):
                self._wakeup.clear()
                await self._wakeup.wait()
            if step.size:
                self._pace.sending(step, step.size)
            if not await write(call, step.request):
                return

    def _on_response(self, response: pb.SessionResponse) -> None:
        if not (step := self._state.steps.get(response.number)):
            return
        if response.HasField("coming"):
            self._pace.receiving(step, response.coming)
            seconds = response.coming / limits.SLOWEST_BYTES_PER_SECOND
            self._set_timer(step, self._full_time() + seconds)
            return
        self._got_response, self._resends = True, 0
        if step.size or response.batch.bodies:
            self._pace.arrived(step.written, step.size)
        self._finish(step, self._state.result_of(step, response))
        if self._state.unsent:
            self._wakeup.set()

    def _on_disconnect(self) -> None:
        self._begun = False
        self.epoch += 1
        for step in self._state.disconnect():
            self._finish(step, Disconnected())
        self._pace.forget_rate()
        for step in self._state.unsent:
            self._pace.end(step)
        if not self._state.unsent:
            return
        self._resends += 1
        if self._resends <= _RESENDS:
            # The time so far may have gone on sending, so the wait to reconnect starts only now.
            for step in self._state.unsent:
                step.deadline = self._full_time()
            self._allow_full_time()
        elif self.connection.loop.time() > (self._state.unsent[0].deadline or 0):
            self._time_out()

    def _time_out(self) -> None:
        error = unreachable(self.connection.address, self._failure or TimeoutError())
        if self._relayed and not self._failure:
            error.message += (
                f" So may the machine of {self._state.begin.name}, which it was calling."
            )
        self.connection.replace_channel()
        self._pace.forget_rate()
        self._fail(error)

    def _fail(self, error: MQError) -> None:
        self.error, self._begun = self.error or error, False
        self.epoch += 1
        for step in list(self._state.steps.values()):
            own = MQError(error.status, error.message)
            self._finish(step, in_doubt(own) if step.is_commit and step.written else own)
        if self._runner:
            self._runner.cancel()

    def _finish(self, step: _Step, result: pb.SessionResponse | Exception) -> None:
        self._state.remove(step)
        self._set_timer(step, None)
        self._pace.end(step)
        if step.answer.cancelled():
            return
        if isinstance(result, Exception):
            step.answer.set_exception(result)
        else:
            step.answer.set_result(result)
