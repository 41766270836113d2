"""Where other machines are."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from uuid import UUID

from queuemanager.cluster.dialling import AllowedPeers
from queuemanager.engine.commands.directory_cache import RememberMachines
from queuemanager.runner import Runner
from waypost.model.cluster import Machine, find_machine, routing_chain
from waypost.model.errors import MQError, quote
from waypost.model.names import DirectName
from waypost.model.status import Status
from waypost.model.values import DEFAULT_PORT, host_of
from waypost.v1 import directory_pb2
from waypost.wire.codec import decode


@dataclass(frozen=True)
class Route:
    address: str
    machine: UUID | None = None
    """Who must answer there, if that is known."""


class Peers:
    def __init__(
        self, runner: Runner, configured: Mapping[str, str], allowed: AllowedPeers
    ) -> None:
        self._runner, self._allowed = runner, allowed
        self._configured = {name.lower(): address for name, address in configured.items()}
        self._cache, self._machines = runner.engine.directory, runner.engine.directory.machines
        self.on_running: list[Callable[[str, str], object]] = []

    def running(self, name: str, instance: str) -> None:
        """Tells the listeners which start of a machine is the latest."""
        for listener in self.on_running:
            listener(name, instance)

    async def learn(self, records: Iterable[directory_pb2.Machine]) -> None:
        await self.remember(machines := [decode(each, Machine) for each in records])
        for each in machines:
            if each.instance and not each.retired:
                self.running(each.name, each.instance)

    async def remember(self, given: Iterable[Machine]) -> None:
        machines = [replace(each, server="", instance="") for each in given]
        if any(machine != self.machine(machine.guid) for machine in machines):
            # On a full disk they are still known until the next restart.
            with suppress(MQError):
                await self._runner.run(RememberMachines(machines))

    def machine(self, guid: UUID) -> Machine | None:
        return self._cache.machine(guid)

    def named(self, host: str) -> Machine | None:
        return find_machine(self._cache.called(host), host)

    def meant_by(self, host: str) -> Machine | None:
        """The machine that the host in a queue's name means. An alias comes last."""
        return self.named(host) or self._with_alias(host)

    def _with_alias(self, host: str) -> Machine | None:
        if len(found := self._cache.also_known_as(host)) > 1:
            names = " and ".join(sorted(each.name for each in found)[:5])
            raise MQError(
                Status.MQ_ERROR_INVALID_OWNER,
                f"Machines {names} are all known as {quote(host)}. Leave that in the "
                f"--also-known-as of only one.",
            )
        return found[0] if found else None

    def at(self, route: Route) -> Machine | None:
        """The registered machine that a route leads to."""
        return self.machine(route.machine) if route.machine else self._cache.at(route.address)

    def is_dialled(self, name: str) -> bool:
        """Whether a machine or a peer of this name is known, and does more than dial out."""
        namesakes = [each for each in self._cache.called(name) if each.name.lower() == name]
        return name in self._configured or any(not each.dials_out for each in namesakes)

    def others(self, me: UUID) -> list[Machine]:
        known = self._machines.values()
        return [m for m in known if m.address and m.guid != me and not m.retired]

    def foreign(self, connector: UUID) -> list[Machine]:
        return [m for m in self._machines.values() if m.connector == connector and not m.retired]

    def address_of(self, host: str) -> str | None:
        """Of a configured peer or a known machine."""
        return route.address if (route := self.route(DirectName("OS", host, None, ""))) else None

    def route(self, name: DirectName) -> Route | None:
        """A direct name's route: as spelled, by a configured peer, or by a known machine."""
        if name.protocol == "TCP":
            spelled = Route(f"{name.host}:{name.port or DEFAULT_PORT}")
            if name.port or self.at(spelled) or not self._with_alias(name.host):
                return spelled
        if address := self._configured.get(name.host.lower()):
            return Route(f"{host_of(address)}:{name.port}" if name.port else address)
        if name.port:
            named = (
                m for m in self._cache.called(name.host) if m.name.lower() == name.host.lower()
            )
            host = next((host_of(m.address) for m in named), name.host)
            return Route(f"{host}:{name.port}")
        if (machine := self.meant_by(name.host)) and machine.connector:
            raise MQError(
                Status.MQ_ERROR_UNSUPPORTED_FORMATNAME_OPERATION,
                f"{machine.name} is a foreign machine. It has public queues only, which are named "
                f"by path, label or PUBLIC= name.",
            )
        if machine and self._is_for_the_hub_to_find(machine):
            return Route(f"{machine.name}:{DEFAULT_PORT}")
        return Route(machine.address, machine.guid) if machine else None

    def by_name(self, name: str) -> Route | None:
        """Like `route`, for a peer's name or a machine's own name or alias, not a DNS name."""
        names = [*self._configured, *(each.name.lower() for each in self._cache.called(name))]
        if name.lower() in names:
            return self.route(DirectName("OS", name, None, ""))
        machine = None if self.named(name) else self._with_alias(name)
        return Route(machine.address, machine.guid) if machine else None

    def may_dial(self, route: Route) -> bool:
        if self._runner.engine.identity.dials_out:
            return True  # Its hub does the dialling, and decides.
        machines = [route.address] if self._cache.at(route.address) else []
        return self._allowed.admit(route.address, machines, self._configured.values())

    def _is_for_the_hub_to_find(self, machine: Machine) -> bool:
        """A machine that dials out hears nothing of others that do, so its records may be stale."""
        me = self._runner.engine.identity
        return me.dials_out and me.name.lower() not in routing_chain(machine, self.named)
