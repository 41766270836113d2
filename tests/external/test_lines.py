"""A shop on bad lines, with TLS and default settings. The benchmarks measure how fast."""

import random
from types import SimpleNamespace

import pytest

from tests.cluster.test_status import metric
from tests.helpers import contents, dead_letter, drained, outgoing, take, texts, waypost
from tests.lab.line import Line
from tests.lab.orders import json_orders, xml_orders
from tests.lab.process import eventually, free_address
from tests.lab.secure import SecureCluster
from waypost import MessageClass
from waypost.model.limits import KIB, MIB

pytestmark = pytest.mark.external
noise = random.Random(0).randbytes


def connect(lab, line, *flags, upwards=True, **properties):
    """A sender and a host, one of them a shop and the other behind its hub, and a queue."""
    office = SecureCluster(lab)
    shop = office.shop(lab, "shop", proxy := lab.proxy(office.alpha, line))
    shop.http = free_address()
    shop.flags += ["--http", shop.http, *flags]
    lab.start(shop)
    sender, host = (shop, office.beta) if upwards else (office.beta, shop)
    name = host.client.create_queue("./q", **properties).format_name
    return SimpleNamespace(
        office=office,
        proxy=proxy,
        shop=shop,
        sender=sender.client,
        host=host.client,
        name=name,
        queue=sender.client.open(name),
    )


@pytest.mark.parametrize("upwards", [True, False])
def test_on_a_slow_full_line_urgent_messages_reads_and_status_get_through(lab, upwards):
    way = connect(lab, Line(64, 0.6, jitter=0.05), upwards=upwards)
    urgent = way.sender.open(way.host.create_queue("./urgent").format_name)
    way.queue.send_many(bodies := [noise(KIB) for _ in range(1000)])
    link = eventually(lambda: (q := outgoing(way.sender, way.name)).depth < 960 and q)
    assert link.state == "connected"
    assert 3000 < link.bytes_per_second < 20_000
    assert link.round_trip >= 0.6
    assert link.time_to_drain == pytest.approx(link.size / link.bytes_per_second)

    urgent.send("now", priority=7)
    assert texts(take(way.host, "./urgent", 1)) == ["now"]
    assert way.queue.receive(10).body == bodies[0]
    assert way.office.beta.client.admin.status(machine="shop").mode == "online"
    assert not any(finding.failed for finding in way.sender.explain(way.name))
    if upwards:
        assert metric(way.shop, "outgoing_time_to_drain_seconds", destination=way.name) > 10
        listed = waypost(way.shop, "outgoing", "list", *way.office.authority.flags("root"))
        assert b" kbit/s " in listed.stdout
    assert outgoing(way.sender, way.name).depth > 500
    assert way.proxy.line.connections == 1


@pytest.mark.parametrize(("count", "upwards"), [(1, True), (1, False), (3072, True)])
def test_a_large_message_or_transaction_goes_on_after_each_cut(lab, count, upwards):
    way = connect(lab, line := Line(4000, 0.02), upwards=upwards, transactional=True)
    start, cuts, bodies = line.on_the_wire, 0, [noise(3 * MIB // count) for _ in range(count)]
    with way.sender.transaction() as tx:
        way.queue.send_many(bodies, transaction=tx)
    while not drained(way.sender):
        assert way.host.open(way.name).depth() in (0, count)
        if line.on_the_wire - start > (cuts + 1) * MIB:
            line.cut()
            cuts += 1
    assert [message.body for message in take(way.host, way.name, count)] == bodies
    assert cuts >= 2
    assert line.on_the_wire - start < 2 * 3 * MIB


@pytest.mark.parametrize(
    ("orders", "flags", "least", "most"),
    [
        (json_orders, [], 0, 1 / 3),
        (xml_orders, [], 0, 1 / 3),
        (json_orders, ["--no-compression"], 1, 2),
    ],
)
def test_orders_take_a_third_of_their_size_unless_compression_is_off(
    lab, orders, flags, least, most
):
    way = connect(lab, line := Line(2000, 0.05), *flags, upwards=False)
    start = line.on_the_wire
    way.queue.send_many(bodies := orders(1000, 1))
    assert [message.body for message in take(way.host, way.name, 1000)] == bodies
    assert least < (line.on_the_wire - start) / sum(map(len, bodies)) < most


def test_a_full_queue_is_sent_a_large_message_once_and_takes_it_when_it_has_room(lab):
    way = connect(lab, line := Line(), quota_kib=1500)
    way.host.send(way.name, noise(MIB))
    start = line.on_the_wire
    way.queue.send(body := noise(MIB))
    way.queue.send("behind it")
    eventually(lambda: "is full" in outgoing(way.sender, way.name).last_error)
    for cuts in range(3):
        line.cut()
        eventually(lambda: line.connections > cuts + 1)  # noqa: B023
        way.shop.wait_for_mode("online")
    assert outgoing(way.sender, way.name).state == "waiting"
    way.host.open(way.name).receive(0)
    assert [message.body for message in take(way.host, way.name, 2)] == [body, b"behind it"]
    assert line.on_the_wire - start < 1.5 * MIB


def test_a_message_that_expires_while_it_waits_for_room_lets_a_smaller_one_go(lab):
    way = connect(lab, Line(), quota_kib=100)
    way.host.send(way.name, "x" * 60 * KIB)
    large = way.queue.send(noise(60 * KIB), time_to_reach_queue=3)
    way.queue.send("small")
    assert dead_letter(way.sender, large).message_class is MessageClass.NACK_REACH_QUEUE_TIMEOUT
    eventually(lambda: contents(way.host, way.name)[1:] == ["small"])


def test_time_on_the_wire_counts_against_a_lifetime(lab):
    way = connect(lab, Line())
    way.queue.send("opens the link")
    take(way.host, way.name, 1)
    way.proxy.stall()
    late = way.queue.send("late", time_to_reach_queue=2)
    eventually(lambda: outgoing(way.sender, way.name).oldest_age > 3)
    way.proxy.mend()
    assert dead_letter(way.sender, late).message_class is MessageClass.NACK_REACH_QUEUE_TIMEOUT
    assert contents(way.host, way.name) == []


def test_a_black_hole_is_not_called_connected_and_both_ways_recover(lab):
    way = connect(lab, line := Line(256, 0.1))
    beta, down = way.host, way.sender.create_queue("./down").format_name
    for text in ("before", "during"):
        way.queue.send(text)
        beta.send(down, text)
        if text == "before":
            eventually(lambda: drained(way.sender) and drained(beta))
            line.black_hole()
    for sender, name in ((way.sender, way.name), (beta, down)):
        link = eventually(lambda: (q := outgoing(sender, name)).state == "waiting" and q)  # noqa: B023
        assert "has not answered" in link.last_error
    eventually(lambda: "away since" in outgoing(beta, down).last_error)
    way.shop.wait_for_mode("offline")
    line.mend()
    assert (
        texts(take(beta, way.name, 2)) == texts(take(way.sender, down, 2)) == ["before", "during"]
    )


def test_a_remote_receive_may_take_long_and_counts_one_attempt(lab):
    way = connect(lab, Line(64, 0.6), max_attempts=1)
    way.host.send(way.name, body := noise(200 * KIB))
    assert way.queue.receive(1).body == body
    assert contents(way.host, "./q;poison") == []
