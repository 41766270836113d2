"""Takes messages from this machine's clients, and gives each destination its copy."""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from queuemanager.engine import transitions
from queuemanager.engine.admission import WayIn, admit
from queuemanager.engine.batches import MessageBatch, Outcome, runs
from queuemanager.engine.catalog import LocalQueue
from queuemanager.engine.state import Command, State
from waypost.model import limits, values
from waypost.model.callers import Caller
from waypost.model.errors import MQError
from waypost.model.messages import Properties, SystemProperties, body_too_large, check_commit_size
from waypost.model.names import Name, fans_out
from waypost.model.status import MessageClass, Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import pack_refusal

NOBODY = Outcome(MessageClass.NACK_BAD_DST_Q, "No queue stood behind the name when it was sent.")
_UNCLAIMED = Outcome(
    MessageClass.NACK_RECEIVE_REJECTED,
    "Its receive was cancelled too late, and its queue did not take it back.",
)


@dataclass
class Publish(Command[int]):
    """Messages for one name, with all that may need the directory settled.

    As a command by itself, it gives the first one's number, and refuses unless that one is taken.
    """

    caller: Caller
    name: Name
    members: Mapping[Name, bool]
    """The queues behind the name. A refusal by one that was named outright fails the send."""
    bodies: Sequence[bytes]
    properties: Sequence[bytes]
    """One for each body, or none at all."""
    checked: Mapping[bytes, tuple[bytes, Properties] | MQError]
    """Each kind of properties as it is to be stored, or its refusal, which comes in its turn."""
    transactional: bool
    as_dead_letters: bool = False

    def apply(self, state: State) -> int:
        first = state.message_numbers.take(len(self.bodies))
        accepted, refusal = _publish(state, self, _Commit(state, [self], first), first)
        if refusal and not accepted:
            raise refusal
        return first


class _Commit:
    """What the sends that are stored together have in common."""

    def __init__(self, state: State, sends: Sequence[Publish], first: int) -> None:
        self.first, self.shares = first, Counter[Name]()
        self.first_for: dict[Name, int] = {}
        self.last_for: dict[Name, int] = {}
        for send in sends:
            self.first_for.setdefault(send.name, first)
            self.last_for[send.name] = (first := first + len(send.bodies)) - 1
        # Two names may share a queue, which must get all its messages together. So only a
        # transaction with one name can fan out in steps.
        self.in_steps = _in_steps(state, sends) and len(self.first_for) == 1


def check_size(sends: Sequence[Publish]) -> None:
    check_commit_size(
        sum(len(each.bodies) for each in sends),
        sum(sum(map(len, each.bodies)) + sum(map(len, each.properties)) for each in sends),
    )


def publish_each(state: State, send: Publish) -> pb.Sent:
    """Stores messages in order, up to the first that is refused."""
    first = state.message_numbers.take(len(send.bodies))
    accepted, refusal = _publish(state, send, _Commit(state, [send], first), first)
    return pb.Sent(
        accepted=accepted, first_number=first, refusal=pack_refusal(refusal) if refusal else None
    )


def publish_together(state: State, sends: Sequence[Publish], first: int) -> list[pb.Sent]:
    """Stores a transaction's messages, under numbers that were reserved earlier, or raises."""
    state.message_numbers.take(0)
    sent, number, commit = [], first, _Commit(state, sends, first)
    if not commit.in_steps and state.work_done > limits.TRANSACTION_FAN_OUT_WORK:
        raise MQError(
            Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
            "The transaction makes too many copies for one commit. Commit more often, or send to "
            "one name in each transaction.",
        )
    for send in sends:
        accepted, refusal = _publish(state, send, commit, number)
        if refusal:
            raise refusal
        sent.append(pb.Sent(accepted=accepted, first_number=number))
        number += accepted
    return sent


def transaction_id(state: State, number: int) -> str:
    """`number` is a message number that no other transaction has."""
    return str(uuid.uuid5(state.identity.guid, str(number)))


def work_of_a_copy(batches: int, messages: int) -> int:
    """In the units of `limits.FAN_OUT_WORK`."""
    return 10 + 5 * batches + 2 * messages


def _in_steps(state: State, sends: Sequence[Publish]) -> bool:
    """Whether these sends would make too many copies for one command."""
    for send in sends:
        if (copies := len(send.members)) > 1:
            batches = len(send.bodies) if len(send.checked) > 1 else 1
            state.work_done += copies * work_of_a_copy(batches, len(send.bodies))
    return state.work_done > limits.FAN_OUT_WORK


def copy_for(name: Name, batches: Sequence[MessageBatch], shared: bool) -> list[MessageBatch]:
    destination = str(name)
    return [
        batch
        if batch.system.destination == destination and not shared
        else replace(batch.with_system(destination=destination), shared=shared)
        for batch in batches
    ]


