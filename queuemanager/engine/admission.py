"""Whether a queue takes messages: rights, transaction mode, lifetime, quotas and disk space.

`admit` decides that for every way in. Only dead letters need no admission.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

from queuemanager.engine.batches import MessageBatch, Outcome
from queuemanager.engine.catalog import LocalQueue
from queuemanager.engine.state import State
from queuemanager.storage.interface import SMALLEST_SHARED_BODY, QueueRef
from waypost.model.callers import Caller, at_edge
from waypost.model.errors import AccessDenied, MQError
from waypost.model.limits import KIB
from waypost.model.names import JOURNAL, Name
from waypost.model.queues import PrivacyLevel, QueueInfo
from waypost.model.rights import Right
from waypost.model.status import MessageClass, Status
from waypost.serving import authorisation


class WayIn(Enum):
    SEND = auto()
    """From a client here. Every rule applies."""
    LINK = auto()
    """Likewise, but outgoing messages do not count, so two full machines can drain each other."""
    INTERNAL = auto()
    """A list's copy, a retry or an acknowledgement. Of the quotas, only its queue's applies."""
    MOVE = auto()
    """From another queue here. It is the mover who needs the right to send."""
    JOURNAL = auto()
    """A copy, which needs only room."""


@dataclass(frozen=True)
class Rejection(Outcome):
    status: Status = Status.MQ_ERROR_ACCESS_DENIED
    temporary: bool = False
    advice: str = ""
    needs: int = 0
    """The room that it lacks, if it is temporary."""

    @property
    def error(self) -> MQError:
        """For a caller who is there to be refused."""
        return MQError(self.status, f"{self.reason} {self.advice}".strip())


class Limit(NamedTuple):
    owner: str
    quota_kib: int | None
    """None for the disk."""
    left: int
    copies: int = 1
    """How many times each message counts against it."""
    advice: str = ""

    def rejection(self, size: int) -> Rejection:
        status = Status.MQ_ERROR_INSUFFICIENT_RESOURCES
        if self.quota_kib is None:
            status = Status.MQ_ERROR_MESSAGE_STORAGE_FAILED
            why = f"it has room for {max(self.left, 0):,} more bytes of messages, "
            why += f"and this needs {size:,}"
        else:
            whole = self.quota_kib * KIB
            why = f"its quota is {self.quota_kib} KiB ({whole:,} bytes), it held "
            why += f"{whole - self.left:,} bytes, and this needs {size * self.copies:,} more"
        reason = f"{self.owner[0].upper()}{self.owner[1:]} is full: {why}. {self.advice}"
        return Rejection(MessageClass.NACK_Q_EXCEED_QUOTA, reason, status, True, needs=size)


def admit(
    state: State,
    way: WayIn,
    to: LocalQueue | Name | None,
    batches: Sequence[MessageBatch],
    copies: int = 1,
    copies_in_queue: int = 1,
) -> Iterator[tuple[MessageBatch, Rejection | None]]:
    """Gives the messages in order, each batch with why it is not taken, if it is not.

    `to` is a queue, a name that has no queue, or None for the machine's outgoing queues or journal.
    Each batch that is admitted takes room from the next. A transaction is admitted whole.
    """
    if isinstance(to, Name):
        missing = state.queues.not_found(to)
        no_queue = Rejection(MessageClass.NACK_BAD_DST_Q, missing.message, missing.status)
        yield from ((batch, _distrust(batch) or no_queue) for batch in batches)
        return
    limits, senders = limits_on(state, way, to, copies, copies_in_queue, batches), {}
    room, taken = min((each.left // each.copies for each in limits), default=None), 0

    def rejection_of(batch: MessageBatch) -> Rejection | None:
        if not to or way is WayIn.JOURNAL or batch.untrusted:
            return _distrust(batch)
        if (sender := batch.system.caller) not in senders:
            senders[sender], lines = _verdict_on(
                _with_alias(state, sender), to, way is not WayIn.MOVE
            )
            for line in lines:
                state.changes.audit(line)
        return senders[sender] or (None if way is WayIn.MOVE else _reject_message(batch, to.info))

    units = _units(batches, way)
    while units:
        judged = [(batch, rejection_of(batch)) for batch in units.popleft()]
        size = sum([batch.size(state.now) for batch, rejection in judged if not rejection])
        if room is None or not size or taken + size <= room:
            taken += size
            yield from judged
        elif len(batch := judged[0][0]) > 1 and not _is_atomic(batch, way):
            sizes = accumulate(len(body) + batch.overhead(state.now) for body in batch.bodies)
            fitting = len(list(takewhile((room - taken).__ge__, sizes))) or 1
            units.extendleft([[batch[fitting:]], [batch[:fitting]]])
        else:
            full = _never_fits(limits, size) if way is WayIn.LINK else None
            limit = min(limits, key=lambda each: each.left // each.copies)
            full = full or limit._replace(left=limit.left - taken * limit.copies).rejection(size)
            yield from ((batch, rejection or full) for batch, rejection in judged)


def admit_copies(state: State, stream: QueueRef, batches: Sequence[MessageBatch]) -> int:
    """How many copies of a stream's messages the machine has room for. With none, it refuses.

    The stream's own size does not count, or one that filled the machine could never empty.
    """
    size, own = sum([batch.size(state.now) for batch in batches]), state.usage.of(stream).size
    copies = sys.maxsize
    for limit in limits_on(state, WayIn.SEND, None):
        if limit.quota_kib is not None:
            copies = (limit.left + own) // max(size, 1)
            if copies < 1 and state.usage.machine.size > own:
                raise limit.rejection(size).error
    return max(copies, 1)


def room_by_quota(state: State, queue: LocalQueue) -> int | None:
    """How many more bytes a link can bring, if a quota limits that."""
    if queue.info.quota_kib is None and state.quota_kib is None:
        return None
    return min(each.left for each in limits_on(state, WayIn.LINK, queue))


def must_wait(state: State, queue: LocalQueue, size: int) -> bool:
    limits = limits_on(state, WayIn.LINK, queue)
    return any(each.left < size for each in limits) and not _never_fits(limits, size)


def limits_on(
    state: State,
    way: WayIn,
    queue: LocalQueue | None,
    copies: int = 1,
    copies_in_queue: int = 1,
    batches: Sequence[MessageBatch] = (),
) -> list[Limit]:
    limits, usage, me = [], state.usage, state.identity.name
    if queue and way is WayIn.JOURNAL:
        if (quota := queue.info.journal_quota_kib) is not None:
            left = quota * KIB - usage.of(QueueRef(queue.id, JOURNAL)).size
            limits.append(Limit("its journal", quota, left))
    elif queue and (quota := queue.info.quota_kib) is not None:
        left = quota * KIB - usage.with_subqueues(queue.ref.id).size
        advice = "Receive from it, or raise its quota with `waypost queue set`."
        limits.append(Limit(f"queue {queue.info.path}", quota, left, copies_in_queue, advice))
    if way in (WayIn.INTERNAL, WayIn.MOVE):
        return limits
    if (quota := state.quota_kib) is not None:
        left = quota * KIB - usage.machine.size + (usage.outgoing.size if way is WayIn.LINK else 0)
        advice = "Drain its queues, journals and dead letters, or raise its --quota-kib."
        limits.append(Limit(f"machine {me}", quota, left, copies, advice))
    # On disk a body is stored once, so further copies take little.
    left = state.store.room()
    if copies > 1:
        each = sum(len(b) * (b.overhead(state.now) + SMALLEST_SHARED_BODY) for b in batches)
        left -= (copies - 1) * each
    advice = "Free some space, or drain its queues."
    return [*limits, Limit(f"the disk of machine {me}", None, left, 1, advice)]


def reject_sender(
    sender: Caller, queue: QueueInfo, audit: authorisation.Audit | None
) -> Rejection | None:
    """Why a queue takes nothing from this sender. With no `audit`, rights are not looked at."""
    try:
        if audit:
            authorisation.require(sender, Right.SEND, queue, audit=audit)
    except AccessDenied as denial:
        return Rejection(MessageClass.NACK_ACCESS_DENIED, denial.message)
    if queue.authenticate and not sender.user:
        return Rejection(
            MessageClass.NACK_BAD_SIGNATURE,
            f"Queue {queue.path} takes no messages from {sender}. Use a certificate or a token.",
        )
    if queue.privacy_level is (PrivacyLevel.NONE if sender.encrypted else PrivacyLevel.BODY):
        wanted = "no messages that came by TLS" if sender.encrypted else "only TLS on every hop"
        return Rejection(
            MessageClass.NACK_BAD_ENCRYPTION,
            f"Queue {queue.path} takes {wanted}, by its privacy_level, so it refuses {sender}.",
        )
    return None


def _with_alias(state: State, sender: Caller) -> Caller:
    is_own_user = state.identity.edge and not sender.origin
    return (
        replace(sender, alias=at_edge(sender.user, state.identity.name)) if is_own_user else sender
    )


@lru_cache(maxsize=256)
def _verdict_on(
    sender: Caller, queue: LocalQueue, needs_right: bool
) -> tuple[Rejection | None, list[dict[str, object]]]:
    """With its audit lines. It is remembered, since every send needs it."""
    lines: list[dict[str, object]] = []
    return reject_sender(sender, queue.info, lines.append if needs_right else None), lines


def expired_in_transit(batch: MessageBatch) -> Rejection:
    reason = f"It did not reach its queue within {batch.properties.time_in_transit:g} s."
    return Rejection(MessageClass.NACK_REACH_QUEUE_TIMEOUT, reason)


def _reject_message(batch: MessageBatch, queue: QueueInfo) -> Rejection | None:
    if queue.transactional and not batch.system.transaction_id:
        return Rejection(
            MessageClass.NACK_NOT_TRANSACTIONAL_MSG,
            f"{queue.path} is transactional, and takes only messages that are sent in a "
            f"transaction.",
            Status.MQ_ERROR_TRANSACTION_USAGE,
            advice="Use transaction=SINGLE or --transaction; in .NET, the type Single.",
        )
    if (lifetime := batch.properties.time_in_transit) is not None and batch.age > lifetime:
        return expired_in_transit(batch)
    return None


def _distrust(batch: MessageBatch) -> Rejection | None:
    return Rejection(MessageClass.NACK_ACCESS_DENIED, batch.untrusted) if batch.untrusted else None


def _never_fits(limits: list[Limit], size: int) -> Rejection | None:
    """What would not fit an empty queue must not hold up the messages behind it."""
    for owner, quota, *_ in limits:
        if quota is not None and size > quota * KIB:
            reason = f"It needs {size:,} bytes, and the whole quota of {owner} is {quota} KiB."
            return Rejection(MessageClass.NACK_Q_EXCEED_QUOTA, reason)
    return None


def _is_atomic(batch: MessageBatch, way: WayIn) -> bool:
    return bool(batch.system.transaction_id) and way in (WayIn.SEND, WayIn.LINK)


def _units(batches: Sequence[MessageBatch], way: WayIn) -> deque[list[MessageBatch]]:
    """What fits or does not fit together: a transaction's messages, or else one batch."""
    units: deque[list[MessageBatch]] = deque()
    for _, group in groupby(batches, lambda batch: batch.system.transaction_id):
        alike = list(group)
        units += [alike] if _is_atomic(alike[0], way) else [[batch] for batch in alike]
    return units
