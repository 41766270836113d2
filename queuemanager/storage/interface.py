"""What the engine needs of a store. `tests/storage/test_contract.py` holds each store to this."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from waypost.model.limits import KIB

SMALLEST_SHARED_BODY = KIB // 4
"""Referring to a body costs more than a copy of one that is smaller than this."""
LAST_ID = 2**63 - 1


class QueueRef(NamedTuple):
    """Where messages lie: a queue, or a part of it such as its journal or a subqueue."""

    id: int
    part: str = ""


class Usage(NamedTuple):
    depth: int = 0
    size: int = 0


class NewMessages(NamedTuple):
    """Messages to add that differ only in their bodies, and in their numbers, which follow on."""

    number: int
    system: bytes
    properties: bytes
    bodies: Sequence[bytes]
    priority: int = 3
    correlation: str | None = None
    expires: int | None = None
    delayed_until: int | None = None
    notify: bool = False
    """Their sender asked for acknowledgements or a journal copy."""
    shared: bool = False
    """Other queues get the same bodies, under the same numbers."""
    attempts: int = 0


class StoredMessages(NamedTuple):
    """Messages as they are read, in columns."""

    ids: Sequence[int] = ()
    numbers: Sequence[int] = ()
    attempts: Sequence[int] = ()
    expires: Sequence[int | None] = ()
    notify: Sequence[int] = ()
    systems: Sequence[bytes] = ()
    properties: Sequence[bytes] = ()
    bodies: Sequence[bytes] = ()

    @property
    def size(self) -> int:
        return sum(sum(map(len, each)) for each in (self.systems, self.properties, self.bodies))

    def first(self, count: int) -> "StoredMessages":
        return StoredMessages._make(column[:count] for column in self)


class Added(NamedTuple):
    usage: Usage
    lowest_id: int
    highest_id: int


class Where(NamedTuple):
    """Which of a queue's messages to find. They come in order of id, unless a field says not."""

    state: Literal["ready", "delayed", "any"] = "ready"
    after: int = 0
    before: int = LAST_ID
    backwards: bool = False
    after_sequence: int | None = None
    up_to_sequence: int | None = None
    number: int | None = None
    """Only its low 31 bits count, since a short id has no more."""
    correlation: str | None = None
    alive_at: int | None = None
    expired_by: int | None = None
    """In order of expiry."""
    due_by: int | None = None
    """Those whose delay is over by then, in the order in which it ends."""


class WriteFailed(Exception):
    """Nothing since the last commit was stored. The text says why, for users."""


class DamagedMessages(Exception):
    """These messages fail their checksums. Where more than the body does, `systems` is empty."""

    def __init__(self, queue: QueueRef, messages: StoredMessages) -> None:
        self.queue, self.messages = queue, messages


class Store(Protocol):
    """Records and messages, changed in transactions. The first change after a commit begins one.

    Times are microseconds since 1970. A message's id is made from its priority and from the
    `sequence` that it was added under. Ids order a queue: the highest priority first, then by
    sequence, and delayed messages last. Clients see them as lookup ids, and links as positions.

    One thread uses a store at a time. Any method raises `CannotRun` once the store cannot be
    trusted, as when it is not known whether a commit took effect.
    """

    @property
    def in_transaction(self) -> bool: ...

    def savepoint(self) -> AbstractContextManager[None]:
        """Undoes the changes in its block, if that raises."""

    def commit(self) -> None:
        """Returns once the changes are durable. No other method waits for a write."""

    def rollback(self) -> None: ...

    def close(self) -> None: ...

    def get(self, kind: str, key: str) -> bytes | None: ...

    def put(self, kind: str, key: str, value: bytes | None) -> None:
        """None deletes the record."""

    def load(self, kind: str) -> list[tuple[str, bytes]]:
        """Every record of a kind, oldest first."""

    def scan(self, kind: str, after: str) -> list[tuple[str, bytes]]:
        """The next page of records, in order of key."""

    def add(self, queue: QueueRef, sequence: int, messages: Sequence[NewMessages]) -> Added:
        """Adds one or more messages, under sequence numbers from this one up."""

    def find(self, queue: QueueRef, where: Where, limit: int) -> list[int]:
        """Gives ids."""

    def read(
        self, queue: QueueRef, ids: Sequence[int], notifying: bool = False, bodies: bool = True
    ) -> StoredMessages:
        """Those that exist, in this order, up to a batch's size. Raises `DamagedMessages`.

        With `notifying` it gives only those that have `notify`. Without `bodies`, those are empty.
        """

    def read_body(self, queue: QueueRef, lookup_id: int, part: slice) -> bytes:
        """Some of a body, unchecked, without loading the rest. Empty if the message is gone."""

    def move(
        self, queue: QueueRef, ids: Sequence[int], to: QueueRef, sequence: int, delay: int | None
    ) -> Added:
        """Gives messages new ids, from this sequence number up. `delay` is when it ends."""

    def remove(self, queue: QueueRef, ids: Collection[int]) -> Usage:
        """Gives what those that existed took up."""

    def add_attempts(self, queue: QueueRef, ids: Collection[int], change: int) -> None:
        """A count never goes below 0."""

    def count_delayed(self, queue: QueueRef, among: Collection[int] | None = None) -> int:
        """Of all the queue's messages, or of these, which must exist."""

    def next_timer(self, queue: QueueRef, now: int) -> int | None:
        """The earliest end of a delay, or of a lifetime that has not ended yet."""

    def oldest(self, queue: QueueRef) -> int | None:
        """The id of the ready message with the lowest sequence number."""

    def room(self) -> int:
        """How many more bytes of messages fit."""

    def compact(self) -> int:
        """Gives a bounded part of the free space back, at the commit, and says how many bytes."""

    def backup(self, file: Path, progress: Callable[[float], bool]) -> None:
        """Writes what was committed as a `queues.db`, and gives up if `progress` answers False.

        This alone may run on one thread while another goes on using the store.
        """
