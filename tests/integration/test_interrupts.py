"""A program may be interrupted, stopped or forked at any point, and loses nothing."""

import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

from tests.helpers import contents, has_waiting_receiver, numbered
from tests.lab.process import eventually

PREAMBLE = """
import asyncio, os, signal, subprocess, sys, threading, time, waypost, waypost.aio, waypost.msmq
address, name = sys.argv[1:]

def unless_an_interrupt(ignored):
    # Python drops an interrupt that lands in a garbage collector's callback, and prints it.
    if ignored.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(ignored)

sys.unraisablehook = unless_an_interrupt
"""


@contextmanager
def program(solo, queue, source):
    source = PREAMBLE + textwrap.dedent(source)
    command = [sys.executable, "-u", "-c", source, solo.address, queue.format_name]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return output.split()


@pytest.mark.parametrize(
    "call", ["queue.receive_many(100, 0)", "[queue.receive(0)]", "[com.Receive()]"]
)
def test_ctrl_c_at_any_moment_of_a_receive_loses_nothing(solo, client, queue, call):
    queue.send_many(bodies := numbered(6000 if "many" in call else 200))
    source = f"""
        import random
        random.seed(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        os.environ["WAYPOST_SERVER"] = address
        info = waypost.msmq.Dispatch("MSMQ.MSMQQueueInfo")
        info.FormatName = name
        com = info.Open(1, 0)
        queue, got, interrupts = waypost.Client(address).open(name), [], 0
        while queue.depth():
            try:
                try:
                    wait = random.uniform(0.0001, 0.003 * 1.01 ** interrupts)
                    signal.setitimer(signal.ITIMER_REAL, wait)
                    got += {call}
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            except waypost.ReceiveTimeout:
                pass
        print(interrupts, *(bytes(m.Body if "com" in {call!r} else m.body).decode() for m in got))
    """
    with program(solo, queue, source) as process:
        interrupts, *got = output_of(process)
    assert int(interrupts) > 0
    assert sorted(got, key=int) == bodies


def test_ctrl_c_at_any_moment_on_a_websocket_loses_and_doubles_nothing(solo, client, queue):
    queue.send_many(bodies := numbered(100))
    source = """
        import random
        from waypost.client import direct, pace
        direct.CALLS_BEFORE_OPENING, pace._NEAR = 0, 100
        direct._SECONDS_TO_OPEN = direct._SECONDS_IDLE = 100
        direct._SECONDS_AFTER_A_REFUSAL = 0
        random.seed(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        client = waypost.Client(address)
        queue, got, interrupts, longest = client.open(name), [], 0, 0.002
        while True:
            try:
                try:
                    # An empty read opens it again, and raises any interrupt that was put off.
                    queue.receive(0, correlation_id="none")
                except waypost.ReceiveTimeout:
                    pass
                if not queue.depth():
                    break
                was_open = bool(client._direct._idle)
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, longest))
                    got += [queue.receive(0)]
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                longest *= 0.9
            except KeyboardInterrupt:
                interrupts, longest = interrupts + was_open, longest * 1.1
            except waypost.ReceiveTimeout:
                pass
        print(interrupts, *(m.text for m in got))
    """
    with program(solo, queue, source) as process:
        interrupts, *got = output_of(process)
    assert int(interrupts) > 0
    assert sorted(got, key=int) == bodies


@pytest.mark.parametrize("block", ["with messages:", "if True:"])
def test_a_handler_that_closes_and_exits_leaves_the_message_in_hand(solo, client, queue, block):
    queue.send_many(numbered(3))
    source = f"""
        messages = waypost.Client(address).open(name).consume()
        def handler(number, frame):
            del number, frame
            messages.close()
            sys.exit()
        signal.signal(signal.SIGTERM, handler)
        {block}
            for message in messages:
                if message.text == "1":
                    signal.raise_signal(signal.SIGTERM)
                print(message.text)
    """
    with program(solo, queue, source) as process:
        assert output_of(process) == ["0"]
    eventually(lambda: not has_waiting_receiver(client, queue.format_name))
    assert contents(client, queue.format_name) == ["1", "2"]


WORKER = """
    with waypost.Client(address).open(name).consume() as messages:
        signal.signal(signal.SIGTERM, lambda *_: messages.stop())
        print("started")
        for message in messages:
            if message.text == "20":
                signal.raise_signal(signal.SIGTERM)
            print(message.text)
"""


def test_stop_finishes_the_message_in_hand_and_returns_the_rest_untried(solo, queue):
    queue.send_many(numbered(100))
    with program(solo, queue, WORKER) as process:
        assert output_of(process) == ["started", *numbered(21)]
    rest = queue.receive_many(100, 0)
    assert [(m.text, m.attempts) for m in rest] == [(text, 1) for text in numbered(79, 21)]


def test_stop_ends_a_loop_that_waits(solo, client, queue):
    with program(solo, queue, WORKER) as process:
        assert process.stdout.readline() == "started\n"
        queue.send("first")
        assert process.stdout.readline() == "first\n"
        process.send_signal(signal.SIGTERM)
        assert output_of(process) == []
    assert not has_waiting_receiver(client, queue.format_name)


@pytest.mark.parametrize("client_kind", ["blocking", "aio"])
def test_a_forked_child_is_refused_at_once_and_harms_nobody(solo, client, queue, client_kind):
    source = f"""
        import multiprocessing, warnings
        warnings.simplefilter("ignore")

        async def send():
            await waypost.aio.Client(address).send(name, "child")

        def work(how):
            try:
                how()
            except waypost.MQError as error:
                sys.exit(7 if "spawn" in error.message else 1)

        def fork():
            ways = [lambda: asyncio.run(send()), lambda: waypost.Client(address).send(name), int]
            start = multiprocessing.get_context("fork").Process
            children = [start(target=work, args=[how]) for how in ways * 3]
            for child in children:
                child.start()
            print(*(child.join() or child.exitcode for child in children))

        async def main():
            async with waypost.aio.Client(address) as client:
                await client.send(name, "before")
                fork()
                await client.send(name, "after")

        if "{client_kind}" == "aio":
            asyncio.run(main())
        else:
            with waypost.Client(address) as client:
                client.send(name, "before")
                fork()
                client.send(name, "after")
    """
    with program(solo, queue, source) as process:
        assert output_of(process) == ["7", "7", "0"] * 3
    assert contents(client, queue.format_name) == ["before", "after"]
