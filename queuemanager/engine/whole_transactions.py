"""Reading messages to forward, without splitting a transaction."""

from itertools import takewhile

from queuemanager.engine.state import State
from queuemanager.storage.interface import LAST_ID, QueueRef, StoredMessages, Where
from waypost.model import limits
from waypost.wire.messages import unpack_system


def next_messages(
    state: State, queue: QueueRef, after: int, count: int, last: int = LAST_ID - 1
) -> StoredMessages:
    """One read's worth, and the rest of the last one's transaction."""

    def following(position: int, limit: int) -> StoredMessages:
        ids = state.store.find(queue, Where(after=position, before=last + 1), limit)
        return state.store.read(queue, ids)

    messages = following(after, count)
    if not messages.ids or not (transaction := unpack_system(messages.systems[-1]).transaction_id):
        return messages
    rows = list(zip(*messages, strict=True))
    # Only dead letters that were redirected to one queue can make a share too large.
    room = limits.SHARE_BYTES + limits.BATCH_BYTES - sum(sum(map(len, row[-3:])) for row in rows)

    def belongs(row: tuple[bytes, ...]) -> bool:
        nonlocal room
        room -= sum(map(len, row[-3:]))
        return room >= 0 and unpack_system(row[-3]).transaction_id == transaction

    while more := list(zip(*following(rows[-1][0], 64), strict=True)):
        rows += (share := list(takewhile(belongs, more)))
        if len(share) < len(more):
            break
    return StoredMessages(*zip(*rows, strict=True))
