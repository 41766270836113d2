"""Writes a sample of each stored format: `python -m tests.compatibility.samples NEW_FOLDER`.

A release that changes a format adds a folder under samples/. The older ones are never edited.
"""

import asyncio
import base64
import gzip
import io
import json
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tests.helpers import drained, outgoing, waypost
from tests.lab.daemons import Lab
from tests.lab.postgres import Postgres
from tests.lab.process import eventually
from tests.lab.secure import ISSUER, Authority
from waypost import SINGLE
from waypost.model.callers import DIRECTORIES, MACHINES
from waypost.operations.plain import message_fields, plain
from waypost.serving.cluster_tokens import ClusterTokens

NOWHERE = "DIRECT=TCP:127.0.0.1:1\\private$\\far"
HUB_ORDERS = "DIRECT=OS:hub\\orders"
CENTURY = 100 * 365 * 86_400
PLACES = ["./orders", "./orders;JOURNAL", "./private$/notes", "./private$/notes;poison"]
PLACES += ["./Journal$", "./DeadLetter$", "./XactDeadLetter$"]
SINCE_THE_START = ("arrived", "removed")


def on_machine(client):
    """All that a user can see of a queue manager's database."""
    return plain(
        {
            "guid": client.admin.status().guid,
            "queues": [
                {key: value for key, value in plain(each).items() if key not in SINCE_THE_START}
                for each in client.list_queues()
            ],
            "messages": {p: list(map(message_fields, client.open(p).browse())) for p in PLACES},
            "outgoing": [(q.destination, q.state, q.depth) for q in client.admin.outgoing()],
        }
    )


def in_directory(client, fresh):
    """All that a user can see of the directory's records."""
    machines, servers = client.admin.machines(), client.admin.directory_servers()
    return plain(
        {
            "queues": list(client.lookup(fresh=fresh)),
            "machines": [(m.name, m.guid, m.connector, m.security) for m in machines],
            "lists": client.admin.distribution_lists(fresh=fresh),
            "servers": [(server.name, server.delay) for server in servers],
        }
    )


def stock(client):
    audit = [{"principal": "bob", "rights": "peek"}]
    orders = client.create_queue(
        "./orders", label="Orders é", transactional=True, journal=True, security={"audit": audit}
    )
    notes = client.create_queue(
        "./private$/notes", max_attempts=1, quota_kib=99, multicast_address="234.1.1.2:8001"
    ).path
    client.create_queue("./jobs", ack_timeout=300, retry_delay=1.5)
    client.create_queue("./prices", multicast_address="234.1.1.1:8001", base_priority=-2)
    client.delete_queue(client.create_queue("./gone").path)
    client.admin.add_foreign_machine("other", connector=".")
    client.send(client.create_queue("other/jobs").path, "foreign")
    client.admin.create_distribution_list("all", [orders.path, notes])
    client.admin.set_machine_security(".", {"access": [{"principal": "bob", "rights": "full"}]})
    client.admin.set_replication("ds", delay=2.5)
    for text in ("received", "rejected", "waiting"):
        client.send(orders.path, text, transaction=SINGLE, journal=True)
    client.open(orders.path).receive()
    for name, verdict in ((orders.path, "reject"), (notes, "reject"), (notes, "release")):
        client.send(notes, verdict)
        with client.open(name).consume() as messages:
            getattr(next(messages), verdict)()
    options = {"label": "L", "priority": 7, "correlation_id": "c", "headers": {"k": "v"}}
    client.send(notes, b"\0\xff", response_queue=orders.path, extension=b"\1", **options)
    client.send(notes, "delayed for a century", delay=CENTURY)
    client.send(notes, "large " * 2000, time_to_be_received=CENTURY, idempotency_key="once")
    client.send(
        f"{orders.format_name},{client.open(notes).format_name}", "shared " * 50, transaction=SINGLE
    )
    client.admin.pause_outgoing(NOWHERE)
    client.send(NOWHERE, "outgoing")
    eventually(lambda: outgoing(client, NOWHERE).depth)


