"""How the queue manager's parts fit together."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from queuemanager import stores
from queuemanager.api import http
from queuemanager.api.admin import AdminCalls
from queuemanager.api.exclusion import ExclusionCalls
from queuemanager.api.facade import Facade
from queuemanager.api.grpc import FOR_EDGES, services
from queuemanager.api.leases import LeaseCalls
from queuemanager.api.mending import MendingCalls
from queuemanager.api.messages import MessageCalls
from queuemanager.api.publisher import Publisher
from queuemanager.api.queues import QueueCalls
from queuemanager.api.reader import Reader
from queuemanager.api.session import Sessions
from queuemanager.api.trust import TrustCalls
from queuemanager.cluster.connections import Connections
from queuemanager.cluster.dialling import AllowedPeers
from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.edge_authority import EdgeAuthority
from queuemanager.cluster.enrolment import Enrolment
from queuemanager.cluster.hub import Hub
from queuemanager.cluster.joining import EdgeFolder
from queuemanager.cluster.multicast import MulticastPublisher
from queuemanager.cluster.peers import Peers
from queuemanager.cluster.reconciler import Reconciler
from queuemanager.cluster.registration import Registration
from queuemanager.cluster.relay import Relay
from queuemanager.cluster.resolver import Resolver
from queuemanager.cluster.revocations import RevocationExchange
from queuemanager.cluster.router import Router
from queuemanager.cluster.routing import Routing
from queuemanager.cluster.uplink import Uplink
from queuemanager.declared import DeclaredQueues, read_queues
from queuemanager.diagnostics.explain import Explainer
from queuemanager.diagnostics.inspection import Inspection
from queuemanager.diagnostics.log import log_events
from queuemanager.diagnostics.metrics import Metrics
from queuemanager.diagnostics.status import Status
from queuemanager.diagnostics.traffic import Traffic
from queuemanager.engine import Engine, Nothing
from queuemanager.engine.identity import Identity
from queuemanager.engine.setup import has_identity, identify
from queuemanager.forwarding.outgoing import Outgoing
from queuemanager.forwarding.receiver import Receiver
from queuemanager.forwarding.recounts import Recounts
from queuemanager.forwarding.sender import Network
from queuemanager.runner import Runner
from queuemanager.waiting import Waiting
from waypost.model import values
from waypost.model.callers import EDGES
from waypost.model.cluster import Machine, dial_out_address
from waypost.model.trust import Token
from waypost.serving.expiry import Expiries
from waypost.serving.metrics import exposing
from waypost.serving.revocations import Revocations
from waypost.serving.server import Endpoint, serving
from waypost.serving.storage import CannotRun, locked_folder
from waypost.serving.tasks import supervised
from waypost.serving.trust import Trust
from waypost.v1.directory_pb2 import AttachRequest, AttachResponse
from waypost.wire.codec import decode, encode
from waypost.wire.credentials import Credentials

log = logging.getLogger("waypost.queuemanager")

_SECONDS_BETWEEN_HEARTBEATS = 0.5


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str | None
    endpoint: Endpoint
    directories: Sequence[str]
    peers: Mapping[str, str]
    quota_kib: int | None
    allowed_peers: AllowedPeers
    create_through_service: bool
    via: str
    hub: Sequence[str]
    token: Token | None
    postgres: str
    backup: Path | None
    replace_lost: bool
    queues: Path | None
    also_known_as: tuple[str, ...]


@asynccontextmanager
async def queue_manager(data: Path, settings: Settings) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        endpoint, computer = settings.endpoint, socket.gethostname()
        stack.enter_context(locked_folder(data))
        if settings.queues and settings.postgres:  # A standby must not find out at its takeover.
            read_queues(settings.queues, settings.name or "")
        store, daemons = await stack.enter_async_context(
            stores.in_postgres(settings.postgres, settings.name or "", endpoint, settings.backup)
            if settings.postgres
            else stores.on_disk(data, settings.backup)
        )
        edge_folder = EdgeFolder(data)
        if settings.token:
            # Another machine's folder must not spend the token, nor a refused token name a new one.
            if has_identity(store):
                identify(store, settings.name, "")
            await edge_folder.join(settings.token, list(settings.hub or settings.token.hub))
        elif edge_folder.is_unfinished and not has_identity(store):
            raise CannotRun(f"{data} has not finished joining its hub. Start it with --join again.")
        guid, name = identify(store, settings.name, edge_folder.name or computer.partition(".")[0])
        hubs = settings.hub or edge_folder.hub
        credentials = edge_folder.credentials if edge_folder.hub else endpoint.credentials
        dials_out, is_edge = bool(hubs), _is_edge(credentials)
        if is_edge and (not hubs or settings.directories or settings.via):
            raise CannotRun(
                f"{name} is an edge, so it needs a hub, and takes no --directory or --via."
            )
        address = dial_out_address(name, guid) if dials_out else endpoint.advertise
        identity = Identity(
            guid,
            name,
            address,
            endpoint.listen,
            settings.via,
            computer,
            dials_out=dials_out,
            edge=is_edge,
            also_known_as=settings.also_known_as,
        )
        engine = Engine(store, identity, settings.quota_kib, values.now())
        runner = stack.enter_context(closing(Runner(engine)))
        tasks = await stack.enter_async_context(supervised())
        log_events(runner)
        waiting = Waiting(runner)

        peers = Peers(runner, settings.peers, settings.allowed_peers)
        connections = Connections(credentials, endpoint.compression, tasks, hubs)
        uplink = Uplink(identity, hubs, connections, bool(credentials)) if dials_out else None
        directory = DirectoryClient(runner, settings.directories, peers, connections, uplink)
        (revoked := Revocations(data)).load()
        revocations = RevocationExchange(revoked, runner, directory, is_edge)
        authority = EdgeAuthority(runner, endpoint.credentials)
        enrolment = Enrolment(runner, peers, endpoint.credentials, authority, revoked)
        expiries = Expiries([endpoint.credentials, credentials], revoked)
        expiries.of_shops = enrolment.certificates
        hub = Hub(runner, directory, peers, enrolment)
        reconciler = Reconciler(runner, directory, peers)
        resolver = Resolver(runner, directory, reconciler, peers)
        multicast = MulticastPublisher(engine, directory)
        routing = Routing(identity, peers, connections, hub, uplink)
        relay = Relay(identity, directory, routing)
        router = Router(identity, directory, peers, routing, resolver, relay)
        registration = Registration(
            runner, directory, relay, settings.replace_lost, settings.backup
        )
        network = Network(runner, directory, resolver, routing)
        outgoing, recounts = Outgoing(network, tasks), Recounts(network, relay, tasks)
        receiver = Receiver(runner, resolver, relay, registration, data)
        declared = settings.queues and DeclaredQueues(
            settings.queues, runner, directory, reconciler
        )

        status = Status(
            runner, directory, routing, outgoing, expiries, enrolment, daemons, registration
        )
        inspection = Inspection(runner, waiting, traffic := Traffic(runner))
        explainer = Explainer(
            identity, directory, engine.queues, resolver, peers, relay, status, inspection
        )
        publisher, reader = Publisher(engine, resolver, outgoing), Reader(runner, waiting)
        handlers = [
            QueueCalls(
                runner, directory, resolver, inspection, multicast, settings.create_through_service
            ),
            MessageCalls(runner, publisher, reader, explainer),
            MendingCalls(runner, publisher),
            LeaseCalls(runner, publisher, reader),
            ExclusionCalls(runner, waiting),
            AdminCalls(runner, directory, resolver, status, data),
            TrustCalls(identity, directory, enrolment, revocations),
        ]
        facade = Facade(
            runner, directory, resolver, relay, Sessions(runner, publisher, reader), handlers
        )

        def myself() -> AttachRequest:
            machine = replace(engine.machine, via=routing.via)
            known = {"foreign": peers.foreign(guid), "revocations_checksum": revoked.checksum}
            replaces = registration.is_replacing
            return encode({"machine": machine, **known}, AttachRequest, replace_lost=replaces)

        async def on_update(update: AttachResponse) -> None:
            if update.HasField("lost"):
                await registration.replace(decode(update.lost, Machine))
            if update.resync:
                authority.must_share.set()
                multicast.is_due.set()
            revocations.on_update(update)
            await peers.learn(update.machines)
            await reconciler.on_update(update)

        async def open_for_calls(is_replacing: bool) -> None:
            if is_replacing:
                await registration.wait_for_public_queues(reconciler)
            if declared:
                await declared.apply()
            dispatcher.is_open.set()
            status.is_starting = False
            if declared:
                await declared.finish()

        metrics = Metrics(runner, status, waiting, traffic, data)
        served = services(facade, receiver, hub)
        trust = Trust(
            revoked,
            expiries,
            router.origin_of,
            FOR_EDGES,
            check_edge=router.check_edge,
            edge_authorities=authority.certificates,
            own_edge=name if is_edge else "",
        )
        serve_http = partial(http.serve, identity, endpoint)
        server = serving(endpoint, served, trust, router, is_open=False, http=serve_http)
        dispatcher = await stack.enter_async_context(server)
        if uplink:
            tasks.start(uplink.keep_attached(dispatcher))
            if edge_folder.hub:
                tasks.start(edge_folder.keep_renewed(uplink))
        if endpoint.http:
            await stack.enter_async_context(
                exposing(endpoint.http, metrics.collect, status.readiness)
            )
        if daemons:
            tasks.start(_keep_lease(runner))
        for work in (
            open_for_calls(registration.is_replacing),
            runner.watch(),
            runner.keep_time(),
            runner.forget_old_outcomes(),
            directory.keep_attached(myself, on_update),
            reconciler.keep_in_agreement(),
            multicast.keep_published(),
            outgoing.run(),
            recounts.run(),
            authority.keep_shared(directory),
            revocations.keep_in_step(),
            authority.watch_files(),
            expiries.keep_warning(),
            receiver.drop_unused_pieces(),
        ):
            tasks.start(work)
        log.info("Machine %s (%s) is listening on %s", name, guid, endpoint.listen)
        yield


async def _keep_lease(runner: Runner) -> None:
    """When the lease is due, the store commits even this."""
    while True:
        await runner.run(Nothing())
        await asyncio.sleep(_SECONDS_BETWEEN_HEARTBEATS)


def _is_edge(credentials: Credentials) -> bool:
    if not credentials:
        return False
    from waypost.wire.certificates import groups_of

    return EDGES in groups_of(credentials.files().own)
