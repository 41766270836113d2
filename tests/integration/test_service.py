"""Running as a service: versions, and the systemd unit."""

import configparser
import os
import socket
import subprocess
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest

from tests.helpers import fails_to_start, waypost, waypost_json
from tests.lab.process import accepts, free_address

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize(
    "module", ["waypost.cli.main", "queuemanager.main", "directory.main", "waypost.msmq"]
)
def test_each_program_prints_its_version(module):
    printed = subprocess.check_output([sys.executable, "-m", module, "--version"], text=True)
    assert printed == f"Waypost {VERSION}\n"


def test_what_is_built_apart_has_the_same_version():
    for file in (
        "dotnet/Directory.Build.props",
        "dotnet/PowerShell/Waypost/Waypost.psd1",
        "k8s/base/queuemanager.yaml",
    ):
        assert VERSION in (ROOT / file).read_text()


@pytest.mark.parametrize("flag", ["postgres", "hub", "join", "restore-from"])
@pytest.mark.parametrize("is_variable", [False, True])
def test_an_empty_secret_does_not_start_a_machine_without_it(lab, flag, is_variable):
    machine = lab.machine("m", flags=[] if is_variable else [f"--{flag}", ""], start=False)
    if is_variable:
        machine.environment = {f"WAYPOST_{flag.upper().replace('-', '_')}": ""}
    fails_to_start(machine, "is empty")
    assert not machine.data.exists()


def test_status_has_each_daemons_version(cluster):
    (found,) = waypost_json(cluster.alpha, "status")
    daemons = [each for each in found["machines"] if each["name"] in ("alpha", "beta")]
    assert {each["version"] for each in daemons + found["servers"][:2]} == {VERSION}
    assert VERSION.encode() in waypost(cluster.alpha, "status").stdout


@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_units_command_tells_systemd_once_it_is_ready(tmp_path, word, is_abstract):
    (unit := configparser.ConfigParser()).read(ROOT / "systemd/waypost.service")
    assert unit["Service"]["Type"] == "notify"
    program = Path(sys.executable).with_name(Path(unit["Service"]["ExecStart"]).name)
    variable = unit["Service"]["Environment"].partition("=")[0]
    name, address = f"@{word}" if is_abstract else "notify", free_address()
    variables = {"NOTIFY_SOCKET": name, variable: "data", "WAYPOST_LISTEN": address}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, chdir(tmp_path):
        manager.bind(name.replace("@", "\0"))
        manager.settimeout(40)
        with subprocess.Popen([program], env=os.environ | variables) as daemon:
            try:
                assert (manager.recv(100), accepts(address)) == (b"READY=1", True)
            finally:
                daemon.terminate()
            assert manager.recv(100) == b"STOPPING=1"
    assert daemon.returncode == 0
