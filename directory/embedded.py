"""The store in a SQLite file, which the directory servers on one computer can share."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from directory.store import Entry
from waypost.model.errors import MQError
from waypost.model.status import Status
from waypost.serving.storage import Format, close_database, open_database
from waypost.serving.tasks import Signal
from waypost.wire.pages import pages

FORMAT = Format(
    "Waypost embedded store",
    0x57506553,
    1,
    """
    CREATE TABLE entries(
        key TEXT PRIMARY KEY,
        value BLOB,                 -- NULL once deleted, so that watchers can see the deletion
        revision INTEGER NOT NULL,
        created INTEGER NOT NULL
    );
    CREATE INDEX by_revision ON entries(revision);
    CREATE INDEX deleted ON entries(revision) WHERE value IS NULL;
    CREATE TABLE clock(revision INTEGER NOT NULL);
    INSERT INTO clock VALUES(1);
    """,
)
# How many revisions a deletion stays visible to watchers.
_HISTORY = 10_000
# Watches poll, because SQLite does not notify one process of another's commit.
_POLL = 0.02
_WITHIN = "key >= :prefix AND key < :prefix || char(0x10FFFF)"


class Embedded:
    """A `Store` that needs no etcd."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = open_database(path, FORMAT)
        self._committed = Signal()

    async def read(self, *keys: str) -> list[Entry]:
        with self._transaction(self._db):
            return [self._entry(key) for key in keys]

    async def commit(
        self, expect: Mapping[str, int], changes: Mapping[str, bytes | None]
    ) -> int | None:
        with self._transaction(self._db, "IMMEDIATE"):
            if any(self._entry(key).revision != revision for key, revision in expect.items()):
                return None
            revision = _revision(self._db) + 1
            self._db.execute("UPDATE clock SET revision = ?", (revision,))
            for key, value in changes.items():
                old = self._entry(key)
                if value is not None or old.value is not None:
                    row = (key, value, revision, 0 if value is None else old.created or revision)
                    self._db.execute("REPLACE INTO entries VALUES(?, ?, ?, ?)", row)
            self._db.execute(
                "DELETE FROM entries WHERE value IS NULL AND revision <= ?", (revision - _HISTORY,)
            )
        self._committed.notify()
        return revision

    async def snapshot(self, prefix: str) -> AsyncGenerator[tuple[int, list[Entry]], None]:
        # Its own connection, whose read transaction stays open from page to page.
        with closing(open_database(self._path, FORMAT)) as db, self._transaction(db):
            revision = _revision(db)
            sql = f"SELECT * FROM entries WHERE {_WITHIN} AND value NOT NULL ORDER BY key"
            with closing(db.execute(sql, {"prefix": prefix})) as rows:
                listing = pages((Entry(*row) for row in rows), lambda e: len(e.value or b""))
                yield revision, next(listing, [])
                for page in listing:
                    await asyncio.sleep(0)
                    yield revision, page

    async def watch(self, prefix: str, after: int) -> AsyncGenerator[list[Entry], None]:
        while True:
            with self._transaction(self._db):
                revision = _revision(self._db)
                if not revision - _HISTORY <= after <= revision:
                    raise self._unavailable("its history does not reach that far")
                rows = self._db.execute(
                    f"SELECT * FROM entries INDEXED BY by_revision"
                    f" WHERE revision > :after AND {_WITHIN} ORDER BY revision",
                    {"prefix": prefix, "after": after},
                )
                changes, after = [Entry(*row) for row in rows], revision
            if changes:
                yield changes
            else:
                await self._committed.wait(_POLL)

    async def close(self) -> None:
        close_database(self._db)

    def _entry(self, key: str) -> Entry:
        row = self._db.execute(
            "SELECT * FROM entries WHERE key = ? AND value NOT NULL", (key,)
        ).fetchone()
        return Entry(*row) if row else Entry(key, None)

    @contextmanager
    def _transaction(self, db: apsw.Connection, kind: str = "DEFERRED") -> Iterator[None]:
        try:
            db.execute(f"BEGIN {kind}")
            yield
            db.execute("COMMIT")
        except apsw.Error as error:
            raise self._unavailable(str(error)) from None
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")

    def _unavailable(self, why: str) -> MQError:
        return MQError(Status.MQ_ERROR_NO_DS, f"The directory cannot use {self._path} ({why}).")


def _revision(db: apsw.Connection) -> int:
    return int(db.execute("SELECT revision FROM clock").get)
