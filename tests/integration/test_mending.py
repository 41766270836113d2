"""Searching a queue on its own machine, and mending the messages that match."""

import pytest

from tests.helpers import (
    DEAD,
    contents,
    dead_letter,
    numbered,
    refused,
    take,
    texts,
    waypost,
    waypost_json,
)
from tests.lab.process import eventually
from waypost import Acknowledge, Message
from waypost.model.scans import MessageFilter
from waypost.operations import mending


def labels(solo, *arguments):
    return [each["label"] for each in waypost_json(solo, "search", *arguments)]


def test_a_search_finds_by_each_field_and_in_each_state(solo, queue, path):
    queue.send("Brød and EGGS", label="plain", correlation_id="c")
    for encoding in ("utf-16", "utf-16-le", "utf-8-sig"):
        queue.send("brød".encode(encoding), label=encoding)
    last = queue.send("хлеб中".encode("utf-16"), label="Later", delay=3600)
    assert labels(solo, path, "--text-contains", "BRØD") == [
        "plain",
        "utf-16",
        "utf-16-le",
        "utf-8-sig",
    ]
    assert labels(
        solo, path, "--text-contains", "brød", "--label-contains", "-16", "--count", 1
    ) == ["utf-16"]
    assert (
        labels(solo, path, "--text-contains", "хлеб")
        == labels(solo, path, "--id", last)
        == ["Later"]
    )
    assert labels(solo, path, "--text-contains=-N") == []  # The bytes of 中.
    assert labels(solo, path, "--correlation-id", "c") == ["plain"]
    with queue.consume(correlation_id="c") as messages:
        next(messages)
        states = [each["state"] for each in waypost_json(solo, "search", path)]
    assert states == ["locked", "ready", "ready", "ready", "delayed"]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("only", [MessageFilter(), MessageFilter(text_contains="7")])
def test_pages_give_each_message_once_and_in_order(client, queue, path, only, backwards):
    queue.send_many(Message(n.ljust(700), priority=int(n) % 3) for n in numbered(2500))
    seen, position = [], 0
    while position is not None:
        how = {"position": position, "backwards": backwards}
        step = client._scan(path, only, count=300, body_bytes=4, **how)
        seen += [(each.message.text, each.size) for each in step.found]
        position = step.position
    expected = [(text[:4], 700) for text in contents(client, path) if only.text_contains in text]
    assert seen == (expected[::-1] if backwards else expected)


def test_a_purge_with_a_filter_asks_with_the_count_and_takes_only_those(solo, client, queue, path):
    acks = client.create_queue(path + "-acks").path
    asks = {"admin_queue": acks, "acknowledge": Acknowledge.NACK_RECEIVE}
    for text, more in [("x1", asks), ("keep", {}), ("x2", {}), ("x3", {"delay": 3600})]:
        queue.send(text, **more)
    asked = waypost(solo, "queue", "purge", path, "--text-contains", "x", input=b"n\n", status=1)
    assert b"Delete 3 message(s)" in asked.stderr and queue.depth() == 4
    assert (
        b"is empty"
        in waypost(solo, "queue", "purge", path, "--text-contains", "", "-y", status=1).stderr
    )
    assert waypost_json(solo, "queue", "purge", path, "--text-contains", "x", "--yes") == [
        {"count": 3}
    ]
    assert (contents(client, path), queue.depth()) == (["keep"], 1)
    assert texts(take(client, acks, 1)) == ["x1"]


def test_a_selection_moves_and_what_is_locked_or_came_later_stays(solo, client, queue, path):
    queue.send_many(numbered(4))
    flags = [each for m in list(queue.browse())[1::2] for each in ("--lookup-id", m.lookup_id)]
    assert waypost_json(solo, "move", path, path + ";aside", *flags) == [{"count": 2}]
    assert contents(client, path + ";aside") == ["1", "3"]
    counted, _ = mending.count(client, path, everything := MessageFilter())
    queue.send("later", priority=0)
    with client.transaction() as transaction:
        queue.receive(transaction=transaction)
        outcome = mending.mend(client, counted, everything, "delete")
        transaction.abort()
    assert outcome.count == 1 and "locked" in outcome.notes[0]
    assert contents(client, path) == ["0", "later"]


