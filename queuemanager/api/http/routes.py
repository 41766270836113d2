"""Each route's gRPC method, and how JSON becomes its request and its answer becomes JSON."""

import base64
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from queuemanager.api.leases import DEFAULT_PAGE, VERDICTS
from waypost.model import limits, values
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import parse_name
from waypost.model.messages import Selector, check_commit_size
from waypost.model.query import Query
from waypost.model.queues import QueueInfo, check_properties, path_to_create
from waypost.model.status import Status
from waypost.operations.plain import plain
from waypost.v1 import admin_pb2, queues_pb2
from waypost.v1 import messaging_pb2 as pb
from waypost.wire.codec import decode, encode, present
from waypost.wire.messages import pack_options, unpack_properties, unpack_system

_MOST_VALUES = 500_000
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_HIDDEN = {"sender_groups", "encrypted", "edge", "link_offset"}


class Given(NamedTuple):
    query: dict[str, Any]
    body: bytes
    key: str

    def json(self) -> dict[str, Any]:
        try:
            text = self.body.decode(json.detect_encoding(self.body))
            # Each value takes time and memory out of all proportion to its few bytes.
            if (
                len(text) > _MOST_VALUES
                and _values_in(text) > _MOST_VALUES
                and _values_in(_STRING.sub("", text, 2 * _MOST_VALUES)) > _MOST_VALUES
            ):
                raise invalid(f"The body has over {_MOST_VALUES:,} JSON values. Commit more often.")
            return _object("The body", orjson.loads(text))
        except ValueError as error:
            raise invalid(f"The body is not JSON: {quote(error)}.") from None


class Route(NamedTuple):
    method: str
    request: Callable[[Given], Any]
    answer: Any
    reply: Callable[..., object]
    """Takes the query and the answer. If that comes in pages: those that were read."""
    status: int = 200
    largest: int = 0
    """How long its body may be."""
    pages: float = 0
    """If its answer comes in pages: how many to read."""


def _values_in(text: str) -> int:
    return sum(map(text.count, ",[{"))


