"""Light stand-ins for shops, many to a process. They speak the real protocol, and store nothing.

Their connections, tunnels and retries are the queue manager's own code.
"""

import asyncio
import resource
import signal
import sys
import threading
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from queuemanager.cluster.connections import Connection, Connections, NotConnected
from queuemanager.cluster.uplink import Uplink
from queuemanager.engine.identity import Identity
from tests.lab.secure import Authority
from waypost.model.backoff import Backoff
from waypost.model.callers import MACHINES
from waypost.model.cluster import dial_out_address
from waypost.model.errors import MQError
from waypost.model.values import NULL_GUID
from waypost.serving.calls import Dispatcher
from waypost.serving.tasks import Tasks, supervised
from waypost.tunnel.calls import Stream, lost
from waypost.v1 import admin_pb2, directory_pb2, link_pb2, messaging_pb2, queues_pb2
from waypost.v1.directory_pb2_grpc import DirectoryServiceStub
from waypost.v1.tunnel_pb2 import CallEnd
from waypost.version import version
from waypost.wire.channels import responses
from waypost.wire.codec import encode
from waypost.wire.credentials import HOPS, Credentials


class _CheapDials(Connections):
    """A refused dial costs gRPC 4 ms, which one process cannot afford a thousand times over."""

    @asynccontextmanager
    async def to(self, address: str, patience: float | None = None) -> AsyncIterator[Connection]:
        host, _, port = address.rpartition(":")
        try:
            (await asyncio.open_connection(host, port))[1].close()
        except OSError as error:
            raise NotConnected(str(error)) from None
        async with super().to(address, patience) as connection:
            yield connection


class StandIn:
    def __init__(self, name: str, hub: str, authority: Authority | None) -> None:
        self.name, self._hub = name, hub
        self.is_online = False
        self.received = 0
        """Bytes of bodies."""
        self._credentials = Credentials(**authority.issue(name, MACHINES) if authority else {})
        self._mark, self._guid = 0, uuid.uuid4()

    def start(self, tasks: Tasks) -> None:
        """Without TLS, it takes its hub to be in a workgroup."""
        address, has_tls = dial_out_address(self.name, self._guid), bool(self._credentials)
        identity = Identity(self._guid, self.name, address, "", "hub", dials_out=True)
        connections = _CheapDials(self._credentials, True, tasks, [self._hub])
        uplink = Uplink(identity, [self._hub], connections, has_tls)
        tasks.start(uplink.keep_attached(cast(Dispatcher, self)))
        if has_tls:
            tasks.start(self._stay_online(identity, uplink))

    async def _stay_online(self, identity: Identity, uplink: Uplink) -> None:
        hops, backoff = ((HOPS, self.name),), Backoff(first=0.3)
        attach = encode({"machine": identity.machine}, directory_pb2.AttachRequest)
        hosted = directory_pb2.ListHostedQueuesRequest(machine=str(identity.guid))
        uplink.on_attached.append((attached := asyncio.Event()).set)
        while True:
            attached.clear()
            with suppress(MQError, grpc.aio.AioRpcError):
                async with uplink.connect() as connection:
                    stub = DirectoryServiceStub(connection.channel)
                    async with aclosing(responses(stub.Attach(attach, metadata=hops))) as updates:
                        async for update in updates:
                            if update.resync:
                                async for _ in responses(
                                    stub.ListHostedQueues(hosted, metadata=hops)
                                ):
                                    pass
                                self.is_online = True
                                backoff.reset()
            self.is_online = False
            with suppress(TimeoutError):
                await asyncio.wait_for(attached.wait(), backoff.next())

    async def serve_in_tunnel(
        self, peer: object, tunnel: object, method: str, headers: Mapping[str, Any], stream: Stream
    ) -> CallEnd:
        if answer := self._answer(method.rpartition("/")[2]):
            await stream.write(answer.SerializeToString())
            return CallEnd()
        if not method.endswith("/Forward"):
            return lost("a stand-in only takes messages, and says how it is")
        mark = 0
        async for packed in stream:
            request = link_pb2.ForwardRequest.FromString(packed)
            self.received += len(request.piece.body) + sum(map(len, request.batch.bodies))
            self._mark = max([self._mark, *request.batch.lookup_ids])
            if request.piece.last or (request.batch.bodies and not request.HasField("piece")):
                mark = self._mark
            response = link_pb2.ForwardResponse(mark=mark, held=link_pb2.Piece())
            await stream.write(response.SerializeToString())
        return CallEnd()

    def _answer(self, method: str) -> Message | None:
        """Each has ten queues. One in ten has dead letters, and messages that nobody reads."""
        guid, troubled = str(self._guid), self.name.endswith("0")
        if method == "GetStatus":
            status = {"name": self.name, "guid": guid, "mode": "online", "version": version()}
            more = {"via": "hub", "dials_out": True, "dead_letters": 6 * troubled}
            return admin_pb2.GetStatusResponse(status=cast(Any, status | more))
        if method == "ListQueues":
            queues = [
                queues_pb2.Queue(
                    path=f"{self.name}\\private$\\till{number}",
                    format_name=f"PRIVATE={guid}\\{number:08x}",
                    label=f"Till {number} of {self.name}",
                    machine=guid,
                    service_type=str(NULL_GUID),
                    create_time={"seconds": 1},
                    modify_time={"seconds": 1},
                    depth=number * troubled,
                    ready=number * troubled,
                    consumers=0,
                )
                for number in range(1, 11)
            ]
            return queues_pb2.ListQueuesResponse(queues=queues)
        if method == "ScanMessages":
            group = messaging_pb2.MessageGroup(
                key="0",
                count=3,
                message_class=0x8000,
                reason="No such queue.",
                destination="hub\\x",
            )
            return messaging_pb2.ScanMessagesResponse(groups=[group], machine=self.name)
        return admin_pb2.ListOutgoingResponse() if method == "ListOutgoing" else None


@contextmanager
def running(stand_ins: list[StandIn]) -> Iterator[None]:
    stop = threading.Event()

    async def run() -> None:
        async with supervised() as tasks:
            for each in stand_ins:
                each.start(tasks)
            await asyncio.to_thread(stop.wait)

    (thread := threading.Thread(target=asyncio.run, args=[run()])).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def allow_many_sockets() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


if __name__ == "__main__":
    allow_many_sockets()
    hub, first, end = sys.argv[1:]
    with running([StandIn(f"shop{n}", hub, None) for n in range(int(first), int(end))]):
        signal.pause()
