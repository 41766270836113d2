"""Warns of certificates that expire soon: a daemon's own, its CA, and those of its callers."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily

from waypost.model import trust
from waypost.model.trust import Certificate
from waypost.serving.revocations import Revocations
from waypost.wire.credentials import Credentials

log = logging.getLogger("waypost")

_WARN_WITHIN = timedelta(days=30)
_SECONDS_BETWEEN_LOOKS = 5
_MOST_CALLERS, _MOST_WARNINGS = 10_000, 20


class Expiry(NamedTuple):
    at: datetime
    kind: str
    """`own`, `ca` or `caller`."""
    name: str


class Expiries:
    def __init__(self, own: Iterable[Credentials], revocations: Revocations) -> None:
        self.of_shops: Callable[[], Iterable[Certificate]] = tuple
        """On a hub, which remembers them while they are away."""
        self._own, self._revocations = [each for each in own if each], revocations
        self._callers: dict[str, Certificate] = {}

    def saw(self, certificate: Certificate) -> None:
        """Notes the latest that a caller has shown."""
        known = self._callers.get(certificate.name)
        if known.expires < certificate.expires if known else len(self._callers) < _MOST_CALLERS:
            self._callers[certificate.name] = certificate

    def all(self) -> list[Expiry]:
        """Soonest first. It leaves out callers that are revoked, or expired long ago."""
        found, now = set(), trust.now()
        for credentials in self._own:
            files = credentials.files()
            for kind, each in (("own", files.own), ("ca", files.anchor())):
                if each:
                    found.add(Expiry(each.not_valid_after_utc, kind, each.subject.rfc4514_string()))
        callers = sorted([*self._callers.values(), *self.of_shops()], key=lambda each: each.expires)
        for caller in {each.name.lower(): each for each in callers}.values():
            if caller.expires > now - _WARN_WITHIN and not self._revocations.refusal(caller):
                found.add(Expiry(caller.expires, "caller", caller.name))
        return sorted(found)

    def warnings(self) -> tuple[str, ...]:
        soon = [_warning(each) for each in self._soon()]
        more = len(soon) - _MOST_WARNINGS
        return (*soon[:_MOST_WARNINGS], *([f"And so do {more:,} more."] if more > 0 else []))

    def metric(self) -> GaugeMetricFamily:
        name = "waypost_certificate_expiry_timestamp_seconds"
        gauge = GaugeMetricFamily(name, "When it expires.", labels=["kind", "name"])
        for each in self.all():
            gauge.add_metric([each.kind, each.name], each.at.timestamp())
        return gauge

    async def keep_warning(self) -> None:
        """Logs each warning once a day, and once more when the certificate has expired."""
        logged: set[tuple[str, int]] = set()
        while self._own:
            current = {(_warning(each), trust.now().day) for each in self._soon()}
            for warning, _ in current - logged:
                log.warning("%s", warning)
            logged = current
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _soon(self) -> list[Expiry]:
        limit = trust.now() + _WARN_WITHIN
        return [each for each in self.all() if each.at < limit]


def _warning(expiry: Expiry) -> str:
    whose = {"own": "Its own certificate", "ca": "Its CA"}.get(expiry.kind)
    verb = "expires" if expiry.at > trust.now() else "expired"
    return f"{whose or f'The certificate of {expiry.name}'} {verb} at {trust.spell(expiry.at)}."