def _object(what: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(f"{what} must be a JSON object.")
    return value


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("must be a list")
    return value


def _base64(value: object) -> bytes:
    try:
        return base64.b64decode(values.text(value), validate=True)
    except ValueError:
        raise ValueError("must be base64. For text, use `text`") from None


def _checked(given: Mapping[str, Any], **checks: Callable[[object], Any]) -> dict[str, Any]:
    present = (name for name in checks if given.get(name) is not None)
    return {name: values.argument(name, checks[name], given[name]) for name in present}


def _properties(given: dict[str, Any]) -> bytes:
    return pack_options(given | _checked(given, extension=_base64)) if given else b""


def _send(given: Given) -> pb.SendRequest:
    options = dict(given.query)
    request = pb.SendRequest(
        **_checked(options, name=values.text, transaction=values.flag),
        body=given.body,
        request_id=given.key,
    )
    options.pop("name"), options.pop("transaction", None)
    request.properties.MergeFromString(_properties(options))
    return request


def _commit(given: Given) -> pb.CommitRequest:
    def tokens(value: object) -> list[str]:
        return list(map(values.text, _list(value)))

    checks: dict[str, Callable[[object], Any]] = dict.fromkeys(VERDICTS, tokens)
    checks |= {"duration": values.seconds, "delay": values.seconds}
    checks |= dict.fromkeys(("transaction", "ids_reserved", "dry_run"), values.flag)
    fields = given.json()
    for name in fields.keys() - {"send", *checks}:
        raise invalid(f"{quote(name)} is not one of a commit's: send, {', '.join(checks)}.")
    request = pb.CommitRequest(**_checked(fields, **checks), request_id=given.key)
    check_commit_size(len(sends := _checked(fields, send=_list).get("send", ())), 0)
    for at, each in enumerate(sends):
        try:
            _add_message(request, _object("It", each))
        except MQError as error:
            raise MQError(error.status, f"send[{at}]: {error.message}") from None
    return request


def _add_message(request: pb.CommitRequest, given: dict[str, Any]) -> None:
    name, text, body = given.pop("name", None), given.pop("text", None), given.pop("body", None)
    if name is None:
        raise invalid("It needs the `name` of a queue.")
    if body is not None:
        body = values.argument("body", _base64, body)
    if text is not None:
        text = values.argument("text", values.text, text).encode()
        if body not in (None, text):
            raise invalid("It has both `text` and `body`, and they differ.")
    message = request.send.add(name=values.argument("name", values.text, name), body=body or text)
    if given:
        message.properties.MergeFromString(_properties(given))


def _choice(query: Mapping[str, Any]) -> dict[str, Any]:
    selector = Selector.of(*map(query.get, ("lookup_id", "seek", "correlation_id", "id")))
    count = values.integer(1, limits.BATCH_COUNT)
    return vars(selector) | _checked(query, name=values.text, timeout=values.seconds, count=count)


def _lease(given: Given) -> pb.LeaseRequest:
    if given.body and given.json():
        raise invalid("A lease's options go in the query, as in ?count=5&duration=60.")
    own = _checked(given.query, duration=values.seconds, handle=values.text, cancel=values.flag)
    return pb.LeaseRequest(**_choice(given.query), **own, request_id=given.key)


def _peek(given: Given) -> pb.PeekRequest:
    if "page" not in (query := given.query):
        return pb.PeekRequest(**_choice(query))
    if not query["page"].isdecimal() or len(query["page"]) > 19:
        raise _not_a_page()
    return pb.PeekRequest(**_choice(query | {"lookup_id": int(query["page"]), "seek": "next"}))


def _not_a_page() -> MQError:
    return invalid("`page` must be the `next` of the reply before.")


@lru_cache(maxsize=256)
def _shared_fields(properties: bytes, stamp: bytes) -> dict[str, Any]:
    fields = vars(unpack_properties(properties)) | vars(unpack_system(stamp))
    return {name: plain(value) for name, value in fields.items() if name not in _HIDDEN}


def _messages(_: object, answer: pb.LeaseResponse | pb.PeekResponse) -> dict[str, Any]:
    messages = []
    for each in answer.messages:
        body = each.body
        try:
            text = body.decode()
        except UnicodeDecodeError:
            text = None
        fields = {
            "body": base64.b64encode(body).decode(),
            "text": text,
            "id": each.id,
            "lookup_id": each.lookup_id,
            "attempts": each.attempts,
            **_shared_fields(each.properties.SerializeToString(), each.stamp.SerializeToString()),
        }
        for end in ("first", "last"):
            number = fields.pop(f"{end}_number_in_transaction")
            fields[f"{end}_in_transaction"] = each.id.endswith(f"\\{number}")
        messages.append(fields | {"lease": each.lease} if each.lease else fields)
    return {"messages": messages}


def _leased(query: object, answer: pb.LeaseResponse) -> dict[str, Any]:
    return _messages(query, answer) | present(answer, ["ack_timeout"])


def _page_of_messages(query: dict[str, Any], answer: pb.PeekResponse) -> dict[str, Any]:
    count = query.get("count", DEFAULT_PAGE)
    is_full = len(answer.messages) == count or answer.ByteSize() >= limits.BATCH_BYTES
    goes_on = is_full and query.keys().isdisjoint(["lookup_id", "seek", "correlation_id", "id"])
    return _messages(query, answer) | (
        {"next": str(answer.messages[-1].lookup_id)} if goes_on else {}
    )


def _create(given: Given) -> queues_pb2.CreateQueueRequest:
    fields = given.json()
    own = _checked(fields, path=values.text, exist_ok=values.flag)
    own["path"] = str(path_to_create(own.get("path")))
    rest = {name: value for name, value in fields.items() if name not in ("path", "exist_ok")}
    properties = check_properties(rest, creating=True)
    return encode(properties | own, queues_pb2.CreateQueueRequest, request_id=given.key)


def _name(given: Given) -> str:
    return str(parse_name(given.query["name"]))


def _update(given: Given) -> queues_pb2.UpdateQueueRequest:
    changes = check_properties(given.json(), creating=False)
    return encode(
        changes | _checked(given.query, if_version=values.integer(0, 2**64 - 1)),
        queues_pb2.UpdateQueueRequest,
        name=_name(given),
        reset=[name for name, value in changes.items() if value is None],
        request_id=given.key,
    )


def _get(given: Given) -> queues_pb2.GetQueueRequest:
    return queues_pb2.GetQueueRequest(name=_name(given), **_checked(given.query, fresh=values.flag))


def _delete(given: Given) -> queues_pb2.DeleteQueueRequest:
    return queues_pb2.DeleteQueueRequest(name=_name(given), request_id=given.key)


def _queue(_: object, answer: Any) -> object:
    warnings = {name: Status(each) for name, each in getattr(answer, "warnings", {}).items()}
    return plain(replace(decode(answer.queue, QueueInfo), warnings=warnings))


def _lookup(given: Given) -> queues_pb2.LookupQueuesRequest:
    def time(value: object) -> datetime:
        return datetime.fromisoformat(str(value))

    criteria = {name: value for name, value in given.query.items() if name != "page"}
    query = Query.of(criteria | _checked(criteria, create_time=time, modify_time=time))
    request = encode(query.criteria(), queues_pb2.LookupQueuesRequest)
    if "page" in given.query:
        try:
            pin, request.after = given.query["page"].split("_")
            request.pin = int(pin)
        except ValueError:
            raise _not_a_page() from None
    return request


def _page_of_queues(_: object, page: Any = None, following: Any = None) -> object:
    more = {"next": f"{page.pin}_{page.queues[-1].guid}"} if following else {}
    return {"queues": [plain(decode(q, QueueInfo)) for q in page.queues] if page else [], **more}


def _all_queues(_: object, *pages: Any) -> object:
    return {"queues": [plain(decode(q, QueueInfo)) for page in pages for q in page.queues]}


def _direct(method: str, **checks: Callable[[object], Any]) -> Route:
    """For a method whose request has the query's names, and whose answer has only plain fields."""
    service, _, name = method.partition("/")
    module = pb if service == "MessageService" else queues_pb2
    kind, answer = getattr(module, f"{name}Request"), getattr(module, f"{name}Response")

    def request(given: Given) -> Any:
        key = {"request_id": given.key} if hasattr(kind(), "request_id") else {}
        return kind(**_checked(given.query, **checks), **key)

    fields = answer.DESCRIPTOR.fields_by_name
    return Route(method, request, answer, lambda _, a: {each: getattr(a, each) for each in fields})


# Base64 makes a commit a third larger, and each message has its name and properties besides.
_LARGEST_COMMIT, _LARGEST_QUEUE = 64 * limits.MIB, limits.MIB
ROUTES = {
    ("POST", "/v1/messages"): Route(
        "MessageService/Send", _send, pb.SendResponse, lambda _, a: {"id": a.id}, 201, limits.BODY
    ),
    ("POST", "/v1/leases"): Route(
        "MessageService/Lease", _lease, pb.LeaseResponse, _leased, largest=limits.KIB
    ),
    ("POST", "/v1/commits"): Route(
        "MessageService/Commit",
        _commit,
        pb.CommitResponse,
        lambda _, answer: {"ids": answer.ids[:]},
        largest=_LARGEST_COMMIT,
    ),
    ("GET", "/v1/messages"): Route(
        "MessageService/Peek", _peek, pb.PeekResponse, _page_of_messages
    ),
    ("DELETE", "/v1/messages"): _direct(
        "MessageService/PurgeMessages", name=values.text, handle=values.text
    ),
    ("GET", "/v1/messages/count"): _direct("MessageService/CountMessages", name=values.text),
    ("POST", "/v1/ids"): _direct("MessageService/ReserveIds", commit=values.text),
    ("PUT", "/v1/exclusion"): _direct(
        "MessageService/ExcludeReceivers",
        name=values.text,
        handle=values.text,
        duration=values.seconds,
    ),
    ("GET", "/v1/name"): _direct("QueueService/ResolveName", name=values.text),
    ("GET", "/v1/machine"): Route(
        "AdminService/GetStatus",
        lambda given: admin_pb2.GetStatusRequest(**_checked(given.query, machine=values.text)),
        admin_pb2.GetStatusResponse,
        lambda _, answer: {"name": answer.status.name, "guid": answer.status.guid},
    ),
    ("GET", "/v1/machine/queues"): Route(
        "QueueService/ListQueues",
        lambda given: queues_pb2.ListQueuesRequest(**_checked(given.query, machine=values.text)),
        queues_pb2.ListQueuesResponse,
        _all_queues,
        pages=math.inf,
    ),
    ("POST", "/v1/queues"): Route(
        "QueueService/CreateQueue",
        _create,
        queues_pb2.CreateQueueResponse,
        _queue,
        201,
        _LARGEST_QUEUE,
    ),
    ("GET", "/v1/queues"): Route(
        "QueueService/LookupQueues",
        _lookup,
        queues_pb2.LookupQueuesResponse,
        _page_of_queues,
        pages=2,
    ),
    ("GET", "/v1/queue"): Route("QueueService/GetQueue", _get, queues_pb2.GetQueueResponse, _queue),
    ("PATCH", "/v1/queue"): Route(
        "QueueService/UpdateQueue",
        _update,
        queues_pb2.UpdateQueueResponse,
        _queue,
        largest=_LARGEST_QUEUE,
    ),
    ("DELETE", "/v1/queue"): Route(
        "QueueService/DeleteQueue", _delete, queues_pb2.DeleteQueueResponse, lambda *_: None, 204
    ),
}
