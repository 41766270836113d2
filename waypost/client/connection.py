"""A client's gRPC channel to its queue manager, and calls that retry across a restart."""

import asyncio
import os
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import grpc

from waypost.client.failures import diagnose, forked
from waypost.client.heartbeat import CHANNEL_OPTIONS, WatchedStubs, interval_and_timeout
from waypost.client.pace import Pace
from waypost.model import limits, values
from waypost.model.backoff import Backoff
from waypost.model.errors import MQError, in_doubt, invalid, quote
from waypost.model.refusals import needs_upgrade
from waypost.model.status import Status
from waypost.wire.channels import needs_replacing, read
from waypost.wire.credentials import AS_USER, Credentials, Metadata, read_token
from waypost.wire.errors import is_too_new, never_sent, refusal_in
from waypost.wire.requests import add_request_id
from waypost.wire.stubs import Stubs

T = TypeVar("T")
Q = TypeVar("Q")

DEFAULT_ADDRESS = "127.0.0.1:7801"
TRY_FAILED = (grpc.aio.AioRpcError, TimeoutError, ConnectionError)
# After one of these, it is still unknown whether an earlier try took effect.
_NO_ANSWER = (
    Status.MQ_ERROR_SERVICE_NOT_AVAILABLE,
    Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE,
    Status.MQ_ERROR_NO_DS,
    Status.MQ_ERROR_INVALID_HANDLE,
)
_ALIVE = grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.CONNECTING
_AS_USER_TEXT = values.text_up_to(2048)


class AuthOptions(TypedDict, total=False):
    """Who a client is. Any of the files turns TLS on, and each defaults to `$WAYPOST_…`."""

    ca: str | os.PathLike[str] | None
    cert: str | os.PathLike[str] | None
    key: str | os.PathLike[str] | None
    token_file: str | os.PathLike[str] | None
    as_user: str | None


class _Default(int):
    """A timeout that the program did not choose."""


DEFAULT_TIMEOUT = _Default(10)


def timeout_or(default: float) -> float:
    """The timeout for a program that does not choose its own."""
    given = os.environ.get("WAYPOST_TIMEOUT", "").strip()
    try:
        return values.seconds(float(given)) if given else default
    except ValueError:
        raise invalid(f"WAYPOST_TIMEOUT is a number of seconds, not {quote(given)}.") from None


