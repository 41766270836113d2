"""A receive that is cancelled during its acknowledgement neither loses nor doubles a message."""

import asyncio

import pytest

from tests.helpers import DEAD, cancel_late, contents, numbered, refused, texts
from tests.integration.test_interrupts import program
from tests.lab.process import eventually
from waypost import aio
from waypost.v1 import messaging_pb2 as pb

# It ends when its input does.
PROGRAM = """
    from tests.helpers import cancel_late

    async def main():
        client = waypost.aio.Client(address, timeout={timeout})
        queue = await client.open(name)
        await cancel_late(queue, queue.receive())
        await asyncio.to_thread(sys.stdin.read)
        print("ending")
        if {closes}:
            await client.close()

    asyncio.run(main())
"""


def marker_of(step, queue):
    if step == "ack":
        settlement = pb.Settlement(verdict=pb.VERDICT_ACK, lookup_ids=[queue.peek(0).lookup_id])
        return settlement.SerializeToString()
    return pb.Sending(name=queue.format_name, batch={}).SerializeToString()[:-1]


def set_trap(step, lose, proxy, queue):
    """Gives a wait for the moment at which that step has been lost, or has taken effect."""
    proxy.trap(marker_of(step, queue), lose)

    def wait():
        assert proxy.tripped.wait(60)
        if lose == "reply":
            eventually(lambda: queue.depth() == (step != "ack"))

    return wait


@pytest.mark.parametrize("lose", ["request", "reply"])
@pytest.mark.parametrize(("step", "closes"), [("ack", True), ("send", True), ("send", False)])
def test_it_outlasts_an_outage(lab, solo, queue, step, lose, closes):
    sent = queue.send("order")
    wait = set_trap(step, lose, proxy := lab.proxy(solo), queue)
    with program(proxy, queue, PROGRAM.format(timeout=2, closes=closes)) as process:
        wait()
        proxy.down()
        assert any("will try again" in line for line in process.stderr)
        process.stdin.close()
        proxy.mend()
        assert process.wait(60) == 0
    (message,) = eventually(lambda: list(queue.browse()))
    assert (queue.depth(), message.id == sent) == (1, (step, lose) == ("ack", "request"))


@pytest.mark.parametrize("lose", ["request", "reply"])
@pytest.mark.parametrize("step", ["ack", "send"])
def test_a_program_that_ends_without_closing_waits_for_it(lab, solo, queue, step, lose):
    queue.send("order")
    wait = set_trap(step, lose, proxy := lab.proxy(solo), queue)
    with program(proxy, queue, PROGRAM.format(timeout=600, closes=False)) as process:
        wait()
        process.stdin.close()
        assert process.stdout.readline() == "ending\n"
        proxy.cut()
        assert process.wait(60) == 0
    assert (texts(eventually(lambda: list(queue.browse()))), queue.depth()) == (["order"], 1)


@pytest.mark.parametrize("lose", ["request", "reply"])
def test_a_worker_that_is_cancelled_as_its_program_ends_gets_it_or_leaves_it(
    lab, solo, queue, lose
):
    source = """
        async def work(queue):
            try:
                print((await queue.receive()).text)
            finally:
                await queue.send_many(["goodbye"])

        async def main():
            client = waypost.aio.Client(address, timeout=600)
            worker = asyncio.create_task(work(await client.open(name)))
            await asyncio.to_thread(sys.stdin.read)
            print("ending")

        asyncio.run(main())
    """
    queue.send("order")
    wait = set_trap("ack", lose, proxy := lab.proxy(solo), queue)
    with program(proxy, queue, source) as process:
        wait()
        process.stdin.close()
        assert process.stdout.readline() == "ending\n"
        proxy.cut()
        got = process.stdout.read().split()
        assert process.wait(60) == 0
    eventually(lambda: not solo.client.get_queue(queue.format_name).locked)
    assert got + texts(queue.browse()) == ["order", "goodbye"]


def run(daemon, name, test):
    async def main():
        async with aio.Client(daemon.address, timeout=40) as client:
            return await test(client, await client.open(name))

    return asyncio.run(main())


def test_the_next_receive_gets_the_same_message(solo, queue, monkeypatch):
    monkeypatch.setattr("waypost.client.unclaimed._SECONDS_KEPT", 600)
    ids = [queue.send(text) for text in "ab"]

    async def test(client, opened):
        await asyncio.wait([await cancel_late(opened, opened.receive())])
        assert [(await opened.receive(0)).id for _ in ids] == ids

    run(solo, queue.format_name, test)
    assert queue.depth() == 0


@pytest.mark.parametrize("part", ["", ";later", ";JOURNAL"])
def test_what_is_no_queue_leaves_a_dead_letter(lab, part):
    client = (machine := lab.machine("m")).client
    queue = client.open(client.create_queue("./private$/q", journal=part == ";JOURNAL").path)
    queue.send("order", dead_letter=False)
    name = queue.format_name + part
    if part == ";later":
        client.move(queue.format_name, name)
    elif part:
        queue.receive(0)
    assert run(machine, name, lambda _, opened: cancel_late(opened, opened.receive())).cancelled()
    if part:
        assert (contents(client, DEAD), client.retry()) == (["order"], 1)
    found = contents(client, queue.format_name), contents(client, DEAD)
    assert found == (([], ["order"]) if part == ";JOURNAL" else (["order"], []))
    assert all(each.dead_letter for each in queue.browse())


def test_a_batch_goes_back_in_order_as_far_as_it_fits(lab):
    client = (machine := lab.machine("m")).client
    client.open(name := client.create_queue("./private$/q").path).send_many(bodies := numbered(50))
    client.update_queue(name, quota_kib=2)
    run(machine, name, lambda _, opened: cancel_late(opened, opened.receive_many(50)))
    back, dead = contents(client, name), contents(client, DEAD)
    assert back and dead and back + dead == bodies


def test_close_waits_for_room_on_a_full_machine_and_lets_no_receive_begin(lab, caplog, monkeypatch):
    monkeypatch.setattr("waypost.client.unclaimed._SECONDS_KEPT", 600)
    monkeypatch.setattr("waypost.model.backoff.Backoff.next", lambda _: 0.05)
    client = (machine := lab.machine("m", flags=["--quota-kib", "3"])).client
    (queue := client.open(client.create_queue("./private$/q").path)).send("a" * 2000)

    async def test(client, opened):
        await asyncio.wait([await cancel_late(opened, opened.receive())])
        queue.send("b" * 2000)
        closing = asyncio.create_task(client.close())
        await asyncio.to_thread(eventually, lambda: "is full" in caplog.text)
        with refused("OPERATION_CANCELLED"):
            await asyncio.create_task(opened.receive(seek="first"))
        assert (await asyncio.to_thread(queue.receive, 30)).text == "b" * 2000
        await closing

    run(machine, queue.format_name, test)
    assert texts(queue.browse()) == ["a" * 2000]
