import inspect
import re
from pathlib import Path

import waypost
from tests.compatibility.surface import ROOT, listing
from tests.helpers import DEAD, waypost_json
from tests.lab.process import eventually
from waypost import aio, msmq

RECORDED = set(Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines())


def test_all_that_was_released_is_still_there():
    assert sorted(RECORDED - set(listing())) == []


def test_every_addition_is_recorded():
    assert sorted(set(listing()) - RECORDED) == [], "Run: make surface"


def test_the_keys_of_json_that_shows_no_python_class(lab):
    machine = lab.machine("m")
    name = machine.client.create_queue("./private$/q").path
    machine.client.send(name, "expires", time_to_be_received=0.001)
    machine.client.send(name, "stays")
    eventually(machine.client.open(DEAD).depth)
    for command, keys in (
        (["search", name], "lookup_id id arrived_time label correlation_id state size"),
        (["dead-letters"], "name group count reason message_class destination path"),
        (["move", name, f"{name};aside"], "count"),
        (["compact"], "freed"),
    ):
        (row,) = waypost_json(machine, *command)
        assert row.keys() == set(keys.split())


def test_every_public_class_and_function_is_documented():
    exported = [getattr(m, name) for m in (waypost, aio, msmq) for name in m.__all__]
    assert [each for each in exported if callable(each) and not inspect.getdoc(each)] == []


def test_the_manuals_links_lead_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
            broken += [(page.name, file, anchor)] * (
                not target.exists() or anchor not in ("", *anchors)
            )
    assert broken == []
