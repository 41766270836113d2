"""The connector beside a RabbitMQ with its default settings."""

import struct
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest

from tests.helpers import DEAD, dead_letter, numbered, take, texts, waypost
from tests.lab.brokers import RabbitMQ
from tests.lab.connector import (
    QUORUM,
    Bridge,
    Connector,
    bodies_in,
    channel_to,
    declare,
    delete,
    drain,
    raw_headers,
    sized,
    table,
)
from tests.lab.daemons import Lab
from tests.lab.process import eventually
from waypost import Message, MessageClass

pytestmark = [pytest.mark.external, pytest.mark.timeout(400)]
pytestmark.append(pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated"))


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("rabbit")) as lab:
        yield lab.add(RabbitMQ(lab))


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("machine")) as lab:
        yield lab.machine("m", lab.directory("ds"))


@pytest.fixture(scope="module")
def limited(rabbit):
    """A RabbitMQ user who may declare only queues whose names end in `-ok`."""
    rabbit.ctl("add_user", "limited", "guest")
    rabbit.ctl("set_permissions", "limited", ".*-ok$", ".*", ".*")
    return "limited"


@pytest.fixture(params=["classic", "quorum"])
def kind(request):
    return {"x-queue-type": request.param}


@pytest.fixture
def bridge(lab, shared_machine, rabbit, word):
    return Bridge(lab, shared_machine, rabbit, word)


def bridged(lab, rabbit, word):
    machine = lab.machine("m", lab.directory("ds"))
    client = machine.client
    waiting = f"CONNECTOR={client.admin.add_foreign_machine('bunny', connector='m').guid}"
    client.create_queue(f"bunny/{word}")
    client.create_queue("./inbox")
    connector = Connector(machine, rabbit, "bunny", "--inbound", f"{word}-back=./inbox")
    return machine, lab.add(connector, start=False), client.open(waiting)


def test_properties_cross_both_ways(lab, rabbit, word):
    machine, connector, waiting = bridged(lab, rabbit, word)
    client, name = machine.client, f"bunny/{word}"
    options = {"label": "L", "priority": 6, "correlation_id": "c", "app_specific": 7}
    options |= {"extension": b"\xff", "response_queue": "DIRECT=OS:m\\inbox"}
    headers = {"shop": "7", "content-type": "text/plain"}
    unfit = client.send(name, "x", correlation_id="é" * 200)
    sent = client.send(name, b"\x00\xff", headers=headers, time_to_be_received=600, **options)
    connector.start()
    eventually(lambda: not waiting.depth())
    ((properties, body),) = drain(rabbit, word)
    assert (body, properties.message_id, properties.delivery_mode) == (b"\x00\xff", sent, 2)
    assert (properties.content_type, properties.headers["shop"]) == ("text/plain", "7")
    assert 0 < int(properties.expiration) <= 600_000
    assert dead_letter(client, unfit).message_class is MessageClass.NACK_RECEIVE_REJECTED

    with channel_to(rabbit) as channel:
        channel.queue_declare(f"{word}-back", durable=True)
        channel.basic_publish("", f"{word}-back", body, properties)
        odd = pika.BasicProperties(reply_to="amq.gen-1", headers={"n": 1, "x-waypost-label": 5})
        channel.basic_publish("", f"{word}-back", b"odd", odd)
    back, odd = take(client, "./inbox", 2)
    assert {key: getattr(back, key) for key in options} == options
    assert (back.body, back.headers["message-id"]) == (body, sent)
    assert back.headers.items() >= headers.items()
    assert odd.headers == {"n": "1", "reply-to": "amq.gen-1", "x-waypost-left-out": "label"}


