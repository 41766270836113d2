"""The machine's status and its outgoing queues. These answer even while the disk is stalled."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.enrolment import Enrolment
from queuemanager.cluster.registration import Registration
from queuemanager.cluster.routing import Routing
from queuemanager.diagnostics.daemons import Daemons, readiness
from queuemanager.engine import QueueRef
from queuemanager.engine.commands.inspection import OldestAges
from queuemanager.engine.usage import DEAD_LETTERS
from queuemanager.forwarding.outgoing import Outgoing
from queuemanager.runner import Runner
from waypost.model import limits
from waypost.model.cluster import NO_SYNCHRONOUS_STANDBY, MachineStatus, Mode, OutgoingQueue
from waypost.model.names import POISON, Name
from waypost.serving.expiry import Expiries
from waypost.version import version

SECONDS_FOR_THE_DISK = 1.0
"""A figure that needs the store is left out if it takes longer than this."""


@dataclass
class Status:
    runner: Runner
    directory: DirectoryClient
    routing: Routing
    outgoing: Outgoing
    expiries: Expiries
    enrolment: Enrolment
    daemons: Daemons | None
    """For a machine in PostgreSQL."""
    registration: Registration
    is_starting: bool = True

    def machine(self) -> MachineStatus:
        engine, directory = self.runner.engine, self.directory
        me = engine.identity
        return MachineStatus(
            name=me.name,
            guid=me.guid,
            address=me.address,
            via=self.routing.via,
            dials_out=me.dials_out,
            edge=me.edge,
            mode=directory.mode,
            reason=directory.reason,
            cut_off=directory.taken_offline,
            directory=directory.server,
            remembered=() if directory.mode is Mode.ONLINE else self._remembered(),
            outgoing=engine.usage.outgoing.depth,
            dead_letters=sum(engine.usage.of(each).depth for each in DEAD_LETTERS),
            poison=sum(engine.usage.of(r).depth for r in engine.usage.in_use() if r.part == POISON),
            size=engine.usage.machine.size,
            quota_kib=engine.quota_kib,
            version=version(),
            active_address=self.daemons.active if self.daemons else "",
            standbys=self.daemons.standbys if self.daemons else (),
        )

    def warnings(self) -> tuple[str, ...]:
        is_exposed = self.daemons and not self.daemons.has_synchronous_standby
        of_database = [NO_SYNCHRONOUS_STANDBY] if is_exposed else []
        return (*of_database, *self.expiries.warnings(), *self.enrolment.warnings())

    def readiness(self) -> tuple[bool, str]:
        if problem := self.registration.problem or "putting its queues in place" * self.is_starting:
            return False, problem
        return readiness(self.daemons) if self.daemons else (True, "ok")

    async def outgoing_queues(
        self, wanted: Callable[[Name], bool] = lambda name: True
    ) -> list[OutgoingQueue]:
        streams = self.runner.engine.streams
        names = {*streams.paused(), *(name for name, _ in self.outgoing.senders)}
        found = {}
        for number, name in enumerate(sorted(names, key=lambda name: name.key), 1):
            if wanted(name):
                found[self._describe(name)] = [stream.queue for stream in streams.to(name)]
            if not number % limits.PAGE:
                await asyncio.sleep(0)
        ages = await self.oldest_ages([ref for refs in found.values() for ref in refs])
        return [
            replace(queue, oldest_age=max((ages[r] for r in refs if r in ages), default=None))
            for queue, refs in found.items()
        ]

    async def oldest_ages(self, queues: Sequence[QueueRef]) -> dict[QueueRef, float]:
        ages: dict[QueueRef, float] = {}
        with suppress(TimeoutError):
            for start in range(0, len(queues), step := limits.PAGE // 4):
                async with asyncio.timeout(SECONDS_FOR_THE_DISK):
                    ages |= await self.runner.run(OldestAges(queues[start : start + step]))
        return ages

    def _remembered(self) -> tuple[str, ...]:
        """A workgroup's machine has none but those whose hub it is."""
        known = self.routing.peers.others(self.runner.engine.identity.guid)
        is_offline = self.directory.mode is Mode.OFFLINE
        return tuple(each.name for each in known if is_offline or each.dials_out)

    def _describe(self, name: Name) -> OutgoingQueue:
        engine = self.runner.engine
        usages = [engine.usage.of(stream.queue) for stream in engine.streams.to(name)]
        senders, size = self.outgoing.to(name), sum(usage.size for usage in usages)
        sender = max(senders, key=lambda each: (each.problem, each.link.unanswered), default=None)
        window = sender.link.window if sender and sender.state == "connected" else None
        rate = window.rate if window and sender and sender.link.knows_rate else None
        retry_at = sender.retry_at if sender else None
        return OutgoingQueue(
            destination=str(name),
            path=engine.directory.path_of(name),
            state=sender.state if sender else "paused",
            next_hop=sender.link.next_hop if sender else "",
            depth=sum(usage.depth for usage in usages),
            size=size,
            last_error=sender.problem if sender else "",
            next_retry=retry_at and max(0, retry_at - asyncio.get_running_loop().time()),
            bytes_per_second=rate,
            round_trip=window.round_trip if window else None,
            time_to_drain=size / rate if rate else None,
        )
