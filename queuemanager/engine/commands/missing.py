"""Finding, reporting and resending the messages that a receiver confirmed and then lost."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from queuemanager.engine import deduplication, events, transitions
from queuemanager.engine.batches import MessageBatch, in_batches, runs
from queuemanager.engine.changes import to_json
from queuemanager.engine.commands.bulk import Job, Progress
from queuemanager.engine.state import Command, State
from queuemanager.engine.tallies import Gap, Report, SentLink, Tally, summary
from queuemanager.engine.usage import SYSTEM
from queuemanager.engine.whole_transactions import next_messages
from queuemanager.storage.interface import QueueRef, Where
from waypost.model import limits
from waypost.model.grammar import parse_stored_name
from waypost.model.names import JOURNAL, Name
from waypost.model.values import to_micros
from waypost.v1 import link_pb2 as pb
from waypost.wire.messages import unpack_system

_JOURNAL = QueueRef(SYSTEM, JOURNAL)
_MOST_GAPS = 64
_NAME_IN_A_REPORT = 512


def count_arrivals(
    state: State,
    key: str,
    name: Name,
    request: pb.ForwardRequest,
    arrived: Sequence[MessageBatch],
    position: int,
) -> pb.Tally:
    """The receiver's part. `position` is how far the request has moved its stream, or 0."""
    stored = deduplication.recall(state, key).outcome
    tally = old = Tally(*json.loads(stored or "[]"))
    if request.HasField("tally"):
        tally = tally.raised_to(Tally.of(request.tally))
        _take_report(state, key, name, request)
    if arrived:
        times = (to_micros(arrived[end].system.sent_time) for end in (0, -1))
        tally = tally.plus(sum(map(len, arrived)), *times)
    if (tally := tally._replace(position=position or tally.position)) != old:
        # It must outlast the sender's memory of it.
        queue, seconds = state.queues.find(name), 3 * limits.TALLY_SECONDS
        deduplication.store(state, key, 0, to_json(tally), seconds, queue.id if queue else 0)
    report = state.tallies.reports.get(key)
    return pb.Tally(**tally._asdict(), missing=report.missing if report else 0)


def _take_report(state: State, key: str, name: Name, request: pb.ForwardRequest) -> None:
    reports, queue = state.tallies.reports, state.queues.find(name)
    destination = queue.info.path if queue else str(name)[:_NAME_IN_A_REPORT]
    report = Report.of(request.source, destination, request.tally)
    if reports.get(key) == report:
        return
    reports.put(key, None)
    if report.missing:
        state.emit(events.Missing(summary([report])))
        if len(reports.find("sender", report.sender.lower())) < limits.MISSING_REPORTS_PER_SENDER:
            reports.put(key, report)


@dataclass
class CompareTallies(Command[pb.Tally | None]):
    """The sender's part, at the start of a call. Gives what the receiver must be told, if any."""

    destination: Name
    priority: int
    known: Tally
    """As it was before the call began, since another call may have gone further meanwhile."""
    answer: pb.ForwardResponse

    def apply(self, state: State) -> pb.Tally | None:
        key, machine = state.tallies.key(self.destination, self.priority), self.answer.machine
        old = state.tallies.sent.get(key)
        if not old and self._carries_acknowledgements(state):
            return None
        link = old or SentLink(key, self.destination, self.priority, "", "", state.now)
        theirs = Tally.of(self.answer.tally)
        link = link._replace(gaps=tuple(gap for gap in link.gaps if not gap.is_filled_in(theirs)))
        if is_lower := theirs.total < self.known.total:
            link = _with_gap(state, link, theirs, self.known)
        report = state.tallies.report_on(link)
        agreed = not is_lower and self.answer.tally.missing == report.missing
        instance = self.answer.instance[:36] if agreed else ""
        link = link._replace(machine=machine[: limits.MACHINE_NAME].lower(), instance=instance)
        if link != old:
            state.tallies.sent.put(key, link)
        told = {"missing_since": report.since, "missing_until": report.until}
        return None if agreed else pb.Tally(**self.known._asdict(), missing=link.missing, **told)

    def _carries_acknowledgements(self, state: State) -> bool:
        """An edge could ask for them at ever new names, and each would leave a record."""
        for stream in state.streams.to(self.destination):
            if stream.priority == self.priority:
                head = state.store.find(stream.queue, Where(), 1)
                systems = state.store.read(stream.queue, head, bodies=False).systems
                return any(unpack_system(each).message_class for each in systems)
        return True


