"""MSMQQueueInfo, MSMQQueue and MSMQMessage: the three COM objects that create one another.

An info opens a queue, a queue reads messages, and a message names its queues as infos. Those
members are all here. What needs none of the others is in the base classes, in `infos.py` and
`messages.py`.
"""

import inspect
import time
from collections.abc import Callable
from typing import Any

from waypost import Message, MQError, Queue, Seek, Status
from waypost.model.errors import invalid
from waypost.msmq import com
from waypost.msmq.com import Field
from waypost.msmq.events import MSMQEvent
from waypost.msmq.infos import QueueInfoBase
from waypost.msmq.messages import MessageBase, name_of
from waypost.msmq.transactions import enlisted

_RECEIVE, _SEND, _PEEK = 1, 2, 0x20
_FIRST = 0
_NOTHING = (Status.MQ_ERROR_IO_TIMEOUT, Status.MQ_ERROR_MESSAGE_NOT_FOUND)
# A read by lookup id never waits, so a cursor at the end of its queue asks again this often.
_POLL = 0.05
# A read for it checks the caller's rights, and takes nothing.
_ID_OF_NO_MESSAGE = 0
_REFUSALS_AT_OPEN = (
    Status.MQ_ERROR_ACCESS_DENIED,
    Status.MQ_ERROR_QUEUE_NOT_FOUND,
    Status.MQ_ERROR_SHARING_VIOLATION,
    Status.MQ_ERROR_UNSUPPORTED_FORMATNAME_OPERATION,
)


class MSMQQueueInfo(QueueInfoBase):
    """A queue's name and properties, from which it is created, changed and opened."""

    def Open(self, Access: object, ShareMode: object) -> "MSMQQueue":
        return MSMQQueue()._open(self, com.number(Access), com.number(ShareMode))


class MSMQMessage(MessageBase):
    """A message to send, or one that was read."""

    ResponseQueueInfo = Field("response_queue", None, name_of, MSMQQueueInfo._from_format_name)
    AdminQueueInfo = Field("admin_queue", None, name_of, MSMQQueueInfo._from_format_name)

    @property
    def DestinationQueueInfo(self) -> MSMQQueueInfo | None:
        return MSMQQueueInfo._from_format_name(self._system_property("destination", None))


Found = MSMQMessage | None


def _seconds(milliseconds: object) -> float | None:
    return None if (given := com.limit(milliseconds)) is None else given / 1000


def _by_id(takes: bool, seek: Seek) -> Callable[..., Found]:
    """One of the ten …ByLookupId methods, whose arguments differ only by what they leave out."""
    names = ["LookupId"] * (seek not in (Seek.FIRST, Seek.LAST)) + ["Transaction"] * takes
    names += ["WantDestinationQueue", "WantBody", "WantConnectorType"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind, default=None) for name in names])

    def method(self: "MSMQQueue", *args: object, **kwargs: object) -> Found:
        given = signature.bind(*args, **kwargs).arguments
        which: Any = {"seek": seek}
        if "LookupId" in names:
            which["lookup_id"] = com.number(given.get("LookupId"))
        return self._read(takes, given.get("Transaction"), given.get("WantBody"), which)

    return method


