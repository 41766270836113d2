"""From any name to a format name, and from that to a machine: by the directory, or its cache."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from uuid import UUID

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.peers import Peers, Route
from queuemanager.cluster.reconciler import Reconciler
from queuemanager.engine.catalog import LocalQueue, is_public, is_system, unsupported
from queuemanager.engine.commands.directory_cache import ForgetName, RememberQueue
from queuemanager.runner import Runner
from waypost.model import limits
from waypost.model.callers import Caller, denied
from waypost.model.cluster import Mode
from waypost.model.errors import AccessDenied, DirectoryUnavailable, MQError, QueueNotFound, quote
from waypost.model.grammar import parse_name
from waypost.model.names import (
    ConnectorName,
    DirectName,
    LabelName,
    ListName,
    MachineName,
    MulticastName,
    MultipleName,
    Name,
    PathName,
    PrivateName,
    PublicName,
    as_seen_from,
    elements,
)
from waypost.model.queues import QueueRecord
from waypost.model.status import Status
from waypost.model.values import DEFAULT_PORT
from waypost.v1 import directory_pb2 as pb
from waypost.wire.codec import decode
from waypost.wire.pages import every_page

_REMOVED = (
    "was removed from the directory. To send messages that wait for it elsewhere, run `waypost "
    "outgoing purge` with their format name, and then `waypost retry --to`"
)


def _as_remembered(name: Name, caller: Caller | None) -> Name:
    """A label finds only what its caller may see, so one caller's answer is not another's."""
    if caller and isinstance(name, LabelName):
        return replace(name, suffix=caller.user.encode().hex() or "anonymous")
    return name


class Resolver:
    def __init__(
        self, runner: Runner, directory: DirectoryClient, reconciler: Reconciler, peers: Peers
    ) -> None:
        self._runner, self._directory = runner, directory
        self._reconciler, self._peers = reconciler, peers
        self._identity, self._catalog = runner.engine.identity, runner.engine.queues
        self._cache = runner.engine.directory

    async def open(self, name: Name, caller: Caller) -> Name:
        """Gives a format name, having checked that the queue exists wherever that can be known."""
        opened = [await self._open(each, caller) for each in elements(name)]
        return MultipleName(tuple(opened)) if isinstance(name, MultipleName) else opened[0]

    async def format_name(self, name: Name, caller: Caller) -> Name:
        """Like `open`, but takes format names on trust, so that they never wait for anyone."""
        if any(isinstance(each, PathName | LabelName) for each in elements(name)):
            return await self.open(name, caller)
        for each in elements(name):
            self._check_usable(each)
            await self._check_dialling(each)
        return as_seen_from(name, self._identity.name)

    async def for_others(self, name: Name, caller: Caller) -> Name:
        """A response or admin name, spelled so that it means the same on any machine."""
        for each in elements(name):
            host = self._peers.named(each.machine) if isinstance(each, PathName) else None
            if host and host.connector:
                # A foreign queue has no direct name.
                return await self.open(name, caller)
            await self._check_dialling(each)
        return as_seen_from(name, self._identity.name)

    def format_name_of(self, queue: LocalQueue) -> Name:
        if queue.info.guid or self._directory.mode is Mode.ONLINE:
            return parse_name(queue.info.format_name)
        return queue.record.path.direct()

    async def find(
        self, name: Name, fresh: bool = False, caller: Caller | None = None
    ) -> QueueRecord:
        """Asks the directory for a public queue, and remembers the answer."""
        name = self.for_directory(name)
        request = pb.FindQueueRequest(name=str(name), fresh=fresh)
        name = _as_remembered(name, caller)
        try:
            response = await self._directory.ask(lambda d: d.FindQueue, request, caller)
        except QueueNotFound:
            # The host of a PUBLIC= name stays known: only the host can refuse its messages.
            if not isinstance(name, PublicName) and self._cache.recall(name):
                with suppress(MQError):
                    await self._runner.run(ForgetName(name))
            raise
        record = decode(response.record, QueueRecord)
        await self.note(record, name)
        return record

    async def note(self, record: QueueRecord, *asked: Name) -> None:
        """Keeps what the directory said of a queue, for use offline."""
        await self._reconciler.adopt(record)
        with suppress(MQError):
            await self._runner.run(RememberQueue(record, asked))

    def for_directory(self, name: Name) -> Name:
        """A public queue's name without its suffix, and with its machine's own name."""
        name = replace(name, suffix="")
        name = name.path() if isinstance(name, DirectName) else name
        if isinstance(name, PathName):
            if self._identity.is_host(name.machine):
                return replace(name, machine=self._identity.name)
            if machine := self._peers.meant_by(name.machine):
                return replace(name, machine=machine.name)
        return name

    async def hosted(self, name: Name) -> LocalQueue | None:
        """A queue on this machine. A public one is missing only if a fresh read says so."""
        if (queue := self._catalog.find(name)) or not is_public(name):
            return queue
        if isinstance(name, PublicName):
            if self._catalog.is_here(name):
                return None
        elif isinstance(name, PathName | DirectName):
            name = PathName(self._identity.name, name.queue)
        if self._directory.configured:
            with suppress(QueueNotFound):
                await self.find(name, fresh=True)
        return self._catalog.find(name)

    async def locate(self, name: Name) -> Route | None:
        """The way to the machine behind a single format name, or None if it is this one."""
        if self._catalog.is_here(name):
            return None
        match name:
            case DirectName():
                return await self._dial(name)
            case PublicName():
                public = replace(name, suffix="")
                known = self._cache.recall(public)
                machine = (
                    UUID(known.machine)
                    if known
                    else (await self._find_anyhow(public)).queue.machine
                )
            case ConnectorName():
                machine = name.guid
            case PrivateName() | MachineName():
                machine = name.machine
            case _:
                raise unsupported(name, "stands for several queues. Name one of them.")
        return await self.route_to(machine)

    async def _check_dialling(self, name: Name) -> None:
        """Refuses a name that this machine may not dial, unless the directory may yet know it."""
        if isinstance(name, PathName) and not is_public(name):
            name = name.direct()
        if isinstance(name, DirectName) and not self._catalog.is_here(name):
            try:
                # Unlike `_dial`, this asks the directory only before it would refuse.
                if not self._peers.may_dial(self._route_of(name)):
                    await self._dial(name)
            except AccessDenied:
                if not self._directory.configured or self._directory.mode is Mode.ONLINE:
                    raise

    async def _dial(self, name: DirectName) -> Route:
        if not (route := self._peers.route(name)) or not self._peers.may_dial(route):
            await self._refresh_machines()
        self._check_allowed(route := self._route_of(name))
        return route

    def _route_of(self, name: DirectName) -> Route:
        return self._peers.route(name) or Route(f"{name.host}:{DEFAULT_PORT}")

    async def require_dialling(self, route: Route) -> None:
        if not self._peers.may_dial(route):
            await self._refresh_machines()
        self._check_allowed(route)

    def _check_allowed(self, route: Route) -> None:
        if not self._peers.may_dial(route):
            raise denied(
                f"Machine {self._identity.name} may not dial {quote(route.address)}. Check the "
                f"name against `waypost machine list` or, if it is right, start "
                f"{self._identity.name} with --peer or --allow-peers."
            )

    async def expand(self, name: Name) -> dict[Name, bool]:
        """The single queues behind a name, each with whether it was named outright."""
        copies: dict[Name, bool] = {}
        for each in elements(name):
            if isinstance(each, ListName | MulticastName):
                for member in await self._members(each):
                    copies.setdefault(member, False)
            else:
                copies[each] = True
        if len(copies) > limits.FAN_OUT:
            raise MQError(
                Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
                f"{quote(name)} reaches {len(copies):,} queues; the limit is {limits.FAN_OUT:,}.",
            )
        return copies

    async def _members(self, name: ListName | MulticastName) -> list[Name]:
        own = self._private_members(name)
        if not self._directory.configured and isinstance(name, MulticastName):
            return own
        request = pb.ExpandNameRequest(name=str(name))
        response = await self._directory.ask(lambda d: d.ExpandName, request)
        listed = list(map(parse_name, response.format_names))
        if isinstance(name, ListName):
            return listed
        # The directory may not have heard of the latest change here.
        others = (
            m for m in listed if not (isinstance(m, PrivateName) and self._catalog.is_here(m))
        )
        return [*own, *others]

    def _private_members(self, name: Name) -> list[Name]:
        if not isinstance(name, MulticastName):
            return []
        joined = self._catalog.private_multicast_addresses().items()
        return [PrivateName(self._identity.guid, n) for n, at in joined if at == name.address]

    async def _open(self, name: Name, caller: Caller) -> Name:
        self._check_usable(name)
        await self._check_dialling(name)
        if isinstance(name, ListName):
            with suppress(DirectoryUnavailable):
                await self.expand(name)
        elif self._catalog.is_here(name):
            return await self._open_here(name)
        elif isinstance(name, PublicName):
            with suppress(DirectoryUnavailable):
                await self._find_anyhow(name)
        elif isinstance(name, LabelName) or (isinstance(name, PathName) and is_public(name)):
            return PublicName(await self._guid_of(name, caller), suffix=name.suffix)
        return as_seen_from(name, self._identity.name)

    async def _open_here(self, name: Name) -> Name:
        if isinstance(name, DirectName) and is_public(name):
            with suppress(DirectoryUnavailable):
                if not await self.hosted(name):
                    raise self._catalog.not_found(name)
        elif not is_system(name):
            if not (queue := await self.hosted(name)):
                raise self._catalog.not_found(name)
            if isinstance(name, PathName):
                await self._directory.wait_for_first_try()
                return replace(self.format_name_of(queue), suffix=name.suffix)
        return as_seen_from(name, self._identity.name)

    def _check_usable(self, name: Name) -> None:
        if isinstance(name, DirectName) and name.is_http:
            raise unsupported(
                name, "needs MSMQ's HTTP protocol, which Waypost does not speak. Use DIRECT=OS:."
            )
        if isinstance(name, ConnectorName) and name.suffix == "XACTONLY":
            raise unsupported(name, "is not needed: one connector queue holds both kinds.")
        needs_none = isinstance(name, DirectName) or (
            not is_public(name) and (isinstance(name, PathName) or self._catalog.is_here(name))
        )
        if not needs_none and not self._private_members(name):
            self._directory.require_directory()

    async def _guid_of(self, name: Name, caller: Caller) -> UUID:
        try:
            return (await self.find(name, caller=caller)).guid
        except DirectoryUnavailable:
            if known := self._cache.recall(_as_remembered(self.for_directory(name), caller)):
                return UUID(known.guid)
            raise

    async def _find_anyhow(self, name: Name) -> QueueRecord:
        """A format name is proof that its queue was made, so a delay must not hide it."""
        try:
            return await self.find(name)
        except QueueNotFound:
            return await self.find(name, fresh=True)

    async def route_to(self, guid: UUID) -> Route | None:
        if guid == self._identity.guid:
            return None
        if not self._peers.machine(guid):
            await self._refresh_machines()
        if not (machine := self._peers.machine(guid)) and self._identity.dials_out:
            return Route(f"{guid}:{DEFAULT_PORT}", guid)  # Its hub knows the others that dial out.
        if not machine or machine.retired:
            state = _REMOVED if machine else "is not known here"
            raise MQError(Status.MQ_ERROR_MACHINE_NOT_FOUND, f"Machine {guid} {state}.")
        if machine.connector:
            return await self.route_to(machine.connector)
        return Route(machine.address, guid)

    async def _refresh_machines(self) -> None:
        """Covers a machine that registered a moment ago."""
        if self._identity.dials_out:
            return
        with suppress(MQError):
            ask = partial(self._directory.ask, lambda d: d.ListMachines)
            for page in await every_page(ask, pb.ListMachinesRequest(fresh=True)):
                await self._peers.learn(page.machines)
