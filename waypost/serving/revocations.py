"""The revocations that a daemon knows. They are kept on its disk, and are never forgotten."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path

from waypost.model import callers, limits, trust, values
from waypost.model.errors import MQError, quote
from waypost.model.status import Status
from waypost.model.trust import Certificate, Revocation
from waypost.serving.authorisation import log_audit
from waypost.serving.storage import CannotRun
from waypost.wire.files import replace_files

log = logging.getLogger("waypost")

_FILE, _VERSION = "revocations.json", 1


def revoked_name(value: object) -> str:
    """A certificate's common name. A machine's may be given as its principal."""
    name = values.text_up_to(limits.PRINCIPAL)(values.text(value).strip())
    name = name[len(callers.MACHINE) :] if name.lower().startswith(callers.MACHINE) else name
    if not name or not name.isprintable() or name.lower().startswith(callers.GROUP):
        raise ValueError(f"must be a user's or a machine's name, not {quote(value)}")
    return name


def audit_revocation(revocation: Revocation, by: callers.Caller) -> None:
    until = revocation.until.isoformat()
    log_audit({"event": "revoked", "name": revocation.name, "until": until, "user": by.user})


class Revocations:
    def __init__(self, data: Path) -> None:
        self.on_change: list[Callable[[], object]] = []
        self._file, self._is_saved = data / _FILE, True
        self._until: dict[str, datetime] = {}
        self._until_in_any_case: dict[str, datetime] = {}
        self.checksum = b""

    def load(self) -> None:
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["version"] != _VERSION:
                raise ValueError("a newer release wrote it")
            self._set({name: datetime.fromisoformat(at) for name, at in stored["until"].items()})
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CannotRun(
                f"Cannot read {self._file}: {error}. If it is damaged, delete it. The directory "
                f"then gives the revocations again."
            ) from None

    def all(self) -> list[Revocation]:
        return [Revocation(*each) for each in sorted(self._until.items())]

    def add(self, revocations: Iterable[Revocation]) -> None:
        until = dict(self._until)
        for each in revocations:
            until[each.name] = max(each.until, until.get(each.name, each.until))
        if until != self._until:
            self._set(until)
            self._is_saved = False
            for listener in self.on_change:
                listener()
        if not self._is_saved:
            self._save()

    def require_saved(self) -> None:
        self.add([])
        if not self._is_saved:
            raise MQError(
                Status.MQ_ERROR_MESSAGE_STORAGE_FAILED,
                "It holds until this daemon stops, but could not be written to its disk.",
            )

    def refusal(self, certificate: Certificate) -> MQError | None:
        until = self._until_in_any_case.get(certificate.name.lower())
        if not until or certificate.issued > until:
            return None
        advice = "Invite it again, or issue" if callers.EDGES in certificate.groups else "Issue"
        return callers.denied(
            f"The certificate of {quote(certificate.name)} was revoked at {trust.spell(until)}. "
            f"{advice} a new one."
        )

    def _set(self, until: dict[str, datetime]) -> None:
        oldest_first = sorted(until.items(), key=lambda each: each[1])
        self._until = until
        self._until_in_any_case = {name.lower(): at for name, at in oldest_first}
        self.checksum = hashlib.sha256(self._serialised()).digest()[:16] if until else b""

    def _serialised(self) -> bytes:
        until = {name: at.isoformat() for name, at in self._until.items()}
        return json.dumps({"version": _VERSION, "until": until}, sort_keys=True, indent=1).encode()

    def _save(self) -> None:
        try:
            replace_files((self._file, self._serialised(), 0o600))
            self._is_saved = True
        except (OSError, MQError) as error:
            log.warning(
                "Cannot write %s, so a restart would forget revocations: %s", self._file, error
            )
