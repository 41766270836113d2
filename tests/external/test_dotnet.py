"""Waypost.Messaging, on .NET 8 and under Mono. The tests themselves are in dotnet/Tests."""

import os
import re
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest

from tests.compatibility.surface import assert_recorded
from tests.helpers import CLI, in_background
from tests.lab import dotnet
from tests.lab.process import free_address
from tests.lab.secure import Authority
from waypost.cli.certs import make
from waypost.model.callers import MACHINES

ECHO = """
import sys, win32com.client
info = win32com.client.Dispatch("MSMQ.MSMQQueueInfo")
info.PathName = sys.argv[1]
for message in [info.Open(1, 0).Receive() for _ in range(int(sys.argv[2]))]:
    message.Body *= 2
    message.Send(info.Open(2, 0))
"""

each_runtime = pytest.mark.parametrize("runtime", dotnet.RUNTIMES)
pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def _tools(tool):
    tool("dotnet"), tool("mono")


def run(runtime, tests, server, variables={}, **names):  # noqa: B006
    """`names` are for the Python that the tests ask to have run."""
    variables = {"WAYPOST_SERVER": server, **variables}
    return dotnet.run_tests(runtime, tests, lambda code: eval(code, names), variables)


@each_runtime
@pytest.mark.parametrize("tests", ["Queues", "Messages", "Transactions"])
def test_the_api(cluster, tmp_path, runtime, tests):
    def echo_by_script(path, count):
        (script := tmp_path / "echo.py").write_text(ECHO)
        command = [sys.executable, "-m", "waypost.msmq", script, path, str(count)]
        subprocess.run(command, env=os.environ | {"WAYPOST_SERVER": server}, check=True)

    server, names = cluster.alpha.address, {"cluster": cluster, "client": cluster.a}
    # A decimal comma, and a zone that is not UTC, must change nothing.
    abroad = {"LANG": "de_DE.UTF-8", "TZ": "Asia/Kolkata"}
    run(runtime, tests, server, abroad, echo_by_script=echo_by_script, **names)


def test_leases_that_outlast_their_time(solo):
    run("net8.0", "Slow", solo.address, client=solo.client)


@each_runtime
def test_every_call_outlasts_an_outage_and_takes_effect_once(lab, runtime):
    proxy = lab.proxy(machine := lab.machine("m"))

    def lose_reply(marker, then=proxy.cut):
        """The connection breaks once the queue manager has begun to answer."""
        proxy.trap(marker, "reply")
        in_background(lambda: proxy.swallowed.wait(40) and then())

    def restart_and_take(path):
        proxy.down()
        machine.restart()
        machine.client.open(path).receive(0)
        proxy.mend()

    names = {"lose_reply": lose_reply, "restart_and_take": restart_and_take, "proxy": proxy}
    server = f"{free_address()},{proxy.address}"
    run(runtime, "Outages", server, machine=machine, client=machine.client, **names)


@each_runtime
def test_tls_certificates_and_tokens(lab, runtime):
    authority = Authority(certs := lab.folder / "certs")
    Authority(certs / "other")
    subprocess.run([*CLI, "certs", "issue", "alice", "--pfx", "--dir", certs], check=True)
    (certs / "token").write_text(authority.token() + "\n")
    machine = authority.protect(lab.machine("m", start=False), MACHINES)
    make(certs, "m", "m", [MACHINES], ["localhost"], timedelta(days=1))
    lab.start(machine)
    variables = {"CERTS": certs, "XDG_CONFIG_HOME": lab.folder}
    if runtime == "net48":
        trust = [dotnet.mono_prefix() / "bin/cert-sync", "--quiet", "--user", certs / "ca.crt"]
        subprocess.run(trust, env=os.environ | variables, check=True)
    run(runtime, "Security", machine.address.replace("127.0.0.1", "localhost"), variables)


def test_the_api_is_as_the_manual_and_the_record_say(cluster):
    reference = dotnet.mono_prefix() / "lib/mono/4.8-api/System.Messaging.dll"
    lines = run("net48", "Surface", cluster.alpha.address, {"REFERENCE": reference})
    members = [line.split(maxsplit=4)[1:] for line in lines if line.startswith("member ")]
    extras = [line.removeprefix("extra ").strip() for line in lines if line.startswith("extra ")]
    assert_recorded("dotnet.txt", extras)
    assert {state for state, kind, *_ in members if kind == "enum"} == {"works"}
    counts = Counter(state for state, kind, *_ in members if kind == "class")
    missing = Counter(owner for state, _, owner, _ in members if state == "missing")
    designer = {"QueuePathDialog": 6, "QueuePathEditor": 3}
    assert missing == designer | {"MessageQueueInstaller": 2, "MessageQueuePermission": 1}
    manual = (dotnet.FOLDER.parent / "docs/dotnet.md").read_text()
    stated = [int(each) for each in re.findall(r"^\| (\d+) \(\d+%\) \|", manual, re.MULTILINE)]
    assert stated == [counts[each] for each in ("works", "no-effect", "throws", "missing")]


def test_the_package_is_installed_from_a_folder_and_runs_the_manuals_program(solo, tmp_path):
    dotnet.build()
    options = "-c", "Release", "--disable-build-servers"
    dotnet.dotnet("pack", "Waypost.Messaging", *options, "--no-build", "-o", tmp_path / "packages")
    manual = (dotnet.FOLDER.parent / "docs/dotnet.md").read_text()
    (project := tmp_path / "till").mkdir()
    (project / "nuget.config").write_text(
        '<configuration><packageSources><clear /><add key="own" value="../packages" />'
        "</packageSources></configuration>"
    )
    variables = {"NUGET_PACKAGES": str(tmp_path / "cache"), "WAYPOST_SERVER": solo.address}
    dotnet.dotnet("new", "console", "--no-restore", "--no-update-check", cwd=project)
    (project / "Program.cs").write_text(re.search("```csharp\n(.*?)```", manual, re.DOTALL)[1])
    dotnet.dotnet("add", "package", "Waypost.Messaging", cwd=project, **variables)
    printed = dotnet.dotnet("run", "--disable-build-servers", cwd=project, **variables)
    assert printed.splitlines()[-1] == "two loaves"
