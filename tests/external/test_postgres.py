"""A machine in PostgreSQL: moving it there and back, failover, and a database that fails."""

import shutil
import socket
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from queuemanager.storage.postgres.database import Database, Unreachable
from tests.helpers import (
    contents,
    drained,
    fails_to_start,
    in_background,
    observed,
    outgoing,
    readiness,
    refused,
    scrape,
    take,
    texts,
    waypost,
)
from tests.lab.postgres import Postgres
from tests.lab.process import eventually
from tests.lab.secure import Authority, SecureCluster
from waypost import Client
from waypost.model.callers import MACHINES

pytestmark = [pytest.mark.external, pytest.mark.timeout(200)]
Q = "./private$/q"


@pytest.fixture
def url(postgres):
    return postgres.url(postgres.new_database())


def daemon(lab, url, number, *flags, name="office"):
    """One of a machine's daemons, with a folder of its own. It is not started."""
    made = lab.machine(name, flags=["--postgres", url, *flags], start=False)
    made.data, made.log_file = lab.folder / f"{name}{number}", lab.folder / f"{name}{number}.log"
    return made


def pair(lab, url, other_url=None):
    active, standby = daemon(lab, url, 1), daemon(lab, other_url or url, 2)
    observed(active).client.create_queue(Q)
    observed(standby)
    eventually(lambda: active.client.admin.status().standbys == (standby.address,))
    return active, standby


@contextmanager
def sending(client, name):
    """Sends numbered messages all the while, and gives those that have been confirmed."""
    queue, sent, stop = client.open(name), [], threading.Event()

    def send():
        while not stop.is_set():
            queue.send(str(len(sent)))
            sent.append(str(len(sent)))

    running = in_background(send)
    try:
        goes_on(sent)
        yield sent
        goes_on(sent)
    finally:
        stop.set()
        running.result(90)


def goes_on(sent):
    count = len(sent)
    eventually(lambda: len(sent) > count + 20, 90)


def test_a_machine_moves_there_and_back_and_shares_its_database(lab, postgres, url, tmp_path):
    old = lab.machine("office")
    guid, bodies = old.client.admin.status().guid, [b"small", bytes(100_000)]
    name = old.client.create_queue(Q).format_name
    old.client.open(name).send_many(bodies)
    waypost(old, "backup", there := tmp_path / "there.db")
    old.stop()
    old.flags += ["--postgres", url]
    fails_to_start(old, "add --restore-from")
    (tmp_path / "junk.db").write_text("no database")
    fails_to_start(daemon(lab, url, 0, "--restore-from", str(tmp_path / "junk.db")), "junk.db")
    fails_to_start(daemon(lab, url, 0, "--queues", str(tmp_path / "junk.db")), "Cannot apply")
    fails_to_start(daemon(lab, url, 0), "restore of this machine was cut short")

    (new := daemon(lab, url, 1, "--restore-from", str(there))).start()
    (other := daemon(lab, url, 1, name="other")).start()
    assert other.client.list_queues() == []
    new.client.send(name, b"later")
    new.stop()
    shutil.rmtree(new.data)
    new.start()  # The store is no longer empty, so the backup is left alone.
    new.client.admin.status()
    waypost(new, "backup", back := tmp_path / "back.db")
    new.stop()
    new.flags = ["--postgres", postgres.url(postgres.new_database())]
    fails_to_start(new, "PostgreSQL has no such machine")
    new.flags = []
    fails_to_start(new, "is in PostgreSQL")
    new.flags = ["--restore-from", str(back)]
    new.start()
    assert new.client.admin.status().guid == guid
    assert [message.body for message in take(new.client, name, 3)] == [*bodies, b"later"]


@pytest.mark.parametrize("name", ["cache.db", "cache.db.bak"])
def test_a_machine_that_its_database_has_lost_comes_back_from_its_cache(lab, postgres, name):
    (machine := daemon(lab, postgres.url(database := postgres.new_database()), 1)).start()
    machine.client.send(machine.client.create_queue(Q).path, "kept")
    machine.kill()
    manual = (Path(__file__).parents[2] / "docs/stores.md").read_text()
    postgres.sql(manual.partition("```sql")[2].partition("```")[0], database)
    fails_to_start(machine, "PostgreSQL has no such machine")
    shutil.copy(machine.data / "cache.db", copy := machine.data / "cache.db.bak")
    machine.flags += ["--restore-from", str(machine.data / name)]
    machine.start()
    assert contents(machine.client, Q) == ["kept"]
    assert copy.exists() and list(machine.data.glob("before-loss-*.db"))


