"""The outgoing queues: one sender for each destination and priority that has messages."""

from queuemanager.engine import events
from queuemanager.forwarding.link import Link
from queuemanager.forwarding.sender import Network, Sender
from waypost.model.names import Name
from waypost.serving.tasks import Tasks


class Outgoing:
    def __init__(self, network: Network, tasks: Tasks) -> None:
        self.senders: dict[tuple[Name, int], Sender] = {}
        self._network, self._tasks, self._engine = network, tasks, network.runner.engine
        self._busy: set[Link] = set()
        if uplink := network.routing.uplink:
            uplink.on_attached.append(self._wake_all)
        network.runner.on(events.Outgoing, lambda new: self._wake(new.destination, new.priority))
        network.runner.on(events.LinksChanged, lambda _: self._wake_all())
        # A sender may have ended on seeing a change that was then undone.
        network.runner.on(events.RolledBack, lambda _: self._wake_each_stream())

    async def run(self) -> None:
        self._wake_each_stream()
        directory, mode = self._network.directory, None
        while True:
            await directory.changed.wait()
            if directory.mode is not mode:
                mode = directory.mode
                self._wake_all()

    def to(self, name: Name) -> list[Sender]:
        return [each for priority in range(8) if (each := self.senders.get((name, priority)))]

    async def wait_until_fanned_out(self, name: Name) -> None:
        """Returns early if the messages are stuck."""
        for sender in self.to(name):
            while sender.next_stream() and not (sender.link.last_error or sender.is_stopped):
                await sender.moved.wait(0.1)

    def _wake(self, destination: Name, priority: int) -> None:
        if sender := self.senders.get(key := (destination, priority)):
            sender.new_messages.notify()
            return

        async def send() -> None:
            await self.senders[key].run()
            del self.senders[key]

        link = Link(self._engine.identity.name, *key, self._busy)
        self.senders[key] = Sender(link, self._network, self.senders)
        self._tasks.start(send())

    def _wake_each_stream(self) -> None:
        for stream in self._engine.streams.all():
            self._wake(stream.destination, stream.priority)

    def _wake_all(self) -> None:
        for sender in self.senders.values():
            sender.changed.notify()
            sender.new_messages.notify()
