"""Reads path names and format names, as people type them."""

import ipaddress
import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from waypost.model import limits, values
from waypost.model.errors import MQError, quote
from waypost.model.names import (
    HERE,
    JOURNAL,
    SYSTEM_PATHS,
    ConnectorName,
    DirectName,
    LabelName,
    ListName,
    MachineName,
    MulticastName,
    MultipleName,
    Name,
    PathName,
    PrivateName,
    PublicName,
    is_read_only,
)
from waypost.model.status import Status
from waypost.model.values import fold

_KEYWORD = re.compile(r"\s*(?:formatname:\s*)?([a-z]+)\s*=(.*)", re.I | re.S | re.A)
_PREFIX = re.compile(r"(label|formatname):(.*)", re.I | re.S | re.A)
_DIRECT = re.compile(r"(os|tcp):(.*)|(https?)://(.*)", re.I | re.S | re.A)
_HTTP = re.compile(r"([^/\\]*)/msmq[/\\](private\$[/\\])?(.*)", re.I | re.S | re.A)
_HOST_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")
_SYSTEM_SUFFIXES = {fold(path): suffix for suffix, path in SYSTEM_PATHS.items()}
_RESERVED = {"private$", "system$", *_SYSTEM_SUFFIXES}
_GUID = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"


def parse_name(text: str) -> Name:
    """Parses any path name or format name, with no I/O.

    Raises `MQError` with `MQ_ERROR_ILLEGAL_QUEUE_PATHNAME` or `MQ_ERROR_ILLEGAL_FORMATNAME`.
    """
    if isinstance(text, Name):
        return text
    return _parse(values.argument("A queue's name", _string, text))


def parse_stored_name(text: str) -> Name:
    """Parses a name that was checked before. Resolving may have taken a list past the limit."""
    return _parse(text, len(text))


def machine_name(value: object) -> str:
    """Checks the name of a machine or of a directory server."""
    name = values.text(value).strip()
    if not 0 < len(name) <= limits.MACHINE_NAME:
        raise ValueError(f"must have 1 to {limits.MACHINE_NAME} characters, not {len(name)}")
    if bad := re.search(r'[^!-~]|[\\/;+,":=\[\]]', name):
        raise ValueError(f"may not contain {quote(bad[0])}")
    return name


def other_names(given: Any) -> tuple[str, ...]:
    """Checks a machine's other host names and IP addresses, and spells them as names do."""
    if len(given) > limits.OTHER_NAMES:
        raise ValueError(f"are more than {limits.OTHER_NAMES}")
    hosts = [_host(values.text(each).strip()) for each in given]
    if any(port or host == HERE for host, port, _ in hosts):
        raise ValueError("must be host names or IP addresses, with no port")
    return tuple(sorted({host.lower().removesuffix(".") for host, _, _ in hosts}))


def is_list_title(text: str) -> bool:
    """Whether this is the bare name of a distribution list or an alias, and so no queue's."""
    return not any(character in text for character in "\\/=:,")


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"must be text, not {type(value).__name__}")
    return value


@lru_cache(maxsize=1024)
def _parse(text: str, limit: int = limits.NAME_TEXT) -> Name:
    # A name read from the first line of a file may bring the file's byte order mark.
    spelling = unicodedata.normalize("NFC", text[:limit].lstrip("\ufeff").strip())
    prefix = _PREFIX.fullmatch(spelling)
    is_label = prefix is not None and prefix[1].lower() == "label"
    is_format = not is_label and (bool(prefix) or any(map(_KEYWORD.match, spelling.split(","))))
    try:
        if len(text) > limit:
            raise ValueError(f"it has {len(text)} characters, and the limit is {limit}")
        if prefix and is_label:
            return LabelName(_field("its label", _label, prefix[2].strip()))
        if prefix and not _KEYWORD.match(spelling):
            raise ValueError("FormatName: must be followed by a format name")
        return _elements(spelling.split(","))
    except ValueError as error:
        if is_format:
            status, kind = Status.MQ_ERROR_ILLEGAL_FORMATNAME, "format name"
        else:
            status, kind = Status.MQ_ERROR_ILLEGAL_QUEUE_PATHNAME, "path name"
        raise MQError(
            status, f"{quote(text)} is not a {kind}: {error}. Try {_example(spelling, is_format)}"
        ) from None


