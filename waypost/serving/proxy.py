"""The daemon's port. It ends TLS, records who has connected, and tells gRPC from HTTP.

gRPC for Python cannot share a port. It can demand a client certificate or not ask for one, but
cannot make it optional. So connections are accepted here. gRPC's are relayed to it over a private
socket, and HTTP's are handed over as they are.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from secrets import token_hex
from typing import NamedTuple, cast

from waypost.model import limits, values
from waypost.model.callers import EDGES
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.model.trust import Certificate
from waypost.serving.credentials import ASKS_FOR_THE_CA, ServerCredentials
from waypost.serving.inner import InnerSocket
from waypost.serving.tls import ServerTls, certificate_from, warn
from waypost.serving.trust import Trust

log = logging.getLogger("waypost")

ServeHttp = Callable[[str], asyncio.Protocol]
"""Gives the protocol for a new connection, whose calls are to give this name for their peer."""

_SECONDS_TO_BEGIN = 20
# Each call of a revoked caller is refused with the reason, and then its connection is closed.
_SECONDS_TO_HEAR_WHY = 4
# gRPC does not answer TLS's close_notify, and would go on using the connection. But the end of an
# HTTP reply may still have to cross a slow line.
_SECONDS_TO_CLOSE, _SECONDS_TO_CLOSE_AFTER_HTTP = 0.1, 300
_HTTP2 = b"PRI "


class _Peer(NamedTuple):
    address: str
    certificate: Certificate | None


class _End(asyncio.Protocol):
    """One connection. It keeps what comes until `hand_to` says which protocol is to have it."""

    transport: asyncio.Transport
    abort: asyncio.TimerHandle | None = None

    def __init__(
        self, changed: asyncio.Event, on_connection: Callable[["_End"], None] = lambda end: None
    ) -> None:
        self.early: list[bytes] = []
        self.changed = changed
        """Early data has come, or the connection has closed."""
        self._on_connection = on_connection
        self._owner: asyncio.Protocol | None = None

    def hand_to(self, owner: asyncio.Protocol) -> None:
        if not self.transport.is_closing():
            self._owner = owner
            owner.connection_made(self.transport)
            if self.early:
                owner.data_received(b"".join(self.early))
                self.early.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._on_connection(self)

    def data_received(self, data: bytes) -> None:
        if self._owner:
            self._owner.data_received(data)
        else:
            self.early.append(data)
            self.changed.set()

    def pause_writing(self) -> None:
        if self._owner:
            self._owner.pause_writing()

    def resume_writing(self) -> None:
        if self._owner:
            self._owner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.changed.set()
        if self.abort:
            self.abort.cancel()
        if self._owner:
            self._owner.connection_lost(error)


class _Relay(asyncio.Protocol):
    """Writes what comes to another connection. That one is not read while this one is full."""

    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()


class Proxy:
    def __init__(
        self,
        credentials: ServerCredentials,
        inner: InnerSocket,
        rules: Trust,
        http: ServeHttp | None,
    ) -> None:
        self._credentials, self._inner, self._trust, self._http = credentials, inner, rules, http
        self._tls = ServerTls(credentials, rules) if credentials else None
        self._is_open = True
        self._peers: dict[str, _Peer] = {}
        self._serving: dict[asyncio.Task[None], Certificate | None] = {}
        self._of_edges: dict[str, list[asyncio.Task[None]]] = {}
        self._next_warning: dict[str, float] = {}

    def certificate_of(self, peer: str) -> Certificate | None:
        """None if the caller showed none."""
        try:
            return self._peers[peer].certificate
        except KeyError:
            raise MQError(
                Status.MQ_ERROR_SERVICE_NOT_AVAILABLE, "The connection has ended."
            ) from None

    def address_of(self, peer: str) -> str:
        return known.address if (known := self._peers.get(peer)) else ""

    @asynccontextmanager
    async def listening(self, address: str) -> AsyncIterator[None]:
        self._inner.hide()
        server = await asyncio.get_running_loop().create_server(
            lambda: _End(asyncio.Event(), self._accept),
            *values.host_and_port(address),
            backlog=1024,
            ssl=self._tls.context if self._tls else None,
            ssl_handshake_timeout=_SECONDS_TO_BEGIN if self._tls else None,
            ssl_shutdown_timeout=_SECONDS_TO_CLOSE_AFTER_HTTP if self._tls else None,
        )
        self._trust.revocations.on_change.append(self._close_revoked)
        try:
            yield
        finally:
            self._is_open = False
            server.close()
            for task in self._serving:
                task.cancel()
            await asyncio.gather(*self._serving, return_exceptions=True)

    def _close_revoked(self) -> None:
        for task, certificate in self._serving.items():
            if certificate and self._trust.revocations.refusal(certificate):
                task.cancel()

    def _accept(self, outer: _End) -> None:
        if not self._is_open:  # It was in mid-handshake when the daemon began to stop.
            outer.transport.abort()
            return
        if _alpn_protocol(outer) == ASKS_FOR_THE_CA:
            outer.transport.write(b"".join(self._credentials.files().authorities))
            _close(outer, _SECONDS_TO_BEGIN)
            return
        fields = outer.transport.get_extra_info("peercert")
        certificate = certificate_from(fields) if fields else None
        self._serving[task := asyncio.create_task(self._serve(outer, certificate))] = certificate
        task.add_done_callback(self._serving.pop)
        task.add_done_callback(lambda _: _close(outer))
        # A stolen key that is revoked must not push out the connection of its replacement.
        if certificate and EDGES in certificate.groups and not self._is_revoked(certificate):
            own = [
                each for each in self._of_edges.get(certificate.name.lower(), ()) if not each.done()
            ]
            self._of_edges[certificate.name.lower()] = [*own, task]
            for oldest in own[: max(len(own) + 1 - limits.EDGE_CONNECTIONS, 0)]:
                oldest.cancel()

    def _is_revoked(self, certificate: Certificate) -> bool:
        if refusal := self._trust.revocations.refusal(certificate):
            warn(self._next_warning, certificate.name, f"Refused a caller. {refusal.message}")
        return bool(refusal)

    def _seconds_allowed(self, certificate: Certificate | None) -> float | None:
        if not certificate:
            return None
        if self._is_revoked(certificate):
            return _SECONDS_TO_HEAR_WHY
        self._trust.expiries.saw(certificate)
        return certificate.expires.timestamp() - time.time()

    async def _serve(self, outer: _End, certificate: Certificate | None) -> None:
        host, port, *_ = outer.transport.get_extra_info("peername") or ("", 0)
        known, peer, ends = _Peer(values.join_address(host, port), certificate), "", [outer]
        try:
            if self._http and await _speaks_http(outer):
                self._peers[peer := f"http {token_hex()}"] = known
                outer.hand_to(self._http(peer))
            else:
                connection, peer = self._inner.connect()
                self._peers[peer] = known
                _, inner = await asyncio.get_running_loop().create_unix_connection(
                    lambda: _End(outer.changed), sock=connection
                )
                ends.append(inner)
                outer.hand_to(_Relay(inner.transport))
                inner.hand_to(_Relay(outer.transport))
            async with asyncio.timeout(self._seconds_allowed(certificate)):
                while not any(end.transport.is_closing() for end in ends):
                    outer.changed.clear()
                    await outer.changed.wait()
        except TimeoutError:
            log.debug("Closed a connection that said nothing, or whose certificate is out of date")
        except OSError as error:
            warn(self._next_warning, "", f"Turning connections away: {error.strerror or error}.")
        finally:
            self._peers.pop(peer, None)
            for end in ends[1:]:
                end.transport.close()


def _alpn_protocol(end: _End) -> str | None:
    tls: ssl.SSLObject | None = end.transport.get_extra_info("ssl_object")
    return tls.selected_alpn_protocol() if tls else None


async def _speaks_http(end: _End) -> bool:
    """HTTP/1 begins with the name of a method. Whatever else comes is for gRPC to refuse."""
    if _alpn_protocol(end) == "h2":
        return False
    async with asyncio.timeout(_SECONDS_TO_BEGIN):
        while (
            _HTTP2[:-1].startswith(start := b"".join(end.early)) and not end.transport.is_closing()
        ):
            end.changed.clear()
            await end.changed.wait()
    return start[:1].isupper() and not start.startswith(_HTTP2)


def _close(end: _End, seconds: float = _SECONDS_TO_CLOSE) -> None:
    if not end.transport.is_closing():
        end.transport.close()
        end.abort = asyncio.get_running_loop().call_later(seconds, end.transport.abort)
