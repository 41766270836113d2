"""Refusals on the wire: the nearest gRPC code, and an ErrorInfo that names the status."""

from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from waypost.model.errors import MQError, printable
from waypost.model.status import Status

DETAILS = "grpc-status-details-bin"
# Results of `cause` that callers compare against.
LATE = "no answer in time"
REFUSED = "connection refused"
OTHER_SERVER = "another kind of server listens there"
CLOSED = "the connection was closed, for a reason that is not known"
HIDDEN_BY_A_WRITE = "Internal error from Core"
"""What gRPC puts in place of a call's status, if a write meets the call just as it ends."""

NOT_IN_THE_FIRST_RELEASE = frozenset(
    ["Commit", "Compact", "ExcludeReceivers", "ForgetMissing", "InspectQueue", "InviteMachine",
     "Lease", "ListRevocations", "MendMessages", "Peek", "RemoveServer", "ResendMissing",
     "ReserveIds", "RevokeCertificates", "ScanMessages"]
)  # fmt: skip
"""Of the calls that clients make."""

_PROPERTY = "property."
_IN_DOUBT = "in_doubt"
# gRPC drops a call whose trailers pass 8 KiB. The message is in them twice, once percent-encoded.
_MESSAGE_BYTES = 1500

_Code = grpc.StatusCode
_CODES = {
    Status.MQ_ERROR: _Code.INTERNAL,
    Status.MQ_ERROR_QUEUE_NOT_FOUND: _Code.NOT_FOUND,
    Status.MQ_ERROR_QUEUE_DELETED: _Code.NOT_FOUND,
    Status.MQ_ERROR_QUEUE_NOT_ACTIVE: _Code.NOT_FOUND,
    Status.MQ_ERROR_MACHINE_NOT_FOUND: _Code.NOT_FOUND,
    Status.MQ_ERROR_MESSAGE_NOT_FOUND: _Code.NOT_FOUND,
    Status.MQ_ERROR_INVALID_OWNER: _Code.NOT_FOUND,
    Status.MQ_ERROR_QUEUE_EXISTS: _Code.ALREADY_EXISTS,
    Status.MQ_ERROR_MACHINE_EXISTS: _Code.ALREADY_EXISTS,
    Status.MQ_ERROR_NO_DS: _Code.UNAVAILABLE,
    Status.MQ_ERROR_DS_ERROR: _Code.UNAVAILABLE,
    Status.MQ_ERROR_SERVICE_NOT_AVAILABLE: _Code.UNAVAILABLE,
    Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE: _Code.UNAVAILABLE,
    Status.MQ_ERROR_IO_TIMEOUT: _Code.DEADLINE_EXCEEDED,
    Status.MQ_ERROR_ACCESS_DENIED: _Code.PERMISSION_DENIED,
    Status.MQ_ERROR_INSUFFICIENT_RESOURCES: _Code.RESOURCE_EXHAUSTED,
    Status.MQ_ERROR_MESSAGE_STORAGE_FAILED: _Code.RESOURCE_EXHAUSTED,
    Status.MQ_ERROR_DS_IS_FULL: _Code.RESOURCE_EXHAUSTED,
    Status.MQ_ERROR_WRITE_NOT_ALLOWED: _Code.FAILED_PRECONDITION,
    Status.MQ_ERROR_SHARING_VIOLATION: _Code.FAILED_PRECONDITION,
    Status.MQ_ERROR_TRANSACTION_USAGE: _Code.FAILED_PRECONDITION,
    Status.MQ_ERROR_UNSUPPORTED_OPERATION: _Code.FAILED_PRECONDITION,
    Status.MQ_ERROR_ILLEGAL_OPERATION: _Code.FAILED_PRECONDITION,
    Status.MQ_ERROR_TRANSACTION_SEQUENCE: _Code.ABORTED,
    Status.MQ_ERROR_STALE_HANDLE: _Code.ABORTED,
    Status.MQ_ERROR_OPERATION_CANCELLED: _Code.CANCELLED,
}
# What gRPC itself reports when the other end is not there, went away, or did not answer.
_LOST = {_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED, _Code.UNKNOWN, _Code.INTERNAL}


