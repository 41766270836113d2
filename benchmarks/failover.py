"""A machine in PostgreSQL with a synchronous standby, beside a quorum queue on three nodes."""

import json
import signal
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Protocol

import pika

from benchmarks.drivers import Driver, Waypost
from benchmarks.measure import KIB, Checker, bodies, spread, table, timed
from benchmarks.peers import Rabbit, parameters
from tests.lab.brokers import RabbitMQ
from tests.lab.daemons import Daemon, Lab
from tests.lab.postgres import Postgres
from tests.lab.process import Process, eventually
from waypost import Client

_ROUNDS, _PIPELINED, _LONE = 5, 50_000, 1000
_QUEUE = "./private$/first"


class _System(Protocol):
    driver: Driver

    def leader(self) -> Process:
        """Waits until the system is whole."""

    def sender(self, leader: Process) -> Callable[[], object]:
        """Gives a way to send one message, which tries until that is confirmed."""


class _Office:
    def __init__(self, lab: Lab) -> None:
        primary = lab.add(Postgres("primary", lab.folder))
        lab.add(Postgres("replica", lab.folder, primary))
        primary.wait_for_standbys(True)
        self._daemons: dict[str, Daemon] = {}
        for number in (1, 2):
            daemon = lab.machine("office", flags=["--postgres", primary.url()], start=False)
            daemon.data = lab.folder / f"office{number}"
            daemon.start()
            daemon.wait_for_mode("workgroup")
            self._daemons[daemon.address] = daemon
        self._client = Client(",".join(self._daemons), timeout=300)
        self.driver: Driver = Waypost(self.leader(), lab.machine("there"))

    def leader(self) -> Daemon:
        eventually(lambda: self._client.admin.status().standbys)
        return self._daemons[self._client.admin.status().active_address]

    def sender(self, leader: Process) -> Callable[[], object]:
        queue = self._client.open(_QUEUE)
        return lambda: queue.send(bytes(KIB))


class _Cluster:
    def __init__(self, lab: Lab) -> None:
        self._nodes = [first := lab.add(RabbitMQ(lab))]
        for name in ("second", "third"):
            self._nodes.append(node := lab.add(RabbitMQ(lab, name, beside=first)))
            node.ctl("join_cluster", first.node)
        self.driver: Driver = Rabbit(first, "quorum")

    def leader(self) -> RabbitMQ:
        def found() -> str:
            asked = "list_queues", "name", "leader", "online", "--formatter=json"
            queues = json.loads(self._nodes[0].ctl(*asked))
            (queue,) = (each for each in queues if each["name"] == "quorum-first")
            return str(queue["leader"]) if len(queue["online"]) == len(self._nodes) else ""

        name = eventually(found, 300)
        return next(each for each in self._nodes if each.node == name)

    def sender(self, leader: Process) -> Callable[[], object]:
        """It is connected to a node that stays, so it need not even reconnect."""
        node = next(each for each in self._nodes if each is not leader)
        channel: Any = pika.BlockingConnection(parameters(node)).channel()
        channel.confirm_delivery()
        durable = pika.BasicProperties(delivery_mode=2)
        return lambda: channel.basic_publish("", "quorum-first", bytes(KIB), durable)


def _rates(driver: Driver) -> dict[str, float]:
    driver.reset()
    rates = {
        "Pipelined durable send": _PIPELINED / timed(lambda: driver.send(bodies(_PIPELINED))),
        "Receive and acknowledge": _PIPELINED / timed(lambda: driver.receive(Checker(_PIPELINED))),
        "Send one at a time": _LONE / timed(lambda: driver.send_singly(bodies(_LONE))),
    }
    driver.receive(Checker(_LONE))
    return rates


def _longest_wait(system: _System, how: signal.Signals) -> float:
    """Between two confirmations to a steady sender, while the leader is stopped."""
    send = system.sender(leader := system.leader())
    confirmed, has_stopped = [], threading.Event()

    def keep_sending() -> None:
        last = False
        while not last:
            last = has_stopped.wait(0.01)
            send()
            confirmed.append(time.perf_counter())

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(keep_sending)
        eventually(lambda: confirmed or sending.done())
        leader.stop(how)
        if isinstance(leader, Daemon):
            leader.lose_disk()
        has_stopped.set()
        sending.result()
    leader.start()
    return max(later - earlier for earlier, later in pairwise(confirmed))


def failover(lab: Lab) -> None:
    systems: list[_System] = [_Office(lab), _Cluster(lab)]
    names = [each.driver.name for each in systems]
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for system in systems * _ROUNDS:
        for work, rate in _rates(system.driver).items():
            rates[work][system.driver.name].append(rate)
    rows = []
    for work, measured in rates.items():
        ours, theirs = map(statistics.median, measured.values())
        rows.append([work, *map(spread, measured.values()), f"{ours / theirs:.2f}"])
    title = f"Messages a second at 1 KiB: median (range) of {_ROUNDS} rounds"
    table(title, ["", *names, "Ratio"], rows)

    rows, signals = [], (signal.SIGKILL, signal.SIGTERM)
    for before, depth in pairwise((0, 0, 100_000, 1_000_000)):
        rows.append(row := [f"{depth:,}"])
        for system in systems:
            system.driver.send(bodies(depth - before))
            row += [f"{_longest_wait(system, how):.1f} s" for how in signals]
    header = [f"{name}, {how}" for name in names for how in ("`kill -9`", "SIGTERM")]
    table("The longest that a steady sender waits", ["Messages waiting", *header], rows)
