"""The parts of pywin32's modules that MSMQ's scripts use.

Where pywin32 is installed, its modules stay, and whatever is not MSMQ's still goes to them.
"""

import os
import sys
import time
from collections.abc import Callable
from ctypes import c_int32
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from waypost import MQError, msmq
from waypost.msmq.dispatch import Dispatched, Time, com_error, outward
from waypost.msmq.events import PUMP, MSMQEvent
from waypost.msmq.numbers import CONSTANTS

_TYPE_LIBRARY = "D7D6E071-DCCD-11D0-AA4B-0060970DEBAE"
_INVALID_CLASS = -2147221005
_SECONDS_BETWEEN_PUMPS = 0.01


class _Constants:
    """COM has them as signed 32-bit numbers."""

    def __init__(self, others: object) -> None:
        self._others = others

    def __getattr__(self, name: str) -> Any:
        if name not in CONSTANTS:
            return getattr(self._others, name)
        return c_int32(CONSTANTS[name]).value


def install() -> None:
    types = _module("pywintypes", com_error=com_error, datetime=Time, TimeType=Time, IID=str)
    Dispatched.error = types.com_error
    _module("win32com")
    client = _module("win32com.client")
    gencache, dynamic = _module("win32com.client.gencache"), _module("win32com.client.dynamic")
    client.constants = _Constants(getattr(client, "constants", None))
    for module, name, ours in (
        (client, "Dispatch", _dispatch),
        (client, "DispatchEx", _dispatch),
        (client, "CastTo", _dispatch),
        (client, "DispatchWithEvents", _dispatch_with_events),
        (client, "WithEvents", _with_events),
        (dynamic, "Dispatch", _dispatch),
        (gencache, "EnsureDispatch", _dispatch),
        (gencache, "EnsureModule", lambda *_, **__: client),
    ):
        setattr(module, name, partial(_for_msmq, ours, getattr(module, name, _no_such_class)))
    _install_pump(types.com_error)
    _module(
        "win32api",
        GetComputerName=lambda: os.environ["COMPUTERNAME"],
        Sleep=lambda milliseconds: time.sleep(milliseconds / 1000),
        PostQuitMessage=lambda code=0: PUMP.due.put(None),
    )


def _install_pump(error: type[Exception]) -> None:
    pythoncom = _module(
        "pythoncom",
        com_error=error,
        **dict.fromkeys(["Empty", "Missing", "ArgNotFound"], object()),
        **dict.fromkeys(["CoInitialize", "CoInitializeEx", "CoUninitialize"], lambda *_: None),
        COINIT_MULTITHREADED=0,
        COINIT_APARTMENTTHREADED=2,
    )
    Dispatched.left_out = pythoncom.Empty, pythoncom.Missing, pythoncom.ArgNotFound
    theirs = getattr(pythoncom, "PumpWaitingMessages", None)

    def pump_waiting(*args: object) -> int:
        return int(PUMP.run(wait=False) or bool(theirs and theirs(*args)))

    def pump() -> None:
        while not (pump_waiting() if theirs else PUMP.run(wait=True)):
            time.sleep(_SECONDS_BETWEEN_PUMPS)

    pythoncom.PumpWaitingMessages, pythoncom.PumpMessages = pump_waiting, pump


def _module(name: str, **members: object) -> Any:
    """pywin32's own, or else a new one with these members."""
    try:
        return import_module(name)
    except ImportError:
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(members, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
        return module


def _for_msmq(
    ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    what = args[0] if args else next(iter(kwargs.values()))
    text = what.strip().upper() if isinstance(what, str) else ""
    if isinstance(what, Dispatched) or text.startswith("MSMQ.") or _TYPE_LIBRARY in text:
        return ours(*args, **kwargs)
    return theirs(*args, **kwargs)


def _no_such_class(what: object = None, *_: object, **__: object) -> Any:
    why = f"Invalid class string: {what}. Waypost has only MSMQ's objects."
    raise Dispatched.error(_INVALID_CLASS, why, None, None)


def _dispatch(dispatch: Any, *_: object, **__: object) -> Any:
    if isinstance(dispatch, Dispatched):
        return dispatch
    if dispatch.strip().lower().removesuffix(".1") == "msmq.msmqevent":
        return Dispatched(MSMQEvent())
    try:
        return Dispatched(msmq.Dispatch(dispatch))
    except MQError as error:
        raise Dispatched.error(_INVALID_CLASS, error.message, None, None) from None


def _with_events(disp: Any, user_event_class: type) -> Any:
    """Gives the handler, whose `OnArrived` and `OnArrivedError` are called."""
    if not isinstance(event := disp._oleobj_, MSMQEvent):
        raise TypeError("This COM object does not support events.")

    def listener(name: str, *args: object) -> None:
        if method := getattr(handler, f"On{name}", None):
            method(*map(outward, args))

    def close(_: object) -> None:
        event._listeners.remove(listener)

    members = {"_oleobj_": event, "close": close}
    handler = type("COMEventClass", (user_event_class,), members)()
    event._listeners.append(listener)
    return handler


def _dispatch_with_events(clsid: Any, user_event_class: type) -> Any:
    """An MSMQEvent has no members of its own, so its handler can stand for it."""
    return _with_events(_dispatch(clsid), user_event_class)