class RetryDeadline:
    """When to stop retrying: the client's timeout, counted from the first failure in a row."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._deadline: float | None = None
        self._backoff = Backoff(longest=0.5)

    def reset(self) -> None:
        self._deadline = None
        self._backoff.reset()

    @property
    def left(self) -> float:
        if self._deadline is None:
            return self._connection.timeout
        return max(0, self._deadline - asyncio.get_running_loop().time())

    async def after_failure(self, error: Exception) -> None:
        """Backs off before a retry. Raises instead after a refusal, or past the deadline."""
        self._connection.check_open()
        late = isinstance(error, TimeoutError)
        if isinstance(error, grpc.aio.AioRpcError):
            if refusal := refusal_in(error):
                raise refusal from None
            late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        if late:
            self._connection.replace_channel()  # A NAT may have dropped the connection silently.
        now = asyncio.get_running_loop().time()
        self._deadline = self._deadline or now + self._connection.timeout
        if late or now >= self._deadline:
            if not isinstance(error, MQError):
                error = await self._connection.diagnose(error)
            raise error from None
        await self.pause()

    async def pause(self) -> None:
        self._connection.reload_credentials()
        self._connection.leave_dead_address()
        await asyncio.sleep(self._backoff.next())


class Connection:
    """The channel to one queue manager, with the client's credentials and timeout."""

    _grpc_process: int | None = None
    """The process that has started gRPC's threads, which a fork does not copy."""

    def __init__(self, address: str | None, timeout: values.Duration, auth: AuthOptions) -> None:
        def file(name: str) -> Path | None:
            given = auth.get(name) or os.environ.get(f"WAYPOST_{name.upper()}")
            # Path's own method raises for a user who does not exist.
            return Path(os.path.expanduser(str(given))) if given else None  # noqa: PTH111

        for name in auth.keys() - AuthOptions.__optional_keys__:
            raise TypeError(f"Client() got an unexpected keyword argument {name!r}")
        self._token_file, self._as_user = file("token_file"), auth.get("as_user")
        self._credentials = Credentials(
            file("ca"), file("cert"), file("key"), bool(self._token_file)
        )
        self._files = self._credentials.read()
        address = address or os.environ.get("WAYPOST_SERVER") or DEFAULT_ADDRESS
        given = values.argument("The server's address", values.text, address).split(",")
        self._addresses = deque(
            values.argument("The server's address", values.address, each) for each in given
        )
        """Alternatives for one machine. Each new channel takes the next."""
        self.address = ",".join(self._addresses)
        self.fail_fast = isinstance(timeout, _Default)
        """Whether a read gives up near its own timeout while the queue manager is down."""
        timeout = timeout_or(timeout) if isinstance(timeout, _Default) else timeout
        self.timeout = values.argument("timeout", values.seconds, timeout)
        self.closed = False
        self.pace = Pace()
        self._stubs: WatchedStubs | None = None
        self._in_use: weakref.WeakSet[WatchedStubs] = weakref.WeakSet()

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    @property
    def stubs(self) -> WatchedStubs:
        """Keep hold of these for as long as a call is open, so that its channel stays watched."""
        self.check_open()
        stubs = self._stubs
        if not stubs or stubs.closed or needs_replacing(stubs.channel, stubs.opened):
            assert self.loop.is_running()
            Connection._grpc_process = os.getpid()
            channel = self._credentials.channel(self._addresses[0], CHANNEL_OPTIONS)
            self._addresses.rotate(-1)
            self._stubs = stubs = WatchedStubs(channel, self.pace, len(self._addresses) > 1)
            self._in_use.add(stubs)
        return stubs

    def metadata(self) -> Metadata:
        """The token is read for each call, since Kubernetes replaces it every hour or so."""
        pairs: list[tuple[str, str | bytes]] = []
        if self._token_file:
            pairs.append(("authorization", f"Bearer {read_token(self._token_file)}"))
        if self._as_user is not None:
            pairs.append(
                (AS_USER, values.argument("as_user", _AS_USER_TEXT, self._as_user).encode())
            )
        return tuple(pairs)

    def address_and_credentials(self) -> tuple[str, Credentials, Metadata]:
        """For another connection like the channel's."""
        return self._addresses[-1], self._credentials, self.metadata()

    def lateness(self, fail_fast: bool) -> float:
        """How long after its own timeout a read gives up on the queue manager."""
        grace = self.pace.grace
        return grace if fail_fast and self.fail_fast else max(self.timeout, grace)

    @property
    def seconds_to_notice(self) -> float:
        """The silence after which the queue manager is taken for dead."""
        return interval_and_timeout(len(self._addresses) > 1)[1]

    def replace_channel(self) -> None:
        """Has later calls make a new connection. Open calls keep the old one."""
        self._stubs = None

    def leave_dead_address(self) -> None:
        if (
            len(self._addresses) > 1
            and self._stubs
            and self._stubs.channel.get_state() not in _ALIVE
        ):
            self.replace_channel()

    def reload_credentials(self) -> None:
        """Uses a new channel if the certificate files changed."""
        with suppress(MQError):
            if (files := self._credentials.read()) != self._files:
                self._files = files
                self.replace_channel()

    async def close(self) -> None:
        self.closed = True
        if in_use := list(self._in_use):
            for stubs in in_use:
                await stubs.close()
            # gRPC reports cancelled calls to this loop a moment later, and logs an error if the
            # loop has closed by then.
            await asyncio.sleep(0.01)

    def check_open(self) -> None:
        if self.is_forked():
            raise forked()
        if self.closed:
            raise MQError(Status.MQ_ERROR_INVALID_HANDLE, "The client has been closed.")

    @classmethod
    def is_forked(cls) -> bool:
        return cls._grpc_process not in (None, os.getpid())

    async def diagnose(self, error: BaseException) -> MQError:
        return await diagnose(self._addresses[-1], self._credentials, error)

    def from_anywhere(self, work: Coroutine[Any, Any, T]) -> "T | asyncio.Task[T]":
        """Starts work from the client's own loop, or waits for it from any other thread."""
        if asyncio._get_running_loop() is self.loop:
            return self.loop.create_task(work)
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    async def call(
        self,
        method: Callable[[Stubs], "grpc.aio.UnaryUnaryMultiCallable[Q, T]"],
        request: Q,
        slow: bool = False,
    ) -> T:
        """Makes an idempotent call, with retries. A `slow` one has no deadline."""
        may_bring = limits.PAGE_BYTES if hasattr(request, "page") else 0
        retry, changes, unanswered = RetryDeadline(self), add_request_id(request), False
        try:
            while True:
                try:
                    async with nullcontext() if slow else self.pace.timeout(retry.left, may_bring):
                        return await self._try(method, request)
                except TRY_FAILED as error:
                    if is_too_new(request, error):
                        raise needs_upgrade(self.address) from None
                    unanswered |= not (refusal_in(error) or never_sent(error))
                    await retry.after_failure(error)
        except MQError as error:
            if changes and unanswered and error.status in _NO_ANSWER:
                raise in_doubt(error) from None
            raise

    async def _try(
        self, method: Callable[[Stubs], "grpc.aio.UnaryUnaryMultiCallable[Q, T]"], request: Q
    ) -> T:
        stubs, started = self.stubs, time.monotonic()
        try:
            response = await method(stubs)(request, metadata=self.metadata())
        except asyncio.CancelledError:
            # Closing a channel raises this in its callers, though their tasks were not cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionError("it stopped answering") from None
        self.pace.note_round_trip(started)
        return response

    async def check_reachable(self, timeout: float) -> None:
        """Raises soon if nothing is listening, however long the client's timeout is."""
        for _ in range(len(self._addresses) - 1):
            try:
                return await self._check_channel(timeout)
            except MQError as error:
                if error.status is not Status.MQ_ERROR_SERVICE_NOT_AVAILABLE:
                    raise
            self.replace_channel()
        return await self._check_channel(timeout)

    async def _check_channel(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self.stubs.channel.channel_ready()
        except TimeoutError:
            try:
                # This fails at once unless a connection is under way, as it may be on a far line.
                await self.stubs.check_health(DEFAULT_TIMEOUT)
            except TimeoutError as error:
                raise await self.diagnose(error) from None
            except grpc.aio.AioRpcError as error:
                raise refusal_in(error) or await self.diagnose(error) from None

    async def stream(
        self,
        method: Callable[[Stubs], "grpc.aio.UnaryStreamMultiCallable[Q, T]"],
        request: Q,
        may_bring: int = limits.PAGE_BYTES,
    ) -> AsyncGenerator[T, None]:
        """One try at a streaming call, each of whose responses has up to `may_bring` bytes."""
        stubs, started = self.stubs, time.monotonic()
        call = method(stubs)(request, metadata=self.metadata())
        try:
            # The headers arrive ahead of the first response, and show how far away the server is.
            async with self.pace.timeout(self.timeout):
                await call.initial_metadata()
            if not call.done():
                self.pace.note_round_trip(started)
            while True:
                async with self.pace.timeout(self.timeout, may_bring):
                    response = await read(call)
                if response is None:
                    break
                yield response
        finally:
            call.cancel()
        self.check_open()
        if stubs.closed:
            raise ConnectionError("it stopped answering")

    async def collect(
        self, method: Callable[[Stubs], "grpc.aio.UnaryStreamMultiCallable[Q, T]"], request: Q
    ) -> list[T]:
        """All of a streaming call's responses, starting over if it breaks."""
        retry = RetryDeadline(self)
        while True:
            try:
                return [response async for response in self.stream(method, request)]
            except TRY_FAILED as error:
                if is_too_new(request, error):
                    raise needs_upgrade(self.address) from None
                await retry.after_failure(error)
