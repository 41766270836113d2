"""Refusals about machines, which several parts give or recognise."""

import re
from contextlib import suppress
from datetime import datetime

from waypost.model.cluster import Machine
from waypost.model.errors import MQError
from waypost.model.status import Status

NEW_IDENTITY = "stop it and run `waypost-queuemanager --data DIR --name NAME --new-identity`"
STILL_RUNNING = "It is still running, {}. If it has only just died, try again in a minute."
_AWAY = " has been away since "


def removed(machine: Machine) -> MQError:
    return MQError(
        Status.MQ_ERROR_ILLEGAL_OPERATION,
        f"Machine {machine.name} ({machine.guid}) was removed from the directory. To join again "
        f"with its queues and messages, {NEW_IDENTITY}.",
    )


def not_for_an_edge(name: str) -> MQError:
    return MQError(
        Status.MQ_ERROR_MACHINE_EXISTS,
        f"{name} is a machine that others dial, and no edge can have its name. Start it with --hub "
        f"first, or remove it.",
    )


def away(machine: str, hub: str, since: datetime, refusal: MQError | None) -> MQError:
    why = f"It only dials out, so its hub, {hub}, waits for it to call."
    return MQError(
        Status.MQ_ERROR_REMOTE_MACHINE_NOT_AVAILABLE,
        f"Machine {machine}{_AWAY}{since:%Y-%m-%d %H:%M:%S} UTC. "
        + (refusal.message if refusal else why),
    )


def away_since(refusal: str) -> datetime | None:
    """The time in a refusal that `away` made, here or elsewhere. It has no status of its own."""
    found = re.search(rf"{_AWAY}(\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d) UTC", refusal)
    with suppress(ValueError):
        return datetime.fromisoformat(f"{found[1]}Z") if found else None
    return None


def needs_upgrade(machine: str) -> MQError:
    return MQError(
        Status.MQ_ERROR_OPERATION_NOT_SUPPORTED_BY_REMOTE_COMPUTER,
        f"This needs a later release of Waypost on {machine}.",
    )