def test_clients_and_links_carry_on_through_a_kill_and_a_planned_stop(lab, url):
    first, second = pair(lab, url)
    assert [scrape(each, "/readyz") for each in (first, second)] == [
        "active\n",
        f"standing by for {first.address}\n",
    ]
    assert "waypost_active 0.0" in scrape(second) and "waypost_standbys 1.0" in scrape(first)
    said = waypost(second, "status").stdout.decode()
    assert f"Active at {first.address}. Standing by: {second.address}." in said
    assert "no synchronous standby" in said

    far = lab.machine("far")
    first.client.create_queue(inbox := "./private$/inbox")
    with (
        Client(f"{first.address},{second.address}", timeout=60) as client,
        sending(client, Q) as sent,
        sending(far.client, f"DIRECT=TCP:{second.address}\\private$\\inbox") as forwarded,
    ):
        first.kill()
        shutil.rmtree(first.data)
        goes_on(sent)
        first.start()
        eventually(lambda: client.admin.status().standbys == (first.address,))
        assert second.stop() == 0
        goes_on(sent)
        second.start()
    eventually(lambda: drained(far.client))
    assert (contents(first.client, Q), contents(first.client, inbox)) == (sent, forwarded)


def test_a_frozen_daemon_that_returns_confirms_and_delivers_nothing(lab, url):
    old, new = pair(lab, url)
    queue = old.client.open(Q)
    queue.send("once")
    assert queue.peek(0).text == "once"
    old.freeze()
    eventually(lambda: "now the active one" in new.log)
    assert texts(take(new.client, Q, 1)) == ["once"]
    # These wait in the old daemon's socket.
    reading = in_background(lambda: texts(queue.browse()))
    writing = in_background(queue.send, "late")
    old.thaw()
    writing.result(60)
    assert "once" not in reading.result(60)
    assert "Another daemon has taken over" in old.log
    assert (contents(new.client, Q), old.client.admin.status().active_address) == (
        ["late"],
        new.address,
    )


def test_a_client_with_several_addresses_leaves_a_daemon_that_stays_silent(lab, url):
    old, new = pair(lab, url)
    # With one address it would wait for longer than this timeout.
    with Client(f"{old.address},{new.address}", timeout=18) as client, sending(client, Q) as sent:
        old.freeze()
        assert len(client.list_queues()) == 1
        goes_on(sent)
    assert contents(new.client, Q) == sent


def test_a_daemon_that_steps_down_leaves_no_caller_waiting_in_a_handshake(lab, url):
    authority = Authority(lab.folder / "certs")
    old, new = (authority.protect(daemon(lab, url, number), MACHINES) for number in (1, 2))
    old.start()
    old.wait_for_mode("workgroup")
    new.start()
    host, _, port = old.address.partition(":")
    with socket.create_connection((host, int(port)), timeout=40) as caller:
        old.freeze()
        eventually(lambda: "now the active one" in new.log)
        old.thaw()
        assert caller.recv(1) == b""


def test_a_daemon_that_is_cut_off_from_the_database_gives_way(lab, postgres):
    database, line = postgres.new_database(), lab.proxy(postgres)
    old, new = pair(lab, postgres.url(database, line.address), postgres.url(database))
    with Client(f"{old.address},{new.address}", timeout=60) as client, sending(client, Q) as sent:
        line.stall()
        eventually(lambda: "This daemon stands by" in old.log)
        eventually(lambda: readiness(old)[0] == 503)
    assert contents(new.client, Q) == sent


@pytest.mark.parametrize("lose", ["request", "reply"])
def test_a_commit_whose_outcome_is_unknown_is_settled(lab, postgres, lose):
    line = lab.proxy(postgres)
    (machine := daemon(lab, postgres.url(postgres.new_database(), line.address), 1)).start()
    machine.client.create_queue(Q)
    with sending(machine.client, Q) as sent:
        for _ in range(3):
            line.trap("COMMIT", lose)
            assert line.tripped.wait(30)
            line.cut()
            goes_on(sent)
    assert "did not confirm" in machine.log and "stands by" not in machine.log
    machine.stop()
    machine.start()
    assert contents(machine.client, Q) == sent


