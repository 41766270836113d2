"""Which messages are locked, and how to find those that are not. Locks are in memory only.

This only keeps the books. It is `lock`, in `transitions.py`, that locks a message for a reader.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial

from queuemanager.engine.changes import Changes
from queuemanager.engine.sessions import Session
from queuemanager.storage.interface import LAST_ID, QueueRef, Where
from waypost.model import limits
from waypost.model.messages import Seek, Selector, has_id, parse_message_id
from waypost.wire.messages import unpack_system

_HEAD = (Selector(), Selector(seek=Seek.FIRST))


# However many deadlines there are, a queue's locks are looked through no more often than this.
_MICROS_BETWEEN_LOOKS = 100_000


@dataclass(frozen=True, eq=False)
class Hold:
    """What the messages that one read locked have in common."""

    session: Session
    queue: QueueRef
    since: int
    until: int | None


@dataclass
class _QueueLocks:
    """Also lets a read start behind the locked messages, instead of stepping over each."""

    ids: set[int] = field(default_factory=set)
    gaps: list[tuple[int, int]] = field(default_factory=lambda: [(0, LAST_ID)])
    """In order. Each message that is not locked lies strictly between the ids of some pair."""
    reached: dict[Selector, int] = field(default_factory=dict)
    """How far reads by correlation id, or from the tail, have got since a message was ready."""
    holders: dict[object, Session] = field(default_factory=dict)
    look_at: int | None = None
    """When a lock may next have run out."""


class Locks:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._queues: dict[QueueRef, _QueueLocks] = {}
        self.holds: dict[int, Hold] = {}
        """By lookup id."""
        self.leased = Counter[tuple[str, str]]()
        """How many messages each caller has leased."""

    def holders(self, queue: QueueRef) -> Mapping[object, Session]:
        """A lease that has a request id is under that id's key."""
        return self._queues[queue].holders if queue in self._queues else {}

    def next_deadline(self, queue: QueueRef) -> int | None:
        return self._queues[queue].look_at if queue in self._queues else None

    def overdue(self, queue: QueueRef, now: int) -> dict[Session, list[int]]:
        """Up to a batch of the locks that have run out."""
        if (at := self.next_deadline(queue)) is None or at > now:
            return {}
        locks, found = self._queues[queue], defaultdict(list)
        deadlines = {each: until for each in locks.ids if (until := self.holds[each].until)}
        for each in sorted(i for i in deadlines if deadlines[i] <= now)[: limits.BATCH_COUNT]:
            found[self.holds[each].session].append(each)
        if not found:
            later = max(min(deadlines.values()), now + _MICROS_BETWEEN_LOOKS) if deadlines else None
            locks.look_at = later
        return found

    def extend(self, ids: Iterable[int], until: int | None) -> None:
        for each in ids:
            # After a rollback, the earlier deadline must be looked at in time again.
            self._changes.undo.append(partial(self._note_deadline, self.holds[each]))
            self._changes.assign(self.holds, each, hold := replace(self.holds[each], until=until))
            self._note_deadline(hold)

    def on(self, queue: QueueRef) -> Set[int]:
        return self._queues[queue].ids if queue in self._queues else frozenset()

    def unlocked(self, queue: QueueRef, where: Where, count: int) -> list[int]:
        locked, limit = self.on(queue), count
        while True:
            found = self._changes.store.find(queue, where, limit)
            free = [each for each in found if each not in locked] if locked else found
            if len(free) >= count or len(found) < limit:
                return free[:count]
            limit *= 4

    def select(self, queue: QueueRef, selector: Selector, count: int, now: int) -> list[int]:
        """The messages that a reader could have now: ready, not locked and not expired."""
        locks, alive = self._queues.get(queue) or _QueueLocks(), Where(alive_at=now)
        if selector in _HEAD:
            ids: list[int] = []
            for after, before in locks.gaps:
                where = alive._replace(after=max([after, *ids[-1:]]), before=before)
                ids += self.unlocked(queue, where, count - len(ids))
                if len(ids) == count:
                    break
            return ids
        if selector.id:
            _, number = parse_message_id(selector.id)
            ids = self.unlocked(queue, alive._replace(number=number), limits.BATCH_COUNT)
            found = self._changes.store.read(queue, ids, bodies=False)
            sources = (unpack_system(each).source_machine for each in found.systems)
            rows = zip(found.ids, sources, found.numbers, strict=True)
            return [at for at, source, number in rows if has_id(source, number, selector.id)][
                :count
            ]
        at = locks.reached.get(selector, selector.lookup_id)
        if selector.seek in (Seek.PREVIOUS, Seek.LAST):
            where = alive._replace(before=LAST_ID if at is None else at, backwards=True)
            return self.unlocked(queue, where, 1)
        if at is not None and selector == Selector(at):
            return self.unlocked(queue, alive._replace(after=at - 1, before=at + 1), 1)
        where = alive._replace(after=at or 0, correlation=selector.correlation)
        return self.unlocked(queue, where, count)

    def add(self, hold: Hold, selector: Selector, ids: list[int]) -> None:
        """Locks the first messages that `select` gave."""
        session, queue = hold.session, hold.queue
        self._lock(session, queue, dict.fromkeys(ids, hold))
        # After a rollback, messages may be back anywhere.
        self._changes.undo.append(partial(self.note_ready, queue, 1, LAST_ID - 1))
        self._changes.undo.append(partial(self._unlock, session, queue, set(ids)))
        locks, last = self._queues[queue], ids[-1]
        if selector in _HEAD:
            locks.gaps = [(max(after, last), end) for after, end in locks.gaps if end > last + 1]
        elif selector.lookup_id is None and len(locks.reached) < limits.BATCH_COUNT:
            locks.reached[selector] = last

    def remove(self, session: Session, queue: QueueRef, ids: set[int], ready: bool) -> None:
        holds = self._unlock(session, queue, ids)
        if ready:
            self.note_ready(queue, min(ids), max(ids))
        self._changes.undo.append(partial(self._lock, session, queue, holds))

    def note_ready(self, queue: QueueRef, lowest_id: int, highest_id: int) -> None:
        if not (locks := self._queues.get(queue)):
            return
        locks.reached.clear()
        if not any(after < lowest_id and highest_id < end for after, end in reversed(locks.gaps)):
            insort(locks.gaps, (lowest_id - 1, highest_id + 1))
        if len(locks.gaps) > limits.BATCH_COUNT:
            locks.gaps = [(locks.gaps[0][0], LAST_ID)]

    def _lock(self, session: Session, queue: QueueRef, holds: dict[int, Hold]) -> None:
        (locks := self._queues.setdefault(queue, _QueueLocks())).ids.update(holds)
        locks.holders[_key_of(session)] = session
        session.locked.setdefault(queue, set()).update(holds)
        self.holds.update(holds)
        for hold in set(holds.values()):
            self._note_deadline(hold)
        if session.lease:
            self.leased[session.owner] += len(holds)

    def _unlock(self, session: Session, queue: QueueRef, ids: set[int]) -> dict[int, Hold]:
        locks = self._queues[queue]
        session.locked[queue] -= ids
        if not session.locked[queue]:
            del session.locked[queue]
            locks.holders.pop(_key_of(session), None)
        locks.ids -= ids
        if not locks.ids:
            del self._queues[queue]
        if session.lease:
            self.leased[session.owner] -= len(ids)
            if not self.leased[session.owner]:
                del self.leased[session.owner]
        return {each: self.holds.pop(each) for each in ids}

    def _note_deadline(self, hold: Hold) -> None:
        if hold.until:
            locks = self._queues[hold.queue]
            locks.look_at = min(locks.look_at or hold.until, hold.until)


def _key_of(session: Session) -> object:
    return session.lease.request.key if session.lease and session.lease.request else session
