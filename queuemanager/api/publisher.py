"""Prepares sends for the engine, by settling all that may need the directory."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from queuemanager.cluster.resolver import Resolver
from queuemanager.engine import Engine
from queuemanager.engine.catalog import unsupported
from queuemanager.engine.commands.publishing import Publish
from queuemanager.forwarding.outgoing import Outgoing
from waypost.model.callers import Caller, denied
from waypost.model.errors import DirectoryUnavailable, MQError, invalid
from waypost.model.grammar import parse_name
from waypost.model.messages import Properties, check_commit_size
from waypost.model.names import MulticastName, Name, elements, fans_out, is_read_only
from waypost.model.status import Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import amended, unpack_properties

# Less than any client waits for an answer.
_SECONDS_TO_FAN_OUT = 3


@dataclass
class _Meanings:
    names: dict[str, Name] = field(default_factory=dict)
    members: dict[Name, dict[Name, bool]] = field(default_factory=dict)


@dataclass
class Publisher:
    engine: Engine
    resolver: Resolver
    outgoing: Outgoing

    async def destination(self, text: str, caller: Caller) -> Name:
        if caller.edge:
            raise denied(f"{caller} sends through its own machine, as that is an edge.")
        name = parse_name(text)
        if is_read_only(name):
            raise unsupported(name, "takes no sends. Only the queue manager puts messages there.")
        return await self.resolver.format_name(name, caller)

    async def prepare_commit(self, commit: pb.Commit, caller: Caller) -> list[Publish | MQError]:
        """Each name is looked up once, so that a transaction's messages for it stay together."""
        sends: list[Publish | MQError] = []
        meanings = _Meanings()
        for send in commit.sends:
            try:
                sends.append(await self.prepare(send, commit.transaction, caller, meanings))
            except MQError as error:
                sends.append(error)
        return sends

    async def prepare(
        self,
        request: pb.Sending,
        in_transaction: bool,
        caller: Caller,
        meanings: _Meanings | None = None,
    ) -> Publish:
        meanings = meanings or _Meanings()
        check_commit_size(len(request.batch.bodies), 0)
        bodies, properties = request.batch.bodies[:], request.batch.properties[:]
        if properties and len(properties) != len(bodies):
            raise invalid("A batch's columns differ in length.")
        transactional = in_transaction or request.single
        if not (name := meanings.names.get(request.name)):
            name = meanings.names[request.name] = await self.destination(request.name, caller)
        if transactional and any(isinstance(each, MulticastName) for each in elements(name)):
            raise MQError(
                Status.MQ_ERROR_TRANSACTION_USAGE, "A multicast message cannot be transactional."
            )
        checked: dict[bytes, tuple[bytes, Properties] | MQError] = {}
        for packed in set(properties) or [b""]:
            try:
                checked[packed] = await self._as_stored(packed, transactional, caller)
            except MQError as error:
                checked[packed] = error
        if name not in meanings.members:
            meanings.members[name] = await self._members(name)
        members = meanings.members[name]
        return Publish(
            caller,
            name,
            members,
            bodies,
            properties,
            checked,
            transactional,
            request.as_dead_letters,
        )

    async def _members(self, name: Name) -> dict[Name, bool]:
        if fans_out(name) and not self.engine.streams.to(name):
            # Offline, they wait in an outgoing queue under the whole name, and fan out later.
            with suppress(DirectoryUnavailable):
                return await self.resolver.expand(name)
        return {name: True}

    async def wait_until_fanned_out(
        self, sends: Iterable[Publish | MQError], commit: "asyncio.Future[Any] | None" = None
    ) -> None:
        """A large fan-out goes on in steps after its commit. Its sender need not know that."""
        if not (names := {s.name for s in sends if isinstance(s, Publish) and len(s.members) > 1}):
            return
        if commit:
            await asyncio.wait([commit])
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_FAN_OUT):
                for name in names:
                    await self.outgoing.wait_until_fanned_out(name)

    async def _as_stored(
        self, packed: bytes, transactional: bool, caller: Caller
    ) -> tuple[bytes, Properties]:
        properties, changes = unpack_properties(packed), dict[str, object]()
        for key in ("response_queue", "admin_queue"):
            if name := getattr(properties, key):
                changes[key] = str(await self.resolver.for_others(parse_name(name), caller))
        if transactional:
            if properties.delay:
                raise MQError(
                    Status.MQ_ERROR_TRANSACTION_USAGE,
                    "A transaction's messages arrive together, so they cannot have a delay.",
                )
            changes["priority"] = 0
        return amended(packed, **changes) if changes else (packed, properties)
