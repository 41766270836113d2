"""Finding the messages that match a filter, for a scan and for the jobs that mend them."""

from collections.abc import Callable
from itertools import compress
from typing import NamedTuple
from uuid import UUID

from queuemanager.engine.state import State
from queuemanager.storage.interface import LAST_ID, QueueRef, StoredMessages, Where
from waypost.model.messages import has_id, parse_message_id
from waypost.model.names import POISON
from waypost.model.scans import MessageFilter, group_key, has_text
from waypost.model.short_ids import shortened
from waypost.model.status import MessageClass
from waypost.model.values import fold
from waypost.v1 import messaging_pb2 as pb

_POISONED = "Its receivers failed on it until it had no attempts left."

Find = Callable[[QueueRef, Where, int], list[int]]


class Cause(NamedTuple):
    """What the messages of a group have in common."""

    message_class: int
    reason: str
    destination: str


def cause_of(state: State, queue: QueueRef, system: bytes) -> Cause:
    """A queue's poison messages are one group, by whatever names they were sent to it."""
    if queue.part == POISON and (local := state.queues.by_id(queue.id)):
        return Cause(MessageClass.NORMAL, _POISONED, local.info.format_name)
    stamp = pb.Stamp.FromString(system)
    return Cause(stamp.message_class, stamp.reason, stamp.destination)


def candidates(
    find: Find, queue: QueueRef, only: MessageFilter, where: Where, limit: int
) -> list[int]:
    """The next ids that the store's indexes cannot rule out."""
    where = where._replace(
        number=None if only.id is None else parse_message_id(only.id)[1],
        correlation=only.correlation_id and shortened(only.correlation_id),
        after_sequence=only.after_as_of or None,
        up_to_sequence=min(only.as_of or LAST_ID, where.up_to_sequence or LAST_ID),
    )
    if not only.lookup_ids:
        return find(queue, where, limit)
    chosen = sorted({each for each in only.lookup_ids if where.after < each < where.before})
    found = [i for i in chosen if find(queue, where._replace(after=i - 1, before=i + 1), 1)]
    return (found[::-1] if where.backwards else found)[:limit]


def matching(
    state: State, queue: QueueRef, only: MessageFilter, messages: StoredMessages
) -> StoredMessages:
    """Of the candidates, once they are read."""
    if not (only.id or only.label_contains or only.text_contains or only.group):
        return messages
    label = fold(only.label_contains)

    def matches(number: int, system: bytes, properties: bytes, body: bytes) -> bool:
        if only.id and not has_id(
            UUID(pb.Stamp.FromString(system).source_machine), number, only.id
        ):
            return False
        if only.group and group_key(*cause_of(state, queue, system)) != only.group:
            return False
        if label and label not in fold(pb.MessageProperties.FromString(properties).label):
            return False
        return not only.text_contains or has_text(body, only.text_contains)

    columns = messages.numbers, messages.systems, messages.properties, messages.bodies
    kept = compress(zip(*messages, strict=True), map(matches, *columns))
    return StoredMessages(*zip(*kept, strict=True))
