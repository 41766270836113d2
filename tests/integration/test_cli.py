import base64
import os
import pty
import signal
import subprocess

import pytest

from tests.helpers import CLI, contents, in_background, numbered, waypost, waypost_json
from tests.lab.process import eventually, free_address
from waypost.model.short_ids import shortened


def test_queue_commands_print_tables_for_people_and_json_for_programs(solo, path, word):
    label = "[bold]\x1b[2J évé"
    (created,) = waypost_json(solo, "queue", "create", path, "--label", label, "--quota-kib", 9)
    assert (created["label"], created["quota_kib"], created["guid"]) == (label, 9, None)
    (changed,) = waypost_json(solo, "queue", "set", path, "--quota-kib", "none", "--journal")
    assert (changed["label"], changed["quota_kib"], changed["journal"]) == (label, None, True)
    for command in (["list"], ["show", path]):
        table = waypost(solo, "queue", *command).stdout.decode()
        assert (created["format_name"] in table, "[bold]\\x1b[2J évé" in table) == (True, True)
    warned = waypost(solo, "queue", "set", path, "--base-priority", 1)
    assert b"MQ_INFORMATION_PROPERTY_IGNORED" in warned.stderr


def test_a_refusal_is_one_line_with_its_status(solo):
    done = waypost(solo, "send", "orders", "x", status=1)
    assert done.stderr.startswith(b"MQ_ERROR_ILLEGAL_QUEUE_PATHNAME (0xC00E0014): ")
    assert (done.stdout, done.stderr.count(b"\n"), b"./private$/orders" in done.stderr) == (
        b"",
        1,
        True,
    )
    assert b"INSUFFICIENT_PROPERTIES" in waypost(solo, "queue", "create", status=1).stderr
    assert (address := free_address()).encode() in waypost(
        address, "queue", "list", status=1
    ).stderr


def test_bodies_pass_through_byte_for_byte(solo, queue, path, tmp_path):
    body = bytes(range(256)) + b"\r\n"
    (tmp_path / "body").write_bytes(body)
    waypost(solo, "send", path, input=body)
    waypost(solo, "send", path, "--file", tmp_path / "body", "--header", "k=v=w", "--priority", 3)
    assert waypost(solo, "peek", path).stdout == waypost(solo, "receive", path).stdout == body
    (message,) = waypost_json(solo, "receive", path)
    assert (base64.b64decode(message["body"]), message["text"]) == (body, None)
    assert (message["headers"], message["destination"]) == ({"k": "v=w"}, queue.format_name)
    assert waypost(solo, "receive", path, "--timeout", "10ms", status=3).stdout == b""


def test_lines_are_messages_however_the_file_was_saved(solo, client, queue, path):
    waypost(solo, "send", path, "--lines", input="\ufeffé\r\n\nb\nc".encode())
    assert contents(client, path) == ["é", "", "b", "c"]
    assert (
        b"UTF-16"
        in waypost(solo, "send", path, "--lines", input="a".encode("utf-16"), status=1).stderr
    )
    assert waypost(solo, "peek", path, "--count", 3, "--lines").stdout == "é\n\nb\n".encode()
    assert waypost(solo, "receive", path, "--count", 3, "--lines").stdout == "é\n\nb\n".encode()
    assert waypost(solo, "receive", path, "--count", 9, "--timeout", 0).stdout == b"c"


def test_lines_from_a_slow_pipe_are_sent_promptly(solo, queue, path):
    command = [*CLI, "send", path, "--lines", "--server", solo.address]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as sender:
        for text in numbered(3):
            sender.stdin.write(f"{text}\n".encode())
            assert queue.receive(60).text == text
        assert b"3 message" in sender.communicate()[0]


def test_receive_acknowledges_only_what_it_has_written(solo, client, queue, path):
    queue.send_many(numbered(50))
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        command = [*CLI, "receive", path, "--count", "50", "--server", solo.address]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode != 0, b"Traceback" in done.stderr) == (True, False)
    assert contents(client, path) == numbered(50)


