"""Installs the chart as the manual says, and runs each runbook's own commands, under traffic.

The tests share one cluster. Those of `depot` take it through its life, so they must run in order.
"""

import re
import sys
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.external.clusters import ADMIN, at, blocks, new_cluster, traffic
from tests.lab.nodes import ROOT
from tests.lab.postgres import Postgres
from tests.lab.process import Process, eventually

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]
PAGE = "docs/runbooks.md"
ORDERS = [{"path": ".\\orders", "transactional": False}, {"path": ".\\from-shops"}]
VALUES = {
    "machines": {
        "office": {"queues": ORDERS, "hub": {"hosts": ["office-hub.waypost.svc"]}},
        "central": {"queues": ORDERS, "postgres": {"secret": "orders-db-app"}},
        "depot": {"queues": [{"path": ".\\stock", "max_attempts": 1}], "volume": {"size": "40Mi"}},
    },
    "requireZones": True,
}


class Shop(Process):
    def __init__(self, cluster, token):
        super().__init__("shop7", cluster.folder)
        flags = ["--data", self.data, "--listen", self.address, "--join", token]
        self.words = cluster.with_dns([sys.executable, "-m", "queuemanager.main", *flags])

    def command(self):
        return self.words


def run(cluster, heading, machine="office", block=0, check=True, server=None, **variables):
    script = blocks(PAGE, "Runbooks")[0] + blocks(PAGE, heading)[block]
    return cluster.shell(script, check, MACHINE=machine, **at(server or machine), **variables)


def node_of(cluster, prefix):
    return cluster.live(prefix)[0].spec["nodeName"]


def wait_until_online(cluster):
    """Each machine can publish a queue, and so all of the directory works."""
    for machine in ("office", "central"):
        probe = "waypost queue create ./probe --exist-ok; waypost queue delete ./probe --yes"
        eventually(lambda m=machine, p=probe: cluster.shell(p, False, **at(m)) is not None, 120)


@pytest.fixture(scope="module")
def cluster(images, shared_lab):
    with new_cluster(images) as cluster:
        postgres = shared_lab.add(Postgres("orders-db", shared_lab.folder))
        (cluster.folder / "values.yaml").write_text(yaml.dump(VALUES))
        cluster.shell(blocks("docs/kubernetes.md", "Install")[1], REGISTRY="registry.example.com")
        for name in ("orders-db-app", "second", "third"):
            url = postgres.url(postgres.new_database())
            cluster.shell(f"kubectl create secret generic {name} --from-literal=uri={url}")
        cluster.shell(
            "waypost certs issue root --admin\n"
            "helm upgrade waypost k8s/chart --reset-then-reuse-values -f values.yaml\n"
            f"{blocks(PAGE, 'Runbooks')[0]}certificates; settle"
        )
        wait_until_online(cluster)
        invite = (
            "waypost machine invite shop7 --hub office-hub.waypost.svc:443 --json | jq -r .token"
        )
        cluster.shop = cluster.lab.add(Shop(cluster, cluster.shell(invite, **at("office")).strip()))
        yield cluster


@contextmanager
def nothing_lost(cluster):
    """Messages go from a shop to its hub, and each way between a volume and PostgreSQL."""
    shop = {"WAYPOST_SERVER": cluster.shop.address}
    office, central = at("office"), at("central")
    with ExitStack() as stack:
        for route in (
            (shop, "office/from-shops", office, "./from-shops"),
            (office, "central/orders", central, "./orders"),
            (central, "office/orders", office, "./orders"),
        ):
            stack.enter_context(traffic(cluster, *route))
        yield
    wait_until_online(cluster)


