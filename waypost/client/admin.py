"""`client.admin`: running a machine and its directory."""

import asyncio
import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from datetime import datetime
from functools import partial
from pathlib import Path

from waypost.client.connection import TRY_FAILED, Connection, RetryDeadline
from waypost.model import limits, trust, values
from waypost.model.cluster import DistributionList, Machine, MachineStatus, OutgoingQueue, Server
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import is_list_title, machine_name, parse_name
from waypost.model.names import FormatName, elements
from waypost.model.rights import MachineRight, Security, check_security
from waypost.model.status import Status
from waypost.model.trust import Revocation, Token
from waypost.v1 import admin_pb2 as pb
from waypost.v1 import directory_pb2 as directory
from waypost.v1 import queues_pb2, trust_pb2
from waypost.wire.codec import decode, encode
from waypost.wire.pages import every_page


def _text(name: str) -> str:
    return values.argument("A name", values.text_up_to(1024), name)


def checked_version(version: int | None) -> int | None:
    check = values.integer(0, 2**64 - 1)
    return None if version is None else values.argument("if_version", check, version)


class Admin:
    """Running a machine and its directory."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call = connection.call

    async def status(self, *, machine: str = "") -> MachineStatus:
        """A machine's status. Here and below, `machine` names another machine to ask."""
        request = pb.GetStatusRequest(machine=_text(machine))
        response = await self._call(lambda s: s.GetStatus, request)
        return decode(response.status, MachineStatus)

    async def offline(self) -> MachineStatus:
        """Cuts the machine off from the directory and from other machines, across restarts."""
        response = await self._call(lambda s: s.SetOffline, pb.SetOfflineRequest(offline=True))
        return decode(response.status, MachineStatus)

    async def online(self) -> MachineStatus:
        """Undoes `offline`. The result says whether the directory answered."""
        response = await self._call(lambda s: s.SetOffline, pb.SetOfflineRequest(offline=False))
        return decode(response.status, MachineStatus)

    async def outgoing(self, *, machine: str = "") -> list[OutgoingQueue]:
        """Each destination that has messages waiting, or is paused, and why it waits."""
        request = pb.ListOutgoingRequest(machine=_text(machine))
        pages = await self._connection.collect(lambda s: s.ListOutgoing, request)
        return [decode(queue, OutgoingQueue) for page in pages for queue in page.queues]

    async def pause_outgoing(self, name: str, *, machine: str = "") -> None:
        """Holds a destination's messages, across restarts. Sends to it still succeed."""
        request = pb.PauseOutgoingRequest(
            name=str(parse_name(name)), machine=_text(machine), paused=True
        )
        await self._call(lambda s: s.PauseOutgoing, request)

    async def resume_outgoing(self, name: str, *, machine: str = "") -> None:
        """Undoes `pause_outgoing`."""
        request = pb.PauseOutgoingRequest(
            name=str(parse_name(name)), machine=_text(machine), paused=False
        )
        await self._call(lambda s: s.PauseOutgoing, request)

    async def purge_outgoing(self, name: str, *, machine: str = "") -> int:
        """Makes dead letters of the messages that wait for a destination, and gives the count."""
        request = pb.PurgeOutgoingRequest(name=str(parse_name(name)), machine=_text(machine))
        return (await self._call(lambda s: s.PurgeOutgoing, request, slow=True)).count

    async def resend_missing(self, *, since: datetime | None = None, machine: str = "") -> int:
        """Has a sender send its journal copies of `status().missing` again, and gives the count.

        It leaves out those from before `since`. Then it reports none as missing.
        """
        since = None if since is None else values.argument("since", values.moment, since)
        request = encode({"machine": _text(machine), "since": since}, pb.ResendMissingRequest)
        return (await self._call(lambda s: s.ResendMissing, request, slow=True)).count

    async def forget_missing(self, *, origin: str = "", machine: str = "") -> None:
        """Ends a machine's reports of missing messages, or those from one `origin`."""
        request = pb.ForgetMissingRequest(machine=_text(machine), origin=_text(origin))
        await self._call(lambda s: s.ForgetMissing, request)

    async def backup(
        self, file: str | os.PathLike[str], progress: Callable[[float], object] | None = None
    ) -> None:
        """Copies this machine's database into a file, which is replaced only by a whole copy."""
        if (path := Path(file).expanduser()).exists() and not path.is_file():
            raise invalid(f"{quote(path)} is a folder, a pipe or a device. Name a plain file.")
        # A symbolic link stays, and what it points to is replaced.
        path = Path(os.path.realpath(path))
        if Path(f"{path}-wal").exists():
            raise invalid(f"{quote(path)} is a database in use. Name another file.")
        if not path.parent.is_dir():
            raise invalid(f"There is no folder {quote(path.parent)}.")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as folder:
            (draft := Path(folder, "draft")).touch(0o600)
            retry = RetryDeadline(self._connection)
            while True:
                try:
                    await self._copy_to(draft, progress or (lambda _: None))
                    break
                except TRY_FAILED as error:
                    await retry.after_failure(error)
            draft.replace(path)

    async def compact(self) -> int:
        """Returns the database's free space to the disk, and says how many bytes that was."""
        return (
            await self._connection.call(lambda s: s.Compact, pb.CompactRequest(), slow=True)
        ).freed

    async def invite_machine(self, name: str, *, hub: str) -> str:
        """Gives a token with which one machine can join this one, dialling `hub`, within a day."""
        name, secret = values.argument("The name", machine_name, name), Token.new_secret()
        parts = values.argument("hub", values.text, hub).split(",")
        addresses = tuple(values.argument("hub", values.address, each) for each in parts)
        hashed = hashlib.sha256(secret).digest()
        request = trust_pb2.InviteMachineRequest(name=name, hub=addresses, secret_hash=hashed)
        response = await self._call(lambda s: s.InviteMachine, request)
        return str(Token(name, addresses, response.fingerprint, secret))

    async def revoke_certificates(self, name: str) -> Revocation:
        """Refuses every certificate that has been issued to a user or machine until now.

        If the directory is away it raises `DirectoryUnavailable`. The revocation then holds on this
        machine, which passes it on as soon as it can.
        """
        request = trust_pb2.RevokeCertificatesRequest(name=_text(name))
        request.now.FromDatetime(trust.now())
        response = await self._call(lambda s: s.RevokeCertificates, request)
        if response.pending:
            raise MQError(Status.MQ_ERROR_NO_DS, response.pending)
        return decode(response.revocation, Revocation)

    async def revocations(self) -> list[Revocation]:
        """Those that this machine knows of."""
        request = trust_pb2.ListRevocationsRequest()
        pages = await self._connection.collect(lambda s: s.ListRevocations, request)
        return [decode(each, Revocation) for page in pages for each in page.revocations]

    async def _copy_to(self, draft: Path, progress: Callable[[float], object]) -> None:
        with draft.open("wb") as file:
            parts = self._connection.stream(lambda s: s.Backup, pb.BackupRequest(), limits.MIB)
            async with aclosing(parts):
                async for part in parts:
                    await asyncio.to_thread(file.write, part.data)
                    progress(part.progress)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())

    async def machines(self, *, fresh: bool = False) -> list[Machine]:
        """The registered machines, foreign ones included."""
        request = directory.ListMachinesRequest(fresh=fresh)
        pages = await every_page(partial(self._call, lambda s: s.ListMachines), request)
        return [decode(machine, Machine) for page in pages for machine in page.machines]

    async def add_foreign_machine(self, name: str, *, connector: str) -> Machine:
        """Registers a computer that runs another system. Its messages wait at `connector`."""
        connector = (await self.status()).name if _text(connector).strip() == "." else connector
        request = directory.AddForeignMachineRequest(name=_text(name), connector=connector)
        return decode((await self._call(lambda s: s.AddForeignMachine, request)).machine, Machine)

    async def remove_machine(self, name: str) -> None:
        """Retires a stopped machine's identity, frees its name, and unlists its queues."""
        request = directory.RemoveMachineRequest(name=_text(name))
        await self._call(lambda s: s.RemoveMachine, request)

    async def set_machine_security(
        self, name: str, security: Security | Mapping[str, object], *, if_version: int | None = None
    ) -> None:
        """Replaces a machine's access list, its audit list or both. `.` is this machine.

        With `if_version`, it raises `MQ_ERROR_STALE_HANDLE` unless that is its `security_version`.
        """
        checked = check_security(security, MachineRight)
        name = (await self.status()).name if _text(name).strip() == "." else name
        fields = {"name": name, "security": checked, "if_version": checked_version(if_version)}
        request = encode(fields, directory.SetMachineSecurityRequest)
        await self._call(lambda s: s.SetMachineSecurity, request)

    async def directory_servers(self) -> list[Server]:
        """Asks every directory server how it is."""
        response = await self._call(lambda s: s.ListServers, directory.ListServersRequest())
        return [decode(server, Server) for server in response.servers]

    async def remove_directory_server(self, name: str) -> None:
        """Forgets a directory server that is gone, and its settings."""
        await self._call(lambda s: s.RemoveServer, directory.RemoveServerRequest(name=_text(name)))

    async def set_replication(
        self, server: str, *, delay: values.Duration | None = None, paused: bool | None = None
    ) -> None:
        """Sets a directory server's replication delay, or pauses its replication."""
        seconds = None if delay is None else values.argument("delay", values.seconds, delay)
        request = directory.SetReplicationRequest(
            server=_text(server), delay=seconds, paused=paused
        )
        await self._call(lambda s: s.SetReplication, request)

    async def set_read_only(self, read_only: bool) -> None:
        """Makes every directory server refuse writes, or take them again."""
        await self._call(lambda s: s.SetReadOnly, directory.SetReadOnlyRequest(read_only=read_only))

    async def distribution_lists(self, *, fresh: bool = False) -> list[DistributionList]:
        """All lists and aliases."""
        request = directory.ListDistributionListsRequest(fresh=fresh)
        pages = await every_page(partial(self._call, lambda s: s.ListDistributionLists), request)
        return [decode(each, DistributionList) for page in pages for each in page.lists]

    async def create_distribution_list(
        self, name: str, members: Iterable[str] = (), *, alias: bool = False
    ) -> DistributionList:
        """Members are queues, by any name, and other lists and aliases."""
        return await self._edit(name, members, (), guid=str(uuid.uuid4()), alias=alias)

    async def update_distribution_list(
        self, name: str, *, add: Iterable[str] = (), remove: Iterable[str] = ()
    ) -> DistributionList:
        """Adding to an alias replaces the queue that it stands for."""
        return await self._edit(name, add, remove)

    async def delete_distribution_list(self, name: str) -> None:
        """Deletes a list or an alias. Its queues stay."""
        request = directory.DeleteDistributionListRequest(name=_text(name))
        await self._call(lambda s: s.DeleteDistributionList, request)

    async def _edit(
        self,
        name: str,
        add: Iterable[str],
        remove: Iterable[str],
        guid: str | None = None,
        alias: bool = False,
    ) -> DistributionList:
        request = directory.EditDistributionListRequest(
            name=_text(name),
            guid=guid,
            alias=alias,
            add=await self._members(add, check=True),
            remove=await self._members(remove, check=False),
        )
        response = await self._call(lambda s: s.EditDistributionList, request)
        return decode(response.list, DistributionList)

    async def _members(self, names: Iterable[str], check: bool) -> list[str]:
        members = []
        for text in [names] if isinstance(names, str) else names:
            if is_list_title(_text(text)):
                members.append(text)
                continue
            for name in elements(parse_name(text)):
                if isinstance(name, FormatName) and not check:
                    members.append(str(name))
                else:
                    request = queues_pb2.ResolveNameRequest(name=str(name))
                    members.append((await self._call(lambda s: s.ResolveName, request)).format_name)
        return members
