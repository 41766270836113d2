"""A message, as it is sent and as it is received."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Generic, Protocol, TypeVar, Unpack, cast
from uuid import UUID

from waypost.model import limits, values
from waypost.model.errors import MQError
from waypost.model.messages import Acknowledge, MessageOptions, body_too_large, message_id
from waypost.model.status import MessageClass, Status
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.messages import pack_options, unpack_options, unpack_properties, unpack_system

T = TypeVar("T")
Body = bytes | bytearray | memoryview | str
Outbound = tuple[bytes, bytes]
"""A body and its serialised properties."""


class LockHolder(Protocol):
    """The consumer or transaction that holds a received message's lock."""

    def _settle(self, settlement: pb.Settlement) -> Any: ...


class _SenderProperty(Generic[T]):
    """A property that the sender gave, decoded when it is first wanted."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, message: "Message | None", owner: type) -> T:
        return cast(T, self if message is None else self._of(message))

    def _of(self, message: "Message") -> object:
        return getattr(unpack_properties(message._packed), self._name)


class _SystemProperty(_SenderProperty[T]):
    """A property set by a queue manager. It is None until the message has been received."""

    def _of(self, message: "Message") -> object:
        return getattr(unpack_system(message._system), self._name) if message._system else None


class Message:
    """A body and its properties, which are read-only. A `str` body is sent as UTF-8."""

    __slots__ = (
        "_holder",
        "_number",
        "_packed",
        "_settled",
        "_system",
        "attempts",
        "body",
        "lookup_id",
    )

    label = _SenderProperty[str]()
    priority = _SenderProperty[int]()
    correlation_id = _SenderProperty[str]()
    response_queue = _SenderProperty[str | None]()
    admin_queue = _SenderProperty[str | None]()
    acknowledge = _SenderProperty[Acknowledge]()
    time_to_reach_queue = _SenderProperty[float | None]()
    time_to_be_received = _SenderProperty[float | None]()
    delay = _SenderProperty[float]()
    journal = _SenderProperty[bool]()
    dead_letter = _SenderProperty[bool]()
    app_specific = _SenderProperty[int]()
    extension = _SenderProperty[bytes]()
    headers = _SenderProperty[Mapping[str, str]]()

    destination = _SystemProperty[str]()
    """The format name that this copy was sent to."""
    source_machine = _SystemProperty[UUID]()
    sender = _SystemProperty[str]()
    sent_time = _SystemProperty[datetime]()
    arrived_time = _SystemProperty[datetime]()
    message_class = _SystemProperty[MessageClass]()
    reason = _SystemProperty[str]()
    """Why it is a dead letter or a negative acknowledgement."""
    transaction_id = _SystemProperty[str]()

    body: bytes
    lookup_id: int
    attempts: int
    """How many times it has been delivered, this time included."""
    _packed: bytes
    _system: bytes
    _number: int
    _holder: LockHolder | None
    _settled: bool

    def __init__(self, body: Body = b"", **options: Unpack[MessageOptions]) -> None:
        self.body = body if type(body) is bytes else values.argument("A body", values.data, body)
        self._packed = pack_options(options) if options else b""
        self._system, self._holder = b"", None
        self.lookup_id = self.attempts = 0

    @property
    def text(self) -> str:
        """The body, read as UTF-8."""
        return self.body.decode()

    @property
    def id(self) -> str:
        """`machineGUID\\number`, or empty until the message has been received."""
        return message_id(self.source_machine, self._number) if self._system else ""

    def ack(self) -> Any:
        """Removes it from its queue now. With `waypost.aio`, await this to know that it is done."""
        return self._settle(pb.VERDICT_ACK)

    def release(self, delay: values.Duration = 0) -> Any:
        """Requeues it for redelivery: in its old position, or after a delay at the tail."""
        return self._settle(
            pb.VERDICT_RELEASE, delay=values.argument("delay", values.seconds, delay)
        )

    def reject(self) -> Any:
        """Makes it a dead letter."""
        return self._settle(pb.VERDICT_REJECT)

    def extend(self, duration: values.Duration = 0) -> Any:
        """Asks to keep it for so long from now. Default: its queue's `ack_timeout`, once more."""
        return self._settle(
            pb.VERDICT_EXTEND, duration=values.argument("duration", values.seconds, duration)
        )

    def __repr__(self) -> str:
        known = f", id={self.id!r}" if self._system else ""
        return f"Message({len(self.body)} bytes, label={self.label!r}{known})"

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        state = {name: getattr(self, name, None) for name in self.__slots__}
        return None, state | {"_holder": None}

    def _is_at(self, end: str) -> bool:
        """`end` is `first_number_in_transaction` or `last_number_in_transaction`."""
        return bool(self._number == getattr(unpack_system(self._system), end))

    def _settle(
        self, verdict: "pb.Verdict.ValueType", delay: float = 0, duration: float = 0
    ) -> Any:
        if not self._holder or self._settled:
            raise MQError(
                Status.MQ_ERROR_TRANSACTION_USAGE,
                "Only a message from consume() or from a transaction can be settled, and only "
                "once: before the loop moves on, or the transaction ends.",
            )
        self._settled = verdict != pb.VERDICT_EXTEND
        return self._holder._settle(
            pb.Settlement(
                verdict=verdict, lookup_ids=[self.lookup_id], delay=delay, duration=duration
            )
        )


def outbound(item: Message | Body, options: Mapping[str, object] = {}) -> Outbound:
    """The body and the serialised properties to send. Options override a message's own."""
    if type(item) is bytes and not options:
        body, packed = item, b""
    elif not isinstance(item, Message):
        body, packed = values.argument("A body", values.data, item), pack_options(options)
    else:
        body, packed = item.body, item._packed
        if item._system and packed and item.delay:
            options = {"delay": None, **options}  # Its delay has passed already.
        if options:
            packed = pack_options({**unpack_options(packed), **options})
    if len(body) > limits.BODY:
        raise body_too_large(len(body))
    return body, packed


def received(batch: pb.Batch, holder: LockHolder | None = None) -> list[Message]:
    messages, new = [], object.__new__
    for row in zip(
        batch.bodies[:],
        batch.properties[:],
        batch.stamps[:],
        batch.numbers[:],
        batch.lookup_ids[:],
        batch.attempts[:],
        strict=True,
    ):
        m = new(Message)
        m.body, m._packed, m._system, m._number, m.lookup_id, m.attempts = row
        m._holder, m._settled = holder, False
        messages.append(m)
    return messages