def _with_gap(state: State, link: SentLink, low: Tally, high: Tally) -> SentLink:
    """It replaces those that it overlaps: what the receiver has again is not missing."""
    apart = [g for g in link.gaps if g.high.total <= low.total or g.low.total >= high.total]
    high = max([high, *(gap.high for gap in link.gaps if gap not in apart)])
    if any((gap.low, gap.high) == (low, high) and not gap.is_resent for gap in link.gaps):
        return link
    link = link._replace(gaps=(*apart, Gap(low, high, state.sequences.take(1)))[-_MOST_GAPS:])
    state.emit(events.Missing(summary([state.tallies.report_on(link)])))
    return link


def remember_tally(state: State, destination: Name, priority: int, given: pb.Tally) -> None:
    """In the same commit as the confirmed messages leave."""
    link = state.tallies.sent.get(state.tallies.key(destination, priority))
    if link and (tally := Tally.of(given)).total > link.tally.total:
        state.tallies.sent.put(link.key, link._replace(tally=tally, used_at=state.now))


@dataclass
class ResendMissing(Job):
    """Takes the copies out of the journal, so that no second run finds them there."""

    since: int

    def _step(self, state: State, progress: Progress) -> Progress:
        messages = next_messages(state, _JOURNAL, progress.after, limits.BATCH_COUNT)
        if not messages.ids or not (gaps := _gaps_to_resend(state, progress.newest)):
            for link in state.tallies.with_gaps():
                done = (g._replace(is_resent=g.noticed <= progress.newest) for g in link.gaps)
                _set_gaps(state, link, tuple(done))
            return progress._replace(done=True)
        shares = [list(run) for _, run in groupby(in_batches(messages, state.now), _share)]
        if len(shares) > 1 and shares[-1][0].system.transaction_id:
            del shares[-1]  # It may go on beyond this read.
        count = progress.count_so_far
        for batch in (batch for share in shares for batch in share):
            name = parse_stored_name(batch.system.destination)
            own = gaps.get(state.tallies.key(name, batch.properties.priority), ())
            for copies in self._missing_in(state, batch, own):
                transitions.take_out(state, _JOURNAL, copies.ids)
                again = replace(copies, notify=True).with_system(arrived_time=None, link_offset=0)
                if not again.properties.dead_letter:  # This may be the last copy.
                    again = again.with_properties(dead_letter=None)
                transitions.deliver(state, name, [again])
                count += len(copies)
        return progress._replace(after=shares[-1][-1].ids[-1], count_so_far=count)

    def _missing_in(
        self, state: State, batch: MessageBatch, gaps: Sequence[Gap]
    ) -> Iterator[MessageBatch]:
        if not batch.system.link_offset or to_micros(batch.system.sent_time) < self.since:
            return
        locked = state.locks.on(_JOURNAL)
        are_missing = (
            each not in locked and any(g.low.position < position <= g.high.position for g in gaps)
            for position, each in enumerate(batch.ids, batch.number + batch.system.link_offset)
        )
        yield from (batch[part] for is_missing, part in runs(are_missing) if is_missing)


def _share(batch: MessageBatch) -> tuple[str, str]:
    return batch.system.transaction_id, parse_stored_name(batch.system.destination).key


def _gaps_to_resend(state: State, newest: int) -> dict[str, list[Gap]]:
    """By link. Those of an earlier loss count only if there has been none since."""
    for is_resent in (False, True):
        found = {
            link.key: [g for g in link.gaps if g.noticed <= newest and g.is_resent is is_resent]
            for link in state.tallies.with_gaps()
        }
        if any(found.values()):
            return found
    return {}


@dataclass
class ForgetMissing(Command[None]):
    sender: str = ""
    """Empty for all."""

    def apply(self, state: State) -> None:
        if self.sender.lower() in ("", state.identity.name.lower()):
            for link in state.tallies.with_gaps():
                _set_gaps(state, link, ())
        for key, report in state.tallies.reports.items():
            if self.sender.lower() in ("", report.sender.lower()):
                state.tallies.reports.put(key, None)


def _set_gaps(state: State, link: SentLink, gaps: tuple[Gap, ...]) -> None:
    if gaps != link.gaps:
        state.tallies.sent.put(link.key, link._replace(gaps=gaps, instance=""))
        state.emit(events.MissingForgotten(link.key))


class ForgetIdleLinks(Command[None]):
    def apply(self, state: State) -> None:
        before, links = state.now - limits.TALLY_SECONDS * 10**6, state.tallies.sent
        later = Counter[str]()
        for link in sorted(links.values(), key=lambda each: -each.used_at):
            later[link.machine] += 1
            is_old = link.used_at < before or later[link.machine] > limits.TALLIES_PER_MACHINE
            if is_old and not link.missing and not state.streams.to(link.destination):
                links.put(link.key, None)