def test_a_cancelled_wait_for_the_standby_confirms_nothing(lab):
    primary = lab.add(Postgres("primary", lab.folder))
    (machine := daemon(lab, primary.url(), 1)).start()
    queue = machine.client.open(machine.client.create_queue(Q).path)
    primary.wait_for_standbys(True)
    eventually(lambda: primary.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    writing = in_background(queue.send, "x")
    cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    eventually(lambda: primary.sql(cancel) and "canceling wait for synchronous" in machine.log)
    for _ in range(5):
        eventually(lambda: primary.sql(cancel))
    assert not writing.done()
    primary.wait_for_standbys(False)
    writing.result(60)
    assert contents(machine.client, Q) == ["x"]


@pytest.mark.parametrize("synchronous", [True, False])
def test_losing_the_primarys_disk_loses_messages_only_with_no_synchronous_standby(lab, synchronous):
    primary = lab.add(Postgres("primary", lab.folder))
    replica = lab.add(Postgres("replica", lab.folder, primary), start=False)
    line = lab.proxy(primary)
    with (replica.data / "postgresql.auto.conf").open("a") as settings:
        print(f"primary_conninfo = '{primary.url('postgres', line.address)}'", file=settings)
    replica.start()
    primary.wait_for_standbys(synchronous)
    active, _ = pair(lab, primary.url("postgres", primary.address, replica.address))
    assert (active.client.admin.status().warnings == ()) == synchronous
    shop, name = lab.machine("shop"), f"DIRECT=TCP:{active.address}\\private$\\q"
    with sending(shop.client, name) as sent:
        eventually(lambda: active.client.open(Q).depth())
        # What the standby lacks when the primary dies is what was on its way.
        line.stall()
        if synchronous:
            waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            eventually(lambda: primary.sql(waiting))
        else:
            depth = len(sent)
            eventually(lambda: active.client.open(Q).depth() > depth + 200)
            eventually(lambda: outgoing(shop.client, name).depth < len(sent) - depth - 100)
        primary.kill()
        shutil.rmtree(primary.data)
        line.down()
        replica.sql("SELECT pg_promote()")
    eventually(lambda: drained(shop.client), 90)
    with Client(active.address, timeout=40) as client:
        assert (contents(client, Q) == sent) == synchronous
    assert bool(list(active.data.glob("before-loss-*.db"))) != synchronous


def test_a_hub_fails_over_with_its_shops_callers_and_revocations(lab, url):
    office = SecureCluster(lab)
    hubs = [daemon(lab, url, number, "--directory", office.ds.address) for number in (1, 2)]
    for hub in hubs:
        lab.start(office.authority.protect(hub, MACHINES))
    first, second = hubs
    with office.as_("alice", second) as alice:
        assert alice.create_queue("./hers").security.owner == "alice"
    token = first.client.admin.invite_machine("shop", hub=f"{first.address},{second.address}")
    lab.start(shop := lab.machine("shop", flags=["--join", token], start=False))
    name = first.client.create_queue("./orders").format_name
    first.client.admin.revoke_certificates("bob")
    with sending(shop.client, name) as sent:
        eventually(lambda: first.client.open(name).depth())
        office.ds.kill()
        first.kill()
        shutil.rmtree(first.data)
    eventually(lambda: drained(shop.client), 90)
    assert contents(second.client, name) == sent
    with office.as_("bob", second) as bob, refused("ACCESS_DENIED", "was revoked"):
        bob.admin.status()


def test_a_daemon_that_froze_in_a_transaction_blocks_no_takeover(lab, url):
    old, new = pair(lab, url)
    with (
        closing(Database(url, "frozen")) as frozen,
        suppress(Unreachable),
        frozen.transaction() as cursor,
    ):
        cursor.execute("UPDATE waypost_standbys SET seen = now()")
        old.kill()
        new.client.send(Q, "x")
    assert contents(new.client, Q) == ["x"]


@pytest.mark.parametrize("password", ["SECRET/x", "x@SECRET", "SECRET%"])
def test_a_password_that_breaks_the_url_stays_out_of_the_log(lab, password):
    fails_to_start(machine := daemon(lab, f"postgresql://u:{password}@127.0.0.1:1/d", 1), "%2F")
    assert "SECRET" not in machine.log


def test_newer_tables_are_refused(lab, postgres):
    database = postgres.new_database()
    postgres.sql("CREATE TABLE waypost_format AS SELECT 99 AS version", database)
    fails_to_start(daemon(lab, postgres.url(database), 1), "format 99")
