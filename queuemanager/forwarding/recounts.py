"""Has links that have nothing to send compare their tallies too, once their receiver restarts."""

import asyncio
import uuid
from contextlib import suppress

from queuemanager.cluster.relay import Relay
from queuemanager.engine import events
from queuemanager.engine.commands.missing import ForgetIdleLinks
from queuemanager.engine.tallies import SentLink
from queuemanager.forwarding.sender import Network, begin_call
from waypost.model import limits
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError
from waypost.serving.tasks import Signal, Tasks
from waypost.v1.link_pb2 import ForwardRequest
from waypost.v1.link_pb2_grpc import LinkServiceStub

_SECONDS_BETWEEN_ROUNDS = 600
_SECONDS_FOR_A_CALL = 60


class Recounts:
    def __init__(self, network: Network, relay: Relay, tasks: Tasks) -> None:
        self._network, self._relay, self._tasks = network, relay, tasks
        self._runner, self._links = network.runner, network.runner.engine.tallies.sent
        self._due: dict[str, tuple[set[str], Signal]] = {}
        """For each machine: the keys of its links that are due, and a way to hurry them."""
        self._heard_of: set[str] = set()
        """The machines whose restarts a directory or a hub tells of."""
        self._runner.on(events.MissingForgotten, lambda e: self._add(self._links.get(e.link)))
        network.routing.peers.on_running.append(self._on_running)

    async def run(self) -> None:
        """Asks the other machines from time to time."""
        await self._network.directory.wait_for_first_try()
        while True:
            with suppress(MQError):
                await self._runner.run(ForgetIdleLinks())
            for link in self._links.values():
                if link.machine not in self._heard_of:
                    self._add(link)
            await asyncio.sleep(min(_SECONDS_BETWEEN_ROUNDS, limits.TALLY_SECONDS))

    def _on_running(self, name: str, instance: str) -> None:
        self._heard_of.add(name.lower())
        for link in self._links.find("machine", name.lower()):
            if link.instance != instance:
                self._add(link)

    def _add(self, link: SentLink | None) -> None:
        if not link:
            return
        if link.machine not in self._due:
            self._due[link.machine] = set(), Signal()
            self._tasks.start(self._serve(link.machine))
        keys, hurry = self._due[link.machine]
        keys.add(link.key)
        hurry.notify()

    async def _serve(self, machine: str) -> None:
        (keys, hurry), backoff = self._due[machine], Backoff(1, _SECONDS_BETWEEN_ROUNDS)
        while keys:
            failed = set()
            while keys:
                try:
                    if link := self._links.get(key := keys.pop()):
                        await self._recount(link)
                except (MQError, ConnectionError, TimeoutError):
                    failed.add(key)
            keys |= failed
            if failed:
                await hurry.wait(backoff.next())
        del self._due[machine]

    async def _recount(self, link: SentLink) -> None:
        """On a stream of its own, which stays empty."""
        name, me = link.destination, self._runner.engine.identity.name
        if not (route := await self._network.resolver.locate(name)):
            return
        first = ForwardRequest(stream=str(uuid.uuid4()), destination=str(name), source=me)
        async with (
            asyncio.timeout(_SECONDS_FOR_A_CALL),
            self._relay.towards(route, "Forward", ()) as (channel, headers),
        ):
            call = LinkServiceStub(channel).Forward(metadata=headers)
            try:
                await begin_call(self._runner, call, first, name, link.priority)
            finally:
                call.cancel()
