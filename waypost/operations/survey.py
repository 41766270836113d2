"""The whole cluster at one moment, as far as one machine can reach and its caller may see."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from uuid import UUID

from waypost.model.cluster import (
    Machine,
    MachineStatus,
    MissingMessages,
    Mode,
    OutgoingQueue,
    Server,
)
from waypost.model.errors import AccessDenied, MQError
from waypost.model.queues import QueueInfo
from waypost.model.refusals import away_since
from waypost.version import FIRST_RELEASE

if TYPE_CHECKING:
    from waypost import Client

T = TypeVar("T")
_AT_ONCE = 128


@dataclass
class MachineView:
    name: str
    address: str = ""
    via: str = ""
    dials_out: bool = False
    """It then has no address."""
    mode: str = "unreachable"
    """`unreachable`, `away` from its hub, `foreign`, or the mode that the machine reports."""
    reason: str = ""
    waiting: int | None = None
    """Messages in its outgoing queues."""
    dead_letters: int | None = None
    poison: int | None = None
    queues: list[QueueInfo] | None = None
    """None if it could not be asked."""
    outgoing: list[OutgoingQueue] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
    active_address: str = ""
    standbys: tuple[str, ...] = ()
    missing: tuple[MissingMessages, ...] = ()
    version: str = ""

    @property
    def shown_address(self) -> str:
        return "dials out" if self.dials_out else self.address


@dataclass
class Survey:
    here: str
    machines: list[MachineView]
    servers: list[Server]


@dataclass
class Members:
    """Who there is to ask."""

    own: MachineStatus
    machines: list[MachineView]
    servers: list[Server]
    problem: str = ""
    """Why the directory could not say, so that these are only the machines that are remembered."""


def survey(client: "Client") -> Survey:
    found = members(client)
    views = sorted(found.machines, key=lambda view: view.name.lower())
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(partial(ask, client, found.own.name), views))
    return Survey(found.own.name, views, found.servers)


def members(client: "Client") -> Members:
    own = client.admin.status()
    remembered = [MachineView(name) for name in (own.name, *own.remembered)]
    if own.mode is not Mode.ONLINE:
        return Members(own, remembered, [], own.reason if own.mode is Mode.OFFLINE else "")
    try:
        machines, servers = client.admin.machines(), client.admin.directory_servers()
    except MQError as error:
        return Members(own, remembered, [], error.message)
    servers = [replace(s, version=s.version or FIRST_RELEASE * s.alive) for s in servers]
    names = {machine.guid: machine.name for machine in machines}
    return Members(own, [_as_registered(machine, names) for machine in machines], servers)


def _as_registered(machine: Machine, names: dict[UUID, str]) -> MachineView:
    if machine.connector:
        reason = f"Its messages wait on {names.get(machine.connector, machine.connector)}."
        return MachineView(machine.name, mode="foreign", reason=reason)
    return MachineView(machine.name, _address(machine), machine.via, machine.dials_out)


def _address(machine: Machine | MachineStatus) -> str:
    return "" if machine.dials_out else machine.address


def ask(client: "Client", here: str, view: MachineView) -> None:
    """Fills a view in, as far as its machine answers."""
    if view.mode == "foreign":
        return
    name = "" if view.name == here else view.name
    try:
        status = client.admin.status(machine=name)
        view.address, view.via, view.dials_out = _address(status), status.via, status.dials_out
        view.mode, view.reason = status.mode.value, status.reason
        view.warnings, view.standbys = status.warnings, status.standbys
        view.active_address = status.active_address
        view.waiting, view.dead_letters = status.outgoing, status.dead_letters
        view.missing, view.poison = status.missing, status.poison
        view.version = status.version or FIRST_RELEASE
        view.outgoing = _if_allowed(partial(client.admin.outgoing, machine=name))
        view.queues = client.list_queues(machine=name)  # Last, since it says that all is known.
    except MQError as error:
        view.mode = "away" if away_since(error.message) else view.mode
        view.reason = view.reason or error.message


def _if_allowed(ask: Callable[[], list[T]]) -> list[T]:
    try:
        return ask()
    except AccessDenied:
        return []
