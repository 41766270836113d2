"""What an MSMQ estate brings with it: retired servers' names, and multicast to private queues."""

import pytest

from tests.helpers import contents, drained, fails_to_start, refused, take, texts
from tests.lab.process import eventually
from tests.lab.secure import SecureCluster

# The address is on loopback, so a machine that took it at its word would dial nothing outside.
OLD = ["--also-known-as", " OldServer, old.example., 127.0.0.9"]
NAMES = [
    "OLDSERVER/private$/q",
    "DIRECT=OS:old.example/private$/q",
    "DIRECT=TCP:127.0.0.9/private$/q",
]
GROUP = "234.7.7.7:8001"


def test_old_names_reach_their_heir_from_itself_from_others_and_from_shops(lab):
    directory = lab.directory("ds")
    heir, other = lab.machine("heir", directory, flags=OLD), lab.machine("other", directory)
    shops = [
        lab.machine(f"shop{n}", flags=["--hub", hub.address]) for n, hub in enumerate((heir, other))
    ]
    for shop in shops:
        shop.wait_for_mode("online")
    heir.client.create_queue("oldserver/private$/q")
    assert other.client.create_queue("oldserver/public").path == "heir\\public"
    for sender in (heir, other, *shops):
        for name in NAMES:
            sender.client.send(name, name)
        sender.client.send("oldserver/public", sender.name)
        assert sorted(texts(take(sender.client, "heir/private$/q", 3))) == sorted(NAMES)
        assert texts(take(sender.client, "old.example/public", 1)) == [sender.name]


def test_in_a_workgroup_a_hub_and_its_shops_answer_to_their_old_names(lab):
    hub = lab.machine("hub", flags=OLD)
    shop, other = (
        lab.machine(name, flags=["--hub", hub.address, "--also-known-as", f"old-{name}"])
        for name in ("shop", "other")
    )
    for machine in (hub, shop, other):
        machine.wait_for_mode("workgroup")
        machine.client.create_queue("./private$/q")
    for name in NAMES:
        shop.client.send(name, "up")
    for sender in (hub, other):
        sender.client.send("old-shop/private$/q", "down")
    assert texts(take(hub.client, "./private$/q", 3)) == ["up"] * 3
    assert texts(take(shop.client, "./private$/q", 2)) == ["down"] * 2


def test_a_real_name_beats_an_alias_and_a_shared_alias_is_refused(lab):
    directory = lab.directory("ds")
    one, two = (lab.machine(n, directory, flags=["--also-known-as", "old,real"]) for n in "ab")
    real, sender = lab.machine("real", directory), lab.machine("sender", directory)
    real.client.create_queue("./private$/q")
    sender.client.send("real/private$/q", "x")
    assert texts(take(real.client, "./private$/q", 1)) == ["x"]
    with refused("INVALID_OWNER", f"{one.name} and {two.name} are all known as 'old'"):
        sender.client.send("old/private$/q", "x")


def test_an_edges_alias_counts_only_on_that_edge(lab):
    office = SecureCluster(lab)
    (edge := office.joined(lab, "till")).flags += ["--also-known-as", "payroll"]
    lab.start(edge)
    assert edge.client.create_queue("payroll/private$/q").path == "till\\private$\\q"
    assert [each.also_known_as for each in office.alpha.client.admin.machines()] == [()] * 3


@pytest.mark.parametrize("alias", ["old:7801", ".", "a b"])
def test_an_alias_that_is_no_host_is_refused(lab, alias):
    fails_to_start(lab.machine("m", flags=["--also-known-as", alias], start=False), "also-known-as")


def test_private_queues_join_and_leave_a_multicast_address(lab):
    directory = lab.directory("ds", lab.etcd())
    a, b = lab.machine("a", directory), lab.machine("b", directory)

    def send(text):
        a.client.send(f"MULTICAST={GROUP}", text)
        eventually(lambda: drained(a.client))

    a.client.create_queue("./public", multicast_address=GROUP)
    for machine in (a, b):
        assert not machine.client.create_queue("./private$/q", multicast_address=GROUP).warnings
    b.client.create_queue("./private$/other", multicast_address="234.7.7.7:800")
    send("all")
    b.client.update_queue("./private$/q", multicast_address=None)
    send("not b")

    b.client.admin.offline()
    b.client.update_queue("./private$/q", multicast_address=GROUP)
    b.client.admin.online()
    eventually(lambda: send("b again") or "b again" in contents(b.client, "./private$/q"))
    assert contents(b.client, "./private$/q") == ["all", "b again"]
    assert contents(b.client, "./private$/other") == []
    for name in ("./public", "./private$/q"):
        assert contents(a.client, name)[:3] == ["all", "not b", "b again"]
    assert a.client.admin.status().dead_letters == 0


def test_in_a_workgroup_multicast_reaches_the_machines_own_queues(client, path):
    with refused("UNSUPPORTED_OPERATION", "workgroup"):
        client.send("MULTICAST=234.7.7.8:1", "nobody")
    for name in (path, path + "2"):
        client.create_queue(name, multicast_address="234.7.7.8:1")
    client.send("MULTICAST=234.7.7.8:1", "x")
    assert contents(client, path) == contents(client, path + "2") == ["x"]
