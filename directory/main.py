"""The `waypost-directory` command: its flags, and how its parts fit together."""

import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from directory import metrics
from directory.attachments import Attachments
from directory.embedded import Embedded
from directory.etcd import Etcd, Login
from directory.index import Index
from directory.lists import Lists
from directory.machines import Machines
from directory.outcomes import Outcomes
from directory.queues import Queues
from directory.reader import Reader
from directory.replica import Replica
from directory.revocations import RevocationRecords
from directory.servers import Servers
from directory.service import FOR_EDGES, DirectoryAdminService, DirectoryService
from directory.store import Store
from directory.writer import Writer
from waypost.model.grammar import machine_name
from waypost.model.values import DIRECTORY_PORT
from waypost.serving import daemon, flags
from waypost.serving.expiry import Expiries
from waypost.serving.flags import flag
from waypost.serving.metrics import exposing
from waypost.serving.revocations import Revocations
from waypost.serving.server import Endpoint, serving
from waypost.serving.storage import locked_folder
from waypost.serving.tasks import supervised
from waypost.serving.trust import Trust
from waypost.wire.credentials import Credentials

log = logging.getLogger("waypost.directory")


@asynccontextmanager
async def directory_server(
    name: str, endpoint: Endpoint, data: Path, open_store: Callable[[], Store]
) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        stack.enter_context(locked_folder(data))
        index = stack.enter_context(closing(Index(data / "copy.db")))
        store = open_store()
        stack.push_async_callback(store.close)

        replica = Replica(name, store, index)
        reader, writer = Reader(replica), Writer(store, replica)
        queues, lists = Queues(replica, reader, writer), Lists(replica, reader, writer)
        (revoked := Revocations(data)).load()
        expiries = Expiries([endpoint.credentials], revoked)
        revocations = RevocationRecords(revoked, replica, writer)
        servers = Servers(endpoint, replica, writer, expiries)
        machines = Machines(replica, reader, writer, servers, queues, revocations)
        attachments = Attachments(replica, machines, servers, revocations)
        outcomes = Outcomes(store, replica)
        parts = (
            replica,
            reader,
            queues,
            lists,
            machines,
            servers,
            outcomes,
            revocations,
            writer,
            attachments,
        )

        tasks = await stack.enter_async_context(supervised())
        services = {
            "DirectoryService": DirectoryService(*parts),
            "DirectoryAdminService": DirectoryAdminService(*parts),
        }
        trust = Trust(revoked, expiries, machines.origin_of, FOR_EDGES)
        await stack.enter_async_context(serving(endpoint, services, trust))
        if endpoint.http:
            await stack.enter_async_context(
                exposing(endpoint.http, partial(metrics.collect, servers))
            )
        tasks.start(replica.follow())
        tasks.start(replica.flush_when_due())
        tasks.start(servers.stay_registered())
        tasks.start(outcomes.forget_old())
        tasks.start(revocations.keep_in_step())
        tasks.start(expiries.keep_warning())
        log.info("Directory server %s is listening on %s", name, endpoint.listen)
        yield


def start(
    endpoint: Endpoint,
    data: flags.Data,
    name: Annotated[
        str | None, flag("name", "This server's name. Default: the computer's.")
    ] = None,
    etcd: Annotated[str | None, flag("etcd", "etcd's members.", metavar="HOST:PORT,…")] = None,
    store: Annotated[
        Path | None,
        flag("store", "The embedded store, used with no --etcd. Default: in the data folder."),
    ] = None,
    etcd_ca: Annotated[
        Path | None, flags.file_flag("etcd-ca", "Use TLS, trusting this CA.")
    ] = None,
    etcd_cert: Annotated[Path | None, flags.file_flag("etcd-cert", "A client certificate.")] = None,
    etcd_key: Annotated[Path | None, flags.file_flag("etcd-key", "That certificate's key.")] = None,
    etcd_user: Annotated[str | None, flag("etcd-user", "Log in to etcd as this user.")] = None,
    etcd_password_file: Annotated[
        Path | None, flags.file_flag("etcd-password-file", "Holds that user's password.")
    ] = None,
) -> None:
    """Runs a Waypost directory server."""
    name = flags.checked("name", machine_name, name or socket.gethostname().partition(".")[0])
    if "@" in (etcd or ""):
        raise typer.BadParameter("--etcd takes no login. Use --etcd-user and --etcd-password-file.")
    # etcd's own tools take URLs, so people paste them.
    bare = (etcd or "").replace("https://", "").replace("http://", "").replace("/", "")
    members = flags.addresses("etcd", bare, 2379)
    if members and store:
        raise typer.BadParameter("Give --etcd or --store, not both.")
    if bool(etcd_cert) != bool(etcd_key):
        raise typer.BadParameter("--etcd-cert and --etcd-key go together.")
    if bool(etcd_user) != bool(etcd_password_file):
        raise typer.BadParameter("--etcd-user and --etcd-password-file go together.")

    def open_store() -> Store:
        if not members:
            return Embedded(store or data / "store.db")
        credentials = Credentials(etcd_ca, etcd_cert, etcd_key, "https://" in (etcd or ""))
        login = Login(etcd_user, etcd_password_file) if etcd_user and etcd_password_file else None
        return Etcd(members, credentials, login)

    daemon.run(directory_server(name, endpoint, data, open_store))


def main() -> None:
    flags.command(start, DIRECTORY_PORT)()


if __name__ == "__main__":
    main()
