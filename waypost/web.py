"""What the project's HTTP servers share. Importing aiohttp is slow, so this is imported late."""

import logging
from collections.abc import Collection
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from waypost.model.values import is_loopback


def _is_a_bug(record: logging.LogRecord) -> bool:
    """aiohttp also logs a traceback for each malformed request."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_log = logging.getLogger("waypost.http")
_log.addFilter(_is_a_bug)

SERVER_OPTIONS: dict[str, Any] = {
    "logger": _log,
    "access_log": None,
    "handler_cancellation": True,
    "auto_decompress": False,
    "keepalive_timeout": 30,
}


def is_from_another_site(request: web.BaseRequest, scheme: str = "http") -> bool:
    own = f"{scheme}://{request.host}".lower()
    return (
        request.headers.get("Origin", own).lower() != own
        or request.headers.get("Sec-Fetch-Site") == "cross-site"
    )


def is_for_loopback(request: web.BaseRequest, other_names: Collection[str] = ()) -> bool:
    """Any other Host means DNS rebinding. Any port will do, since a tunnel may change it."""
    given = request.headers.get("Host", "localhost").lower()
    host = given[1:].partition("]")[0] if given.startswith("[") else given.partition(":")[0]
    return is_loopback(host) or host.removesuffix(".") in ("localhost", *other_names)