class MSMQQueue(com.Object):
    """An open queue. A read that finds nothing in time gives None."""

    _queue: Queue | None = None
    _doubt: MQError | None = None
    """Why `Open` could not tell if it may be read, such as that its machine is away."""
    _access = _share = _position = _last_read = 0
    _on_message = False
    """Whether the cursor is on the message at `_position`, or just past it."""

    ReceiveByLookupId = _by_id(True, Seek.CURRENT)
    ReceiveNextByLookupId = _by_id(True, Seek.NEXT)
    ReceivePreviousByLookupId = _by_id(True, Seek.PREVIOUS)
    ReceiveFirstByLookupId = _by_id(True, Seek.FIRST)
    ReceiveLastByLookupId = _by_id(True, Seek.LAST)
    PeekByLookupId = _by_id(False, Seek.CURRENT)
    PeekNextByLookupId = _by_id(False, Seek.NEXT)
    PeekPreviousByLookupId = _by_id(False, Seek.PREVIOUS)
    PeekFirstByLookupId = _by_id(False, Seek.FIRST)
    PeekLastByLookupId = _by_id(False, Seek.LAST)

    @property
    def Access(self) -> int:
        return self._access

    @property
    def ShareMode(self) -> int:
        return self._share

    @property
    def QueueInfo(self) -> MSMQQueueInfo:
        self._with_access(self._access)
        return self._info

    @property
    def IsOpen(self) -> bool:
        return self._queue is not None

    IsOpen2 = IsOpen

    def Close(self) -> None:
        queue, self._queue = self._queue, None
        if queue:
            queue.close()

    def Purge(self) -> None:
        queue = self._with_access(_RECEIVE)
        try:
            queue._purge()
        except MQError as error:
            if not self._share or error.status is not Status.MQ_ERROR_SHARING_VIOLATION:
                raise
            # Release 0.1.0 knows no purge by the one that has the queue open exclusively.
            with queue.consume(0) as messages:
                for _ in messages:
                    pass

    def Receive(
        self,
        Transaction: object = None,
        WantDestinationQueue: object = None,
        WantBody: object = None,
        ReceiveTimeout: object = None,
        WantConnectorType: object = None,
    ) -> Found:
        return self._read(True, Transaction, WantBody, {"timeout": _seconds(ReceiveTimeout)})

    def Peek(
        self,
        WantDestinationQueue: object = None,
        WantBody: object = None,
        ReceiveTimeout: object = None,
        WantConnectorType: object = None,
    ) -> Found:
        return self._read(False, None, WantBody, {"timeout": _seconds(ReceiveTimeout)})

    def Reset(self) -> None:
        self._with_access(_RECEIVE, _PEEK)
        self._position, self._on_message = 0, False

    def ReceiveCurrent(
        self,
        Transaction: object = None,
        WantDestinationQueue: object = None,
        WantBody: object = None,
        ReceiveTimeout: object = None,
        WantConnectorType: object = None,
    ) -> Found:
        return self._at_cursor(True, Transaction, WantBody, ReceiveTimeout)

    def PeekCurrent(
        self,
        WantDestinationQueue: object = None,
        WantBody: object = None,
        ReceiveTimeout: object = None,
        WantConnectorType: object = None,
    ) -> Found:
        return self._at_cursor(False, None, WantBody, ReceiveTimeout)

    def PeekNext(
        self,
        WantDestinationQueue: object = None,
        WantBody: object = None,
        ReceiveTimeout: object = None,
        WantConnectorType: object = None,
    ) -> Found:
        if not self._on_message:
            status = Status.MQ_ERROR_ILLEGAL_CURSOR_ACTION
            raise MQError(status, "The cursor is on no message. Call PeekCurrent first.")
        return self._advance(False, None, WantBody, ReceiveTimeout)

    def EnableNotification(
        self, Event: object, Cursor: object = _FIRST, ReceiveTimeout: object = None
    ) -> None:
        """Has the event fire once, when a message is there or the time has run out."""
        self._with_access(_RECEIVE, _PEEK)
        looks = self.Peek, self.PeekCurrent, self.PeekNext
        cursor = _FIRST if Cursor is None else com.number(Cursor)
        if not isinstance(Event, MSMQEvent) or cursor not in range(len(looks)):
            raise invalid("It takes an MSMQEvent, and MQMSG_FIRST, MQMSG_CURRENT or MQMSG_NEXT.")
        Event._fire_after(lambda: looks[cursor](None, False, ReceiveTimeout), self, cursor)

    def _open(self, info: MSMQQueueInfo, access: int, share: int) -> "MSMQQueue":
        if access not in (_RECEIVE, _SEND, _PEEK) or share not in (0, access != _SEND):
            raise MQError(
                Status.MQ_ERROR_UNSUPPORTED_ACCESS_MODE,
                "A queue is opened to send (2), receive (1) or peek (32), and a sender shares it.",
            )
        self._queue = com.client().open(info._name, exclusive=bool(share))
        self._info, self._access, self._share = info._copy(), access, share
        try:
            self._try_access()
        except MQError as error:
            if error.status in _REFUSALS_AT_OPEN:
                self.Close()
                raise
            self._doubt = error if access != _SEND else None
        return self

    def _try_access(self) -> None:
        assert self._queue
        if self._access == _SEND:
            com.client()._try_sending(self._queue.format_name)
        else:
            self._read(self._access == _RECEIVE, None, None, {"lookup_id": _ID_OF_NO_MESSAGE})

    def _for_sending(self) -> Queue:
        return self._with_access(_SEND)

    def _with_access(self, *modes: int) -> Queue:
        if not self._queue:
            raise MQError(Status.MQ_ERROR_INVALID_HANDLE, "The queue is not open.")
        if self._access not in modes:
            raise MQError(Status.MQ_ERROR_ACCESS_DENIED, "The queue was not opened for that.")
        return self._queue

    def _read(self, takes: bool, transaction: object, body: object, how: dict[str, Any]) -> Found:
        queue = self._with_access(_RECEIVE) if takes else self._with_access(_RECEIVE, _PEEK)
        how = how | {"transaction": enlisted(transaction)} if takes else how
        with_body = body is None or com.flag(body)

        def convert(message: Message) -> MSMQMessage:
            self._last_read = message.lookup_id
            return MSMQMessage._of(message, with_body)

        try:
            return queue._read_as(convert, takes, how)
        except MQError as error:
            if error.status not in _NOTHING:
                raise
            return None

    def _at_cursor(self, takes: bool, transaction: object, body: object, timeout: object) -> Found:
        if not self._on_message:
            return self._advance(takes, transaction, body, timeout)
        if not (found := self._read(takes, transaction, body, {"lookup_id": self._position})):
            status = Status.MQ_ERROR_MESSAGE_ALREADY_RECEIVED
            raise MQError(status, "The message at the cursor has gone. Call PeekNext.")
        self._on_message = not takes
        return found

    def _advance(self, takes: bool, transaction: object, body: object, timeout: object) -> Found:
        following = {"lookup_id": self._position, "seek": Seek.NEXT}
        wait, start = _seconds(timeout), time.monotonic()
        while not (found := self._read(takes, transaction, body, following)):
            if wait is not None and time.monotonic() - start >= wait:
                return None
            time.sleep(_POLL)
        self._position, self._on_message = self._last_read, not takes
        return found
