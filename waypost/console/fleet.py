"""Keeps asking the machines how they are, so that the page's lists need wait for none of them.

It asks only while a page is open, and the more machines there are, the less often it asks each.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from waypost import AccessDenied, Client, MQError, QueueInfo, Server
from waypost.console.history import READINGS
from waypost.console.machine import Grouping, Watched, group_failures, last_two_times
from waypost.model.values import fold
from waypost.operations.survey import MachineView, ask, members

T = TypeVar("T")

_AT_ONCE, _GROUPINGS = 32, 16
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_MACHINE = 2.0, 120.0, 0.03
# A question takes at most a tenth of a line's time, or of a busy machine's.
_PAUSE_PER_SECOND_TAKEN = 10
_SECONDS_UNTIL_LOST, _SECONDS_UNTIL_IDLE, _SECONDS_BETWEEN_GROUPINGS = 2.5, 30.0, 60.0
_TICK, _SECONDS_BETWEEN_HEARTBEATS = 0.1, 0.5
# Opening it needs no right, no disk and no directory.
_ALWAYS_THERE = "DIRECT=OS:.\\SYSTEM$;JOURNAL"


class Fleet:
    def __init__(self, client: Client) -> None:
        self.here, self.mode = "", ""
        self.machines: dict[str, Watched] = {}
        """By folded name."""
        self.foreign: list[MachineView] = []
        self.servers: list[Server] = []
        self.registered: list[QueueInfo] = []
        """The directory's public queues, which stand in for those of silent machines."""
        self.directory_problem = ""
        self.refusal = ""
        """Why its own queue manager would not say who the machines are."""
        self.is_administrator = False
        self.totals = deque[tuple[float, int, int, float, float]](maxlen=READINGS)
        """The time, the messages in queues and in outgoing queues, and the rates in and out."""
        self._client, self._threads = client, ThreadPoolExecutor(2 * _AT_ONCE)
        self._heard, self._heartbeat_error = time.monotonic(), ""
        self._wanted_until = 0.0
        self._grouping: set[Watched] = set()

    @property
    def lost(self) -> str:
        """Why nothing here is current, if that is so."""
        if self.silence > _SECONDS_UNTIL_LOST:
            silent = f"The queue manager at {self._client.address} does not answer."
            return self._heartbeat_error or silent
        return self.refusal

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def note_visit(self) -> None:
        self._wanted_until = time.monotonic() + _SECONDS_UNTIL_IDLE

    def ask_again(self, name: str) -> None:
        """After a change to a machine."""
        if machine := self.machines.get(fold(name)):
            machine.is_due, machine.grouped = True, Grouping()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_heartbeat())
                tasks.create_task(self._repeat(self._list_machines))
                tasks.create_task(self._repeat(self._list_public_queues))
                tasks.create_task(self._repeat(self._add_up))
                while True:
                    await self._until_wanted()
                    for machine in self._due():
                        machine.is_being_asked, machine.is_due = True, False
                        tasks.create_task(self._ask(machine))
                    for machine in self.machines.values():
                        is_free = machine not in self._grouping and len(self._grouping) < _GROUPINGS
                        if is_free and machine.needs_grouping:
                            self._grouping.add(machine)
                            tasks.create_task(self._group(machine))
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        work = partial(function, *arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def _until_wanted(self) -> None:
        await asyncio.sleep(_TICK)
        while time.monotonic() > self._wanted_until or self.silence > _SECONDS_UNTIL_LOST:
            await asyncio.sleep(_TICK)

    async def _repeat(self, work: Callable[[], Awaitable[None]]) -> None:
        took = last_two_times()
        while True:
            await self._until_wanted()
            started = time.monotonic()
            await work()
            took.append(time.monotonic() - started)
            await asyncio.sleep(min(_pause_after(min(took)), 2 * self._usual_pause))

    async def _keep_heartbeat(self) -> None:
        while True:
            try:
                await self._call(self._client.open, _ALWAYS_THERE)
                self._heard, self._heartbeat_error = time.monotonic(), ""
            except MQError as error:
                self._heartbeat_error = error.message
            await asyncio.sleep(_SECONDS_BETWEEN_HEARTBEATS)

    async def _list_machines(self) -> None:
        try:
            found = await self._call(members, self._client)
            if not self.here:
                with suppress(AccessDenied):
                    await self._call(self._client.admin.outgoing)
                    self.is_administrator = True
        except MQError as error:
            self.refusal = error.message
            return
        self.here, self.mode, self.refusal = found.own.name, found.own.mode, ""
        self.servers, self.directory_problem = found.servers, found.problem
        listed = {fold(each.name): each for each in found.machines if each.mode != "foreign"}
        listed.setdefault(fold(self.here), MachineView(self.here))
        now = {name: self.machines.get(name) or Watched(view) for name, view in listed.items()}
        if found.problem:  # Only the directory can say that a machine is gone.
            self.machines |= now
        else:
            self.machines = now
            self.foreign = [each for each in found.machines if each.mode == "foreign"]

    async def _list_public_queues(self) -> None:
        if any(each.is_silent for each in self.machines.values()):
            with suppress(MQError):
                self.registered = await self._call(lambda: list(self._client.lookup()))

    async def _add_up(self) -> None:
        machines = self.machines.values()
        if not machines or any(each.asked is None for each in machines):
            return
        queues = [queue for each in machines if each.answers for queue in each.queues]
        rates = [rate for _, history in queues if (rate := history.latest_rates)]
        depth = sum(queue.depth or 0 for queue, _ in queues)
        outgoing = sum(each.view.waiting or 0 for each in machines)
        arrived, removed = (round(sum(each[at] for each in rates), 1) for at in (0, 1))
        if not self.totals or time.monotonic() - self.totals[-1][0] > self._usual_pause / 2:
            self.totals.append((time.monotonic(), depth, outgoing, arrived, removed))

    @property
    def _usual_pause(self) -> float:
        return max(_SHORTEST_PAUSE, len(self.machines) * _PAUSE_PER_MACHINE)

    def _due(self) -> list[Watched]:
        """Its own machine and the hubs come first, and as often as in a small cluster."""
        machines, now, usual = self.machines, time.monotonic(), self._usual_pause
        central = {fold(name) for name in {self.here, *(m.view.via for m in machines.values())}}
        due = []
        for name, each in machines.items():
            pause = max(_pause_after(min(each.took)), 0 if name in central else usual)
            if not each.is_being_asked and (each.is_due or now - (each.asked or 0) > pause):
                due.append((name not in central, not each.is_due, each.asked or 0, name))
        room = _AT_ONCE - sum(each.is_being_asked for each in machines.values())
        return [machines[name] for *_, name in sorted(due)[: max(room, 0)]]

    async def _ask(self, machine: Watched) -> None:
        started, old = time.monotonic(), machine.view
        view = MachineView(old.name, old.address, old.via, old.dials_out)
        await self._call(ask, self._client, self.here, view)
        if self.silence < _SECONDS_UNTIL_LOST:  # Otherwise its silence says nothing of the machine.
            machine.note(view)
            machine.took.append(time.monotonic() - started if machine.answers else 0)
        machine.is_being_asked = False

    async def _group(self, machine: Watched) -> None:
        """Apart from `_ask`, since it reads every dead letter, which can take much longer."""
        started, counts = time.monotonic(), machine.failed_counts
        machine.grouped = Grouping(counts, started, started)
        found = await self._call(group_failures, self._client, machine.view)
        machine.failures = {name: found.get(name, old) for name, old in machine.failures.items()}
        if machine.grouped.counts is counts:  # Unless an action has changed them meanwhile.
            pause = (time.monotonic() - started) * _PAUSE_PER_SECOND_TAKEN
            has_failed = any(isinstance(each, str) for each in found.values())
            again = _SHORTEST_PAUSE * 5 if has_failed else _SECONDS_BETWEEN_GROUPINGS
            machine.grouped = Grouping(counts, started + pause, started + max(pause, again))
        self._grouping.remove(machine)


def _pause_after(seconds_taken: float) -> float:
    return min(max(_SHORTEST_PAUSE, seconds_taken * _PAUSE_PER_SECOND_TAKEN), _LONGEST_PAUSE)
