"""Confirmed messages that a restored or replaced machine no longer has."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from queuemanager.engine.tallies import SENT_LINKS, Report, Tally, summary
from queuemanager.storage.sqlite.migration import open_store
from tests.helpers import (
    DEAD,
    contents,
    drained,
    numbered,
    observed,
    scrape,
    take,
    texts,
    waypost,
    waypost_json,
)
from tests.lab.process import eventually
from waypost import Message
from waypost.v1 import link_pb2 as pb
from waypost.v1.admin_pb2 import MissingMessages
from waypost.wire.codec import encode

ORDERS = "DIRECT=OS:office\\private$\\orders"


class Pair:
    """A shop that dials out to an office, in a workgroup."""

    def __init__(self, lab, **limits):
        self.folder = lab.folder
        self.office = observed(lab.machine("office", start=False))
        flags = ["--hub", self.office.address]
        self.shop = observed(lab.machine("shop", flags=flags, start=False, **limits))
        self.shop.wait_for_mode("workgroup")
        self.office.client.create_queue("./private$/orders")
        self._flags = self.office.flags

    def send(self, bodies, transaction=None, **options):
        options = {"journal": True} | options
        messages = [Message(body, **options) for body in bodies]
        self.shop.client.open(ORDERS).send_many(messages, transaction=transaction)
        eventually(lambda: drained(self.shop.client))

    def backup(self, name="backup"):
        self.office.client.admin.backup(self.folder / name)

    def restore(self, name="backup"):
        self.office.lose_disk()
        self.office.flags = [*self._flags, "--restore-from", str(self.folder / name)]
        self.office.start()

    def both_report(self, *counts):
        for machine in (self.shop, self.office):
            status = machine.client.admin.status
            eventually(lambda: tuple(each.count for each in status().missing) == counts)  # noqa: B023

    def resend(self, count, **options):
        assert self.office.client.admin.resend_missing(machine="shop", **options) == count
        self.both_report()
        eventually(lambda: drained(self.shop.client))


def test_both_ends_report_what_a_restore_lost_and_one_command_sends_it_again(lab):
    office, shop = (pair := Pair(lab)).office, pair.shop
    pair.send(numbered(3))
    pair.backup()
    pair.send(numbered(4, 3))
    pair.send(["no copy"], journal=False)
    sent = list(office.client.open(ORDERS).browse())
    pair.restore()

    pair.both_report(5)  # The shop has nothing new to send.
    for machine, name in ((office, "office\\private$\\orders"), (shop, ORDERS)):
        (missing,) = machine.client.admin.status().missing
        assert (missing.origin, missing.queue) == ("shop", name)
        assert (missing.since, missing.until) == (sent[2].sent_time, sent[-1].sent_time)
        assert f"5 message(s) from shop to {name} were confirmed" in machine.log
        labels = f'origin="shop",queue="{name}"'.replace("\\", "\\\\")
        assert f"waypost_missing_messages{{{labels}}} 5.0" in scrape(machine)
    table = waypost(office, "status").stdout.decode().split("\n\n")[-1].splitlines()
    assert [line.split()[:2] for line in table] == [["MISSING", "ORIGIN"], ["5", "shop"]]

    pair.send(["later"])
    for machine in (office, shop):
        machine.restart()
    pair.both_report(5)
    waypost(office, "missing", "resend", input=b"n\n", status=1)
    eventually(lambda: office.client.admin.status(machine="shop"))
    done = waypost_json(office, "missing", "resend", "--yes")
    assert done == [{"origin": "shop", "missing": 5, "resent": 4}]
    pair.both_report()
    arrived = take(office.client, ORDERS, 8)
    assert texts(arrived) == [*numbered(3), "later", *numbered(4, 3)]
    assert [(m.id, m.sent_time) for m in arrived[4:]] == [(m.id, m.sent_time) for m in sent[3:7]]
    eventually(lambda: contents(shop.client, ".\\Journal$") == texts(arrived))
    assert shop.client.admin.resend_missing() == 0
    waypost(office, "missing", "list", "--as", "alice", status=1)


@pytest.mark.external
def test_a_restore_in_the_middle_of_a_link_with_priorities_and_transactions(lab):
    pair = Pair(lab, BATCH_COUNT=4)
    pair.send(["a"], priority=7)
    pair.backup()
    pair.send(["b", "c"], priority=7)
    with pair.shop.client.transaction() as tx:
        pair.send(numbered(11), tx)
    eventually(lambda: drained(pair.shop.client))
    pair.office.kill()
    pair.shop.client.send(ORDERS, "waited", priority=7, journal=True)
    pair.restore()
    pair.both_report(13)
    eventually(lambda: drained(pair.shop.client))
    pair.resend(13)
    assert contents(pair.office.client, ORDERS) == ["a", "waited", "b", "c", *numbered(11)]


@pytest.mark.external
def test_a_second_loss_adds_to_the_first_and_a_better_backup_takes_from_it(lab):
    pair = Pair(lab)
    pair.backup("empty")
    pair.send(numbered(2))
    pair.backup("better")
    pair.send(numbered(3, 2))
    pair.restore("empty")
    pair.both_report(5)
    pair.send(["5"])
    pair.restore("better")
    pair.both_report(4)
    pair.send(["6"])
    pair.backup()
    pair.send(["7"])
    pair.restore()
    pair.both_report(5)
    pair.resend(5)
    assert sorted(contents(pair.office.client, ORDERS)) == numbered(8)


@pytest.mark.external
def test_the_right_backup_after_a_wrong_one_leaves_nothing_to_send_twice(lab):
    pair = Pair(lab)
    pair.backup("wrong")
    pair.send(numbered(3))
    pair.backup("right")
    pair.restore("wrong")
    pair.both_report(3)
    pair.restore("right")
    pair.both_report()
    pair.resend(0)


@pytest.mark.external
def test_a_copy_that_is_refused_is_kept_and_acknowledgements_leave_no_tally(lab):
    pair = Pair(lab)
    pair.shop.client.create_queue(acks := "./private$/acks")
    pair.send(["x"], dead_letter=False, admin_queue=acks, acknowledge="pos_arrival")
    eventually(lambda: contents(pair.shop.client, acks) and drained(pair.office.client))
    pair.office.client.admin.backup(backup := lab.folder / "office.db")
    with closing(open_store(backup)) as store:
        assert store.load(SENT_LINKS) == []
    pair.office.lose_disk()
    pair.office.start()
    pair.both_report(1)
    pair.resend(1)
    assert contents(pair.shop.client, DEAD) == ["x"]

    pair.office.client.create_queue("./private$/orders")
    pair.send(["y"])
    pair.office.lose_disk()
    pair.office.start()
    pair.both_report(2)
    pair.shop.lose_disk()
    pair.shop.start()
    pair.shop.wait_for_mode("workgroup")
    waypost(pair.office, "missing", "forget", "--yes")
    pair.both_report()


def test_no_figure_from_another_machine_can_overflow_a_status():
    huge = dict.fromkeys(pb.Tally.DESCRIPTOR.fields_by_name, 2**64 - 1)
    tally = Tally.of(pb.Tally(**huge))
    reports = [Report("a", "b", tally.total, tally.first_sent, tally.last_sent)] * 8
    assert encode(summary(reports), MissingMessages).count == 8 * tally.total


@pytest.mark.external
def test_since_leaves_out_older_copies_and_forget_sends_none(lab):
    pair = Pair(lab)
    pair.backup()
    pair.send(["dealt with"])
    since = datetime.now(UTC)
    pair.send(["lost"])
    pair.restore()
    pair.both_report(2)
    pair.resend(0, since=datetime.now(UTC))  # That was a mistake.
    pair.resend(1, since=since)
    assert contents(pair.office.client, ORDERS) == ["lost"]

    pair.restore()
    pair.both_report(3)
    pair.shop.kill()
    assert b"shop: " in waypost(pair.office, "missing", "forget", "--yes", status=1).stderr
    assert waypost_json(pair.office, "missing", "list")
    waypost(pair.office, "missing", "forget", "shop", "--yes", status=1)
    assert not waypost_json(pair.office, "missing", "list")
    pair.office.restart()
    pair.shop.start()
    pair.both_report(3)  # A sender that is still there tells it again.
    waypost(pair.office, "missing", "forget", "--yes")
    pair.both_report()
    assert contents(pair.office.client, ORDERS) == []


@pytest.mark.external
def test_the_hub_notices_a_shops_loss_and_a_restored_sender_reports_nothing_false(lab):
    pair, prices = Pair(lab), "DIRECT=OS:shop\\private$\\prices"
    pair.shop.client.create_queue("./private$/prices")
    pair.shop.client.admin.backup(backup := lab.folder / "shop.db")
    pair.backup()
    for _ in range(2):
        pair.office.client.send(prices, "x")
        eventually(lambda: drained(pair.office.client))
        pair.restore()
    pair.office.client.send(prices, "x")
    eventually(lambda: drained(pair.office.client))
    pair.both_report()
    pair.shop.lose_disk()
    pair.shop.flags += ["--restore-from", str(backup)]
    pair.shop.start()
    pair.both_report(3)
