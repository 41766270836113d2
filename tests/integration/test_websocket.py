"""The blocking client's lone calls take a WebSocket, and are as safe there as over gRPC."""

import pytest

from tests.helpers import contents, in_background, numbered, refused, texts
from tests.lab.http import Http
from tests.lab.line import Line
from tests.lab.process import eventually
from waypost import Client
from waypost.client import direct

# The end of a commit that acknowledges: `finish`, which is field 7, is true.
ACK = b"\x38\x01"


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    """A busy computer would look like a far line, or like a program that pauses."""
    monkeypatch.setattr(direct, "CALLS_BEFORE_OPENING", 0)
    monkeypatch.setattr(direct, "_SECONDS_IDLE", 100)
    monkeypatch.setattr(direct, "_SECONDS_TO_OPEN", 30)
    monkeypatch.setattr("waypost.client.pace._NEAR", 100)


def has_websocket(client):
    return bool(client._direct._idle)


def warmed_up(client, name):
    """The first receive finds out that the queue is on this machine."""
    (queue := client.open(name)).send("first")
    assert queue.receive(30).text == "first" and has_websocket(client)
    return queue


def cut_at(way, marker, lose, has_taken_effect=None):
    def cut():
        assert way.tripped.wait(60)
        if lose == "reply":
            eventually(has_taken_effect)
        way.cut()

    way.trap(marker, lose)
    in_background(cut)


def test_lone_calls_need_no_grpc_once_it_is_open(solo, client, queue, path):
    with Client(solo.address) as own:
        mine = warmed_up(own, path)
        own._inner._sessions.take = None  # Any session over gRPC would now fail.
        ids = [mine.send(text, label=text) for text in numbered(30)]
        taken = [mine.receive(), *mine.receive_many(100, 0)]
        assert [(m.id, m.label, m.attempts) for m in taken] == [
            (id, text, 1) for id, text in zip(ids, numbered(30), strict=True)
        ]
        client.update_queue(path, quota_kib=0)
        with refused("INSUFFICIENT_RESOURCES"):
            mine.send("too much")
    assert queue.depth() == 0 and not has_websocket(own)


@pytest.mark.parametrize("lose", ["request", "reply"])
def test_a_commit_that_is_cut_off_goes_on_over_grpc_and_counts_once(lab, solo, queue, path, lose):
    with Client((way := lab.proxy(solo)).address, timeout=40) as own:
        mine = warmed_up(own, path)
        cut_at(way, "the one", lose, lambda: queue.depth() == 1)
        sent = mine.send("the one")
        assert way.tripped.is_set() and not has_websocket(own)
        mine.send("the next")
        assert has_websocket(own)
        cut_at(way, ACK, lose, lambda: queue.depth() == 1)
        taken = [mine.receive(30), mine.receive(30)]
        assert way.tripped.is_set()
    assert sorted(texts(taken)) == ["the next", "the one"] and sent in [m.id for m in taken]
    assert queue.depth() == 0


@pytest.mark.parametrize("closes", [False, True])
def test_an_interrupt_just_before_the_acknowledgement_doubles_nothing(
    solo, client, queue, path, monkeypatch, closes
):
    exchange = direct._Connection.exchange

    def interrupted(connection, step, timeout):
        if not step.is_commit:
            return exchange(connection, step, timeout)
        if closes:
            own.close()
        raise TimeoutError("from the program's own alarm")

    mine, got = warmed_up(own := Client(solo.address), path), []
    mine.send("once")
    monkeypatch.setattr(direct._Connection, "exchange", interrupted)
    with pytest.raises(TimeoutError, match="own alarm"):
        for _ in range(2):  # It is too late for the first, so the second raises it.
            got.append(mine.receive(30).text)
    own.close()
    eventually(lambda: not client.get_queue(path).locked)
    assert got + contents(client, path) == ["once"]


def test_closing_waits_for_another_threads_send(lab, solo, queue, path):
    mine = warmed_up(own := Client((way := lab.proxy(solo)).address, timeout=40), path)
    way.trap("the last", "request")
    sent = in_background(mine.send, "the last")
    assert way.tripped.wait(60)
    closed = in_background(own.close)
    with pytest.raises(TimeoutError):
        closed.result(0.2)
    way.cut()
    closed.result(60)
    assert queue.receive(0).id == sent.result(60)


def test_nothing_of_a_request_reaches_the_programs_log(solo, queue, path, caplog):
    caplog.set_level("DEBUG")
    with Client(solo.address, as_user="administrator") as own:
        own.open(path).send("a secret")
        assert has_websocket(own) and "administrator" not in caplog.text


def test_it_carries_on_through_a_restart(lab):
    with Client((machine := lab.machine("m")).address, timeout=40) as own:
        mine = warmed_up(own, name := own.create_queue("./private$/q").path)
        for text in numbered(4):
            mine.send(text)
            if text == "1":
                machine.restart()
        assert has_websocket(own) and contents(own, name) == numbered(4)


def test_a_proxy_that_will_not_pass_it_is_asked_only_once(lab, solo, queue, path):
    cut_at(way := lab.proxy(solo, line := Line()), "Upgrade: websocket", "request")
    with Client(way.address, timeout=40) as own:
        mine = own.open(path)
        mine.send("0")
        mine.depth()
        connections = line.connections
        for text in numbered(9, 1):
            mine.send(text)
        assert way.tripped.is_set() and line.connections == connections
        assert texts(mine.receive(30) for _ in range(10)) == numbered(10)


def test_it_is_closed_when_idle(solo, queue, path, monkeypatch):
    monkeypatch.setattr(direct, "_SECONDS_IDLE", 0.05)
    opened, make = [], direct._Connection
    monkeypatch.setattr(direct, "_Connection", lambda s: opened.append(make(s)) or opened[-1])
    with Client(solo.address) as own:
        own.open(path).send("x")
        assert len(opened) == 1
        eventually(lambda: not has_websocket(own))


def test_the_route_is_only_for_a_websocket(solo):
    assert Http(solo.address).call("GET session").refusal == (400, "INVALID_PARAMETER")
