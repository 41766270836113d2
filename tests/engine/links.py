"""Simulated links: the real `Link`, over a line that loses, delays and repeats frames."""

from collections import deque

from queuemanager.engine.commands.links import AcceptForwarded, FanOut, FirstPosition, LacksRoom
from queuemanager.engine.commands.missing import CompareTallies
from queuemanager.engine.commands.pieces import ReadPiece, Whole
from queuemanager.engine.tallies import Tally
from queuemanager.forwarding.link import Link, LinkState
from tests.engine.clients import UNIT, Lost, call
from waypost.model.callers import WITHOUT_TLS
from waypost.model.errors import MQError
from waypost.v1.link_pb2 import ForwardResponse


class Line:
    """One call of a link."""

    def __init__(self, stream, destination):
        self.stream, self.destination = stream, destination
        self.frames, self.delivered, self.answers = deque(), [], deque()
        self.ended = False
        self.whole = []
        """The model's messages that are crossing in pieces."""
        self.storing = False
        """A receiver takes no frame until the one before is durable, and none if that is lost."""


class Forwarder:
    """Serves one machine's outgoing queues, a call at a time."""

    def __init__(self, world, machine):
        self.world, self.machine, self.random = world, machine, world.random
        self.links, self.lines = {}, {}

    def run(self):
        while True:
            yield
            # A daemon hears of a stream only once that is durable.
            streams = [
                s for s in self.machine.engine.streams.all() if s.guid in self.machine.durable[0]
            ]
            if not streams:
                continue
            stream = self.random.choice(streams)
            key = stream.destination, stream.priority
            oldest = min(each for each in streams if (each.destination, each.priority) == key)
            link = self.links.setdefault(key, Link(self.machine.name, *key, set()))
            try:
                if str(stream.destination) == self.world.list_name:
                    yield from self._fan_out(oldest.guid)
                else:
                    yield from self._forward(link, oldest.guid)
            except Lost:
                link.fail("lost")

    def _fan_out(self, stream):
        def expect(_):
            self.machine.model.fan_out(stream, self.world.members, self.world.members_in_a_step)

        yield from call(self.machine, FanOut(stream, self.world.member_names), expect)

    def _confirm(self, command, far_facts):
        def expect(_):
            self.machine.model.confirm(command.stream, far_facts, command.reconnected)

        yield from call(self.machine, command, expect)

    def _forward(self, link, stream):
        machine, model, starts = self.machine, self.machine.model, self.machine.starts
        line = Line(stream, link.destination)
        line.tally = machine.engine.tallies.key(link.destination, link.priority)
        known = getattr(machine.engine.tallies.sent.get(line.tally), "tally", Tally())
        line.frames.append((link.connect(stream, 0), [], []))
        self.world.lines.append((machine, line))

        def expect(position):
            assert bool(position) == bool(model.at(stream))

        yield from call(machine, FirstPosition(stream), expect)
        while self.random.random() > 0.04 and machine.starts == starts:
            if line.answers:
                response, far_facts = line.answers.popleft()
                if link.state is LinkState.CONNECTING:
                    compare = CompareTallies(link.destination, link.priority, known, response)
                    yield from call(machine, compare, _expect_none_missing)
                if command := link.confirm(response, 0):
                    yield from self._confirm(command, far_facts)
            elif line.ended or link.state is LinkState.REFUSED:
                break
            elif isinstance(command := link.transmit(), ReadPiece):
                yield from self._send_piece(link, line, command)
            elif command and any(not m.in_flight for m in model.at(stream)):
                yield from self._transmit(link, line, command)
            elif link.state is LinkState.CONNECTED and not link.unanswered:
                line.frames.append((link.empty_frame(0), [], []))
                return
            else:
                yield
        raise Lost

    def _transmit(self, link, line, command):
        machine, model, sent = self.machine, self.machine.model, []
        command.count = self.random.choice([1, 2, 3, command.count])
        command.size = self.random.choice([0, 3 * UNIT, 2**40, 2**40])
        command.largest = max(command.size, self.random.choice([2 * UNIT, 2**40]))
        most = model.unsent(line.stream, command.count)

        def expect(result):
            sent.extend(model.unsent(line.stream, len(result.ids)))
            assert len(result.ids) == len(sent) <= len(most), "A transaction was split."
            assert sent == most if command.size == 2**40 else sent
            assert isinstance(result, Whole) or machine.views(result) == [m.view for m in sent]
            for each in sent:
                model.change(line.stream, each, in_flight=True)

        if isinstance(result := (yield from call(machine, command, expect)), Whole):
            line.whole = sent
            link.begin(result)
        else:
            ages = [self.world.now - each.sent for each in sent]
            line.frames.append((link.frame(result, None, 0, machine.micros), sent, ages))

    def _send_piece(self, link, line, command):
        def expect(result):
            left = {each.uid for each in self.machine.model.at(line.stream)}
            assert result or not left.issuperset(each.uid for each in line.whole)

        command.size = self.random.choice([UNIT + 1, 3 * UNIT])
        if not (result := (yield from call(self.machine, command, expect))):
            raise Lost
        line.frames.append((link.frame(*result[::-1], 0, self.machine.micros), line.whole, None))


def _expect_none_missing(report):
    assert report is None


def carry_frames(world):
    """Delivers the frames of any call, even one that its sender has given up."""
    while True:
        yield
        world.lines = [(source, line) for source, line in world.lines[-12:] if not line.ended]
        if not (busy := [each for each in world.lines if each[1].frames and not each[1].storing]):
            continue
        source, line = world.random.choice(busy)
        for _, other in world.lines if not line.delivered else ():
            # As a fence does, a new call ends the stream's others.
            other.ended |= (
                other is not line and other.stream == line.stream and bool(other.delivered)
            )
        repeat = bool(line.delivered) and world.random.random() < 0.1
        frame = world.random.choice(line.delivered) if repeat else line.frames.popleft()
        line.delivered.append(frame)
        line.storing = True
        _deliver(world, source, line, *frame, answered=not repeat)


def _deliver(world, source, line, frame, messages, ages, answered):
    far, facts = world.machines[line.destination.host], {}

    if frame.HasField("piece"):
        piece = type(frame).FromString(frame.SerializeToString())
        try:
            frame = far.spool.joined(piece, "") if frame.piece.last else far.spool.add(piece, "")
        except MQError as error:
            assert "does not follow on" in error.message
            line.ended = True
            return
        if not frame:
            line.storing = False
            line.answers += [(ForwardResponse(), facts)] * answered
            return
        ages = frame.ages

    def expect(result):
        new = [key for each in messages if (key := (source.name, each.uid)) not in far.model.facts]
        line.ended |= not far.model.accept(source.name, messages, ages)
        total = far.model.facts.get(("tally", line.tally), 0)
        total += sum(far.model.facts.get(key, "waits") is None for key in new)
        assert result[0].tally.total == total
        far.model.facts["tally", line.tally] = total
        assert bool(result[1]) == line.ended
        facts.update(far.model.facts)
        assert not result[1] or far.execute(LacksRoom(line.destination, result[0].needs)) is True
        result[0].held.MergeFrom(far.spool.held(line.stream))
        result[0].held.SetInParent()

    def answer(result):
        line.storing = False
        if answered:
            line.answers.append((result[0], facts))

    keys = f"link/{line.stream}", f"tally/{line.tally}"
    far.run(AcceptForwarded(keys[0], line.destination, frame, WITHOUT_TLS, keys[1]), expect, answer)