def test_pods_are_spread_over_zones_and_each_has_only_its_own_key(cluster):
    for prefix, zones in (("etcd", 3), ("directory", 2), ("central", 2)):
        assert len({cluster.zones[pod.spec["nodeName"]] for pod in cluster.live(prefix)}) == zones
    keys = {
        re.match("[a-z]+", pod.name)[0]: [
            f.read_bytes() for f in pod.mounts["/run/tls"].glob("*.key")
        ]
        for pod in cluster.live()
    }
    assert [len(each) for each in keys.values()] == [1] * 5
    assert len({each[0] for each in keys.values()}) == 5
    # On a busy computer an etcd member's first start can fail. Its next must work.
    eventually(lambda: all(pod.is_ready for pod in cluster.live("etcd")))
    assert [pod.name for pod in cluster.live() if pod.crashes > ("etcd" in pod.name)] == []


def test_an_application_calls_with_its_service_accounts_token(cluster):
    script = """
        kubectl create serviceaccount till; kubectl create token till --audience=waypost > token
        waypost send ./orders hello --ca certs/ca.crt --token-file token --server office.waypost.svc
    """
    cluster.shell(script)
    received = cluster.shell("waypost receive ./orders --json", **at("office"))
    assert "system:serviceaccount:waypost:till" in received


def test_the_commands_that_only_look(cluster):
    for heading, shown in {
        "A daemon is down": "central",
        "The directory is in trouble": "directory-1",
        "A shop is silent": "shop7",
        "Messages are stuck": "ok ",
        "A queue has no consumer": "consumers",
    }.items():
        assert shown in run(cluster, heading, QUEUE="office\\orders")


def test_poison_is_shown_and_sent_again(cluster):
    cluster.shell("waypost send ./stock bad; waypost move ./stock './stock;poison'", **at("depot"))
    heading = "There are poison messages or dead letters"
    assert "bad" in run(cluster, heading, "depot", QUEUE="./stock")
    assert cluster.shell("waypost receive ./stock --lines", **at("depot")) == "bad\n"


def test_upgrade_and_roll_back(cluster):
    def images():
        return {pod.container["image"] for pod in cluster.live() if "etcd" not in pod.name}

    before = images()
    with nothing_lost(cluster):
        run(cluster, "Upgrade", TAG="next")
        eventually(lambda: images() == {"registry.example.com/waypost:next"})
        run(cluster, "Roll back", TAG="")
        eventually(lambda: images() == before)


def test_a_budget_holds_the_second_etcd_member_and_a_node_is_drained(cluster):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.api.call("POST", f"namespaces/waypost/pods/{name}/eviction", eviction)

    with nothing_lost(cluster):
        cluster.shell("kubectl wait pdb etcd --for=jsonpath='{.status.disruptionsAllowed}'=1")
        evict("etcd-0")
        with pytest.raises(AssertionError, match="disruption budget"):
            evict("etcd-1")
        run(cluster, "Drain a node", NODE=(node := node_of(cluster, "office")))
        assert node_of(cluster, "office") != node


def test_replace_an_etcd_member(cluster):
    others = cluster.live("etcd-0") + cluster.live("etcd-1")
    (broken,) = cluster.live("etcd-2")
    untouched, earlier = [(True, pod.crashes) for pod in others], broken.crashes
    with nothing_lost(cluster):
        (broken.mounts["/var/lib/etcd"] / "data").rename(cluster.folder / "lost")
        broken.process.kill()
        eventually(lambda: broken.crashes > earlier + 1)
        run(cluster, "Replace an etcd member", MEMBER="etcd-2", HEALTHY="etcd-0")
    cluster.shell("kubectl exec etcd-2 -- etcdctl endpoint health --cluster")
    assert cluster.shell("kubectl exec etcd-2 -- etcdctl member list").count(", started,") == 3
    assert [(pod.is_ready, pod.crashes) for pod in others] == untouched


def test_renew_certificates_and_rotate_the_ca(cluster):
    def mounted():
        return (cluster.live("office")[0].mounts["/run/tls"] / "tls.crt").read_bytes()

    cluster.shell("mkdir old; cp certs/root.* old")
    with nothing_lost(cluster):
        old = mounted()
        run(cluster, "Renew certificates")
        eventually(lambda: mounted() != old)
        run(cluster, "Rotate the CA")
        cluster.shell("waypost certs issue root")
        eventually(lambda: "old CA" not in cluster.shell("waypost status", **at("office")), 120)
        run(cluster, "Rotate the CA", block=1)
    old_key = {name: file.replace("certs/root", "old/root") for name, file in ADMIN.items()}
    assert cluster.shell("waypost queue list", False, **at("office") | old_key) is None


