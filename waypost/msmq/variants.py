"""A message's body as COM and .NET type it. ActiveXMessageFormatter.cs has the same table."""

import struct
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal

from waypost.msmq.com import DAY_ZERO

CURRENCY, DATE, TEXT, BOOLEAN, BYTES = 6, 7, 8, 11, 0x2011
_ASCII, _WIDE_TEXT = 30, 31
_NUMBERS = {
    2: "<h",
    3: "<i",
    4: "<f",
    5: "<d",
    16: "<b",
    17: "<B",
    18: "<H",
    19: "<I",
    20: "<q",
    21: "<Q",
}


def pack(value: object) -> tuple[int, bytes]:
    """For a value that is neither text nor bytes."""
    if isinstance(value, bool):
        return BOOLEAN, struct.pack("<h", -value)
    if isinstance(value, datetime):
        local = value.astimezone().replace(tzinfo=None)
        return DATE, struct.pack("<d", (local - DAY_ZERO) / timedelta(days=1))
    if isinstance(value, Decimal):
        return CURRENCY, struct.pack("<q", round(value * 10_000))
    for kind in (3, 20, 21) if isinstance(value, int) else ():
        with suppress(struct.error):
            return kind, struct.pack(_NUMBERS[kind], value)
    return 5, struct.pack("<d", value)


def unpack(kind: int, body: bytes) -> object:
    """A body that does not fit its type stays bytes."""
    with suppress(struct.error, ValueError, OverflowError):
        if kind in (TEXT, _WIDE_TEXT, _ASCII):
            return body.decode("latin-1" if kind == _ASCII else "utf-16-le", "surrogatepass")
        if kind == BOOLEAN:
            return any(body)
        if kind == DATE:
            return (DAY_ZERO + timedelta(days=struct.unpack("<d", body)[0])).astimezone()
        if kind == CURRENCY:
            return Decimal(struct.unpack("<q", body)[0]) / 10_000
        if kind in _NUMBERS:
            return struct.unpack(_NUMBERS[kind], body)[0]
    return body
