"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Self, Unpack

from waypost.client.admin import Admin, checked_version
from waypost.client.connection import DEFAULT_TIMEOUT, AuthOptions, Connection
from waypost.client.lookup import Lookup, watch
from waypost.client.message import Body, Message
from waypost.client.pool import Sessions
from waypost.client.queue import InTransaction, Queue
from waypost.client.scanning import ScanStep
from waypost.client.sending import Sender
from waypost.client.transaction import Transaction
from waypost.client.unclaimed import Unclaimed
from waypost.model import values
from waypost.model.cluster import Finding
from waypost.model.errors import invalid
from waypost.model.grammar import parse_name
from waypost.model.messages import SINGLE, MessageOptions, Selector, parse_message_id
from waypost.model.query import Criteria, QueueEvent
from waypost.model.queues import (
    QueueDetails,
    QueueInfo,
    QueueProperties,
    check_properties,
    path_to_create,
)
from waypost.model.refusals import needs_upgrade
from waypost.model.rights import Security
from waypost.model.scans import MessageFilter
from waypost.model.status import Status
from waypost.v1 import messaging_pb2
from waypost.v1 import queues_pb2 as pb
from waypost.wire.codec import decode, encode


class Client:
    """A connection to one queue manager, for one event loop.

    `address` defaults to `$WAYPOST_SERVER`, then to 127.0.0.1:7801. While the queue manager is
    down, a call keeps trying for `timeout`, and then raises `ServiceUnavailable`. `ca`, `cert` and
    `key`, or `token_file`, say who is calling. An administrator may act `as_user`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: values.Duration = DEFAULT_TIMEOUT,
        **auth: Unpack[AuthOptions],
    ) -> None:
        self._connection = Connection(address, timeout, auth)
        self._call = self._connection.call
        self._sessions = Sessions(self._connection)
        self._sender = Sender(self._sessions)
        self._unclaimed = Unclaimed(self._sessions)
        self._pinning: set[asyncio.Task[None]] = set()
        self.address = self._connection.address
        self.admin = Admin(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Lets sends finish, ends waiting receives, and puts back what is still locked."""
        if self._connection.is_forked():
            return
        await self._unclaimed.close()
        await self._sender.drain()
        await self._sessions.close()
        await self._connection.close()

    async def create_queue(
        self,
        path: str | None = None,
        *,
        exist_ok: bool = False,
        **properties: Unpack[QueueProperties],
    ) -> QueueInfo:
        """Creates `machine\\name` on any registered machine, or `.\\private$\\name` on this one."""
        request = encode(
            {"path": str(path_to_create(path)), **check_properties(properties, creating=True)},
            pb.CreateQueueRequest,
            exist_ok=bool(exist_ok),
        )
        if self._pinning:
            await asyncio.wait(self._pinning)  # A lookup made before this must leave it out.
        return _with_warnings(await self._call(lambda s: s.CreateQueue, request))

    async def get_queue(self, name: str, *, fresh: bool = False) -> QueueInfo:
        """Reads a queue's properties. `fresh` bypasses any replication delay."""
        request = pb.GetQueueRequest(name=str(parse_name(name)), fresh=bool(fresh))
        return decode((await self._call(lambda s: s.GetQueue, request)).queue, QueueInfo)

    async def get_security(self, name: str) -> Security:
        """Reads who may do what, which an owner can even without the right to get properties."""
        return (await self._get_security(name))[0]

    async def _try_sending(self, name: str) -> None:
        """Sends nothing, but is refused as an empty message in a transaction would be."""
        request = messaging_pb2.CommitRequest(
            send=[messaging_pb2.NewMessage(name=name)], dry_run=True
        )
        await self._connection.call(lambda s: s.Commit, request)

    async def _get_security(self, name: str) -> tuple[Security, int]:
        """Also gives the queue's version."""
        request = pb.GetSecurityRequest(name=str(parse_name(name)))
        response = await self._call(lambda s: s.GetSecurity, request)
        return decode(response.security, Security), response.version

    async def update_queue(
        self, name: str, /, *, if_version: int | None = None, **changes: Unpack[QueueProperties]
    ) -> QueueInfo:
        """Changes the properties given. None puts one back to its default.

        With `if_version`, it raises `MQ_ERROR_STALE_HANDLE` unless that is still the queue's.
        """
        checked = check_properties(changes, creating=False)
        reset = [key for key, value in checked.items() if value is None]
        request = encode(
            checked,
            pb.UpdateQueueRequest,
            name=str(parse_name(name)),
            reset=reset,
            if_version=checked_version(if_version),
        )
        return _with_warnings(await self._call(lambda s: s.UpdateQueue, request))

    async def delete_queue(self, name: str) -> None:
        """Deletes a queue, and every message in it."""
        request = pb.DeleteQueueRequest(name=str(parse_name(name)))
        await self._call(lambda s: s.DeleteQueue, request)

    async def purge_queue(self, name: str) -> int:
        """Deletes the messages in a queue, a journal or a dead-letter queue. Gives the count."""
        request = messaging_pb2.PurgeMessagesRequest(name=str(parse_name(name)))
        return (await self._call(lambda s: s.PurgeMessages, request, slow=True)).count

    async def list_queues(self, *, machine: str = "") -> list[QueueInfo]:
        """This machine's queues. Of another's, only administrators see the private ones."""
        request = pb.ListQueuesRequest(machine=values.argument("machine", values.text, machine))
        pages = await self._connection.collect(lambda s: s.ListQueues, request)
        return [decode(queue, QueueInfo) for page in pages for queue in page.queues]

    def lookup(self, **criteria: Unpack[Criteria]) -> Lookup:
        """Finds public queues. The result is lazy, and raises only when it is iterated."""
        lookup = Lookup(self._connection, criteria)
        self._pinning.add(lookup._pinning)
        lookup._pinning.add_done_callback(self._pinning.discard)
        return lookup

    def watch(
        self, *, timeout: values.Duration | None = None, **criteria: Unpack[Criteria]
    ) -> AsyncGenerator[QueueEvent, None]:
        """Gives the queues that match as `added`, then each change, until idle for `timeout`."""
        return watch(self._connection, criteria, timeout)

    def open(self, name: str, *, exclusive: bool = False) -> Queue:
        """Opens a queue by any name. `exclusive` keeps all other receivers out."""
        return Queue(self._sessions, self._sender, self._unclaimed, name, exclusive)

    async def send(
        self,
        name: str,
        body: Message | Body = b"",
        *,
        transaction: InTransaction = None,
        idempotency_key: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> str:
        """Opens a queue and sends one message. For many, open it once."""
        queue, key = await self.open(name), idempotency_key
        return await queue.send(body, transaction=transaction, idempotency_key=key, **options)

    def transaction(self) -> Transaction:
        """A transaction, which receives from this machine's queues and sends anywhere."""
        return Transaction(self._sessions)

    async def move(
        self,
        source: str,
        target: str,
        *,
        id: str | None = None,
        lookup_id: int | None = None,
        transaction: InTransaction = None,
    ) -> int:
        """Moves all ready messages, or one, between two queues of a machine. Gives the count.

        In a transaction it moves one, and the machine must be this one.
        """
        if lookup_id is not None or transaction not in (None, SINGLE):
            if (selector := Selector.of(lookup_id, id=id)) == Selector():
                raise invalid("A move in a transaction needs a lookup_id or an id.")
            queue, to = await self.open(source), await self.open(target)
            await queue._move(selector, to.format_name, transaction)
            return 1
        request = messaging_pb2.MoveMessagesRequest(
            name=str(parse_name(source)), target=str(parse_name(target)), id=_checked(id)
        )
        return (await self._call(lambda s: s.MoveMessages, request, slow=True)).count

    async def retry(
        self, name: str | None = None, *, id: str | None = None, to: str | None = None
    ) -> int:
        """Sends dead letters again, or returns a queue's poison messages to it. Gives the count.

        With `to`, they go there instead, as sent by the caller.
        """
        request = messaging_pb2.RetryMessagesRequest(
            name="" if name is None else str(parse_name(name)),
            id=_checked(id),
            to=None if to is None else str(parse_name(to)),
        )
        return (await self._call(lambda s: s.RetryMessages, request, slow=True)).count

    async def explain(self, name: str, *, machine: str = "") -> list[Finding]:
        """Follows a name as a message would. If a step fails, it is the last.

        An administrator may name another `machine` to start from.
        """
        request = messaging_pb2.ExplainRequest(
            name=values.argument("A name", values.text, name),
            machine=values.argument("machine", values.text, machine),
        )
        response = await self._call(lambda s: s.Explain, request, slow=True)
        if machine and response.findings[0].step != "parse":  # It has answered as the queue's host.
            raise needs_upgrade(machine)
        return [decode(each, Finding) for each in response.findings]

    async def _inspect(self, name: str) -> QueueDetails:
        request = pb.InspectQueueRequest(name=str(parse_name(name)))
        return decode(await self._call(lambda s: s.InspectQueue, request), QueueDetails)

    async def _scan(self, name: str, only: MessageFilter, /, **how: int) -> ScanStep:
        """`how` has the request's other fields."""
        fields = {"name": str(parse_name(name)), "filter": only, **how}
        request = encode(fields, messaging_pb2.ScanMessagesRequest)
        response = await self._call(lambda s: s.ScanMessages, request, slow=True)
        return ScanStep.of(response)

    async def _mend(
        self, name: str, only: MessageFilter, action: str, to: str
    ) -> messaging_pb2.MendMessagesResponse:
        fields = {"name": str(parse_name(name)), "filter": only, action: to or True}
        request = encode(fields, messaging_pb2.MendMessagesRequest)
        return await self._call(lambda s: s.MendMessages, request, slow=True)


def _checked(message_id: str | None) -> str | None:
    if message_id is not None:
        parse_message_id(values.argument("id", values.text, message_id))
    return message_id


def _with_warnings(response: pb.CreateQueueResponse | pb.UpdateQueueResponse) -> QueueInfo:
    warnings = {name: Status(status) for name, status in response.warnings.items()}
    return replace(decode(response.queue, QueueInfo), warnings=warnings)
