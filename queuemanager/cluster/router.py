"""The routing server: it passes other machines' frames on unread, and stores nothing.

So deduplication stays between a link's two ends. A hub is a routing server too.
"""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import grpc

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.peers import Peers, Route
from queuemanager.cluster.relay import Relay
from queuemanager.cluster.resolver import Resolver
from queuemanager.cluster.routing import Routing
from queuemanager.engine.identity import Identity
from waypost.model import values
from waypost.model.callers import Caller, denied, routed_machine
from waypost.model.errors import MQError, invalid, quote
from waypost.model.refusals import not_for_an_edge
from waypost.model.rights import require_connect
from waypost.model.status import Status
from waypost.model.values import DEFAULT_PORT
from waypost.serving.calls import Call
from waypost.tunnel.calls import Channel
from waypost.wire.credentials import EDGE, HOPS, ON_BEHALF, ONWARD, PRIORITY, TO, WAIT, Metadata
from waypost.wire.errors import cause, refusal_in

_DIRECTORY = "/waypost.v1.Directory"


@dataclass
class Router:
    identity: Identity
    directory: DirectoryClient
    peers: Peers
    routing: Routing
    resolver: Resolver
    relay: Relay

    def origin_of(self, caller: Caller, origin: str, method: str) -> Caller:
        """Believes the origin's own routing servers, and this machine's, which have checked."""
        me, source = replace(self.identity.machine, via=self.routing.via), self.peers.named(origin)
        servers = self.routing.chain(me) + (self.routing.chain(source) if source else [])
        return routed_machine(caller, origin, servers)

    def check_edge(self, name: str) -> None:
        """So that the key which signs edges cannot pose as a machine at head office."""
        if name == self.identity.name.lower() or self.peers.is_dialled(name):
            raise not_for_an_edge(name)

    def passes_on(self, method: str, metadata: Mapping[str, Any]) -> bool:
        if not method.startswith("/waypost.") or method.endswith("/OpenTunnel"):
            return False
        if ONWARD in metadata:
            return not self._is_for_me(metadata.get(TO, ""), metadata[ONWARD].lower())
        return HOPS in metadata and method.startswith(_DIRECTORY)

    async def pass_on(self, method: str, frames: AsyncIterator[bytes], call: Call) -> None:
        given = call.metadata
        kept = tuple((key, given[key]) for key in (ON_BEHALF, PRIORITY, WAIT) if key in given)
        kept += ((EDGE, "1"),) if (edge := call.caller.edge) else ()
        if ONWARD not in given:
            headers = (*kept, (HOPS, self._through_me(call.hops)))
            async with self.directory.for_another() as channel:
                return await self._pipe(channel, method, headers, frames, call, "the directory")
        route = await self._route(given, edge)
        # The GUID is the caller's word, and it is the address that is dialled.
        for target in map(self.peers.at, (route, Route(route.address)) if edge else ()):
            if target and target.edge:
                require_connect(edge, target.name, target.security)
        if not call.hops:
            raise invalid(f"A call to be passed on needs {HOPS}.")
        name = method.rpartition("/")[2]
        async with self.relay.towards(route, name, kept, call.hops) as (channel, headers):
            return await self._pipe(
                channel, method, headers, frames, call, self.routing.describe(route.address)
            )

    def _is_for_me(self, guid: str, address: str) -> bool:
        """A machine that dials out asks its hub to pass on every call, the hub's own too."""
        me = self.identity
        mine = (
            me.address.lower(),
            *(f"{n}:{DEFAULT_PORT}" for n in (me.name.lower(), *me.also_known_as)),
        )
        return guid == str(me.guid) if guid else address in mine

    async def _route(self, given: Mapping[str, Any], edge: str) -> Route:
        """A machine that dials out may know only a GUID or a name, and gives that as the host."""
        guid = values.argument(TO, values.guid, given[TO]) if given.get(TO) else None
        host, _, port = given[ONWARD].rpartition(":")
        known = self.peers.at(Route(given[ONWARD], guid))
        if guid and ((host == str(guid) and not edge) or (known and known.retired)):
            return await self.resolver.route_to(guid) or Route(self.identity.address, guid)
        if known and known.address:
            return Route(known.address, guid)
        if port == str(DEFAULT_PORT) and (route := self.peers.by_name(host)):
            return Route(route.address, guid or route.machine)
        if edge:
            raise MQError(
                Status.MQ_ERROR_MACHINE_NOT_FOUND,
                f"{self.identity.name} knows no machine {quote(host)}, and an edge may reach no "
                f"other address.",
            )
        route = Route(values.argument(ONWARD, values.address, given[ONWARD]), guid)
        if not self.identity.via:
            await self.resolver.require_dialling(route)
        return route

    def _through_me(self, hops: tuple[str, ...]) -> str:
        if (me := self.identity.name.lower()) in hops:
            way = " to ".join([*hops, me])
            raise MQError(Status.MQ_ERROR_NO_DS, f"The way to the directory is a loop: {way}.")
        return ",".join([*hops, me])

    async def _pipe(
        self,
        channel: grpc.aio.Channel,
        method: str,
        headers: Metadata,
        frames: AsyncIterator[bytes],
        call: Call,
        to: str,
    ) -> None:
        if call.caller.edge and not isinstance(channel, Channel):
            raise denied(f"The release of {to} would believe whatever an edge says. Upgrade it.")
        onward: Any = channel.stream_stream(method)(metadata=headers)
        if call.caller.edge and call.tunnel:
            call.tunnel.passed_on.add(onward.stream)
        try:
            await self.relay.pipe(onward, frames, call.write)
        except grpc.aio.AioRpcError as error:
            if refusal := refusal_in(error):
                raise refusal from None
            # No refusal, since the call may have taken effect.
            raise ConnectionError(f"{self.identity.name} lost {to}: {cause(error)}") from None
