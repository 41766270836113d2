"""The keys of JSON that shows no Python class, so that surface.txt cannot record them."""

import json
import re

from tests.helpers import DEAD, waypost_json
from tests.lab.process import eventually
from tests.lab.secure import SecureCluster

# In an order in which each works. FOLDER stands for a folder of the test's.
COMMANDS = {
    "search ./q": "lookup_id id arrived_time label correlation_id state size",
    "dead-letters": "name group count reason message_class destination path",
    "send ./q one": "id",
    "send ./q --lines": "count",
    "move ./q ./q;aside": "count",
    "queue acl owner ./q bob": "path owner",
    "queue purge ./q --yes": "count",
    "apply FOLDER/queues.yaml": "action path keys",
    "distribution-list create all ./q": "name guid format_name alias members",
    "outgoing pause beta/far": "destination paused",
    "outgoing purge beta/far --yes": "count",
    "outgoing resume beta/far": "destination paused",
    "missing resend beta --yes": "origin missing resent",
    "missing forget beta --yes": "origin",
    "machine show beta": "name guid address server via dials_out edge connector",
    "machine invite shop --hub 127.0.0.1:1": "name token",
    "directory delay ds 0s": "name delay",
    "directory pause ds": "name paused",
    "directory resume ds": "name paused",
    "directory read-only off": "read_only",
    "backup FOLDER/alpha.db": "file size",
    "compact": "freed",
    "queue delete ./q --yes": "name deleted",
}
AUDIT_LINES = {
    "granted": "result user origin rights queue entry",
    "invited": "event name user",
    "joined": "event name key",
    "revoked": "event name until user",
}


def test_the_keys_of_each_commands_json(lab):
    office = SecureCluster(lab)
    client, root = office.alpha.client, office.authority.flags("root")
    client.create_queue("beta/far")
    name = client.create_queue("./q").path
    client.send(name, "expires", time_to_be_received=0.001)
    client.send(name, "stays")
    eventually(client.open(DEAD).depth)
    (lab.folder / "queues.yaml").write_text("queues: [{path: ./applied}]")
    found = {}
    for command in COMMANDS:
        words = [word.replace("FOLDER", str(lab.folder)) for word in command.split()]
        (row,) = waypost_json(office.alpha, *words, *root)
        found[command] = set(row)
    assert found == {command: set(keys.split()) for command, keys in COMMANDS.items()}


def test_the_keys_of_audit_lines(lab):
    office = SecureCluster(lab)
    client, audit = office.alpha.client, [{"principal": "root", "rights": "send"}]
    client.send(client.create_queue("./q", security={"audit": audit}).path, "order")
    lab.start(office.joined(lab, "shop"))
    client.admin.revoke_certificates("shop")
    eventually(lambda: '"revoked"' in office.alpha.log)
    lines = map(json.loads, re.findall(r"audit (\{.*\})", office.alpha.log))
    found = {line.get("event") or line["result"]: set(line) for line in lines}
    assert found == {kind: set(keys.split()) for kind, keys in AUDIT_LINES.items()}
