"""The sending end of a link: its states, its window and its retries. It does no I/O."""

import sys
from collections import deque
from enum import Enum, auto

from queuemanager.engine import StoredMessages
from queuemanager.engine.batches import age_of, for_wire
from queuemanager.engine.commands.links import Confirm, Transmit
from queuemanager.engine.commands.pieces import PieceOffset, ReadPiece, Whole
from waypost.model import limits
from waypost.model.backoff import Backoff
from waypost.model.limits import KIB, MIB
from waypost.model.names import Name
from waypost.tunnel.window import Window, WindowRules, smallest_frame
from waypost.v1 import link_pb2 as pb
from waypost.wire.messages import unpack_properties

_RULES = WindowRules(smallest=4 * KIB, first=32 * KIB, largest=8 * MIB, growth=8, queueing=(2, 2))
_FRAMES_IN_A_WINDOW, _MOST_FRAMES = 4, 16
_NEVER_IN_PIECES = 32 * KIB
_BUDGET = 64 * MIB
_SECONDS_WITHOUT_PROGRESS = 5
_LONGEST_WAIT = 10
# A machine of the first release takes no pieces, and cannot say when it has room. What is sent to
# it in vain is kept to about 2.5 MB a day, by waits of up to ten minutes.
_WASTE_A_SECOND, _LONGEST_WAIT_AFTER_WASTE = 30, 600


class LinkState(Enum):
    WAITING = auto()
    """There is no call: it has not begun, or waits to try again."""
    UNRESOLVED = auto()
    """Likewise, because the name's machine or members are not known."""
    CONNECTING = auto()
    """It has asked the other machine how far that has got."""
    CONNECTED = auto()
    """Frames may be sent, as far as the window allows."""
    REFUSED = auto()
    """The other machine took only part of a frame, and will end the call with its reason."""
    FULL = auto()
    """It has asked the other machine to say when its queue has room."""


