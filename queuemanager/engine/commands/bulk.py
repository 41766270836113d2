"""Purges, deletes, moves, retries and compaction. Each command is one step of its job."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from queuemanager.engine import filters, rights, transitions
from queuemanager.engine.admission import WayIn, admit, reject_sender
from queuemanager.engine.batches import MessageBatch, Outcome, in_batches
from queuemanager.engine.catalog import unsupported
from queuemanager.engine.commands.publishing import transaction_id
from queuemanager.engine.notices import DAMAGED
from queuemanager.engine.state import Command, State
from queuemanager.engine.usage import DEAD_LETTERS, SYSTEM
from queuemanager.storage.interface import QueueRef, Where
from waypost.model import limits, values
from waypost.model.callers import Caller
from waypost.model.errors import invalid, quote
from waypost.model.grammar import parse_stored_name
from waypost.model.names import POISON, SYSTEM_PATHS, Name
from waypost.model.scans import MessageFilter
from waypost.model.status import MessageClass
from waypost.serving.authorisation import Audit

_PURGED = Outcome(MessageClass.NACK_Q_PURGED, "Its queue was purged.")
_UNSENT = Outcome(MessageClass.NACK_PURGED, "Its outgoing queue was purged before it was sent.")
_IN_DOUBT = Outcome(
    MessageClass.NACK_PURGED,
    "In doubt: its outgoing queue was purged after it was sent, and it may have arrived.",
)
_PURGE_HOLDS_TIMERS = 10 * 10**6


class Progress(NamedTuple):
    newest: int = 0
    """Messages that arrived after the job's first step have higher sequence numbers, and stay."""
    queue: int = 0
    """For a job with two queues: which one it is at."""
    after: int = 0
    count_so_far: int = 0
    done: bool = False


@dataclass
class Job(Command[Progress]):
    progress: Progress = field(default_factory=Progress, kw_only=True)

    def apply(self, state: State) -> Progress:
        first = not self.progress.newest
        return self._step(state, Progress(state.sequences.next - 1) if first else self.progress)

    @abstractmethod
    def _step(self, state: State, progress: Progress) -> Progress: ...

    def _require_receiving(self, state: State, caller: Caller, queue: QueueRef) -> None:
        rights.require_reading(state, caller, queue, again=bool(self.progress.newest))


@dataclass
class Purge(Job):
    """A locked message's fate is its receiver's to decide, so it is passed over."""

    name: Name
    caller: Caller
    handle: str = ""

    def _step(self, state: State, progress: Progress) -> Progress:
        self._require_receiving(state, self.caller, queue := state.queues.locate(self.name))
        rights.require_not_exclusive(state, self.name, queue, self.handle)
        where = Where("any", up_to_sequence=progress.newest)
        ids = state.locks.unlocked(queue, where, limits.BATCH_COUNT)
        # The end of a delay gives a message a new sequence number, and it would escape.
        state.changes.assign(state.purging, queue, state.now + _PURGE_HOLDS_TIMERS if ids else None)
        if not ids:
            state.set_timer(queue, state.now)
        count = progress.count_so_far + transitions.discard(state, queue, ids, _PURGED)
        return progress._replace(count_so_far=count, done=not ids)


@dataclass
class PurgeOutgoing(Job):
    destination: Name

    def _step(self, state: State, progress: Progress) -> Progress:
        for stream in state.streams.to(self.destination):
            where = Where(up_to_sequence=progress.newest)
            found = state.store.find(stream.queue, where, limits.BATCH_COUNT)
            if ids := state.store.read(stream.queue, found).ids:
                transitions.fail(
                    state, stream.queue, [i for i in ids if i <= stream.sent], _IN_DOUBT
                )
                transitions.fail(state, stream.queue, [i for i in ids if i > stream.sent], _UNSENT)
                return progress._replace(count_so_far=progress.count_so_far + len(ids))
        return progress._replace(done=True)


@dataclass
class _Filtered(Job):
    """Takes the messages that match a filter and are not locked."""

    caller: Caller
    only: MessageFilter

    takes_delayed_and_damaged: ClassVar[bool] = False

    def _reads(
        self, state: State, queue: QueueRef, progress: Progress
    ) -> Iterator[tuple[list[MessageBatch], int]]:
        """One step's messages, a read at a time, each with how far it got."""
        takes_all = self.takes_delayed_and_damaged
        where = Where("any" if takes_all else "ready", progress.after)
        where, find = where._replace(up_to_sequence=progress.newest), state.locks.unlocked
        depth, size = state.usage.of(queue)
        whole = not progress.after and depth <= limits.COMMIT_COUNT and size <= limits.COMMIT_BYTES
        while ids := filters.candidates(find, queue, self.only, where, limits.BATCH_COUNT):
            messages = state.store.read(queue, ids)
            where = where._replace(after=messages.ids[-1])
            batches = in_batches(filters.matching(state, queue, self.only, messages), state.now)
            yield (
                [b for b in batches if takes_all or b.system.reason != DAMAGED.reason],
                where.after,
            )
            if not whole:
                return


@dataclass
class Delete(_Filtered):
    """A purge of only some messages."""

    name: Name

    takes_delayed_and_damaged = True

    def _step(self, state: State, progress: Progress) -> Progress:
        self._require_receiving(state, self.caller, queue := state.queues.locate(self.name))
        rights.require_not_exclusive(state, self.name, queue)
        count, after = progress.count_so_far, 0
        for batches, after in self._reads(state, queue, progress):  # noqa: B007
            ids = [each for batch in batches for each in batch.ids]
            count += len(ids)
            while ids:
                del ids[: transitions.discard(state, queue, ids, _PURGED)]
        return progress._replace(after=after, count_so_far=count, done=not after)


