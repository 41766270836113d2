"""A connection to PostgreSQL that never hangs, and never takes a doubtful commit for a sure one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from socket import AF_INET, AF_INET6, gethostname, socket
from time import monotonic
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from waypost.model import values
from waypost.serving.storage import CannotRun

Cursor = psycopg.Cursor[Any]

_VERSION = 1
_SECONDS_OF_SILENCE = 5
_DEFAULTS = {"connect_timeout": 3, "target_session_attrs": "read-write"}
# The timeouts keep a daemon that is frozen or cut off in a transaction from blocking the others.
_SETTINGS = """
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = 0;
    SET lock_timeout = '3s';
    SET idle_in_transaction_session_timeout = '4s';
    SET client_min_messages = warning;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') <> 'remote_apply'"""


class Unreachable(Exception):
    """A transaction failed, and it is not known whether it took effect."""


class _Connection(psycopg.Connection[Any]):
    def wait(self, gen: Any, *more: Any, **options: Any) -> Any:
        return super().wait(_until_silence(gen), *more, **options)


def _until_silence(exchange: Any) -> Any:
    """A frozen server's kernel keeps answering TCP's own probes, so those cannot show silence."""
    try:
        heard_at, wanted = monotonic(), next(exchange)
        while True:
            if ready := (yield wanted):
                heard_at = monotonic()
            elif monotonic() - heard_at > _SECONDS_OF_SILENCE:
                raise Unreachable(
                    f"no answer for {_SECONDS_OF_SILENCE} s; it may be waiting for its standby"
                )
            wanted = exchange.send(ready)
    except StopIteration as end:
        return end.value


class Database:
    def __init__(self, url: str, application: str) -> None:
        try:
            given = conninfo_to_dict(url)
            # With a bare / or @, some of a password lands in these, and so in error messages.
            names, ports = f"{given.get('host')}{given.get('dbname')}", str(given.get("port", ""))
            if "@" in names or ports.strip(",0123456789"):
                raise ValueError
        except (psycopg.Error, ValueError):
            raise CannotRun(
                "--postgres takes a URL such as postgresql://USER@HOST:PORT/NAME. Check the "
                "spelling of any parameters after a ?. In a password, write / as %2F and @ as "
                "%40, or use PGPASSFILE."
            ) from None
        self._options: dict[str, Any] = {**_DEFAULTS, **given}
        self._options |= {"application_name": application, "client_encoding": "utf8"}
        self._connection: _Connection | None = None
        self._warnings: list[str] = []

    @property
    def own_host(self) -> str:
        """This computer's address on the way to the server, or its name if the server is here."""
        with self.transaction() as cursor, socket(fileno=os.dup(cursor.connection.fileno())) as own:
            host = own.getsockname()[0] if own.family in (AF_INET, AF_INET6) else "127.0.0.1"
        return gethostname() if values.is_loopback(host) else str(host)

    @contextmanager
    def transaction(self) -> Iterator[Cursor]:
        try:
            connection = self._connection = self._connection or self._connect()
            self._warnings.clear()
            yield connection.cursor()
            connection.commit()
            # A commit whose wait for the standby is cancelled only warns, and then succeeds.
            if self._warnings:
                raise Unreachable(self._warnings[0])
        except BaseException as error:
            self.close()
            if isinstance(error, psycopg.Error):
                raise Unreachable(" ".join(str(error).split())) from None
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def prepare(self) -> None:
        """Makes the tables, if they are missing."""
        with self.transaction() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(hashtext('waypost_format'))")
            if not one(cursor, "SELECT to_regclass('waypost_format')")[0]:
                cursor.execute(files(__package__).joinpath("schema.sql").read_bytes())
            if (version := one(cursor, "SELECT version FROM waypost_format")[0]) != _VERSION:
                raise CannotRun(
                    f"The tables in PostgreSQL have format {version}, and this release reads "
                    f"{_VERSION}. Run the newer release that wrote them. They were left untouched."
                )

    def _connect(self) -> _Connection:
        self._connection = connection = _Connection.connect(**self._options)
        connection.add_notice_handler(self._note)
        connection.execute(_SETTINGS)
        connection.commit()
        return connection

    def _note(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING" and notice.source_file == "syncrep.c":
            self._warnings.append(notice.message_primary or "")


def one(cursor: Cursor, sql: str, *arguments: object) -> Any:
    """The first row, or None."""
    return cursor.execute(sql.encode(), arguments or None).fetchone()
