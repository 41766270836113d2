"""Runs a daemon on its event loop, until it is told to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import cast

import uvloop

from waypost.model.errors import MQError
from waypost.serving import descriptors
from waypost.serving.storage import CannotRun, MustRestart
from waypost.serving.tasks import supervised

log = logging.getLogger("waypost")


def run(daemon: AbstractAsyncContextManager[object]) -> bool:
    """Runs a daemon until SIGTERM or Ctrl-C. Gives True if it is to be run again instead."""
    stop, again = asyncio.Event(), False
    os.umask(0o077)
    descriptors.raise_limit()

    def on_signal(handler: Callable[[], object]) -> None:
        for each in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(each, handler)

    async def main() -> None:
        # A start can wait for long, as when it is to join a hub.
        on_signal(cast("asyncio.Task[None]", asyncio.current_task()).cancel)
        async with daemon, supervised() as tasks:
            on_signal(stop.set)
            tasks.start(descriptors.watch())
            # A batch makes thousands of objects and no cycles, so collect garbage less often.
            gc.freeze()
            gc.set_threshold(20_000)
            # Each SQL statement lets go of the GIL, and a busy thread keeps it for this long.
            sys.setswitchinterval(0.0005)
            _tell_systemd(b"READY=1")
            await stop.wait()
            _tell_systemd(b"STOPPING=1")
        log.info("Stopped")

    try:
        with suppress(asyncio.CancelledError):
            uvloop.run(main())
    except* (CannotRun, MQError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not (again := isinstance(error, MustRestart)):
            log.error("%s", error)
            sys.exit(1)
        log.warning("%s", error)
        gc.unfreeze()
    return again and not stop.is_set()


def _tell_systemd(state: bytes) -> None:
    """As sd_notify(3) describes. `@` stands for an abstract socket."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(state, "\0" + address[1:] if address[0] == "@" else address)
        except OSError as error:
            log.warning("Cannot tell systemd %s: %s", state.decode(), error)
