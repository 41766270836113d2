"""What the directory has said of machines and names, for use while it is away."""

import json
from typing import NamedTuple
from uuid import UUID

from queuemanager.engine.changes import Changes, Table, to_json
from waypost.model import limits
from waypost.model.cluster import Machine
from waypost.model.names import DirectName, Name, PathName, PublicName
from waypost.model.values import DEFAULT_PORT, host_of
from waypost.v1 import directory_pb2
from waypost.wire.codec import decode, encode


class KnownQueue(NamedTuple):
    guid: str
    machine: str
    path: str
    deleted: bool


def _terms(machine: Machine) -> set[tuple[str, str]]:
    address = machine.address.lower()
    hosts = machine.name.lower(), host_of(address)
    terms = {("address", address), *(("host", host.removesuffix(".")) for host in hosts)}
    terms |= {("alias", each) for each in machine.also_known_as}
    return set() if machine.retired else terms


class DirectoryCache:
    def __init__(self, changes: Changes) -> None:
        self.machines = Table[Machine](
            changes,
            "machine",
            lambda machine: encode(machine, directory_pb2.Machine).SerializeToString(),
            lambda value: decode(directory_pb2.Machine.FromString(value), Machine),
            _terms,
        )
        self.names = Table[KnownQueue](
            changes,
            "name",
            to_json,
            lambda value: KnownQueue(*json.loads(value)),
            limit=limits.REMEMBERED_NAMES,
        )

    def machine(self, guid: UUID) -> Machine | None:
        return self.machines.get(str(guid))

    def called(self, host: str) -> list[Machine]:
        """The machines, unless removed, that have this name or this DNS name."""
        return self.machines.find("host", host.lower().removesuffix("."))

    def also_known_as(self, host: str) -> list[Machine]:
        return self.machines.find("alias", host.lower().removesuffix("."))

    def at(self, address: str) -> Machine | None:
        return self.machines.one("address", address.lower())

    def knows_host_of(self, name: Name) -> bool:
        """False for a name that spells out an address at which no known machine is."""
        name = name.direct() if isinstance(name, PathName) else name
        if not isinstance(name, DirectName):
            return True
        if not name.port and self.also_known_as(name.host):
            return True
        if name.protocol == "TCP" or name.port:
            return self.at(f"{name.host}:{name.port or DEFAULT_PORT}") is not None
        return bool(self.called(name.host))

    def recall(self, name: Name) -> KnownQueue | None:
        """The queue that a name last meant. Only its PUBLIC= name outlives a queue."""
        if (known := self.names.get(name.key)) and not isinstance(name, PublicName):
            latest = self.names.get(PublicName(UUID(known.guid)).key) or known
            return None if latest.deleted else known
        return known

    def path_of(self, name: Name) -> str:
        """The path behind a PUBLIC= name, even if its queue is gone. Empty if it is not known."""
        return known.path if (known := self.names.get(name.key)) else ""
