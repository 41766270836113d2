"""Looking through a queue, one bounded step at a time."""

from dataclasses import dataclass
from typing import NamedTuple

from queuemanager.engine import filters, rights
from queuemanager.engine.state import Command, State
from queuemanager.storage.interface import LAST_ID, QueueRef, StoredMessages, Where
from waypost.model import limits
from waypost.model.callers import Caller
from waypost.model.names import Name
from waypost.model.scans import MessageFilter


class Scanned(NamedTuple):
    messages: StoredMessages
    states: list[str]
    causes: list[filters.Cause]
    looked_at: int
    position: int | None
    """None at the queue's end."""
    depth: int
    as_of: int


@dataclass
class Scan(Command[Scanned]):
    name: Name
    caller: Caller
    only: MessageFilter
    wanted: int
    """Stop at so many messages. With 0 they are only counted, so their bodies may be left out."""
    position: int
    backwards: bool
    again: bool = False

    def apply(self, state: State) -> Scanned:
        queue, only = state.queues.locate(self.name), self.only
        rights.require_reading(state, self.caller, queue, peek=True, again=self.again)
        where = Where("any", after=self.position)
        if self.backwards:
            where = Where("any", before=self.position or LAST_ID, backwards=True)
        is_a_page = self.wanted and only == MessageFilter()
        limit = self.wanted + 1 if is_a_page else limits.BATCH_COUNT
        ids = filters.candidates(state.store.find, queue, only, where, limit)
        read = state.store.read(queue, ids, bodies=bool(self.wanted or only.text_contains))
        found, looked_at = filters.matching(state, queue, only, read), len(read.ids)
        if len(found.ids) > self.wanted > 0:
            found = found.first(self.wanted)
            looked_at = read.ids.index(found.ids[-1]) + 1
        causes = {each: filters.cause_of(state, queue, each) for each in set(found.systems)}
        return Scanned(
            found,
            [_state_of(state, queue, each) for each in found.ids] if self.wanted else [],
            [causes[each] for each in found.systems],
            looked_at,
            None if looked_at == len(ids) < limit else read.ids[looked_at - 1],
            state.usage.of(queue).depth,
            state.sequences.next - 1,
        )


def _state_of(state: State, queue: QueueRef, lookup_id: int) -> str:
    if lookup_id in state.locks.on(queue):
        return "locked"
    return "delayed" if state.store.count_delayed(queue, [lookup_id]) else "ready"
