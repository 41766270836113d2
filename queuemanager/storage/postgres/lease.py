"""Decides which of a machine's daemons is active, and fences the others' writes.

Each write checks the machine's epoch and counts up its commits. The count is the active daemon's
heartbeat, and also settles whether a commit whose reply was lost took effect.
"""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from queuemanager.storage.postgres.database import Cursor, Database, Unreachable, one
from waypost.model.values import join_address
from waypost.serving.storage import MustRestart

log = logging.getLogger("waypost.queuemanager")

_SECONDS_OF_A_LEASE = 1
_SECONDS_UNTIL_TAKEOVER = 5
_SECONDS_UNTIL_STEPPING_DOWN = 10
_SECONDS_BETWEEN_TRIES = 0.2
_SECONDS_BETWEEN_LOOKS = 2

_COUNT = """
    UPDATE waypost_machines SET commits = %s
    FROM (SELECT commits FROM waypost_machines WHERE id = %s FOR UPDATE) AS earlier
    WHERE id = %s AND epoch = %s RETURNING earlier.commits"""
_TAKE = """
    UPDATE waypost_machines SET epoch = %s, active = %s, commits = commits + 1
    WHERE id = %s AND commits = %s RETURNING commits"""
# An abandoned connection may still hold the machine's row.
_END_OTHERS = """
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE application_name IN ('waypost ' || %s, 'waypost ' || %s) AND pid <> pg_backend_pid()"""
# A takeover cannot help while the database waits for its replica, and would end a restore.
_SEE = """
    SELECT epoch, commits, active, EXISTS(
        SELECT FROM pg_stat_activity
        WHERE application_name = 'waypost ' || epoch AND (restoring OR wait_event = 'SyncRep')
    ) FROM waypost_machines WHERE id = %s"""
_STAND_BY = """
    INSERT INTO waypost_standbys VALUES(%s, %s, now())
    ON CONFLICT (machine, address) DO UPDATE SET seen = now() RETURNING 1"""
_LOOK_AROUND = """
    WITH gone AS (
        DELETE FROM waypost_standbys WHERE machine = %s AND seen < now() - interval '1 hour'
    )
    SELECT EXISTS(SELECT FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum')), ARRAY(
        SELECT address FROM waypost_standbys
        WHERE machine = %s AND address <> %s AND seen > now() - interval '3 s' ORDER BY 1
    )"""