def test_killing_each_side_loses_nothing_and_repeats_keep_their_ids(lab, rabbit, word):
    machine, connector, waiting = bridged(lab, rabbit, word)
    client, back, inbox = machine.client, f"{word}-back", machine.client.open("./inbox")
    ids, count = {}, 2000
    for round_, victim in enumerate((connector, machine, rabbit)):
        # Stocked while it is stopped, so that each victim is killed with messages on the move.
        connector.kill()
        client.open(f"bunny/{word}").send_many(bodies := numbered(count, count * round_))
        ids |= {message.text: message.id for message in waiting.browse()}
        with channel_to(rabbit) as channel:
            channel.queue_declare(back, durable=True)
            channel.tx_select()
            for text in bodies:
                properties = pika.BasicProperties(message_id=f"id{text}", delivery_mode=2)
                channel.basic_publish("", back, text.encode(), properties)
            channel.tx_commit()
        before = waiting.depth()
        connector.start()
        eventually(lambda b=before: waiting.depth() < b, 90)
        victim.restart()
        eventually(lambda: not waiting.depth(), 120)
    outward = {(body.decode(), properties.message_id) for properties, body in drain(rabbit, word)}
    assert (outward, len(ids)) == (set(ids.items()), 3 * count)
    expected = {(text, f"id{text}") for text in ids}
    eventually(lambda: {(m.text, m.headers["message-id"]) for m in inbox.browse()} == expected, 120)
    assert "guest" not in connector.log


def test_a_route_goes_on_when_its_connection_breaks_while_it_acknowledges(bridge):
    bridge.publish(*numbered(1000), arguments=QUORUM)
    basic_ack, tx_commit = struct.pack(">HH", 60, 80), struct.pack(">HH", 90, 20)
    bridge.rabbit = proxy = bridge.lab.proxy(bridge.rabbit)
    proxy.trap(basic_ack, "request")
    bridge.start()
    for next_trap in ((tx_commit, "request"), (tx_commit, "reply"), None):
        assert proxy.tripped.wait(40)
        proxy.cut()
        if next_trap:
            proxy.trap(*next_trap)
    inbox = bridge.client.open(bridge.inbox)
    eventually(lambda: set(texts(inbox.browse())) == set(numbered(1000)))


def test_a_message_that_either_side_refuses_holds_up_no_other(lab, rabbit, word):
    machine, connector, waiting = bridged(lab, rabbit, word)
    client, full, back = machine.client, f"{word}-full", f"{word}-back"
    with channel_to(rabbit) as channel:
        channel.queue_declare(
            full, durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
        )
        channel.queue_declare(back, durable=True)
        for reply_to in ("bunny/nothing", "m/inbox"):
            channel.basic_publish("", back, b"", pika.BasicProperties(reply_to=reply_to))
    client.send(client.create_queue(f"bunny/{full}").path, "waits")
    _, huge, _ = (client.send(f"bunny/{word}", b) for b in ("before", bytes(20 * 2**20), "after"))
    connector.start()
    assert dead_letter(client, huge).message_class is MessageClass.NACK_RECEIVE_REJECTED
    eventually(lambda: waiting.depth() == 1)
    assert [body for _, body in drain(rabbit, word)] in (
        [b"before"] * n + [b"after"] for n in (1, 2)
    )
    assert [(m.response_queue, m.headers["reply-to"]) for m in take(client, "./inbox", 2)] == [
        (None, "bunny/nothing"),
        ("DIRECT=OS:m\\inbox", "m/inbox"),
    ]
    with channel_to(rabbit) as channel:
        channel.queue_delete(full)
    eventually(lambda: not waiting.depth())
    assert [body for _, body in drain(rabbit, full)] == [b"waits"]


# Coming in, while Waypost refuses.


