"""The client ends its retries, wastes nothing, and names the real cause of a failure."""

import asyncio
import os
import signal
import socket
import struct
import threading
import uuid
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from tests.helpers import in_background, numbered, refused, texts
from tests.lab.http import Http
from tests.lab.launch import launcher
from tests.lab.process import eventually, free_address
from tests.lab.secure import Authority
from waypost import Client, Message, MQError, aio
from waypost.model.callers import MACHINES
from waypost.v1 import messaging_pb2 as pb
from waypost.v1.messaging_pb2_grpc import MessageServiceStub

Q = "./private$/q"


def test_a_database_that_was_cut_short_stops_the_machine_with_one_clear_line(lab):
    machine = lab.machine("m")
    machine.client.create_queue(Q)
    machine.client.open(Q).send_many([bytes(1000)] * 100)
    machine.stop()
    os.truncate(file := machine.data / "queues.db", file.stat().st_size - 4096)
    machine.launch()
    assert machine.process.wait(40) == 1
    assert "is damaged" in machine.log


def test_a_disk_that_fails_a_read_stops_the_machine_and_ends_the_receive(lab):
    machine = lab.machine("m")
    machine.client.create_queue(Q)
    machine.client.send(Q, bytes(2**20))
    machine.launcher = launcher("failing_reads", switch := lab.folder / "fail")
    machine.restart(signal.SIGTERM)
    with Client(machine.address, timeout=1) as client:
        queue = client.open(Q)
        switch.touch()
        with refused("SERVICE_NOT_AVAILABLE"):
            queue.receive(1)
    assert (machine.process.wait(40), "is damaged" in machine.log) == (1, True)


def test_queues_that_were_closed_keep_no_streams(lab):
    machine = lab.machine("m", CALLS_PER_CALLER=12)
    names = [machine.client.create_queue(f"{Q}{number}").path for number in range(16)]
    with ExitStack() as stack:
        for client in [stack.enter_context(Client(machine.address)) for _ in range(4)]:
            for name in names:
                with client.open(name) as queue, refused("IO_TIMEOUT"):
                    queue.receive(0)


def test_a_caller_with_all_its_sessions_open_can_still_make_calls(lab):
    machine = lab.machine("m", CALLS_PER_CALLER=3)
    machine.client.create_queue(Q)
    queue, transactions = machine.client.open(Q), []
    with refused("INSUFFICIENT_RESOURCES", "sessions"):
        for _ in range(4):
            transactions.append(machine.client.transaction())
            queue.send("x", transaction=transactions[-1])
    assert machine.client.admin.status().name == "m"


def test_sends_to_a_full_queue_cross_the_wire_about_once(lab, solo, client, path):
    client.create_queue(path, quota_kib=1)
    proxy, body, count = lab.proxy(solo), bytes(1024), 300

    async def send_all():
        async with aio.Client(proxy.address, timeout=40) as far, far.open(path) as queue:
            sends = (queue.send(body) for _ in range(count))
            return await asyncio.gather(*sends, return_exceptions=True)

    outcomes = asyncio.run(send_all())
    assert {each.status.name for each in outcomes} == {"MQ_ERROR_INSUFFICIENT_RESOURCES"}
    assert proxy.passed < 4 * count * len(body)


def test_a_stalled_consumer_gives_back_what_it_fetched_ahead(queue):
    queue.send_many(numbered(5000))
    with queue.consume(timeout=40) as messages:
        for message in messages:
            if message.text == "2000":
                eventually(lambda: queue.peek(0).text == "2001")
                assert (taken := queue.receive(0)).attempts == 1
                queue.send("urgent", priority=7)
                eventually(lambda: len(list(queue.browse())) == 2999)
                assert texts([taken, next(messages), next(messages)]) == ["2001", "urgent", "2002"]
                break


def test_a_consumer_never_hands_out_an_expired_message(client, queue):
    lifetime = timedelta(seconds=1)
    queue.send_many(numbered(500))
    queue.send_many([Message(time_to_be_received=lifetime, dead_letter=False)] * 3000)
    queue.send("last")
    late = []
    with queue.consume(timeout=40) as messages:
        for count, message in enumerate(messages):
            if message.text == "last":
                break
            if count == 600:
                eventually(lambda m=message: datetime.now(UTC) > m.sent_time + 2 * lifetime)
            elif count > 600:
                late.append(message)
    assert late == []


