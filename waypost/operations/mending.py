"""Counting messages by cause, mending them, and finding out what came of that."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from waypost.model.errors import AccessDenied, MQError, invalid
from waypost.model.grammar import parse_name
from waypost.model.names import DEADLETTER, DEADXACT, POISON, PathName
from waypost.model.scans import MessageFilter, MessageGroup
from waypost.model.values import fold
from waypost.operations.survey import MachineView

if TYPE_CHECKING:
    from waypost import Client

_DONE = {"retry": "Retried", "redirect": "Redirected", "move": "Moved", "delete": "Deleted"}
_SECONDS_TO_FOLLOW, _SECONDS_BETWEEN_LOOKS = 3.0, 0.1
_CAUSES_NAMED = 3


@dataclass(frozen=True)
class Counted:
    """The messages of one queue that matched a filter, at one moment."""

    name: str
    machine: str
    count: int
    as_of: int
    """In a filter, it leaves out whatever came later."""
    destinations: list[str]


@dataclass
class Outcome:
    count: int = 0
    came_back: int = 0
    """Dead letters for the same destinations, since they were sent."""
    waiting: int = 0
    """Messages for those that have yet to leave their machine."""
    notes: list[str] = field(default_factory=list)
    """Whatever keeps this from being a plain success."""

    def add(self, other: "Outcome") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def headline(self, action: str) -> str:
        return f"{_DONE[action]} {self.count:,} message(s)"


def dead_letter_queues(machine: str) -> list[str]:
    return [str(PathName(machine, "", suffix=each)) for each in (DEADLETTER, DEADXACT)]


def failed_queues(view: MachineView) -> list[str]:
    """Those of a machine that may hold dead letters or poison messages."""
    poison = [f"{queue.path};{POISON}" for queue in view.queues or () if queue.poison]
    return (dead_letter_queues(view.name) if view.dead_letters else []) + poison


def without_directory(name: str) -> str:
    """A name that works while the directory is away, if it has such a form."""
    parsed = parse_name(name)
    return str(parsed.direct() if isinstance(parsed, PathName) else parsed)


def count(
    client: "Client",
    name: str,
    only: MessageFilter,
    progress: Callable[[float], object] = lambda _: None,
) -> tuple[Counted, list[MessageGroup]]:
    step, groups, scanned = client._scan(name, only), dict[str, MessageGroup](), 0
    only = replace(only, as_of=step.as_of)
    while True:
        for each in step.groups:
            earlier = groups[each.key].count if each.key in groups else 0
            groups[each.key] = replace(each, count=earlier + each.count)
        if step.position is None:
            break
        progress((scanned := scanned + step.scanned) / max(step.depth, scanned))
        step = client._scan(name, only, position=step.position)
    found = sorted(groups.values(), key=lambda each: -each.count)
    destinations = sorted({each.destination for each in found})
    total = sum(each.count for each in found)
    return Counted(name, step.machine, total, only.as_of, destinations), found


def groups_in(client: "Client", name: str) -> list[MessageGroup] | str:
    """All of a queue's groups, or why they are not known."""
    try:
        return count(client, without_directory(name), MessageFilter())[1]
    except MQError as error:
        return error.message


def mend(
    client: "Client", counted: Counted, only: MessageFilter, action: str, to: str = ""
) -> Outcome:
    """Deals with the messages that were counted, and never with one that came later."""
    if action not in _DONE or bool(to) != (action in ("redirect", "move")):
        raise invalid(
            "A redirect or a move needs a queue's name, and a retry or a delete takes none."
        )
    if not counted.count:
        return Outcome()
    answer = client._mend(counted.name, replace(only, as_of=counted.as_of), action, to)
    outcome = Outcome(done := answer.count)
    if done < counted.count:
        outcome.notes.append(
            f"{counted.count - done:,} on {counted.machine} had gone meanwhile, or were left "
            f"because they are locked, delayed or damaged."
        )
    if done and action in ("retry", "redirect"):
        outcome.add(_follow(client, replace(counted, as_of=answer.as_of), answer.destination))
    return outcome


def _follow(client: "Client", sent: Counted, to: str) -> Outcome:
    """Waits a moment for messages that were sent again to arrive, or to fail again."""
    if not to and fold(parse_name(sent.name).suffix) == POISON:
        return Outcome()  # They only moved back into their queue.
    machine, destinations = sent.machine, set(map(fold, [to] if to else sent.destinations))
    outcome, since = Outcome(), MessageFilter(after_as_of=sent.as_of)
    try:
        deadline = time.monotonic() + _SECONDS_TO_FOLLOW
        while (outcome := _still_here(client, machine, destinations)).waiting:
            if time.monotonic() > deadline:
                break
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        queues = map(without_directory, dead_letter_queues(machine))
        groups = [group for name in queues for group in count(client, name, since)[1]]
    except MQError as error:
        outcome.notes.append(f"Whether those on {machine} arrived is not known. {error.message}")
        return outcome
    if back := [each for each in groups if fold(each.destination) in destinations]:
        outcome.came_back = sum(each.count for each in back)
        why = _some(each.reason for each in back)
        outcome.notes.append(f"{outcome.came_back:,} came back to {machine} as dead letters. {why}")
    return outcome


def _still_here(client: "Client", machine: str, destinations: Collection[str]) -> Outcome:
    try:
        queues = client.admin.outgoing(machine=machine)
    except AccessDenied:
        waiting = client.admin.status(machine=machine).outgoing
        why = "Only an administrator can see whether these are among them."
    else:
        queues = [each for each in queues if each.depth and fold(each.destination) in destinations]
        waiting = sum(each.depth for each in queues)
        why = _some(
            "Their link is paused." if q.state == "paused" else q.last_error for q in queues
        )
    notes = [f"{waiting:,} have yet to leave {machine}. {why}".strip()] if waiting else []
    return Outcome(waiting=waiting, notes=notes)


def _some(reasons: Iterable[str]) -> str:
    return " ".join(list(dict.fromkeys(reasons))[:_CAUSES_NAMED])
