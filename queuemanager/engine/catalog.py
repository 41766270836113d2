"""This machine's queues, and which names mean them. It needs no help from the directory."""

import json
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from queuemanager.engine.changes import Changes, Table, to_json
from queuemanager.engine.identity import Identity
from queuemanager.engine.usage import SYSTEM
from queuemanager.storage.interface import QueueRef
from waypost.model import limits
from waypost.model.errors import MQError, quote
from waypost.model.names import (
    SYSTEM_PATHS,
    ConnectorName,
    DirectName,
    MachineName,
    Name,
    PathName,
    PrivateName,
    PublicName,
)
from waypost.model.queues import QueueInfo, QueueRecord
from waypost.model.status import Status
from waypost.model.values import DEFAULT_PORT, fold
from waypost.v1 import directory_pb2
from waypost.wire.codec import decode, encode

_INDEXED = "key", "origin", "number", "holder", "joins_multicast"


class LocalQueue(NamedTuple):
    id: int
    key: str
    """Its path after the machine's name, folded. A foreign queue's ends in `;` and its machine."""
    origin: str
    """A public queue's GUID. For a private one, `create/GUID` or `connector/GUID`."""
    number: int | None
    """For a private queue: the number in its format name."""
    holder: int | None
    """For a foreign queue: the connector queue that holds its messages."""
    packed: bytes

    @property
    def record(self) -> QueueRecord:
        return unpack_record(self.packed)

    @property
    def info(self) -> QueueInfo:
        return self.record.queue

    @property
    def joins_multicast(self) -> bool:
        """Whether it is private and has an address. Each start asks, and `info` would be slow."""
        record = directory_pb2.QueueRecord.FromString(self.packed)
        return bool(self.number and record.queue.multicast_address)

    @property
    def ref(self) -> QueueRef:
        return QueueRef(self.holder or self.id)


def pack_record(record: QueueRecord) -> bytes:
    return encode(record, directory_pb2.QueueRecord).SerializeToString()


@lru_cache(maxsize=4096)
def unpack_record(value: bytes) -> QueueRecord:
    return decode(directory_pb2.QueueRecord.FromString(value), QueueRecord)


def queue_table(changes: Changes) -> Table[LocalQueue]:
    def unpack(value: bytes) -> LocalQueue:
        *fields, packed = json.loads(value)
        return LocalQueue._make([*fields, bytes.fromhex(packed)])

    return Table(
        changes,
        "queue",
        lambda queue: to_json([*queue[:-1], queue.packed.hex()]),
        unpack,
        lambda queue: [(by, getattr(queue, by)) for by in _INDEXED],
    )


@lru_cache(maxsize=1024)
def _key_of(name: DirectName | PathName) -> str:
    return fold((name.path() if isinstance(name, DirectName) else name).local_part)


def is_system(name: Name) -> bool:
    return isinstance(name, MachineName) or (
        isinstance(name, PathName | DirectName) and not name.queue
    )


def is_public(name: Name) -> bool:
    return isinstance(name, PublicName) or (
        isinstance(name, PathName | DirectName) and bool(name.queue) and not name.private
    )


def unsupported(name: Name, why: str) -> MQError:
    return MQError(Status.MQ_ERROR_UNSUPPORTED_FORMATNAME_OPERATION, f"{quote(name)} {why}")


class Catalog:
    def __init__(self, changes: Changes, identity: Identity) -> None:
        self._identity = identity
        self.table = queue_table(changes)
        self.tombstones = Table(changes, "tombstone", bytes, bytes, limit=limits.REMEMBERED_NAMES)
        """Public queues deleted here, so that a restored directory cannot bring them back."""

    def by_id(self, queue: int) -> LocalQueue | None:
        return self.table.get(str(queue))

    def by_guid(self, guid: UUID) -> LocalQueue | None:
        return self.table.one("origin", str(guid))

    def in_order(self) -> list[LocalQueue]:
        return sorted(self.table.values(), key=lambda queue: queue.key)

    def private_multicast_addresses(self) -> dict[int, str]:
        """By each queue's number."""
        joined = self.table.find("joins_multicast", True)
        return {queue.number: queue.info.multicast_address for queue in joined if queue.number}

    def is_here(self, name: Name) -> bool:
        match name:
            case PublicName():
                return bool(self.by_guid(name.guid) or self.tombstones.get(str(name.guid)))
            case ConnectorName():
                return self.find(name) is not None
            case PrivateName() | MachineName():
                return name.machine == self._identity.guid
            case PathName():
                return self._identity.is_host(name.machine)
            case DirectName(protocol="OS", port=None) | DirectName(host="."):
                return self._identity.is_host(name.host)
            case DirectName():
                return self._identity.is_address(name.host, name.port or DEFAULT_PORT)
        return False

    def find(self, name: Name) -> LocalQueue | None:
        """The queue that a name means, given that it means one on this machine."""
        match name:
            case PublicName():
                return self.by_guid(name.guid)
            case ConnectorName():
                return self.table.one("origin", f"connector/{name.guid}")
            case PrivateName() if name.machine == self._identity.guid:
                return self.table.one("number", name.number)
            case DirectName() | PathName():
                return self.table.one("key", _key_of(name))
        return None

    def require(self, name: Name) -> LocalQueue:
        if not (queue := self.find(name)):
            raise self.not_found(name)
        return queue

    def locate(self, name: Name) -> QueueRef:
        """Where the messages behind a name lie, journals and subqueues included."""
        part = name.suffix if name.suffix in SYSTEM_PATHS else fold(name.suffix)
        if is_system(name):
            return QueueRef(SYSTEM, part)
        if (queue := self.require(name)).holder:
            raise MQError(
                Status.MQ_ERROR_UNSUPPORTED_FORMATNAME_OPERATION,
                f"{queue.info.path} is a foreign queue, and cannot be read. Its messages wait at "
                f"{ConnectorName(queue.info.machine)}.",
            )
        return QueueRef(queue.id, part)

    def not_found(self, name: Name) -> MQError:
        return MQError(
            Status.MQ_ERROR_QUEUE_NOT_FOUND,
            f"Machine {self._identity.name} has no queue {quote(name)}. "
            f"`waypost queue list` shows a machine's queues.",
        )
