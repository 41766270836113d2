"""The fault test with the hub in PostgreSQL: three daemons, on a Patroni cluster."""

import random
import time
from collections import Counter

from tests.lab.line import Line
from tests.lab.patroni import Patroni
from tests.lab.process import eventually
from waypost import Client

_SECONDS_TO_RECOVER = 180


class HubOnPatroni:
    """To the rest of the test it is one machine, with a list of addresses."""

    name = "hub"

    def __init__(self, lab, synchronous):
        self.patroni, self.daemons, self.lines = Patroni(lab, synchronous), [], {}
        for number in (1, 2, 3):
            line = Line()
            hosts = ",".join(lab.proxy(member, line).address for member in self.patroni.members)
            flags = ["--postgres", f"postgresql://waypost@{hosts}/postgres"]
            daemon = lab.machine(self.name, flags=flags, start=False)
            daemon.data = lab.folder / f"hub{number}"
            daemon.log_file = daemon.data.with_suffix(".log")
            self.daemons.append(daemon)
            self.lines[daemon] = line
        self.address = ",".join(daemon.address for daemon in self.daemons)
        self.data = self.daemons[0].data

    def connect(self):
        self.proof = self.daemons[0].proof
        self.client = Client(self.address, timeout=_SECONDS_TO_RECOVER, **self.proof)

    def wait_for_mode(self, mode):
        eventually(lambda: self.client.admin.status().mode == mode)

    def active(self):
        """Waits until a commit succeeds, and the other two daemons stand by."""

        def found():
            self.client.admin.resume_outgoing("DIRECT=OS:office\\private$\\none")
            status = self.client.admin.status()
            return len(status.standbys) == 2 and status.active_address

        address = eventually(found, _SECONDS_TO_RECOVER)
        return next(daemon for daemon in self.daemons if daemon.address == address)


class FailoverFaults:
    """One at a time, each once the hub is at work again."""

    def __init__(self, network):
        self._network, self._hub = network, network.machines["hub"]
        # How many there are in a round of 25, and what strikes.
        self._kinds = {
            "active daemon killed, and its folder lost": (6, self._kill),
            "active daemon frozen": (5, self._freeze),
            "active daemon cut off from PostgreSQL": (5, self._cut_off),
            "active daemon stopped": (2, self._stop),
            "standby daemon killed": (2, self._kill_a_standby),
            "primary destroyed": (3, self._destroy_primary),
            "primary destroyed, and active daemon killed": (1, self._destroy_both),
            "synchronous standby destroyed": (1, self._destroy_a_replica),
        }

    def strike(self, seed, number, hurry):
        """With `hurry` it deals only the worst, and a freeze."""
        self._chance, kinds = random.Random(seed), []
        weights = [weight for weight, _ in self._kinds.values()]
        while len(kinds) < number:
            kinds += self._chance.sample(list(self._kinds), sum(weights), counts=weights)
        if hurry:
            kinds = ["active daemon frozen", "primary destroyed, and active daemon killed"]
        for kind in kinds[:number]:
            active = self._hub.active()
            # Nothing is awaited: this lets shops send, and picks the moment at which it strikes.
            time.sleep(self._chance.uniform(0.5, 5))
            self._network.log(kind, active.data.name)
            self._kinds[kind][1](active)
        self._hub.active()
        self._network.log("all mended")
        return Counter(kinds[:number])

    def _kill(self, daemon):
        daemon.lose_disk()
        daemon.launch()

    def _kill_a_standby(self, active):
        self._kill(self._chance.choice([each for each in self._hub.daemons if each is not active]))

    def _stop(self, active):
        active.stop()
        active.launch()

    def _freeze(self, active):
        active.freeze()
        self._around_a_takeover()
        active.thaw()

    def _cut_off(self, active):
        """Clients and shops can still reach it."""
        (line := self._hub.lines[active]).black_hole()
        self._around_a_takeover()
        line.mend()

    def _around_a_takeover(self):
        """That is due after 5 s, so the old daemon returns before it, during it or after it."""
        time.sleep(self._chance.uniform(4, 9))

    def _destroy_primary(self, _, and_then=lambda: None):
        """Its standbys hear nothing for its last second, as when a zone's network fails first."""
        (primary := self._hub.patroni.primary()).replication.stall()
        time.sleep(1)
        and_then()
        self._replace(primary)

    def _destroy_both(self, active):
        self._destroy_primary(active, lambda: self._kill(active))

    def _destroy_a_replica(self, _):
        states = self._hub.patroni.primary().standbys()
        self._replace(max(self._hub.patroni.members, key=lambda each: states.get(each.name, "")))

    def _replace(self, member):
        """It returns with an empty disk, but only once the others have gone on without it."""
        member.destroy()
        member.replication.down()
        others = [each for each in self._hub.patroni.members if each is not member]
        eventually(lambda: any(each.standbys() for each in others), _SECONDS_TO_RECOVER)
        member.replication.mend()
        member.launch()
