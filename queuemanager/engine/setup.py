"""Gives a store its machine's name and GUID, before an engine runs on it."""

import logging
import uuid
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from queuemanager.engine.catalog import pack_record, queue_table
from queuemanager.engine.changes import Changes, Counter, Table
from queuemanager.engine.state import Command, State
from queuemanager.engine.streams import Streams
from queuemanager.engine.tallies import SENT_LINKS
from queuemanager.storage.interface import Store, WriteFailed
from waypost.model.names import PrivateName, PublicName
from waypost.serving.storage import CannotRun

log = logging.getLogger("waypost.queuemanager")


def has_identity(store: Store) -> bool:
    return bool(Table[Any](Changes(store), "setting").get("guid"))


@dataclass
class TakeIdentity(Command[None]):
    """It takes effect at the next start."""

    guid: UUID

    def apply(self, state: State) -> None:
        state.settings.put("next guid", str(self.guid))


def identify(store: Store, name: str | None, default: str, renew: bool = False) -> tuple[UUID, str]:
    """Gives the GUID and the name. They are made at the first start, and again with `renew`."""
    settings = Table[Any](changes := Changes(store), "setting")
    taken = None if renew else settings.get("next guid")
    if taken or renew or not settings.get("guid"):
        settings.put("guid", str(guid := UUID(taken) if taken else uuid.uuid4()))
        settings.put("next guid", None)
        if not taken:
            if renew and name and name.lower() != str(settings.get("name")).lower():
                _pause_outgoing(changes, settings)
            settings.put("name", name or settings.get("name") or default)
        _rename_queues(changes, guid, str(settings.get("name")))
        for key, _ in store.load(SENT_LINKS):  # Receivers keep their tallies for the old GUID.
            store.put(SENT_LINKS, key, None)
        try:
            store.commit()
        except WriteFailed as failure:
            raise CannotRun(str(failure)) from None
        log.info("This store is now machine %s (%s)", settings.get("name"), guid)
    stored = str(settings.get("name"))
    if name and name.lower() != stored.lower():
        raise CannotRun(
            f"This data folder is machine {stored}, not {name}. Start it with --name {stored} or, "
            f"if it is a copy that should be a machine of its own, run "
            f"`waypost-queuemanager --data DIR --name {name} --new-identity` once."
        )
    return UUID(settings.get("guid")), stored


def _pause_outgoing(changes: Changes, settings: Table[Any]) -> None:
    """A clone shares the original's links, and with TLS is not believed about its messages.

    If it got there first, the original would take the position that it reached for a confirmation.
    """
    streams = Streams(changes, Counter(settings, "queue ids", 1, 0), uuid.uuid4())
    for destination in {each.destination for each in streams.all()}:
        streams.pause(destination, True)
        log.warning(
            "Paused the outgoing queue for %s. If the original still runs, purge it here with "
            "`waypost outgoing purge`. Then run `waypost outgoing resume`",
            destination,
        )


def _rename_queues(changes: Changes, machine: UUID, name: str) -> None:
    """Queues keep their messages, under new format names."""
    queues = queue_table(changes)
    for queue in list(queues.values()):
        info = replace(
            queue.info, machine=machine, path=str(replace(queue.record.path, machine=name))
        )
        if queue.number:
            info = replace(info, format_name=str(PrivateName(machine, queue.number)))
        else:
            public = PublicName(uuid.uuid4())
            info = replace(info, guid=public.guid, format_name=str(public))
        packed = pack_record(replace(queue.record, queue=info))
        renamed = queue._replace(origin=str(info.guid or queue.origin), packed=packed)
        # A foreign queue goes, since its machine's connector is the old identity.
        queues.put(str(queue.id), None if queue.holder else renamed)