def test_on_a_terminal_a_body_cannot_steer_it_and_ctrl_c_ends_the_wait(solo, queue, path):
    queue.send("\x1b[2Jbody", label="\x07label")
    screen, terminal = pty.openpty()
    command = [*CLI, "receive", path, "--count", "0", "--server", solo.address]
    with subprocess.Popen(command, stdout=terminal, stderr=subprocess.PIPE) as receiver:
        eventually(lambda: not queue.depth())
        receiver.send_signal(signal.SIGINT)
        assert b"Traceback" not in receiver.communicate(timeout=30)[1]
    shown = os.read(screen, 4096)
    assert (b"\\x1b[2Jbody" in shown, b"\\x07label" in shown) == (True, True)


@pytest.mark.parametrize("verb", ["purge", "delete"])
def test_destroying_messages_asks_first(solo, queue, path, verb):
    queue.send("x")
    assert b"1 message" in waypost(solo, "queue", verb, path, status=1).stderr
    assert queue.depth() == 1
    waypost(solo, "queue", verb, path, input=b"y\n")
    waypost(solo, "queue", "purge", path, status=verb == "delete")


def test_move_retry_and_selection(solo, client, queue, path):
    waypost(solo, "send", path, "--lines", "--transaction", input=b"a\nb\n")
    (sent,) = waypost_json(solo, "send", path, "c", "--correlation-id", "7")
    assert waypost_json(solo, "move", path, path + ";poison", "--id", sent["id"]) == [{"count": 1}]
    assert waypost_json(solo, "retry", path + ";poison") == [{"count": 1}]
    assert waypost(solo, "receive", path, "--seek", "last").stdout == b"b"
    assert waypost(solo, "receive", path, "--correlation-id", "7").stdout == b"c"


def test_lookup_machines_and_outgoing_queues(cluster, word):
    (info,) = waypost_json(cluster.alpha, "queue", "create", f"beta/{word}", "--label", word)
    for flags, found in (
        (["--create-time", "2h", "--create-time-rel", "ge"], True),
        (["--create-time", "2020-01-01", "--create-time-rel", "3"], False),
        (["--guid", f"{{{info['guid'].upper()}}}", "--multicast-address", ""], True),
    ):
        rows = waypost_json(cluster.beta, "lookup", "--label", word, "--fresh", *flags)
        assert [row["guid"] for row in rows] == [info["guid"]] * found
    assert {"alpha", "beta"} <= {m["name"] for m in waypost_json(cluster.alpha, "machine", "list")}
    waypost(cluster.alpha, "outgoing", "pause", info["path"])
    cluster.a.send(info["path"], "x")
    rows = waypost_json(cluster.alpha, "outgoing", "list")
    assert (info["format_name"], "paused", 1) in [
        (r["destination"], r["state"], r["depth"]) for r in rows
    ]
    assert waypost_json(cluster.alpha, "outgoing", "purge", info["path"], "-y") == [{"count": 1}]
    waypost(cluster.alpha, "outgoing", "resume", info["path"])


def test_peek_finds_every_reply_by_either_form_of_an_id(solo, queue, path):
    asked = queue.send("question")
    for text, form in (("a", asked), ("b", shortened(asked)), ("c", asked)):
        queue.send(text, correlation_id=form)
    assert waypost(solo, "peek", path, "--correlation-id", asked, "--count", 0).stdout == b"abc"


@pytest.mark.parametrize("given", ["soon", "-1", "nan"])
def test_a_bad_timeout_variable_is_named(solo, monkeypatch, given):
    monkeypatch.setenv("WAYPOST_TIMEOUT", given)
    assert b"WAYPOST_TIMEOUT is a number of seconds" in waypost(solo, "status", status=1).stderr


def test_a_load_that_is_cut_off_says_how_many_are_in_doubt(lab, solo, queue, path, monkeypatch):
    monkeypatch.setenv("WAYPOST_TIMEOUT", "0.5")
    (proxy := lab.proxy(solo)).trap("MARKER", "reply")
    lines = b'{"text": "MARKER"}\n'
    loading = in_background(
        lambda: waypost(proxy, "send", path, "--from-json", input=lines, status=1)
    )
    eventually(queue.depth)
    proxy.down()
    assert b"The first 0 of 1 were loaded. The next 1 may have been." in loading.result(60).stderr
