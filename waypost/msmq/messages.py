"""A message's body and properties in COM's terms, and MSMQDestination."""

import json
from ctypes import c_int32
from datetime import datetime
from typing import Any, Self
from uuid import UUID

from waypost import Message, MQError, Queue, Status
from waypost.model.errors import invalid
from waypost.model.messages import MessageOptions
from waypost.msmq import com, ids
from waypost.msmq.com import Field
from waypost.msmq.infos import Named
from waypost.msmq.transactions import enlisted

# This header records the body's type, so that it is received as text or a number again.
_TYPE, _TEXT, _JSON = "content-type", "text/plain; charset=utf-8", "application/x-msmq-number"
BODY_TYPE = "msmq-body-type"
"""MSMQ's own number for it, in this header, comes from .NET and from `python -m waypost.msmq`."""
_LONG_LIVED = (-2, 0xFFFFFFFE)


class MSMQDestination(Named):
    """One queue or several, to send to. It opens itself when first used."""

    _queue: Queue | None = None

    @property
    def IsOpen(self) -> bool:
        return self._queue is not None

    def Open(self) -> None:
        self._queue = com.client().open(self._name)
        self._opened = self._name

    def Close(self) -> None:
        self._queue = None

    def _for_sending(self) -> Queue:
        if not self._queue or self._opened != self._name:
            self.Open()
        assert self._queue
        return self._queue


def _destination(format_name: str | None) -> MSMQDestination | None:
    (made := MSMQDestination()).FormatName = format_name
    return made if format_name else None


def name_of(value: object) -> str | None:
    if value is not None and not isinstance(value, Named):
        raise invalid("A queue is given as an MSMQQueueInfo or an MSMQDestination.")
    return None if value is None else value._name


def _lifetime(value: object) -> int | None:
    return None if com.number(value) in _LONG_LIVED else com.limit(value)


def _unsigned(value: object) -> int:
    """COM's Long is signed, and holds the same 32 bits."""
    return number + 2**32 if -(2**31) <= (number := com.number(value)) < 0 else number


def _delivery(value: object) -> int:
    """Every message is on disk, which serves for express delivery too."""
    if com.number(value) not in (0, 1):
        raise MQError(Status.MQ_ERROR_ILLEGAL_PROPERTY_VALUE, "Delivery is 0 or 1.")
    return com.number(value)


def _none_of(what: str) -> Field[int]:
    """A setting that may only be off."""

    def check(value: object) -> None:
        if com.flag(value):
            raise com.unsupported(what)

    return Field(what, 0, check, int)