def test_a_receive_held_up_by_unread_answers_says_so(lab):
    authority = Authority(lab.folder / "certs")
    machine = lab.machine("m", start=False, UNREAD_BYTES_PER_CALLER=2**20)
    lab.start(authority.protect(machine, MACHINES))
    root = grpc.ssl_channel_credentials(
        *(authority.files("root")[each].read_bytes() for each in ("ca", "key", "cert"))
    )
    for name in (Q, Q + "-other"):
        machine.client.create_queue(name)
    other = machine.client.open(Q + "-other")
    read = pb.Read(what=pb.ReceiveRequest(name=Q), count=1)
    steps = [pb.SessionRequest(begin=pb.Begin(session=str(uuid.uuid4())))]
    steps.append(pb.SessionRequest(number=1, read=read))
    proxy, done = lab.proxy(machine), threading.Event()

    def requests():
        yield from steps
        done.wait()

    def refusal():
        try:
            other.receive(0)
        except MQError as error:
            return "have not been read yet" in error.message

    with grpc.secure_channel(proxy.address, root) as channel:
        next(answers := MessageServiceStub(channel).Session(requests()))
        eventually(lambda: "1 receiver" in str(machine.client.explain(Q)))
        proxy.stall()
        machine.client.send(Q, bytes(30 * 2**20))
        eventually(refusal)
        done.set()
        answers.cancel()


def test_an_https_reply_counts_as_unread_until_it_has_gone(lab):
    authority = Authority(lab.folder / "certs")
    machine = lab.machine("m", start=False, UNREAD_BYTES_PER_CALLER=2**20)
    lab.start(authority.protect(machine, MACHINES))
    (queue := machine.client.open(machine.client.create_queue(Q).path)).send(bytes(30 * 2**20))
    stalled = Http(machine.address, **authority.files("root"))
    stalled.connection.request("GET", f"/v1/messages?name={Q}")
    reply = stalled.connection.getresponse()
    with refused("INSUFFICIENT_RESOURCES", "have not been read yet"):
        queue.peek(0)
    reply.read()
    assert len(queue.peek(30).body) == 30 * 2**20


def test_a_timed_receive_gives_up_on_a_silent_line_without_blaming_a_missing_daemon(
    lab, solo, queue
):
    with Client((proxy := lab.proxy(solo)).address) as far:
        opened = far.open(queue.format_name)
        proxy.stall()
        with refused("SERVICE_NOT_AVAILABLE", "cause is not known") as caught:
            opened.receive(0.1)
        assert "Start one" not in caught.value.message
        proxy.mend()


def test_a_port_where_nothing_listens_is_named_as_that():
    with Client(free_address(), timeout=0) as client, refused("SERVICE_NOT_AVAILABLE", "Start one"):
        client.list_queues()


def test_a_reset_is_not_blamed_on_tls_and_retries_pause_and_end():
    host, port = (address := free_address()).split(":")
    tries = []

    def reset_all(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    tries.append(connection.recv(1))
                    connection.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )

    with socket.create_server((host, int(port))) as listener:
        in_background(reset_all, listener)
        try:
            with Client(address, timeout=0.5) as client, pytest.raises(MQError) as caught:
                client.list_queues()
        finally:
            listener.shutdown(socket.SHUT_RDWR)
    assert "TLS" not in caught.value.message
    assert "Start one" not in caught.value.message
    assert 0 < len(tries) < 100


def test_a_line_that_cuts_every_read_ends_the_receive(lab, solo, queue):
    queue.send("MARKER")
    proxy = lab.proxy(solo)
    with Client(proxy.address, timeout=0.5) as far:
        opened = far.open(queue.format_name)
        proxy.trap("MARKER", "request")
        receiving = in_background(opened.receive, 0.5)

        def cut_again():
            if proxy.tripped.is_set():
                proxy.trap("MARKER", "request")
                proxy.cut()
            return receiving.done()

        eventually(cut_again)
    assert isinstance(receiving.exception(), MQError)
    assert queue.receive(40).text == "MARKER"