class Mover:
    """Refuses a move that its target would not take."""

    def __init__(
        self, state: State, caller: Caller, source: QueueRef, name: Name, audit: Audit | None
    ) -> None:
        if name.suffix in SYSTEM_PATHS:
            raise unsupported(name, "takes no messages. Move them to a queue or a subqueue.")
        self.target = state.queues.locate(name)
        if source == self.target:
            raise invalid(f"The source and {quote(name)} are the same queue.")
        self._state, self._queue = state, state.queues.require(name)
        self._enters = source.id != self.target.id or source.part in SYSTEM_PATHS
        if self._enters and (rejection := reject_sender(caller, self._queue.info, audit)):
            raise rejection.error

    def admit(self, batches: list[MessageBatch]) -> None:
        for _, rejection in admit(self._state, WayIn.MOVE, self._queue, batches * self._enters):
            if rejection:
                raise rejection.error


@dataclass
class Move(_Filtered):
    source: Name
    target: Name

    def _step(self, state: State, progress: Progress) -> Progress:
        self._require_receiving(state, self.caller, source := state.queues.locate(self.source))
        rights.require_not_exclusive(state, self.source, source)
        audit = None if self.progress.newest else state.changes.audit
        mover = Mover(state, self.caller, source, self.target, audit)
        count, after = progress.count_so_far, 0
        for batches, after in self._reads(state, source, progress):  # noqa: B007
            mover.admit(batches)
            if ids := [each for batch in batches for each in batch.ids]:
                transitions.move_afresh(state, source, ids, mover.target)
                count += len(ids)
        return progress._replace(after=after, count_so_far=count, done=not after)


@dataclass
class Retry(_Filtered):
    """Sends dead letters again, or moves a queue's poison messages back. `to` redirects either."""

    name: Name | None
    """None for both dead-letter queues."""
    to: Name | None

    def _step(self, state: State, progress: Progress) -> Progress:
        queues = [state.queues.locate(self.name)] if self.name else DEAD_LETTERS
        if self.name and queues[0] not in DEAD_LETTERS:
            if queues[0].id == SYSTEM or queues[0].part not in ("", POISON):
                raise unsupported(
                    self.name, "is neither a dead-letter queue nor a ;poison subqueue."
                )
            names = replace(self.name, suffix=POISON), replace(self.name, suffix="")
            if not self.to:
                return Move(self.caller, self.only, *names, progress=self.progress).apply(state)
            queues = [state.queues.locate(names[0])]
            rights.require_not_exclusive(state, names[0], queues[0])
        self._require_receiving(state, self.caller, queue := queues[progress.queue])
        count, after = progress.count_so_far, 0
        for batches, after in self._reads(state, queue, progress):  # noqa: B007
            transitions.take_out(state, queue, [each for batch in batches for each in batch.ids])
            for batch in batches:
                self._resend(state, batch)
                count += len(batch)
        at = progress.queue + (not after)
        return Progress(progress.newest, at % len(queues), after, count, done=at == len(queues))

    def _resend(self, state: State, letters: MessageBatch) -> None:
        needs_transaction = letters.system.message_class is MessageClass.NACK_NOT_TRANSACTIONAL_MSG
        batch = replace(letters, age=0, notify=True).with_system(
            sent_time=values.from_micros(state.now),
            arrived_time=None,
            message_class=MessageClass.NORMAL,
            reason="",
        )
        queue = None
        if self.to:
            # Its acknowledgements would go in the caller's name, to a queue that another chose.
            # A poison message may have opted out of dead letters, and a wrong name would lose it.
            batch = batch.with_properties(admin_queue=None, acknowledge=None, dead_letter=True)
            batch.system = replace(batch.system, destination=str(self.to)).by(self.caller)
            queue = None if transitions.goes_out(state, self.to) else state.queues.require(self.to)
            is_ours = batch.system.source_machine == state.identity.guid
            if self.caller.encrypted and not queue and not is_ours:
                batch = _with_new_ids(state, batch)
        if queue and (rejection := reject_sender(self.caller, queue.info, state.changes.audit)):
            raise rejection.error
        batches = [batch]
        if not batch.system.transaction_id and (
            needs_transaction or (queue and queue.info.transactional)
        ):
            batch = batch.with_properties(priority=0, delay=None)
            first = state.message_numbers.take(len(batch))
            batches = [
                batch[at : at + 1].with_system(transaction_id=transaction_id(state, first + at))
                for at in range(len(batch))
            ]
        transitions.deliver(state, parse_stored_name(batch.system.destination), batches)


def _with_new_ids(state: State, batch: MessageBatch) -> MessageBatch:
    """With TLS, no machine is believed about a message whose id names another machine."""
    number, system = state.message_numbers.take(len(batch)), batch.system
    shift = number - batch.number if system.first_number_in_transaction else 0
    return replace(batch, number=number).with_system(
        source_machine=state.identity.guid,
        first_number_in_transaction=max(system.first_number_in_transaction + shift, 0),
        last_number_in_transaction=system.last_number_in_transaction + shift,
    )


@dataclass
class Compact(Command[int]):
    """Gives some free space back, and says how many bytes."""

    def apply(self, state: State) -> int:
        return state.store.compact()
