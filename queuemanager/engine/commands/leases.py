"""Leases: locks that belong to no connection, and are settled by token."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hmac import compare_digest
from typing import NamedTuple

from queuemanager.engine import rights, transitions
from queuemanager.engine.commands.publishing import Publish, check_size, publish_together
from queuemanager.engine.sessions import Session
from queuemanager.engine.state import Command, State
from queuemanager.storage.interface import QueueRef, StoredMessages
from waypost.model import limits
from waypost.model.callers import Caller
from waypost.model.errors import MQError, invalid
from waypost.model.status import Status
from waypost.wire.requests import RequestId


class Token(NamedTuple):
    secret: bytes
    lookup_id: int


@dataclass
class ResumeLease(Command[tuple[Session, StoredMessages] | None]):
    """For a retry: what its first try still holds, with the time starting again."""

    queue: QueueRef
    request: RequestId

    def apply(self, state: State) -> tuple[Session, StoredMessages] | None:
        if not (session := state.locks.holders(self.queue).get(self.request.key)):
            return None
        assert session.lease and session.lease.request
        self.request.unpack(session.lease.request.digest)
        rights.require_reading(state, session.caller, self.queue, again=True)
        ids, until = sorted(session.locked[self.queue]), state.now + session.lease.seconds * 1e6
        sooner = [each for each in ids if (state.locks.holds[each].until or 0) < until]
        transitions.extend(state, session, sooner)
        found = state.store.read(self.queue, ids)
        pairs = zip(found.ids, found.attempts, strict=True)
        return session, found._replace(attempts=[n - (i in session.counted) for i, n in pairs])


@dataclass
class CancelLease(Command[None]):
    """Puts back what a call took whose caller never saw it."""

    queue: QueueRef
    request: RequestId

    def apply(self, state: State) -> None:
        if session := state.locks.holders(self.queue).get(self.request.key):
            transitions.give_back(state, session, list(session.locked[self.queue]))


@dataclass
class CommitLeases(Command[int]):
    """Gives the number of the first message that it sends."""

    caller: Caller
    sends: Sequence[Publish]
    tokens: Mapping[str, Sequence[Token]]
    """Under `ack`, `release`, `reject` and `extend`."""
    delay: float = 0
    duration: float = 0
    first: int = 0
    """If its numbers were reserved."""

    def apply(self, state: State) -> int:
        count = sum(len(each.bodies) for each in self.sends)
        check_size(self.sends)
        # What it takes out makes room for what it puts in.
        for (verdict, session), ids in self._leased(state).items():
            if verdict == "ack":
                transitions.acknowledge(state, session, ids)
            elif verdict == "release":
                transitions.release(state, session, ids, self.delay)
            elif verdict == "reject":
                transitions.reject(state, session, ids)
            else:
                transitions.extend(state, session, ids, self.duration)
        first = self.first or state.message_numbers.take(count)
        publish_together(state, self.sends, first)
        return first

    def _leased(self, state: State) -> dict[tuple[str, Session], list[int]]:
        found, seen, queues = defaultdict(list), set(), set()
        owner = self.caller.user, self.caller.origin
        for verdict, tokens in self.tokens.items():
            for at, (secret, lookup_id) in enumerate(tokens):
                hold = state.locks.holds.get(lookup_id)
                lease = hold.session.lease if hold and hold.session.owner == owner else None
                if not (hold and lease and compare_digest(lease.secret, secret)):
                    raise _ended(f"{verdict}[{at}]")
                if lookup_id in seen:
                    raise invalid(f"The token in {verdict}[{at}] is given twice.")
                seen.add(lookup_id)
                queues.add(hold.queue)
                found[verdict, hold.session].append(lookup_id)
        for queue in queues:
            rights.require_reading(state, self.caller, queue, again=True)
        return found


@dataclass
class ReserveNumbers(Command[int]):
    """Gives the first of enough for any commit."""

    def apply(self, state: State) -> int:
        return state.message_numbers.take(limits.COMMIT_COUNT)


@dataclass
class DryRun(Command[None]):
    """Refuses as the command would, and undoes whatever it did."""

    command: Command[object]

    def apply(self, state: State) -> None:
        with suppress(_Undo), state.changes.atomic():
            self.command.apply(state)
            raise _Undo


class _Undo(Exception):
    pass


def _ended(where: str) -> MQError:
    return MQError(
        Status.MQ_ERROR_TRANSACTION_SEQUENCE,
        f"The lease in {where} has run out, been settled, or ended with a restart, or it is "
        f"another caller's. Nothing in this commit took effect.",
    )
