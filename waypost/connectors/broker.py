"""What both directions need of RabbitMQ: connections, queues, and reports of what goes wrong."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import aio_pika
from aio_pika.abc import AbstractConnection
from aio_pika.exceptions import CONNECTION_EXCEPTIONS, ChannelClosed, ChannelNotFoundEntity

from waypost.model.limits import SLOWEST_BYTES_PER_SECOND

log = logging.getLogger("waypost.connector")

ERRORS = CONNECTION_EXCEPTIONS
"""Whatever can go wrong in talking to RabbitMQ, timeouts included."""

LOST = "The connection to RabbitMQ was lost."

_TIMEOUT = 30
_REMINDER = 60


def timeout_for(size: int = 0) -> float:
    """How many seconds RabbitMQ may take to answer, once it is being sent so many bytes."""
    return _TIMEOUT + size / SLOWEST_BYTES_PER_SECOND


@contextmanager
def lost_connection_raises() -> Iterator[None]:
    """Makes a ConnectionError of a lost connection.

    aiormq may cancel the calls that wait on one, or have them raise a plain `Exception`.
    """
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ConnectionError(LOST) from None
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise ConnectionError(LOST) from None


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[AbstractConnection]:
    with lost_connection_raises():
        async with await aio_pika.connect(url, timeout=_TIMEOUT) as connection:
            yield connection


async def declare(connection: AbstractConnection, queue: str) -> ChannelClosed | None:
    """Makes a durable queue, unless there is one of any kind. Gives RabbitMQ's refusal, if any.

    A refusal is not raised, since a user who may not declare a queue may still be able to use it.
    """
    # Each try has its own channel, because RabbitMQ closes the channel to say no.
    try:
        async with asyncio.timeout(_TIMEOUT):
            with suppress(ChannelNotFoundEntity):
                async with connection.channel() as channel:
                    await channel.declare_queue(queue, passive=True)
                    return None
            async with connection.channel() as channel:
                await channel.declare_queue(queue, durable=True)
    except ChannelClosed as refusal:
        return refusal
    return None


def describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return str(error) or "RabbitMQ did not answer in time."
    if isinstance(error, RuntimeError) and str(error).endswith("> closed"):
        # The libraries' text is an object's repr, with its address in memory and the URL's user.
        return "The connection or channel to RabbitMQ has closed."
    if "Connection.OpenOk" in str(error):  # aiormq drops RabbitMQ's own reason.
        return "RabbitMQ has no such virtual host, or this user may not use it."
    return str(error) or type(error).__name__


class Warnings:
    """Logs a trouble that lasts once a minute, and not at each retry."""

    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def warn(self, what: str, why: object) -> None:
        now = time.monotonic()
        if what not in self._logged or now - self._logged[what] >= _REMINDER:
            self._logged = {k: at for k, at in self._logged.items() if now - at < _REMINDER}
            self._logged[what] = now
            log.warning("%s: %s", what, why)
