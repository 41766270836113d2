"""The machines that only dial out, as their hub sees them. Any queue manager can be a hub."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple
from uuid import UUID

from queuemanager.cluster.connections import Connection
from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.enrolment import Enrolment
from queuemanager.cluster.peers import Peers
from queuemanager.engine.commands.hub import SetHubRecord
from queuemanager.runner import Runner
from waypost.model import limits, values
from waypost.model.callers import denied
from waypost.model.cluster import Machine, dial_out_address
from waypost.model.errors import MQError, invalid
from waypost.model.grammar import machine_name, other_names
from waypost.model.refusals import NEW_IDENTITY, away, removed
from waypost.model.status import Status
from waypost.serving.calls import Call
from waypost.serving.limits import RateLimit
from waypost.serving.tasks import Signal
from waypost.tunnel.tunnel import Tunnel
from waypost.v1 import link_pb2 as pb

log = logging.getLogger("waypost.queuemanager")

_SECONDS_TO_TELL_A_CLONE = 2.0
_SECONDS_TO_WAIT = 60.0


class _Attached(NamedTuple):
    machine: Machine
    tunnel: Tunnel


class Hub:
    def __init__(
        self, runner: Runner, directory: DirectoryClient, peers: Peers, enrolment: Enrolment
    ) -> None:
        self._enrolment, self._away = enrolment, runner.engine.hub.away
        self._new_identities = RateLimit("new identities", limits.EDGE_NEW_IDENTITIES)
        self._runner, self._directory, self._peers = runner, directory, peers
        self._identity, self._started = runner.engine.identity, values.now()
        self._attached: dict[UUID, _Attached] = {}
        self._arrivals: dict[UUID, Signal] = {}

    @property
    def attached(self) -> int:
        return len(self._attached)

    def absences(self) -> dict[str, float]:
        """For each machine whose hub this is: the seconds that it has been away, or 0."""
        me, now = self._identity, values.now()
        own = (
            m
            for m in self._peers.others(me.guid)
            if m.dials_out and m.via.lower() == me.name.lower()
        )
        return {
            m.name: 0 if m.guid in self._attached else (now - self._away_since(m)) / 1e6
            for m in own
        }

    def _away_since(self, machine: Machine) -> int:
        return self._away.get(str(machine.guid)) or self._started

    @asynccontextmanager
    async def connect(self, machine: Machine, wait: bool) -> AsyncIterator[Connection]:
        if wait and machine.guid not in self._attached:
            await self._arrivals.setdefault(machine.guid, Signal()).wait(_SECONDS_TO_WAIT)
        if not (attached := self._attached.get(machine.guid)):
            since = self._away_since(machine)
            refusal = self._enrolment.refusal_of(machine.name)
            raise away(machine.name, self._identity.name, values.from_micros(since), refusal)
        yield Connection(attached.tunnel.channel, attached.tunnel)

    async def attach(self, request: pb.AttachToHubRequest, call: Call) -> None:
        """Serves AttachToHub, for as long as the machine stays."""
        if self._identity.edge:
            raise denied(f"{self._identity.name} is an edge, and so cannot be a hub.")
        if not call.tunnel or call.hops:
            raise invalid("AttachToHub is called through a tunnel of the machine's own.")
        machine = self._checked(request, call)
        await self._take_over_from_earlier(machine, call.tunnel)
        self._attached[machine.guid] = attached = _Attached(machine, call.tunnel)
        try:
            await self._learn(machine)
            log.info("Machine %s has attached", machine.name)
            self._note_away(machine, None)
            if call.certificate:
                self._enrolment.remember(call.certificate)
            self._peers.running(machine.name, machine.instance)
            self._arrivals.pop(machine.guid, Signal()).notify()
            while True:
                answer = pb.AttachToHubResponse(
                    name=self._identity.name,
                    has_directory=self._directory.configured,
                    trust_version=self._enrolment.authority.trust_version,
                    instance=self._identity.instance,
                )
                await call.write(answer)
                while answer.trust_version == self._enrolment.authority.trust_version:
                    await self._enrolment.authority.changed.wait()
        finally:
            if self._attached.get(machine.guid) is attached:
                del self._attached[machine.guid]
                log.info("Machine %s is away", machine.name)
                self._note_away(machine, values.now())

    def _checked(self, request: pb.AttachToHubRequest, call: Call) -> Machine:
        given, me = request.machine, self._identity
        name = values.argument("name", machine_name, given.name)
        guid = values.argument("guid", values.guid, given.guid)
        call.caller.require_machine(name)
        if guid == me.guid or name.lower() == me.name.lower():
            raise _exists(f"The hub itself is machine {me.name} ({me.guid}).")
        if (known := self._peers.machine(guid)) and known.name.lower() != name.lower():
            raise _exists(f"The GUID {guid} is machine {known.name}'s.")
        if known and known.retired and self._directory.configured:
            raise removed(known)
        address = dial_out_address(name, guid)
        return Machine(
            guid,
            name,
            address,
            instance=given.instance,
            via=me.name,
            dials_out=True,
            edge=call.caller.is_edge,
            also_known_as=()
            if call.caller.is_edge
            else values.argument("also_known_as", other_names, given.also_known_as),
        )

    async def _take_over_from_earlier(self, machine: Machine, tunnel: Tunnel) -> None:
        """An earlier tunnel may be dead, with nobody told. If another process answers, it stays."""
        namesake = self._peers.named(machine.name) or machine
        for guid in {machine.guid, namesake.guid}:
            while (old := self._attached.get(guid)) and not old.tunnel.why_closed:
                is_other = old.machine.instance != machine.instance or old.tunnel is tunnel
                if is_other and await old.tunnel.answers(_SECONDS_TO_TELL_A_CLONE):
                    raise _exists(
                        f"Machine {old.machine.name} ({guid}) is attached already. In a failover "
                        f"on PostgreSQL that passes by itself. Otherwise, to make this "
                        f"data folder a machine of its own, {NEW_IDENTITY}."
                    )
                old.tunnel.close("it has dialled again")

    async def _learn(self, machine: Machine) -> None:
        """Only the directory, if there is one, may change what is known: this could be a clone."""
        is_known = self._peers.machine(machine.guid) or self._peers.named(machine.name)
        if not (is_known and self._directory.configured):
            if machine.edge and not self._peers.machine(machine.guid):
                self._new_identities.spend(machine.name.lower())
            await self._peers.remember([machine])

    def _note_away(self, machine: Machine, since: int | None) -> None:
        if self._peers.machine(machine.guid):
            self._runner.start(SetHubRecord(self._away, str(machine.guid), since))


def _exists(message: str) -> MQError:
    return MQError(Status.MQ_ERROR_MACHINE_EXISTS, message)
