"""A machine whose disk is gone, and the queues that are put in place at a start."""

import pytest

from tests.helpers import (
    DEAD,
    contents,
    drained,
    fails_to_start,
    numbered,
    observed,
    outgoing,
    readiness,
    take,
    texts,
)
from tests.lab.process import eventually
from tests.lab.secure import SecureCluster
from waypost import Message

PRIVATE = "DIRECT=OS:alpha\\private$\\till"
QUEUES = """
version: 1
queues:
  - {path: .\\private$\\till, label: Tills}
  - {path: .\\orders, label: Orders}
"""


def queues_flag(lab, text=QUEUES):
    (file := lab.folder / "queues.yaml").write_text(text)
    return ["--queues", str(file)]


def test_a_replaced_hub_takes_its_edges_backlogs_with_nothing_done_at_a_shop(lab):
    office = SecureCluster(lab)
    hub, flags = office.alpha, queues_flag(lab)
    hub.kill()
    hub.flags += flags
    observed(hub)
    before, public = hub.client.admin.status(), hub.client.get_queue("./orders").format_name
    reports = hub.client.create_queue("./reports", label="Not in the file")
    lab.start(shop := office.joined(lab, "shop", RENEW_AFTER_SECONDS=1))
    shop.client.open(public).send_many(Message(each, journal=True) for each in ("lost", "too"))
    eventually(lambda: drained(shop.client))
    hub.lose_disk()
    for name in (public, PRIVATE):
        shop.client.open(name).send_many(numbered(50))

    hub.flags = [each for each in hub.flags if each not in flags]
    hub.start()
    eventually(lambda: "--replace-lost" in readiness(hub)[1])
    assert readiness(hub)[0] == 503
    assert "--replace-lost" in hub.client.admin.status().reason
    assert "--replace-lost" in hub.log
    office.beta.client.send(PRIVATE, "from beta")
    eventually(lambda: outgoing(office.beta.client, PRIVATE).last_error)

    hub.flags += ["--replace-lost", *flags]
    hub.restart()
    eventually(lambda: readiness(hub) == (200, "ok"))
    assert hub.client.admin.status().guid == before.guid
    listed = {each.format_name for each in hub.client.list_queues()}
    assert {public, reports.format_name} < listed
    assert texts(take(hub.client, public, 50)) == numbered(50)
    assert sorted(texts(take(hub.client, PRIVATE, 51))) == sorted([*numbered(50), "from beta"])
    assert contents(shop.client, DEAD) == contents(office.beta.client, DEAD) == []
    (missing,) = eventually(lambda: hub.client.admin.status().missing)
    assert (missing.origin, missing.queue, missing.count) == ("shop", "alpha\\orders", 2)
    assert hub.client.admin.resend_missing(machine="shop") == 2
    assert texts(take(hub.client, public, 2)) == ["lost", "too"]

    eventually(lambda: "Made a CA" in hub.log.rpartition("replaces the lost machine")[2])
    assert not any("old CA" in each for each in hub.client.admin.status().warnings)
    hub.client.send(public, "kept")
    hub.restart()
    assert contents(hub.client, public) == ["kept"]


@pytest.mark.external
def test_it_refuses_while_the_old_machine_lives_or_if_there_is_none(lab):
    old = lab.machine("alpha", ds := lab.directory("ds"))

    def refuses(name, phrase, *flags):
        new = lab.machine(name, flags=["--replace-lost", *flags], start=False)
        new.data = lab.folder / f"new{len(lab.processes)}"
        new.log_file = new.data.with_suffix(".log")
        fails_to_start(new, phrase)

    refuses("alpha", f"still running, at {old.address}. If", "--directory", ds.address)
    old.client.admin.offline()
    refuses("alpha", f"still running, at {old.address}.", "--directory", ds.address)
    old.client.admin.online()
    refuses("alfa", "no queue manager of that name", "--directory", ds.address)
    refuses("alpha", "In a workgroup")
    lab.start(lab.machine("shop", flags=["--hub", old.address], start=False))
    refuses("shop", "still running, elsewhere", "--hub", old.address)
    assert [each.name for each in old.client.admin.machines(fresh=True)] == ["alpha", "shop"]


@pytest.mark.external
def test_it_waits_for_the_directory_and_senders_wait_for_it(lab):
    ds = lab.directory("ds")
    alpha, beta = (lab.machine(name, ds) for name in ("alpha", "beta"))
    alpha.lose_disk()
    name = f"DIRECT=TCP:{alpha.address}\\private$\\till"
    beta.client.send(name, "x")
    observed(alpha)
    eventually(lambda: "--replace-lost" in outgoing(beta.client, name).last_error)
    alpha.kill()
    beta.client.admin.backup(backup := lab.folder / "backup.db")
    for more in ([], ["--replace-lost"]):
        late = lab.machine("alpha", ds, flags=["--restore-from", str(backup), *more], start=False)
        fails_to_start(late, "an earlier start made a new machine")
    ds.kill()
    alpha.flags += ["--replace-lost", *queues_flag(lab)]
    alpha.restart()
    eventually(lambda: f"{ds.address} does not answer" in readiness(alpha)[1])
    assert readiness(alpha)[0] == 503
    ds.start()
    eventually(lambda: readiness(alpha)[0] == 200)
    assert texts(take(alpha.client, name, 1)) == ["x"]


@pytest.mark.external
def test_an_edge_is_replaced_with_a_new_token(lab):
    office = SecureCluster(lab)
    lab.start(shop := office.joined(lab, "shop"))
    prices = office.alpha.client.create_queue("shop/prices").format_name
    shop.lose_disk()
    office.alpha.client.send(prices, "waited")
    shop.flags = [*office.joined(lab, "shop").flags, "--replace-lost"]
    lab.start(shop)
    eventually(lambda: contents(shop.client, prices) == ["waited"])


@pytest.mark.external
def test_a_machine_on_one_disk_is_replaced_by_one_in_postgres(lab, postgres):
    alpha = lab.machine("alpha", lab.directory("ds"))
    orders = alpha.client.create_queue("./orders").format_name
    alpha.lose_disk()
    alpha.flags += ["--replace-lost", "--postgres", postgres.url(postgres.new_database())]
    lab.start(alpha)
    assert [each.format_name for each in alpha.client.list_queues()] == [orders]


def test_a_file_of_queues_is_applied_at_each_start_and_offline_as_far_as_it_can_be(lab):
    ds = lab.directory("ds", start=False)
    alpha = lab.machine("alpha", ds, flags=queues_flag(lab), start=False)

    def labels():
        return [each.label for each in alpha.client.list_queues()]

    alpha.start()
    assert labels() == ["Tills"]
    ds.start()
    eventually(lambda: labels() == ["Orders", "Tills"])
    alpha.client.send(PRIVATE, "kept")
    queues_flag(lab, QUEUES.replace("label: ", "label: New "))
    alpha.restart()
    assert labels() == ["New Orders", "New Tills"]
    assert contents(alpha.client, PRIVATE) == ["kept"]

    alpha.kill()
    queues_flag(lab, QUEUES.replace("label: Tills", "transactional: yes"))
    fails_to_start(alpha, "'transactional' differs")
    queues_flag(lab, QUEUES.replace("label: Orders", "lable: Orders"))
    fails_to_start(alpha, "Line 5, queue")
