"""A client's sessions. Idle ones are kept for a while, since beginning one costs a round trip."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from waypost.client.connection import Connection
from waypost.client.session import Session

_IDLE_SESSIONS = 32
_IDLE_SECONDS = 5.0
_LOCAL_NAMES = 10_000
_ANY_LOCAL_QUEUE = ("", "")


class Sessions:
    """A pool of sessions. Each is an open gRPC stream, of which a caller may have only so many."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._idle: dict[Session, float] = {}
        """When each became idle, oldest first."""
        self._busy: set[Session] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._local: set[str] = set()
        """Queues that need no session of their own, since they are on the machine itself."""
        self._timer: asyncio.TimerHandle | None = None

    def take(self, name: str = "", exclusive_handle: str = "", new: bool = False) -> Session:
        self.connection.check_open()
        shared = name in self._local and not exclusive_handle
        purpose = _ANY_LOCAL_QUEUE if shared else (name, exclusive_handle)
        idle = (each for each in reversed(self._idle) if each.purpose == purpose and each.is_free)
        if not new and (session := next(idle, None)):
            del self._idle[session]
        else:
            session = Session(self.connection, *purpose)
        self._busy.add(session)
        return session

    def put_back(self, session: Session) -> None:
        if session not in self._busy:
            return
        self._busy.remove(session)
        name, exclusive_handle = session.purpose
        if session.error:
            return
        self._idle[session] = self.connection.loop.time()
        if session.local and name and not exclusive_handle:
            if len(self._local) >= _LOCAL_NAMES:
                self._local.clear()
            self._local.add(name)
            self._end([session])
        elif len(self._idle) > _IDLE_SESSIONS:
            self._end(self._spare()[:-_IDLE_SESSIONS])
        if len(self._idle) > (session.purpose == _ANY_LOCAL_QUEUE) and not self._timer:
            self._timer = self.connection.loop.call_later(_IDLE_SECONDS, self._end_unused)

    @contextmanager
    def borrow(self, name: str = "", new: bool = False) -> Iterator[Session]:
        session = self.take(name, new=new)
        try:
            yield session
        finally:
            self.put_back(session)

    def is_local(self, name: str) -> bool:
        return name in self._local

    async def end_idle(self, name: str, exclusive_handle: str) -> None:
        """Ends a closed queue's idle sessions. It waits only if the queue was exclusive."""
        self._end([each for each in self._idle if each.purpose == (name, exclusive_handle)])
        if exclusive_handle and self._closing:
            await asyncio.wait(self._closing)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        sessions = [*self._idle, *self._busy]
        await asyncio.gather(*(each.close() for each in sessions), *self._closing)

    def _spare(self) -> list[Session]:
        """Idle sessions that may be ended: not exclusive ones, nor the latest one for sending."""
        kept = [each for each in self._idle if each.purpose == _ANY_LOCAL_QUEUE][-1:]
        return [s for s in self._idle if s.error or not (s.purpose[1] or s in kept)]

    def _end_unused(self) -> None:
        loop = self.connection.loop
        self._end([s for s in self._spare() if loop.time() - self._idle[s] >= _IDLE_SECONDS])
        self._timer = loop.call_later(_IDLE_SECONDS, self._end_unused) if self._spare() else None

    def _end(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            del self._idle[session]
            self._closing.add(task := asyncio.create_task(session.close()))
            task.add_done_callback(self._closing.discard)
