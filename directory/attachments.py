"""Sends a machine its updates, for as long as it is attached."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from directory import records
from directory.index import Change
from directory.machines import Machines, key_of
from directory.replica import Replica
from directory.revocations import RevocationRecords, is_revocation
from directory.servers import Servers
from waypost.model import limits
from waypost.model.cluster import Machine
from waypost.model.errors import MQError
from waypost.v1 import directory_pb2 as pb
from waypost.wire.codec import encode
from waypost.wire.pages import pages

_HEARTBEAT = 0.4
# A fleet attaches all at once, after its hub's restart, and must not hold up other calls.
_ADMITTED_AT_ONCE = 8


@lru_cache(maxsize=4096)
def _host_of(value: bytes) -> str:
    return pb.QueueRecord.FromString(value).queue.machine


class Attachments:
    def __init__(
        self, replica: Replica, machines: Machines, servers: Servers, revocations: RevocationRecords
    ) -> None:
        self._replica, self._machines = replica, machines
        self._servers, self._revocations = servers, revocations
        self._admitting = asyncio.Semaphore(_ADMITTED_AT_ONCE)

    async def attach(
        self,
        machine: Machine,
        foreign: Sequence[Machine],
        heartbeat: bool,
        revocations_checksum: bytes,
        replace_lost: bool,
    ) -> AsyncIterator[pb.AttachResponse]:
        if replace_lost and (lost := await self._machines.lost(machine)):
            yield encode({"lost": lost}, pb.AttachResponse)
            return
        machine = replace(machine, server=self._replica.name, retired=False, connector=None)
        hosts = {str(machine.guid)}
        foreign_machines = {each.guid: each for each in foreign}

        def track_foreign(known: Machine) -> None:
            """A connector also gets updates for the queues of its foreign machines."""
            if known.connector == machine.guid:
                hosts.add(str(known.guid))
                foreign_machines[known.guid] = known

        def concerns(value: bytes) -> bool:
            """A thousand shops must not each hear of all the others."""
            other = records.machine(value)
            return not (machine.dials_out and other.dials_out) or other.guid == machine.guid

        def wanted(change: Change) -> bool:
            if change.key.startswith(records.QUEUES):
                return _host_of(change.new or change.old or b"") in hosts
            if not change.key.startswith(records.MACHINES):
                return is_revocation(change)
            if change.new:
                track_foreign(records.machine(change.new))
            return any(concerns(value) for value in (change.old, change.new) if value)

        self._servers.attached[machine.instance] += 1
        try:
            for turn in itertools.count():
                resync = self._replica.resyncs
                async with self._admitting:
                    await self._machines.admit(machine, first=turn == 0)
                for each in [f for f in foreign_machines.values() if not f.retired]:
                    if not self._replica.index.get(key_of(each)):
                        with suppress(MQError):
                            await self._machines.register_foreign(each)
                stored = list(filter(concerns, self._replica.index.under(records.MACHINES)))
                for value in stored:
                    track_foreign(records.machine(value))
                with self._replica.subscribe(True, wanted) as subscription:
                    known = map(pb.Machine.FromString, stored)
                    for at, page in enumerate(list(pages(known)) or [[]]):
                        response = pb.AttachResponse(machines=page)
                        if not at:
                            response.MergeFrom(self._resync(revocations_checksum))
                        yield _as_shown_to(machine, response)
                    while resync == self._replica.resyncs and not subscription.overflowed:
                        changes = await subscription.take(
                            limits.PAGE, _HEARTBEAT if heartbeat else None
                        )
                        if any(_needs_resync(machine, change) for change in changes):
                            break
                        for some in pages(changes, lambda c: len(c.new or b"")):
                            yield _as_shown_to(machine, _attach_response(some))
                        if heartbeat and not changes:
                            yield pb.AttachResponse()
        finally:
            self._servers.attached -= Counter([machine.instance])

    def _resync(self, checksum: bytes) -> pb.AttachResponse:
        known = self._revocations.known
        known.add(self._revocations.stored())
        revocations = [] if checksum == known.checksum else known.all()
        answer = {
            "resync": True,
            "revocations": revocations,
            "revocations_checksum": known.checksum,
        }
        return encode(answer, pb.AttachResponse)


def _needs_resync(machine: Machine, change: Change) -> bool:
    """Whether the directory has lost or replaced something of this machine's."""
    if change.key == key_of(machine):
        if not change.new:
            return True
        new = records.machine(change.new)
        return new.retired or (new.instance, new.server) != (machine.instance, machine.server)
    if change.new is None and change.old and change.key.startswith(records.QUEUES):
        return not pb.QueueRecord.FromString(change.old).deleted
    return False


def _attach_response(changes: list[Change]) -> pb.AttachResponse:
    response = pb.AttachResponse()
    for change in changes:
        if change.new is not None:
            if is_revocation(change):
                response.revocations.add().MergeFromString(change.new)
            elif change.key.startswith(records.QUEUES):
                response.records.add().MergeFromString(change.new)
            else:
                response.machines.add().MergeFromString(change.new)
    return response


def _as_shown_to(machine: Machine, response: pb.AttachResponse) -> pb.AttachResponse:
    for other in response.machines if machine.edge else ():
        if other.guid != str(machine.guid):
            other.ClearField("security")
    return response
