"""Drives one link: finds its machine, calls it, and tries again."""

import asyncio
import logging
import sys
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, TypeAlias

import grpc

from queuemanager.cluster.connections import UNTIL_IT_ENDS
from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.resolver import Resolver
from queuemanager.cluster.routing import Routing
from queuemanager.engine import Command, StoredMessages
from queuemanager.engine.commands.links import FanOut, FirstPosition
from queuemanager.engine.commands.missing import CompareTallies
from queuemanager.engine.commands.pieces import ReadPiece, Whole
from queuemanager.engine.tallies import Tally
from queuemanager.forwarding.link import Link, LinkState
from queuemanager.runner import Runner
from waypost.model import limits, values
from waypost.model.errors import MQError
from waypost.model.names import Name, fans_out
from waypost.model.refusals import away_since
from waypost.model.status import Status
from waypost.serving.tasks import Signal
from waypost.v1 import link_pb2 as pb
from waypost.v1.link_pb2_grpc import LinkServiceStub
from waypost.wire.channels import read, write
from waypost.wire.credentials import PRIORITY, WAIT
from waypost.wire.errors import cause, refusal_in

log = logging.getLogger("waypost.queuemanager")

# With more links than this, each waits longer between tries.
_MANY_LINKS = 1000
_SECONDS_FOR_THE_LAST_FRAME = 10.0
_SECONDS_BETWEEN_LOOKS = 1.0

_Call: TypeAlias = "grpc.aio.StreamStreamCall[pb.ForwardRequest, pb.ForwardResponse]"
_FAILURES = (MQError, grpc.aio.AioRpcError, TimeoutError, ConnectionError)


@dataclass
class Network:
    """What every sender uses."""

    runner: Runner
    directory: DirectoryClient
    resolver: Resolver
    routing: Routing
    large_frames: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    """Bounds the memory for machines of the first release, which take no pieces."""


