"""Whether this machine is online, offline or in a workgroup, and its one way to the directory."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from itertools import count
from time import monotonic
from typing import TypeVar

import grpc

from queuemanager.cluster.connections import (
    UNTIL_IT_ENDS,
    Connection,
    Connections,
    NotConnected,
    StillDialling,
)
from queuemanager.cluster.peers import Peers
from queuemanager.cluster.uplink import Uplink
from queuemanager.engine.events import LinksChanged
from queuemanager.runner import Runner
from waypost.model.backoff import Backoff
from waypost.model.callers import Caller
from waypost.model.cluster import Mode
from waypost.model.errors import DirectoryUnavailable, MQError, in_doubt
from waypost.model.status import Status
from waypost.serving.tasks import Signal
from waypost.v1 import directory_pb2 as pb
from waypost.v1.directory_pb2_grpc import DirectoryAdminServiceStub, DirectoryServiceStub
from waypost.wire.channels import read, responses
from waypost.wire.credentials import HOPS, Metadata, on_behalf
from waypost.wire.errors import LATE, cause, never_sent, refusal_in
from waypost.wire.requests import add_request_id

log = logging.getLogger("waypost.queuemanager")

T = TypeVar("T")
Q = TypeVar("Q")
OnUpdate = Callable[[pb.AttachResponse], Awaitable[None]]

# On a quick line these leave time to fail over, or to refuse, within 3 s.
_SILENCE = 1.5
_DEADLINE = 2.7
_SECONDS_BEFORE_TRYING_ANOTHER = 1.0
_RETRY = 0.3
# After a refusal the line works, and each try costs its owner money.
_LONGEST_WAIT, _LONGEST_WAIT_AFTER_A_REFUSAL = 10.0, 30.0


class DirectoryStub(DirectoryServiceStub, DirectoryAdminServiceStub):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        DirectoryServiceStub.__init__(self, connection.channel)
        DirectoryAdminServiceStub.__init__(self, connection.channel)


class DirectoryClient:
    def __init__(
        self,
        runner: Runner,
        servers: Sequence[str],
        peers: Peers,
        connections: Connections,
        uplink: Uplink | None,
    ) -> None:
        self.taken_offline = runner.engine.taken_offline
        """An administrator has cut the machine off from the directory and from other machines."""
        self.server = ""
        self.changed = Signal()
        self.on_refused: list[Callable[[MQError], object]] = []
        """These hear why the directory or the hub does not let this machine attach."""
        self.has_tried = False
        self._engine, self._identity = runner.engine, runner.engine.identity
        self._servers = uplink.addresses[:1] if uplink else servers
        self._peers, self._connections, self._uplink = peers, connections, uplink
        self._stub: DirectoryStub | None = None
        self._attachment: grpc.aio.Call | None = None
        self._failures: dict[str, str] = {}
        self._backoff = Backoff(first=_RETRY)
        self._attempts: set[asyncio.Timeout] = set()
        runner.on(LinksChanged, self._follow_administrator)
        if uplink:
            uplink.on_attached.append(self._search_again)
            uplink.on_attached.append(lambda: peers.running(uplink.hub, uplink.instance))
            uplink.on_refused = self.on_refused

    @property
    def configured(self) -> bool:
        return self._uplink.has_directory if self._uplink else bool(self._servers)

    @property
    def mode(self) -> Mode:
        if self.taken_offline or (self._uplink and not self._uplink.is_attached):
            return Mode.OFFLINE
        if not self.configured:
            return Mode.WORKGROUP
        return Mode.ONLINE if self._stub else Mode.OFFLINE

    @property
    def reason(self) -> str:
        if self.taken_offline:
            return "An administrator took it offline; `waypost online` brings it back."
        if self.mode is not Mode.OFFLINE:
            return ""
        if self._uplink and not self._uplink.is_attached:
            return self._uplink.failure
        return " ".join(self._failures.values()) or "No directory server has answered yet."

    async def wait_for_first_try(self) -> None:
        """Just after the start, the mode is not known yet."""
        if not self.has_tried:
            await self.wait_while_searching()

    async def keep_telling(
        self, is_due: asyncio.Event, tell: Callable[[], Awaitable[None]]
    ) -> None:
        """Runs `tell` whenever the event is set, and again until the directory has heard it."""
        backoff = Backoff(first=1, longest=60)
        while await is_due.wait():
            is_due.clear()
            try:
                if self.configured:
                    await tell()
                backoff.reset()
            except MQError:
                await self.changed.wait(backoff.next())
                is_due.set()

    async def check(self) -> None:
        """A tunnel is silent while nothing changes, so this asks if the server is still there."""
        await self.wait_for_first_try()
        stub = self._stub
        if stub and (tunnel := stub.connection.tunnel) and stub.connection.users == 1:
            if not await tunnel.answers(_SILENCE):
                self._leave(stub)
            if stub is not self._stub:
                await self.wait_while_searching()

    @asynccontextmanager
    async def for_another(self) -> AsyncIterator[grpc.aio.Channel]:
        """For passing another machine's call on to the directory."""
        self.require_directory()
        await self.check()
        await self.wait_while_searching()
        if not self._stub:
            raise MQError(
                Status.MQ_ERROR_NO_DS,
                f"The way to the directory is through {self._identity.name}, which is offline. "
                f"{self.reason}",
            )
        with (connection := self._stub.connection).in_use():
            yield connection.channel

    async def wait_while_searching(self, seconds: float = _DEADLINE) -> None:
        """Waits, briefly, while there are servers left to try."""
        if self._searching:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self._searching:
                        await self.changed.wait()

    def require_directory(self) -> None:
        if not self.configured:
            raise MQError(
                Status.MQ_ERROR_UNSUPPORTED_OPERATION,
                f"Machine {self._identity.name} is in a workgroup, with no directory. Use private "
                f"queues (./private$/name) and DIRECT= names, or start it with --directory.",
            )

    async def ask(
        self,
        method: Callable[[DirectoryStub], "grpc.aio.UnaryUnaryMultiCallable[Q, T]"],
        request: Q,
        caller: Caller | None = None,
    ) -> T:
        """Makes a call, on the next server if this one is lost. It takes effect once."""
        metadata, changes, unanswered = self._for(caller), add_request_id(request), 0

        async def attempt(stub: DirectoryStub) -> T:
            nonlocal unanswered
            unanswered += 1
            try:
                return await method(stub)(request, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                unanswered -= bool(refusal_in(error) or never_sent(error))
                raise

        try:
            return await self._with_retries(attempt)
        except DirectoryUnavailable as error:
            raise (in_doubt(error) if changes and unanswered else error) from None

    async def stream(
        self,
        method: Callable[[DirectoryStub], "grpc.aio.UnaryStreamMultiCallable[Q, T]"],
        request: Q,
        caller: Caller | None = None,
    ) -> AsyncGenerator[T, None]:
        async def start(
            stub: DirectoryStub,
        ) -> tuple[DirectoryStub, T | None, AsyncGenerator[T, None]]:
            stream = responses(method(stub)(request, metadata=self._for(caller)))
            return stub, await anext(stream, None), stream

        source, response, rest = await self._with_retries(start)
        async with aclosing(rest):
            try:
                while response is not None:
                    yield response
                    async with source.connection.while_answering(_DEADLINE):
                        response = await anext(rest, None)
            except grpc.aio.AioRpcError as error:
                raise refusal_in(error) or self._unavailable(cause(error)) from None
            except TimeoutError:
                raise self._unavailable("it stopped answering") from None
            if self._stub is not source:
                raise self._unavailable("it was left midway")

    async def keep_attached(
        self, myself: Callable[[], pb.AttachRequest], on_update: OnUpdate
    ) -> None:
        """Stays with one server for as long as it answers, then tries the next."""
        for turn in count():
            while self.taken_offline or not self.configured:
                await self.changed.wait()
            started, addresses = monotonic(), self._addresses
            await self._try(addresses[turn % len(addresses)], myself, on_update)
            if not self._searching:
                # A try that met silence has waited already.
                await self.changed.wait(
                    started + self._backoff.next() / len(addresses) - monotonic()
                )

    @property
    def _addresses(self) -> list[str]:
        """The servers, and then the routing server, which passes directory calls on."""
        via = self._identity.via
        with suppress(MQError):
            if self._servers and via and (address := self._peers.address_of(via)):
                return list(dict.fromkeys([*self._servers, address]))
        return list(dict.fromkeys(self._servers))

    @property
    def _searching(self) -> bool:
        untried = not self._stub and any(each not in self._failures for each in self._addresses)
        return untried and self.configured and not self.taken_offline

    def _follow_administrator(self, _: LinksChanged) -> None:
        if (offline := self._engine.taken_offline) != self.taken_offline:
            log.info("An administrator set the machine %s", "offline" if offline else "online")
            self.taken_offline = offline
            self._detach()
            self._search_again()

    def _search_again(self) -> None:
        self._failures.clear()
        self._backoff.reset()
        self.changed.notify()

    def _for(self, caller: Caller | None) -> Metadata:
        me = self._identity.name
        return ((HOPS, me.lower()), *(on_behalf(caller, me) if caller else ()))

    async def _try(
        self, address: str, myself: Callable[[], pb.AttachRequest], on_update: OnUpdate
    ) -> None:
        refusal, why, has_failed = None, "it hung up", True
        try:
            async with self._connect(address) as connection:
                through = self._uplink.address if self._uplink else address
                if self.configured:
                    await self._follow(through, connection, myself(), on_update)
        except (grpc.aio.AioRpcError, TimeoutError, NotConnected) as error:
            refusal = refusal_in(error)
            why, has_failed = cause(error), not isinstance(error, StillDialling)
        except MQError as error:
            refusal = error
        finally:
            was_online, self.has_tried = self._stub is not None, True
            self._detach()
        if refusal:
            for listener in self.on_refused:
                listener(refusal)
        self._backoff.longest = _LONGEST_WAIT_AFTER_A_REFUSAL if refusal else _LONGEST_WAIT
        if self.taken_offline or not self.configured:
            return
        failure = f"The directory server at {address} does not answer ({why})."
        failure = refusal.message if refusal else failure
        is_logged_by_uplink = self._uplink and not self._uplink.is_attached
        if has_failed and failure != self._failures.get(address) and not is_logged_by_uplink:
            log.warning("%s", failure)
        # A server that was lost just now gets a second try, after the others.
        if refusal or not was_online or why == LATE:
            self._failures[address] = failure

    def _connect(self, address: str) -> AbstractAsyncContextManager[Connection]:
        if self._uplink:
            return self._uplink.connect()
        patience = _SECONDS_BEFORE_TRYING_ANOTHER if self._addresses[1:] else UNTIL_IT_ENDS
        return self._connections.to(address, patience)

    async def _follow(
        self, address: str, connection: Connection, myself: pb.AttachRequest, on_update: OnUpdate
    ) -> None:
        stub = DirectoryStub(connection)
        self._attachment = call = stub.Attach(myself, metadata=self._for(None))
        try:
            async with connection.while_answering(_SILENCE):
                response = await read(call)
            while response is not None and not self.taken_offline:
                await on_update(response)
                if not self._stub:
                    log.info("Online, through %s", address)
                    self._stub, self.server = stub, address
                    self._search_again()
                # Outside a tunnel, a server speaks every 0.4 s.
                response = await read(call, None if connection.tunnel else _SILENCE)
        except TimeoutError:
            self._leave(stub)
            raise

    def _leave(self, stub: DirectoryStub) -> None:
        """Gives up on a silent server, unless messages or a fleet's calls share the connection."""
        if stub.connection.users == 1:
            stub.connection.close(LATE)
            if stub is self._stub:
                self._stub = None

    def _detach(self) -> None:
        if self._attachment:
            self._attachment.cancel()
        # A call to a frozen server would otherwise use up the time that the next server needs.
        while self._attempts:
            self._attempts.pop().reschedule(0)
        self._stub, self._attachment, self.server = None, None, ""
        self.changed.notify()

    async def _with_retries(self, call: Callable[[DirectoryStub], Awaitable[T]]) -> T:
        self.require_directory()
        deadline = monotonic() + _DEADLINE
        while (left := deadline - monotonic()) > 0:
            await self.wait_while_searching(left)
            if not (stub := self._stub):
                self.require_directory()
                raise self._unavailable()
            try:
                async with asyncio.timeout(None) as attempt:
                    self._attempts.add(attempt)
                    async with stub.connection.while_answering(_SILENCE):
                        return await call(stub)
            except grpc.aio.AioRpcError as error:
                if refusal := refusal_in(error):
                    raise refusal from None
            except TimeoutError:
                if stub is self._stub and stub.connection.tunnel:
                    self._leave(stub)
            finally:
                self._attempts.discard(attempt)
            if self._stub is stub:
                await self.changed.wait(_RETRY)
        raise self._unavailable(LATE)

    def _unavailable(self, why: str = "") -> MQError:
        state = f"lost the directory ({why})." if why else f"is offline. {self.reason}"
        return MQError(
            Status.MQ_ERROR_NO_DS,
            f"This needs the directory, and machine {self._identity.name} {state} "
            f"Private queues and sends by format name still work.",
        )
