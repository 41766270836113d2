"""The gRPC settings that both ends of every hop agree on."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import grpc

from waypost.model.limits import KIB, MIB

T = TypeVar("T")
Options = Sequence[tuple[str, Any]]

# gRPC's fork handlers can hang or abort a child, even one that never uses it. With them off such a
# child is safe, and the clients refuse to work in it. gRPC reads this at its first channel.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Once glibc has freed a block this large, it reuses memory for smaller ones (mallopt(3), on
# M_MMAP_THRESHOLD). Otherwise each copy of a large body gets fresh pages, which doubles its cost.
bytes(8 * MIB)

# The largest commit, plus the system properties of each of its messages.
LARGEST_MESSAGE = 64 * MIB
# A call that is passed on names its caller's groups, which can pass the usual 8 KiB.
LARGEST_HEADERS = 128 * KIB

_BOTH: list[tuple[str, Any]] = [
    ("grpc.max_send_message_length", LARGEST_MESSAGE),
    ("grpc.max_receive_message_length", LARGEST_MESSAGE),
    ("grpc.max_metadata_size", LARGEST_HEADERS),
    # A receive may idle for hours, so only pings can tell a quiet peer from a dead one.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_BOTH,
    # Pinging a silent connection, even one with no calls, also keeps a NAT from forgetting it.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Otherwise a second daemon on the same port starts quietly, and takes half the calls.
    ("grpc.so_reuseport", 0),
    # gRPC would widen its window for a client that sends without pause, and buffer it all.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * MIB),
    ("grpc.http2.max_frame_size", 1 * MIB),
]
_CHANNEL_OPTIONS = [
    *_BOTH,
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    # This is the wait for a connection. A replaced pod's old address answers nothing.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]


def open_channel(
    address: str, credentials: grpc.ChannelCredentials | None = None, options: Options = ()
) -> grpc.aio.Channel:
    options = list(dict([*_CHANNEL_OPTIONS, *options]).items())
    # Without the scheme, gRPC would take a host called "unix" for a Unix socket.
    target = f"dns:///{quote(address, safe=':[]')}"
    if credentials is None:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, credentials, options)


def needs_replacing(channel: grpc.aio.Channel, opened: float) -> bool:
    """Whether a channel cannot connect, and has had a second since `opened` (`time.monotonic`).

    After a failed DNS lookup gRPC backs off for up to 120 s, whatever its options say. A new
    channel looks the name up at once.
    """
    failing = channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE
    return failing and time.monotonic() > opened + 1


async def responses(
    call: "grpc.aio.UnaryStreamCall[Any, T] | grpc.aio.StreamStreamCall[Any, T]",
    timeout: float | None = None,
) -> AsyncGenerator[T, None]:
    """A call's responses, or TimeoutError if one is late. Closing this cancels the call."""
    try:
        while (response := await read(call, timeout)) is not None:
            yield response
    finally:
        call.cancel()


async def read(
    call: "grpc.aio.UnaryStreamCall[Any, T] | grpc.aio.StreamStreamCall[Any, T]",
    timeout: float | None = None,
) -> T | None:
    """The next response, or None at the end."""
    try:
        if timeout is None:
            response: Any = await call.read()
        else:
            async with asyncio.timeout(timeout):
                response = await call.read()
    except asyncio.CancelledError:
        # gRPC raises this in a reader whose call was cancelled, though its task was not.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return None
    return None if response is grpc.aio.EOF else response


async def write(call: "grpc.aio.StreamStreamCall[T, Any]", request: T) -> bool:
    """Writes a request, or says that the call is over. Reading from it then tells why."""
    try:
        await call.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return False
    return True