def _example(spelling: str, is_format: bool) -> str:
    if is_format:
        keyword = _KEYWORD.match(spelling)
        return _FORMS.get(keyword[1].upper() if keyword else "", _FORMS["DIRECT"])[1]
    word = spelling if re.fullmatch(r"\w[\w.-]{0,123}", spelling) else "orders"
    return f"./{word} for a public queue on this machine, or ./private$/{word} for a private one."


def _elements(parts: list[str]) -> Name:
    if len(parts) == 1:
        return _element(parts[0])
    if len(parts) > limits.NAME_ELEMENTS:
        raise ValueError(f"it lists {len(parts)} names, and the limit is {limits.NAME_ELEMENTS}")
    names = []
    for part in parts:
        try:
            names.append(name := _element(part))
        except ValueError as error:
            raise ValueError(f"a comma separates names, and in {quote(part)} {error}") from None
        if is_read_only(name):
            raise ValueError(f"{quote(part)} takes no sends, so it cannot be in a list")
    return MultipleName(tuple(names))


def _element(text: str) -> Name:
    if not (keyword := _KEYWORD.fullmatch(text)):
        return _path(text.strip())
    if keyword[1].upper() not in _FORMS:
        raise ValueError(f"{quote(keyword[1])} is none of {', '.join(_FORMS)}")
    return _FORMS[keyword[1].upper()][0](keyword[2].strip())


def _field(what: str, check: Callable[[object], values.T], text: str) -> values.T:
    try:
        return check(text)
    except ValueError as error:
        raise ValueError(f"{what} {error}") from None


def _label(value: object) -> str:
    if not value:
        raise ValueError("is empty")
    return values.text_up_to(limits.QUEUE_LABEL)(value)


def _word(what: str, text: str, limit: int) -> str:
    if not text:
        raise ValueError(f"{what} is missing")
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text)} characters, and the limit is {limit}")
    for character in text:
        if character in '\\;+,"' or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp"):
            raise ValueError(f"{what} may not contain {quote(character)}")
    return text


def _queue(text: str) -> str:
    if fold(text) in _RESERVED:
        raise ValueError(f"{quote(text)} is a reserved word, and cannot be a queue's name")
    return _word("the queue's name", text, limits.QUEUE_NAME)


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split("\\" if "\\" in text else "/")]


def _suffixed(text: str) -> tuple[str, str]:
    stem, semicolon, suffix = text.partition(";")
    if not semicolon:
        return stem, ""
    suffix = _word("the part after ';'", suffix.strip(), limits.SUBQUEUE_NAME)
    return stem, suffix.upper() if suffix.isascii() and suffix.upper() in SYSTEM_PATHS else suffix


def _queue_suffix(suffix: str) -> str:
    if suffix in SYSTEM_PATHS and suffix != JOURNAL:
        raise ValueError(f"{suffix} belongs to a machine, not to a queue")
    return suffix


def _system_suffix(suffix: str) -> str:
    if suffix not in SYSTEM_PATHS:
        raise ValueError("it must end in ;JOURNAL, ;DEADLETTER or ;DEADXACT")
    return suffix


def _on_machine(machine: str, parts: list[str], suffix: str) -> PathName:
    """Reads what follows the machine, in a path name or a direct name."""
    folded = [fold(part) for part in parts]
    if folded == ["system$"]:
        return PathName(machine, "", suffix=_system_suffix(suffix))
    if len(parts) == 1 and folded[0] in _SYSTEM_SUFFIXES and not suffix:
        return PathName(machine, "", suffix=_SYSTEM_SUFFIXES[folded[0]])
    if private := folded[:1] == ["private$"]:
        parts = parts[1:]
    if len(parts) == 2 and folded[-1] == "journal$" and not suffix:
        parts, suffix = parts[:1], JOURNAL
    if len(parts) > 1:
        raise ValueError("it has too many parts: only private$ may stand before the queue's name")
    return PathName(machine, _queue("".join(parts)), private, suffix=_queue_suffix(suffix))


