"""Which of a machine's daemons is active, as its readiness and its metrics show that."""

from collections.abc import Iterator
from typing import Protocol

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily as Gauge


class Daemons(Protocol):
    """What one of a machine's daemons knows of them all."""

    address: str
    active: str
    standbys: tuple[str, ...]
    has_synchronous_standby: bool

    @property
    def is_overdue(self) -> bool: ...


def readiness(daemons: Daemons) -> tuple[bool, str]:
    if not daemons.active or daemons.is_overdue:
        return False, "no daemon is known to be active; see the log"
    is_me = daemons.active == daemons.address
    return True, "active" if is_me else f"standing by for {daemons.active}"


def gauges(daemons: Daemons) -> Iterator[Metric]:
    is_me = daemons.active == daemons.address
    yield Gauge("waypost_active", "1 on the active daemon, and 0 on a standby.", is_me)
    if is_me:
        yield Gauge("waypost_standbys", "Daemons that stand by.", len(daemons.standbys))
        yield Gauge(
            "waypost_postgres_synchronous_standby",
            "Whether PostgreSQL has a synchronous standby that this user can see.",
            daemons.has_synchronous_standby,
        )
