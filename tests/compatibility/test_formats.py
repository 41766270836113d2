"""What each release stored opens whole, and what a newer one stored is refused untouched."""

import asyncio
import base64
import gzip
import json
import shutil
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from directory.etcd import Etcd
from tests.compatibility.samples import HUB_ORDERS, NOWHERE, in_directory, on_machine
from tests.helpers import refused, take, texts, waypost, waypost_json
from tests.lab.process import eventually, free_address
from tests.lab.secure import ACCOUNT
from waypost import Client
from waypost.model.trust import Token

FIRST, *_ = SAMPLES = sorted(Path(__file__).with_name("samples").iterdir())
each_release = pytest.mark.parametrize("sample", SAMPLES, ids=lambda folder: folder.name)


def unpack(sample, name, folder):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(gzip.decompress((sample / f"{name}.gz").read_bytes()))
    return folder / name


def assert_holds(found, sample, key):
    """A later release may show more of a thing, but never less."""

    def covered(new, old):
        if isinstance(old, dict):
            return {name: covered(new[name], each) for name, each in old.items()}
        return [covered(*p) for p in zip(new, old, strict=True)] if isinstance(old, list) else new

    recorded = json.loads((sample / "seen.json").read_text())[key]
    assert covered(found, recorded) == recorded


def machine_from(lab, sample, directory):
    unpack(sample, "queues.db", lab.folder / "m")
    return lab.machine("m", directory)


@each_release
def test_a_queue_managers_database_and_the_embedded_store(lab, sample):
    unpack(sample, "store.db", lab.folder)
    client = machine_from(lab, sample, lab.directory("ds")).client
    assert_holds(on_machine(client), sample, "machine")
    assert_holds(in_directory(client, True), sample, "embedded")
    (foreign,) = (each for each in client.admin.machines() if each.connector)
    assert texts(take(client, f"CONNECTOR={foreign.guid}", 1)) == ["foreign"]
    client.admin.purge_outgoing(NOWHERE)
    assert "outgoing" in texts(client.open("./DeadLetter$").browse())


@each_release
def test_a_directorys_copy_answers_with_no_store(lab, sample):
    unpack(sample, "copy.db", lab.folder / "ds")
    (etcd := lab.etcd()).kill()
    client = machine_from(lab, sample, lab.directory("ds", etcd)).client
    assert_holds(in_directory(client, False), sample, "embedded")


@each_release
def test_the_etcd_records(lab, sample):
    etcd = lab.etcd()

    async def load():
        store = Etcd([etcd.address])
        for key, value in json.loads((sample / "etcd.json").read_text()).items():
            await store.commit({}, {key.removeprefix("/waypost/v1/"): base64.b64decode(value)})
        await store.close()

    asyncio.run(load())
    client = lab.machine("new", lab.directory("ds", etcd)).client
    found = in_directory(client, True)
    found["machines"] = [each for each in found["machines"] if each[0] != "new"]
    assert_holds(found, sample, "etcd")
    with refused("QUEUE_EXISTS"):
        client.create_queue("m/ORDERS")


@each_release
def test_the_yaml_file(lab, sample):
    machine = lab.machine("m", lab.directory("ds"))
    waypost(machine, "apply", sample / "queues.yaml")
    made = {queue["path"]: queue for queue in waypost_json(machine, "queue", "list")}
    recorded = json.loads((sample / "seen.json").read_text())["machine"]["queues"]
    own = {"format_name", "guid", "machine", "create_time", "modify_time", "depth", "size"}
    own |= {"version", "ready", "delayed", "locked", "poison", "consumers", "arrived", "removed"}
    for queue in (each for each in recorded if "connector$" not in each["path"]):
        assert all(made[queue["path"]][key] == queue[key] for key in queue.keys() - own)


@pytest.mark.parametrize("sample", SAMPLES[1:], ids=lambda folder: folder.name)
def test_a_replaced_hub_its_directory_and_its_edge(lab, sample):
    with tarfile.open(sample / "fleet.tar.gz") as archive:
        archive.extractall(lab.folder, filter="data")

    def files(name):
        names = {"ca": "ca.crt", "cert": f"{name}.crt", "key": f"{name}.key"}
        return {kind: lab.folder / "certs" / file for kind, file in names.items()}

    def with_tls(daemon):
        daemon.flags += [f"--{kind}={file}" for kind, file in files(daemon.name).items()]
        daemon.proof = files("root")
        return daemon

    # The cluster's API server is away, so only the stored keys can check a token.
    (account := lab.folder / "account").mkdir()
    shutil.copy(token := lab.folder / "account.token", account / "token")
    directory = with_tls(lab.directory("ds", start=False))
    hub = with_tls(
        lab.machine("hub", directory, flags=[f"--cluster-tokens={account}"], start=False)
    )
    host, port = free_address().split(":")
    hub.environment = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
    lab.start(directory, hub)
    admin = hub.client.admin
    assert [(m.origin, m.count) for m in admin.status().missing] == [("shop", 1)]
    lab.machine("shop", flags=["--hub", hub.address])
    assert texts(take(hub.client, HUB_ORDERS, 1)) == ["waiting"]
    assert admin.resend_missing(machine="shop") == 1
    assert texts(take(hub.client, HUB_ORDERS, 1)) == ["missing"]
    with Client(hub.address, **files("alice")) as alice, refused("ACCESS_DENIED", "was revoked"):
        alice.admin.status()
    with Client(hub.address, ca=files("root")["ca"], token_file=token) as pod:
        pod.send(HUB_ORDERS, "by token")
    assert [each.sender for each in take(hub.client, HUB_ORDERS, 1)] == [ACCOUNT]
    assert Token.parse((lab.folder / "join.token").read_text()).name == "shop"


@pytest.mark.external
@pytest.mark.parametrize("sample", SAMPLES[1:], ids=lambda folder: folder.name)
def test_a_machine_in_postgres(lab, postgres, sample):
    database = postgres.new_database()
    postgres.load(gzip.decompress((sample / "postgres.sql.gz").read_bytes()), database)
    machine = lab.machine("m", lab.directory("ds"), flags=["--postgres", postgres.url(database)])
    assert_holds(on_machine(machine.client), sample, "postgres")


@pytest.mark.parametrize("name", ["m/queues.db", "ds/copy.db", "store.db"])
def test_a_newer_database_is_refused_untouched(lab, name):
    file = unpack(FIRST, Path(name).name, (lab.folder / name).parent)
    with closing(apsw.Connection(str(file))) as db:
        db.pragma("user_version", 99)
    before = file.read_bytes()
    daemon = lab.machine("m", start=False) if "queues" in name else lab.directory("ds", start=False)
    done = subprocess.run(daemon.command(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, "format 99" in done.stderr, file.read_bytes()) == (1, True, before)


def test_newer_records_stop_a_server_running_or_starting_and_are_left_untouched(lab):
    directory = lab.directory("ds", etcd := lab.etcd())
    eventually(lambda: "servers/ds" in etcd.ctl("get", "--prefix", "/", "--keys-only"))
    etcd.ctl("put", "/waypost/v1/records/control/format", "2")
    before = etcd.ctl("get", "--prefix", "/", "-w", "json")
    assert directory.process.wait(60) == 1
    (other := lab.directory("other", etcd, start=False)).launch()
    assert other.process.wait(60) == 1
    assert all("format '2'" in each.log for each in (directory, other))
    assert etcd.ctl("get", "--prefix", "/", "-w", "json") == before
