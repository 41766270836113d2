"""A message's properties and system properties, and the rules for them."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, IntEnum, IntFlag
from functools import reduce
from types import MappingProxyType
from typing import Any, TypedDict
from uuid import UUID

from waypost.model import limits, values
from waypost.model.callers import Caller
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import parse_name
from waypost.model.names import LabelName, Name, elements, fans_out, is_read_only
from waypost.model.short_ids import shortened
from waypost.model.status import MessageClass, Status
from waypost.model.values import Duration

TRACE_HEADERS = "traceparent", "tracestate"
"""W3C trace context."""


class Acknowledge(IntFlag):
    """Which acknowledgements a sender wants in its admin queue."""

    NONE = 0
    POS_ARRIVAL = 1
    POS_RECEIVE = 2
    NEG_ARRIVAL = 4
    NEG_RECEIVE = 8
    NACK_REACH_QUEUE = 4
    FULL_REACH_QUEUE = 5
    NACK_RECEIVE = 12
    FULL_RECEIVE = 14

    @classmethod
    def reporting(cls, message_class: MessageClass) -> "Acknowledge":
        """The bit that asks for acknowledgements of this class."""
        negative, at_receipt = message_class & 0x8000, message_class & 0x4000
        return cls((4 if negative else 1) << bool(at_receipt))


class Single(Enum):
    SINGLE = "single"


SINGLE = Single.SINGLE
"""As `transaction=`: a transaction of this one message."""


class Seek(IntEnum):
    """Which message to read, relative to `lookup_id`."""

    CURRENT = 0
    NEXT = 1
    PREVIOUS = 2
    FIRST = 3
    LAST = 4


@dataclass(frozen=True)
class Selector:
    """Which messages a read is for. The default is the head of the queue."""

    lookup_id: int | None = None
    seek: Seek = Seek.CURRENT
    correlation_id: str | None = None
    id: str | None = None

    @classmethod
    def of(
        cls,
        lookup_id: object = None,
        seek: object = None,
        correlation_id: object = None,
        id: object = None,
    ) -> "Selector":
        way = values.argument("seek", values.choice(Seek), seek or Seek.CURRENT)
        if id is not None:
            if lookup_id or way or correlation_id is not None:
                raise invalid("A read by id takes no lookup_id, seek or correlation_id.")
            return cls(id=message_id(*parse_message_id(values.argument("id", values.text, id))))
        if way in (Seek.NEXT, Seek.PREVIOUS) and lookup_id is None:
            raise invalid(f"seek={way.name.lower()} needs a lookup_id to start from.")
        if way in (Seek.FIRST, Seek.LAST) and lookup_id:
            raise invalid(f"seek={way.name.lower()} takes no lookup_id.")
        if correlation_id is not None and (way or lookup_id is not None):
            raise invalid("A read goes by correlation_id or by lookup_id, not by both.")
        return cls(
            None
            if lookup_id is None or way in (Seek.FIRST, Seek.LAST)
            else values.argument("lookup_id", values.integer(0, 2**63 - 1), lookup_id),
            way,
            None
            if correlation_id is None
            else values.argument("correlation_id", values.text, correlation_id),
        )

    @property
    def correlation(self) -> str | None:
        """As it is indexed, so that an id and its short form find each other."""
        return self.correlation_id and shortened(self.correlation_id)

    @property
    def waits(self) -> bool:
        return self.lookup_id is None and self.seek is Seek.CURRENT


class MessageOptions(TypedDict, total=False):
    """The keywords of `send` and `Message`. None stands for the default."""

    label: str | None
    priority: int | None
    correlation_id: str | None
    response_queue: str | None
    admin_queue: str | None
    acknowledge: Acknowledge | int | str | None
    time_to_reach_queue: Duration | None
    time_to_be_received: Duration | None
    delay: Duration | None
    journal: bool | None
    dead_letter: bool | None
    app_specific: int | None
    extension: bytes | None
    headers: Mapping[str, str] | None


@dataclass(frozen=True)
class Properties:
    label: str = ""
    priority: int = 3
    correlation_id: str = ""
    response_queue: str | None = None
    admin_queue: str | None = None
    acknowledge: Acknowledge = Acknowledge.NONE
    time_to_reach_queue: float | None = None
    time_to_be_received: float | None = None
    delay: float = 0
    journal: bool = False
    dead_letter: bool = True
    app_specific: int = 0
    extension: bytes = b""
    headers: Mapping[str, str] = field(default_factory=lambda: MappingProxyType({}))

    @property
    def time_in_transit(self) -> float | None:
        """Both lifetimes run while a message travels, and the shorter one ends it."""
        lifetimes = (self.time_to_reach_queue, self.time_to_be_received)
        return min((each for each in lifetimes if each is not None), default=None)


@dataclass(frozen=True, kw_only=True)
class SystemProperties:
    """The properties that queue managers set, and senders cannot. On the wire: `Stamp`."""

    source_machine: UUID
    destination: str
    sent_time: datetime
    arrived_time: datetime | None = None
    sender: str = ""
    message_class: MessageClass = MessageClass.NORMAL
    reason: str = ""
    transaction_id: str = ""
    sender_groups: tuple[str, ...] = ()
    encrypted: bool = False
    origin: str = ""
    edge: str = ""
    link_offset: int = 0
    first_number_in_transaction: int = 0
    last_number_in_transaction: int = 0

    @property
    def caller(self) -> Caller:
        return Caller(self.sender, self.sender_groups, self.encrypted, self.origin, edge=self.edge)

    def by(self, caller: Caller) -> "SystemProperties":
        return replace(
            self,
            sender=caller.user,
            sender_groups=caller.groups,
            encrypted=caller.encrypted,
            origin=caller.origin,
            edge=caller.edge,
        )


def message_id(machine: UUID | str, number: int) -> str:
    return f"{machine}\\{number}"


def has_id(machine: UUID, number: int, wanted: str) -> bool:
    """`wanted` may be in the short form."""
    return shortened(message_id(machine, number)) == shortened(
        message_id(*parse_message_id(wanted))
    )


def parse_message_id(text: str) -> tuple[UUID, int]:
    machine, _, number = text.strip().replace("/", "\\").partition("\\")
    try:
        return values.guid(machine), values.integer(0, 2**63 - 1)(int(number))
    except ValueError:
        raise invalid(f"{quote(text)} is not a message id, which reads GUID\\number.") from None


def _label(value: object) -> str:
    label = values.text(value)
    if (length := len(label.encode("utf-16-le")) // 2) > limits.MESSAGE_LABEL:
        raise MQError(
            Status.MQ_ERROR_LABEL_TOO_LONG,
            f"The label has {length} UTF-16 units, and the limit is {limits.MESSAGE_LABEL}.",
        )
    return label


def _writable(value: object) -> Name:
    name = parse_name(values.text(value))
    if any(is_read_only(each) for each in elements(name)):
        raise ValueError(f"must be a queue that takes sends, not {quote(name)}")
    return name


def _admin_queue(value: object) -> str:
    if fans_out(name := _writable(value)) or isinstance(name, LabelName):
        raise ValueError(f"must be one queue's path or format name, not {quote(name)}")
    return str(name)


def _acknowledge(value: object) -> Acknowledge:
    if isinstance(value, str):
        value = reduce(operator.or_, map(values.choice(Acknowledge), value.split(",")))
    return Acknowledge(values.integer(0, 15)(value))


def _headers(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"must be a mapping, not {type(value).__name__}")
    if len(value) > limits.HEADERS:
        raise ValueError(f"number {len(value)}, and the limit is {limits.HEADERS}")
    return {values.text(key): values.text(text) for key, text in value.items()}


_CHECKS: dict[str, Callable[[object], object]] = {
    "label": _label,
    "priority": values.integer(0, 7),
    "correlation_id": values.text_up_to(limits.CORRELATION_ID),
    "response_queue": lambda value: str(_writable(value)) if value else None,
    "admin_queue": lambda value: _admin_queue(value) if value else None,
    "acknowledge": _acknowledge,
    "time_to_reach_queue": values.seconds,
    "time_to_be_received": values.seconds,
    "delay": values.seconds,
    "journal": values.flag,
    "dead_letter": values.flag,
    "app_specific": values.integer(0, 0xFFFFFFFF),
    "extension": values.data,
    "headers": _headers,
}


def check_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Gives a message's properties as plain values, leaving out those that are None."""
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _CHECKS:
            if name in SystemProperties.__annotations__ or name in ("id", "lookup_id", "attempts"):
                status, why = Status.MQ_ERROR_PROPERTY_NOTALLOWED, "is set by the queue manager"
            else:
                status, why = Status.MQ_ERROR_ILLEGAL_PROPID, "is not a message property"
            raise MQError(status, f"{quote(name)} {why}.")
        try:
            if value is not None:
                checked[name] = _CHECKS[name](value)
        except (TypeError, ValueError) as error:
            raise MQError(Status.MQ_ERROR_ILLEGAL_PROPERTY_VALUE, f"{name} {error}.") from None
    if checked.get("acknowledge") and not checked.get("admin_queue"):
        raise MQError(
            Status.MQ_ERROR_INSUFFICIENT_PROPERTIES,
            "Acknowledgements need an admin_queue to go to.",
        )
    size = len(checked.get("extension", b""))
    size += sum(len(f"{key}{text}".encode()) for key, text in checked.get("headers", {}).items())
    if size > limits.HEADER_BYTES:
        raise MQError(
            Status.MQ_ERROR_ILLEGAL_PROPERTY_SIZE,
            f"The headers and extension take {size:,} bytes, and the limit is "
            f"{limits.HEADER_BYTES:,}. Put large data in the body.",
        )
    return checked


def nothing_to_read(name: str, selector: Selector, timeout: float | None) -> MQError:
    if selector.waits:
        message = f"No message came from {quote(name)} within {timeout or 0:g} s."
        return MQError(Status.MQ_ERROR_IO_TIMEOUT, message)
    message = f"{quote(name)} has no such message, or a receiver has it locked."
    return MQError(Status.MQ_ERROR_MESSAGE_NOT_FOUND, message)


def body_too_large(size: int) -> MQError:
    return MQError(
        Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
        f"The body has {size:,} bytes, and the limit is {limits.BODY:,}. Send it in parts.",
    )


def check_commit_size(count: int, size: int) -> None:
    if count > limits.COMMIT_COUNT or size > limits.COMMIT_BYTES:
        raise MQError(
            Status.MQ_ERROR_INSUFFICIENT_RESOURCES,
            f"That makes {count:,} messages and {size:,} bytes in one commit, and the limits are "
            f"{limits.COMMIT_COUNT:,} and {limits.COMMIT_BYTES:,}. Commit more often.",
        )
