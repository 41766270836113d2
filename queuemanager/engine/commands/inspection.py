"""Questions that change nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from queuemanager.engine import rights
from queuemanager.engine.admission import WayIn, limits_on
from queuemanager.engine.catalog import LocalQueue
from queuemanager.engine.state import Command, State
from queuemanager.storage.interface import QueueRef, Where
from waypost.model import values
from waypost.model.callers import Caller
from waypost.model.messages import SystemProperties
from waypost.model.names import Name
from waypost.model.rights import Right
from waypost.serving import authorisation
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import unpack_system


@dataclass
class FindQueue(Command[LocalQueue]):
    name: Name

    def apply(self, state: State) -> LocalQueue:
        return state.queues.require(self.name)


@dataclass
class Count(Command[pb.CountMessagesResponse]):
    name: Name
    caller: Caller

    def apply(self, state: State) -> pb.CountMessagesResponse:
        local = state.queues.by_id((queue := state.queues.locate(self.name)).id)
        if not local or not authorisation.may(self.caller, Right.GET_PROPERTIES, local.info):
            rights.require_reading(state, self.caller, queue, peek=True)
        depth, size = state.usage.of(queue)
        aside = 0 if queue.part else state.usage.with_subqueues(queue.id).depth - depth
        return pb.CountMessagesResponse(depth=depth, size=size, subqueue_depth=aside)


@dataclass
class OldestAges(Command[dict[QueueRef, float]]):
    """Seconds since the oldest ready message came, for each of these queues that has one."""

    queues: Sequence[QueueRef]

    def apply(self, state: State) -> dict[QueueRef, float]:
        ages = {}
        for queue in self.queues:
            if oldest := state.store.oldest(queue):
                system = unpack_system(state.store.read(queue, [oldest], bodies=False).systems[0])
                since = values.to_micros(system.arrived_time or system.sent_time)
                ages[queue] = max(0, state.now - since) / 1e6
        return ages


class Room(NamedTuple):
    size: int
    refusal: str
    """What a message would be told that does not fit."""


@dataclass
class MeasureRoom(Command[Room]):
    """For a queue, or for the machine as a whole."""

    name: Name | None = None
    by_link: bool = False
    size: int = 0

    def apply(self, state: State) -> Room:
        queue = state.queues.require(self.name) if self.name else None
        limits = limits_on(state, WayIn.LINK if self.by_link else WayIn.SEND, queue)
        tightest = min(limits, key=lambda limit: limit.left)
        return Room(tightest.left, tightest.rejection(self.size).reason)


@dataclass
class LatestMessages(Command[Counter[SystemProperties]]):
    """How many of a queue's last messages have each kind of system properties."""

    queue: QueueRef
    count: int

    def apply(self, state: State) -> Counter[SystemProperties]:
        ids = state.store.find(self.queue, Where(backwards=True), self.count)
        kinds = Counter(state.store.read(self.queue, ids, bodies=False).systems)
        return Counter({unpack_system(packed): count for packed, count in kinds.items()})
