"""Release 0.1.0, installed from the project's history, works with this one."""

import asyncio
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool

from tests.helpers import (
    DEAD,
    DEAD_TRANSACTIONAL,
    cancel_late,
    contents,
    drained,
    numbered,
    outgoing,
    refused,
    take,
    texts,
    waypost,
    waypost_json,
)
from tests.lab.process import eventually
from tests.lab.secure import SecureCluster
from waypost import SINGLE, MessageClass, MQError, aio
from waypost.wire.errors import NOT_IN_THE_FIRST_RELEASE

pytestmark = [pytest.mark.external, pytest.mark.timeout(400)]
RELEASED, ROOT = "e21f902", Path(__file__).parents[2]
Q = "./private$/q"


def unpack_release(folder):
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of its programs."""
    source, venv = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("released")
    unpack_release(source)
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    install = [*uv, "pip", "install", "--python", venv, "-r", "requirements.txt", "."]
    subprocess.run(install, cwd=source, check=True)
    return venv / "bin"


def old_machine(lab, released, *directories):
    machine = lab.machine("old", *directories, start=False)
    machine.launcher = [str(released / "waypost-queuemanager")]
    lab.start(machine)
    return machine


def upgrade(machine):
    machine.launcher = [sys.executable, "-m", "queuemanager.main"]
    machine.start()
    assert "Migrated" in machine.log


def command_line(released, machine, *arguments):
    command = [released / "waypost", *arguments, "--server", machine.address]
    return subprocess.check_output(command, text=True, timeout=60)


def everyday_use(address):
    """Either release's client runs this, so it uses nothing from outside itself."""
    from itertools import islice

    from waypost import Client

    with Client(address) as client:
        name = client.create_queue("./private$/q", label="before").format_name
        client.update_queue(name, label="after")
        assert client.get_queue(name).label == "after"
        queue = client.open(name)
        sent = queue.send("one", label="L", headers={"k": "v"})
        got = queue.receive(10)
        assert (got.id, got.text, got.label, got.headers) == (sent, "one", "L", {"k": "v"})

        bodies = [str(number).ljust(1000) for number in range(5000)]
        assert queue.send_many(bodies) == 5000
        with queue.consume(timeout=10) as messages:
            assert [message.text for message in islice(messages, 3000)] == bodies[:3000]
        assert [message.text for message in queue.browse()] == bodies[3000:]

        other = client.open(client.create_queue("./private$/tx", transactional=True).format_name)
        for ending in ("abort", "commit"):
            tx = client.transaction()
            other.send(queue.receive(10, transaction=tx).text, transaction=tx)
            getattr(tx, ending)()
        assert [message.text for message in other.browse()] == [bodies[3000]]
        assert (client.purge_queue(name), queue.depth()) == (1999, 0)
        client.delete_queue(name)


def test_the_released_client_works_with_this_daemon(lab, released):
    script = f"{inspect.getsource(everyday_use)}\neveryday_use({lab.machine('m').address!r})"
    # -I keeps this checkout off its path.
    subprocess.run([released / "python", "-I", "-c", script], check=True, timeout=100)


def test_this_client_works_with_the_released_daemon(lab, released, monkeypatch):
    monkeypatch.setattr("waypost.client.direct.CALLS_BEFORE_OPENING", 0)  # It has no WebSocket.
    everyday_use(old_machine(lab, released).address)


def test_a_consumer_that_stalls_costs_no_attempts_on_the_released_daemon(
    lab, released, monkeypatch
):
    monkeypatch.setattr("waypost.client.consumer._STALL_SECONDS", 0)
    client = old_machine(lab, released).client
    (queue := client.open(client.create_queue(Q).path)).send_many(numbered(500))
    with queue.consume(timeout=1) as messages:
        # Each count is a round trip, in which the consumer notices that it has stalled.
        seen = [(each.text, each.attempts) for each in messages if queue.depth()]
    assert seen == [(each, 1) for each in numbered(500)]


