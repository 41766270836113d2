"""A blocking WebSocket to a queue manager. Importing this is slow, so it is left until used."""

import logging
import selectors
import socket
import ssl
import time
from collections import deque
from contextlib import suppress

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.typing import Subprotocol
from websockets.uri import WebSocketURI

from waypost.model.limits import KIB
from waypost.model.values import host_and_port
from waypost.wire.channels import LARGEST_MESSAGE
from waypost.wire.credentials import AS_USER, Credentials, Metadata
from waypost.wire.websocket import PATH, SECONDS_OF_SILENCE, SUBPROTOCOL

# At the level DEBUG, the library would write tokens and bodies to the program's log.
_QUIET = logging.Logger(__name__, logging.ERROR)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Windows has no poll.


class WebSocket:
    """Every failure is an OSError, after which it can only be closed."""

    def __init__(
        self, address: str, credentials: Credentials, metadata: Metadata, timeout: float
    ) -> None:
        host, port = host_and_port(address)
        uri = WebSocketURI(bool(credentials), host, port, PATH, "")
        self._protocol = ClientProtocol(
            uri, subprotocols=[Subprotocol(SUBPROTOCOL)], max_size=LARGEST_MESSAGE, logger=_QUIET
        )
        request = self._protocol.connect()
        for name, value in metadata:
            if not value.isascii() or not (text := _text_of(value)).isprintable():
                raise ConnectionError("Only gRPC can carry this caller's name.")
            request.headers["Waypost-As" if name == AS_USER else name] = text
        tls = _tls_context(credentials) if credentials else None
        self._socket = socket.create_connection((host, uri.port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if tls:
            self._socket = tls.wrap_socket(self._socket, server_hostname=host)
        self._readable = _Selector()
        self._readable.register(self._socket, selectors.EVENT_READ)
        self._frames: deque[Frame] = deque()
        self._protocol.send_request(request)
        try:
            self._flush()
            while self._protocol.state is State.CONNECTING:
                self._read()
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """For when no answer is due, so that whatever there is to read is its end."""
        return not self._readable.select(0)

    def send(self, message: bytes, timeout: float) -> None:
        """`timeout` is for each wait on the socket, from here to the end of the answer."""
        if self._protocol.state is not State.OPEN:
            raise ConnectionError("The WebSocket is closed.")
        self._socket.settimeout(timeout)
        self._protocol.send_binary(message)
        self._flush()

    def receive(self) -> bytes:
        parts = []
        while True:
            while not self._frames:
                self._read()
            if (frame := self._frames.popleft()).opcode in (Opcode.BINARY, Opcode.CONT):
                parts.append(frame.data)
                if frame.fin:
                    return b"".join(parts)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked child may have it open too.
        self._socket.close()
        self._protocol.parser.close()  # Left to the garbage collector, it could swallow a Ctrl-C.

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)
            self._last_sent = time.monotonic()

    def _read(self) -> None:
        protocol = self._protocol
        if data := self._socket.recv(64 * KIB):
            protocol.receive_data(data)
        if not data or protocol.handshake_exc or protocol.parser_exc or protocol.close_rcvd:
            raise ConnectionError("The WebSocket was refused or closed.")
        self._frames += [each for each in protocol.events_received() if isinstance(each, Frame)]
        is_slow = time.monotonic() - self._last_sent > SECONDS_OF_SILENCE / 3
        if is_slow and protocol.state is State.OPEN and not self._frames:
            protocol.send_pong(b"")  # A large answer is still coming. This asks for no reply.
        self._flush()


def _text_of(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode()


def _tls_context(credentials: Credentials) -> ssl.SSLContext:
    authorities, *_ = credentials.usable()
    context = ssl.create_default_context(cadata=authorities.decode() if authorities else None)
    if credentials.cert and credentials.key:
        if not (credentials.cert.is_file() and credentials.key.is_file()):
            raise ConnectionError("A pipe cannot be read twice.")
        context.load_cert_chain(credentials.cert, credentials.key, password=b"")
    return context
