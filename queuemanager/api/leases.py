"""Lease, Commit and Peek: what a worker needs, with no session."""

import asyncio
import base64
import secrets
import struct
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from queuemanager.api.invocation import Invocation
from queuemanager.api.publisher import Publisher
from queuemanager.api.reader import Reader
from queuemanager.engine import StoredMessages
from queuemanager.engine.commands.leases import (
    CancelLease,
    CommitLeases,
    DryRun,
    ReserveNumbers,
    ResumeLease,
    Token,
)
from queuemanager.engine.commands.publishing import Publish
from queuemanager.engine.commands.sessions import Disconnect
from queuemanager.engine.deduplication import RecallRequest, Recorded
from queuemanager.engine.sessions import Lease, Session
from queuemanager.runner import Runner
from waypost.model import limits, values
from waypost.model.callers import Caller
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import parse_name
from waypost.model.messages import check_commit_size, message_id
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.codec import present
from waypost.wire.requests import RequestId

VERDICTS = ("ack", "release", "reject", "extend")
_CHOICE = ("name", "timeout", "lookup_id", "seek", "correlation_id", "id")
_DEFAULT_DURATION, _DEFAULT_WAIT, DEFAULT_PAGE = 30, 5, 100
# A token is this and, if the lease was taken through another machine, the queue's name.
_TOKEN = struct.Struct(">Q13s")


@dataclass
class LeaseCalls:
    runner: Runner
    publisher: Publisher
    reader: Reader

    async def Lease(self, request: pb.LeaseRequest, invocation: Invocation) -> pb.LeaseResponse:
        name, call = parse_name(request.name), invocation.call
        queue = self.runner.engine.queues.locate(name)
        if request.cancel:
            if not invocation.request:
                raise invalid("A lease is cancelled by its idempotency key.")
            await self.runner.run(CancelLease(queue, invocation.request))
            return pb.LeaseResponse()
        local = None if queue.part else self.runner.engine.queues.by_id(queue.id)
        ack_timeout = local.info.ack_timeout if local else None
        seconds = _duration(request) or ack_timeout or _DEFAULT_DURATION
        lease = Lease(secrets.token_bytes(13), seconds, invocation.request)
        session = Session(call.caller, address=call.address, lease=lease, handle=request.handle)
        if lease.request and (held := await self.runner.run(ResumeLease(queue, lease.request))):
            session, found = held
        else:
            try:
                read = _read(request, _DEFAULT_WAIT, 1, peek=False)
                read.handle = request.handle
                found, _ = await self.reader.read(session, name, read, call.unread)
            except asyncio.CancelledError:
                self.runner.start(Disconnect(session))
                raise
        assert session.lease
        secret, where = session.lease.secret, request.name.encode() if call.caller.origin else b""
        response = pb.LeaseResponse(ack_timeout=ack_timeout)
        _add_deliveries(response, found, 1)
        for each in response.messages:
            token = _TOKEN.pack(each.lookup_id, secret) + where
            each.lease = base64.urlsafe_b64encode(token).decode()
        return response

    async def Peek(self, request: pb.PeekRequest, invocation: Invocation) -> pb.PeekResponse:
        session, read = Session(invocation.caller), _read(request, 0, DEFAULT_PAGE, peek=True)
        name = parse_name(request.name)
        found, _ = await self.reader.read(session, name, read, invocation.call.unread)
        _add_deliveries(response := pb.PeekResponse(), found, 0)
        return response

    async def Commit(self, request: pb.CommitRequest, invocation: Invocation) -> pb.CommitResponse:
        """It stores only the first number, since the ids of a large commit would take room."""
        if request.delay and not request.release:
            raise invalid("A commit's `delay` is for `release`. A send has a `delay` of its own.")
        if not invocation.notes:
            commit = CommitLeases(
                invocation.caller,
                sends := await self._sends(request, invocation.caller),
                {each: [_unpack(t)[0] for t in getattr(request, each)] for each in VERDICTS},
                values.argument("delay", values.seconds, request.delay),
                _duration(request),
            )
            if request.dry_run:
                await self.runner.run(DryRun(commit))
                return pb.CommitResponse()
            if request.ids_reserved:
                commit.first = await self._reserved(request.request_id, invocation.caller)
            await invocation.step(commit, lambda first: {"first": first})
            await self.publisher.wait_until_fanned_out(sends)
        me, first = str(self.runner.engine.identity.guid), invocation.notes["first"]
        return pb.CommitResponse(ids=[message_id(me, first + n) for n in range(len(request.send))])

    async def ReserveIds(
        self, request: pb.ReserveIdsRequest, invocation: Invocation
    ) -> pb.ReserveIdsResponse:
        reservation = _reservation(request.commit, invocation.caller)
        _, stored = await self.runner.run(RecallRequest(reservation, is_limited=True))
        if not (first := int.from_bytes(stored)):
            reserve = Recorded(reservation, ReserveNumbers(), lambda n: n.to_bytes(8), True)
            first = await self.runner.run(reserve)
        return pb.ReserveIdsResponse(id=message_id(self.runner.engine.identity.guid, first))

    async def _reserved(self, commit: str, caller: Caller) -> int:
        _, stored = await self.runner.run(RecallRequest(_reservation(commit, caller)))
        if not stored:
            raise MQError(
                Status.MQ_ERROR_TRANSACTION_SEQUENCE,
                "No ids were reserved for this idempotency key within the last day.",
            )
        return int.from_bytes(stored)

    async def _sends(self, request: pb.CommitRequest, caller: Caller) -> list[Publish]:
        check_commit_size(len(request.send), 0)
        commit = pb.Commit(transaction=request.transaction or not request.HasField("transaction"))
        for name, run in groupby(request.send, attrgetter("name")):
            batch, messages = commit.sends.add(name=name).batch, list(run)
            batch.bodies.extend([each.body for each in messages])
            asked = [each.properties for each in messages]
            if commit.transaction and any(each.priority or each.delay for each in asked):
                raise MQError(
                    Status.MQ_ERROR_TRANSACTION_USAGE,
                    "A commit's sends are a transaction, which has no priorities or delays. "
                    "Leave those out, or set `transaction` to false.",
                )
            batch.properties.extend([each.SerializeToString(deterministic=True) for each in asked])
        prepared = await self.publisher.prepare_commit(commit, caller)
        if refusal := next((each for each in prepared if isinstance(each, MQError)), None):
            raise refusal
        return [each for each in prepared if isinstance(each, Publish)]


