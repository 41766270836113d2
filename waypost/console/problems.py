"""What needs attention, for the first screen."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from waypost.console import lists
from waypost.console.fleet import Fleet
from waypost.console.machine import Watched
from waypost.console.paging import Row, page_of
from waypost.model.cluster import NO_SYNCHRONOUS_STANDBY
from waypost.model.values import fold

# The most urgent first.
_KINDS = (
    "missing",
    "directory",
    "standby",
    "silent",
    "dead letters",
    "poison",
    "backlog",
    "no consumer",
    "certificate",
)
_OF_SERVERS = {
    "down": "It does not answer, so its lag is not known.",
    "no etcd": "It cannot reach etcd, so it takes no changes and its lag is not known.",
    "paused": "Its replication is paused, and it holds {held:,} change(s) back.",
    "read-only": "It is read-only, so no public queue can be made or changed.",
    "behind": "It is {held:,} change(s) behind, with a delay of {delay:g} s.",
}


def overview(fleet: Fleet, kind: str = "", **listing: Any) -> Row:
    found = [*_of_directory(fleet), *_of_failures(fleet)]
    paths = lists.paths_by_format_name(fleet)
    for machine in fleet.machines.values():
        found += [*_of_machine(machine), *_of_queues(machine), *_of_links(machine, paths)]
    counts = Counter(row["state"] for row in found)
    times, *figures = list(zip(*fleet.totals, strict=True)) or [()] * 5
    return page_of((row for row in found if kind in ("", row["state"])), "rank", **listing) | {
        "counts": {each: counts[each] for each in _KINDS},
        "charts": {
            "seconds": round(times[-1] - times[0]) if times else 0,
            **dict(zip(("depth", "outgoing", "arrived", "removed"), figures, strict=True)),
        },
    }


def _problem(kind: str, name: str, reason: str, view: Row, **more: Any) -> Row:
    """`view` is where its name leads, and `explain` has the arguments of that command."""
    return {
        "key": f"{kind} {more.get('machine', '')} {name} {more.pop('which', '')}",
        "state": kind,
        "name": name,
        "reason": reason.strip(),
        "view": view,
        "rank": (_KINDS.index(kind), -(more.get("count") or 0)),
        **more,
    }


def _of_directory(fleet: Fleet) -> Iterator[Row]:
    view = {"view": "directory"}
    if fleet.directory_problem:
        reason = f"{fleet.here} is without its directory. {fleet.directory_problem}"
        yield _problem("directory", "The directory", reason, view)
    for server in fleet.servers:
        if reason := _OF_SERVERS.get((row := lists.server_row(server))["state"], ""):
            reason = f"{reason.format_map(row)} {server.link_error}"
            yield _problem("directory", server.name, reason, view)
        for number, warning in enumerate(server.warnings):
            yield _problem("certificate", server.name, warning, view, which=number)


def _of_machine(machine: Watched) -> Iterator[Row]:
    said, name = machine.view, machine.view.name
    view = {"view": "machine", "name": name}
    if machine.is_silent:
        # The way to a machine fails before the queue's name is looked at, so any name will do.
        queue = machine.queues[0][0].path if machine.queues else f"{name}\\private$\\any"
        more = machine.silence | {"explain": {"name": queue}}
        yield _problem("silent", name, said.reason, view, **more)
    elif said.mode == "offline":
        yield _problem("directory", name, f"It is offline. {said.reason}", view)
    if said.active_address and not said.standbys:
        yield _problem(
            "standby", name, f"No daemon stands by for the one at {said.active_address}.", view
        )
    for number, warning in enumerate(said.warnings):
        kind = "standby" if warning == NO_SYNCHRONOUS_STANDBY else "certificate"
        yield _problem(kind, name, warning, view, which=number)
    for number, lost in enumerate(said.missing):
        reason = f"{lost.queue} confirmed them to {lost.origin}, and no longer has them."
        more = {"count": lost.count, "since": lost.since, "explain": {"name": lost.queue}}
        yield _problem("missing", name, reason, view, which=number, **more)


def _of_queues(machine: Watched) -> Iterator[Row]:
    for queue, history in machine.queues if machine.answers else ():
        if not (queue.depth or queue.poison):
            continue
        name = queue.path
        view, explain = {"view": "queue", "name": name}, {"name": name}
        if queue.poison:
            aside = {"view": "queue", "name": f"{name};poison"}
            reason = "Its receivers failed on these until they had no attempts left."
            yield _problem("poison", name, reason, aside, count=queue.poison, explain=explain)
        more = {"count": queue.depth, "explain": explain, "charts": history}
        if queue.ready and not queue.consumers and not history.is_being_read:
            yield _problem("no consumer", name, "Messages wait, and nobody reads.", view, **more)
        if growth := history.growth:
            yield _problem("backlog", name, f"It has grown by {growth:,}.", view, **more)


def _of_links(machine: Watched, paths: dict[str, str]) -> Iterator[Row]:
    sender = machine.view.name
    for link, history in machine.outgoing:
        why = "The link is paused." if link.state == "paused" else link.last_error
        if link.depth and (why or history.growth):
            yield _problem(
                "backlog",
                link.path or paths.get(link.destination, link.destination),
                f"They wait on {sender}. {why or f'That has grown by {history.growth:,}.'}",
                {"view": "machine", "name": sender},
                machine=sender,
                which=link.destination,
                count=link.depth,
                charts=history,
                explain={"name": link.destination, "machine": sender},
            )


def _of_failures(fleet: Fleet) -> Iterator[Row]:
    unread = set()
    for row in lists.failure_rows(fleet):
        machine = row["machine"]
        if row["name"].endswith(";poison") or machine in unread:
            continue
        if not row["group"]:
            unread.add(machine)
            count, view = fleet.machines[fold(machine)].view.dead_letters, {"view": "failed"}
            yield _problem("dead letters", machine, row["reason"], view, count=count)
            continue
        yield _problem(
            "dead letters",
            row["to"],
            f"They are on {machine}. {row['reason']}",
            {"view": "queue", "name": row["name"], "group": row["group"]},
            machine=machine,
            which=row["key"],
            count=row["count"],
            explain={"name": row["format_name"], "machine": machine},
        )
