"""A queue's name and properties, in COM's terms."""

from copy import copy
from datetime import datetime
from typing import Any, Self

from waypost import MQError, QueueInfo, Status, parse_name
from waypost.model import values
from waypost.model.queues import PROPERTIES
from waypost.msmq import com
from waypost.msmq.com import Field

_NO_GUID = com.braced(values.NULL_GUID)

# These are fixed when a queue is created, or are unknown to COM.
_NOT_UPDATED = (
    "transactional",
    "world_readable",
    "security",
    "max_attempts",
    "ack_timeout",
    "retry_delay",
)


class Named(com.Object):
    """Whichever of PathName and FormatName was set last says which queue is meant."""

    _path = _format = ""

    @property
    def PathName(self) -> str:
        return self._path

    @PathName.setter
    def PathName(self, value: object) -> None:
        self._path, self._format = com.text(value), ""

    @property
    def FormatName(self) -> str:
        if self._path and not self._format:
            self._format = com.client().open(self._path).format_name
        return self._format

    @FormatName.setter
    def FormatName(self, value: object) -> None:
        self._path, self._format = "", com.text(value)

    @property
    def _name(self) -> str:
        if not (self._format or self._path):
            status = Status.MQ_ERROR_INSUFFICIENT_PROPERTIES
            raise MQError(status, "Set PathName or FormatName first.")
        return self._format or self._path


class QueueInfoBase(Named):
    """All of MSMQQueueInfo except `Open`, which `objects.py` adds."""

    Label = Field("label", "", com.text, str)
    ServiceTypeGuid = Field("service_type", _NO_GUID, com.text, com.braced)
    Journal = Field("journal", 0, com.number, int)
    Quota = Field("quota_kib", -1, com.limit, int)
    JournalQuota = Field("journal_quota_kib", -1, com.limit, int)
    BasePriority = Field("base_priority", 0, com.number, int)
    Authenticate = Field("authenticate", 0, com.number, int)
    PrivLevel = Field("privacy_level", 1, com.number, int)
    MulticastAddress = Field("multicast_address", "", com.text, str)

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._info: QueueInfo | None = None

    @classmethod
    def _of(cls, info: QueueInfo) -> Self:
        (made := cls())._load(info)
        return made

    @classmethod
    def _from_format_name(cls, format_name: str | None) -> Self | None:
        (made := cls()).FormatName = format_name
        return made if format_name else None

    @property
    def QueueGuid(self) -> str:
        return com.braced(self._read().guid or _NO_GUID)

    @property
    def IsTransactional(self) -> bool:
        return self._read().transactional

    @property
    def IsWorldReadable(self) -> bool:
        return self._read().world_readable

    IsTransactional2, IsWorldReadable2 = IsTransactional, IsWorldReadable

    @property
    def CreateTime(self) -> datetime:
        return com.local(self._read().create_time)

    @property
    def ModifyTime(self) -> datetime:
        return com.local(self._read().modify_time)

    @property
    def PathNameDNS(self) -> str:
        info = self._read()
        machines = {each.guid: each.address for each in com.client().admin.machines()}
        return values.host_of(machines.get(info.machine, "")) + "\\" + info.path.partition("\\")[2]

    def Create(self, IsTransactional: object = False, IsWorldReadable: object = False) -> None:
        # A direct name holds a path, so a queue can be created from that too.
        name: Any = parse_name(self._format) if self._format and not self._path else None
        info = com.client().create_queue(
            str(name.path()) if hasattr(name, "path") else self._path,
            transactional=com.flag(IsTransactional),
            world_readable=com.flag(IsWorldReadable),
            **self._values,
        )
        self._load(info, self._path)

    def Delete(self) -> None:
        com.client().delete_queue(self._name)
        self._info, self._format = None, "" if self._path else self._format

    def Refresh(self) -> None:
        self._load(com.client().get_queue(self._name))

    def Update(self) -> None:
        """Writes only what was changed, which leaves alone what others changed meanwhile."""
        old = vars(self._info) if self._is_read() else {}
        changes = {k: v for k, v in self._values.items() if k not in old or old[k] != v}
        self._load(com.client().update_queue(self._name, **changes), self._path)

    def _copy(self) -> Self:
        (made := copy(self))._values = dict(self._values)
        return made

    def _is_read(self) -> bool:
        return self._info is not None and self._info.format_name == self._format

    def _read(self) -> QueueInfo:
        return self._info if self._info and self._is_read() else com.client().get_queue(self._name)

    def _load(self, info: QueueInfo, path: str = "") -> None:
        self._info, self._path, self._format = info, path or info.path, info.format_name
        self._values = {
            name: getattr(info, name) for name in PROPERTIES if name not in _NOT_UPDATED
        }
