"""A session's numbered commits, and every change of its transaction's state."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from queuemanager.engine import deduplication, rights, transitions
from queuemanager.engine.batches import in_batches
from queuemanager.engine.commands.bulk import Mover
from queuemanager.engine.commands.publishing import (
    Publish,
    check_size,
    publish_each,
    publish_together,
)
from queuemanager.engine.sessions import Session, TransactionState
from queuemanager.engine.state import Command, State
from waypost.model import limits, values
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import parse_name
from waypost.model.names import Name
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import pack_refusal


@dataclass
class BeginTransaction(Command[pb.SessionResponse]):
    session: Session

    def apply(self, state: State) -> pb.SessionResponse:
        session = self.session
        _set_transaction(state, session, TransactionState.NONE)
        if state.transactions.get(session.owner, 0) >= limits.TRANSACTIONS_PER_CALLER:
            _set_transaction(state, session, TransactionState.REFUSED)
            return pb.SessionResponse(refusal=pack_refusal(_too_many(session)))
        _set_transaction(state, session, TransactionState.OPEN)
        first = state.message_numbers.reserve(limits.COMMIT_COUNT)
        state.changes.assign(vars(session), "first_number", first)
        return pb.SessionResponse(first_number=first)


@dataclass
class Commit(Command[pb.SessionResponse]):
    """Sends and settles messages, or gives the answer that this commit had before."""

    session: Session
    number: int
    request: pb.Commit
    sends: Sequence[Publish | MQError]
    """For each of the request's."""

    def apply(self, state: State) -> pb.SessionResponse:
        try:
            response = self._once(state)
        except MQError as error:
            response = pb.SessionResponse(refusal=pack_refusal(error))
        if self.request.finish or self.request.transaction:
            if response.HasField("refusal"):
                Abort(self.session).apply(state)
            _set_transaction(state, self.session, TransactionState.NONE)
        return response

    def if_not_written(self) -> Command[None] | None:
        return Abort(self.session) if self.request.finish or self.request.transaction else None

    def _once(self, state: State) -> pb.SessionResponse:
        number, request = self.number, self.request
        last, *_, stored = deduplication.recall(state, self.session.key)
        outcomes = {each.number: each for each in pb.Outcomes.FromString(stored).responses}
        if number in outcomes:
            return outcomes[number]
        if request.resent and last < request.answered:
            raise MQError(
                Status.MQ_ERROR_STALE_HANDLE,
                "The queue manager no longer knows this session, so the outcome is unknown.",
            )
        if number <= last:
            raise MQError(Status.MQ_ERROR_OPERATION_CANCELLED, "A later commit overtook this one.")
        unanswered = [each for each in outcomes.values() if each.number > request.answered]
        if len(unanswered) >= limits.UNANSWERED_COMMITS:
            raise invalid(
                f"Commit.answered is {request.answered}, and {len(unanswered)} later commits have "
                f"been answered. Set it to the number of the last one whose answer has been read."
            )
        try:
            if request.follows and not _accepted_whole(outcomes.get(request.follows)):
                raise MQError(Status.MQ_ERROR_OPERATION_CANCELLED, "An earlier send was refused.")
            response = pb.SessionResponse(number=number, sent=self._carry_out(state))
        except MQError as error:
            response = pb.SessionResponse(number=number, refusal=pack_refusal(error))
        stored = pb.Outcomes(responses=[*unanswered, response]).SerializeToString()
        deduplication.store(state, self.session.key, number, stored, limits.OUTCOME_SECONDS)
        return response

    def _carry_out(self, state: State) -> list[pb.Sent]:
        sends = [each for each in self.sends if isinstance(each, Publish)]
        check_size(sends)
        self._check_settlements(state)
        if not self.request.transaction:
            may_be_refused = any(each.target for each in self.request.settlements)
            with state.changes.atomic() if may_be_refused else nullcontext():
                self._settle(state)
            return [
                publish_each(state, each)
                if isinstance(each, Publish)
                else pb.Sent(refusal=pack_refusal(each))
                for each in self.sends
            ]
        if self.session.transaction is not TransactionState.OPEN:
            raise aborted()
        for each in self.sends:
            if isinstance(each, MQError):
                raise each
        with state.changes.atomic():
            self._settle(state)  # What it takes out makes room for what it puts in.
            return publish_together(state, sends, self.session.first_number)

    def _check_settlements(self, state: State) -> None:
        settlements, locked = self.request.settlements, self.session.locked
        ids = [each for settlement in settlements for each in settlement.lookup_ids]
        if len(wanted := set(ids)) < len(ids):
            raise invalid("A message is settled twice.")
        # To give back what has been taken back already is no fault, and must not undo the rest.
        for settlement in settlements:
            if settlement.unseen and settlement.verdict == pb.VERDICT_RELEASE:
                wanted.difference_update(settlement.lookup_ids)
        if sum(len(wanted & each) for each in locked.values()) < len(wanted):
            raise no_longer_locked()
        for queue in locked if ids else ():
            rights.require_reading(state, self.session.caller, queue, again=True)
        for settlement in settlements:
            values.argument("delay", values.seconds, settlement.delay)
            values.argument("duration", values.seconds, settlement.duration)
            if settlement.verdict not in pb.Verdict.values()[1:]:
                raise invalid("A settlement needs a verdict.")
            if (settlement.verdict == pb.VERDICT_MOVE) != bool(settlement.target):
                raise invalid("A settlement has a target if it is a move, and only then.")

    def _settle(self, state: State) -> None:
        session = self.session
        for settlement in self.request.settlements:
            ids = settlement.lookup_ids[:]
            if settlement.verdict == pb.VERDICT_ACK:
                transitions.acknowledge(state, session, ids)
            elif settlement.verdict == pb.VERDICT_REJECT:
                transitions.reject(state, session, ids)
            elif settlement.verdict == pb.VERDICT_EXTEND:
                transitions.extend(state, session, ids, settlement.duration)
            elif settlement.verdict == pb.VERDICT_MOVE:
                self._move(state, ids, parse_name(settlement.target))
            elif settlement.unseen:
                transitions.give_back(state, session, ids)
            else:
                transitions.release(state, session, ids, settlement.delay)
        if self.request.finish:
            transitions.give_back(state, session, _all_locked(session))

    def _move(self, state: State, ids: list[int], target: Name) -> None:
        if not state.queues.is_here(target):
            raise invalid(
                f"A move stays on one machine, and {quote(target)} is no queue of this one."
            )
        for each in ids:
            source = state.locks.holds[each].queue
            mover = Mover(state, self.session.caller, source, target, state.changes.audit)
            mover.admit(in_batches(state.store.read(source, [each]), state.now))
            transitions.move_locked(state, self.session, [each], mover.target)


