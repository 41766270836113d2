"""Whichever half of a call is lost, the client tries again and it takes effect once."""

import pytest

from tests.helpers import contents, in_background, numbered, refused, texts
from tests.lab.line import Line
from tests.lab.process import eventually
from waypost import Client
from waypost.v1 import messaging_pb2 as pb


@pytest.fixture
def proxy(lab, solo):
    return lab.proxy(solo)


@pytest.fixture
def far(proxy):
    with Client(proxy.address, timeout=40) as far:
        yield far


def despite(proxy, lose, marker, call, done=lambda: True):
    proxy.trap(marker, lose)
    result = in_background(call)
    assert proxy.tripped.wait(30)
    if lose == "reply":
        eventually(done)
    proxy.cut()
    return result.result(60)


@pytest.mark.parametrize("lose", ["request", "reply"])
def test_a_send(proxy, far, queue, lose):
    opened = far.open(queue.format_name)
    message_id = despite(proxy, lose, "MARKER", lambda: opened.send("MARKER"), queue.depth)
    assert [message.id for message in queue.browse()] == [message_id]


@pytest.mark.parametrize("lose", ["request", "reply"])
def test_send_many(proxy, far, queue, lose):
    bodies = [*numbered(3000), "MARKER", *numbered(3000)]
    opened = far.open(queue.format_name)
    assert despite(proxy, lose, "MARKER", lambda: opened.send_many(bodies)) == len(bodies)
    assert texts(queue.browse()) == bodies


def test_a_commit_has_one_outcome(proxy, far, client, queue, path):
    client.create_queue(path + "-out")
    queue.send("order")
    tx = far.transaction()
    far.open(queue.format_name).receive(0, transaction=tx)
    far.send(path + "-out", "MARKER", transaction=tx)
    despite(proxy, "reply", "MARKER", tx.commit, lambda: not queue.depth())
    assert (queue.depth(), contents(client, path + "-out")) == (0, ["MARKER"])


def test_a_refusal_never_turns_into_a_success(proxy, far, client, path):
    client.create_queue(path, quota_kib=1)
    opened = far.open(path)

    def make_room():
        return client.open(path).depth() and client.update_queue(path, quota_kib=None)

    bodies = ["MARKER", bytes(2000)]
    with refused("INSUFFICIENT_RESOURCES") as caught:
        despite(proxy, "reply", "MARKER", lambda: opened.send_many(bodies), make_room)
    assert len(contents(client, path)) == caught.value.accepted


def test_a_receive_whose_message_was_lost_on_the_way_gets_it_again(proxy, far, queue):
    queue.send("MARKER")
    opened = far.open(queue.format_name)
    assert despite(proxy, "request", "MARKER", opened.receive).text == "MARKER"
    assert queue.depth() == 0


def test_a_create_and_a_delete(proxy, far, client, path, word):
    def exists():
        return any(word in queue.path for queue in client.list_queues())

    assert despite(proxy, "reply", word, lambda: far.create_queue(path), exists).depth == 0
    despite(proxy, "reply", word, lambda: far.delete_queue(path), lambda: not exists())
    assert not exists()


def test_a_send_that_is_never_answered_is_reported_in_doubt(proxy, queue):
    with Client(proxy.address, timeout=0.5) as far:
        opened = far.open(queue.format_name)
        proxy.trap("MARKER", "reply")
        sending = in_background(opened.send, "MARKER")
        eventually(queue.depth)
        proxy.down()
        with refused("SERVICE_NOT_AVAILABLE", "may have been carried out") as caught:
            sending.result(30)
        assert caught.value.in_doubt == 1
        proxy.mend()
        assert eventually(lambda: opened.send("the client goes on"))


def test_the_acknowledgement_of_a_clients_first_receive(proxy, far, queue):
    queue.send_many(["MARKER", "next"])
    opened = far.open(queue.format_name)
    lookup_id = queue.peek(0).lookup_id
    # Only the acknowledgement takes this id to the queue manager.
    marker = pb.Settlement(lookup_ids=[lookup_id]).SerializeToString()
    assert despite(proxy, "request", marker, lambda: opened.receive(30)).text == "MARKER"
    assert texts(opened.receive_many(2, 30)) == ["next"]


def test_closing_the_client_under_an_unanswered_commit_keeps_its_outcome(lab, solo, queue):
    proxy = lab.proxy(solo, Line(20_000, 0.6))
    tx = (far := Client(proxy.address, timeout=40)).transaction()
    far.send(queue.format_name, "order", transaction=tx)
    committing = in_background(tx.commit)
    eventually(lambda: tx._inner._over)
    closing = in_background(far.close)
    eventually(queue.depth)
    queue.send("after")  # By now, what the client wrote as it closed has arrived too.
    proxy.cut()
    assert (committing.result(60), closing.result(60)) == (None, None)
    assert sorted(texts(queue.browse())) == ["after", "order"]
