"""One HTTP connection: its guards, and how a request's call is made and answered."""

import asyncio
import json
import socket
from http import HTTPStatus
from typing import Any

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from queuemanager.api.http import description, websocket
from queuemanager.api.http.routes import ROUTES, Given, Route
from queuemanager.engine.identity import Identity
from waypost.model import limits, values
from waypost.model.callers import denied
from waypost.model.errors import MQError, invalid, quote
from waypost.model.status import Status
from waypost.serving.calls import Call, Dispatcher
from waypost.serving.server import Endpoint
from waypost.web import SERVER_OPTIONS, is_for_loopback, is_from_another_site
from waypost.wire.credentials import AS_USER
from waypost.wire.errors import to_status
from waypost.wire.websocket import PATH as SESSION_PATH

_SECONDS_OF_SILENCE = 10
# A name and a message's headers go in the query, where a byte can take three.
_LONGEST_LINE = 512 * limits.KIB
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_PROBLEM = "application/problem+json"
_BY_GRPC_CODE = {
    "INVALID_ARGUMENT": 400,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "FAILED_PRECONDITION": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
}


class _Refused(MQError):
    """A refusal whose HTTP status says more than its code."""

    def __new__(cls, *_: object, **__: object) -> "_Refused":
        return Exception.__new__(cls)

    def __init__(self, http_status: int, error: MQError, **headers: str) -> None:
        super().__init__(error.status, error.message)
        self.http_status, self.headers = http_status, headers


class _HasEnough(ConnectionError):
    """Ends a stream of pages."""


class Connection:
    def __init__(self, me: Identity, endpoint: Endpoint, dispatcher: Dispatcher, peer: str) -> None:
        self._me, self._endpoint, self._dispatcher, self._peer = me, endpoint, dispatcher, peer
        self._too_slow: asyncio.TimerHandle | None = None

    async def begin(self, connection: socket.socket) -> None:
        sizes: dict[str, Any] = {"max_line_size": _LONGEST_LINE, "max_field_size": 16 * limits.KIB}
        server, loop = (
            web.Server(self._answer, **SERVER_OPTIONS, **sizes),
            asyncio.get_running_loop(),
        )

        def give_up() -> None:
            """aiohttp would wait for ever for the rest of a first request's headers."""
            if not transport.is_closing():
                body = json.dumps(_problem(408, _too_slow()))
                head = f"Content-Type: {_PROBLEM}\r\nContent-Length: {len(body)}"
                transport.write(f"HTTP/1.1 408 Request Timeout\r\n{head}\r\n\r\n{body}".encode())
                transport.close()

        self._too_slow = loop.call_later(_SECONDS_OF_SILENCE, give_up)
        transport, _ = await loop.connect_accepted_socket(server, connection)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._too_slow:
            self._too_slow.cancel()
        try:
            self._require_no_other_site(request)
            if (request.method, request.path) == ("GET", description.PATH):
                return _json(200, description.DOCUMENT)
            if (request.method, request.path) == ("GET", SESSION_PATH):
                metadata = _metadata(request)
                return await websocket.serve(request, self._dispatcher, self._peer, metadata)
            if not (route := ROUTES.get((request.method, request.path))):
                raise _no_route(request)
            return await self._call(request, route)
        except MQError as error:
            return _refusal(request, error)

    async def _call(self, request: web.BaseRequest, route: Route) -> web.Response:
        metadata = _metadata(request)
        key = values.argument("The key", values.text, request.headers.get("Idempotency-Key", ""))
        if not key and "Idempotency-Key" in request.headers:
            raise invalid("The Idempotency-Key is empty.")
        query = description.parameters(
            request.method, request.path, request.rel_url.raw_query_string
        )
        handler = self._dispatcher.handler(f"/waypost.v1.{route.method}", metadata)
        assert handler
        answers: list[Any] = []
        replies: list[web.Response] = []

        async def behaviour(_: object, call: Call) -> Any:
            """The body is read only once its caller has been admitted."""
            given = Given(query, await _body(request, route.largest), key)
            return await handler.behaviour(route.request(given), call)

        async def send(packed: bytes) -> None:
            answer = route.answer.FromString(packed)
            if not route.pages:
                # Until it has gone, it counts as unread.
                replies.append(response := _json(route.status, route.reply(query, answer)))
                await response.prepare(request)
                await response.write_eof()
            elif answer.queues:
                answers.append(answer)
                if len(answers) == route.pages:
                    raise _HasEnough

        lazy = handler._replace(behaviour=behaviour)
        failure = await self._dispatcher.serve(lazy, self._peer, metadata, b"", send)
        if replies:
            return replies[0]
        if isinstance(failure, MQError):
            raise failure
        if failure and not isinstance(failure, _HasEnough):
            raise MQError(Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE, str(failure))
        return _json(route.status, route.reply(query, *answers))

    def _require_no_other_site(self, request: web.BaseRequest) -> None:
        endpoint = self._endpoint
        if is_from_another_site(request, "https" if endpoint.credentials else "http"):
            raise denied("A page from another site may not call this daemon.")
        names = self._me.name.lower(), values.host_of(endpoint.advertise).lower()
        is_guarded = not endpoint.credentials and values.is_loopback(
            values.host_of(endpoint.listen)
        )
        if is_guarded and not is_for_loopback(request, names):
            raise denied(f"This daemon is not {quote(request.host)}. Call it as localhost.")