@dataclass
class Abort(Command[None]):
    """Ends the session's transaction, and releases all that it has locked."""

    session: Session
    then: TransactionState = TransactionState.NONE
    write: bool = True

    def apply(self, state: State) -> None:
        if self.write:
            transitions.release(state, self.session, _all_locked(self.session))
        else:
            transitions.give_back(state, self.session, _all_locked(self.session), write=False)
        _set_transaction(state, self.session, self.then)

    def if_not_written(self) -> Command[None]:
        return replace(self, write=False)


@dataclass
class TimeOutTransaction(Abort):
    then: TransactionState = TransactionState.TIMED_OUT

    def apply(self, state: State) -> None:
        if self.session.transaction is TransactionState.OPEN:
            super().apply(state)


class Disconnect(Abort):
    """The connection has ended. The session may go on, on another."""

    def apply(self, state: State) -> None:
        super().apply(state)
        if queue := self.session.exclusive:
            state.changes.assign(state.exclusive, queue, state.exclusive[queue][1:] or None)


@dataclass
class EndSession(Command[pb.SessionResponse]):
    session: Session

    def apply(self, state: State) -> pb.SessionResponse:
        transitions.give_back(state, self.session, _all_locked(self.session))
        deduplication.forget(state, self.session.key)
        return pb.SessionResponse()


def check_transaction(session: Session) -> None:
    """Refuses a read for a transaction that is not open after all."""
    if session.transaction is TransactionState.REFUSED:
        raise _too_many(session)
    if session.transaction is TransactionState.TIMED_OUT:
        raise aborted()


def no_longer_locked() -> MQError:
    return MQError(
        Status.MQ_ERROR_TRANSACTION_SEQUENCE,
        "These messages are no longer locked: the connection was lost, or they were held for "
        "longer than their queue's ack_timeout or a transaction allows. They were taken back.",
    )


def aborted() -> MQError:
    return MQError(
        Status.MQ_ERROR_TRANSACTION_SEQUENCE,
        f"The transaction was aborted: its connection was lost, or it held messages for over "
        f"{limits.TRANSACTION_SECONDS} s or their queue's ack_timeout. Nothing in it took effect. "
        f"Run it again.",
    )


def _set_transaction(state: State, session: Session, new: TransactionState) -> None:
    if change := (new is TransactionState.OPEN) - (session.transaction is TransactionState.OPEN):
        count = state.transactions.get(session.owner, 0) + change
        state.changes.assign(state.transactions, session.owner, count or None)
    state.changes.assign(vars(session), "transaction", new)


def _too_many(session: Session) -> MQError:
    return MQError(
        Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
        f"{session.caller} has {limits.TRANSACTIONS_PER_CALLER:,} transactions open, which is the "
        f"limit. End some.",
    )


def _all_locked(session: Session) -> set[int]:
    return set().union(*session.locked.values())


def _accepted_whole(outcome: pb.SessionResponse | None) -> bool:
    return outcome is not None and not any(
        each.HasField("refusal") for each in [outcome, *outcome.sent]
    )
