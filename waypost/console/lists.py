"""The page's lists, made from what the machines last said."""

import time
from collections.abc import Iterator
from typing import Any

from waypost import MQError, QueueInfo, Server, Status
from waypost.console.fleet import Fleet
from waypost.console.machine import Watched
from waypost.console.paging import Row, page_of
from waypost.model.errors import quote
from waypost.model.values import fold

_SILENT_NAMED = 10


def connection(fleet: Fleet) -> Row:
    """What every view needs in order to say how far it can be believed."""
    machines, now = fleet.machines.values(), time.monotonic()
    silent = sorted(each.view.name for each in machines if each.is_silent)
    return {
        "here": fleet.here,
        "lost": fleet.lost,
        "silence": round(fleet.silence, 1),
        "is_administrator": fleet.is_administrator,
        "directory_problem": fleet.directory_problem,
        "machines": len(machines),
        "not_asked": sum(each.asked is None for each in machines),
        "silent": len(silent),
        "silent_names": silent[:_SILENT_NAMED],
        "oldest_answer": round(max((now - m.asked for m in machines if m.asked), default=0)),
    }


def machines(fleet: Fleet, **listing: Any) -> Row:
    foreign = [
        {"key": each.name, "name": each.name, "state": "foreign", "reason": each.reason}
        for each in fleet.foreign
    ]
    return page_of([*map(_machine_row, fleet.machines.values()), *foreign], "name", **listing)


def machine(fleet: Fleet, name: str) -> Row:
    found = _machine(fleet, name)
    view = found.view
    more = ("warnings", "active_address", "standbys", "missing")
    return _machine_row(found) | {each: getattr(view, each) for each in more}


def queues(fleet: Fleet, machine: str = "", **listing: Any) -> Row:
    return page_of(queue_rows(fleet, machine), "-depth", **listing)


def charts(fleet: Fleet, path: str) -> object:
    host = fleet.machines.get(fold(path.partition("\\")[0]))
    known = host.queues if host and host.answers else ()
    return next((history.charts() for queue, history in known if queue.path == path), None)


def outgoing(fleet: Fleet, machine: str = "", **listing: Any) -> Row:
    paths = paths_by_format_name(fleet)
    rows = [
        {
            "key": f"{each.view.name} {link.destination}",
            "machine": each.view.name,
            "format_name": link.destination,
            "to": link.path or paths.get(link.destination, link.destination),
            "state": link.state,
            "depth": link.depth,
            "oldest_age": link.oldest_age,
            "reason": link.last_error,
            "charts": history,
        }
        for each in _chosen(fleet, machine)
        for link, history in each.outgoing
    ]
    return page_of(rows, "-depth", **listing)


def failures(fleet: Fleet, group: str = "", **listing: Any) -> Row:
    """One row for each group across the fleet or, given a group, for each queue that has it."""
    merged: dict[str, Row] = {}
    for row in failure_rows(fleet):
        if group:
            if row["group"] == group:
                merged[row["key"]] = row
        elif known := merged.get(key := row["group"] or row["key"]):
            known["count"] += row["count"]
            known["queues"] += 1
        else:
            merged[key] = row | {"key": key}
    return page_of(merged.values(), "-count", **listing)


def servers(fleet: Fleet, **listing: Any) -> Row:
    return page_of(map(server_row, fleet.servers), "name", **listing) | {"mode": fleet.mode}


def queue_rows(fleet: Fleet, machine: str = "") -> Iterator[Row]:
    """A silent machine's queues are listed as far as they are known, and with no figures."""
    silent = {}
    for each in _chosen(fleet, machine):
        if each.answers:
            for queue, history in each.queues:
                figures = {"depth": queue.depth, "consumers": queue.consumers}
                yield _queue_row(queue) | figures | {"poison": queue.poison, "charts": history}
        elif each.is_silent:
            silent[each.view.name] = {queue.path: queue for queue, _ in each.queues}
    for queue in fleet.registered if silent else ():
        silent.get(queue.path.partition("\\")[0], {})[queue.path] = queue
    for name, known in silent.items():
        yield from (_queue_row(queue) | {"silent": name} for queue in known.values())


def failure_rows(fleet: Fleet) -> Iterator[Row]:
    paths = paths_by_format_name(fleet)
    for each in fleet.machines.values():
        for name, groups in each.failures.items():
            where = {"name": name, "machine": each.view.name, "queues": 1}
            if isinstance(groups, str):
                yield where | {"key": name, "group": "", "reason": groups}
                continue
            for found in groups:
                yield where | {
                    "key": f"{name} {found.key}",
                    "group": found.key,
                    "count": found.count,
                    "state": found.message_class.name if found.message_class else "poison",
                    "reason": found.reason,
                    "format_name": found.destination,
                    "to": found.path or paths.get(found.destination, found.destination),
                }


def server_row(server: Server) -> Row:
    """A server that is down, or cut off from etcd, cannot know how far behind it is."""
    lag = (server.oldest_held_age or 0) if server.alive and server.linked else None
    troubles = {
        "down": not server.alive,
        "no etcd": not server.linked,
        "paused": server.paused,
        "read-only": server.read_only,
        "behind": bool(server.held),
    }
    return {
        "key": server.name,
        "name": server.name,
        "address": server.address,
        "state": next((name for name, is_so in troubles.items() if is_so), "current"),
        "delay": server.delay,
        "held": None if lag is None else server.held,
        "lag": lag,
        "reason": " ".join([server.link_error, *server.warnings]).strip(),
    }


def paths_by_format_name(fleet: Fleet) -> dict[str, str]:
    return {q.format_name: q.path for each in fleet.machines.values() for q, _ in each.queues}


def _queue_row(queue: QueueInfo) -> Row:
    path = queue.path
    return {"key": path, "name": path, "label": queue.label, "format_name": queue.format_name}


def _machine_row(machine: Watched) -> Row:
    view = machine.view
    state = "silent" if machine.is_silent else view.mode if machine.answers else "not asked yet"
    return {
        "key": view.name,
        "name": view.name,
        "state": state,
        **machine.silence,
        "address": view.shown_address + f" via {view.via}" * bool(view.via),
        "queues": len(machine.queues) if machine.answers else None,
        "outgoing": view.waiting,
        "dead_letters": view.dead_letters,
        "version": view.version,
        "reason": view.reason,
        "age": machine.asked and round(time.monotonic() - machine.asked),
    }


def _machine(fleet: Fleet, name: str) -> Watched:
    if not (found := fleet.machines.get(fold(name))):
        known = f"{fleet.here} knows no machine" if fleet.here else "Not asked yet about"
        raise MQError(Status.MQ_ERROR_MACHINE_NOT_FOUND, f"{known} {quote(name)}.")
    return found


def _chosen(fleet: Fleet, name: str) -> list[Watched]:
    return [_machine(fleet, name)] if name else list(fleet.machines.values())