def _reservation(commit: str, caller: Caller) -> RequestId:
    """It hangs on its commit's key, which works only once, so no id can be used twice."""
    if not (own := RequestId.of(pb.CommitRequest(request_id=commit), caller)):
        raise invalid("Ids are reserved for a commit that has an idempotency key.")
    return replace(own, key=f"{own.key} ids")


def queues_in(request: pb.CommitRequest) -> set[str]:
    """Those that its leases are on. An empty name stands for any on the machine that was called."""
    tokens = [token for verdict in VERDICTS for token in getattr(request, verdict)]
    if len(tokens) > limits.LEASES_PER_CALLER:
        raise invalid(f"A commit settles at most {limits.LEASES_PER_CALLER:,} leases.")
    names = {_unpack(each)[1] for each in tokens}
    if len(names) > limits.NAME_ELEMENTS:
        raise invalid(
            f"A commit is for at most {limits.NAME_ELEMENTS} of another machine's queues."
        )
    return names


def _unpack(text: str) -> tuple[Token, str]:
    try:
        token = base64.urlsafe_b64decode(text)
        lookup_id, secret = _TOKEN.unpack_from(token)
        return Token(secret, lookup_id), token[_TOKEN.size :].decode()
    except (ValueError, struct.error):
        raise invalid(f"{quote(text)} is not a lease token. Give a message's `lease`.") from None


def _duration(request: pb.LeaseRequest | pb.CommitRequest) -> float:
    if request.HasField("duration") and not 0 < request.duration <= limits.LEASE_SECONDS:
        raise invalid(f"duration must be above 0, and at most {limits.LEASE_SECONDS:,} seconds.")
    return request.duration


def _read(
    request: pb.LeaseRequest | pb.PeekRequest, wait: float, count: int, peek: bool
) -> pb.Read:
    choice: dict[str, Any] = {"timeout": wait, "peek": peek} | present(request, _CHOICE)
    count = request.count if request.HasField("count") else count
    return pb.Read(what=pb.ReceiveRequest(**choice), count=count)


def _add_deliveries(
    response: pb.LeaseResponse | pb.PeekResponse, found: StoredMessages, more_attempts: int
) -> None:
    for lookup_id, number, attempts, _, _, system, properties, body in zip(*found, strict=True):
        each = response.messages.add(body=body, lookup_id=lookup_id)
        each.stamp.MergeFromString(system)
        each.properties.MergeFromString(properties)
        each.id = message_id(each.stamp.source_machine, number)
        each.attempts = attempts + more_attempts
