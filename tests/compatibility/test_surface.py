import inspect
import re
from pathlib import Path

import waypost
from tests.compatibility.surface import ROOT, listing
from waypost import aio, msmq

RECORDED = set(Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines())


def test_all_that_was_released_is_still_there():
    assert sorted(RECORDED - set(listing())) == []


def test_every_addition_is_recorded():
    assert sorted(set(listing()) - RECORDED) == [], "Run: make surface"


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