class Lease:
    def __init__(self, url: str, name: str, listen: str) -> None:
        self.machine = 0
        """Its row's id."""
        self.address = listen
        """Where the machine's other daemons reach this one."""
        self.active = ""
        """The active daemon's address, while one is known to be at work."""
        self.standbys: tuple[str, ...] = ()
        self.has_synchronous_standby = False
        """Whether PostgreSQL itself has. `standbys` are daemons."""
        self.lost_commits = 0
        self._url, self._name, self._epoch = url, name.lower(), uuid.uuid4().hex
        self._database = self.another_connection()
        self._commits, self._counted_at, self._looked_at = -1, 0.0, 0.0
        self._is_held = False

    @property
    def is_due(self) -> bool:
        """Whether it must write again before it can be sure that no other daemon has taken over."""
        return monotonic() - self._counted_at > _SECONDS_OF_A_LEASE

    @property
    def is_overdue(self) -> bool:
        """Whether the active daemon has been silent for so long that another may take over."""
        return monotonic() - self._counted_at > _SECONDS_UNTIL_TAKEOVER

    def another_connection(self) -> Database:
        return Database(self._url, f"waypost {self._epoch}")

    def try_to_take(self) -> bool:
        """For a standby, to call often. Raises `Unreachable`."""
        try:
            self._is_held = self._try_to_take()
        except Unreachable:
            # Time without the database is not held against the active daemon.
            self.active, self._commits = "", -1
            raise
        return self._is_held

    def write(self, change: Callable[[Cursor], object] = lambda cursor: None) -> None:
        """Returns once the change is made, exactly once, and PostgreSQL has confirmed that."""
        began, failure = monotonic(), None
        while (started := monotonic()) - began < _SECONDS_UNTIL_STEPPING_DOWN or not failure:
            try:
                with self._database.transaction() as cursor:
                    if failure:
                        one(cursor, _END_OTHERS, self._epoch, self._epoch)
                    # If an earlier try is there already, it may not have reached the standby yet.
                    # This transaction writes too, so its commit proves that both have.
                    if self._count_commit(cursor) == self._commits:
                        change(cursor)
                    self._look_around(cursor)
                self._commits, self._counted_at = self._commits + 1, started
                if not self.is_overdue:
                    return None
                # This daemon may have been frozen since, and another have taken over.
                return self.write()
            except Unreachable as error:
                if not failure:
                    log.warning(
                        "PostgreSQL did not confirm a commit (%s). Calls wait for it", error
                    )
                failure = error
                time.sleep(_SECONDS_BETWEEN_TRIES)
        raise self._step_down(f"PostgreSQL confirms no commit ({failure})")

    def contents(self) -> tuple[bool, bool]:
        """Whether the machine has anything stored, and whether a restore of it is unfinished."""
        sql = "SELECT EXISTS(SELECT FROM waypost_records WHERE machine = id), restoring"
        sql += " FROM waypost_machines WHERE id = %s"
        found = []
        self.write(lambda cursor: found.append(one(cursor, sql, self.machine)))
        return found[-1][0], found[-1][1]

    def set_restoring(self, cursor: Cursor, restoring: bool) -> None:
        sql = "UPDATE waypost_machines SET restoring = %s WHERE id = %s"
        cursor.execute(sql, (restoring, self.machine))

    def release(self) -> None:
        """Lets a standby take over at once."""
        if self._is_held:
            sql = "UPDATE waypost_machines SET active = '' WHERE id = %s AND epoch = %s RETURNING 1"
            with suppress(Unreachable), self._database.transaction() as cursor:
                one(cursor, sql, self.machine, self._epoch)
        self._is_held = False
        self._database.close()

    def _try_to_take(self) -> bool:
        self.machine = self.machine or self._register()
        with self._database.transaction() as cursor:
            cursor.execute("SET LOCAL synchronous_commit = off")
            one(cursor, _STAND_BY, self.machine, self.address)
            if not (seen := one(cursor, _SEE, self.machine)):
                self.machine = 0
                raise Unreachable("the machine's row has gone")
        epoch, commits, active, is_held_up = seen
        if commits != self._commits or is_held_up:
            self._commits, self._counted_at = commits, monotonic()
        if active and epoch != self._epoch and not self.is_overdue:
            self.active = active if active != self.address else ""
            return False
        self.active, started = "", monotonic()
        with self._database.transaction() as cursor:
            one(cursor, _END_OTHERS, epoch, self._epoch)
            taken = one(cursor, _TAKE, self._epoch, self.address, self.machine, commits)
            self._look_around(cursor)
        if taken:
            self.active, self._commits, self._counted_at = self.address, taken[0], started
        return bool(taken)

    def _register(self) -> int:
        self._database.prepare()
        host, _, port = self.address.rpartition(":")
        if host in ("0.0.0.0", "[::]"):
            self.address = join_address(self._database.own_host, port)
        with self._database.transaction() as cursor:
            sql = "INSERT INTO waypost_machines(name) VALUES(%s) ON CONFLICT DO NOTHING RETURNING 1"
            one(cursor, sql, self._name)
            return int(
                one(cursor, "SELECT id FROM waypost_machines WHERE name = %s", self._name)[0]
            )

    def _count_commit(self, cursor: Cursor) -> int:
        """Checks the epoch, and gives the count from before."""
        number = self._commits + 1
        if not (row := one(cursor, _COUNT, number, self.machine, self.machine, self._epoch)):
            raise self._step_down("Another daemon has taken over")
        if row[0] < self._commits:
            self.lost_commits = lost = self._commits - row[0]
            log.error("PostgreSQL has lost %d commit(s) that it had confirmed", lost)
            raise self._step_down("PostgreSQL has gone back in time")
        return int(row[0])

    def _look_around(self, cursor: Cursor) -> None:
        if monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            found = one(cursor, _LOOK_AROUND, self.machine, self.machine, self.address)
            self.has_synchronous_standby, self.standbys = found[0], tuple(found[1])
            self._looked_at = monotonic()

    def _step_down(self, why: str) -> MustRestart:
        self._is_held = False
        return MustRestart(f"{why}. This daemon stands by")