def _publish(
    state: State, send: Publish, commit: _Commit, first: int
) -> tuple[int, MQError | None]:
    """Gives how many it took, from the first, and why it did not take the next."""
    members = {send.name: True} if state.streams.to(send.name) else send.members
    if send.as_dead_letters:
        members = {}
    system = SystemProperties(
        source_machine=state.identity.guid,
        # Sizes are reckoned for the largest copy.
        destination=max(map(str, members), key=len, default=str(send.name)),
        sent_time=values.from_micros(state.now),
        transaction_id=transaction_id(state, commit.first) if send.transactional else "",
        first_number_in_transaction=commit.first_for[send.name] if send.transactional else 0,
        last_number_in_transaction=commit.last_for[send.name] if send.transactional else 0,
        sender=send.caller.user,
        sender_groups=send.caller.groups,
        encrypted=send.caller.encrypted,
        origin=send.caller.origin,
    )
    batches, refusal = _well_formed(send, system, first)
    try:
        _check_outgoing_queues(state, members)
        named = {
            name: state.queues.require(name)
            for name, outright in members.items()
            if outright and not transitions.goes_out(state, name)
        }
        batches, rejection = _admitted(state, list(named.values()), batches, len(members))
        if send.transactional:
            _check_shares(commit.shares, members, sum([batch.size(state.now) for batch in batches]))
    except MQError as error:
        return 0, error
    if (refusal := rejection or refusal) and (send.transactional or not batches):
        return 0, refusal
    if send.as_dead_letters:
        transitions.dead_letter(state, batches, _UNCLAIMED)
    elif commit.in_steps and fans_out(send.name):
        # Its link fans it out in steps, as it does after being offline.
        transitions.send_out(state, send.name, copy_for(send.name, batches, shared=False))
    elif not members:
        transitions.dead_letter(state, batches, NOBODY)
    else:
        for name in members:
            copy = copy_for(name, batches, shared=len(members) > 1)
            if name in named:
                transitions.arrive(state, named[name], copy, sent_here=True)
            else:
                transitions.deliver(state, name, copy)
    return sum(map(len, batches)), refusal


def _well_formed(
    send: Publish, system: SystemProperties, first: int
) -> tuple[list[MessageBatch], MQError | None]:
    """The messages up to the first malformed one, and what is wrong with that."""
    bodies, refusal = send.bodies, None
    if max(map(len, bodies), default=0) > limits.BODY:
        count = next(at for at, body in enumerate(bodies) if len(body) > limits.BODY)
        bodies, refusal = bodies[:count], body_too_large(len(bodies[count]))
    batches: list[MessageBatch] = []
    for given, part in runs(send.properties[: len(bodies)] or [b""] * len(bodies)):
        if isinstance(checked := send.checked[given], MQError):
            return batches, checked
        batches.append(MessageBatch(system, *checked, first + part.start, bodies[part]))
    return batches, refusal


def _admitted(
    state: State, queues: Sequence[LocalQueue], batches: list[MessageBatch], copies: int
) -> tuple[list[MessageBatch], MQError | None]:
    """The messages, from the first, that all of these queues and the machine take."""
    refusal, refs = None, [queue.ref for queue in queues]
    targets: Sequence[LocalQueue | None] = queues
    for queue in targets or [None]:
        # Two names may mean one queue, which then gets two copies.
        in_queue = refs.count(queue.ref) if queue else 1
        verdicts, batches = admit(state, WayIn.SEND, queue, batches, copies or 1, in_queue), []
        for batch, rejection in verdicts:
            if rejection:
                refusal = rejection.error
                break
            batches.append(batch)
    return batches, refusal


def _check_outgoing_queues(state: State, members: Mapping[Name, bool]) -> None:
    new = (
        name for name in members if not state.queues.is_here(name) and not state.streams.to(name)
    )
    if len(state.streams.all()) >= limits.OUTGOING_QUEUES and any(new):
        raise MQError(
            Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
            f"Messages wait for {limits.OUTGOING_QUEUES:,} destinations, which is the limit. "
            f"`waypost outgoing list` shows them.",
        )


def _check_shares(shares: Counter[Name], members: Mapping[Name, bool], size: int) -> None:
    """What a transaction holds for each destination must fit one frame of a link.

    System properties, and response queues spelled out, can make that more than the sender gave.
    """
    for name in members:
        shares[name] += size
        if shares[name] > limits.SHARE_BYTES:
            raise MQError(
                Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
                f"With their system properties, which name the sender's groups, the transaction's "
                f"messages for one queue pass {limits.SHARE_BYTES:,} bytes. Commit more often.",
            )
