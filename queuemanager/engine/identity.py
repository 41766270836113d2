"""Who this machine is, and which hosts and addresses mean it."""

import uuid
from dataclasses import dataclass, field
from functools import cached_property
from uuid import UUID

from waypost.model.cluster import Machine
from waypost.model.names import HERE
from waypost.model.values import DEFAULT_PORT, host_of


@dataclass(frozen=True)
class Identity:
    guid: UUID
    name: str
    address: str
    listen: str
    via: str = ""
    computer: str = ""
    """Its computer's host name."""
    dials_out: bool = False
    edge: bool = False
    also_known_as: tuple[str, ...] = ()
    instance: str = field(default_factory=lambda: str(uuid.uuid4()))
    secret: UUID = field(default_factory=uuid.uuid4, repr=False)
    """New at each start. Streams' GUIDs come from it: whoever knew one could speak for it."""

    @property
    def machine(self) -> Machine:
        return Machine(
            self.guid,
            self.name,
            self.address,
            instance=self.instance,
            via=self.via,
            dials_out=self.dials_out,
            edge=self.edge,
            also_known_as=self.also_known_as,
        )

    def is_host(self, host: str) -> bool:
        return host == HERE or host.lower().removesuffix(".") in self._hosts

    def is_address(self, host: str, port: int) -> bool:
        address = f"{host.lower()}:{port}"
        if address in (self.address.lower(), self.listen.lower()):
            return True
        if host.lower() in self.also_known_as and port == DEFAULT_PORT:
            return True
        return self.is_host(host) and str(port) == self.address.rpartition(":")[2]

    @cached_property
    def _hosts(self) -> set[str]:
        dns_name = host_of(self.address).lower().removesuffix(".")
        hosts = {self.name.lower().removesuffix("."), dns_name, "localhost", *self.also_known_as}
        # A machine that is named after its computer also goes by the computer's full name.
        computer = self.computer.lower().removesuffix(".")
        return hosts | {computer} if computer.partition(".")[0] in hosts else hosts
