"""What the console last learned of one machine."""

import time
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from waypost import Client, OutgoingQueue, QueueInfo
from waypost.console.history import History
from waypost.model.refusals import away_since
from waypost.model.scans import MessageGroup
from waypost.operations import mending
from waypost.operations.survey import MachineView

Failures = dict[str, list[MessageGroup] | str]
"""For each dead-letter queue and `;poison` subqueue: its groups, or why they are not known."""

_NOT_COUNTED = "They are being counted."


def last_two_times() -> deque[float]:
    """For how long its answers took. One slow answer may be a stall, and two mean a slow line."""
    return deque([0.0], maxlen=2)


class Grouping(NamedTuple):
    """When a machine's dead letters and poison are to be grouped again."""

    counts: object = None
    """As they were the last time."""
    if_changed: float = 0
    in_any_case: float = 0


@dataclass(eq=False)
class Watched:
    view: MachineView
    """The latest answer, or the lack of one."""
    asked: float | None = None
    """When, by `time.monotonic`."""
    took: deque[float] = field(default_factory=last_two_times)
    is_being_asked: bool = False
    is_due: bool = True
    silent_since: datetime | None = None
    queues: list[tuple[QueueInfo, History]] = field(default_factory=list)
    """From its last answer. While it is silent their figures are out of date."""
    outgoing: list[tuple[OutgoingQueue, History]] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    grouped: Grouping = field(default_factory=Grouping)

    @property
    def answers(self) -> bool:
        return self.view.queues is not None

    @property
    def is_silent(self) -> bool:
        return self.asked is not None and not self.answers

    @property
    def silence(self) -> dict[str, object]:
        """Only a hub knows when a machine left. The console knows when it first noticed."""
        return {"since": self.silent_since, "or_earlier": not away_since(self.view.reason)}

    @property
    def failed_counts(self) -> object:
        poison = [(queue.path, queue.poison) for queue, _ in self.queues if queue.poison]
        return self.view.dead_letters, poison

    @property
    def needs_grouping(self) -> bool:
        if not self.failures:
            return False
        counts, if_changed, in_any_case = self.grouped
        return time.monotonic() > (in_any_case if counts == self.failed_counts else if_changed)

    def note(self, view: MachineView) -> None:
        self.view, self.asked = view, time.monotonic()
        if view.queues is None:
            self.silent_since = away_since(view.reason) or self.silent_since or datetime.now(UTC)
            self.outgoing, self.failures, self.grouped = [], {}, Grouping()
            return
        self.silent_since = None
        # A queue that is deleted and made again has another creation time, and starts afresh.
        known = {(queue.path, queue.create_time): history for queue, history in self.queues}
        self.queues = [(q, known.get((q.path, q.create_time)) or History()) for q in view.queues]
        for queue, history in self.queues:
            history.add(self.asked, queue.depth or 0, queue.arrived or 0, queue.removed or 0)
        links = {link.destination: history for link, history in self.outgoing}
        self.outgoing = [(o, links.get(o.destination) or History()) for o in view.outgoing]
        for link, history in self.outgoing:
            history.add(self.asked, link.depth)
        names = mending.failed_queues(view)
        if set(names) - self.failures.keys():
            self.grouped = Grouping()
        self.failures = {name: self.failures.get(name, _NOT_COUNTED) for name in names}


def group_failures(client: Client, view: MachineView) -> Failures:
    return {name: mending.groups_in(client, name) for name in mending.failed_queues(view)}
