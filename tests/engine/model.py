"""A plain model of one machine: lists of messages, and the manual's rules. Time is in seconds."""

from dataclasses import dataclass, replace
from itertools import count, groupby

from waypost.model.status import MessageClass as Class

DEAD, XACT_DEAD, SENT = (0, "DEADLETTER"), (0, "DEADXACT"), (0, "JOURNAL")


@dataclass(frozen=True)
class Queue:
    id: int
    quota: int | None = None
    """In units of a body's size."""
    transactional: bool = False
    max_attempts: int | None = None
    journal: bool = False


@dataclass(frozen=True)
class Message:
    label: str
    body: bytes
    units: int
    destination: str
    sent: int
    priority: int = 3
    transaction: object = None
    lifetime: int | None = None
    delay: int = 0
    admin_queue: str | None = None
    journal: bool = False
    dead_letter: bool = True
    kind: Class = Class.NORMAL
    notify: bool = True
    # The rest is its state in a queue.
    uid: int = 0
    attempts: int = 0
    expires: int | None = None
    hidden_until: int | None = None
    holder: object = None
    counted: bool = False
    leased_until: int = 0
    in_flight: bool = False
    copies_made: int = 0

    @property
    def view(self):
        return self.label, self.body, self.destination, self.kind, self.attempts


