"""Every write to the directory: read, decide, and commit only if nothing read has changed."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

from directory import outcomes, records
from directory.replica import Replica
from directory.store import Store
from waypost.model import limits
from waypost.model.backoff import Backoff
from waypost.model.errors import DirectoryUnavailable, MQError, in_doubt
from waypost.model.status import Status
from waypost.serving.limits import RateLimit
from waypost.wire.requests import RequestId

T = TypeVar("T")

_TIMEOUT = 2.0
# Its keys, and its outcome.
_BYTES_FOR_A_WRITE = 512
_LATE = "The write ran out of time: etcd was slow, or other writes kept coming first."


class WriteAttempt:
    """One try at a write. It reads from the store, since the index may be stale."""

    def __init__(self, store: Store, request: RequestId | None) -> None:
        self._outcome = [outcomes.key(request)] if request else []
        self.expect: dict[str, int] = {}
        self.changes: dict[str, bytes | None] = {}
        self._store = store

    async def read(self, *keys: str) -> list[bytes | None]:
        version, *entries = await self._store.read(records.FORMAT, *keys, *self._outcome)
        if self._outcome and entries[-1].value:
            # `Outcomes.once` catches this, and answers with the stored outcome.
            raise MQError(Status.MQ_ERROR_OPERATION_CANCELLED, "Another try of it came first.")
        if version.value not in (None, records.VERSION):
            raise MQError(Status.MQ_ERROR_DS_ERROR, records.too_new(version.value or b""))
        for entry in (version, *entries):
            self.expect.setdefault(entry.key, entry.revision)
        return [entry.value for entry in entries[: len(keys)]]

    async def read_for_write(self, *keys: str) -> list[bytes | None]:
        """Reads, and refuses if the directory is read-only."""
        read_only, *found = await self.read(records.READ_ONLY, *keys)
        if read_only:
            raise MQError(
                Status.MQ_ERROR_WRITE_NOT_ALLOWED,
                "The directory is read-only. `waypost directory read-only off` ends that.",
            )
        return found

    def put(self, key: str, value: records.Record | uuid.UUID | bytes) -> None:
        if isinstance(value, uuid.UUID):
            value = str(value).encode()
        self.changes[key] = value if isinstance(value, bytes) else records.pack(value)

    def delete(self, key: str) -> None:
        self.changes[key] = None


class Writer:
    """Runs writes as compare-and-swap transactions, and retries them on conflict."""

    def __init__(self, store: Store, replica: Replica) -> None:
        self._store = store
        self._replica = replica
        self._rate_limit = RateLimit("changes to the directory", limits.EDGE_DIRECTORY_BYTES)

    async def write(
        self,
        decide: Callable[[WriteAttempt], Awaitable[T]],
        request: RequestId | None = None,
        visible: bool = True,
        edge: str = "",
    ) -> T:
        """Runs `decide` until its changes commit, together with the request's outcome.

        With no request, `decide` must recognise its own earlier success. `edge` is the edge that
        asks, if it is one, and has only so much to spend.
        """
        self._replica.require_store()
        written: set[str] = set()
        backoff = Backoff(first=0.002, longest=0.01)
        try:
            async with asyncio.timeout(_TIMEOUT):
                while True:
                    attempt = WriteAttempt(self._store, request)
                    result = await decide(attempt)
                    if not attempt.changes:
                        revision = max(attempt.expect.values(), default=0)
                        break
                    if edge and not written:
                        size = sum(len(value or b"") for value in attempt.changes.values())
                        self._rate_limit.spend(edge, size + _BYTES_FOR_A_WRITE)
                    written.update(attempt.changes)
                    if records.FORMAT not in attempt.expect:
                        await attempt.read()
                    if not attempt.expect[records.FORMAT]:
                        attempt.put(records.FORMAT, records.VERSION)
                    if request:
                        attempt.put(outcomes.key(request), outcomes.pack(request, result))
                    attempt.put(records.HEAD, uuid.uuid4())
                    if revision := await self._store.commit(attempt.expect, attempt.changes) or 0:
                        break
                    await asyncio.sleep(backoff.next())
        except (TimeoutError, DirectoryUnavailable) as error:
            refusal = error if isinstance(error, MQError) else MQError(Status.MQ_ERROR_NO_DS, _LATE)
            raise (in_doubt(refusal) if written else refusal) from None
        await self._replica.make_write_visible(revision, written if visible else ())
        return result
