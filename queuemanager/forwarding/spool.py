"""The pieces of large messages and transactions that have arrived, kept until the last one does.

They are in temporary files, so a restart costs only the time to send them again.
"""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import IO

from google.protobuf.message import DecodeError

from queuemanager.engine import StoredMessages
from queuemanager.engine.commands.pieces import PieceOffset, checksum_of
from waypost.model import limits
from waypost.model.errors import MQError, invalid
from waypost.model.status import Status
from waypost.v1 import link_pb2 as pb

_LARGEST_WHOLE = limits.SHARE_BYTES + 4 * limits.BATCH_BYTES
_MOST_WHOLES = 4096
_SECONDS_TO_KEEP = 3600


@dataclass
class _Held:
    checksum: bytes
    file: IO[bytes]
    edge: str
    place: PieceOffset = field(default_factory=PieceOffset)
    lengths: list[int] = field(default_factory=list)
    """Of the serialised requests in the file."""
    size: int = 0
    used_at: float = 0


class Spool:
    """Holds one whole for each stream. It waits for the disk, and is for one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, _Held] = {}
        """The one that was used longest ago is first."""

    def held(self, stream: str) -> pb.Piece:
        """Where the stream's next piece would start. Asking also keeps its pieces for longer."""
        if not (held := self._held.get(stream)):
            return pb.Piece()
        self._keep(stream, held)
        return pb.Piece(checksum=held.checksum, count=held.place.begun, offset=held.place.offset)

    def add(self, request: pb.ForwardRequest, edge: str) -> None:
        held, packed = self._continued_by(request, edge), _with_times_of_sending(request)
        if held.size + len(packed) > _LARGEST_WHOLE:
            self.drop(request.stream)
            raise invalid("The pieces are more than any message or transaction can be.")
        try:
            held.file.seek(held.size)
            held.file.write(packed)
            held.file.flush()
        except OSError as error:
            raise _cannot_keep(error) from None
        held.place = held.place.after(request.piece, request.batch.bodies)
        held.lengths.append(len(packed))
        held.size += len(packed)
        if edge:
            self._trim(edge)

    def joined(self, last: pb.ForwardRequest, edge: str) -> pb.ForwardRequest:
        """The whole, as one request. The earlier pieces stay, in case it is refused for now."""
        held, whole = self._continued_by(last, edge), pb.ForwardRequest()
        bodies: list[list[bytes]] = [[]]

        def append(packed: bytes) -> None:
            request = pb.ForwardRequest.FromString(packed)
            bodies[-1].append(request.piece.body)
            bodies.extend([body] for body in request.batch.bodies)
            request.ClearField("piece")
            request.batch.ClearField("bodies")
            whole.MergeFrom(request)

        try:
            held.file.seek(0)
            for length in held.lengths:
                append(held.file.read(length))
            append(_with_times_of_sending(last))
            batch, now = whole.batch, monotonic()
            batch.bodies.extend(b"".join(parts) for parts in bodies[1:])
            whole.ages[:] = [max(now - sent, 0) for sent in whole.ages]
            columns = batch.stamps, batch.properties, batch.bodies
            messages = StoredMessages(batch.lookup_ids, batch.numbers, (), (), (), *columns)
            if checksum_of(messages) != held.checksum:
                raise ValueError("they fail their checksum")
        except (OSError, ValueError, DecodeError) as error:
            self.drop(last.stream)
            raise _cannot_keep(error) from None
        return whole

    def drop(self, stream: str) -> None:
        if held := self._held.pop(stream, None):
            with suppress(OSError):
                held.file.close()

    def drop_unused(self) -> None:
        for stream, held in list(self._held.items()):
            if monotonic() - held.used_at > _SECONDS_TO_KEEP:
                self.drop(stream)

    def _continued_by(self, request: pb.ForwardRequest, edge: str) -> _Held:
        piece, held = request.piece, self._held.get(request.stream)
        if not (piece.count or piece.offset):
            self.drop(request.stream)
            try:
                # Those that have begun must have room to end.
                if (
                    sum(each.size for each in self._held.values())
                    > shutil.disk_usage(self._folder).free
                ):
                    raise OSError("other pieces take half of its free space")
                held = _Held(piece.checksum, tempfile.TemporaryFile(dir=self._folder), edge)  # noqa: SIM115
            except OSError as error:
                raise _cannot_keep(error) from None
        if not held or (held.checksum, *held.place) != (piece.checksum, piece.count, piece.offset):
            raise invalid("A piece does not follow on from those that are held.")
        self._keep(request.stream, held)
        return held

    def _trim(self, edge: str) -> None:
        """Drops the edge's oldest, until it is within its limits."""
        own = {stream: each.size for stream, each in self._held.items() if each.edge == edge}
        while len(own) > limits.EDGE_WHOLES or sum(own.values()) > limits.EDGE_BYTES_IN_PIECES:
            del own[oldest := next(iter(own))]
            self.drop(oldest)

    def _keep(self, stream: str, held: _Held) -> None:
        self._held.pop(stream, None)
        self._held[stream], held.used_at = held, monotonic()
        if len(self._held) > _MOST_WHOLES:
            self.drop(next(iter(self._held)))


def _with_times_of_sending(request: pb.ForwardRequest) -> bytes:
    """Serialises it with those in place of its ages, as messages go on ageing while they wait."""
    now = monotonic()
    request.ages[:] = [now - age for age in request.ages or [0] * len(request.batch.bodies)]
    return request.SerializeToString()


def _cannot_keep(error: Exception) -> MQError:
    why = getattr(error, "strerror", None) or error
    return MQError(
        Status.MQ_ERROR_MESSAGE_STORAGE_FAILED,
        f"The other machine's disk cannot keep the pieces of a large message: {why}.",
    )
