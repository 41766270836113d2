"""Queue names as frozen values. `str()` is the canonical spelling; they compare without case."""

from dataclasses import dataclass, replace
from functools import cached_property
from uuid import UUID

from waypost.model.values import fold

HERE = "."
JOURNAL = "JOURNAL"
DEADLETTER = "DEADLETTER"
DEADXACT = "DEADXACT"
POISON = "poison"
CONNECTOR = "connector$"
"""The name prefix of the private queue that holds a foreign machine's messages."""
SYSTEM_PATHS = {JOURNAL: "Journal$", DEADLETTER: "DeadLetter$", DEADXACT: "XactDeadLetter$"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Name:
    """A path name or a format name."""

    suffix: str = ""
    """`JOURNAL`, `DEADLETTER`, `DEADXACT`, a subqueue's name, or empty for the queue itself."""

    @cached_property
    def key(self) -> str:
        return fold(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Name) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return self._spell()

    def _spell(self) -> str:
        return f"{self._stem()};{self.suffix}" if self.suffix else self._stem()

    def _stem(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class PathName(Name):
    """`machine\\queue` or `machine\\private$\\queue`; with no queue, a machine's system queue."""

    machine: str
    queue: str
    private: bool = False

    @property
    def local_part(self) -> str:
        return f"private$\\{self.queue}" if self.private else self.queue

    def _spell(self) -> str:
        if not self.queue:
            return f"{self.machine}\\{SYSTEM_PATHS[self.suffix]}"
        if self.suffix == JOURNAL:
            return f"{self._stem()}\\Journal$"
        return super()._spell()

    def _stem(self) -> str:
        return f"{self.machine}\\{self.local_part}"

    def direct(self) -> "DirectName":
        return DirectName("OS", self.machine, None, self.queue, self.private, suffix=self.suffix)


@dataclass(frozen=True, eq=False)
class LabelName(Name):
    """`Label:text`: the one public queue with this label."""

    label: str

    def _stem(self) -> str:
        return f"Label:{self.label}"


class FormatName(Name):
    """A name that says where a queue is, or how to find it."""


@dataclass(frozen=True, eq=False)
class PublicName(FormatName):
    guid: UUID

    def _stem(self) -> str:
        return f"PUBLIC={self.guid}"


@dataclass(frozen=True, eq=False)
class PrivateName(FormatName):
    machine: UUID
    number: int

    def _stem(self) -> str:
        return f"PRIVATE={self.machine}\\{self.number:08x}"


@dataclass(frozen=True, eq=False)
class DirectName(FormatName):
    """`DIRECT=protocol:host\\queue`; with no queue, a machine's system queue."""

    protocol: str
    host: str
    port: int | None
    queue: str
    private: bool = False

    @property
    def is_http(self) -> bool:
        return self.protocol.startswith("HTTP")

    def path(self) -> PathName:
        return PathName(self.host, self.queue, self.private, suffix=self.suffix)

    def _stem(self) -> str:
        host = self.host if self.port is None else f"{self.host}:{self.port}"
        if self.is_http:
            return f"DIRECT={self.protocol}://{host}/msmq/{'private$/' * self.private}{self.queue}"
        return f"DIRECT={self.protocol}:{host}\\{self.path().local_part or 'SYSTEM$'}"


@dataclass(frozen=True, eq=False)
class MachineName(FormatName):
    """A machine's journal or one of its dead-letter queues."""

    machine: UUID

    def _stem(self) -> str:
        return f"MACHINE={self.machine}"


@dataclass(frozen=True, eq=False)
class ConnectorName(FormatName):
    guid: UUID

    def _stem(self) -> str:
        return f"CONNECTOR={self.guid}"


@dataclass(frozen=True, eq=False)
class ListName(FormatName):
    """A distribution list or an alias."""

    guid: UUID
    domain: str = ""

    def _stem(self) -> str:
        return f"DL={self.guid}@{self.domain}" if self.domain else f"DL={self.guid}"


@dataclass(frozen=True, eq=False)
class MulticastName(FormatName):
    address: str

    def _stem(self) -> str:
        return f"MULTICAST={self.address}"


@dataclass(frozen=True, eq=False)
class MultipleName(FormatName):
    elements: tuple[Name, ...]

    def _stem(self) -> str:
        return ",".join(map(str, self.elements))


def elements(name: Name) -> tuple[Name, ...]:
    return name.elements if isinstance(name, MultipleName) else (name,)


def is_read_only(name: Name) -> bool:
    """Whether only a queue manager puts messages there."""
    return bool(name.suffix) or isinstance(name, ConnectorName)


def fans_out(name: Name) -> bool:
    return isinstance(name, ListName | MulticastName | MultipleName)


def as_seen_from(name: Name, machine: str) -> Name:
    """Spells a name so that it means the same on any machine, with no directory."""
    match name:
        case MultipleName():
            return MultipleName(tuple(as_seen_from(each, machine) for each in name.elements))
        case PathName():
            return as_seen_from(name.direct(), machine)
        case DirectName(host="."):
            return replace(name, host=machine)
    return name
