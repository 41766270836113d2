"""Both ends of a link: each message is stored or rejected once, however often it crosses."""

from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, filterfalse, groupby

from queuemanager.engine import deduplication, events, rights, transitions
from queuemanager.engine.admission import WayIn, admit, admit_copies, must_wait, room_by_quota
from queuemanager.engine.batches import MessageBatch, Outcome, in_batches
from queuemanager.engine.commands.missing import count_arrivals, remember_tally
from queuemanager.engine.commands.pieces import Whole
from queuemanager.engine.commands.publishing import NOBODY, copy_for, work_of_a_copy
from queuemanager.engine.state import Command, State
from queuemanager.engine.whole_transactions import next_messages
from queuemanager.storage.interface import LAST_ID, StoredMessages, Where
from waypost.model import limits, values
from waypost.model.callers import Caller, delegated_caller
from waypost.model.errors import AccessDenied, MQError, invalid
from waypost.model.grammar import parse_name
from waypost.model.names import Name, is_read_only
from waypost.model.rights import require_connect
from waypost.model.status import MessageClass, Status
from waypost.v1 import link_pb2 as pb
from waypost.wire.messages import unpack_system

_REASON = 4096


@dataclass
class Transmit(Command[StoredMessages | Whole]):
    """Gives a stream's next messages, and notes that they may cross, before they do."""

    stream: str
    count: int
    size: int
    """They take at most so many bytes, unless they are a single message or transaction."""
    largest: int
    """One that takes more than this is to cross in pieces."""

    def apply(self, state: State) -> StoredMessages | Whole:
        if not (stream := state.streams.get(self.stream)):
            return StoredMessages()
        usage = state.usage.of(stream.queue)
        count = min(self.count, self.size * usage.depth // max(usage.size, 1) + 1)
        if not (messages := next_messages(state, stream.queue, stream.sent, count)).ids:
            return messages
        if messages.size > self.size:
            messages = messages.first(_how_many_fit(messages, self.size))
        transitions.mark_sent(state, stream, messages.ids[-1])
        return Whole.of(messages) if messages.size > self.largest else messages


@dataclass
class FirstPosition(Command[int | None]):
    stream: str

    def apply(self, state: State) -> int | None:
        stream = state.streams.get(self.stream)
        return next(iter(state.store.find(stream.queue, Where(), 1)), None) if stream else None


@dataclass
class Confirm(Command[None]):
    """Applies the other machine's answer."""

    stream: str
    response: pb.ForwardResponse
    reconnected: bool = False
    """This answers a new call, which has ended the old one. So nothing beyond it has crossed."""

    def apply(self, state: State) -> None:
        if not (stream := state.streams.get(self.stream)):
            return
        position = min(self.response.mark, LAST_ID - 1)
        for why, run in groupby(self.response.rejections, lambda r: (r.message_class, r.reason)):
            ids = [each.position for each in run if each.position <= position]
            transitions.fail(state, stream.queue, ids, _outcome(*why))
        arrived = state.store.find(stream.queue, Where(before=position + 1), LAST_ID)
        transitions.confirm(state, stream, arrived)
        remember_tally(state, stream.destination, stream.priority, self.response.tally)
        if self.reconnected and (stream := state.streams.get(self.stream)):
            transitions.mark_sent(state, stream, position)


@dataclass
class FanOut(Command[bool]):
    """Gives a stream's next messages to some of its queues, and says if any still lack them."""

    stream: str
    members: Collection[Name] | None
    """None if its name has turned out to be a queue on this machine."""

    def apply(self, state: State) -> bool:
        if not (stream := state.streams.get(self.stream)):
            return False
        in_flight = state.store.find(stream.queue, Where(before=stream.sent + 1), LAST_ID)
        resuming = bool(in_flight and stream.fanned_out_to)
        count = len(in_flight) if resuming else limits.BATCH_COUNT // 8
        messages = next_messages(
            state, stream.queue, 0, count, stream.sent if resuming else LAST_ID - 1
        )
        batches, done = in_batches(messages, state.now), stream.fanned_out_to if resuming else ""
        members = sorted((m for m in self.members or () if m.key > done), key=lambda m: m.key)
        quick = max(limits.FAN_OUT_WORK // work_of_a_copy(len(batches), len(messages.ids)), 1)
        some = members[: min(quick, admit_copies(state, stream.queue, batches))] if members else []
        if unfinished := len(some) < len(members):
            transitions.mark_sent(state, stream, messages.ids[-1], some[-1].key)
        else:
            transitions.take_out(state, stream.queue, messages.ids)
        if self.members is None:
            transitions.deliver(state, stream.destination, batches, here=True)
        elif not members and not resuming:
            transitions.dead_letter(state, batches, NOBODY)
        for name in some:
            transitions.deliver(state, name, copy_for(name, batches, shared=len(members) > 1))
        return unfinished


@dataclass
class PauseLink(Command[None]):
    destination: Name
    paused: bool

    def apply(self, state: State) -> None:
        state.streams.pause(self.destination, self.paused)
        state.emit(events.LinksChanged())


@dataclass
class SetOffline(Command[None]):
    offline: bool

    def apply(self, state: State) -> None:
        state.settings.put("offline", int(self.offline))
        state.emit(events.LinksChanged())


@dataclass
class AcceptForwarded(Command[tuple[pb.ForwardResponse, MQError | None]]):
    """Deals with a frame up to the first message that has to wait, and says why it must."""

    key: str
    name: Name
    request: pb.ForwardRequest
    machine: Caller
    tally: str = ""
    """The key of its link's tally. A sender of the first release names no link."""

    def apply(self, state: State) -> tuple[pb.ForwardResponse, MQError | None]:
        request, queue = self.request, state.queues.find(self.name)
        position, expires, _, outcome = deduplication.recall(state, self.key)
        known = pb.ForwardResponse.FromString(outcome).rejections
        unheard = [each for each in known if each.position > request.settled]
        response = pb.ForwardResponse(mark=position, rejections=unheard)
        batches, refusal = _new_in(request, position, state.now)
        batches, admitted = [self._checked(state, batch) for batch in batches], []
        for batch, rejection in admit(state, WayIn.LINK, queue or self.name, batches):
            if rejection and rejection.temporary:
                refusal, response.needs = rejection.error, rejection.needs
                break
            if rejection:
                for each in batch.ids:
                    response.rejections.add(
                        position=each,
                        message_class=rejection.message_class,
                        reason=rejection.reason,
                    )
            else:
                admitted.append(batch)
            response.mark = batch.ids[-1]
        if queue:
            transitions.arrive(state, queue, admitted, sent_here=False)
            if (room := room_by_quota(state, queue)) is not None:
                response.room = max(room, 0)
        # Once the sender has dropped all that it sent, this is needed only while the queue exists.
        finished = 0 < position <= request.settled and not request.batch.bodies
        if response.mark != position or (finished and not expires):
            keep = limits.OUTCOME_SECONDS if finished else None
            kept = pb.ForwardResponse(mark=response.mark, rejections=response.rejections)
            outcome = kept.SerializeToString()
            deduplication.store(
                state, self.key, response.mark, outcome, keep, queue.id if queue else 0
            )
        if self.tally:
            moved_to = response.mark if response.mark != position else 0
            tally = count_arrivals(state, self.tally, self.name, request, admitted, moved_to)
            response.tally.MergeFrom(tally)
        return response, refusal

    def _checked(self, state: State, batch: MessageBatch) -> MessageBatch:
        """Puts in what the link itself shows of the sender, or says why it is not believed."""
        origin = state.directory.machine(batch.system.source_machine)
        try:
            if origin and not origin.retired and not self.machine.unchecked:
                self.machine.require_machine(origin.name)
            claimed = replace(batch.system.caller, origin=self.request.source)
            batch.system = batch.system.by(delegated_caller(self.machine, claimed))
            if state.identity.edge and batch.system.edge:
                # The hub checks this too, but an acknowledgement can come by way of any machine.
                security = rights.this_machine(state).security
                require_connect(batch.system.edge, state.identity.name, security)
        except AccessDenied as denial:
            batch.untrusted = denial.message
        with suppress(MQError):
            if not is_read_only(parse_name(batch.system.destination)):
                return batch
        # Such a destination would make an acknowledgement or a retry fail.
        return batch.with_system(destination=str(self.name))


@dataclass
class LacksRoom(Command[bool]):
    """Whether so many bytes that came over a link would have to wait."""

    name: Name
    size: int

    def apply(self, state: State) -> bool:
        queue = state.queues.find(self.name)
        return queue is not None and must_wait(state, queue, self.size)


def _outcome(message_class: int, reason: str) -> Outcome:
    try:
        return Outcome(MessageClass(message_class), reason[:_REASON])
    except ValueError:
        raise invalid(
            f"The other machine's rejection has the unknown class {message_class}."
        ) from None


def _how_many_fit(messages: StoredMessages, size: int) -> int:
    """At least one, and never part of a transaction."""

    def splits_transaction(end: int) -> bool:
        around = {
            unpack_system(each).transaction_id for each in messages.systems[end - 1 : end + 1]
        }
        return 0 < end < len(messages.ids) and len(around) == 1 and all(around)

    columns = messages.systems, messages.properties, messages.bodies
    totals = accumulate(sum(map(len, parts)) for parts in zip(*columns, strict=True))
    fitting = max(bisect_right(list(totals), size), 1)
    ends = chain(range(fitting, 0, -1), range(fitting + 1, len(messages.ids) + 1))
    return next(filterfalse(splits_transaction, ends))


def _new_in(
    request: pb.ForwardRequest, position: int, now: int
) -> tuple[list[MessageBatch], MQError | None]:
    """A frame's messages beyond a position, and a refusal if there are too many for one commit."""
    batch, total = request.batch, len(request.batch.bodies)
    columns = (batch.stamps, batch.properties, batch.numbers, batch.lookup_ids)
    if any(len(column) != total for column in (*columns, request.ages or batch.bodies)):
        raise invalid("A batch's columns differ in length.")
    start = bisect_right(batch.lookup_ids, position)
    part = slice(start, start + limits.FRAME_COUNT)
    systems, properties, bodies = batch.stamps[part], batch.properties[part], batch.bodies[part]
    numbers, ids = batch.numbers[part], batch.lookup_ids[part]
    if bodies and (
        max(*numbers, *ids) > LAST_ID or max(map(len, bodies)) > limits.BODY or ids != sorted(ids)
    ):
        raise invalid("A batch's numbers, positions or bodies are out of range.")
    for age in set(ages := request.ages[part] or [0.0] * len(ids)):
        values.argument("An age", values.seconds, age)
    messages = StoredMessages(ids, numbers, (), (), [1] * len(ids), systems, properties, bodies)
    too_many = MQError(Status.MQ_ERROR_INSUFFICIENT_RESOURCES, "The frame has too many messages.")
    return in_batches(messages, now, ages), too_many if total > part.stop else None