class MessageBase(com.Object):
    """All of MSMQMessage except its MSMQQueueInfo properties, which `objects.py` adds."""

    Label = Field("label", "", com.text, str)
    Priority = Field("priority", 3, com.number, int)
    AppSpecific = Field("app_specific", 0, _unsigned, lambda value: c_int32(value).value)
    Ack = Field("acknowledge", 0, com.number, int)
    Extension = Field("extension", b"", lambda value: value, bytes)
    CorrelationId = Field("correlation_id", ids.NONE, ids.to_text, ids.to_bytes)
    MaxTimeToReachQueue = Field("time_to_reach_queue", -1, _lifetime, int)
    MaxTimeToReceive = Field("time_to_be_received", -1, _lifetime, int)
    ResponseDestination = Field("response_queue", None, name_of, _destination)
    Delivery = Field("delivery", 1, _delivery, int)
    SenderIdType = Field("sender_id_type", 1, com.number, int)
    PrivLevel = _none_of("encrypting single messages; use TLS")
    AuthLevel = _none_of("signing single messages; use a client certificate")
    Trace = _none_of("tracing")

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._body, self._id = b"", ""
        self._received: Message | None = None

    @classmethod
    def _of(cls, message: Message, want_body: bool) -> Self:
        made = cls()
        made._values = {name: getattr(message, name) for name in MessageOptions.__annotations__}
        made._values["delay"] = None
        made._body, made._id, made._received = message.body, message.id, message
        if not want_body:
            made.Body = None
        return made

    @property
    def Body(self) -> Any:
        kind = self._values.get("headers", {}).get(_TYPE, "")
        if kind == _JSON:
            return json.loads(self._body)
        return self._body.decode(errors="replace") if kind == _TEXT else self._body

    @Body.setter
    def Body(self, value: Any) -> None:
        old = self._values.get("headers", {})
        headers = {k: v for k, v in old.items() if k not in (_TYPE, BODY_TYPE)}
        if isinstance(value, str):
            self._body, headers[_TYPE] = Message(value).body, _TEXT
        elif isinstance(value, int | float):
            self._body, headers[_TYPE] = json.dumps(value).encode(), _JSON
        else:
            try:
                self._body = b"" if value is None else bytes(value)
            except (TypeError, ValueError):
                raise com.unsupported(f"a body of type {type(value).__name__}") from None
        self._values["headers"] = headers

    @property
    def BodyLength(self) -> int:
        return len(self._body)

    @property
    def Journal(self) -> int:
        return int(self._values.get("dead_letter", True) + 2 * self._values.get("journal", False))

    @Journal.setter
    def Journal(self, value: object) -> None:
        if (flags := com.number(value)) not in range(4):
            raise MQError(Status.MQ_ERROR_ILLEGAL_PROPERTY_VALUE, "Journal is from 0 to 3.")
        self._values |= {"dead_letter": bool(flags & 1), "journal": bool(flags & 2)}

    @property
    def Id(self) -> bytes:
        return ids.to_bytes(self._id)

    @property
    def LookupId(self) -> str:
        """Text, as in COM, whose numbers are too short for it."""
        return str(self._system_property("lookup_id", 0))

    @property
    def MsgClass(self) -> int:
        return int(self._system_property("message_class", 0))

    Class = MsgClass

    @property
    def SentTime(self) -> datetime | None:
        return com.local(self._received.sent_time) if self._received else None

    @property
    def ArrivedTime(self) -> datetime | None:
        return com.local(self._received.arrived_time) if self._received else None

    @property
    def SourceMachineGuid(self) -> str:
        return com.braced(self._system_property("source_machine", UUID(int=0)))

    @property
    def Destination(self) -> MSMQDestination | None:
        return _destination(self._system_property("destination", None))

    @property
    def IsAuthenticated(self) -> bool:
        return bool(self._system_property("sender", ""))

    IsAuthenticated2 = IsAuthenticated

    @property
    def SenderId(self) -> bytes:
        """The sender's name in UTF-8, since Waypost has no SIDs."""
        return str(self._system_property("sender", "")).encode()

    @property
    def IsFirstInTransaction(self) -> bool:
        return self._is_at("first_number_in_transaction")

    @property
    def IsLastInTransaction(self) -> bool:
        return self._is_at("last_number_in_transaction")

    IsFirstInTransaction2, IsLastInTransaction2 = IsFirstInTransaction, IsLastInTransaction

    @property
    def TransactionId(self) -> bytes:
        guid = self._system_property("transaction_id", "")
        return UUID(guid).bytes_le + bytes(4) if guid else ids.NONE

    def Send(self, DestinationQueue: Any, Transaction: object = None) -> None:
        if not hasattr(DestinationQueue, "_for_sending"):
            raise invalid("A message is sent to an open MSMQQueue or to an MSMQDestination.")
        options = {k: v for k, v in self._values.items() if k in MessageOptions.__annotations__}
        queue: Queue = DestinationQueue._for_sending()
        self._id = queue.send(self._body, transaction=enlisted(Transaction), **options)

    def _is_at(self, end: str) -> bool:
        return bool(self._received and self._received._is_at(end))

    def _system_property(self, name: str, default: Any) -> Any:
        return getattr(self._received, name, default)
