"""The directory's two gRPC services, which convert between protobuf and the model."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

from directory import authorities, multicast
from directory.attachments import Attachments
from directory.lists import Lists
from directory.machines import Machines
from directory.outcomes import Outcomes
from directory.queues import Queues
from directory.reader import Reader
from directory.replica import Replica
from directory.revocations import RevocationRecords
from directory.servers import Servers
from directory.writer import Writer
from waypost.model import values
from waypost.model.callers import Caller, denied
from waypost.model.cluster import DistributionList, Machine, dial_out_address
from waypost.model.errors import invalid, quote
from waypost.model.grammar import machine_name, other_names, parse_name
from waypost.model.names import HERE, PublicName
from waypost.model.queues import (
    PROPERTIES,
    QueueInfo,
    QueueRecord,
    check_properties,
    path_to_create,
)
from waypost.model.rights import MachineRight, Right, Security, check_security
from waypost.model.trust import Revocation
from waypost.model.values import T
from waypost.serving import authorisation
from waypost.serving.calls import Context, call_of, caller_of
from waypost.serving.revocations import revoked_name
from waypost.v1 import directory_pb2 as pb
from waypost.v1 import directory_pb2_grpc, queues_pb2
from waypost.wire.codec import M, decode, encode, present
from waypost.wire.pages import pages
from waypost.wire.queues import if_version, properties_to_create, properties_to_update, query_of
from waypost.wire.requests import RequestId, add_request_id

FOR_EDGES = frozenset(
    ["OpenTunnel", "Attach", "ListHostedQueues", "PublishQueue", "FindQueue", "ExpandName",
     "LookupQueues", "PinLookup", "WatchQueues", "AddQueue", "ChangeQueue", "RemoveQueue",
     "ListMachines", "ListServers", "ListDistributionLists", "PublishMulticast"]
)  # fmt: skip


@dataclass
class Parts:
    """The components that both services call."""

    replica: Replica
    reader: Reader
    queues: Queues
    lists: Lists
    machines: Machines
    servers: Servers
    outcomes: Outcomes
    revocations: RevocationRecords
    writer: Writer
    attachments: Attachments

    async def _once(
        self,
        request: object,
        context: Context,
        write: Callable[[RequestId], Awaitable[T]],
        kind: type[T] | None = None,
    ) -> T:
        """Runs a write idempotently, adding a request id if needed for retries against etcd."""
        add_request_id(request)
        request_id = RequestId.of(request, caller_of(context))
        assert request_id
        return await self.outcomes.once(request_id, kind, lambda: write(request_id))


def _redacted(caller: Caller, record: QueueRecord) -> QueueRecord:
    """Hides what a user may not read. A machine gets it all, and hides that itself."""
    return (
        record
        if caller.origin and (not caller.edge or record.path.machine.lower() == caller.edge)
        else replace(record, queue=authorisation.redacted_for(caller, record.queue))
    )


def _found_by_edge(caller: Caller, record: QueueRecord) -> QueueRecord:
    """An edge learns where any queue is, but no more than the rights allow."""
    queue = record.queue
    if record.path.machine.lower() == caller.edge:
        return record
    if authorisation.may(caller, Right.GET_PROPERTIES, queue):
        return replace(record, queue=authorisation.redacted_for(caller, queue))
    names = ("path", "format_name", "guid", "machine", "create_time", "modify_time")
    return replace(record, queue=QueueInfo(**{name: getattr(queue, name) for name in names}))


def _checked(machine: Machine) -> Machine:
    name = values.argument("name", machine_name, machine.name)
    return replace(machine, name=name, security=check_security(machine.security, MachineRight))


def _page(
    request: pb.ListMachinesRequest | pb.ListDistributionListsRequest,
    records: Iterable[Machine | DistributionList],
    kind: type[M],
) -> tuple[list[M], str]:
    """The page that is asked for, in order of name, and the name that the next one starts at."""
    by_name = sorted(((values.fold(each.name), each) for each in records), key=itemgetter(0))
    left = [(name, each) for name, each in by_name if name >= request.page]
    encoded = (encode(each, kind) for _, each in left)
    page: list[M] = next(pages(encoded), []) if request.HasField("page") else list(encoded)
    return page, left[len(page)][0] if len(page) < len(left) else ""


class DirectoryService(Parts, directory_pb2_grpc.DirectoryServiceServicer):
    async def LookupQueues(
        self, request: queues_pb2.LookupQueuesRequest, context: Context
    ) -> AsyncIterator[queues_pb2.LookupQueuesResponse]:
        query = query_of(request)
        pin = await self.reader.pin(query.fresh)
        pin = request.pin if request.HasField("pin") else pin
        after = request.after and str(values.argument("after", values.guid, request.after))
        async for page, _ in self.reader.lookup(query, pin, after, caller_of(context)):
            yield queues_pb2.LookupQueuesResponse(queues=page, pin=pin)

    async def PinLookup(
        self, request: queues_pb2.PinLookupRequest, context: Context
    ) -> queues_pb2.PinLookupResponse:
        return queues_pb2.PinLookupResponse(pin=await self.reader.pin(request.fresh))

    def WatchQueues(
        self, request: queues_pb2.WatchQueuesRequest, context: Context
    ) -> AsyncIterator[queues_pb2.WatchQueuesResponse]:
        return self.reader.watch(query_of(request.query), caller_of(context))

    async def FindQueue(
        self, request: pb.FindQueueRequest, context: Context
    ) -> pb.FindQueueResponse:
        record = await self.reader.find(parse_name(request.name), request.fresh, caller_of(context))
        if (caller := caller_of(context)).edge:
            record = _found_by_edge(caller, record)
        return encode({"record": record}, pb.FindQueueResponse)

    async def AddQueue(self, request: pb.AddQueueRequest, context: Context) -> pb.AddQueueResponse:
        add = partial(
            self.queues.add,
            values.argument("guid", values.guid, request.guid),
            path_to_create(request.create.path),
            properties_to_create(request.create),
            request.create.exist_ok,
            caller_of(context),
            request.through_service,
        )
        record = await self._once(request, context, add, QueueRecord)
        return encode({"record": _redacted(caller_of(context), record)}, pb.AddQueueResponse)

    async def ChangeQueue(
        self, request: pb.ChangeQueueRequest, context: Context
    ) -> pb.ChangeQueueResponse:
        name, properties = parse_name(request.update.name), properties_to_update(request.update)
        expected = if_version(request.update)
        change = partial(self.queues.change, name, properties, expected, caller_of(context))
        record = await self._once(request, context, change, QueueRecord)
        return encode({"record": _redacted(caller_of(context), record)}, pb.ChangeQueueResponse)

    async def RemoveQueue(
        self, request: pb.RemoveQueueRequest, context: Context
    ) -> pb.RemoveQueueResponse:
        remove = partial(self.queues.remove, parse_name(request.name), caller_of(context))
        record = await self._once(request, context, remove, QueueRecord)
        return encode({"record": _redacted(caller_of(context), record)}, pb.RemoveQueueResponse)

    async def ExpandName(
        self, request: pb.ExpandNameRequest, context: Context
    ) -> pb.ExpandNameResponse:
        return pb.ExpandNameResponse(format_names=await self.lists.expand(parse_name(request.name)))

    async def PublishMulticast(
        self, request: pb.PublishMulticastRequest, context: Context
    ) -> pb.PublishMulticastResponse:
        machine = await self.machines.find(request.machine)
        caller_of(context).require_machine(machine.name)
        await multicast.publish(self.writer, machine, request)
        return pb.PublishMulticastResponse()

    def Attach(
        self, request: pb.AttachRequest, context: Context
    ) -> AsyncIterator[pb.AttachResponse]:
        machine = decode(request.machine, Machine)
        (call := call_of(context)).caller.require_machine(machine.name)
        if call.hops[1:] and not machine.via:
            raise invalid(
                f"{quote(call.hops[1])} is a queue manager, not a directory server. It passes "
                f"directory calls on for machines that name it with --via or --hub."
            )
        if (edge := bool(call.caller.edge)) and (request.foreign or not machine.dials_out):
            raise denied("An edge needs --hub, and cannot be a connector.")
        if machine.dials_out:
            machine = replace(machine, address=dial_out_address(machine.name, machine.guid))
        if machine.dials_out and call.hops[1:2] != (machine.via.lower(),):
            raise invalid("A machine that only dials out attaches through the hub that it names.")
        foreign = [
            replace(_checked(each), address="", connector=machine.guid)
            for each in (decode(each, Machine) for each in request.foreign)
        ]
        return self.attachments.attach(
            replace(
                _checked(machine),
                address=values.argument("address", values.address, machine.address),
                instance=str(values.argument("instance", values.guid, machine.instance)),
                via=machine.via and values.argument("via", machine_name, machine.via),
                edge=edge,
                also_known_as=()
                if edge
                else values.argument("also_known_as", other_names, machine.also_known_as),
            ),
            foreign,
            heartbeat=not call.tunnel,
            revocations_checksum=request.revocations_checksum,
            replace_lost=request.replace_lost,
        )

    async def ListHostedQueues(
        self, request: pb.ListHostedQueuesRequest, context: Context
    ) -> AsyncIterator[pb.ListHostedQueuesResponse]:
        machine = await self.machines.find(request.machine)
        await self.machines.require_host(caller_of(context), machine)
        for page in self.replica.index.hosted_by(machine.guid):
            yield pb.ListHostedQueuesResponse(records=map(pb.QueueRecord.FromString, page))

    async def PublishQueue(
        self, request: pb.PublishQueueRequest, context: Context
    ) -> pb.PublishQueueResponse:
        record = decode(request.record, QueueRecord)
        if path_to_create(record.queue.path).private or not record.queue.guid:
            raise invalid("Only a public queue can be published.")
        if record.queue.format_name != str(PublicName(record.guid)):
            raise invalid("A public queue's format name is made of its GUID.")
        check_properties({name: getattr(record.queue, name) for name in PROPERTIES}, creating=True)
        host = await self.machines.find(str(record.queue.machine))
        await self.machines.require_host(caller_of(context), host)
        await self.queues.publish(record, caller_of(context).edge)
        return pb.PublishQueueResponse()

    async def PublishRevocations(
        self, request: pb.PublishRevocationsRequest, context: Context
    ) -> pb.PublishRevocationsResponse:
        given = [decode(each, Revocation) for each in request.revocations]
        for each in given:
            values.argument("A name", revoked_name, each.name)
        await self.revocations.publish(given)
        return pb.PublishRevocationsResponse()

    async def ShareEdgeAuthorities(
        self, request: pb.ShareEdgeAuthoritiesRequest, context: Context
    ) -> pb.ShareEdgeAuthoritiesResponse:
        hub = await self.machines.find(request.machine)
        caller_of(context).require_machine(hub.name)
        return await authorities.share(self.writer, hub.guid, request.authorities)

    async def DescribeServer(
        self, request: pb.DescribeServerRequest, context: Context
    ) -> pb.DescribeServerResponse:
        answer = {"server": self.servers.describe(), "instances": list(self.servers.attached)}
        return encode(answer, pb.DescribeServerResponse)


class DirectoryAdminService(Parts, directory_pb2_grpc.DirectoryAdminServiceServicer):
    async def ListMachines(
        self, request: pb.ListMachinesRequest, context: Context
    ) -> pb.ListMachinesResponse:
        await self.reader.pin(request.fresh)
        machines = [machine for machine in self.reader.machines() if not machine.retired]
        if not (caller_of(context).is_admin or caller_of(context).is_machine):
            machines = [replace(machine, security=Security()) for machine in machines]
        if edge := caller_of(context).edge:
            machines = [each for each in machines if not each.edge or each.name.lower() == edge]
        page, following = _page(request, machines, pb.Machine)
        return pb.ListMachinesResponse(machines=page, next=following)

    async def AddForeignMachine(
        self, request: pb.AddForeignMachineRequest, context: Context
    ) -> pb.AddForeignMachineResponse:
        name = values.argument("A machine's name", machine_name, request.name)
        if name == HERE:
            raise invalid("A foreign machine needs a name of its own.")
        add = partial(self.machines.add_foreign, name, request.connector)
        added = await self._once(request, context, add, Machine)
        return encode({"machine": added}, pb.AddForeignMachineResponse)

    async def RemoveMachine(
        self, request: pb.RemoveMachineRequest, context: Context
    ) -> pb.RemoveMachineResponse:
        remove = partial(self.machines.remove, request.name, caller_of(context))
        await self._once(request, context, remove)
        return pb.RemoveMachineResponse()

    async def SetMachineSecurity(
        self, request: pb.SetMachineSecurityRequest, context: Context
    ) -> pb.SetMachineSecurityResponse:
        security = check_security(decode(request.security, Security), MachineRight)
        change = partial(self.machines.set_security, request.name, security, if_version(request))
        await self._once(request, context, change)
        return pb.SetMachineSecurityResponse()

    async def ListServers(
        self, request: pb.ListServersRequest, context: Context
    ) -> pb.ListServersResponse:
        servers = await self.servers.describe_all()
        if not caller_of(context).is_admin:  # They name callers.
            servers = [replace(each, warnings=()) for each in servers]
        return encode({"servers": servers}, pb.ListServersResponse)

    async def RemoveServer(
        self, request: pb.RemoveServerRequest, context: Context
    ) -> pb.RemoveServerResponse:
        name = values.argument("A server's name", machine_name, request.name)
        await self._once(request, context, partial(self.servers.remove, name))
        return pb.RemoveServerResponse()

    async def SetReplication(
        self, request: pb.SetReplicationRequest, context: Context
    ) -> pb.SetReplicationResponse:
        values.argument("delay", values.seconds, request.delay)
        name = values.argument("A server's name", machine_name, request.server)
        settings = present(request, ("delay", "paused"))
        await self._once(request, context, partial(self.servers.configure, name, **settings))
        return pb.SetReplicationResponse()

    async def SetReadOnly(
        self, request: pb.SetReadOnlyRequest, context: Context
    ) -> pb.SetReadOnlyResponse:
        await self._once(request, context, partial(self.servers.set_read_only, request.read_only))
        return pb.SetReadOnlyResponse()

    async def ListDistributionLists(
        self, request: pb.ListDistributionListsRequest, context: Context
    ) -> pb.ListDistributionListsResponse:
        await self.reader.pin(request.fresh)
        page, following = _page(request, self.lists.all(request.fresh), pb.DistributionList)
        return pb.ListDistributionListsResponse(lists=page, next=following)

    async def EditDistributionList(
        self, request: pb.EditDistributionListRequest, context: Context
    ) -> pb.EditDistributionListResponse:
        guid = values.argument("guid", values.guid, request.guid) if request.guid else None
        edit = partial(
            self.lists.edit, request.name, guid, request.alias, request.add, request.remove
        )
        edited = await self._once(request, context, edit, DistributionList)
        return encode({"list": edited}, pb.EditDistributionListResponse)

    async def DeleteDistributionList(
        self, request: pb.DeleteDistributionListRequest, context: Context
    ) -> pb.DeleteDistributionListResponse:
        await self._once(request, context, partial(self.lists.delete, request.name))
        return pb.DeleteDistributionListResponse()
