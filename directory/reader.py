"""Serves lookups and watches of queues from the server's index."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from directory import records
from directory.index import Change
from directory.replica import Replica
from waypost.model import limits, values
from waypost.model.callers import Caller
from waypost.model.cluster import Machine, find_machine
from waypost.model.errors import MQError, quote
from waypost.model.names import LabelName, Name, PathName, PublicName
from waypost.model.query import Query
from waypost.model.queues import QueueRecord
from waypost.model.rights import Right, Security, queue_rights
from waypost.model.status import Status
from waypost.serving import authorisation
from waypost.v1 import directory_pb2, queues_pb2, security_pb2
from waypost.wire.codec import decode
from waypost.wire.pages import pages

_HEARTBEAT = 0.5
_RECHECK_TIMEOUT = 0.5
# How many of the queues that share a label a refusal names.
_MAX_NAMED = 3


class Reader:
    """The directory's read path."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._index = replica.index

    async def pin(self, fresh: bool) -> int:
        """Gives the index's revision. A lookup pinned to it leaves out queues created later."""
        if fresh or not self._index.revision:
            await self._replica.catch_up()
        return self._index.revision

    async def lookup(
        self, query: Query, pin: int | None, after: str = "", caller: Caller | None = None
    ) -> AsyncIterator[tuple[list[queues_pb2.Queue], bool]]:
        """Pages of the matching queues that the caller may see, each with whether it is last."""
        found = self._index.matching(query, pin, after)
        page = next(found, [])
        while True:
            following = next(found, [])
            yield [queue for value in page if (queue := _redacted(caller, value))], not following
            if not (page := following):
                return
            await asyncio.sleep(0)

    async def watch(
        self, query: Query, caller: Caller
    ) -> AsyncIterator[queues_pb2.WatchQueuesResponse]:
        def matches(value: bytes | None) -> bool:
            record = records.queue(value) if value else None
            if record is None or record.deleted or not query.matches(record.queue):
                return False
            return authorisation.may(caller, Right.GET_PROPERTIES, record.queue)

        def wanted(change: Change) -> bool:
            is_queue = change.key.startswith(records.QUEUES)
            return is_queue and (matches(change.new) or matches(change.old))

        await self.pin(query.fresh)
        with self._replica.subscribe(query.fresh, wanted) as subscription:
            async for page, last in self.lookup(query, None, caller=caller):
                yield queues_pb2.WatchQueuesResponse(queues=page, current=last)
            while not subscription.overflowed:
                queues, gone = [], []
                # Read the index again: a page sent above may be newer than the queued change.
                for key in dict.fromkeys(
                    c.key for c in await subscription.take(limits.PAGE, _HEARTBEAT)
                ):
                    value = self._index.get(key, query.fresh)
                    if value and matches(value) and (queue := _redacted(caller, value)):
                        queues.append(queue)
                    else:
                        gone.append(key.removeprefix(records.QUEUES))
                for at, page in enumerate(list(pages(queues)) or [[]]):
                    yield queues_pb2.WatchQueuesResponse(queues=page, gone=() if at else gone)
        raise MQError(Status.MQ_ERROR_STALE_HANDLE, "The watch fell behind. Start it again.")

    def machines(self) -> list[Machine]:
        return [records.machine(value) for value in self._index.under(records.MACHINES)]

    def is_edge(self, machine: object) -> bool:
        """Whether the machine with this GUID is an edge."""
        value = self._index.get(f"{records.MACHINES}{machine}")
        return bool(value and records.machine(value).edge)

    async def find(self, name: Name, fresh: bool, caller: Caller) -> QueueRecord:
        await self.pin(fresh)
        found = self._find(name, fresh, caller)
        if not found and not fresh:
            # Another server may have just created it, so catch up with the store and look again.
            with suppress(MQError, TimeoutError):
                async with asyncio.timeout(_RECHECK_TIMEOUT):
                    await self._replica.catch_up()
            found = self._find(name, fresh, caller)
        if len(found) > 1:
            paths = ", ".join(sorted(record.queue.path for record in found))
            raise MQError(
                Status.MQ_ERROR_ILLEGAL_QUEUE_PATHNAME,
                f"{quote(name)} fits several queues, among them {paths}. Name one by its path.",
            )
        if not found:
            raise self._not_found(name, fresh)
        return found[0]

    def _find(self, name: Name, fresh: bool, caller: Caller) -> list[QueueRecord]:
        found: list[bytes | None] = []
        match name:
            case PublicName(suffix=""):
                found = [self._index.get(f"{records.QUEUES}{name.guid}", fresh)]
            case LabelName():
                query = replace(Query.of({"label": name.label}), fresh=fresh)
                labelled = chain.from_iterable(self._index.matching(query, None))
                found = self._meant_by_label((v for v in labelled if _redacted(caller, v)), caller)
            case PathName(private=False, suffix=""):
                if host := find_machine(self.machines(), name.machine):
                    found = [self._index.at_path(host.guid, name.queue, fresh)]
            case _:
                raise MQError(
                    Status.MQ_ERROR_UNSUPPORTED_FORMATNAME_OPERATION,
                    f"The directory knows public queues only, and {quote(name)} is not one.",
                )
        decoded = [records.queue(value) for value in found if value]
        return [record for record in decoded if not record.deleted]

    def _meant_by_label(self, labelled: Iterable[bytes], caller: Caller) -> list[bytes | None]:
        """An edge's queue counts only on that edge, and only if none elsewhere has the label."""
        trusted: list[bytes | None] = []
        own: list[bytes | None] = []
        for value in labelled:
            queue = directory_pb2.QueueRecord.FromString(value).queue
            if not self.is_edge(queue.machine):
                trusted.append(value)
            elif queue.path.partition("\\")[0].lower() == caller.edge:
                own.append(value)
            if len(trusted) == _MAX_NAMED:
                break
        return trusted or own[:_MAX_NAMED]

    def _not_found(self, name: Name, fresh: bool) -> MQError:
        message = f"The directory has no queue {quote(name)}."
        if isinstance(name, PathName) and not find_machine(self.machines(), name.machine):
            message += f" No machine {quote(name.machine)} is registered."
        elif lag := "" if fresh else self._lag():
            message += f" Replication may be behind: {lag}. A fresh read sees through any delay."
        else:
            message += " `waypost lookup` lists the public queues."
        if isinstance(name, LabelName):
            message += " A label finds an edge's queue only on that edge."
        return MQError(Status.MQ_ERROR_QUEUE_NOT_FOUND, message)

    def _lag(self) -> str:
        settings, oldest = self._replica.settings, self._index.oldest_pending()
        facts = []
        if settings.paused or settings.delay:
            facts.append("is paused" if settings.paused else f"has a delay of {settings.delay:g} s")
        if oldest is not None:
            age = (values.now() - oldest) / 1e6
            facts.append(
                f"holds {self._index.pending_count()} change(s), the oldest for {age:.1f} s"
            )
        if self._replica.store_error:
            facts.append("has lost etcd")
        return f"directory server {self._replica.name} {' and '.join(facts)}" if facts else ""


def _redacted(caller: Caller | None, value: bytes) -> queues_pb2.Queue | None:
    """A stored queue without the parts that the caller may not read, or None if that is all."""
    record = directory_pb2.QueueRecord.FromString(value)
    message, record.queue.version = record.queue, record.version
    if caller is None:
        return message
    rights = _rights(message.security.SerializeToString(), caller)
    if not rights & Right.GET_PERMISSIONS:
        message.ClearField("security")
    return message if rights & Right.GET_PROPERTIES else None


@lru_cache(maxsize=1024)
def _rights(security: bytes, caller: Caller) -> int:
    return queue_rights(decode(security_pb2.Security.FromString(security), Security), False, caller)
