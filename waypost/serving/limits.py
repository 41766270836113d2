"""How much of a daemon one caller may take up."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from waypost.model.callers import Caller
from waypost.model.errors import MQError
from waypost.model.status import Status

_MIN_WAIT_SECONDS = 2.0


class OpenLimit:
    """How many of something each caller may have open at once."""

    def __init__(self, what: str, limit: int) -> None:
        self._what, self._limit = what, limit
        self._open: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def one(self, caller: Caller) -> Iterator[None]:
        key = caller.user, caller.origin
        if self._open[key] >= self._limit:
            raise MQError(
                Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
                f"{caller} has {self._limit:,} {self._what} open, which is the limit. End some.",
            )
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]


class UnreadBytes:
    """Backpressure: counts unread response bytes against a limit, and against its parent's."""

    def __init__(self, limit: int, parent: "UnreadBytes | None" = None) -> None:
        self._left = limit
        self._chain: list[UnreadBytes] = [parent] if parent else []
        self._taken: asyncio.Event = parent._taken if parent else asyncio.Event()

    @property
    def full(self) -> bool:
        return any(each._left <= 0 for each in (self, *self._chain))

    async def room(self, deadline: float | None = 0) -> None:
        """Waits for room until `deadline`, on the loop's clock, but for at least 2 seconds."""
        if not self.full:
            return
        if deadline is not None:
            deadline = max(deadline, asyncio.get_running_loop().time() + _MIN_WAIT_SECONDS)
        try:
            async with asyncio.timeout_at(deadline):
                while self.full:
                    self._taken.clear()
                    await self._taken.wait()
        except TimeoutError:
            where = "this connection" if self._left <= 0 else "this user's other connections"
            raise MQError(
                Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
                f"Too many earlier answers have not been read yet, on {where}. A receiver has "
                f"stalled, or its line is slow. Stop it, or try again later.",
            ) from None

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        for each in (self, *self._chain):
            each._left -= size
        try:
            yield
        finally:
            for each in (self, *self._chain):
                each._left += size
            self._taken.set()


class RateLimit:
    """A token bucket for each edge: it may use so much at once, and then so much a second."""

    def __init__(self, what: str, limit: tuple[int, float]) -> None:
        self._what, (self._most, self._rate) = what, limit
        self._full_at: dict[str, float] = {}

    def require(self, edge: str) -> None:
        if (wait := self._full_at.get(edge, 0) - self._most / self._rate - monotonic()) > 0:
            raise MQError(
                Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
                f"The edge {edge} has made as many {self._what} as it may for now. Try again in "
                f"{wait + 0.5:,.0f} s.",
            )

    def spend(self, edge: str, amount: int = 1) -> None:
        self.require(edge)
        self.charge(edge, amount)

    def charge(self, edge: str, amount: int) -> None:
        self._full_at[edge] = max(self._full_at.get(edge, 0), monotonic()) + amount / self._rate