def _path(text: str) -> PathName:
    if not text:
        raise ValueError("it is empty")
    stem, suffix = _suffixed(text)
    machine, *parts = _split(stem)
    if not parts or fold(machine) == "private$":
        raise ValueError("it names no machine")
    if not machine and fold(parts[0]) == "private$":
        machine = HERE
    return _on_machine(_field("the machine's name", machine_name, machine), parts, suffix)


def _host(text: str) -> tuple[str, int | None, bool]:
    """Gives the host, its port, and whether it is an IP address."""
    port = None
    if with_port := _HOST_PORT.fullmatch(text):
        text, port = with_port[1], _field("the port", _port, with_port[2])
    try:
        address = ipaddress.ip_address(text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    except ValueError:
        if ":" in text:
            raise ValueError("the protocol must be OS or TCP, and a port a number") from None
        return _field("the machine's name", machine_name, text), port, False
    if "%" in text:
        raise ValueError("an address may not name a network interface")
    return (f"[{address}]" if address.version == 6 else str(address)), port, True


def _port(value: object) -> int:
    return values.integer(1, 65535)(int(str(value)))


def _direct(text: str) -> DirectName:
    protocol = _DIRECT.fullmatch(text)
    if protocol and protocol[3]:
        if not (url := _HTTP.fullmatch(protocol[4])):
            raise ValueError("an HTTP name reads HTTP://host/msmq/queue")
        host, port, _ = _host(url[1])
        return DirectName(protocol[3].upper(), host, port, _queue(url[3].strip()), bool(url[2]))
    stem, suffix = _suffixed(protocol[2] if protocol else text)
    where, *parts = _split(stem)
    host, port, is_address = _host(where)
    name = _on_machine(host, parts, suffix).direct()
    default = "TCP" if is_address else "OS"
    return replace(name, protocol=protocol[1].upper() if protocol else default, port=port)


def _public(text: str) -> PublicName:
    guid, suffix = _suffixed(text)
    return PublicName(_field("the queue", values.guid, guid), suffix=_queue_suffix(suffix))


def _private(text: str) -> PrivateName:
    stem, suffix = _suffixed(text)
    machine, *number = _split(stem)
    guid = _field("the machine", values.guid, machine)
    if len(number) != 1 or not re.fullmatch(r"[0-9a-fA-F]{1,8}", number[0]):
        raise ValueError("the machine's GUID must be followed by a number of 1 to 8 hex digits")
    return PrivateName(guid, int(number[0], 16), suffix=_queue_suffix(suffix))


def _machine(text: str) -> MachineName:
    guid, suffix = _suffixed(text)
    return MachineName(_field("the machine", values.guid, guid), suffix=_system_suffix(suffix))


def _connector(text: str) -> ConnectorName:
    guid, suffix = _suffixed(re.sub(r"(?i):(xactonly)$", r";\1", text))
    if suffix.upper() not in ("", "XACTONLY"):
        raise ValueError("its only suffix is ;XACTONLY")
    return ConnectorName(_field("the site", values.guid, guid), suffix=suffix.upper())


def _list(text: str) -> ListName:
    guid, at, domain = text.partition("@")
    return ListName(
        _field("the list", values.guid, guid),
        _field("the domain", machine_name, domain) if at else "",
    )


def _multicast(text: str) -> MulticastName:
    if not text:
        raise ValueError("the address is missing")
    return MulticastName(_field("what follows '='", values.multicast_address, text))


_FORMS: dict[str, tuple[Callable[[str], Name], str]] = {
    "PUBLIC": (_public, f"PUBLIC={_GUID}"),
    "PRIVATE": (_private, f"PRIVATE={_GUID}\\0000001a"),
    "DIRECT": (_direct, "DIRECT=OS:alpha\\private$\\orders or DIRECT=TCP:192.0.2.7:7801\\orders"),
    "MACHINE": (_machine, f"MACHINE={_GUID};DEADLETTER"),
    "CONNECTOR": (_connector, f"CONNECTOR={_GUID}"),
    "DL": (_list, f"DL={_GUID}"),
    "MULTICAST": (_multicast, "MULTICAST=234.1.1.1:8001"),
}
