"""Someone who has an edge's key, and makes whatever calls they like through a tunnel."""

import asyncio
import threading
from contextlib import contextmanager

import grpc
from google.protobuf import json_format, message_factory

from queuemanager.cluster.connections import Connections
from tests.helpers import RPCS
from waypost.serving.tasks import supervised
from waypost.wire.channels import read, write
from waypost.wire.credentials import HOPS, ONWARD, Credentials, on_behalf
from waypost.wire.errors import refusal_in


class Thief:
    def __init__(self, name, hub, connections, loop):
        self.name, self._hub, self._connections, self._loop = name, hub, connections, loop

    def run(self, work):
        """`work` is given the connection to the hub."""

        async def connected():
            async with self._connections.to(self._hub.address) as connection:
                return await work(connection)

        return asyncio.run_coroutine_threadsafe(connected(), self._loop).result(60)

    def call(self, rpc, *requests, claim=None, to="", headers=()):
        """Gives a response for each request, or raises the refusal."""
        method, make = RPCS[rpc], message_factory.GetMessageClass
        headers = {HOPS: self.name, **({ONWARD: to} if to else {}), **dict(headers)}
        metadata = (*headers.items(), *(on_behalf(claim, self.name) if claim else ()))

        async def work(connection):
            path = f"/{method.containing_service.full_name}/{method.name}"
            start = connection.channel.stream_stream(
                path, bytes, make(method.output_type).FromString
            )
            call = start(metadata=metadata)
            try:
                for each in requests:
                    request = make(method.input_type)()
                    request = (
                        json_format.ParseDict(each, request) if isinstance(each, dict) else each
                    )
                    await write(call, request.SerializeToString())
                await call.done_writing()
                return [await read(call) for _ in requests]
            except grpc.aio.AioRpcError as error:
                raise refusal_in(error) or ConnectionError(error.details()) from None
            finally:
                call.cancel()

        return self.run(work)


@contextmanager
def stolen_key(files, name, hub):
    started, stop, made = threading.Event(), threading.Event(), []

    async def run():
        async with supervised() as tasks:
            connections = Connections(Credentials(**files), True, tasks, [])
            made.append(Thief(name, hub, connections, asyncio.get_running_loop()))
            started.set()
            await asyncio.to_thread(stop.wait)

    (thread := threading.Thread(target=asyncio.run, args=[run()])).start()
    try:
        assert started.wait(30)
        yield made[0]
    finally:
        stop.set()
        thread.join()


def files_of(shop):
    """The key and certificates of a machine that has joined."""
    folder = shop.data / "edge"
    return {"ca": folder / "ca.crt", "cert": folder / "edge.crt", "key": folder / "edge.key"}