def fleet(folder):
    """The folders of a directory, a hub and an edge, with tokens of both kinds.

    The hub has revoked alice, and has been replaced. One message is missing, and one waits.
    """
    with Lab(folder) as lab:
        authority = Authority(folder / "certs", CENTURY)
        directory = authority.protect(lab.directory("ds", start=False), DIRECTORIES)
        hub = lab.machine("hub", directory, start=False, EDGE_CERTIFICATE_SECONDS=CENTURY)
        lab.start(directory, authority.protect(hub, MACHINES))
        authority.issue("alice")
        hub.client.admin.revoke_certificates("alice")
        hub.client.create_queue("./orders")
        token = hub.client.admin.invite_machine("shop", hub=hub.address)
        (shop := lab.machine("shop", flags=["--join", token])).wait_for_mode("online")
        shop.client.send(HUB_ORDERS, "missing", journal=True)
        eventually(lambda: drained(shop.client))
        hub.lose_disk()
        hub.flags.append("--replace-lost")
        lab.start(hub)
        eventually(lambda: hub.client.admin.status().missing)
        hub.client.admin.invite_machine("unused", hub=hub.address)
        hub.stop()
        shop.client.send(HUB_ORDERS, "waiting")
        for daemon in (shop, directory):
            daemon.stop()
    (folder / "join.token").write_text(token)
    (folder / "account.token").write_text(authority.token(exp=time.time() + CENTURY))
    keys = json.loads((folder / "certs/jwks.json").read_text())
    asyncio.run(ClusterTokens(folder, hub.data, "waypost").remember(ISSUER, keys))
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for pattern in ("**/*.crt", "**/*.key", "**/*.db", "**/*.json", "**/*.pem", "*.token"):
            for file in folder.glob(pattern):
                entry = tarfile.TarInfo(str(file.relative_to(folder)))
                entry.size, entry.mode = file.stat().st_size, 0o600
                archive.addfile(entry, io.BytesIO(file.read_bytes()))
    return packed.getvalue()


def write(target):
    with tempfile.TemporaryDirectory() as name, Lab(folder := Path(name)) as lab:
        machine = lab.machine(
            "m", directory := lab.directory("ds"), flags=["--also-known-as", "old"]
        )
        stock(client := machine.client)
        seen = {"machine": on_machine(client), "embedded": in_directory(client, True)}
        files = {"queues.yaml": waypost(machine, "export").stdout}
        for daemon in (machine, directory):
            daemon.stop()
        for file in (machine.data / "queues.db", directory.data / "copy.db", folder / "store.db"):
            files[f"{file.name}.gz"] = gzip.compress(file.read_bytes(), mtime=0)
    with tempfile.TemporaryDirectory() as name, Lab(Path(name)) as lab:
        stock(client := lab.machine("m", lab.directory("ds", etcd := lab.etcd())).client)
        seen["etcd"] = in_directory(client, True)
        pairs = json.loads(etcd.ctl("get", "--prefix", "/waypost/", "-w", "json"))["kvs"]
        records = {base64.b64decode(pair["key"]).decode(): pair["value"] for pair in pairs}
    with tempfile.TemporaryDirectory() as name, Lab(Path(name)) as lab:
        postgres = lab.add(Postgres("postgres", lab.folder))
        machine = lab.machine("m", lab.directory("ds"), flags=["--postgres", postgres.url()])
        stock(machine.client)
        seen["postgres"] = on_machine(machine.client)
        machine.stop()
        files["postgres.sql.gz"] = gzip.compress(postgres.dump(), mtime=0)
    with tempfile.TemporaryDirectory() as name:
        files["fleet.tar.gz"] = fleet(Path(name))
    files |= {
        f"{n}.json": json.dumps(v, indent=1).encode()
        for n, v in (("etcd", records), ("seen", seen))
    }
    target.mkdir(parents=True)
    for name, content in files.items():
        (target / name).write_bytes(content)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