class Model:
    """All values are immutable, so copies of `lists` and `facts` are a snapshot."""

    def __init__(self, name, stream_of):
        self.name, self.stream_of, self.now = name, stream_of, 0
        self.lists, self.facts = {}, {}
        self.uids = count(1)

    def snapshot(self):
        return dict(self.lists), dict(self.facts)

    def restore(self, snapshot):
        self.lists, self.facts = map(dict, snapshot)

    def at(self, place):
        """A place is a queue's id and part, or the GUID of an outgoing stream."""
        return self.lists.get(place, ())

    def queue(self, destination):
        return self.facts.get(("queue", destination))

    def queue_with_id(self, number):
        return self.facts.get(("id", number))

    def put(self, place, message, **state):
        message = replace(message, uid=next(self.uids), holder=None, counted=False, **state)
        order = lambda each: (each.hidden_until is not None, -each.priority)  # noqa: E731
        self.lists[place] = tuple(sorted((*self.at(place), message), key=order))

    def remove(self, place, message):
        self.lists[place] = tuple(each for each in self.at(place) if each.uid != message.uid)

    def change(self, place, message, **state):
        new = replace(message, **state)
        self.lists[place] = tuple(new if m.uid == message.uid else m for m in self.at(place))
        return new

    def free(self, place):
        return [m for m in self.at(place) if not m.holder and m.hidden_until is None]

    def available(self, place):
        return [m for m in self.free(place) if m.expires is None or m.expires > self.now]

    def held_by(self, session):
        return [(p, m) for p, each in self.lists.items() for m in each if m.holder is session]

    # Arriving

    def room(self, queue):
        inside = [p for p in self.lists if p[0] == queue.id and p[1] != "JOURNAL"]
        return (queue.quota or 10**6) - sum(m.units for p in inside for m in self.at(p))

    def objection(self, queue, message, age):
        if not queue:
            return Class.NACK_BAD_DST_Q
        if queue.transactional and not message.transaction:
            return Class.NACK_NOT_TRANSACTIONAL_MSG
        if message.lifetime is not None and age > message.lifetime:
            return Class.NACK_REACH_QUEUE_TIMEOUT
        return None

    def arrive(self, queue, message, age, sent_here):
        expires = None if message.lifetime is None else self.now + message.lifetime - age
        hidden_until = self.now + message.delay - age if message.delay > age else None
        state = {"attempts": 0, "in_flight": False, "copies_made": 0}
        self.put((queue.id, ""), message, expires=expires, hidden_until=hidden_until, **state)
        self.tell_sender(message, Class.ACK_REACH_QUEUE)
        if sent_here and message.journal:
            self.keep(SENT, message)

    def is_here(self, destination):
        return f":{self.name}\\" in destination

    def send_out(self, message):
        expires = None if message.lifetime is None else message.sent + message.lifetime
        state = {"attempts": 0, "in_flight": False, "copies_made": 0, "hidden_until": None}
        stream = self.stream_of(message.destination, message.priority)
        self.put(stream, message, expires=expires, **state)

    def deliver(self, message):
        """With no caller to refuse."""
        queue, age = self.queue(message.destination), self.now - message.sent
        if not self.is_here(message.destination):
            self.send_out(message)
        elif kind := self.objection(queue, message, age):
            self.fail(message, kind)
        elif message.units > self.room(queue):
            self.fail(message, Class.NACK_Q_EXCEED_QUOTA)
        else:
            self.arrive(queue, message, age, sent_here=True)

    def send(self, messages, members=None):
        """Gives how many were accepted."""
        first, queue = messages[0], self.queue(messages[0].destination)
        if members is not None:
            for member in members:
                for message in messages:
                    self.deliver(replace(message, destination=member))
        elif not self.is_here(first.destination):
            for message in messages:
                self.send_out(message)
        elif self.objection(queue, first, 0) or (
            first.transaction and sum(m.units for m in messages) > self.room(queue)
        ):
            return 0
        else:
            for accepted, message in enumerate(messages):
                if message.units > self.room(queue):
                    return accepted
                self.arrive(queue, message, 0, sent_here=True)
        return len(messages)

    def keep(self, place, message, **changes):
        state = {"attempts": 0, "expires": None, "hidden_until": None, "notify": False}
        self.put(place, message, **state, **changes)

    def fail(self, message, kind):
        if message.dead_letter:
            self.keep(XACT_DEAD if message.transaction else DEAD, message, kind=kind)
        self.tell_sender(message, kind)

    def tell_sender(self, message, kind):
        if message.notify and message.admin_queue:
            body, units = (message.body, message.units) if "NACK" in kind.name else (b"", 0)
            ack = Message(
                message.label, body, units, message.admin_queue, self.now, message.priority
            )
            self.deliver(replace(ack, kind=kind, dead_letter=False))

    # Receiving

    def max_attempts(self, place):
        queue = self.queue_with_id(place[0])
        return queue.max_attempts if queue and not place[1] else None

    def poison(self, place, message):
        self.remove(place, message)
        self.put((place[0], "poison"), message)

    def lock(self, session, place, messages):
        if not (limit := self.max_attempts(place)) or not messages:
            return [self.change(place, each, holder=session) for each in messages]
        if (first := messages[0]).attempts >= limit:
            return self.poison(place, first)
        self.change(place, first, holder=session, counted=True, attempts=first.attempts + 1)
        return [first]

    def acknowledge(self, place, message):
        self.remove(place, message)
        if (queue := self.queue_with_id(place[0])) and queue.journal and place[1] != "JOURNAL":
            self.keep((queue.id, "JOURNAL"), message)
        self.tell_sender(message, Class.ACK_RECEIVE)

    def reject(self, place, message):
        self.remove(place, message)
        self.fail(message, Class.NACK_RECEIVE_REJECTED)

    def give_back(self, place, message, write=True):
        attempts = message.attempts - (message.counted and write)
        self.change(place, message, holder=None, counted=False, attempts=attempts)

    def release(self, place, message, delay=0):
        attempts = message.attempts + (not message.counted)
        message = self.change(place, message, holder=None, counted=False, attempts=attempts)
        if (limit := self.max_attempts(place)) and attempts >= limit:
            self.poison(place, message)
        elif delay:
            self.remove(place, message)
            self.put(place, message, hidden_until=self.now + delay)

    # Links

    def unsent(self, stream, count):
        """So many, and the rest of the last one's transaction."""
        waiting = [each for each in self.at(stream) if not each.in_flight]
        while 0 < count < len(waiting) and (transaction := waiting[count - 1].transaction):
            if waiting[count].transaction != transaction:
                break
            count += 1
        return waiting[:count]

    def accept(self, source, messages, ages):
        """Says whether it dealt with them all. Unlike a link, it remembers each message."""
        new = [
            (m, a) for m, a in zip(messages, ages, strict=True) if (source, m.uid) not in self.facts
        ]
        for _, group in groupby(new, lambda pair: pair[0].transaction or pair[0].uid):
            queue = self.queue((unit := list(group))[0][0].destination)
            kinds = [self.objection(queue, message, age) for message, age in unit]
            size = sum(message.units for (message, _), k in zip(unit, kinds, strict=True) if not k)
            if size and queue.quota and size > queue.quota:
                kinds = [kind or Class.NACK_Q_EXCEED_QUOTA for kind in kinds]
            elif size and size > self.room(queue):
                return False
            for (message, age), kind in zip(unit, kinds, strict=True):
                self.facts[source, message.uid] = kind
                if not kind:
                    self.arrive(queue, message, age, sent_here=False)
        return True

    def confirm(self, stream, far_facts, reconnected):
        for message in self.at(stream):
            if (self.name, message.uid) in far_facts:
                self.remove(stream, message)
                if kind := far_facts[self.name, message.uid]:
                    self.fail(message, kind)
                elif message.journal and message.notify:
                    self.keep(SENT, message)
            elif reconnected:
                self.change(stream, message, in_flight=False)

    def fan_out(self, stream, members, at_once):
        messages = [m for m in self.at(stream) if m.in_flight] or self.unsent(stream, 1)
        done = messages[0].copies_made if messages else len(members)
        for member in members[done : done + at_once]:
            for message in messages:
                self.deliver(replace(message, destination=member))
        for message in messages:
            if done + at_once < len(members):
                self.change(stream, message, in_flight=True, copies_made=done + at_once)
            else:
                self.remove(stream, message)

    # Time

    def _places_with_timers(self):
        return [p for p in self.lists if self.facts.get(("purging", p), 0) <= self.now]

    def pass_time(self):
        # Leases end first, since that may start a poison subqueue, where messages expire too.
        for place in self._places_with_timers():
            for message in self.at(place):
                if message.holder and message.holder.lease and message.leased_until <= self.now:
                    self.release(place, message)
        for place in self._places_with_timers():
            outgoing = isinstance(place, str)
            deleted = not outgoing and place[0] and not self.queue_with_id(place[0])
            for message in self.at(place):
                overdue = message.expires is not None and message.expires <= self.now
                if message.holder or (outgoing and message.in_flight):
                    continue
                if deleted:
                    self.remove(place, message)
                    self.tell_sender(message, Class.NACK_Q_DELETED)
                elif overdue:
                    self.remove(place, message)
                    late = (
                        Class.NACK_REACH_QUEUE_TIMEOUT if outgoing else Class.NACK_RECEIVE_TIMEOUT
                    )
                    self.fail(message, late)
            hidden = [m for m in self.at(place) if m.hidden_until is not None]
            for message in sorted(hidden, key=lambda each: (each.hidden_until, each.uid)):
                if message.hidden_until <= self.now:
                    self.remove(place, message)
                    self.put(place, message, hidden_until=None)