@pytest.mark.parametrize("obstacle", ["full", "missing", "denied"])
def test_messages_wait_in_order_for_a_target_that_refuses(bridge, obstacle):
    client, inbox = bridge.client, bridge.inbox
    only_bob = {"access": [{"principal": "bob", "rights": "full"}]}
    client.update_queue(bridge.waiting.format_name, security=only_bob)
    # With this limit, a message that is given back even once is gone.
    bridge.publish("first", arguments=QUORUM | {"x-delivery-limit": 0})
    bridge.start("--as", "bob")
    assert texts(take(client, inbox, 1)) == ["first"]
    block, unblock = {
        "full": (bridge.fill_inbox, bridge.make_room),
        "missing": (lambda: client.delete_queue(inbox), lambda: client.create_queue(inbox)),
        "denied": (
            lambda: client.update_queue(inbox, security={"access": []}),
            lambda: client.update_queue(inbox, security=only_bob),
        ),
    }[obstacle]
    block()
    reply = pika.BasicProperties(reply_to=bridge.foreign("replies")[0])
    bridge.publish(*((text, reply) for text in numbered(150)))
    eventually(lambda: "WARNING" in bridge.connector.log)
    unblock()
    arrived = take(client, inbox, 150)
    assert texts(arrived) == numbered(150)
    assert all(message.response_queue for message in arrived)


def test_the_source_is_made_while_its_target_is_still_missing(bridge):
    bridge.client.delete_queue(bridge.inbox)
    bridge.start()
    bridge.logged("QUEUE_NOT_FOUND")
    bridge.publish("early")
    bridge.client.create_queue(bridge.inbox)
    assert texts(take(bridge.client, bridge.inbox, 1)) == ["early"]


def test_messages_wait_for_a_queue_manager_that_is_away(lab, rabbit, word):
    machine = lab.machine("m", lab.directory("ds"))
    bridge = Bridge(lab, machine, rabbit, word)
    bridge.publish("first", arguments=QUORUM | {"x-delivery-limit": 0})
    bridge.start(timeout=3)
    assert texts(take(bridge.client, bridge.inbox, 1)) == ["first"]
    machine.kill()
    bridge.publish(*numbered(50))
    bridge.logged("waits for")
    machine.start()
    assert texts(take(bridge.client, bridge.inbox, 50)) == numbered(50)


def test_a_lifetime_runs_while_the_connector_holds_a_message(bridge):
    bridge.fill_inbox()
    declare(bridge.rabbit, bridge.source)
    bridge.start()
    bridge.publish("first")
    bridge.logged("waits for")
    bridge.publish(("brief", pika.BasicProperties(expiration="500")), "last")
    bridge.outlive(1)
    bridge.make_room()
    assert texts(take(bridge.client, bridge.inbox, 2)) == ["first", "last"]
    dead = bridge.client.open(DEAD)
    (brief,) = eventually(lambda: [m for m in dead.browse() if m.body == b"brief"])
    assert (brief.message_class, brief.time_to_be_received) == (
        MessageClass.NACK_RECEIVE_TIMEOUT,
        0,
    )


def test_a_source_that_is_deleted_is_made_again(bridge, kind):
    bridge.source += "-é$"
    bridge.publish("first", arguments=kind)
    bridge.start()
    assert texts(take(bridge.client, bridge.inbox, 1)) == ["first"]
    delete(bridge.rabbit, bridge.source)
    bridge.logged("subscription ended")
    bridge.publish("second", arguments={"x-queue-type": "classic"})
    assert texts(take(bridge.client, bridge.inbox, 1)) == ["second"]


# Coming in: odd messages.

