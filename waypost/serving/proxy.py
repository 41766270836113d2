"""The daemon's port. It ends TLS, records who has connected, and tells gRPC from HTTP.

gRPC for Python cannot share a port. It can demand a client certificate or not ask for one, but
cannot make it optional. So connections are accepted here, and their bytes are passed on over
private sockets. That also gives HTTP backpressure: uvloop's TLS would take a large reply whole.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from secrets import token_hex
from typing import Any, NamedTuple, cast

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

ServeHttp = Callable[[socket.socket, str], Coroutine[Any, Any, None]]
"""Takes over a connection, whose calls are to give this name for their peer."""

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
    """Half of a relay. It stops reading while the other half cannot write."""

    transport: asyncio.Transport
    other: "_End | None" = None
    abort: asyncio.TimerHandle | None = None

    def __init__(self, on_connection: Callable[["_End"], None] = lambda end: None) -> None:
        self.early: list[bytes] = []
        self.changed = asyncio.Event()
        """Early data has come, or one of the two halves has closed."""
        self._on_connection = on_connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._on_connection(self)

    def data_received(self, data: bytes) -> None:
        if not self.other:
            self.early.append(data)
            self.changed.set()
        elif not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.changed.set()
        if self.abort:
            self.abort.cancel()
        if self.other:
            self.other.changed.set()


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
        self._relays: dict[asyncio.Task[None], Certificate | None] = {}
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
            lambda: _End(self._accept),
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
            for relay in self._relays:
                relay.cancel()
            await asyncio.gather(*self._relays, return_exceptions=True)

    def _close_revoked(self) -> None:
        for relay, certificate in self._relays.items():
            if certificate and self._trust.revocations.refusal(certificate):
                relay.cancel()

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
        self._relays[relay := asyncio.create_task(self._relay(outer, certificate))] = certificate
        relay.add_done_callback(self._relays.pop)
        relay.add_done_callback(lambda _: _close(outer))
        # A stolen key that is revoked must not push out the connection of its replacement.
        if certificate and EDGES in certificate.groups and not self._is_revoked(certificate):
            own = [
                each for each in self._of_edges.get(certificate.name.lower(), ()) if not each.done()
            ]
            self._of_edges[certificate.name.lower()] = [*own, relay]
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

    async def _relay(self, outer: _End, certificate: Certificate | None) -> None:
        loop, inner, peer = asyncio.get_running_loop(), _End(), ""
        host, port, *_ = outer.transport.get_extra_info("peername") or ("", 0)
        try:
            if http := self._http if self._http and await _speaks_http(outer) else None:
                (connection, theirs), peer = socket.socketpair(), f"http {token_hex()}"
            else:
                connection, peer = self._inner.connect()
            self._peers[peer] = _Peer(values.join_address(host, port), certificate)
            if http:
                await http(theirs, peer)
            await loop.create_unix_connection(lambda: inner, sock=connection)
            outer.other, inner.other = inner, outer
            for end in (outer, inner):
                end.data_received(b"".join(end.early))
                end.early.clear()
            async with asyncio.timeout(self._seconds_allowed(certificate)):
                while not (outer.transport.is_closing() or inner.transport.is_closing()):
                    outer.changed.clear()
                    await outer.changed.wait()
            if http:
                _close(outer, _SECONDS_TO_CLOSE_AFTER_HTTP)
        except TimeoutError:
            log.debug("Closed a connection that said nothing, or whose certificate is out of date")
        except OSError as error:
            warn(self._next_warning, "", f"Turning connections away: {error.strerror or error}.")
        finally:
            self._peers.pop(peer, None)
            if hasattr(inner, "transport"):
                inner.transport.close()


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