def test_a_call_that_the_released_daemon_lacks_says_so(lab, released):
    services = "MessageService QueueService AdminService DirectoryAdminService TrustService"
    protos = subprocess.check_output(
        ["git", "grep", "-h", "^  rpc", RELEASED, "--", "proto"], cwd=ROOT, text=True
    )
    pool = descriptor_pool.Default()
    calls = {
        m.name for s in services.split() for m in pool.FindServiceByName(f"waypost.v1.{s}").methods
    }
    only_for_daemons = {"JoinHub", "RenewCertificate"}
    assert (
        calls - set(re.findall(r"rpc (\w+)", protos)) - only_for_daemons == NOT_IN_THE_FIRST_RELEASE
    )
    admin = old_machine(lab, released).client.admin
    for call in (admin.compact, admin.revocations):
        with refused("OPERATION_NOT_SUPPORTED_BY_REMOTE_COMPUTER", "later release"):
            call()


def test_the_released_command_line_works_with_this_daemon(lab, released):
    machine = lab.machine("m")

    def run(*arguments):
        return command_line(released, machine, *arguments)

    run("queue", "create", Q)
    run("queue", "set", Q, "--label", "Orders")
    assert "Orders" in run("queue", "list")
    run("send", Q, "first")
    run("send", Q, "second", "--transaction")
    assert "first" in run("receive", Q)
    assert "second" in run("peek", Q)
    run("queue", "purge", Q, "--yes")
    assert contents(machine.client, Q) == []
    assert "workgroup" in run("status")


@pytest.mark.parametrize("directory", ["none", "new", "released"])
def test_the_two_daemons_exchange_messages_exactly_once_and_in_order(lab, released, directory):
    servers = [] if directory == "none" else [lab.directory("ds", start=False)]
    if directory == "released":
        servers[0].launcher = [str(released / "waypost-directory")]
    lab.start(*servers)
    old, new = old_machine(lab, released, *servers), lab.machine("new", *servers)
    for sender, host in ((old, new), (new, old)):
        for transaction in (None, SINGLE):
            path = f"{host.name}/{'' if servers else 'private$/'}q{bool(transaction)}"
            name = host.client.create_queue(path, transactional=bool(transaction)).format_name
            if not servers:
                name = f"DIRECT=TCP:{host.address}\\private$\\q{bool(transaction)}"
            queue = sender.client.open(name)
            queue.send_many(numbered(200), transaction=transaction)
            if transaction:
                host.restart()
                with sender.client.transaction() as tx:
                    queue.send_many(numbered(2800, 200), transaction=tx)
            else:
                queue.send_many(numbered(2800, 200))
            eventually(lambda: drained(sender.client))  # noqa: B023
            assert contents(host.client, path) == numbered(3000)
            # These are remote reads.
            assert (queue.peek(10).text, queue.receive(10).text) == ("0", "0")
            assert texts(take(sender.client, name, 2999)) == numbered(2999, 1)


def test_a_released_machine_and_a_shop_reach_each_other_through_a_hub(lab, released):
    directory = lab.directory("ds")
    old, hub = old_machine(lab, released, directory), lab.machine("hub", directory)
    lab.start(shop := lab.machine("shop", flags=["--hub", hub.address], start=False))
    bodies = [b"small", os.urandom(3_000_000), b"", os.urandom(100_000)]
    for sender, host in ((old, shop), (shop, old), (hub, old)):
        name = host.client.create_queue(f"./from-{sender.name}").format_name
        sender.client.open(name).send_many(bodies)
        assert [message.body for message in take(sender.client, name, 4)] == bodies
        assert sender.client.admin.status(machine=host.name).mode == "online"

    stray = lab.machine("stray", flags=["--hub", old.address])
    eventually(lambda: "too old to be a hub" in stray.client.admin.status().reason)


def test_a_released_machine_takes_no_filter_for_all_its_messages(lab, released):
    directory = lab.directory("ds")
    old, new = old_machine(lab, released, directory), lab.machine("new", directory)
    name = old.client.create_queue("./q").path
    old.client.send(name, "stays")
    for through in (old, new):
        for command in (["queue", "purge", name, "-y"], ["move", name, f"{name};aside"]):
            done = waypost(through, *command, "--text-contains", "other", status=1)
            assert b"needs a later release" in done.stderr
        assert waypost_json(through, "retry", name) == [{"count": 0}]
    assert texts(take(old.client, name, 1)) == ["stays"]


