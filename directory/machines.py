"""Registers machines, and removes them."""

import uuid
from dataclasses import replace
from functools import partial

from directory import records
from directory.queues import Queues
from directory.reader import Reader
from directory.replica import Replica
from directory.revocations import RevocationRecords
from directory.servers import Servers
from directory.writer import WriteAttempt, Writer
from waypost.model import trust
from waypost.model.callers import MACHINE, Caller, routed_machine
from waypost.model.cluster import Machine, find_machine, routing_chain
from waypost.model.errors import MQError, check_version, invalid, quote
from waypost.model.refusals import NEW_IDENTITY, STILL_RUNNING, not_for_an_edge, removed
from waypost.model.rights import Security
from waypost.model.status import Status
from waypost.model.trust import Revocation
from waypost.serving.revocations import audit_revocation
from waypost.wire.requests import RequestId

# These mean that the store cannot take a write now, not that the machine was refused.
_STORE_TROUBLE = (Status.MQ_ERROR_NO_DS, Status.MQ_ERROR_DS_IS_FULL)


def key_of(machine: Machine) -> str:
    return f"{records.MACHINES}{machine.guid}"


class Machines:
    """The registry of queue managers and foreign machines."""

    def __init__(
        self,
        replica: Replica,
        reader: Reader,
        writer: Writer,
        servers: Servers,
        queues: Queues,
        revocations: RevocationRecords,
    ) -> None:
        self._replica = replica
        self._reader = reader
        self._writer = writer
        self._servers = servers
        self._queues = queues
        self._revocations = revocations

    def origin_of(self, server: Caller, origin: str, method: str) -> Caller:
        """Believes a machine's routing servers. It is by attaching that a machine names them."""
        if method == "Attach":
            return routed_machine(server, origin, [server.user.removeprefix(MACHINE)])
        named = partial(find_machine, self._reader.machines())
        machine = named(origin)
        return routed_machine(server, origin, routing_chain(machine, named) if machine else [])

    async def lost(self, machine: Machine) -> Machine | None:
        """The one whose place it is to take. None if it has that one's GUID already."""
        await self._replica.catch_up()
        name, others = machine.name.lower(), self._reader.machines()
        lost = next((m for m in others if m.name.lower() == name and not m.retired), None)
        if not lost or lost.connector:
            raise MQError(
                Status.MQ_ERROR_MACHINE_NOT_FOUND,
                "The directory has no queue manager of that name. Check --name or, for a new "
                "machine, leave out --replace-lost.",
            )
        if machine.edge and not lost.dials_out:
            raise not_for_an_edge(lost.name)
        if lost.guid == machine.guid:
            return None
        if await self._servers.is_attached(lost.server, lost.instance):
            raise MQError(
                Status.MQ_ERROR_MACHINE_EXISTS,
                STILL_RUNNING.format(_whereabouts(lost)),
            )
        return lost

    async def find(self, name: str) -> Machine:
        """A fresh read, by name or by GUID."""
        await self._replica.catch_up()
        if value := self._replica.index.get(records.MACHINES + name.strip().strip("{}").lower()):
            return records.machine(value)
        if not (machine := find_machine(self._reader.machines(), name.strip())):
            raise MQError(
                Status.MQ_ERROR_MACHINE_NOT_FOUND,
                f"No machine {quote(name)} is registered. `waypost machine list` shows them.",
            )
        return machine

    async def add_foreign(self, name: str, connector: str, request: RequestId) -> Machine:
        if (host := await self.find(connector)).connector or host.edge:
            raise invalid(
                f"{host.name} is foreign itself or an edge, and so cannot be a connector."
            )
        foreign = Machine(uuid.uuid4(), name, "", connector=host.guid)
        return await self.register_foreign(foreign, request)

    async def register_foreign(self, machine: Machine, request: RequestId | None = None) -> Machine:
        claim = records.machine_claim(machine.name)

        async def decide(attempt: WriteAttempt) -> Machine:
            host_key = f"{records.MACHINES}{machine.connector}"
            value, owner, host = await attempt.read_for_write(key_of(machine), claim, host_key)
            if not host or records.machine(host).retired:
                raise MQError(Status.MQ_ERROR_MACHINE_NOT_FOUND, "Its connector has been removed.")
            if owner and not value:
                (value,) = await attempt.read(f"{records.MACHINES}{owner.decode()}")
            if not value:
                # Rewriting the connector's record makes a concurrent removal of it retry.
                attempt.put(host_key, host)
                attempt.put(claim, machine.guid)
                attempt.put(key_of(machine), machine)
                return machine
            if (known := records.machine(value)).connector != machine.connector:
                raise MQError(
                    Status.MQ_ERROR_MACHINE_EXISTS,
                    f"A machine {known.name} is registered already. `waypost machine remove` frees "
                    f"the name.",
                )
            return known

        return await self._writer.write(decide, request)

    async def require_host(self, caller: Caller, machine: Machine) -> None:
        """Only the machine itself, or a foreign machine's connector, may act as its host."""
        host = await self.find(str(machine.connector)) if machine.connector else machine
        caller.require_machine(host.name)

    async def set_security(
        self, name: str, given: Security, if_version: int | None, request: RequestId
    ) -> None:
        found = await self.find(name)

        async def decide(attempt: WriteAttempt) -> None:
            (value,) = await attempt.read_for_write(key_of(found))
            old = records.machine(value) if value else found
            check_version(f"The list of machine {old.name}", old.security_version, if_version)
            security = Security(access=given.access, audit=given.audit).over(old.security)
            version = old.security_version + 1
            attempt.put(key_of(old), replace(old, security=security, security_version=version))

        await self._writer.write(decide, request)

    async def remove(self, name: str, caller: Caller, request: RequestId) -> None:
        found = await self.find(name)
        claim = records.machine_claim(found.name)

        async def sign_out(attempt: WriteAttempt) -> Machine:
            """With no instance on record, the machine cannot attach again without a write."""
            (value,) = await attempt.read_for_write(key_of(found))
            machine = records.machine(value) if value else found
            await self._require_unused(machine)
            attempt.put(key_of(machine), replace(machine, instance=""))
            return machine

        async def retire(attempt: WriteAttempt) -> None:
            value, owner = await attempt.read_for_write(key_of(found), claim)
            machine = records.machine(value) if value else found
            if machine.instance and not machine.edge:
                raise _running(machine)
            await self._replica.catch_up()
            await self._require_unused(signed_out)
            if owner == str(machine.guid).encode():
                attempt.delete(claim)
            attempt.put(key_of(machine), replace(machine, retired=True))

        # Retiring comes last, so that a removal that was cut short can be run again by name. A
        # machine that starts before then publishes its queues again.
        if found.edge and not found.retired:
            await self._revocations.publish([revocation := Revocation(found.name, trust.now())])
            audit_revocation(revocation, caller)
        signed_out = await self._writer.write(sign_out)
        await self._queues.unlist(found.guid)
        await self._writer.write(retire, request)
        await self._queues.unlist(found.guid)

    async def _require_unused(self, machine: Machine) -> None:
        may_run = machine.instance and not machine.edge  # An edge's key is revoked instead.
        if may_run and await self._servers.is_attached(machine.server, machine.instance):
            raise _running(machine)
        for foreign in self._reader.machines():
            if foreign.connector == machine.guid and not foreign.retired:
                raise MQError(
                    Status.MQ_ERROR_ILLEGAL_OPERATION,
                    f"{machine.name} is the connector of {foreign.name}. Remove that one first.",
                )

    async def admit(self, machine: Machine, first: bool) -> None:
        claim = records.machine_claim(machine.name)

        async def decide(attempt: WriteAttempt) -> None:
            value, owner = await attempt.read(key_of(machine), claim)
            if owner and owner.decode() != str(machine.guid):
                raise MQError(
                    Status.MQ_ERROR_MACHINE_EXISTS,
                    f"The name {machine.name} belongs to machine {owner.decode()}, and this one is "
                    f"{machine.guid}. If the old disk is gone for good, start this one empty with "
                    f"--restore-from or, with no backup, add --replace-lost. To give up the old "
                    f"one's queues instead, run `waypost machine remove {machine.name}` on another "
                    f"machine" + (", and then invite it again." if machine.edge else "."),
                )
            known = records.machine(value) if value else None
            if (
                known
                and known.edge
                and not machine.edge
                and claim != records.machine_claim(known.name)
            ):
                # After the store was wiped, an edge may have been quicker to claim the GUID.
                attempt.delete(records.machine_claim(known.name))
                known = None
            if known:
                await self._check_against(machine, known, first)
            else:
                await attempt.read_for_write()
            admitted = machine
            # The machine's cached access list is used only if the directory's is older. An edge
            # could claim that of any list.
            if known and (machine.edge or known.security_version >= machine.security_version):
                kept = {"security": known.security, "security_version": known.security_version}
                admitted = replace(machine, **kept)  # type: ignore[arg-type]
            if known != admitted:
                attempt.put(claim, machine.guid)
                attempt.put(key_of(machine), admitted)

        try:
            await self._writer.write(decide, edge=machine.name.lower() if machine.edge else "")
        except MQError as error:
            # A known machine may stay attached while etcd is down. The next resync restarts
            # `attach`'s outer loop, which registers it properly.
            value = self._replica.index.get(key_of(machine))
            if error.status not in _STORE_TROUBLE or not value:
                raise
            await self._check_against(machine, records.machine(value), first)

    async def _check_against(self, machine: Machine, known: Machine, first: bool) -> None:
        if known.name.lower() != machine.name.lower() or known.connector:
            raise MQError(
                Status.MQ_ERROR_MACHINE_EXISTS, f"The GUID {known.guid} is machine {known.name}'s."
            )
        if known.retired:
            raise removed(known)
        if machine.edge and not known.dials_out:
            raise not_for_an_edge(known.name)
        if not first and known.instance == machine.instance and known.server != machine.server:
            raise MQError(Status.MQ_ERROR_STALE_HANDLE, f"It has moved to server {known.server}.")
        # A new instance at the same address is a restart, even if the old connection is still open.
        # A hub sees to that itself, for the machines that dial out to it.
        is_restart = first and known.address == machine.address
        is_restart &= not machine.dials_out or known.via == machine.via
        if known.instance == machine.instance or is_restart:
            return
        if await self._servers.is_attached(known.server, known.instance):
            where = _whereabouts(known)
            raise MQError(
                Status.MQ_ERROR_MACHINE_EXISTS,
                f"Machine {known.name} ({known.guid}) is already running {where}. In a "
                f"failover on PostgreSQL that passes by itself. Otherwise this data folder is a "
                f"clone. To make it a machine of its own, {NEW_IDENTITY}.",
            )


def _whereabouts(machine: Machine) -> str:
    return f"behind {machine.via}" if machine.dials_out else f"at {machine.address}"


def _running(machine: Machine) -> MQError:
    return MQError(
        Status.MQ_ERROR_ILLEGAL_OPERATION,
        f"{machine.name} is running. Stop it or take it offline before removing it.",
    )
