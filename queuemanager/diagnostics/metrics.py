"""What a queue manager tells Prometheus."""

import asyncio
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge

from queuemanager.diagnostics.daemons import gauges
from queuemanager.diagnostics.status import SECONDS_FOR_THE_DISK, Status
from queuemanager.diagnostics.traffic import Traffic
from queuemanager.engine import QueueRef
from queuemanager.engine.commands.inspection import MeasureRoom
from queuemanager.engine.usage import SYSTEM
from queuemanager.runner import Runner
from queuemanager.waiting import Waiting
from waypost.model import limits
from waypost.model.cluster import Mode
from waypost.model.grammar import parse_stored_name
from waypost.model.names import POISON, SYSTEM_PATHS, DirectName, Name, PathName, PrivateName
from waypost.serving.metrics import about

_Columns = Mapping[str, tuple[type[Gauge | Counter], str]]
_QUEUE: _Columns = {
    "depth": (Gauge, "Messages in it, locked and delayed ones included."),
    "bytes": (Gauge, "Their size."),
    "oldest_age_seconds": (Gauge, "How long its oldest message has been there."),
    "poison_depth": (Gauge, "Messages in its ;poison subqueue."),
    "arrived": (Counter, "Messages that came into it."),
    "removed": (Counter, "Messages that were received, or left it otherwise."),
    "quota_bytes": (Gauge, "Its quota, if it has one."),
    "delayed": (Gauge, "Its messages that are hidden until later."),
    "locked": (Gauge, "Its messages that receivers hold."),
    "consumers": (Gauge, "Receivers that wait for its messages, or hold some."),
}
_OUTGOING: _Columns = {
    "depth": (Gauge, "Messages that wait for the destination."),
    "bytes": (Gauge, "Their size."),
    "oldest_age_seconds": (Gauge, "How long the oldest has waited."),
    "connected": (Gauge, "Whether its link is up."),
    "bytes_per_second": (Gauge, "The rate at which its link delivers, while it is up."),
    "round_trip_seconds": (Gauge, "Its link's quickest round trip."),
    "time_to_drain_seconds": (Gauge, "How long what waits will take at that rate."),
}
_QUEUES_AT_A_TIME = 50
_Rows = dict[tuple[str, ...], tuple[float | None, ...]]