def test_an_edges_messages_wait_until_their_machine_can_tell_an_edge(lab, released):
    office = SecureCluster(lab)
    old = office.machine(lab, "old")
    old.launcher = [str(released / "waypost-queuemanager")]
    lab.start(old, shop := office.joined(lab, "shop"))
    down = shop.client.create_queue("./q").format_name
    old.client.send(down, "prices")
    assert texts(take(shop.client, down, 1)) == ["prices"]
    shop.client.send(up := old.client.create_queue("./q").format_name, "order")
    eventually(lambda: "Upgrade it" in outgoing(shop.client, up).last_error)
    old.stop()
    upgrade(old)
    assert [message.sender for message in take(old.client, up, 1)] == ["administrator@shop"]


def test_a_folder_that_the_released_daemon_left_in_a_crash_opens_whole(lab, released):
    old, far = old_machine(lab, released), lab.machine("far")
    client, line = old.client, lab.proxy(far)
    far.client.create_queue(Q)
    client.create_queue(Q, max_attempts=1, journal=True)
    client.create_queue(timed := "./private$/timed")
    queue = client.open(Q)
    queue.send("received", journal=True)
    queue.receive(0)
    for verdict, transaction in (("release", None), ("reject", None), ("reject", SINGLE)):
        queue.send(verdict, transaction=transaction)
        with queue.consume() as messages:
            getattr(next(messages), verdict)()
    queue.send_many(numbered(2000))
    queue.send("urgent", priority=7, correlation_id="c", time_to_be_received=3600)
    queue.send("much later", delay=3600)

    # In each direction, a message is stored at the other end, and its sender does not know.
    back = lab.proxy(old)
    outward, inward = (f"DIRECT=TCP:{each.address}\\private$\\" for each in (line, back))
    client.create_queue(inbox := "./private$/inbox")
    for sender, proxy, name in ((old, line, outward + "q"), (far, back, inward + "inbox")):
        proxy.trap("CROSSED", "reply")
        sender.client.send(name, "CROSSED")
        assert proxy.tripped.wait(30)
        sender.client.open(name).send_many(numbered(100))
    eventually(lambda: contents(far.client, Q) == contents(client, inbox) == ["CROSSED"])
    assert outgoing(client, outward + "q").depth == 101

    def seen():
        places = [Q, f"{Q};poison", f"{Q};JOURNAL", "./Journal$", DEAD_TRANSACTIONAL]
        return [
            [(m.id, m.lookup_id, m.text, m.attempts, m.arrived_time) for m in messages]
            for messages in (client.open(place).browse() for place in places)
        ]

    before = seen()
    client.send(timed, "expires", time_to_be_received=4)
    client.send(timed, "delayed", delay=4)
    old.kill()
    assert (old.data / "queues.db-wal").stat().st_size
    upgrade(old)
    back.cut()
    assert (seen(), all(before), queue.depth()) == (before, True, 2002)
    assert queue.receive(0, correlation_id="c").text == "urgent"
    eventually(lambda: drained(client) and drained(far.client))
    assert contents(far.client, Q) == contents(client, inbox) == ["CROSSED", *numbered(100)]
    assert [(m.text, m.message_class) for m in take(client, DEAD, 2)] == [
        ("reject", MessageClass.NACK_RECEIVE_REJECTED),
        ("expires", MessageClass.NACK_RECEIVE_TIMEOUT),
    ]
    assert texts(take(client, timed, 1)) == ["delayed"]


def test_a_backup_by_the_released_daemon_restores(lab, released, tmp_path):
    old = old_machine(lab, released)
    name = old.client.create_queue(Q).format_name
    old.client.open(Q).send_many(numbered(2000))
    command_line(released, old, "backup", tmp_path / "backup.db")
    old.kill()
    shutil.rmtree(old.data)
    old.data.mkdir()
    shutil.copy(tmp_path / "backup.db", old.data / "queues.db")
    upgrade(old)
    old.client.send(name, "2000")
    assert texts(take(old.client, name, 2001)) == numbered(2001)


def test_a_cancelled_receive_that_the_old_machine_will_not_take_back_stays_in_the_client(
    lab, released
):
    client = (old := old_machine(lab, released)).client
    client.send(name := client.create_queue(Q).path, "order")
    client.move(name, f"{name};later")

    async def main():
        async with aio.Client(old.address, timeout=40) as own:
            queue = await own.open(f"{name};later")
            await asyncio.wait([await cancel_late(queue, queue.receive())])
            with pytest.raises(MQError, match="This client still has them"):
                await own.close()
            assert (await queue.receive(0)).text == "order"

    asyncio.run(main())