SECONDS = 1_700_000_000
# There is no NaN or infinity, because RabbitMQ hangs up on whoever publishes one.
FIELDS = {
    b"bool": (b"t\x01", "true"),
    b"int8": (b"b\xff", "-1"),
    b"uint8": (b"B\xff", "255"),
    b"int16": (b"s\xff\xff", "-1"),
    b"uint16": (b"u\xff\xff", "65535"),
    b"int32": (b"I" + b"\xff" * 4, "-1"),
    b"uint32": (b"i" + b"\xff" * 4, "4294967295"),
    b"int64": (b"l" + b"\xff" * 8, "-1"),
    b"float": (b"f" + struct.pack(">f", 1.5), "1.5"),
    b"double": (b"d" + struct.pack(">d", 0.1), "0.1"),
    b"decimal": (b"D" + struct.pack(">Bi", 2, -1250), "-12.50"),
    b"tiny": (b"D" + struct.pack(">Bi", 9, 1), "0.000000001"),
    b"text": (b"S" + sized("é".encode()), "é"),
    b"latin": (b"S" + sized(b"\xe9"), "\\xe9"),
    b"bytes": (b"x" + sized(b"a\xff"), "a\\xff"),
    b"void": (b"V", "null"),
    b"seconds": (b"T" + SECONDS.to_bytes(8), "2023-11-14 22:13:20+00:00"),
    b"milli": (b"T" + (SECONDS * 1000 + 5).to_bytes(8), "2023-11-14 22:13:20.005000+00:00"),
    b"micro": (b"T" + (SECONDS * 10**6).to_bytes(8), str(SECONDS * 10**6)),
    b"nano": (b"T" + (SECONDS * 10**9).to_bytes(8), str(SECONDS * 10**9)),
    b"array": (b"A" + sized(b"D\x01\0\0\0\x0fx" + sized(b"a") + b"V"), '[1.5, "a", null]'),
    b"table": (b"F" + table({b"\xe9": b"T" + b"\xff" * 8}), f'{{"\\\\xe9": "{2**64 - 1}"}}'),
    b"\xe9": (b"t\x00", "false"),
}


def test_every_field_type_arrives_as_text(bridge, kind):
    fields = raw_headers({name: encoded for name, (encoded, _) in FIELDS.items()})
    pikas = {"price": Decimal("1.25"), "at": datetime.fromtimestamp(SECONDS, UTC)}
    bridge.publish(("", fields), ("", pika.BasicProperties(headers=pikas)), arguments=kind)
    bridge.start()
    raw, written_by_pika = take(bridge.client, bridge.inbox, 2)
    assert raw.headers == {
        name.decode(errors="backslashreplace"): text for name, (_, text) in FIELDS.items()
    }
    assert written_by_pika.headers == {"price": "1.25", "at": "2023-11-14 22:13:20+00:00"}


def test_odd_properties_stop_no_route(bridge, kind):
    nested = b"V"
    for _ in range(2000):
        nested = b"A" + sized(nested)
    texts_not_utf8 = dict.fromkeys(("content_type", "message_id", "reply_to", "type"), b"\xe9")
    odd = {
        "micro": pika.BasicProperties(timestamp=SECONDS * 10**6),
        "nano": pika.BasicProperties(timestamp=SECONDS * 10**9),
        "mode": pika.BasicProperties(delivery_mode=7, priority=255, cluster_id="c"),
        "latin": pika.BasicProperties(correlation_id=b"\xe9", app_id=b"\xe9", **texts_not_utf8),
        "deep": raw_headers({b"deep": b"A" + sized(nested), b"shop": b"b\x07"}),
        "large": pika.BasicProperties(headers={"large": "x" * 72_000, "shop": 7}),
        "many": pika.BasicProperties(headers=dict.fromkeys(numbered(129), "")),
    }
    bridge.publish(*odd.items(), arguments=kind)
    with channel_to(bridge.rabbit) as channel:
        # RabbitMQ refuses to bind a key that is not UTF-8, but a fanout exchange passes one on.
        channel.exchange_declare(bridge.word, "fanout")
        channel.queue_bind(bridge.source, bridge.word)
        channel.confirm_delivery()
        channel.basic_publish(bridge.word, b"\xe9", b"key")
    bridge.start()
    came = {m.text: m for m in take(bridge.client, bridge.inbox, len(odd) + 1)}
    assert set(came) == {*odd, "key"}
    assert (came["latin"].correlation_id, came["latin"].headers["type"]) == ("\\xe9", "\\xe9")
    for name in ("deep", "large"):
        assert came[name].headers == {"shop": "7", "x-waypost-left-out": f"headers.{name}"}
    assert len(came["many"].headers) == 128
    assert came["many"].headers["x-waypost-left-out"].count("headers.") == 2


