"""Keeps this machine's revocations and the directory's in step."""

import asyncio

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.engine.commands.hub import SetHubRecord
from queuemanager.runner import Runner
from waypost.model import values
from waypost.model.trust import Revocation
from waypost.serving.revocations import Revocations
from waypost.v1 import directory_pb2 as pb
from waypost.wire.codec import decode, encode


class RevocationExchange:
    def __init__(
        self, known: Revocations, runner: Runner, directory: DirectoryClient, is_edge: bool
    ) -> None:
        self.known, self._directory, self._is_edge = known, directory, is_edge
        self._directory_lacks_some = asyncio.Event()
        # The store has them too, for a standby's takeover and for backups.
        self._runner, self._stored = runner, runner.engine.hub.revocations
        known.add(Revocation(name, values.from_micros(at)) for name, at in self._stored.values())
        known.on_change.append(self._store)
        self._store()

    def _store(self) -> None:
        for each in self.known.all():
            if self._stored.get(each.name) != (record := [each.name, values.to_micros(each.until)]):
                self._runner.start(SetHubRecord(self._stored, each.name, record))

    def on_update(self, update: pb.AttachResponse) -> None:
        self.known.add(decode(each, Revocation) for each in update.revocations)
        if update.resync and update.revocations_checksum != self.known.checksum:
            self._directory_lacks_some.set()

    async def publish(self, revocations: list[Revocation]) -> None:
        """If this fails, it is tried again in the background."""
        request = encode({"revocations": revocations}, pb.PublishRevocationsRequest)
        try:
            await self._directory.ask(lambda d: d.PublishRevocations, request)
        except BaseException:
            self._directory_lacks_some.set()
            raise

    async def keep_in_step(self) -> None:
        """The directory does not take an edge's word."""
        if not self._is_edge:
            await self._directory.keep_telling(
                self._directory_lacks_some, lambda: self.publish(self.known.all())
            )
