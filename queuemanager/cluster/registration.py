"""A machine that the directory has not admitted yet: it may lack its name, or replace another."""

import logging
from contextlib import suppress
from pathlib import Path

from queuemanager.cluster.directory import DirectoryClient
from queuemanager.cluster.peers import Route
from queuemanager.cluster.reconciler import Reconciler
from queuemanager.cluster.relay import Relay
from queuemanager.engine.setup import TakeIdentity
from queuemanager.runner import Runner
from waypost.model.cluster import Machine, Mode
from waypost.model.errors import MQError
from waypost.model.refusals import NEW_IDENTITY, STILL_RUNNING
from waypost.model.status import Status
from waypost.serving.storage import CannotRun, MustRestart
from waypost.v1.admin_pb2 import GetStatusRequest
from waypost.wire.stubs import Stubs

log = logging.getLogger("waypost.queuemanager")

_NOT_EMPTY = "The store is not empty, so --replace-lost changes nothing"


class Registration:
    def __init__(
        self,
        runner: Runner,
        directory: DirectoryClient,
        relay: Relay,
        replace_lost: bool,
        backup: Path | None,
    ) -> None:
        self._runner, self._directory, self._relay = runner, directory, relay
        self._engine, self._me = runner.engine, runner.engine.identity
        has_public_queues = any(not queue.number for queue in self._engine.queues.table.values())
        self._replace_lost = replace_lost and not has_public_queues
        self._name_is_taken, self._backup = "", backup
        directory.on_refused.append(self._on_refused)
        if replace_lost and not self.is_replacing:
            log.info(_NOT_EMPTY)

    @property
    def is_replacing(self) -> bool:
        return self._replace_lost and not self._engine.directory.machine(self._me.guid)

    @property
    def problem(self) -> str:
        """Why the machine is not ready, if it is not."""
        if self.is_replacing:
            return f"waiting to replace the lost machine. {self._directory.reason}".strip()
        if self._is_new and not (self._directory.has_tried or self._directory.taken_offline):
            return "asking the directory if its name is free"
        return self._name_is_taken if self._is_new else ""

    async def require_own_name(self) -> None:
        """What was sent to the machine that had the name must wait, and not be rejected here."""
        if self._is_new:
            await self._directory.wait_for_first_try()
            if self.problem:
                why = f"Machine {self._me.name} is not ready: {self.problem}"
                raise MQError(Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE, why)

    async def replace(self, lost: Machine) -> None:
        """The daemon then begins again, as that machine."""
        self._require_no_backup()
        if await self._answers(lost):
            raise self._refusal(f"It is still running, at {lost.address}.")
        await self._runner.run(TakeIdentity(lost.guid))
        raise MustRestart(f"This machine replaces the lost machine {lost.name} ({lost.guid})")

    async def wait_for_public_queues(self, reconciler: Reconciler) -> None:
        if self._directory.taken_offline:
            raise self._refusal(
                "It was taken offline. Run `waypost online` without the flag first."
            )
        while self._directory.configured:
            if self._directory.mode is Mode.ONLINE:
                with suppress(MQError):
                    return await reconciler.compare()
            await self._directory.changed.wait(1)
        if self._engine.queues.table.values():
            self._replace_lost = False
            return log.info(_NOT_EMPTY)
        raise self._refusal("In a workgroup there is no directory to say who it was.")

    @property
    def _is_new(self) -> bool:
        return self._directory.configured and not self._engine.directory.machine(self._me.guid)

    async def _answers(self, lost: Machine) -> bool:
        """It may be running, and only be offline. A hub sees to those that dial out."""
        if lost.dials_out or lost.address in (self._me.listen, self._me.address):
            return False
        with suppress(MQError):
            route = Route(lost.address, lost.guid)
            async with self._relay.towards(route, "GetStatus", ()) as (channel, headers):
                answer = await Stubs(channel).GetStatus(GetStatusRequest(), metadata=headers)
            return answer.status.guid == str(lost.guid)
        return False

    def _on_refused(self, refusal: MQError) -> None:
        is_taken = refusal.status is Status.MQ_ERROR_MACHINE_EXISTS
        if self.is_replacing and (is_taken or refusal.status is Status.MQ_ERROR_MACHINE_NOT_FOUND):
            is_clone = NEW_IDENTITY in refusal.message
            raise self._refusal(STILL_RUNNING.format("elsewhere") if is_clone else refusal.message)
        if is_taken and self._is_new:
            self._require_no_backup()
            self._name_is_taken = refusal.message

    def _require_no_backup(self) -> None:
        if self._backup:
            raise CannotRun(
                f"{self._backup} was not restored, because an earlier start made a new machine in "
                f"this store. Move the data folder away, or remove that machine from PostgreSQL, "
                f"and start again."
            )

    def _refusal(self, why: str) -> CannotRun:
        return CannotRun(f"Cannot replace machine {self._me.name}. {why}")
