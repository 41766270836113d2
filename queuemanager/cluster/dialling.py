"""Which addresses a `DIRECT=` name may make this machine dial."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from waypost.model.errors import quote
from waypost.model.values import host_of, is_loopback

DEFAULT = "machines,peers,loopback"
_PATTERN = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.*-]+)(:[0-9]+)?")


@dataclass(frozen=True)
class AllowedPeers:
    entries: Sequence[str]

    @classmethod
    def parse(cls, text: object) -> "AllowedPeers":
        entries = [each.strip().lower() for each in str(text).split(",") if each.strip()]
        for entry in entries:
            if "/" in entry:
                ipaddress.ip_network(entry, strict=False)
            elif not _PATTERN.fullmatch(entry):
                raise ValueError(f"{quote(entry)} is not HOST[:PORT], *.DOMAIN or NETWORK/BITS")
        return cls(entries)

    def admit(self, address: str, machines: Iterable[str], peers: Iterable[str]) -> bool:
        """Judges the address as it is spelled. No name is looked up, so DNS cannot mislead it."""
        address = address.lower()
        known = {"machines": machines, "peers": peers}
        return any(
            address in map(str.lower, known[entry]) if entry in known else _fits(entry, address)
            for entry in self.entries
        )


def _fits(entry: str, address: str) -> bool:
    host = host_of(address)
    if entry == "loopback":
        return is_loopback(host)
    if "/" not in entry:
        pattern = entry.replace("[", "[[]")
        return fnmatchcase(address if re.search(r":[0-9]+$", entry) else host, pattern)
    try:
        return ipaddress.ip_address(host.strip("[]")) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return False
