"""Replicates the store into a server's index, and applies the replication delay."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress

from directory import records
from directory.index import Change, Changes, Index
from directory.store import Entry, Store
from waypost.model import values
from waypost.model.backoff import Backoff
from waypost.model.cluster import ServerRecord
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.serving.storage import CannotRun
from waypost.serving.tasks import Signal

log = logging.getLogger("waypost.directory")

_PROBE = 1.0
_CATCH_UP = 2.0
_BACKLOG = 10_000
_LAST_KEY = "\U0010ffff"


class Subscription:
    """The changes that one subscriber has not read yet."""

    def __init__(self, fresh: bool, wanted: Callable[[Change], bool]) -> None:
        self.fresh = fresh
        self.overflowed = False
        self._wanted = wanted
        self._changes: deque[Change] = deque()
        self._arrived = Signal()

    def offer(self, changes: Iterable[Change]) -> None:
        self._changes.extend(filter(self._wanted, changes))
        if self._changes:
            self._arrived.notify()
        if len(self._changes) > _BACKLOG:
            self._changes.clear()
            self.overflowed = True

    def wake(self) -> None:
        self._arrived.notify()

    async def take(self, count: int, timeout: float | None) -> list[Change]:
        if not self._changes:
            await self._arrived.wait(timeout)
        return [self._changes.popleft() for _ in range(min(count, len(self._changes)))]


class Replica:
    """Keeps the index in sync with the store, and tells subscribers of each change."""

    def __init__(self, name: str, store: Store, index: Index) -> None:
        self.name = name
        self.index = index
        self.store_error: MQError | None = None
        self.resyncs = 0
        """Counts full comparisons with the store, each of which may have found data lost."""
        self.in_sync = False
        self.updated = Signal()
        self._store = store
        self._subscriptions: set[Subscription] = set()

    @property
    def settings(self) -> ServerRecord:
        value = self.index.get(records.server_key(self.name))
        return records.server(value) if value else ServerRecord(self.name)

    @contextmanager
    def subscribe(self, fresh: bool, wanted: Callable[[Change], bool]) -> Iterator[Subscription]:
        self._subscriptions.add(subscription := Subscription(fresh, wanted))
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)

    def require_store(self) -> None:
        if self.store_error:
            raise MQError(self.store_error.status, self.store_error.message)

    async def catch_up(self) -> None:
        """Returns once the index has everything that was committed before the call."""
        self.require_store()
        try:
            async with asyncio.timeout(_CATCH_UP):
                (head,) = await self._store.read(records.HEAD)
                await self._reach(head.revision)
        except TimeoutError:
            raise MQError(
                Status.MQ_ERROR_NO_DS,
                f"Directory server {self.name} is catching up with etcd. Try again shortly.",
            ) from None

    async def make_write_visible(self, revision: int, keys: Iterable[str]) -> None:
        """Read-your-writes: a write made through this server skips its replication delay."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP / 4):
                await self._reach(revision)
        # The write has succeeded, even if this server's disk is too full to index it.
        with suppress(MQError), self._updating() as changes:
            for key in filter(records.is_delayed, keys):
                self.index.flush_key(key, changes)

    async def follow(self) -> None:
        """Lists the store, then watches it. Listing again recovers from any break or restore."""
        # Writes are refused until the next listing, so no wait is long.
        backoff = Backoff(first=0.01, longest=_PROBE)
        while True:
            try:
                await self._list()
                backoff.reset()
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._watch())
                    group.create_task(self._probe())
            except* MQError as errors:
                error = errors.exceptions[0]
                assert isinstance(error, MQError)
                # A broken watch alone does not mean that the store is down. A failed listing does.
                if not self.in_sync:
                    if not self.store_error or self.store_error.status is not error.status:
                        log.warning("%s", error.message)
                    self.store_error = error
                self.in_sync = False
            await asyncio.sleep(backoff.next())

    async def flush_when_due(self) -> None:
        backoff = Backoff(longest=_PROBE)
        while True:
            settings, oldest = self.settings, self.index.oldest_pending()
            if oldest is None or settings.paused:
                await self.updated.wait()
            elif (wait := settings.delay - (values.now() - oldest) / 1e6) > 0 < settings.delay:
                await self.updated.wait(min(wait, _PROBE))
            else:
                try:
                    self._apply([])
                    backoff.reset()
                except MQError:
                    await asyncio.sleep(backoff.next())
                await asyncio.sleep(0)

    @property
    def _disk_full(self) -> bool:
        return (
            self.store_error is not None and self.store_error.status is Status.MQ_ERROR_DS_IS_FULL
        )

    async def _reach(self, revision: int) -> None:
        while not (self.in_sync and self.index.revision >= revision):
            await self.updated.wait()

    async def _list(self) -> None:
        after = ""
        async with aclosing(self._store.snapshot(records.RECORDS)) as pages:
            async for revision, page in pages:  # noqa: B007
                if self.store_error and not self._disk_full:
                    log.info("The store is back")
                    self.store_error = None
                if page:
                    self._apply(self.index.differences(page, after, page[-1].key))
                    after = page[-1].key
        self._apply(self.index.differences([], after, _LAST_KEY), revision)
        if self.store_error:
            log.info("The disk has room again")
        self.in_sync, self.store_error = True, None
        self.resyncs += 1
        for subscription in self._subscriptions:
            subscription.wake()

    async def _watch(self) -> None:
        async with aclosing(self._store.watch(records.RECORDS, self.index.revision)) as watch:
            async for entries in watch:
                self._apply(entries, entries[-1].revision)

    async def _probe(self) -> None:
        """Detects what a watch cannot: a store that is frozen, or was restored to an old state."""
        while True:
            await asyncio.sleep(_PROBE)
            known = self.index.get(records.HEAD)
            revision = self.index.revision
            try:
                (head,) = await self._store.read(records.HEAD)
            except MQError:
                self.in_sync = False
                raise
            if head.revision <= revision and head.value != known:
                raise MQError(Status.MQ_ERROR_NO_DS, "The store has gone back in time.")

    def _apply(self, entries: list[Entry], revision: int | None = None) -> None:
        for entry in entries:
            if entry.key == records.FORMAT and entry.value not in (None, records.VERSION):
                raise CannotRun(records.too_new(entry.value or b""))
        with self._updating() as changes:
            now = values.now()
            for entry in entries:
                self.index.add(entry, now, changes)
            if not (settings := self.settings).paused:
                # With no delay, nothing may stay pending, even if the clock stepped back.
                due = now - int(settings.delay * 1e6) if settings.delay else 2**62
                self.index.flush_due(due, changes)
            if revision is not None:
                self.index.advance(revision)

    @contextmanager
    def _updating(self) -> Iterator[Changes]:
        changes = Changes()
        with self.index.transaction():
            yield changes
        for subscription in self._subscriptions:
            subscription.offer(changes.latest if subscription.fresh else changes.visible)
        self.updated.notify()
