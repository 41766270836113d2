"""`waypost search`, `dead-letters`, `retry` and `move`, and a purge of some messages."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import typer
from typer import Argument, Option

from waypost.cli.shell import QueueName, Shell, command
from waypost.model import limits
from waypost.model.errors import MQError, invalid, printable
from waypost.model.grammar import parse_name
from waypost.model.names import HERE, POISON
from waypost.model.scans import MessageFilter
from waypost.operations import mending
from waypost.operations.survey import survey

app = typer.Typer()
_MACHINES_AT_ONCE = 32


def filter_flags(
    id: Annotated[str | None, Option("--id", help="Only the message with this id.")] = None,
    lookup_id: Annotated[list[int] | None, Option(help="Only this message. Repeatable.")] = None,
    correlation_id: Annotated[str | None, Option(help="Only messages that have this.")] = None,
    label_contains: Annotated[
        str | None, Option(help="Only those with this in their label.")
    ] = None,
    text_contains: Annotated[str | None, Option(help="Only those with this in their body.")] = None,
    group: Annotated[str | None, Option(help="Only this group, from `dead-letters`.")] = None,
) -> None: ...


def _filter(flags: dict[str, Any]) -> MessageFilter:
    for name, value in flags.items():
        if value == "":  # As from a variable that is not set.
            raise invalid(f"--{name.replace('_', '-')} is empty.")
    others = {name: value for name, value in flags.items() if name != "lookup_id"}
    return MessageFilter(tuple(flags.get("lookup_id", ())), **others)


@command(app, flags=filter_flags)
def search(
    shell: Shell,
    name: QueueName,
    count: Annotated[int, Option(min=0, help="How many; 0 for all.")] = 100,
    **flags: Any,
) -> None:
    """List the messages that match, locked and delayed ones too. Its machine does the search."""
    only = _filter(flags)

    def rows(progress: Callable[[float], None]) -> Iterator[dict[str, object]]:
        position, scanned, page = 0, 0, min(count or limits.PAGE, limits.PAGE)
        while True:
            step = shell.client._scan(name, only, count=page, position=position)
            for message, size, state, _ in step.found:
                shown = ("lookup_id", "id", "arrived_time", "label", "correlation_id")
                yield {each: getattr(message, each) for each in shown} | {
                    "state": state,
                    "size": size,
                }
            if step.position is None:
                return
            position, scanned = step.position, scanned + step.scanned
            progress(scanned / max(step.depth, scanned))

    columns = ["lookup_id", "id", "state", "arrived_time", "size", "label"]
    with shell.out.progress("Searching") as progress:
        shell.out.table(islice(rows(progress), count or None), columns, "No message matches.")


@command(app)
def dead_letters(shell: Shell) -> None:
    """Group every machine's dead letters and poison messages by reason and destination."""
    machines = [each for each in survey(shell.client).machines if each.mode != "foreign"]
    unknown = [f"{each.name}: {each.reason}" for each in machines if each.queues is None]

    def rows_for(name: str) -> list[dict[str, object]]:
        if isinstance(found := mending.groups_in(shell.client, name), str):
            unknown.append(f"{name}: {found}")
            return []
        return [
            {"name": name, "group": each.key, "count": each.count, "reason": each.reason}
            | {"message_class": each.message_class, "destination": each.destination}
            | {"path": each.path}
            for each in found
        ]

    names = [name for each in machines for name in mending.failed_queues(each)]
    with ThreadPoolExecutor(_MACHINES_AT_ONCE) as pool:
        rows = [row for found in pool.map(rows_for, names) for row in found]
    if not shell.out.json:
        rows = [row | {"to": row["path"] or row["destination"]} for row in rows]
    empty = "There are none" + " on the machines that could be asked" * bool(unknown)
    shell.out.table(rows, ["name", "group", "count", "to", "reason"], f"{empty}.")
    for each in unknown:
        print(printable(f"Not known for {each}"), file=sys.stderr)


@command(app, flags=filter_flags)
def move(shell: Shell, source: QueueName, target: QueueName, **flags: Any) -> None:
    """Move messages between two queues or subqueues of one machine."""
    only, outcome = _filter(flags), mending.Outcome()
    with shell.out.progress("Moving"):
        if flags.keys() - {"id", "lookup_id"} or len(only.lookup_ids) > 1:
            counted, _ = mending.count(shell.client, source, only)
            outcome = mending.mend(shell.client, counted, only, "move", target)
        else:  # These need no scan. Release 0.1.0 can move all, or one by --id.
            one = next(iter(only.lookup_ids), None)
            outcome.count = shell.client.move(source, target, id=only.id, lookup_id=one)
    _report(shell, "move", outcome)


@command(app, flags=filter_flags)
def retry(
    shell: Shell,
    name: Annotated[
        str | None,
        Argument(help="A dead-letter queue, or a queue with poison. Default: dead letters."),
    ] = None,
    to: Annotated[str | None, Option(metavar="NAME", help="Send them here instead.")] = None,
    **flags: Any,
) -> None:
    """Send dead letters to their original destinations, or poison messages back to their queue."""
    client, only, outcome = shell.client, _filter(flags), mending.Outcome()
    queues = mending.dead_letter_queues(HERE)
    if name is not None:
        parsed = parse_name(name)
        queues = [str(replace(parsed, suffix=parsed.suffix or POISON))]
    action, needs_scan = "retry" if to is None else "redirect", bool(flags.keys() - {"id"})
    with shell.out.progress("Retrying"):
        try:
            found = [mending.count(client, each, only)[0] for each in queues]
        except MQError:
            if needs_scan:
                raise
            found = []
        for counted in found:
            outcome.add(mending.mend(client, counted, only, action, to or ""))
        if not (outcome.count or needs_scan):
            # Release 0.1.0 has only this call. It also says what is wrong with a name or an id.
            outcome.count = client.retry(name, id=only.id, to=to)
    _report(shell, action, outcome)


def delete(shell: Shell, name: str, flags: dict[str, Any], yes: bool) -> None:
    only = _filter(flags)
    with shell.out.progress("Counting") as progress:
        counted, _ = mending.count(shell.client, name, only, progress)
    if counted.count:
        shell.confirm(f"Delete {counted.count:,} message(s) from {name}?", yes)
    with shell.out.progress("Deleting"):
        outcome = mending.mend(shell.client, counted, only, "delete")
    _report(shell, "delete", outcome)


def _report(shell: Shell, action: str, outcome: mending.Outcome) -> None:
    """The JSON has a figure for what went wrong only if something did."""
    trouble = {"came_back": outcome.came_back, "waiting": outcome.waiting}
    figures = {"count": outcome.count} | {name: n for name, n in trouble.items() if n}
    shell.out.line(outcome.headline(action), figures)
    for note in outcome.notes or ([] if outcome.count else ["No message there matches."]):
        print(printable(note), file=sys.stderr)