def test_a_message_over_the_whole_quota_is_set_aside_as_it_was(bridge, kind):
    bridge.client.update_queue(bridge.inbox, quota_kib=16)
    declare(bridge.rabbit, copied := f"{bridge.word}-cc")
    headers = {"price": Decimal("1.25"), b"\xe9": b"\xff", "CC": [copied]}
    kept = {"message_id": b"\xe9", "timestamp": SECONDS * 10**9, "delivery_mode": 2}
    properties = pika.BasicProperties(headers=headers, user_id="guest", **kept)
    # The second is over only with what the queue manager adds to it.
    large, close = bytes(20_000), bytes(16 * 1024 - 1)
    bridge.publish((large, properties), close, "after", arguments=kind)
    bridge.start()
    assert texts(take(bridge.client, bridge.inbox, 1)) == ["after"]
    bridge.logged("is set aside", 2)
    (first, first_body), (_, second_body) = drain(bridge.rabbit, f"{bridge.source}.set-aside")
    assert (first_body, second_body) == (large, close)
    assert {name: getattr(first, name) for name in kept} == kept
    assert "whole quota" in first.headers.pop("x-waypost-reason")
    assert first.headers == {
        "price": Decimal("1.25"),
        b"\xe9": b"\xff",
        "x-waypost-user-id": "guest",
    }
    assert len(drain(bridge.rabbit, copied)) == 1


def test_a_message_that_may_not_be_set_aside_is_held_while_others_pass(bridge, limited):
    bridge.client.update_queue(bridge.inbox, quota_kib=16)
    large = (bytes(20_000), pika.BasicProperties(user_id="guest"))
    bridge.publish(large, "after", arguments=QUORUM | {"x-delivery-limit": 0})
    bridge.start(user=limited)
    assert texts(take(bridge.client, bridge.inbox, 1)) == ["after"]
    bridge.logged("ACCESS_REFUSED")
    declare(bridge.rabbit, aside := f"{bridge.source}.set-aside")
    bridge.logged("is set aside")
    assert [body for _, body in drain(bridge.rabbit, aside)] == [large[0]]


# Going out.


def test_each_copy_of_a_send_reaches_its_own_queue_when_one_was_deleted(bridge, kind):
    (first, first_name), (second, second_name) = bridge.foreign("a"), bridge.foreign("b")
    for name in (first_name, second_name):
        declare(bridge.rabbit, name, kind)
    bridge.start()
    bridge.client.send(f"{first},{second}", "known")
    eventually(lambda: not bridge.waiting.depth())
    delete(bridge.rabbit, first_name)
    bridge.client.send(f"{first},{second}", "both")
    eventually(lambda: not bridge.waiting.depth())
    assert bodies_in(bridge.rabbit, first_name) == ["both"]
    assert bodies_in(bridge.rabbit, second_name) == ["known", "both"]


def test_a_queue_that_is_denied_or_locked_stops_no_other(bridge, limited):
    client, rabbit = bridge.client, bridge.rabbit
    only_bob = {"access": [{"principal": "bob", "rights": "full"}]}
    client.update_queue(bridge.waiting.format_name, security=only_bob)
    queues = {each: bridge.foreign(each) for each in ("denied", "hidden-ok", "locked-ok", "é$-ok")}
    for text, (path, _) in queues.items():
        client.send(path, text, dead_letter=False)
    client.update_queue(queues["hidden-ok"][0], security={"access": []})
    with channel_to(rabbit) as owner:
        owner.queue_declare(queues["locked-ok"][1], exclusive=True)
        bridge.start("--as", "bob", user=limited)
        eventually(lambda: bridge.waiting.depth() == 2)
        assert owner.basic_get(queues["locked-ok"][1])[2] == b"locked-ok"
    assert "ACCESS_REFUSED" in bridge.connector.log
    declare(rabbit, queues["denied"][1])
    client.update_queue(queues["hidden-ok"][0], security=only_bob)
    eventually(lambda: not bridge.waiting.depth())
    for text in ("denied", "hidden-ok", "é$-ok"):
        assert bodies_in(rabbit, queues[text][1]) == [text]


