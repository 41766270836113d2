"""Validators, each of which turns a caller's input into one normalised value.

Each raises TypeError or ValueError with a phrase that completes a sentence starting with the
value's name.
"""

import ipaddress
import re
import time
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import TypeVar
from uuid import UUID

from waypost.model import limits
from waypost.model.errors import invalid, quote

T = TypeVar("T")
E = TypeVar("E", bound=Enum)
Duration = float | timedelta

NULL_GUID = UUID(int=0)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_HEX = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_GUID = re.compile(rf"{_HEX}|\{{{_HEX}\}}", re.IGNORECASE | re.ASCII)
DEFAULT_PORT, DIRECTORY_PORT = 7801, 7802
_HOST_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?")


def argument(name: str, check: Callable[[object], T], value: object) -> T:
    """Runs a check on a call's argument, and refuses a bad one."""
    try:
        return check(value)
    except (TypeError, ValueError) as error:
        raise invalid(f"{name} {error}.") from None


def fold(text: str) -> str:
    """The form in which names and labels compare: no case, one Unicode spelling."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    return value


def text_up_to(limit: int) -> Callable[[object], str]:
    def check(value: object) -> str:
        if (length := len(unicodedata.normalize("NFC", text(value)))) > limit:
            raise ValueError(f"has {length} characters, and the limit is {limit}")
        return text(value)

    return check


def data(value: object) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return text(value).encode()
    raise TypeError(f"must be bytes or text, not {type(value).__name__}")


def flag(value: object) -> bool:
    if not isinstance(value, int):
        raise TypeError(f"must be true or false, not {quote(value)}")
    if value not in (0, 1):
        raise ValueError(f"must be true or false, not {quote(value)}")
    return bool(value)


def integer(low: int, high: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"must be a whole number, not {quote(value)}")
        if not low <= value <= high:
            raise ValueError(f"must be from {low} to {high}, not {quote(value)}")
        return int(value)

    return check


def choice(kind: type[E]) -> Callable[[object], E]:
    """Takes a member, its number, or its name in any case."""

    def check(value: object) -> E:
        try:
            if isinstance(value, str):
                return kind[value.strip().upper().replace("-", "_")]
            return kind(value)
        except (KeyError, ValueError):
            names = ", ".join(name.lower().replace("_", "-") for name in kind.__members__)
            raise ValueError(f"must be one of {names}, not {quote(value)}") from None

    return check


def guid(value: object) -> UUID:
    if isinstance(value, UUID):
        return value
    if not _GUID.fullmatch(spelling := text(value).strip()):
        raise ValueError(f"must be a GUID (8-4-4-4-12 hex digits), not {quote(value)}")
    return UUID(spelling)


def seconds(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"must be seconds or a timedelta, not {quote(value)}")
    if not 0 <= value <= limits.DURATION:
        raise ValueError(f"must be from 0 to {limits.DURATION} seconds, not {quote(value)}")
    return float(value)


def moment(value: object) -> datetime:
    if not isinstance(value, datetime):
        raise TypeError(f"must be a datetime, not {quote(value)}")
    if value.utcoffset() is None:
        raise ValueError("has no time zone; use .astimezone() for local time")
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise ValueError("is out of range") from None


def multicast_address(value: object) -> str:
    """`a.b.c.d:port`, or empty for none."""
    if not (spelling := text(value).strip()):
        return ""
    host, _, port = spelling.partition(":")
    try:
        if ipaddress.IPv4Address(host).is_multicast and port.isdigit() and 0 < int(port) < 65536:
            return f"{host}:{int(port)}"
    except ValueError:
        pass
    raise ValueError(
        f"must be an address from 224.0.0.0 to 239.255.255.255 with a port, such as "
        f"234.1.1.1:8001, not {quote(value)}"
    )


def address(value: object, default_port: int = DEFAULT_PORT) -> str:
    """`HOST:PORT`, with an IPv6 host in brackets."""
    match = _HOST_PORT.fullmatch(text(value).strip())
    if not match or int(match[2] or 0) > 65535:
        raise ValueError(f"must be HOST:PORT, such as 127.0.0.1:{default_port}, not {quote(value)}")
    return f"{match[1]}:{int(match[2] or default_port)}"


def host_of(address: str) -> str:
    return address.rpartition(":")[0]


def host_and_port(address: str) -> tuple[str, int]:
    """As sockets take them: an IPv6 host has no brackets."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def now() -> int:
    """The wall clock, in the microseconds that stored times use."""
    return time.time_ns() // 1000


def to_micros(when: datetime) -> int:
    return (when - _EPOCH) // timedelta(microseconds=1)


def from_micros(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)
