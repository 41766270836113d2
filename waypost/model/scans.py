"""Choosing some of a queue's messages, and grouping those that failed alike."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache

import webencodings

from waypost.model import limits, values
from waypost.model.errors import invalid
from waypost.model.messages import parse_message_id
from waypost.model.status import MessageClass

_NUMBER = re.compile(r"\d[\d,.]*")


@dataclass(frozen=True)
class MessageFilter:
    """messaging.proto says what each field means. With none set, every message matches."""

    lookup_ids: tuple[int, ...] = ()
    id: str | None = None
    correlation_id: str | None = None
    label_contains: str = ""
    text_contains: str = ""
    group: str = ""
    after_as_of: int = 0
    as_of: int = 0

    def __post_init__(self) -> None:
        if len(self.lookup_ids) > limits.BATCH_COUNT:
            raise invalid(f"A selection has at most {limits.BATCH_COUNT:,} lookup ids.")
        for number in (*self.lookup_ids, self.after_as_of, self.as_of):
            values.argument("A lookup id", values.integer(0, 2**63 - 1), number)
        for text in (
            self.correlation_id or "",
            self.label_contains,
            self.text_contains,
            self.group,
        ):
            values.argument("What is searched for", values.text_up_to(limits.SEARCH_TEXT), text)
        if self.id is not None:
            parse_message_id(self.id)


@dataclass(frozen=True)
class MessageGroup:
    key: str
    count: int
    message_class: MessageClass
    reason: str
    destination: str
    path: str


@lru_cache(maxsize=1024)
def group_key(message_class: int, reason: str, destination: str) -> str:
    """Numbers are left out of the reason, since they may be each message's size or age."""
    cause = f"{message_class} {_NUMBER.sub('', reason)} {values.fold(destination)}"
    return hashlib.sha256(cause.encode()).hexdigest()[:12]


def as_text(body: bytes) -> tuple[str, str]:
    """Also names the encoding. MSMQ writes strings as UTF-16 with no byte order mark."""
    text, encoding = webencodings.decode(body, "utf-16le" if body[1:2] == b"\0" else "utf-8")
    return text, encoding.name


def has_text(body: bytes, text: str) -> bool:
    if text.isascii():  # Most bodies can then be ruled out without decoding, which is slow.
        lowered, encodings = body.lower(), ("utf-8", "utf-16le", "utf-16be")
        if not any(text.lower().encode(each) in lowered for each in encodings):
            return False
    return values.fold(text) in values.fold(as_text(body)[0])