def test_poison_can_be_redirected_to_another_machine(cluster, word):
    name = cluster.a.create_queue(f"./{word}", max_attempts=1).path
    there, sent = cluster.b.create_queue(f"./private$/{word}").path, cluster.a.send(name, "bad")
    with cluster.a.open(name).consume() as messages:
        next(messages).release()
    assert waypost_json(cluster.alpha, "retry", name, "--to", there)[0]["count"] == 1
    assert [each.id for each in take(cluster.b, there, 1)] == [sent]
    assert cluster.a.get_queue(name).poison == 0


@pytest.mark.parametrize("flags", [[], ["--text-contains", "bad"]])
def test_poison_that_a_redirect_cannot_deliver_is_kept_whatever_it_asked(cluster, word, flags):
    name = cluster.b.create_queue(f"./{word}", max_attempts=1).path
    cluster.b.create_queue(f"./private$/{word}", quota_kib=1)
    sent = cluster.b.send(name, "bad" * 1000, dead_letter=False)
    with cluster.b.open(name).consume() as messages:
        next(messages).release()
    # `.` is the queue's machine, with a filter or without.
    done = waypost_json(cluster.alpha, "retry", name, "--to", f"./private$/{word}", *flags)
    assert done == [{"count": 1, "came_back": 1}]
    assert dead_letter(cluster.b, sent).message_class.name == "NACK_Q_EXCEED_QUOTA"


def test_dead_letters_are_grouped_and_a_retry_says_what_came_of_it(lab):
    directory = lab.directory("ds")
    here, there = (lab.machine(name, directory) for name in ("here", "there"))
    there.client.create_queue("./private$/small", quota_kib=1)
    for size in (2000, 30_000, 400_000):
        here.client.send("there/private$/small", bytes(size))
    here.client.send("there/private$/none", "lost")
    eventually(lambda: here.client.admin.status().dead_letters == 4)
    large, lost = waypost_json(there, "dead-letters")
    assert (large["count"], large["message_class"]) == (3, "NACK_Q_EXCEED_QUOTA")
    assert (lost["count"], lost["name"]) == (1, "here\\DeadLetter$")

    def retry(*flags):
        (report,) = waypost_json(here, "retry", *flags)
        eventually(lambda: here.client.admin.status().dead_letters == 4)
        # On a busy computer they may still have been on their way.
        return report["count"], report.get("came_back", 0) + report.get("waiting", 0) > 0

    assert (retry("--group", lost["group"]), retry()) == ((1, True), (4, True))
    there.stop()
    assert b"Not known for there" in waypost(here, "dead-letters").stderr
    done = waypost(here, "retry", DEAD, "--group", large["group"])
    assert b"Retried 3" in done.stdout and b"3 have yet to leave here" in done.stderr
    assert contents(here.client, DEAD) == ["lost"]


def test_only_an_administrator_explains_from_another_machine(cluster, word):
    name = cluster.a.create_queue(f"./private$/{word}").path
    cluster.b.admin.pause_outgoing(name)
    assert not cluster.a.explain(name)[-1].failed
    assert "paused" in cluster.a.explain(name, machine="beta")[-1].detail
    cluster.b.admin.resume_outgoing(name)
    denied = waypost(cluster.alpha, "explain", name, "--machine", "beta", "--as", "bob", status=1)
    assert b"Only an administrator" in denied.stderr


def test_a_filter_past_its_limits_is_refused():
    for fields in (
        {"lookup_ids": (1,) * 1025},
        {"lookup_ids": (2**63,)},
        {"text_contains": "x" * 1025},
    ):
        with refused("INVALID_PARAMETER"):
            MessageFilter(**fields)
