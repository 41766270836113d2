"""The connection to `queues.db`: its transactions, its failures and its disk space."""

import os
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import apsw

from queuemanager.storage.interface import WriteFailed
from waypost.model.errors import MQError
from waypost.model.limits import KIB, MIB
from waypost.model.status import Status
from waypost.serving.storage import CannotRun, Format, close_database, damaged, is_damage

FORMAT = Format(
    "Waypost queue manager's database",
    0x57507151,
    2,
    files(__package__).joinpath("schema.sql").read_text("utf-8"),
    # A lone commit writes about four pages, so smaller ones suit it. Batches prefer larger ones.
    page_size=8 * KIB,
    can_shrink=True,
)
RESERVE = 64 * MIB
"""Taking messages out writes too. So a file holds this much of the disk, until a write fails."""
# A stored byte passes through the log, and pages are not filled to the brim.
_OVERHEAD = 3
_COMPACTED_PAGES = 256


class Database:
    def __init__(self, path: Path, db: apsw.Connection, reserve: int = RESERVE) -> None:
        self._path, self._db = path, db
        self._broken: CannotRun | None = None
        self._compacted = False
        self._reserve = Path(f"{path}-reserve")
        self._full_reserve = min(reserve, shutil.disk_usage(path).total // 4)
        self._reserved = self._reserve.stat().st_size if self._reserve.exists() else 0
        self._refill_reserve()
        # So that only a commit writes, and nothing else waits for a stalled disk.
        db.pragma("cache_spill", False)
        # Otherwise SQLite compiles a query again for each value that might suit a partial index.
        db.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        # Before the first change a rollback does the same, and copies no pages.
        nested = self._db.in_transaction
        if nested:
            self._rows("SAVEPOINT change")
        try:
            yield
        except BaseException:
            if self._db.in_transaction:
                self._rows("ROLLBACK TO change; RELEASE change" if nested else "ROLLBACK")
            self._rolled_back()
            raise
        if nested:
            self._rows("RELEASE change")

    def commit(self) -> None:
        try:
            self._rows("COMMIT")
        except WriteFailed:
            self.rollback()
            self._resize_reserve(self._reserved // 2)
            self._checkpoint(apsw.SQLITE_CHECKPOINT_RESTART)  # The retry can then reuse the log.
            raise
        if self._compacted:
            self._compacted = False
            self._checkpoint(apsw.SQLITE_CHECKPOINT_PASSIVE)
        self._refill_reserve()

    def rollback(self) -> None:
        if self._db.in_transaction:
            self._rows("ROLLBACK")
        self._rolled_back()

    def close(self) -> None:
        if self._broken:
            self._db.close()
        else:
            self.rollback()
            close_database(self._db)

    def room(self) -> int:
        free = shutil.disk_usage(self._path).free + self._reserved - self._full_reserve
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY:
            free = min(free, limit * 3 // 4 - self._value("PRAGMA page_count") * FORMAT.page_size)
        if free < 4 * RESERVE:
            free = max(free, 0) + self._value("PRAGMA freelist_count") * FORMAT.page_size
        return int(free) // _OVERHEAD

    def compact(self) -> int:
        if pages := min(self._value("PRAGMA freelist_count"), _COMPACTED_PAGES):
            self._change(f"PRAGMA incremental_vacuum({pages})")
            self._compacted = True
        return int(pages) * FORMAT.page_size

    def backup(self, file: Path, progress: Callable[[float], bool]) -> None:
        with closing(apsw.Connection(str(self._path), apsw.SQLITE_OPEN_READONLY)) as source:
            if (free := shutil.disk_usage(file).free) < (size := used_bytes(source)) + RESERVE:
                raise MQError(
                    Status.MQ_ERROR_MESSAGE_STORAGE_FAILED,
                    f"A backup needs {size + RESERVE:,} free bytes beside the database, and there "
                    f"are {free:,}. Free some, or stop the machine and copy its data folder.",
                )
            source.pragma("synchronous", "OFF")
            source.set_progress_handler(lambda: not progress(file.stat().st_size / size), 10_000)
            try:
                source.execute("VACUUM INTO ?", (str(file),))
            except apsw.Error as error:
                status = Status.MQ_ERROR_MESSAGE_STORAGE_FAILED
                raise MQError(status, f"The backup could not be written: {error}.") from None

    def _rolled_back(self) -> None:
        """For what a subclass remembers of the transaction."""

    def _rows(self, sql: str, bindings: Any = None) -> list[Any]:
        try:
            return self._db.execute(sql, bindings).fetchall()
        except apsw.Error as error:
            raise self._failure(error) from None

    def _value(self, sql: str, bindings: Any = None) -> Any:
        rows = self._rows(sql, bindings)
        return rows[0][0] if rows else None

    def _rows_up_to(self, room: int, sql: str, bindings: Any) -> list[Any]:
        """Stops after the row that uses up `room`. A row's first column is its size."""
        rows = []
        try:
            with closing(self._db.execute(sql, bindings)) as cursor:
                for row in cursor:
                    rows.append(row)
                    if (room := room - row[0]) <= 0:
                        break
        except apsw.Error as error:
            raise self._failure(error) from None
        return rows

    def _read_blob(self, table: str, column: str, rowid: int, part: slice) -> bytes:
        try:
            with self._db.blob_open("main", table, column, rowid, False) as blob:
                start, stop, _ = part.indices(blob.length())
                blob.seek(start)
                data = blob.read(stop - start)
        except apsw.Error as error:
            raise self._failure(error) from None
        return data

    def _change(self, sql: str, *bindings: Any) -> list[Any]:
        """Runs a statement once for each set of bindings."""
        if not self._db.in_transaction:
            self._rows("BEGIN")
        try:
            return self._db.executemany(sql, bindings or [()]).fetchall()
        except apsw.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: apsw.Error) -> Exception:
        if is_damage(error):
            self._broken = damaged(self._path, error)
        elif getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_FSYNC:
            # The commit may or may not be on disk. Only a restart can find out.
            self._broken = CannotRun(
                f"The disk failed to sync {self._path}. Check it, and restart."
            )
        elif isinstance(error, apsw.FullError | apsw.IOError | apsw.CantOpenError):
            return WriteFailed(
                f"The queue manager cannot write to its disk ({error}), and changed nothing. "
                f"Free some space there, and try again."
            )
        return self._broken or error

    def _checkpoint(self, mode: int) -> None:
        with suppress(apsw.Error):
            self._db.wal_checkpoint(mode=mode)

    def _refill_reserve(self) -> None:
        missing = self._full_reserve - self._reserved
        if missing and shutil.disk_usage(self._path).free > 2 * missing:
            self._resize_reserve(self._full_reserve)

    def _resize_reserve(self, size: int) -> None:
        with suppress(OSError), self._reserve.open("ab") as file:
            if size <= self._reserved:
                file.truncate(size)
            elif hasattr(os, "posix_fallocate"):  # Without it, as on macOS, it is only counted.
                os.posix_fallocate(file.fileno(), 0, size)
            self._reserved = os.fstat(file.fileno()).st_size


def used_bytes(db: apsw.Connection) -> int:
    return int((db.pragma("page_count") - db.pragma("freelist_count")) * db.pragma("page_size"))
