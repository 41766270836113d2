import asyncio
import json
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

from tests.lab.preloaded import Preloaded
from tests.lab.process import accepts, eventually, free_address
from waypost import MQError, Status
from waypost.v1 import (
    admin_pb2,
    directory_pb2,
    link_pb2,
    messaging_pb2,
    queues_pb2,
    trust_pb2,
    tunnel_pb2,
)

CLI = [sys.executable, "-m", "waypost.cli.main"]
DEAD = ".\\DeadLetter$"
DEAD_TRANSACTIONAL = ".\\XactDeadLetter$"
RPCS = {
    f"{service.name}.{method.name}": method
    for file in (
        admin_pb2,
        directory_pb2,
        link_pb2,
        messaging_pb2,
        queues_pb2,
        trust_pb2,
        tunnel_pb2,
    )
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


@contextmanager
def refused(status, *phrases):
    """Expects MQ_ERROR_<status>, with these phrases in its message."""
    with pytest.raises(MQError) as caught:
        yield caught
    assert caught.value.status is Status[f"MQ_ERROR_{status}"], caught.value
    for phrase in phrases:
        assert phrase in caught.value.message


def texts(messages):
    return [message.text for message in messages]


def contents(client, name):
    return texts(client.open(name).browse())


def take(client, name, count):
    """Receives exactly so many messages, and checks that no more are there."""
    queue = client.open(name)
    with queue.consume(timeout=40) as messages:
        taken = list(islice(messages, count))
    assert len(taken) == count
    assert list(queue.browse()) == []
    return taken


def numbered(count, start=0):
    return [str(number) for number in range(start, start + count)]


def dead_letter(client, message_id, name=DEAD):
    """Waits for a message to become a dead letter, and takes it."""
    dead = client.open(name)
    (found,) = eventually(lambda: [m for m in dead.browse() if m.id == message_id])
    return dead.receive(lookup_id=found.lookup_id)


def outgoing(client, name):
    return next((q for q in client.admin.outgoing() if q.destination == name), None)


def drained(client):
    return not any(queue.depth for queue in client.admin.outgoing())


def in_background(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


def has_waiting_receiver(client, name):
    """An exclusive open is refused while someone waits. It must not itself keep them out."""
    try:
        client.open(name, exclusive=True).close()
    except MQError as error:
        return error.status is Status.MQ_ERROR_SHARING_VIOLATION
    return False


def blocked_receive(client, name, **keywords):
    """Starts a receive, and returns its future once the queue manager has it waiting."""

    def receive():
        queue = client.open(name)
        while True:
            try:
                return queue.receive(**keywords)
            except MQError as error:
                if error.status is not Status.MQ_ERROR_SHARING_VIOLATION:
                    raise

    future = in_background(receive)
    eventually(lambda: future.done() or has_waiting_receiver(client, name))
    assert not future.done(), future.result()
    return future


def waypost(daemon, *arguments, input=b"", status=0):
    """Runs the command line against a daemon, and checks its exit status."""
    command = [*CLI, *map(str, arguments), "--server", getattr(daemon, "address", daemon)]
    with tempfile.TemporaryDirectory() as folder:
        stdin, *outputs = (Path(folder, each) for each in ("stdin", "stdout", "stderr"))
        stdin.write_bytes(input)
        code = Preloaded(command, stdin, *outputs).wait(90)
        done = subprocess.CompletedProcess(command, code, *map(Path.read_bytes, outputs))
    assert done.returncode == status, done.stderr.decode()
    assert b"Traceback" not in done.stderr
    return done


def waypost_json(daemon, *arguments, **keywords):
    lines = waypost(daemon, *arguments, "--json", **keywords).stdout.splitlines()
    return [json.loads(line) for line in lines]


def observed(daemon):
    """Starts a daemon with its HTTP port."""
    daemon.http = free_address()
    daemon.flags += ["--http", daemon.http]
    daemon.start()
    return daemon


def scrape(daemon, path="/metrics"):
    eventually(lambda: accepts(daemon.http))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{daemon.http}{path}") as response:
        return response.read().decode()


def fails_to_start(machine, phrase):
    machine.launch()
    assert machine.process.wait(40) in (1, 2)
    assert phrase in " ".join(machine.log.replace("│", "").split())


def readiness(daemon):
    try:
        return 200, scrape(daemon, "/readyz").strip()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode().strip()
    except OSError as error:
        return 0, str(error)


async def cancel_late(queue, receive):
    """Runs an asyncio receive as a task, and cancels it once it has written its acknowledgement."""
    task = asyncio.create_task(receive)
    while not any(step.written for session in queue._reading for step in session._commits):
        assert not task.done()
        await asyncio.sleep(0)
    task.cancel()
    return task
