"""Opens a machine's store: `queues.db`, or PostgreSQL once it is this daemon's turn."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from prometheus_client import Metric

from queuemanager.diagnostics.daemons import Daemons, gauges, readiness
from queuemanager.standby import Standby
from queuemanager.storage.interface import Store
from queuemanager.storage.sqlite.migration import open_store
from waypost.model import values
from waypost.serving.metrics import exposing
from waypost.serving.server import Endpoint
from waypost.serving.storage import CannotRun, sync_folder

if TYPE_CHECKING:
    from queuemanager.storage.postgres.lease import Lease

log = logging.getLogger("waypost.queuemanager")

T = TypeVar("T")
DATABASE, _CACHE = "queues.db", "cache.db"
_SECONDS_BETWEEN_TRIES = 0.25


@asynccontextmanager
async def on_disk(data: Path, backup: Path | None) -> AsyncIterator[tuple[Store, None]]:
    if not (file := data / DATABASE).exists():
        if backup:
            _restore(backup, file)
        elif (data / _CACHE).exists():
            raise CannotRun(f"The machine of {data} is in PostgreSQL. Start it with --postgres.")
    else:
        _note_ignored(backup)
    with closing(open_store(file)) as store:
        yield store, None


@asynccontextmanager
async def in_postgres(
    url: str, name: str, endpoint: Endpoint, backup: Path | None
) -> AsyncIterator[tuple[Store, Daemons]]:
    try:
        from queuemanager.storage.postgres.lease import Lease
    except ImportError:
        raise CannotRun("--postgres needs a driver: pip install 'waypost[postgres]'") from None
    if (endpoint.data / DATABASE).exists():
        raise CannotRun(
            f"{endpoint.data} holds a machine, which would go stale. With --postgres, use an empty "
            f"data folder. To move a machine, take a backup and add --restore-from."
        )
    lease, standby = Lease(url, name, endpoint.listen), Standby()

    async def collect() -> Iterable[Metric]:
        return list(gauges(lease))

    try:
        async with AsyncExitStack() as stack:
            stack.enter_context(closing(await standby.listen(endpoint.listen)))
            stack.callback(standby.pass_on_to, "")
            if endpoint.http:
                await stack.enter_async_context(
                    exposing(endpoint.http, collect, lambda: _stands_by(lease))
                )
            await _wait_for_turn(lease, standby)
            log.info("This daemon is now the active one, and loads the machine")
            store = await _uninterrupted(_load, endpoint.data, lease, backup)
        with closing(store):
            yield store, lease
    finally:
        lease.release()
        if lease.lost_commits and (cache := endpoint.data / _CACHE).exists():
            _keep(cache)


def _stands_by(lease: "Lease") -> tuple[bool, str]:
    return (False, "loading the machine") if lease.active == lease.address else readiness(lease)


async def _wait_for_turn(lease: "Lease", standby: Standby) -> None:
    from queuemanager.storage.postgres.database import Unreachable

    logged = ""
    while True:
        try:
            if await _uninterrupted(lease.try_to_take):
                return standby.pass_on_to("")
            logged = ""
        except Unreachable as error:
            if logged != str(error):
                log.warning("Cannot use PostgreSQL yet: %s", logged := str(error))
        standby.pass_on_to(lease.active)
        await asyncio.sleep(_SECONDS_BETWEEN_TRIES)


async def _uninterrupted(work: Callable[..., T], *arguments: object) -> T:
    """On a thread. A cancellation waits for it, so that the connection has one user at a time."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.gather(running, return_exceptions=True)


def _load(data: Path, lease: "Lease", backup: Path | None) -> Store:
    from queuemanager.storage.postgres.store import PostgresStore

    cache, (is_there, is_half_restored) = data / _CACHE, lease.contents()
    if not (is_there or backup) and is_half_restored:
        raise CannotRun("A restore of this machine was cut short. Start it with --restore-from.")
    if not (is_there or backup) and _holds_a_machine(cache):
        raise CannotRun(
            f"PostgreSQL has no such machine, and {cache} has one. Check --postgres and --name. If "
            f"the database is lost, give that file to --restore-from."
        )
    if is_there or not backup:
        _note_ignored(backup)
        _remove(cache)
        return PostgresStore.download(cache, lease)
    lease.write(lambda cursor: lease.set_restoring(cursor, True))
    _restore(backup, restored := cache.with_name("restored.db"))
    if _holds_a_machine(cache):
        _keep(cache)
    _remove(cache)
    return PostgresStore.upload(restored.replace(cache), lease)


def _keep(cache: Path) -> None:
    kept = cache.replace(cache.with_name(f"before-loss-{values.now()}.db"))
    log.error("%s has the machine as it was before PostgreSQL lost it, or lost commits", kept)


def _holds_a_machine(file: Path) -> bool:
    with suppress(CannotRun):
        if file.exists():
            with closing(open_store(file)) as store:
                return bool(store.load("setting"))
    return False


def _note_ignored(backup: Path | None) -> None:
    if backup:
        log.warning("The store holds this machine already, so %s is not restored", backup)


def _restore(backup: Path, file: Path) -> None:
    """The file appears only once it is whole, and known to be a machine's database."""
    draft = file.with_name("restoring.db")
    try:
        if Path(f"{backup}-wal").exists():
            raise CannotRun("It is a database in use. Take a copy with `waypost backup`.")
        _remove(draft)
        shutil.copyfile(backup, draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        open_store(draft).close()
        draft.replace(file)
        sync_folder(file.parent)
    except (OSError, CannotRun) as error:
        why = getattr(error, "strerror", None) or str(error).replace(str(draft), "It")
        raise CannotRun(f"Cannot restore from {backup}. {why}") from None
    finally:
        _remove(draft)
    log.info("Restored from %s", backup)


def _remove(database: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-reserve"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)
