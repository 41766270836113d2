"""The serialised properties and system properties that travel with message bodies.

Neighbouring messages mostly share both, so each is decoded once and remembered.
"""

from collections.abc import Mapping
from functools import lru_cache

from google.protobuf.message import DecodeError
from google.protobuf.timestamp_pb2 import Timestamp

from waypost.model import limits
from waypost.model.errors import MQError, invalid
from waypost.model.messages import Properties, Selector, SystemProperties, check_options
from waypost.model.status import Status
from waypost.model.values import to_micros
from waypost.v1 import messaging_pb2 as pb
from waypost.v1.status_pb2 import MqError
from waypost.wire.codec import decode, present

_DEFAULTS = vars(Properties())


def pack_options(options: Mapping[str, object]) -> bytes:
    """Checks a sender's keywords, and serialises those that differ from the defaults."""
    changed = {k: v for k, v in check_options(options).items() if v != _DEFAULTS[k]}
    return pb.MessageProperties(**changed).SerializeToString(deterministic=True)


def unpack_options(packed: bytes) -> dict[str, object]:
    try:
        return present(pb.MessageProperties.FromString(packed))
    except DecodeError:
        raise invalid("A message's properties are not a serialised MessageProperties.") from None


@lru_cache(maxsize=128)
def unpack_properties(packed: bytes) -> Properties:
    """Checks them too, since they may come from any client."""
    if len(packed) > 2 * limits.HEADER_BYTES:
        raise MQError(Status.MQ_ERROR_ILLEGAL_PROPERTY_SIZE, "The properties are too large.")
    return Properties(**check_options(unpack_options(packed)))


@lru_cache(maxsize=128)
def amended(packed: bytes, **changes: object) -> tuple[bytes, Properties]:
    """Serialised properties with some changed, and what they then say."""
    packed = pack_options(unpack_options(packed) | changes)
    return packed, unpack_properties(packed)


def pack_system(system: SystemProperties, arrived: int | None = None) -> bytes:
    """`arrived` is in microseconds. Every commit needs this, so it does without `encode`."""
    return pb.Stamp(
        source_machine=str(system.source_machine),
        destination=system.destination,
        sent_time=_timestamp(to_micros(system.sent_time)),
        arrived_time=None if arrived is None else _timestamp(arrived),
        sender=system.sender,
        message_class=system.message_class,
        reason=system.reason,
        transaction_id=system.transaction_id,
        sender_groups=system.sender_groups,
        encrypted=system.encrypted,
        origin=system.origin,
        edge=system.edge,
        link_offset=system.link_offset,
        first_number_in_transaction=system.first_number_in_transaction,
        last_number_in_transaction=system.last_number_in_transaction,
    ).SerializeToString()


def _timestamp(micros: int) -> Timestamp:
    return Timestamp(seconds=micros // 10**6, nanos=micros % 10**6 * 1000)


@lru_cache(maxsize=128)
def unpack_system(packed: bytes) -> SystemProperties:
    try:
        return decode(pb.Stamp.FromString(packed), SystemProperties)
    except DecodeError:
        raise invalid("A message's system properties are not a serialised Stamp.") from None


def selector_of(request: pb.ReceiveRequest) -> Selector:
    return Selector.of(
        request.lookup_id if request.HasField("lookup_id") else None,
        request.seek,
        request.correlation_id if request.HasField("correlation_id") else None,
        request.id if request.HasField("id") else None,
    )


def pack_refusal(error: MQError) -> pb.Refusal:
    signed = MqError.ValueType(error.status - 2**32)
    return pb.Refusal(status=error.status, message=error.message, code=signed)


def unpack_refusal(refusal: pb.Refusal) -> MQError:
    return MQError(Status(refusal.status), refusal.message)
