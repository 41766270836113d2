"""The receiving end of a link."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from queuemanager.cluster.registration import Registration
from queuemanager.cluster.relay import Relay
from queuemanager.cluster.resolver import Resolver
from queuemanager.engine.commands.links import AcceptForwarded, LacksRoom
from queuemanager.forwarding.spool import Spool
from queuemanager.runner import Runner
from waypost.model import limits, values
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError, invalid
from waypost.model.grammar import machine_name, parse_name
from waypost.model.names import Name, is_read_only
from waypost.serving.calls import Call
from waypost.serving.fences import Fences
from waypost.serving.limits import RateLimit
from waypost.v1 import link_pb2 as pb

T = TypeVar("T")

# Two machines' steady clocks drift apart by far less than this.
_DRIFT = 0.001
_SECONDS_BETWEEN_CLEAN_UPS = 600


class _TimeOnTheWire:
    """Tells how much longer a request took than the quickest, with no need for clocks to agree."""

    def __init__(self) -> None:
        self._quickest = math.inf

    def add_to_ages(self, request: pb.ForwardRequest) -> None:
        if request.HasField("sent_at") and math.isfinite(request.sent_at):
            took = monotonic() * (1 - _DRIFT) - request.sent_at
            self._quickest = min(self._quickest, took)
            if request.ages:
                request.ages[:] = [age + took - self._quickest for age in request.ages]


class Receiver:
    def __init__(
        self,
        runner: Runner,
        resolver: Resolver,
        relay: Relay,
        registration: Registration,
        data: Path,
    ) -> None:
        self._runner, self._resolver, self._relay = runner, resolver, relay
        self._registration = registration
        self._fences, self._spool = Fences(), Spool(data)
        self._spool_thread = ThreadPoolExecutor(1, "spool")
        self._one_whole_in_memory = asyncio.Lock()
        # Each stream leaves a record, for as long as its queue exists.
        self._new_streams = RateLimit("new links", limits.EDGE_NEW_STREAMS)

    async def receive(
        self, frames: AsyncIterator[pb.ForwardRequest], call: Call
    ) -> AsyncIterator[pb.ForwardResponse]:
        fenced = tally = source = ""
        wire, has_record = _TimeOnTheWire(), False
        await self._registration.require_own_name()
        async with AsyncExitStack() as stack:
            async for frame in frames:
                wire.add_to_ages(frame)
                self._relay.arrived(call)
                call.caller.require_machine(frame.source)
                key = f"link/{values.argument('stream', values.guid, frame.stream)}"
                if is_first := not fenced:
                    await stack.enter_async_context(self._fences.hold(fenced := key))
                    tally = _tally_key(frame)
                name, source = parse_name(frame.destination), source or frame.source
                if key != fenced or frame.source != source or is_read_only(name):
                    raise invalid("A call carries one stream, to a queue that takes sends.")
                # Positions may have gaps, so a frame must never be taken if the one before it was
                # not. Hence one at a time, and any failure ends the call.
                edge = call.caller.edge
                if edge and not has_record and frame.batch.bodies:
                    self._new_streams.require(edge)
                if edge and frame.HasField("tally"):
                    self._new_streams.spend(edge)
                accept = AcceptForwarded(key, name, frame, call.caller, tally)
                response, retry_later = await self._take(accept, call)
                # An empty first frame only asks for the position that is stored already.
                only_asked = is_first and not frame.batch.bodies
                if edge and response.mark and not (has_record or only_asked):
                    self._new_streams.charge(edge, 1)
                has_record |= bool(response.mark and (response.tally.position or not tally))
                if is_first and tally:
                    me = self._runner.engine.identity
                    response.machine, response.instance = me.name, me.instance
                if is_first and frame.HasField("sent_at"):
                    response.held.MergeFrom(await self._in_thread(self._spool.held, frame.stream))
                    response.held.SetInParent()
                yield response
                if retry_later:
                    raise retry_later

    async def drop_unused_pieces(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CLEAN_UPS)
            await self._in_thread(self._spool.drop_unused)

    async def _take(
        self, accept: AcceptForwarded, call: Call
    ) -> tuple[pb.ForwardResponse, MQError | None]:
        name, frame = accept.name, accept.request
        is_piece = frame.HasField("piece")
        if is_piece and not frame.piece.last:
            await self._in_thread(self._spool.add, frame, call.caller.edge)
            return pb.ForwardResponse(), None
        if is_piece or frame.batch.bodies:
            await self._resolver.hosted(name)
        if not is_piece:
            await self._wait_for_room(name, frame, call)
            return await self._runner.run(accept)
        async with self._one_whole_in_memory:
            whole = await self._in_thread(self._spool.joined, frame, call.caller.edge)
            response, retry_later = await self._runner.run(replace(accept, request=whole))
        if not retry_later:
            await self._in_thread(self._spool.drop, frame.stream)
        return response, retry_later

    async def _wait_for_room(self, name: Name, frame: pb.ForwardRequest, call: Call) -> None:
        backoff = Backoff()
        while frame.needs and await self._runner.run(LacksRoom(name, frame.needs)):
            # Asking for its pieces keeps them from being dropped meanwhile.
            await self._in_thread(self._spool.held, frame.stream)
            await asyncio.sleep(backoff.next())
            self._relay.arrived(call)

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._spool_thread, work, *arguments
        )


def _tally_key(first: pb.ForwardRequest) -> str:
    if not first.link:
        return ""
    source = values.argument("source", machine_name, first.source).lower()
    return f"tally/{source}/{values.argument('link', values.guid, first.link)}"
