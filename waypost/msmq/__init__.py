"""MSMQ's COM objects and `MQCreateQueue`, for programs that were written against them.

Use this in place of `win32com.client`, or run a script unchanged with `python -m waypost.msmq`. It
talks to `$WAYPOST_SERVER`. MSMQ's constants are
attributes of this module, and of `constants`.
"""

import sys
from types import SimpleNamespace
from typing import Any

from waypost import MQError
from waypost.msmq import com
from waypost.msmq.create import CreateResult, MQCreateQueue
from waypost.msmq.events import MSMQEvent
from waypost.msmq.management import MSMQApplication, MSMQManagement
from waypost.msmq.messages import MSMQDestination
from waypost.msmq.numbers import CONSTANTS
from waypost.msmq.objects import MSMQMessage, MSMQQueue, MSMQQueueInfo
from waypost.msmq.query import MSMQQuery, MSMQQueueInfos
from waypost.msmq.transactions import MSMQTransaction, MSMQTransactionDispenser

constants = SimpleNamespace(**CONSTANTS)
client = sys.modules[__name__]
"""So that `from waypost import msmq as win32com` leaves `win32com.client.Dispatch` working."""

_CLASSES = {
    f"msmq.{kind.__name__.lower()}": kind
    for kind in (
        MSMQApplication,
        MSMQDestination,
        MSMQManagement,
        MSMQMessage,
        MSMQQuery,
        MSMQQueue,
        MSMQQueueInfo,
        MSMQQueueInfos,
        MSMQTransactionDispenser,
    )
}


def Dispatch(dispatch: str) -> Any:
    """Makes the object with this ProgID, such as `MSMQ.MSMQQueueInfo`."""
    if not (kind := _CLASSES.get(str(dispatch).strip().lower().removesuffix(".1"))):
        raise com.unsupported(str(dispatch))
    return kind()


DispatchEx = Dispatch
gencache = dynamic = SimpleNamespace(Dispatch=Dispatch, EnsureDispatch=Dispatch)


def __getattr__(name: str) -> int:
    if name not in CONSTANTS:
        raise com.unsupported(f"win32com.client.{name}")
    return CONSTANTS[name]


__all__ = [
    "CreateResult",
    "Dispatch",
    "DispatchEx",
    "MQCreateQueue",
    "MQError",
    "MSMQApplication",
    "MSMQDestination",
    "MSMQEvent",
    "MSMQManagement",
    "MSMQMessage",
    "MSMQQuery",
    "MSMQQueue",
    "MSMQQueueInfo",
    "MSMQQueueInfos",
    "MSMQTransaction",
    "MSMQTransactionDispenser",
    "client",
    "constants",
    "dynamic",
    "gencache",
]
__all__ += list(CONSTANTS)