class Link:
    """Forwards one destination's messages at one priority, a stream at a time.

    `now` is in seconds, on a steady clock.
    """

    def __init__(self, source: str, destination: Name, priority: int, busy: set["Link"]) -> None:
        self.destination, self.priority = destination, priority
        self.state = LinkState.WAITING
        self.next_hop = self.last_error = ""
        self.window = Window(_RULES)
        self.takes_pieces = False
        self.knows_rate = False
        """This call has had enough to send for the window's rate to be the line's."""
        self.needs = 0
        """The room that the other machine lacked for the first message, if it lacked any."""
        self._source, self._stream = source, ""
        self._busy = busy
        """The machine's links that have frames in flight. They share one memory budget."""
        self._unanswered: deque[int | None] = deque()
        """The last position of each frame in flight, or None for a piece that is not the last."""
        self._confirmed = 0
        """What became of the messages up to this position is stored here."""
        self._whole: Whole | None = None
        self._place, self._held = PieceOffset(), pb.Piece()
        self._room = sys.maxsize
        self._progress_at, self._wasted = 0.0, 0
        self._backoff = Backoff()

    @property
    def unanswered(self) -> int:
        return len(self._unanswered)

    def seconds_stalled(self, now: float) -> float:
        """How long an answer has been awaited, if that is much longer than is usual. Else 0."""
        awaited = self._unanswered or self.state is LinkState.CONNECTING
        waited = now - self._progress_at if awaited else 0
        return waited if waited > _SECONDS_WITHOUT_PROGRESS + self.window.recent_round_trip else 0

    def connect(self, stream: str, now: float) -> pb.ForwardRequest:
        """Gives a new call's first frame."""
        self.disconnect()
        self.state, self._stream, self._confirmed = LinkState.CONNECTING, stream, 0
        self._progress_at, self._wasted = now, 0
        self.window.sent(1, now)
        return self.empty_frame(now)

    def disconnect(self) -> None:
        self._whole, self.knows_rate = None, False
        self._unanswered.clear()
        self._busy.discard(self)
        self.window.restart()

    def empty_frame(self, now: float) -> pb.ForwardRequest:
        """It only says how far this end has got."""
        return pb.ForwardRequest(
            stream=self._stream,
            destination=str(self.destination),
            source=self._source,
            settled=self._confirmed,
            sent_at=now,
        )

    def ask_for_room(self, now: float) -> pb.ForwardRequest:
        frame, self.state = self.empty_frame(now), LinkState.FULL
        frame.needs, self.needs = self.needs, 0
        return frame

    def transmit(self) -> Transmit | ReadPiece | None:
        """The command that gives the next frame's content, if the window has room."""
        in_flight = self.window.in_flight
        window = max(min(self.window.size, _BUDGET // (len(self._busy) or 1)), _RULES.smallest)
        least = max(_RULES.smallest, smallest_frame(len(self._busy)))
        size = min(max(window // _FRAMES_IN_A_WINDOW, least), limits.BATCH_BYTES)
        is_full = in_flight >= window or self.unanswered >= _MOST_FRAMES
        if self.state is not LinkState.CONNECTED or is_full:
            return None
        if self._whole:
            return ReadPiece(self._stream, self._whole, self._place, size)
        # With little room at the other end, or after a failure, one message finds out if it fits.
        room = self._room - in_flight if self.takes_pieces or not self.last_error else 0
        if room <= 0 and in_flight:
            return None
        largest = max(window, _NEVER_IN_PIECES) if self.takes_pieces else _NEVER_IN_PIECES
        return Transmit(
            self._stream, limits.BATCH_COUNT, max(min(size, room), 0), max(largest, size)
        )

    def begin(self, whole: Whole) -> None:
        """Its pieces are next, from where the other machine has got with them."""
        held, self._held, self._whole = self._held, pb.Piece(), whole
        is_held = held.checksum == whole.checksum and 0 < held.count <= len(whole.ids)
        is_held = is_held and held.offset <= whole.body_sizes[held.count - 1]
        self._place = PieceOffset(held.count, held.offset) if is_held else PieceOffset()

    def frame(
        self, messages: StoredMessages, piece: pb.Piece | None, now: float, micros: int
    ) -> pb.ForwardRequest:
        """`micros` is the wall clock, by which messages' ages are told."""
        last = messages.ids[-1] if messages.ids else None
        if piece and self._whole:
            last, self._place = self._whole.ids[-1], self._place.after(piece, messages.bodies)
            last, self._whole = (last, None) if piece.last else (None, self._whole)
        self._progress_at = self._progress_at if self._unanswered else now
        self._unanswered.append(last)
        self._busy.add(self)
        self.window.sent(size := messages.size + len(piece.body if piece else b""), now)
        self._wasted += size
        kinds = map(unpack_properties, set(messages.properties) - {b""})
        timed = any(each.delay or each.time_in_transit is not None for each in kinds)
        return pb.ForwardRequest(
            stream=self._stream,
            destination=str(self.destination),
            source=self._source,
            batch=for_wire(messages),
            ages=[age_of(each, micros) for each in messages.systems] if timed else (),
            settled=self._confirmed,
            sent_at=now,
            piece=piece if self.takes_pieces else None,
        )

    def confirm(self, response: pb.ForwardResponse, now: float) -> Confirm | None:
        """Gives the command for an answer. It must be durable before the next frame is sent."""
        state, self._progress_at = self.state, now
        if state is LinkState.REFUSED:
            raise ConnectionError("it answered after it had refused")
        self.knows_rate |= self.window.is_full
        if state is not LinkState.FULL:
            self.window.answered(1, now)
        self.state = LinkState.CONNECTED
        if state is LinkState.CONNECTING:
            self.takes_pieces, self._held = response.HasField("held"), response.held
        elif state is LinkState.CONNECTED:
            last = self._unanswered.popleft()
            if not self._unanswered:
                self._busy.discard(self)
            if last is not None and response.mark < last:
                self.state, self.needs = LinkState.REFUSED, response.needs
                if response.mark > self._confirmed:
                    self._backoff.reset()
            else:
                self.succeed()
            if last is None:
                return None
        self._confirmed = response.mark
        self._room = response.room if response.HasField("room") else sys.maxsize
        return Confirm(self._stream, response, reconnected=state is LinkState.CONNECTING)

    def succeed(self) -> None:
        self.last_error, self._wasted = "", 0
        self._backoff.reset()

    def fail(self, error: str, slower: float = 1) -> float:
        """Gives the seconds to wait before the next try."""
        is_waste = self.state is LinkState.REFUSED and not self.takes_pieces
        waste = min(self._wasted / _WASTE_A_SECOND, _LONGEST_WAIT_AFTER_WASTE) if is_waste else 0
        self._backoff.longest = max(_LONGEST_WAIT * slower, waste)
        if self.state is not LinkState.UNRESOLVED:
            self.state = LinkState.WAITING
        self.last_error = error
        return self._backoff.next()
