"""Which machine a call goes to next, and over which connection."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from queuemanager.cluster.connections import Connection, Connections
from queuemanager.cluster.hub import Hub
from queuemanager.cluster.peers import Peers, Route
from queuemanager.cluster.uplink import Uplink
from queuemanager.engine.identity import Identity
from waypost.model.cluster import Machine, routing_chain
from waypost.model.errors import MQError, quote
from waypost.model.status import Status
from waypost.model.values import DEFAULT_PORT
from waypost.wire.credentials import HOPS, ONWARD, TO, Metadata


@dataclass
class Routing:
    identity: Identity
    peers: Peers
    connections: Connections
    hub: Hub
    uplink: Uplink | None

    @property
    def via(self) -> str:
        """This machine's routing server or hub."""
        return self.uplink.hub if self.uplink else self.identity.via

    def next_hop(self, route: Route, hops: tuple[str, ...] = ()) -> tuple[str, Metadata]:
        """The address to call, and the call's headers. `hops` is the way that it came so far."""
        me, target = self.identity.name.lower(), self.peers.at(route)
        headers = ((TO, str(route.machine or "")), (HOPS, ",".join([*hops, me])))
        onward = (*headers, (ONWARD, route.address))
        # From the destination outwards, through its routing servers.
        chain = self.chain(target) if target else []
        if me in chain:
            nearer = chain[max(chain.index(me) - 1, 0)]
        elif self.uplink:
            if self.via.lower() in hops:
                raise _loop([*hops, me, self.via])
            return (
                self.uplink.address,
                headers if route.address in self.uplink.addresses else onward,
            )
        elif self.identity.via:
            nearer = self.identity.via.lower()
        elif len(set(chain)) < len(chain):
            raise _loop(chain)
        else:
            nearer = chain[-1] if chain else ""
        address = route.address if nearer in ("", *chain[:1]) else self._address_of(nearer)
        if address == route.address:
            return address, headers
        if nearer in (*hops, me):
            raise _loop([*hops, me, nearer])
        return address, onward

    def connect(
        self, next_hop: str, wait: bool = False, patience: float | None = None
    ) -> AbstractAsyncContextManager[Connection]:
        """With `wait`, a machine that is away from this hub is given a while to come back."""
        if self.uplink and next_hop in self.uplink.addresses:
            return self.uplink.connect()
        if machine := self._dialling_out(next_hop):
            return self.hub.connect(machine, wait)
        return self.connections.to(next_hop, patience)

    def describe(self, address: str) -> str:
        """For users. A machine that only dials out has no real address."""
        return machine.name if (machine := self._dialling_out(address)) else address

    def chain(self, machine: Machine) -> list[str]:
        return routing_chain(machine, self.peers.named)

    def _dialling_out(self, address: str) -> Machine | None:
        machine = self.peers.at(Route(address))
        return machine if machine and machine.dials_out else None

    def _address_of(self, server: str) -> str:
        if address := self.peers.address_of(server):
            return address
        if not self.peers.may_dial(route := Route(f"{server}:{DEFAULT_PORT}")):
            raise MQError(
                Status.MQ_ERROR_MACHINE_NOT_FOUND,
                f"Machine {self.identity.name} does not know the routing server {quote(server)}. "
                f"Start that machine, or give its address with --peer.",
            )
        return route.address


def _loop(names: list[str]) -> MQError:
    return MQError(
        Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE,
        f"The route is a loop: {' to '.join(names)}. Change one of these machines' --via.",
    )
