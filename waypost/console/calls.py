"""The page's calls by name, and where each one runs."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

from waypost import Client, MQError, Status
from waypost.console import actions, lists, problems, reads
from waypost.console.fleet import Fleet

_THREADS = 64


def _by_name(*functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {each.__name__: each for each in functions}


# These answer at once, from memory.
_LISTS = _by_name(
    problems.overview,
    lists.machines,
    lists.machine,
    lists.queues,
    lists.charts,
    lists.outgoing,
    lists.failures,
    lists.servers,
)
_READS = _by_name(reads.queue, reads.messages, reads.message, reads.explain)
_ACTIONS = _by_name(actions.mend, actions.create, actions.send, actions.pause)
NAMES = {"connection", "count", *_LISTS, *_READS, *_ACTIONS}


class Calls:
    def __init__(self, client: Client, fleet: Fleet) -> None:
        self._client, self._fleet = client, fleet
        self._threads = ThreadPoolExecutor(_THREADS)
        self._under_way: dict[str, asyncio.Future[Any]] = {}

    async def call(self, name: str, arguments: dict[str, Any]) -> object:
        fleet = self._fleet
        fleet.note_visit()
        if name == "connection":
            return lists.connection(fleet) | {"actions": len(self._under_way)}
        if name in _LISTS:
            return _LISTS[name](fleet, **arguments)
        if fleet.lost:  # Or it would take effect minutes later, when its user has given up.
            raise MQError(Status.MQ_ERROR_SERVICE_NOT_AVAILABLE, fleet.lost)
        if name in _ACTIONS:
            return await asyncio.shield(self._start_once(name, arguments))
        if name == "count":
            return await self._count(**arguments)
        if name == "explain" and not fleet.is_administrator:
            arguments.pop("machine", None)
        return await self._start(_READS[name], arguments)

    async def _count(self, names: list[str], only: dict[str, Any]) -> object:
        """With no names, it counts a group in every queue that has it."""
        if not names and (group := only.get("group")):
            names = [r["name"] for r in lists.failure_rows(self._fleet) if r["group"] == group]
        arguments = {"names": names, "only": only, "is_given_up": (is_given_up := Event())}
        try:
            return await self._start(actions.count, arguments)
        finally:
            is_given_up.set()

    def _start(
        self, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> asyncio.Future[Any]:
        work = partial(function, self._client, **arguments)
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _start_once(self, name: str, arguments: dict[str, Any]) -> asyncio.Future[Any]:
        """An action outlives its page. The same one, asked for meanwhile, only waits for it."""

        def finish(action: asyncio.Future[actions.Report]) -> None:
            del self._under_way[key]
            if not action.cancelled() and not action.exception():
                for machine in (self._fleet.here, *action.result().machines):
                    self._fleet.ask_again(machine)

        if (key := json.dumps([name, arguments], sort_keys=True)) not in self._under_way:
            self._under_way[key] = self._start(_ACTIONS[name], arguments)
            self._under_way[key].add_done_callback(finish)
        return self._under_way[key]