class Metrics:
    def __init__(
        self, runner: Runner, status: Status, waiting: Waiting, traffic: Traffic, data: Path
    ) -> None:
        self._waiting, self._traffic, self._data = waiting, traffic, data
        self._runner, self._engine, self._status = runner, runner.engine, status
        self._commits = Histogram(
            "waypost_commit_seconds",
            "How long a commit takes, its sync included.",
            registry=None,
            buckets=(0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5),
        )
        runner.on_commit = self._commits.observe

    async def collect(self) -> Iterable[Metric]:
        """The rows are turned into metrics only as they are read, which is on another thread."""
        engine, machine = self._engine, self._status.machine()
        system = [QueueRef(SYSTEM, part) for part in SYSTEM_PATHS]
        in_use = [ref for ref in engine.usage.in_use() if not ref.part or ref in system]
        ages = await self._status.oldest_ages(in_use)
        queues: _Rows = {
            (str(PathName(machine.name, "", suffix=ref.part)),): self._of(ref, ages)
            for ref in system
        }
        for number, queue in enumerate(engine.queues.in_order(), 1):
            if not queue.holder:
                queues[queue.info.path,] = self._of(queue.ref, ages, queue.info.quota_kib)
            if not number % _QUEUES_AT_A_TIME:
                await asyncio.sleep(0)
        outgoing: _Rows = {
            (each.destination, *self._whereabouts(parse_stored_name(each.destination))): (
                each.depth,
                each.size,
                each.oldest_age or 0,
                each.state == "connected",
                each.bytes_per_second,
                each.round_trip,
                each.time_to_drain,
            )
            for each in await self._status.outgoing_queues()
        }
        labels = ["origin", "queue"]
        missing = Gauge("waypost_missing_messages", "Confirmed, and since lost.", labels=labels)
        since = Gauge(
            "waypost_missing_since_timestamp_seconds", "They were sent after this.", labels=labels
        )
        for lost in engine.tallies.missing():
            missing.add_metric([lost.origin, lost.queue], lost.count)
            since.add_metric([lost.origin, lost.queue], lost.since.timestamp())
        mode = Gauge("waypost_mode", "1 for the machine's mode.", labels=["mode"])
        for each in Mode:
            mode.add_metric([each], each is machine.mode)
        room = Gauge("waypost_room_bytes", "What its quota and disk allow.")
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS_FOR_THE_DISK):
                room.add_metric([], (await self._runner.run(MeasureRoom())).size)
        totals = [
            mode,
            about(machine.name),
            Counter(
                "waypost_outgoing_removed",
                "Messages that left outgoing queues.",
                self._traffic.forwarded,
            ),
            Gauge(
                "waypost_dead_letters", "Messages in both dead-letter queues.", machine.dead_letters
            ),
            Gauge(
                "waypost_attached_machines",
                "Machines that have dialled out to this one, and are attached now.",
                self._status.routing.hub.attached,
            ),
            room,
            *self._disk(),
            self._shops(),
            missing,
            since,
            self._status.expiries.metric(),
            *(gauges(self._status.daemons) if self._status.daemons else ()),
            *self._commits.collect(),
        ]
        return chain(
            _families("queue", ["queue"], _QUEUE, queues),
            _families("outgoing", ["destination", "machine", "path"], _OUTGOING, outgoing),
            totals,
        )

    def _of(
        self, queue: QueueRef, ages: Mapping[QueueRef, float], quota_kib: int | None = None
    ) -> tuple[float | None, ...]:
        """An idle queue, as most of 10,000 are, leaves out what only describes a busy one."""
        usage, consumers = self._engine.usage, self._waiting.consumers(queue)
        is_idle = not (usage.of(queue).depth or consumers)
        return (
            *usage.of(queue),
            ages.get(queue, 0),
            None if queue.part else usage.of(QueueRef(queue.id, POISON)).depth,
            self._traffic.arrived[queue],
            self._traffic.removed[queue],
            None if quota_kib is None else quota_kib * limits.KIB,
            None if is_idle else usage.delayed(queue),
            None if is_idle else len(self._engine.locks.on(queue)),
            None if is_idle else consumers,
        )

    def _whereabouts(self, name: Name) -> tuple[str, str]:
        """A destination's machine and path, as far as they are known here."""
        directory = self._engine.directory
        if isinstance(name, PrivateName):
            return (host.name if (host := directory.machine(name.machine)) else ""), ""
        if isinstance(name, DirectName):
            return name.host, "" if name.is_http else str(name.path())
        return (path := directory.path_of(name)).partition("\\")[0], path

    def _disk(self) -> Iterator[Metric]:
        with suppress(OSError):
            disk = shutil.disk_usage(self._data)
            yield Gauge("waypost_disk_bytes", "The size of the data folder's disk.", disk.total)
            yield Gauge("waypost_disk_free_bytes", "What is free of it.", disk.free)

    def _shops(self) -> Metric:
        meaning = "How long a machine that dials out to this one has been away, or 0."
        away = Gauge("waypost_machine_away_seconds", meaning, labels=["machine"])
        for name, seconds in self._status.routing.hub.absences().items():
            away.add_metric([name], seconds)
        return away


def _families(group: str, labels: list[str], columns: _Columns, rows: _Rows) -> Iterator[Metric]:
    for at, (name, (kind, meaning)) in enumerate(columns.items()):
        family = kind(f"waypost_{group}_{name}", meaning, labels=labels)
        for key, row in rows.items():
            if (value := row[at]) is not None:
                family.add_metric(key, value)
        yield family