def to_status(error: MQError) -> tuple[grpc.StatusCode, str, bytes]:
    """Gives a refusal's code, its text, and the value of its details trailer."""
    code = _CODES.get(error.status, _Code.INVALID_ARGUMENT)
    message = error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    metadata = {_PROPERTY + name: each.name for name, each in error.property_statuses.items()}
    metadata |= {_IN_DOUBT: "true"} if error.in_doubt else {}
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(
            reason=error.status.name,
            domain="waypost",
            metadata={"code": f"0x{error.status:08X}", **metadata},
        )
    )
    return code, message, status.SerializeToString()


def refusal_in(error: BaseException) -> MQError | None:
    """The refusal that the other end sent, or None if the call was lost on the way."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return None
    packed = (error.trailing_metadata() or grpc.aio.Metadata()).get(DETAILS)
    info = error_details_pb2.ErrorInfo()
    if packed and _unpack(packed, info):
        statuses = {
            key.removeprefix(_PROPERTY): Status.__members__.get(value, Status.MQ_ERROR)
            for key, value in info.metadata.items()
            if key.startswith(_PROPERTY)
        }
        status = Status.__members__.get(info.reason, Status.MQ_ERROR)
        refusal = MQError(status, (error.details() or "")[:_MESSAGE_BYTES], statuses)
        refusal.in_doubt = int(_IN_DOUBT in info.metadata)
        return refusal
    if error.code() is _Code.RESOURCE_EXHAUSTED:
        return MQError(Status.MQ_ERROR_INSUFFICIENT_RESOURCES, cause(error))
    if error.code() in _LOST or error.code() is _Code.UNIMPLEMENTED:
        return None
    return MQError(Status.MQ_ERROR, cause(error))


def _unpack(details: Any, info: error_details_pb2.ErrorInfo) -> bool:
    try:
        return any(each.Unpack(info) for each in status_pb2.Status.FromString(details).details)
    except DecodeError:
        return False


def cause(error: BaseException) -> str:
    """Why a call was lost, in a few words."""
    if not isinstance(error, grpc.aio.AioRpcError) or error.code() is _Code.DEADLINE_EXCEEDED:
        return LATE if not str(error) or "Rpc" in repr(error) else str(error)
    if error.code() is _Code.UNIMPLEMENTED:
        return OTHER_SERVER
    details = error.details() or error.code().name
    is_closed = any(
        sign in details for sign in ("Socket closed", "Connection reset", "Broken pipe")
    )
    if "handshake" in details.lower() and is_closed:
        return "TLS failed, as the connection was closed; check that it is up, and uses TLS"
    if "handshake" in details.lower() or "verif" in details.lower():
        advice = "check that it uses TLS, and the CA and its certificate's hosts"
        return f"TLS failed; {advice}: {printable(details.rpartition('last error: ')[2][:300])}"
    if is_closed:
        return CLOSED
    if details == HIDDEN_BY_A_WRITE:
        return CLOSED
    return REFUSED if "Connection refused" in details else printable(details[:300])


def is_too_new(request: object, error: BaseException) -> bool:
    """Whether a call failed because the other end runs a release that lacks it."""
    call = type(request).__name__.removesuffix("Request")
    return call in NOT_IN_THE_FIRST_RELEASE and cause(error) == OTHER_SERVER


def never_sent(error: BaseException) -> bool:
    """Whether a lost call is sure not to have arrived, because no connection was made."""
    details = error.details() or "" if isinstance(error, grpc.aio.AioRpcError) else ""
    return details.startswith(("failed to connect to all addresses", "errors resolving", "DNS "))
