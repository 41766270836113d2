"""The store on etcd, through its v3 gRPC API."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import grpc
from aetcd import rpc

from directory.store import Entry
from waypost.model.errors import MQError, invalid
from waypost.model.status import Status
from waypost.wire.channels import needs_replacing, responses, write
from waypost.wire.credentials import Credentials
from waypost.wire.errors import cause
from waypost.wire.files import read_file

_ROOT = b"/waypost/v1/"
_PAGE = 1000
_PAGE_BYTES = 1024 * 1024
_TIMEOUT = 1.8
_PAGE_TIMEOUT = 60.0
_Code = grpc.StatusCode
_FAILOVER_CODES = {_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.UNKNOWN}
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old")


class Login:
    """An etcd user, and the file that holds its password."""

    def __init__(self, user: str, file: Path) -> None:
        self.user = user
        self._file = file
        self._password = self._read()

    def password(self) -> str:
        """What the file holds now or, if it cannot be read, what it held last."""
        with suppress(MQError):
            self._password = self._read()
        return self._password

    def _read(self) -> str:
        try:
            if password := read_file(self._file).decode().rstrip("\r\n"):
                return password
        except UnicodeDecodeError:
            raise invalid(f"{self._file} is not UTF-8 text. Save the password as UTF-8.") from None
        raise invalid(f"{self._file} is empty, and should hold the password for etcd.")


class Etcd:
    """A `Store` on an etcd cluster, with failover between its members."""

    def __init__(
        self,
        endpoints: Sequence[str],
        credentials: Credentials = Credentials(),
        login: Login | None = None,
    ) -> None:
        self._endpoints = endpoints
        self._credentials = credentials
        credentials.read()  # At the start, a bad file is refused. Later the last good one serves.
        self._connect()
        self._current = 0
        self._login = login
        self._token = ""
        self._watches: set[grpc.aio.StreamStreamCall[Any, Any]] = set()

    async def read(self, *keys: str) -> list[Entry]:
        reads = [rpc.RequestOp(request_range=rpc.RangeRequest(key=_key(key))) for key in keys]
        response = await self._call("Txn", rpc.TxnRequest(success=reads))
        found = [each.response_range.kvs for each in response.responses]
        return [
            _entry(kvs[0]) if kvs else Entry(key, None)
            for key, kvs in zip(keys, found, strict=True)
        ]

    async def commit(
        self, expect: Mapping[str, int], changes: Mapping[str, bytes | None]
    ) -> int | None:
        request = rpc.TxnRequest(
            compare=[
                rpc.Compare(key=_key(key), target="MOD", result="EQUAL", mod_revision=revision)
                for key, revision in expect.items()
            ],
            success=[
                rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=_key(key)))
                if value is None
                else rpc.RequestOp(request_put=rpc.PutRequest(key=_key(key), value=value))
                for key, value in changes.items()
            ],
        )
        response = await self._call("Txn", request)
        return response.header.revision if response.succeeded else None

    async def snapshot(self, prefix: str) -> AsyncGenerator[tuple[int, list[Entry]], None]:
        """etcd limits pages by count, not bytes, so each count is estimated from the last page."""
        # A small call finds out quickly whether etcd is there. A page may be slow for its size.
        first = await self._call("Range", rpc.RangeRequest(key=_key(prefix), count_only=True))
        request = rpc.RangeRequest(
            key=_key(prefix), range_end=_end(prefix), limit=16, revision=first.header.revision
        )
        while True:
            try:
                response = await self._call("Range", request, _PAGE_TIMEOUT)
            except MQError:
                if request.limit == 1:
                    raise
                request.limit = 1  # The records may have become much larger.
                continue
            yield request.revision, [_entry(kv) for kv in response.kvs]
            if not response.more:
                return
            request.key = response.kvs[-1].key + b"\0"
            fitting = request.limit * _PAGE_BYTES // response.ByteSize()
            request.limit = max(1, min(fitting, 4 * request.limit, _PAGE))

    async def watch(self, prefix: str, after: int) -> AsyncGenerator[list[Entry], None]:
        call = rpc.WatchStub(self._channels[self._current]).Watch(metadata=self._metadata())
        self._watches.add(call)
        create = rpc.WatchCreateRequest(
            key=_key(prefix), range_end=_end(prefix), start_revision=after + 1
        )
        try:
            async with aclosing(responses(call)) as stream:
                await write(call, rpc.WatchRequest(create_request=create))
                async for response in stream:
                    if response.canceled or response.compact_revision:
                        raise self._unavailable(
                            response.cancel_reason or "its history was compacted"
                        )
                    if response.events:
                        yield [_change(event) for event in response.events]
        except grpc.aio.AioRpcError as error:
            raise self._unavailable(cause(error)) from None
        finally:
            self._watches.discard(call)
        raise self._unavailable("the watch ended")

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def _call(self, method: str, request: Any, time_limit: float = _TIMEOUT) -> Any:
        """Tries each member in turn, for as long as a caller can wait."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + time_limit
        share = time_limit if len(self._channels) == 1 else time_limit / 2
        why = ""
        # The extra try is for a token that has expired.
        for _ in range(len(self._channels) + 1):
            if (timeout := min(share, deadline - clock())) <= 0:
                break
            member = self._current
            if needs_replacing(self._channels[member], self._opened[member]):
                self._reconnect(member)
            try:
                if self._login and not self._token:
                    await self._authenticate(member, self._login, timeout)
                call = getattr(self._kv[member], method)
                return await call(request, timeout=timeout, metadata=self._metadata())
            except grpc.aio.AioRpcError as error:
                why = cause(error)
                if any(sign in why for sign in _STALE_TOKEN):
                    self._token = ""
                elif error.code() in _FAILOVER_CODES:
                    self._fail_over(member)
                else:
                    raise self._refusal(why) from None
        if self._credentials.usable() != self._files:
            await self.close()
            self._connect()
        raise self._unavailable(why)

    def _connect(self) -> None:
        self._files = self._credentials.usable()
        self._channels = [self._credentials.channel(endpoint) for endpoint in self._endpoints]
        self._kv = [rpc.KVStub(channel) for channel in self._channels]
        self._opened = [time.monotonic()] * len(self._channels)

    def _reconnect(self, member: int) -> None:
        self._channels[member] = channel = self._credentials.channel(self._endpoints[member])
        self._kv[member], self._opened[member] = rpc.KVStub(channel), time.monotonic()

    async def _authenticate(self, member: int, login: Login, timeout: float) -> None:
        request = rpc.AuthenticateRequest(name=login.user, password=login.password())
        response = await rpc.AuthStub(self._channels[member]).Authenticate(request, timeout=timeout)
        self._token = response.token

    def _fail_over(self, member: int) -> None:
        if member == self._current and len(self._channels) > 1:
            self._current = (member + 1) % len(self._channels)
            # A watch on a frozen member would stay silent rather than fail.
            while self._watches:
                self._watches.pop().cancel()

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        # Without `hasleader`, a member that has lost its quorum keeps calls and watches waiting.
        return (("hasleader", "true"), *([("token", self._token)] if self._token else []))

    def _refusal(self, why: str) -> MQError:
        if "database space exceeded" in why:
            return MQError(
                Status.MQ_ERROR_DS_IS_FULL,
                "etcd has reached its space quota, and takes no writes. Compact and defragment "
                "it, then run `etcdctl alarm disarm`.",
            )
        return self._unavailable(why)

    def _unavailable(self, why: str) -> MQError:
        return MQError(
            Status.MQ_ERROR_NO_DS,
            f"The directory cannot use etcd at {','.join(self._endpoints)} ({why}). "
            f"Try again when it is back.",
        )


def _key(key: str) -> bytes:
    return _ROOT + key.encode()


def _end(prefix: str) -> bytes:
    return _key(prefix) + b"\xff"


def _entry(kv: Any) -> Entry:
    return Entry(kv.key.removeprefix(_ROOT).decode(), kv.value, kv.mod_revision, kv.create_revision)


def _change(event: Any) -> Entry:
    entry = _entry(event.kv)
    return Entry(entry.key, None, entry.revision) if event.type == rpc.Event.DELETE else entry
