"""Simulated calls that need no session. Those with request ids are retried until answered."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from queuemanager.engine import Nothing, QueueRef
from queuemanager.engine.commands import bulk, directory_cache, inspection, links, missing, queues
from queuemanager.engine.commands.hub import SetHubRecord
from queuemanager.engine.commands.reading import Acknowledge, Fetch
from queuemanager.engine.commands.scanning import Scan
from queuemanager.engine.commands.sessions import Abort
from queuemanager.engine.deduplication import ForgetOldOutcomes, RecallRequest, Recorded
from queuemanager.engine.sessions import Session
from queuemanager.engine.setup import TakeIdentity
from tests.engine.clients import UNIT, Lost, call, new_send
from tests.engine.model import DEAD, XACT_DEAD, Queue
from waypost.model import values
from waypost.model.callers import WITHOUT_TLS as ADMIN
from waypost.model.cluster import Machine
from waypost.model.errors import MQError
from waypost.model.grammar import parse_name
from waypost.model.messages import Selector
from waypost.model.names import ConnectorName, PathName, PublicName
from waypost.model.queues import QueueInfo, QueueRecord
from waypost.model.scans import MessageFilter
from waypost.model.status import MessageClass as Class
from waypost.wire.requests import RequestId

QUEUES = {
    "small": {"quota": 4},
    "orders": {"transactional": True, "quota": 4},
    "work": {"max_attempts": 2, "journal": True},
    "brief": {},
    "acks": {},
}


def _quota_kib(units):
    return units and (units * UNIT + UNIT * 3 // 4) // 1024


class Administrator:
    def __init__(self, world, machine):
        self.world, self.machine, self.random = world, machine, world.random
        self.model = machine.model

    def run(self):
        often = [
            self._purge,
            lambda: self._purge(filtered=True),
            self._move,
            self._retry,
            self._send,
            self._receive,
            self._inspect,
        ]
        rarely = [self._recreate, self._update, self._purge_outgoing]
        while True:
            try:
                yield from self.random.choice(often * 2 + rarely)()
            except Lost:
                yield

    def keep_house(self):
        while True:
            with suppress(Lost):
                yield from self.random.choice([self._note, self._tidy])()
            yield

    def create(self, name):
        path, settings = self.world.path(self.machine, name), QUEUES[name]
        properties = {key: value for key, value in settings.items() if key != "quota"}
        properties["quota_kib"] = _quota_kib(settings.get("quota"))

        def expect(queue):
            assert isinstance(queue, MQError) == bool(self.model.queue(path))
            if not isinstance(queue, MQError):
                self._set_queue(path, Queue(queue.id, **settings))

        return queues.CreateQueue(
            parse_name(path).path(), self.world.guid(), properties, False, ADMIN
        ), expect

    def _set_queue(self, path, queue):
        self.model.facts["id", (queue or self.model.queue(path)).id] = queue
        self.model.facts["queue", path] = queue

    def _recreate(self):
        path = self.world.path(self.machine, name := self.random.choice(["brief", "brief", "work"]))

        def expect(result):
            assert isinstance(result, MQError) == (not self.model.queue(path))
            if result is None:
                self._set_queue(path, None)

        if self.random.random() < 0.6:
            yield from call(self.machine, queues.DeleteQueue(parse_name(path), ADMIN), expect)
        yield from call(self.machine, *self.create(name))

    def _update(self):
        path, quota = self.world.path(self.machine, "small"), self.random.choice([1, 2, 4])
        command = queues.UpdateQueue(
            parse_name(path), {"quota_kib": _quota_kib(quota)}, None, ADMIN
        )
        yield from call(
            self.machine,
            command,
            lambda _: self._set_queue(path, replace(self.model.queue(path), quota=quota)),
        )

    def _recall(self, request):
        """Gives what earlier tries stored."""

        def expect(stored):
            assert stored[1] == self.model.facts.get(("request", request.key), b"")

        return (yield from call(self.machine, RecallRequest(request), expect))[1]

    def _with_retries(self, next_command):
        """`next_command` takes what was stored, and gives a command and its check, if any."""
        request = RequestId(str(self.world.guid()), bytes(16))
        while True:
            try:
                if not (found := next_command((yield from self._recall(request)))):
                    return

                def expect(result, check=found[1]):
                    check(result)
                    if not isinstance(result, MQError):
                        self.model.facts["request", request.key] = json.dumps(result).encode()

                recorded = Recorded(
                    request, found[0], lambda done: json.dumps(done).encode(), False
                )
                if isinstance((yield from call(self.machine, recorded, expect)), MQError):
                    return
            except Lost:
                yield

    def _send(self):
        publish, apply = new_send(self.world, self.machine, None)

        def expect(result):
            assert isinstance(result, MQError) == (not apply(self.model))

        yield from self._with_retries(lambda stored: not stored and (publish, expect))

    def _receive(self):
        name, place = self.world.any_place(self.machine)
        session, starts, locked = Session(ADMIN), self.machine.starts, []

        def expect(result):
            if not isinstance(result, MQError):
                locked.extend(
                    self.model.lock(session, place, self.model.available(place)[:1]) or ()
                )
                assert [m.view for m in locked] == (
                    self.machine.views(result[0]) if result[0] else []
                )

        def release(_):
            for each in self.model.held_by(session):
                self.model.release(*each)

        try:
            result = yield from call(
                self.machine, Fetch(session, name, QueueRef(*place), Selector(), 1), expect
            )
            if locked and starts == self.machine.starts:
                acknowledge = Acknowledge(session, list(result[0].ids))
                yield from call(
                    self.machine,
                    acknowledge,
                    lambda _: self.model.acknowledge(*self.model.held_by(session)[0]),
                )
        finally:
            if starts == self.machine.starts and not self.world.over:
                self.machine.run(Abort(session), release)

    def _job(self, job, eligible, act, may_refuse=lambda messages: False, goes_back=True):
        """Each step deals with the first few of the messages that were there at the start."""
        newest, reached = [0], {}

        def next_step(stored):
            progress = bulk.Progress(*json.loads(stored or "[]"))
            if not stored:
                newest[0] = next(self.model.uids)
            after = reached[progress] if progress.after and not goes_back else ()
            left = [
                (place, m)
                for place, m in eligible(progress)
                if after < _order(m) and m.uid < newest[0]
            ]

            def expect(result):
                if isinstance(result, MQError):
                    assert may_refuse([message for _, message in left]), result
                    return
                count = result.count_so_far - progress.count_so_far
                assert bool(left) <= count <= len(left)
                assert not (left and result.done)
                reached[result] = _order(left[count - 1][1]) if count else after
                act(left[:count], result)

            return not progress.done and (replace(job, progress=progress), expect)

        yield from self._with_retries(next_step)

    def _place(self, name):
        return self.world.place_of(self.machine, name)

    def _is_closed(self, name):
        return not self._place(name) or ("exclusive", self._place(name)) in self.model.facts

    def _purge(self, filtered=False):
        name, _ = self.world.any_place(self.machine)

        def eligible(_):
            return [
                (self._place(name), m) for m in self.model.at(self._place(name)) if not m.holder
            ]

        def act(chosen, progress):
            if not filtered:
                until = 0 if progress.done else self.model.now + 10
                self.model.facts["purging", self._place(name)] = until
            for place, message in chosen:
                self.model.remove(place, message)
                self.model.tell_sender(message, Class.NACK_Q_PURGED)

        job = bulk.Delete(ADMIN, MessageFilter(), name) if filtered else bulk.Purge(name, ADMIN)
        yield from self._job(job, eligible, act, lambda _: self._is_closed(name), not filtered)

    def _purge_outgoing(self):
        to = parse_name(self.random.choice([self.world.any_queue(None), self.world.list_name]))

        def eligible(_):
            return [
                (s.guid, m)
                for s in self.machine.engine.streams.to(to)
                for m in self.model.at(s.guid)
            ]

        def act(chosen, _):
            for stream, message in chosen:
                self.model.remove(stream, message)
                self.model.fail(message, Class.NACK_PURGED)

        yield from self._job(bulk.PurgeOutgoing(to), eligible, act)

    def _move(self):
        source, _ = self.world.any_place(self.machine, but="acks")
        path = self.world.path(self.machine, self.random.choice(["small", "work", "brief"]))
        target = parse_name(path + self.random.choice(["", ";aside"]))

        def eligible(_):
            return [(self._place(source), m) for m in self.model.free(self._place(source))]

        def act(chosen, _):
            room = self.model.room(queue := self.model.queue(path))
            for place, message in chosen:
                self.model.remove(place, message)
                self.model.put(self._place(target), message, attempts=0)
            assert self.model.room(queue) >= min(room, 0)

        def may_refuse(messages):
            if self._is_closed(source) or self._place(target) in (None, self._place(source)):
                return True
            return sum(each.units for each in messages) > self.model.room(self.model.queue(path))

        yield from self._job(
            bulk.Move(ADMIN, MessageFilter(), source, target), eligible, act, may_refuse, False
        )

    def _retry(self):
        def eligible(progress):
            return [
                (place, m)
                for place in [(DEAD, XACT_DEAD)[progress.queue]]
                for m in self.model.free(place)
            ]

        def act(chosen, _):
            for place, message in chosen:
                self.model.remove(place, message)
                if message.kind is Class.NACK_NOT_TRANSACTIONAL_MSG:
                    message = replace(
                        message, transaction=str(self.world.number()), priority=0, delay=0
                    )
                self.model.deliver(
                    replace(message, kind=Class.NORMAL, sent=self.model.now, notify=True)
                )

        yield from self._job(
            bulk.Retry(ADMIN, MessageFilter(), None, None), eligible, act, goes_back=False
        )

    def _inspect(self):
        name, place = self.world.any_place(self.machine)
        if place != self._place(name):
            return
        ref, messages, machine = QueueRef(*place), self.model.at(place), self.machine
        ready = [each for each in messages if each.hidden_until is None]
        assert machine.execute(inspection.Count(name, ADMIN)).depth == len(messages)
        scanned = machine.execute(Scan(name, ADMIN, MessageFilter(), 1000, 0, False))
        states = ["locked" if m.holder else "ready" if m in ready else "delayed" for m in messages]
        assert Counter(scanned.states) <= Counter(states)
        assert (len(scanned.states) == len(states)) == (scanned.position is None)
        assert (ref in machine.execute(inspection.OldestAges([ref]))) == bool(ready)
        assert machine.execute(inspection.LatestMessages(ref, 3)).total() == min(len(ready), 3)
        if place[0]:
            assert machine.execute(inspection.FindQueue(name)).id == place[0]
            locked = [each for each in self.model.at((place[0], "")) if each.holder]
            assert len(machine.engine.locks.on(QueueRef(place[0]))) == len(locked)
            assert machine.execute(inspection.MeasureRoom(name)).refusal
        for key, (look, expected) in [
            each for each in self.model.facts.items() if each[0][0] == "note"
        ]:
            assert look(machine.engine) == expected, key
        yield

    def _note(self):
        """Changes one of the small records, and says how `_inspect` can see it."""
        on, guid = self.random.random() < 0.5, self.world.guid()
        name, me, now = (
            parse_name(f"far\\q{guid.int % 3}"),
            self.machine.guid,
            values.from_micros(self.machine.micros),
        )
        path = PathName(self.machine.name, str(guid))
        record = QueueRecord.new(
            QueueInfo(
                path=str(path),
                format_name=str(PublicName(guid)),
                guid=guid,
                machine=me,
                create_time=now,
                modify_time=now,
            )
        )
        other = Machine(guid, str(guid), "", connector=me)
        key, command, look, expected = self.random.choice(
            [
                ("offline", links.SetOffline(on), lambda e: e.taken_offline, on),
                (str(name), links.PauseLink(name, on), lambda e: e.streams.is_paused(name), on),
                (
                    name,
                    directory_cache.RememberQueue(record, [name]),
                    lambda e: e.directory.path_of(name),
                    str(path),
                ),
                (name, directory_cache.ForgetName(name), lambda e: e.directory.path_of(name), ""),
                (
                    "machine",
                    directory_cache.RememberMachines([other]),
                    lambda e: e.directory.machine(guid),
                    other,
                ),
                (
                    "away",
                    SetHubRecord(self.machine.engine.hub.away, str(guid), 7 if on else None),
                    lambda e: e.hub.away.get(str(guid)),
                    7 if on else None,
                ),
                (
                    "public",
                    queues.HostQueues([replace(record, deleted=on)]),
                    lambda e: bool(e.queues.find(path)),
                    not on,
                ),
                (
                    "foreign",
                    queues.HostForeignMachines([other]),
                    lambda e: e.queues.is_here(ConnectorName(guid)),
                    True,
                ),
            ]
        )
        yield from call(
            self.machine,
            command,
            lambda _: self.model.facts.update({("note", key): (look, expected)}),
        )

    def _tidy(self):
        """None of these may change anything that the model knows."""
        yield from call(
            self.machine,
            self.random.choice(
                [
                    bulk.Compact(),
                    ForgetOldOutcomes(""),
                    Nothing(),
                    TakeIdentity(self.machine.guid),
                    missing.ResendMissing(0),
                    missing.ForgetMissing(),
                    missing.ForgetIdleLinks(),
                ]
            ),
            bool,
        )


def _order(message):
    return message.hidden_until is not None, -message.priority, message.uid