class Sender:
    def __init__(self, link: Link, network: Network, all_senders: Sized) -> None:
        self.link = link
        self.retry_at: float | None = None
        self.new_messages = Signal()
        self.changed = Signal()
        """Something changed that may let the link go on, or stop it."""
        self.moved = Signal()
        """It has fanned some messages out, or has stopped."""
        self._is_away = False
        """Its machine's hub has said so, and is now asked to hold the call until it is back."""
        self._network, self._all_senders = network, all_senders
        self._run, self._streams = network.runner.run, network.runner.engine.streams

    @property
    def state(self) -> str:
        """As `waypost outgoing list` shows it."""
        if self._streams.is_paused(self.link.destination):
            return "paused"
        if self._network.directory.taken_offline:
            return "offline"
        if self.link.state is LinkState.CONNECTED and not self.problem:
            return "connected"
        return "unresolved" if self.link.state is LinkState.UNRESOLVED else "waiting"

    @property
    def problem(self) -> str:
        """Why it makes no progress, if that is known."""
        if (seconds := self.link.seconds_stalled(monotonic())) and not self._is_away:
            return f"{self.link.next_hop} has not answered on this link for {seconds:.0f} s."
        return self.link.last_error

    @property
    def is_stopped(self) -> bool:
        """Fanning out is local work, so it goes on offline."""
        offline = self.state == "offline" and not fans_out(self.link.destination)
        return offline or self.state == "paused"

    def next_stream(self) -> str | None:
        waiting = self._streams.to(self.link.destination)
        return next((each.guid for each in waiting if each.priority == self.link.priority), None)

    async def run(self) -> None:
        """Empties the streams, oldest first, and ends when none is left."""
        while stream := self.next_stream():
            started = monotonic()
            try:
                if self.is_stopped:
                    self.moved.notify()
                    await self.changed.wait(limits.LINK_IDLE_SECONDS)
                else:
                    await self._send(stream)
            except _FAILURES as error:
                await self._back_off(error, monotonic() - started)

    async def _back_off(self, error: Exception, waited: float) -> None:
        link = self.link
        refusal = refusal_in(error) or error
        problem = str(refusal) if isinstance(refusal, MQError) else None
        problem = problem or f"{link.next_hop} does not answer ({cause(error)})."
        self._is_away = isinstance(refusal, MQError) and bool(away_since(refusal.message))
        if not link.last_error:
            log.warning("Messages for %s are waiting. %s", link.destination, problem)
        wait = link.fail(problem, max(1, len(self._all_senders) / _MANY_LINKS))
        wait = max(wait - waited, 0)
        self.retry_at = asyncio.get_running_loop().time() + wait
        self.moved.notify()
        await self.changed.wait(wait)
        self.retry_at = None

    async def _send(self, stream: str) -> None:
        link, resolver, name = self.link, self._network.resolver, self.link.destination
        try:
            members = await resolver.expand(name) if fans_out(name) else None
            route = await resolver.locate(name) if members is None else None
            if route is None and members is None:
                await resolver.hosted(name)
        except MQError:
            link.state, link.next_hop = LinkState.UNRESOLVED, ""
            raise
        link.state = LinkState.WAITING
        if route is None:
            while await self._run(FanOut(stream, members)):
                pass
            link.succeed()
            self.moved.notify()
            return
        routing = self._network.routing
        address, headers = routing.next_hop(route)
        link.next_hop = routing.describe(address)
        headers += ((PRIORITY, str(link.priority)),)
        headers += ((WAIT, "1"),) if self._is_away else ()
        # Once it has said why it waits, it is in no hurry.
        patience = UNTIL_IT_ENDS if link.last_error else None
        async with routing.connect(address, self._is_away, patience) as connection:
            call = LinkServiceStub(connection.channel).Forward(metadata=headers)
            try:
                await self._forward(stream, call)
            finally:
                call.cancel()
                link.disconnect()

    async def _forward(self, stream: str, call: _Call) -> None:
        link = self.link
        first, runner = link.connect(stream, monotonic()), self._network.runner
        response: pb.ForwardResponse | None
        response = await begin_call(runner, call, first, link.destination, link.priority)
        self._is_away = False
        if link.needs and response and response.HasField("held"):
            await self._confirm(response)
            if not (response := await self._wait_for_room(stream, call)):
                return
        while True:
            await self._fill_window(call, response)
            if link.unanswered or link.state is LinkState.REFUSED:
                response = await _answer(call)
            elif self.is_stopped:
                return
            elif await self._wait_for_messages(stream):
                response = None
            else:
                break
        # This lets the other machine forget the stream. If it is lost, that only keeps a record.
        with suppress(*_FAILURES):
            async with asyncio.timeout(_SECONDS_FOR_THE_LAST_FRAME):
                await write(call, link.empty_frame(monotonic()))
                await _answer(call)

    async def _wait_for_room(self, stream: str, call: _Call) -> pb.ForwardResponse | None:
        """Gives None if the message that needs the room has gone meanwhile, or the link stops."""
        needs, first = self.link.needs, await self._run(FirstPosition(stream))
        await write(call, self.link.ask_for_room(monotonic()))
        answer = asyncio.ensure_future(_answer(call))
        try:
            while not (await asyncio.wait([answer], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
                if self.is_stopped or not first or first != await self._run(FirstPosition(stream)):
                    return None
        finally:
            answer.cancel()
        self.link.needs = needs if answer.exception() else 0
        return answer.result()

    async def _fill_window(self, call: _Call, answer: pb.ForwardResponse | None) -> None:
        link = self.link
        # The answer and the next frame share a commit.
        commands = self._commands_for(answer) if answer else []
        while not self.is_stopped and (command := link.transmit()):
            if isinstance(command, ReadPiece) and not link.takes_pieces:
                await asyncio.gather(*map(self._run, commands))
                return await self._send_in_one_frame(call, command)
            *_, content = await asyncio.gather(*map(self._run, [*commands, command]))
            commands.clear()
            if isinstance(content, Whole):
                link.begin(content)
            elif not isinstance(content, StoredMessages):
                await self._write_piece(call, content)
            elif content.ids:
                await write(call, link.frame(content, None, monotonic(), values.now()))
            else:
                return None
        for each in commands:
            await self._run(each)
        return None

    async def _send_in_one_frame(self, call: _Call, command: ReadPiece) -> None:
        link = self.link
        async with self._network.large_frames:
            await self._write_piece(call, await self._run(replace(command, size=sys.maxsize)))
            while link.unanswered and link.state is LinkState.CONNECTED:
                await self._confirm(await _answer(call))

    async def _write_piece(self, call: _Call, read: tuple[pb.Piece, StoredMessages] | None) -> None:
        if not read:
            raise MQError(
                Status.MQ_ERROR_OPERATION_CANCELLED, "A message was removed as it crossed."
            )
        await write(call, self.link.frame(read[1], read[0], monotonic(), values.now()))

    async def _confirm(self, answer: pb.ForwardResponse) -> None:
        for command in self._commands_for(answer):
            await self._run(command)

    def _commands_for(self, answer: pb.ForwardResponse) -> list[Command[Any]]:
        link, failed = self.link, self.link.last_error
        command = link.confirm(answer, monotonic())
        if failed and not link.last_error:
            log.info("Messages for %s are moving again", link.destination)
        return [command] if command else []

    async def _wait_for_messages(self, stream: str) -> bool:
        is_current = stream == self._streams.current_guid(self.link.destination, self.link.priority)
        if is_current and not self._streams.get(stream):
            await self.new_messages.wait(limits.LINK_IDLE_SECONDS)
        return self._streams.get(stream) is not None


async def begin_call(
    runner: Runner, call: _Call, first: pb.ForwardRequest, destination: Name, priority: int
) -> pb.ForwardResponse:
    """Gives the first answer, once both ends know of any messages that have gone missing."""
    first.link = runner.engine.tallies.key(destination, priority)
    link = runner.engine.tallies.sent.get(first.link)
    known = link.tally if link else Tally()
    await write(call, first)
    answer = await _answer(call)
    compare = CompareTallies(destination, priority, known, answer)
    if answer.instance and (tally := await runner.run(compare)):
        first.tally.CopyFrom(tally)
        await write(call, first)
        answer.tally.CopyFrom((await _answer(call)).tally)
        await runner.run(compare)
    return answer


async def _answer(call: _Call) -> pb.ForwardResponse:
    if (response := await read(call)) is None:
        raise ConnectionError("it hung up")
    return response
