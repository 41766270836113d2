"""Runs the engine's commands, commits them in groups, and only then gives results and events.

Commands run on the event loop. Only the commit, which waits for the disk, runs on a thread.
Commands that come meanwhile wait, and form the next group. So the store has one user at a time, and
a stalled disk stops only what needs the disk.

For a crash between a commit and its reply, see `engine/deduplication.py`.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from queuemanager.engine import Command, Engine, WriteFailed, events
from queuemanager.engine.commands.timers import Tick
from queuemanager.engine.deduplication import ForgetOldOutcomes
from waypost.model import limits, values
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.serving.storage import CannotRun
from waypost.serving.tasks import Signal

log = logging.getLogger("waypost.queuemanager")

T = TypeVar("T")
E = TypeVar("E", bound=events.Event)

_SECONDS_IN_A_GROUP = 0.025
_SECONDS_AFTER_A_FAILURE = 5.0
_SECONDS_BETWEEN_CHECKS = 5.0


@dataclass(slots=True)
class _Job:
    command: Command[Any]
    future: "asyncio.Future[Any]"
    result: Any = None
    error: Exception | None = None
    alone: bool = False
    """Its group could not be written, so it is tried again in a commit of its own."""


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.on_commit: Callable[[float], None] = lambda seconds: None
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Job] = deque()
        self._uncommitted: list[_Job] = []
        self._scheduled = False
        self._committing: float | None = None
        """Since when a commit has been under way."""
        self._listeners: dict[type, list[Callable[[Any], object]]] = defaultdict(list)
        self._stopped: asyncio.Future[CannotRun | None] = self._loop.create_future()
        self._commits: SimpleQueue[bool] = SimpleQueue()
        self._thread = threading.Thread(target=self._keep_committing, name="commit")
        self._thread.start()

    def on(self, kind: type[E], listener: Callable[[E], object]) -> None:
        self._listeners[kind].append(listener)

    def run(self, command: Command[T]) -> "asyncio.Future[T]":
        """Commands run in the order given, even if their callers are cancelled."""
        self._waiting.append(job := self._job(command))
        self._schedule()
        return job.future

    def start(self, command: Command[Any]) -> None:
        """For a command whose result nobody waits for."""
        self.run(command).cancel()

    def close(self) -> None:
        """Lets a commit that is under way finish. Whatever else waits is never answered."""
        self._stop(None)
        self._commits.put(False)
        self._thread.join()

    async def watch(self) -> None:
        """Reports a stalled disk, and raises once the store can no longer be trusted."""
        while not (await asyncio.wait([self._stopped], timeout=_SECONDS_BETWEEN_CHECKS))[0]:
            if self._committing and (waited := time.perf_counter() - self._committing) > 1:
                log.warning(
                    "The disk or database has not finished a commit in %.0f s. Calls wait for it",
                    waited,
                )
        if reason := self._stopped.result():
            raise reason

    async def keep_time(self) -> None:
        timer_set = Signal()
        self.on(events.TimerSet, lambda _: timer_set.notify())
        while True:
            if (at := self.engine.next_timer) is None:
                await timer_set.wait()
            elif (wait := (at - values.now()) / 1e6) > 0:
                # Timers are set by the wall clock, which may be stepped meanwhile.
                await timer_set.wait(min(wait, 1))
            else:
                await self._run_in_background(Tick())

    async def forget_old_outcomes(self) -> None:
        while True:
            after: str | None = ""
            while after is not None:
                after = await self._run_in_background(ForgetOldOutcomes(after))
            await asyncio.sleep(limits.RECEIVE_OUTCOME_SECONDS)

    async def _run_in_background(self, command: Command[T]) -> T | None:
        """A full disk delays such work, and must not stop the machine."""
        try:
            return await self.run(command)
        except MQError as error:
            log.warning("%s", error)
            await asyncio.sleep(_SECONDS_AFTER_A_FAILURE)
            return None

    def _job(self, command: Command[Any]) -> _Job:
        return _Job(command, self._loop.create_future())

    def _schedule(self) -> None:
        if self._waiting and not self._scheduled and not self._committing:
            self._scheduled = True
            self._loop.call_soon(self._execute_waiting)

    def _execute_waiting(self) -> None:
        self._scheduled, end = False, time.perf_counter() + _SECONDS_IN_A_GROUP
        while self._waiting and not self._committing and not self._stopped.done():
            self._uncommitted.append(job := self._waiting.popleft())
            try:
                job.result, job.error = self.engine.execute(job.command, values.now()), None
            except (WriteFailed, CannotRun) as failure:
                self._recover(failure)
                continue
            except Exception as error:
                job.error = error
            last = job.alone or not self._waiting or time.perf_counter() > end
            if not self.engine.needs_commit:
                self._release()
            elif last:
                self._committing = time.perf_counter()
                self._commits.put(True)
            if last:
                return self._schedule()
        return None

    def _keep_committing(self) -> None:
        while self._commits.get():
            failure = None
            try:
                self.engine.commit()
            except Exception as error:
                failure = error
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._committed, failure)

    def _committed(self, failure: Exception | None) -> None:
        seconds, self._committing = time.perf_counter() - (self._committing or 0), None
        if self._stopped.done():
            return
        if failure:
            self._recover(failure)
        else:
            self.on_commit(seconds)
            self._release()
        self._schedule()

    def _release(self) -> None:
        jobs, self._uncommitted = self._uncommitted, []
        self._announce()
        for job in jobs:
            _answer(job)

    def _announce(self) -> None:
        try:
            for event in self.engine.take_events():
                for listener in self._listeners[type(event)]:
                    listener(event)
        except Exception as bug:
            log.exception("A listener failed")
            self._stop(CannotRun(repr(bug)))

    def _recover(self, failure: Exception) -> None:
        if not isinstance(failure, WriteFailed):
            # Nobody is answered. Only the next start knows whether the commit took effect.
            self._stop(failure if isinstance(failure, CannotRun) else CannotRun(repr(failure)))
            return
        self.engine.roll_back()
        self._announce()
        jobs, self._uncommitted = self._uncommitted, []
        # One command must not fail its neighbours: on a full disk, removals can still succeed.
        for job in reversed(jobs):
            if not job.alone:
                job.alone = True
                self._waiting.appendleft(job)
                continue
            job.error = MQError(Status.MQ_ERROR_MESSAGE_STORAGE_FAILED, str(failure))
            _answer(job)
            if instead := job.command.if_not_written():
                self._waiting.appendleft(fallback := self._job(instead))
                fallback.alone = True
                fallback.future.cancel()

    def _stop(self, reason: CannotRun | None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(reason)


def _answer(job: _Job) -> None:
    if job.future.cancelled():
        if job.error and not isinstance(job.error, MQError):
            log.error("%s failed", type(job.command).__name__, exc_info=job.error)
    elif job.error:
        job.future.set_exception(job.error)
    else:
        job.future.set_result(job.result)
