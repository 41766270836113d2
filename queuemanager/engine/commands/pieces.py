"""A message or transaction that is too large for one frame, and so crosses a link in pieces."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_128

from queuemanager.engine.state import Command, State
from queuemanager.storage.interface import StoredMessages
from waypost.model import limits
from waypost.v1 import link_pb2 as pb


class Whole(NamedTuple):
    """It stands for the messages, so that their bodies need not stay in memory."""

    checksum: bytes
    ids: Sequence[int]
    body_sizes: Sequence[int]

    @classmethod
    def of(cls, messages: StoredMessages) -> "Whole":
        return cls(checksum_of(messages), messages.ids, list(map(len, messages.bodies)))


class PieceOffset(NamedTuple):
    """How many messages have been begun, and how much of the last one's body is done."""

    begun: int = 0
    offset: int = 0

    def after(self, piece: pb.Piece, bodies: Sequence[bytes]) -> "PieceOffset":
        offset = len(bodies[-1]) if bodies else self.offset + len(piece.body)
        return PieceOffset(self.begun + len(bodies), offset)


def checksum_of(messages: StoredMessages) -> bytes:
    checksum = xxh3_128()
    columns = messages.ids, messages.numbers, messages.systems, messages.properties, messages.bodies
    for position, number, *parts in zip(*columns, strict=True):
        checksum.update(struct.pack(">5Q", position, number, *map(len, parts)))
        for part in parts:
            checksum.update(part)
    return checksum.digest()


@dataclass
class ReadPiece(Command[tuple[pb.Piece, StoredMessages] | None]):
    """Gives about `size` bytes, and the messages that they begin. None if a message is gone."""

    stream: str
    whole: Whole
    start: PieceOffset
    size: int

    def apply(self, state: State) -> tuple[pb.Piece, StoredMessages] | None:
        if not (stream := state.streams.get(self.stream)):
            return None
        (checksum, ids, sizes), (begun, offset), room = self.whole, self.start, self.size
        piece, rows = pb.Piece(checksum=checksum, count=begun, offset=offset), []
        if begun and offset < sizes[begun - 1]:
            part = slice(offset, offset + room)
            piece.body = body = state.store.read_body(stream.queue, ids[begun - 1], part)
            if not body:
                return None
            offset, room = offset + len(body), room - len(body)
        while room > 0 and begun < len(ids):
            # No more headers are read than could fit.
            wanted = ids[begun : begun + min(room // (sizes[begun] + 64) + 1, limits.BATCH_COUNT)]
            found = state.store.read(stream.queue, wanted, bodies=False)
            if not found.ids or list(found.ids) != list(wanted[: len(found.ids)]):
                return None
            for *facts, system, properties, _ in zip(*found, strict=True):
                body = state.store.read_body(stream.queue, ids[begun], slice(0, room))
                rows.append((*facts, system, properties, body))
                begun, offset = begun + 1, len(body)
                if (room := room - len(system) - len(properties) - len(body)) <= 0:
                    break
        piece.last = (begun, offset) == (len(ids), sizes[-1])
        return piece, StoredMessages(*zip(*rows, strict=True))
