"""The `waypost-queuemanager` command and its flags."""

import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import typer

from queuemanager import stores
from queuemanager.assembly import Settings, queue_manager
from queuemanager.cluster.dialling import DEFAULT, AllowedPeers
from queuemanager.engine.setup import identify
from waypost.model.grammar import machine_name, other_names
from waypost.model.trust import Token
from waypost.model.values import DEFAULT_PORT, DIRECTORY_PORT
from waypost.serving import daemon, flags
from waypost.serving.flags import flag, never_empty_flag
from waypost.serving.server import Endpoint
from waypost.serving.storage import CannotRun, locked_folder


@asynccontextmanager
async def _renewed(data: Path, name: str | None) -> AsyncIterator[None]:
    if not (data / stores.DATABASE).exists():
        raise CannotRun(f"{data} is not a queue manager's data folder.")
    with locked_folder(data):
        async with stores.on_disk(data, None) as (store, _):
            identify(store, name, "", renew=True)
    signal.raise_signal(signal.SIGTERM)
    yield


def _peers(entries: list[str]) -> dict[str, str]:
    peers = {}
    for entry in ",".join(entries).split(","):
        name, _, address = entry.partition("=")
        if entry.strip():
            if not address.strip():
                raise typer.BadParameter("must be NAME=HOST:PORT", param_hint="--peer")
            (where,) = flags.addresses("peer", address, DEFAULT_PORT)
            peers[flags.checked("peer", machine_name, name)] = where
    return peers


def start(
    endpoint: Endpoint,
    data: flags.Data,
    name: Annotated[
        str | None, flag("name", "This machine's name. Default: the folder's, or the computer's.")
    ] = None,
    directory: Annotated[
        str | None,
        flag("directory", "Directory servers. With none: a workgroup.", metavar="HOST:PORT,…"),
    ] = None,
    peer: Annotated[
        list[str] | None,
        flag("peer", "Where a machine in DIRECT=OS: names is.", metavar="NAME=HOST:PORT,…"),
    ] = None,
    via: Annotated[
        str, flag("via", "The routing server to send and be reached through.", metavar="MACHINE")
    ] = "",
    quota_kib: Annotated[
        int | None, flag("quota-kib", "The most that all queues may hold together.", min=0)
    ] = None,
    allow_peers: Annotated[
        str,
        flag("allow-peers", "What DIRECT= names may dial. Also HOST[:PORT], *.DOMAIN, NET/BITS."),
    ] = DEFAULT,
    no_create_through_service: Annotated[
        bool, flag("no-create-through-service", "Public queues need the create-queue right.")
    ] = False,
    new_identity: Annotated[
        bool,
        typer.Option("--new-identity", help="Make a copied folder a machine of its own, and exit."),
    ] = False,
    hub: Annotated[
        str | None,
        never_empty_flag(
            "hub", "Dial only this queue manager, and be dialled by none.", "HOST:PORT,…"
        ),
    ] = None,
    join: Annotated[
        str | None,
        never_empty_flag(
            "join", "Enrol as an edge, with a token from `waypost machine invite`.", "TOKEN"
        ),
    ] = None,
    postgres: Annotated[
        str | None,
        never_empty_flag("postgres", "Keep the machine in this database, under its --name.", "URL"),
    ] = None,
    restore_from: Annotated[
        str | None,
        never_empty_flag("restore-from", "If the store is empty, start from this backup.", "FILE"),
    ] = None,
    replace_lost: Annotated[
        bool,
        flag("replace-lost", "If the store is empty, become the directory's machine of this name."),
    ] = False,
    queues: Annotated[
        Path | None, flags.file_flag("queues", "Apply this `waypost apply` file at the start.")
    ] = None,
    also_known_as: Annotated[
        str,
        flag("also-known-as", "More names and addresses that mean this machine.", metavar="NAME,…"),
    ] = "",
) -> None:
    """Runs a Waypost queue manager."""
    name = None if name is None else flags.checked("name", machine_name, name)
    if postgres and (not name or new_identity or join is not None):
        raise typer.BadParameter("--postgres needs --name, and takes no --join or --new-identity.")
    if new_identity:
        daemon.run(_renewed(data, name))
        return
    directories = flags.addresses("directory", directory, DIRECTORY_PORT)
    hubs = flags.addresses("hub", hub, DEFAULT_PORT)
    token = flags.checked("join", Token.parse, join) if join is not None else None
    if token and (name or token.name).lower() != token.name.lower():
        raise typer.BadParameter(f"The token is for machine {token.name}. Leave --name out.")
    if (hubs or token) and (directories or via):
        given = "--join" if token else "--hub"
        raise typer.BadParameter(f"{given} replaces --directory and --via. Leave those out.")
    if hubs and allow_peers != DEFAULT:
        raise typer.BadParameter("With --hub, it is the hub's --allow-peers that counts.")
    allowed = flags.checked("allow-peers", AllowedPeers.parse, allow_peers)
    names = [each for each in also_known_as.split(",") if each.strip()]
    settings = Settings(
        name=token.name if token else name,
        endpoint=endpoint,
        directories=directories,
        peers=_peers(peer or []),
        quota_kib=quota_kib,
        allowed_peers=allowed,
        create_through_service=not no_create_through_service,
        via=via and flags.checked("via", machine_name, via),
        hub=hubs,
        token=token,
        postgres=postgres or "",
        backup=Path(restore_from) if restore_from else None,
        replace_lost=replace_lost,
        queues=queues,
        also_known_as=flags.checked("also-known-as", other_names, names),
    )
    while daemon.run(queue_manager(data, settings)):
        pass


def main() -> None:
    flags.command(start, DEFAULT_PORT)()


if __name__ == "__main__":
    main()
