"""An administrator's calls on this machine."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

from queuemanager.api.invocation import Invocation
from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.resolver import Resolver
from queuemanager.diagnostics.status import Status
from queuemanager.engine.commands.bulk import Compact, PurgeOutgoing
from queuemanager.engine.commands.links import PauseLink, SetOffline
from queuemanager.engine.commands.missing import ForgetMissing, ResendMissing
from queuemanager.runner import Runner
from waypost.model import values
from waypost.model.grammar import parse_name
from waypost.model.limits import MIB
from waypost.model.names import Name
from waypost.v1 import admin_pb2 as pb
from waypost.wire.codec import encode, present
from waypost.wire.pages import pages

_BACKUP = ".backup-"


@dataclass
class AdminCalls:
    runner: Runner
    directory: DirectoryClient
    resolver: Resolver
    status: Status
    data: Path

    def __post_init__(self) -> None:
        for left_by_a_crash in self.data.glob(f"{_BACKUP}*"):
            left_by_a_crash.unlink()

    async def GetStatus(self, request: object, invocation: Invocation) -> pb.GetStatusResponse:
        await self.directory.check()
        status, caller = self.status.machine(), invocation.caller
        if caller.is_admin:  # They name callers.
            missing = tuple(self.runner.engine.tallies.missing())
            status = replace(status, warnings=self.status.warnings(), missing=missing)
        if caller.edge:
            status = replace(status, remembered=())
        return encode({"status": status}, pb.GetStatusResponse)

    async def SetOffline(
        self, request: pb.SetOfflineRequest, invocation: Invocation
    ) -> pb.SetOfflineResponse:
        if not invocation.notes:
            await invocation.note(SetOffline(request.offline), {"done": True})
        await self.directory.wait_while_searching()
        return encode({"status": self.status.machine()}, pb.SetOfflineResponse)

    async def ListOutgoing(
        self, request: object, invocation: Invocation
    ) -> AsyncIterator[pb.ListOutgoingResponse]:
        queues = await self.status.outgoing_queues()
        for page in pages(encode(each, pb.OutgoingQueue) for each in queues):
            yield pb.ListOutgoingResponse(queues=page)

    async def PauseOutgoing(
        self, request: pb.PauseOutgoingRequest, invocation: Invocation
    ) -> pb.PauseOutgoingResponse:
        pause = PauseLink(await self._destination(request.name, invocation), request.paused)
        return await invocation.finish(pause, lambda _: pb.PauseOutgoingResponse())

    async def PurgeOutgoing(
        self, request: pb.PurgeOutgoingRequest, invocation: Invocation
    ) -> pb.PurgeOutgoingResponse:
        purge = PurgeOutgoing(await self._destination(request.name, invocation))
        return pb.PurgeOutgoingResponse(count=await invocation.run_job(purge))

    async def ResendMissing(
        self, request: pb.ResendMissingRequest, invocation: Invocation
    ) -> pb.ResendMissingResponse:
        since = values.to_micros(given) if (given := present(request).get("since")) else 0
        return pb.ResendMissingResponse(count=await invocation.run_job(ResendMissing(since)))

    async def ForgetMissing(
        self, request: pb.ForgetMissingRequest, invocation: Invocation
    ) -> pb.ForgetMissingResponse:
        return await invocation.finish(
            ForgetMissing(request.origin.strip()), lambda _: pb.ForgetMissingResponse()
        )

    async def Compact(self, request: object, invocation: Invocation) -> pb.CompactResponse:
        # Under traffic there is always more to free, so the first short step is the last.
        freed = [await self.runner.run(Compact())]
        while freed[-1] and freed[-1] >= freed[0]:
            freed.append(await self.runner.run(Compact()))
        return pb.CompactResponse(freed=sum(freed))

    async def Backup(
        self, request: object, invocation: Invocation
    ) -> AsyncIterator[pb.BackupResponse]:
        """The copy goes to a file first, since a slow reader would otherwise let the log grow."""
        written, wanted = 0.0, True

        def progress(share: float) -> bool:
            nonlocal written
            written = min(share, 1)
            return wanted

        with tempfile.NamedTemporaryFile(dir=self.data, prefix=_BACKUP) as file:
            backup = self.runner.engine.backup
            copying = asyncio.ensure_future(asyncio.to_thread(backup, Path(file.name), progress))
            try:
                while not (await asyncio.wait([copying], timeout=0.2))[0]:
                    yield pb.BackupResponse(progress=written / 2)
            finally:
                wanted = False
                await asyncio.gather(copying, return_exceptions=True)
            copying.result()
            size = Path(file.name).stat().st_size
            while data := await asyncio.to_thread(file.read, MIB):
                yield pb.BackupResponse(data=data, progress=(1 + file.tell() / size) / 2)

    async def _destination(self, text: str, invocation: Invocation) -> Name:
        # Messages can be waiting for a name that may no longer be dialled.
        if self.runner.engine.streams.to(name := parse_name(text)):
            return name
        return await self.resolver.format_name(name, invocation.caller)
