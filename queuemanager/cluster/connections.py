"""The connections that this machine dials: one to each address, shared by all its calls."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from time import monotonic

import grpc

from waypost.model.errors import MQError
from waypost.model.limits import MIB
from waypost.serving.tasks import Tasks
from waypost.tunnel.tunnel import Tunnel
from waypost.v1.tunnel_pb2 import TunnelFrame
from waypost.v1.tunnel_pb2_grpc import TunnelServiceStub
from waypost.wire.channels import read, responses, write
from waypost.wire.credentials import Credentials
from waypost.wire.errors import CLOSED, HIDDEN_BY_A_WRITE, LATE, cause, refusal_in

# TCP, TLS and the greeting take about 3 s on a line of 64 kbit/s and 800 ms. A hub that a whole
# fleet dials at once takes longer, and would never catch up if all gave up and dialled again.
SECONDS_TO_DIAL = 20.0
SECONDS_FOR_A_CALLER, _SECONDS_FOR_A_CALLER_AFTER_SILENCE = 10.0, 3.0
UNTIL_IT_ENDS = 2 * SECONDS_TO_DIAL
"""The patience of one who waits for a dial's result."""
_UNUSED_SECONDS, _UNUSED_SECONDS_WITHOUT_TUNNEL = 60.0, 2.0
_SHORTEST_TIMEOUT_WITHOUT_TUNNEL = 2.7
_CLOSED_AT_ONCE = (
    "the connection was closed at once; check that it is up, that both use TLS or neither, and "
    "that its --ca issued this machine's certificate; if it joined with a token, invite it again"
)


class NotConnected(ConnectionError):
    """No connection was made, so nothing was sent."""


class StillDialling(NotConnected):
    """The first dial has not ended yet. A later caller may get its connection."""


class Connection:
    def __init__(self, channel: grpc.aio.Channel, tunnel: Tunnel | None) -> None:
        self.channel, self.tunnel = channel, tunnel
        """A daemon of the first release has no tunnel, and is called directly."""
        self.users = 0
        self.closed = asyncio.Event()
        self._unused: asyncio.TimerHandle | None = None

    @property
    def is_closed(self) -> bool:
        return bool(self.tunnel.why_closed) if self.tunnel else self.closed.is_set()

    def close(self, why: str) -> None:
        self.closed.set()
        if self.tunnel:
            self.tunnel.close(why)

    def while_answering(self, seconds: float) -> AbstractAsyncContextManager[object]:
        """Raises TimeoutError on silence or, where that cannot be told, after a fixed time."""
        if self.tunnel:
            return self.tunnel.while_answering(seconds)
        return asyncio.timeout(max(seconds, _SHORTEST_TIMEOUT_WITHOUT_TUNNEL))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """It closes once it has been unused for a while."""
        if self._unused:
            self._unused.cancel()
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if not self.users and not self.is_closed:
                wait = _UNUSED_SECONDS if self.tunnel else _UNUSED_SECONDS_WITHOUT_TUNNEL
                self._unused = asyncio.get_running_loop().call_later(wait, self.close, CLOSED)


_Dial = asyncio.Future[Connection | MQError | NotConnected]


class Connections:
    def __init__(
        self, credentials: Credentials, compression: bool, tasks: Tasks, hubs: Sequence[str]
    ) -> None:
        self._credentials, self._compression = credentials, compression
        self._tasks, self._hubs = tasks, hubs
        self._dials: dict[str, _Dial] = {}
        self._failures: dict[str, MQError | NotConnected] = {}
        """Of each address whose last dial failed."""
        self._welcoming: set[str] = set()
        """The hub's addresses that answered in their last tunnel."""
        self._options = [
            # A ping costs about 300 bytes. Only a machine that dials out can tell that its hub
            # has lost it, so it pings more often.
            ("grpc.keepalive_time_ms", 10_000 if hubs else 20_000),
            ("grpc.min_reconnect_backoff_ms", int(UNTIL_IT_ENDS * 1000)),
            # The tunnel has a window of its own.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 4 * MIB),
        ]

    @asynccontextmanager
    async def to(self, address: str, patience: float | None = None) -> AsyncIterator[Connection]:
        """When `patience` runs out, the dial goes on, and the last one's failure is raised."""
        dial = self._dials.get(address)
        if not dial or (dial.done() and not _is_open(dial.result())):
            dial = self._dials[address] = asyncio.get_running_loop().create_future()
            self._tasks.start(self._dial_and_keep(address, dial))
        if not dial.done():
            was_silent = str(self._failures.get(address)) == LATE
            usual = _SECONDS_FOR_A_CALLER_AFTER_SILENCE if was_silent else SECONDS_FOR_A_CALLER
            await asyncio.wait([dial], timeout=patience or usual)
        result = dial.result() if dial.done() else self._failures.get(address, StillDialling(LATE))
        if isinstance(result, Exception):
            raise result.with_traceback(None)
        with result.in_use():
            yield result

    async def _dial_and_keep(self, address: str, dial: _Dial) -> None:
        try:
            # A new channel uses a renewed certificate, and looks its host up without delay.
            async with self._credentials.channel(address, self._options) as channel:
                await self._keep(address, channel, dial)
        except (MQError, grpc.aio.AioRpcError, TimeoutError) as error:
            self._failures[address] = failure = _failure_of(error)
            dial.set_result(failure)
        finally:
            if self._dials.get(address) is dial:
                del self._dials[address]

    async def _keep(self, address: str, channel: grpc.aio.Channel, dial: _Dial) -> None:
        started, call = monotonic(), TunnelServiceStub(channel).OpenTunnel()
        tunnel: Tunnel | None
        try:
            tunnel = Tunnel(True, self._compression)
            async with asyncio.timeout(SECONDS_TO_DIAL):
                is_connected = await write(call, tunnel.greeting())
                tunnel.assume_round_trip((monotonic() - started) / 3)
                if not is_connected and await call.details() == HIDDEN_BY_A_WRITE:
                    # A call that writes nothing gets the refusal, if that is what it was.
                    await read(TunnelServiceStub(channel).OpenTunnel())
                # The answer shows whether it has tunnels, or refuses. After a cut that is known.
                if not (is_connected and address in self._welcoming):
                    tunnel.take_greeting(await read(call) or TunnelFrame())
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                raise
            tunnel = None
        self._failures.pop(address, None)
        self._welcoming.discard(address)
        connection = Connection(tunnel.channel if tunnel else channel, tunnel)
        with connection.in_use():
            dial.set_result(connection)
        await (
            tunnel.run(responses(call), partial(write, call))
            if tunnel
            else connection.closed.wait()
        )
        if tunnel and tunnel.frames_heard and address in self._hubs:
            self._welcoming.add(address)


def _failure_of(error: Exception) -> MQError | NotConnected:
    refusal = refusal_in(error) or error
    if isinstance(refusal, MQError):
        return refusal
    return NotConnected(_CLOSED_AT_ONCE if cause(error) == CLOSED else cause(error))


def _is_open(result: Connection | Exception) -> bool:
    return isinstance(result, Connection) and not result.is_closed