def test_grow_a_full_volume(cluster):
    send = "head -c 3000000 /dev/urandom > body; waypost send ./stock --file body"
    sent = next(n for n in range(20) if cluster.shell(send, False, **at("depot")) is None)
    pods = cluster.live("depot")
    run(cluster, "Grow a full volume", "depot", CLAIM="data-depot", SIZE="200Mi")
    eventually(lambda: cluster.shell(send, False, **at("depot")))
    assert cluster.live("depot") == pods
    cluster.shell(f"waypost receive ./stock --count {sent + 1} --timeout 0 >bodies", **at("depot"))


def test_back_up_and_restore(cluster):
    def send(body):
        cluster.shell(f"waypost send depot/stock {body} --journal", **at("office"))
        eventually(lambda: body in cluster.shell(peek, False, **at("depot")) or "")

    peek = "waypost peek ./stock --lines --count 0 --timeout 5"
    send("before")
    run(cluster, "Back up", "depot")
    run(cluster, "Back up", "depot", block=1, NAME="kept")
    send("after")
    run(cluster, "Restore", "depot", STORE="claim=restored", FILE="latest.db")
    assert cluster.shell(peek.replace("5", "0"), **at("depot")) == "before\n"
    eventually(lambda: "office" in run(cluster, "Messages are missing", "depot"), 90)


def test_only_the_oldest_scheduled_backups_are_pruned(cluster):
    folder = cluster.disk("backups-depot", None)
    for day in range(1, 10):
        (folder / f"2020010{day}-000000.db").touch()
    run(cluster, "Back up", "depot", block=1, NAME="backup-depot-1")  # As a CronJob names its own.
    *old, newest, kept, latest = sorted(folder.iterdir())
    assert [file.name[:8] for file in old] == [f"2020010{day}" for day in range(4, 10)]
    assert (kept.name, latest.resolve()) == ("kept.db", newest)


def test_move_a_machine_to_postgresql_and_restore_it_there(cluster):
    depot = at("depot")
    cluster.shell("waypost queue create ./moving", **depot)
    with traffic(cluster, depot, "./moving", depot, "./moving"):
        run(cluster, "Restore", "depot", STORE="postgres.secret=second", FILE="volume")
        eventually(lambda: len(cluster.live("depot")) == 2)
    cluster.shell("waypost queue purge ./stock --yes", **depot)
    run(cluster, "Restore", "depot", STORE="postgres.secret=third", FILE="kept.db")
    assert cluster.shell("waypost receive ./stock --lines", **depot) == "before\n"


def test_scale_down_only_once_nothing_is_left(cluster):
    cluster.shell("waypost send ./stock last", **at("depot"))
    assert run(cluster, "Scale down", "depot", check=False) is None
    cluster.shell("waypost online; waypost receive ./stock --count 0 --timeout 0", **at("depot"))
    assert run(cluster, "Scale down", "depot").endswith("true\n")
    run(cluster, "Scale down", "depot", block=1, server="office")
    assert "depot" not in cluster.shell("waypost machine list", **at("office"))
    cluster.shell("kubectl get pvc data-depot")


def test_lose_a_node(cluster):
    with nothing_lost(cluster):
        cluster.lose(node := node_of(cluster, "office"))
        run(cluster, "Lose a node", NODE=node)
        assert node_of(cluster, "office") != node


def test_every_runbook_with_commands_is_run_here():
    own = (ROOT / "tests/external/test_runbooks.py").read_text()
    headings = re.findall("^## (.*)", (ROOT / PAGE).read_text(), re.M)
    assert [each for each in headings if blocks(PAGE, each) and f'"{each}"' not in own] == []