def test_a_full_queues_urgent_backlog_stops_no_other_and_all_arrives(bridge, kind):
    (full, full_name), (other, other_name) = bridge.foreign("full"), bridge.foreign("other")
    declare(bridge.rabbit, full_name, kind | {"x-max-length": 125, "x-overflow": "reject-publish"})
    bridge.client.open(full).send_many(Message(text, priority=7) for text in numbered(250))
    bridge.client.send(other, "passes")
    declare(bridge.rabbit, other_name)
    bridge.start()
    assert eventually(lambda: bodies_in(bridge.rabbit, other_name)) == ["passes"]
    bridge.logged("RabbitMQ refused them")
    arrived = []

    def all_have_arrived():
        arrived.extend(bodies_in(bridge.rabbit, full_name))
        return len(arrived) >= 250

    eventually(all_have_arrived)
    assert sorted(arrived, key=int) == numbered(250)


def test_headers_that_rabbitmq_reads_itself_stop_nothing(bridge, kind):
    path, name = bridge.foreign("out")
    declare(bridge.rabbit, name, kind)
    special = ["x-death", "x-delivery-count", "x-first-death-queue", "x-received-from", "x-cc", ""]
    for header in special:
        bridge.client.send(path, header, headers={header: "text"})
    bridge.start()
    eventually(lambda: not bridge.waiting.depth())
    assert bodies_in(bridge.rabbit, name) == special


def test_a_message_that_is_rejected_or_expires_ends_as_its_sender_asked(bridge):
    client, (path, name) = bridge.client, bridge.foreign("out")
    declare(bridge.rabbit, name)
    reports = {"admin_queue": bridge.inbox, "acknowledge": "full_receive"}
    bridge.start()
    unfit = client.send(path, headers={"CC": "x"}, dead_letter=False, **reports)
    (report,) = take(client, bridge.inbox, 1)
    assert report.message_class is MessageClass.NACK_RECEIVE_REJECTED
    assert unfit not in [message.id for message in client.open(DEAD).browse()]
    assert f"{unfit} is dropped, as its sender asked" in bridge.connector.log

    # The connector takes it in time, and then waits for the broker until it is too late.
    late_path, late_name = bridge.foreign("late")
    bridge.rabbit.freeze()
    try:
        late = client.send(late_path, time_to_be_received=2, **reports)
        bridge.outlive(2)
    finally:
        bridge.rabbit.thaw()
    assert dead_letter(client, late).message_class is MessageClass.NACK_RECEIVE_TIMEOUT
    (report,) = take(client, bridge.inbox, 1)
    assert (report.correlation_id, report.message_class) == (
        late,
        MessageClass.NACK_RECEIVE_TIMEOUT,
    )
    assert drain(bridge.rabbit, late_name) == []


def test_a_wrong_password_is_reported_and_not_shown(bridge):
    connector = Connector(bridge.machine, bridge.rabbit, bridge.word, folder=bridge.lab.folder)
    url = f"amqp://guest:Winter%2324x@{bridge.rabbit.address}/"
    connector.url, connector.environment = None, {"WAYPOST_RABBITMQ_URL": url}
    bridge.lab.add(connector)
    eventually(lambda: "ACCESS_REFUSED" in connector.log)
    assert "Winter" not in connector.log


def test_a_wrong_virtual_host_is_named(bridge):
    connector = Connector(bridge.machine, bridge.rabbit, bridge.word, folder=bridge.lab.folder)
    connector.url += "typo"
    bridge.lab.add(connector)
    eventually(lambda: "no such virtual host" in connector.log)


def test_it_refuses_to_run_against_another_machine(lab):
    directory = lab.directory("ds")
    here, _ = (lab.machine(name, directory) for name in ("here", "there"))
    here.client.admin.add_foreign_machine("bunny", connector="there")
    done = waypost(here, "connector", "rabbitmq", "bunny", "--url", "amqp://127.0.0.1:1/", status=1)
    assert b"Give its connector machine" in done.stderr
