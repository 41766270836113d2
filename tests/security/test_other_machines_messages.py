"""With TLS, a machine is believed only about its own messages. None is lost to that."""

import shutil
import subprocess

from tests.helpers import contents, drained, outgoing, take
from tests.lab.process import eventually
from tests.lab.secure import SecureCluster


def test_another_machines_message_can_be_redirected_to_a_third(lab):
    office = SecureCluster(lab)
    lab.start(gamma := office.machine(lab, "gamma"))
    a, b = office.alpha.client, office.beta.client
    first, second = b.create_queue("./q", max_attempts=1), gamma.client.create_queue("./q")
    a.send(first.format_name, "order")
    with b.open(first.path).consume() as messages:
        next(messages).release()
    assert b.retry(first.path, to=second.format_name) == 1
    (message,) = take(gamma.client, second.path, 1)
    assert (message.text, message.source_machine) == ("order", b.admin.status().guid)


def test_a_transaction_that_is_redirected_under_new_ids_keeps_its_first_and_last(lab):
    office = SecureCluster(lab)
    lab.start(gamma := office.machine(lab, "gamma"))
    a, b = office.alpha.client, office.beta.client
    first, second = b.create_queue("./q", max_attempts=1), gamma.client.create_queue("./q")
    with a.transaction() as tx:
        for label in "abc":
            a.send(first.format_name, label=label, transaction=tx)
    with b.open(first.path).consume() as messages:
        for _ in "abc":
            next(messages).release()
    assert b.retry(first.path, to=second.format_name) == 3
    marks = [
        (each.label, *(each._is_at(f"{end}_number_in_transaction") for end in ("first", "last")))
        for each in take(gamma.client, second.path, 3)
    ]
    assert marks == [("a", True, False), ("b", False, False), ("c", False, True)]


def test_a_renamed_clone_holds_back_the_messages_that_its_original_sends(lab):
    office = SecureCluster(lab)
    original, host = office.alpha, office.beta
    name = host.client.create_queue("./q").format_name
    host.stop()
    original.client.send(name, "order")
    original.stop()
    clone = office.machine(lab, "clone")
    shutil.copytree(original.data, clone.data)
    renewed = subprocess.run([*clone.command(), "--new-identity"], capture_output=True, text=True)
    assert f"Paused the outgoing queue for {name}" in renewed.stderr
    lab.start(host, clone)
    assert outgoing(clone.client, name).state == "paused"
    assert clone.client.admin.purge_outgoing(name) == 1
    clone.client.admin.resume_outgoing(name)
    lab.start(original)
    eventually(lambda: drained(original.client))
    assert contents(host.client, name) == ["order"]
