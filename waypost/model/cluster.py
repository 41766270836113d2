"""Machines, directory servers, distribution lists and outgoing queues, as frozen values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from uuid import UUID

from waypost.model.errors import MQError, quote
from waypost.model.names import ListName
from waypost.model.rights import Security
from waypost.model.status import Status
from waypost.model.values import address, host_of

NO_SYNCHRONOUS_STANDBY = (
    "PostgreSQL has no synchronous standby that this user can see, so losing its disk may lose "
    "messages. To see one, the user needs the role pg_read_all_stats."
)
"""One of a machine's warnings. The others are about certificates."""


class Mode(StrEnum):
    """Online with its directory, offline from it, or in a workgroup, which has none."""

    ONLINE = "online"
    OFFLINE = "offline"
    WORKGROUP = "workgroup"


@dataclass(frozen=True)
class Machine:
    """A queue manager, as the directory knows it."""

    guid: UUID
    name: str
    address: str
    server: str = ""
    instance: str = ""
    retired: bool = False
    security: Security = field(default_factory=Security)
    security_version: int = 0
    via: str = ""
    """Its routing server's name."""
    connector: UUID | None = None
    """For a foreign machine: where its messages wait."""
    dials_out: bool = False
    """It only dials out, to the hub that `via` names. Its address is never dialled."""
    edge: bool = False
    """It is believed about itself alone."""
    also_known_as: tuple[str, ...] = ()
    """More host names and IP addresses that mean it."""


@dataclass(frozen=True)
class MissingMessages:
    """Messages that a machine confirmed, and has not had since it was restored or replaced."""

    origin: str
    """The name of the machine that sent them."""
    queue: str
    """Its path, or else its format name."""
    count: int
    since: datetime
    """They were sent between this and `until`, by the sender's clock."""
    until: datetime


@dataclass(frozen=True)
class MachineStatus:
    """A queue manager's status, as it reports it."""

    name: str
    guid: UUID
    address: str
    mode: Mode
    reason: str
    cut_off: bool
    directory: str
    size: int
    via: str
    outgoing: int
    dead_letters: int
    remembered: tuple[str, ...]
    quota_kib: int | None = None
    dials_out: bool = False
    edge: bool = False
    warnings: tuple[str, ...] = ()
    """Of certificates that expire within 30 days, and of its database."""
    active_address: str = ""
    """For a machine in PostgreSQL: the address of its active daemon."""
    standbys: tuple[str, ...] = ()
    missing: tuple[MissingMessages, ...] = ()
    """Of those that it sent, and of those that were sent to it."""
    poison: int = 0
    version: str = ""
    """Of Waypost. Empty for 0.1.0."""


@dataclass(frozen=True)
class OutgoingQueue:
    """The messages that wait on a machine for one destination."""

    destination: str
    state: str
    next_hop: str
    depth: int
    size: int
    last_error: str
    path: str
    oldest_age: float | None = None
    next_retry: float | None = None
    bytes_per_second: float | None = None
    """Of messages. This and the next two are known while it is connected."""
    round_trip: float | None = None
    time_to_drain: float | None = None


@dataclass(frozen=True)
class Finding:
    """One check made by `explain`. If it failed, the detail says what to do."""

    step: str
    detail: str
    failed: bool = False


@dataclass(frozen=True)
class ServerRecord:
    name: str
    address: str = ""
    delay: float = 0
    paused: bool = False


@dataclass(frozen=True)
class Server(ServerRecord):
    """A directory server's settings and, if it is alive, the status that it reports."""

    alive: bool = False
    held: int = 0
    oldest_held_age: float | None = None
    linked: bool = False
    link_error: str = ""
    read_only: bool = False
    warnings: tuple[str, ...] = ()
    version: str = ""


@dataclass(frozen=True)
class DistributionList:
    """A named set of destinations. An alias is one with a single queue in it."""

    guid: UUID
    name: str
    members: tuple[str, ...] = ()
    alias: bool = False

    @property
    def format_name(self) -> str:
        return str(ListName(self.guid))


def dial_out_address(name: str, guid: UUID) -> str:
    """What stands for the address of a machine that only dials out. It is never dialled."""
    try:
        return address(name.lower())
    except ValueError:
        return address(str(guid))


def routing_chain(machine: Machine, named: Callable[[str], Machine | None]) -> list[str]:
    """A machine's name and its routing servers'. In a loop, the last one is a repeat."""
    chain, via = [machine.name.lower()], machine.via
    while via and len(set(chain)) == len(chain):
        server = named(via)
        chain.append((server.name if server else via).lower())
        via = server.via if server else ""
    return chain


def find_machine(machines: Iterable[Machine], host: str) -> Machine | None:
    """Finds a machine by its name or, failing that, by its DNS name."""
    wanted = host.lower().removesuffix(".")
    live = [machine for machine in machines if not machine.retired]
    found = [machine for machine in live if machine.name.lower() == host.lower()]
    found = found or [m for m in live if host_of(m.address).lower().removesuffix(".") == wanted]
    if len(found) > 1:
        names = ", ".join(sorted(machine.name for machine in found)[:5])
        raise MQError(
            Status.MQ_ERROR_INVALID_OWNER,
            f"Several machines run on {quote(host)}. Name one of them: {names}.",
        )
    return found[0] if found else None