def _metadata(request: web.BaseRequest) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if "Authorization" in request.headers:
        metadata["authorization"] = request.headers["Authorization"]
    if "Waypost-As" in request.headers:
        metadata[AS_USER] = request.headers["Waypost-As"].encode(errors="replace")
    return metadata


async def _body(request: web.BaseRequest, largest: int) -> bytes:
    too_large = MQError(
        Status.MQ_ERROR_INSUFFICIENT_RESOURCES, f"This call's body has at most {largest:,} bytes."
    )
    if (request.content_length or 0) > largest:
        raise _Refused(413, too_large)
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise _Refused(415, invalid("Send the body with no Content-Encoding."))
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    loop, parts, size = asyncio.get_running_loop(), [], 0
    began = loop.time()
    try:
        while not request.content.at_eof():
            on_time = min(loop.time(), began + size / limits.SLOWEST_BYTES_PER_SECOND)
            async with asyncio.timeout_at(on_time + _SECONDS_OF_SILENCE):
                parts.append(await request.content.readany())
            if (size := size + len(parts[-1])) > largest:
                raise _Refused(413, too_large)
    except TimeoutError:
        raise _too_slow() from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise invalid("The request's body is malformed.") from None
    return b"".join(parts)


def _too_slow() -> _Refused:
    why = (
        f"A request's headers must come within {_SECONDS_OF_SILENCE} s, and its body at "
        f"{limits.SLOWEST_BYTES_PER_SECOND:,} bytes a second with no such pause. Nothing was done."
    )
    return _Refused(408, MQError(Status.MQ_ERROR_IO_TIMEOUT, why))


def _no_route(request: web.BaseRequest) -> _Refused:
    methods = ", ".join(
        method for method, path in [*ROUTES, ("GET", description.PATH)] if path == request.path
    )
    why = f"There is no {quote(f'{request.method} {request.path}')}."
    why += f" That path takes {methods}." if methods else f" See {description.PATH}."
    error = MQError(Status.MQ_ERROR_UNSUPPORTED_OPERATION, why)
    return _Refused(405, error, Allow=methods) if methods else _Refused(404, error)


def _http_status(error: MQError) -> int:
    if error.status in (Status.MQ_ERROR_MESSAGE_STORAGE_FAILED, Status.MQ_ERROR_DS_IS_FULL):
        return 507
    return _BY_GRPC_CODE.get(to_status(error)[0].name, 503)


def _problem(status: int, error: MQError) -> dict[str, object]:
    problem = {"title": HTTPStatus(status).phrase, "status": status, "code": error.status.name}
    problem |= {
        "number": error.status - 2**32,
        "detail": error.message,
        "in_doubt": bool(error.in_doubt),
    }
    if error.property_statuses:
        problem["properties"] = {key: each.name for key, each in error.property_statuses.items()}
    return problem


def _refusal(request: web.BaseRequest, error: MQError) -> web.Response:
    status = error.http_status if isinstance(error, _Refused) else _http_status(error)
    response = _json(status, _problem(status, error), _PROBLEM)
    response.headers.update(getattr(error, "headers", {}))
    if not request.content.is_eof():
        response.force_close()
    return response


def _json(status: int, value: object, kind: str = "application/json") -> web.Response:
    if value is None:
        return web.Response(status=status, headers=_HEADERS)
    body = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    return web.Response(status=status, body=body, content_type=kind, headers=_HEADERS)
