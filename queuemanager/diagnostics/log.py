"""The engine's events that belong in the log."""

import logging
import shlex

from queuemanager.engine import events
from queuemanager.runner import Runner
from waypost.serving.authorisation import log_audit

log = logging.getLogger("waypost.queuemanager")


def log_events(runner: Runner) -> None:
    runner.on(events.Audit, lambda event: log_audit(event.line))
    runner.on(events.SetAside, _damage)
    runner.on(events.Missing, _missing)
    runner.on(events.Poisoned, _poison)
    runner.on(events.TakenBack, _taken_back)


def _damage(event: events.SetAside) -> None:
    log.error(
        "%d message(s) fail their checksums, and were set aside in DeadLetter$. Check the disk",
        event.count,
    )


def _missing(event: events.Missing) -> None:
    each = event.messages
    log.error(
        "%d message(s) from %s to %s were confirmed, and are now missing there. They were sent "
        "between %s and %s. `waypost missing resend` sends their journal copies again",
        each.count,
        each.origin,
        each.queue,
        *(f"{time:%Y-%m-%d %H:%M:%S} UTC" for time in (each.since, each.until)),
    )


def _poison(event: events.Poisoned) -> None:
    log.warning(
        "Message %s%s moved to %s;poison after %d attempt(s). `waypost retry %s` brings it back",
        event.id,
        f", and {event.count - 1} more," if event.count > 1 else "",
        event.path,
        event.attempts,
        shlex.quote(event.path),
    )


def _taken_back(event: events.TakenBack) -> None:
    log.warning(
        "Took %d message(s) of %s back from %s, who held them for too long",
        event.count,
        event.path,
        event.holder,
    )
