"""Commands for administrators: modes, outgoing queues, machines and directory servers."""

import sys
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument

from waypost.cli import durations
from waypost.cli.shell import Fresh, QueueName, Shell, Yes, command, group
from waypost.model.cluster import Machine, MachineStatus, Mode, OutgoingQueue, find_machine
from waypost.model.errors import MQError, quote
from waypost.model.names import ConnectorName
from waypost.model.status import Status

app = typer.Typer()
outgoing = group("See, hold and purge the messages that wait for other machines.")
machine = group("See, add and retire machines.")
directory = group("See and steer directory servers.")
app.add_typer(outgoing, name="outgoing")
app.add_typer(machine, name="machine")
app.add_typer(directory, name="directory")

_Server = Annotated[str, Argument(metavar="SERVER", help="A directory server's name.")]


def _mode(shell: Shell, status: MachineStatus) -> None:
    mode = "in a workgroup" if status.mode is Mode.WORKGROUP else status.mode
    shell.out.line(f"{status.name} is {mode}. {status.reason}".strip(), status)


@command(app)
def offline(shell: Shell) -> None:
    """Cut this machine off from the directory and from other machines, until `online`."""
    _mode(shell, shell.client.admin.offline())


@command(app)
def online(shell: Shell) -> None:
    """Bring this machine back after `offline`."""
    _mode(shell, shell.client.admin.online())


@command(outgoing, "list")
def list_outgoing(shell: Shell) -> None:
    """List the outgoing queues, and why each one waits."""
    columns = [
        "destination",
        "path",
        "state",
        "next_hop",
        "depth",
        "oldest_age",
        "rate",
        "round_trip",
        "time_to_drain",
        "next_retry",
        "last_error",
    ]
    queues = shell.client.admin.outgoing()
    rows = queues if shell.out.json else [vars(each) | _in_units(each) for each in queues]
    shell.out.table(rows, columns, "No messages are waiting to go out.")


def _in_units(queue: OutgoingQueue) -> dict[str, str | None]:
    rate, round_trip = queue.bytes_per_second, queue.round_trip
    return {
        "rate": None if rate is None else f"{rate / 125:,.0f} kbit/s",
        "round_trip": None if round_trip is None else f"{round_trip * 1000:,.0f} ms",
    }


@command(outgoing, "pause")
def pause_outgoing(shell: Shell, name: QueueName) -> None:
    """Hold the messages for a destination. Sends to it still succeed."""
    shell.client.admin.pause_outgoing(name)
    shell.out.line(f"Paused {name}", {"destination": name, "paused": True})


@command(outgoing, "resume")
def resume_outgoing(shell: Shell, name: QueueName) -> None:
    """Let a paused destination's messages go."""
    shell.client.admin.resume_outgoing(name)
    shell.out.line(f"Resumed {name}", {"destination": name, "paused": False})


@command(outgoing, "purge")
def purge_outgoing(shell: Shell, name: QueueName, yes: Yes = False) -> None:
    """Make dead letters of the messages that wait for a destination."""
    if any(queue.depth for queue in shell.client.admin.outgoing()):
        shell.confirm(f"Give up on the messages that wait for {name}?", yes)
    with shell.out.progress("Purging"):
        count = shell.client.admin.purge_outgoing(name)
    shell.out.line(f"Purged {count:,} message(s) to the dead letters", {"count": count})


@command(machine, "list")
def list_machines(shell: Shell, fresh: Fresh = False) -> None:
    """List the registered machines."""
    machines = shell.client.admin.machines(fresh=fresh)
    columns = ["name", "address", "guid", "server"]
    columns += [
        name
        for name in ("via", "dials_out", "edge", "connector")
        if any(vars(m)[name] for m in machines)
    ]
    shell.out.table(machines, columns, "No machine is registered.")


@command(machine, "show")
def show_machine(
    shell: Shell,
    name: Annotated[str, Argument(help="A machine's name. Default: this one, in full.")] = ".",
) -> None:
    """Show a machine."""
    status = shell.client.admin.status()
    if name.strip().lower() in (".", status.name.lower()):
        return shell.out.record(status)
    fields = vars(registered(shell, name))
    shown = ("name", "guid", "address", "server", "via", "dials_out", "edge", "connector")
    return shell.out.record({key: fields[key] for key in shown})


def registered(shell: Shell, name: str, fresh: bool = False) -> Machine:
    name = shell.client.admin.status().name if name.strip() == "." else name.strip()
    if not (found := find_machine(shell.client.admin.machines(fresh=fresh), name)):
        raise MQError(
            Status.MQ_ERROR_MACHINE_NOT_FOUND,
            f"No machine {quote(name)} is registered. `waypost machine list` shows them.",
        )
    return found


@command(machine)
def add_foreign(
    shell: Shell,
    name: Annotated[str, Argument(help="A name for it, as in its queues' paths.")],
    connector: Annotated[
        str, typer.Option(metavar="MACHINE", help="Where its messages are to wait.")
    ],
) -> None:
    """Register a computer that runs another messaging system."""
    added = shell.client.admin.add_foreign_machine(name, connector=connector)
    format_name = str(ConnectorName(added.guid))
    sentence = f"Added {added.name}. Its messages wait at {format_name}"
    shell.out.line(sentence, {"format_name": format_name, **vars(added)})


@command(machine, "remove")
def remove_machine(shell: Shell, name: Annotated[str, Argument(help="Its name or GUID.")]) -> None:
    """Retire a stopped machine or any edge, free its name and unlist its queues."""
    wanted = name.strip().strip("{}").lower()
    machines = shell.client.admin.machines(fresh=True)
    known = next((m for m in machines if str(m.guid) == wanted), None) or find_machine(
        machines, wanted
    )
    shell.client.admin.remove_machine(name)
    sentence = f"Removed {name}"
    if known and known.edge:
        sentence += ", and revoked its certificates"
    elif known and not known.connector:
        sentence += f". With TLS its key still works, until `waypost certs revoke {known.name}`"
    shell.out.line(sentence, {"name": name, "retired": True})


@command(machine)
def invite(
    shell: Shell,
    names: Annotated[list[str], Argument(help="A name for each new machine.")],
    hub: Annotated[
        str, typer.Option(metavar="HOST:PORT,…", help="Where they are to dial this machine.")
    ],
) -> None:
    """Print a token for `waypost-queuemanager --join`, one a line. Each works once, for a day."""
    if len({name.strip().lower() for name in names}) < len(names):
        raise typer.BadParameter(
            "A name is there twice, and its second token would void its first."
        )
    machines = []
    with suppress(MQError):
        machines = shell.client.admin.machines()
    for name in names:
        token = shell.client.admin.invite_machine(name, hub=hub)
        if known := find_machine(machines, name.strip()):
            print(
                f"{known.name} is registered. On a new computer, add --replace-lost to --join, or "
                f"else run `waypost machine remove {known.name}` and invite it again.",
                file=sys.stderr,
            )
        shell.out.line(token, {"name": name, "token": token})


@command(directory, "status")
def directory_status(shell: Shell) -> None:
    """Show each directory server, its delay, what it holds back, and its link to etcd."""
    columns = ["name", "address", "alive", "delay", "paused", "held", "oldest_held_age", "linked"]
    servers = shell.client.admin.directory_servers()
    columns += [name for name in ("read_only", "link_error") if any(vars(s)[name] for s in servers)]
    shell.out.table(servers, columns, "No directory server is registered.")


@command(directory, "remove")
def remove_server(shell: Shell, name: _Server) -> None:
    """Forget a directory server that is gone."""
    shell.client.admin.remove_directory_server(name)
    shell.out.line(f"Removed {name}", {"name": name, "removed": True})


@command(directory)
def delay(
    shell: Shell,
    name: _Server,
    delay: Annotated[
        float, Argument(parser=durations.duration, metavar="DURATION", help="Such as 5s.")
    ],
) -> None:
    """Make a server show other servers' changes only after a delay."""
    shell.client.admin.set_replication(name, delay=delay)
    shell.out.line(f"{name} has a delay of {delay:g} s", {"name": name, "delay": delay})


@command(directory)
def pause(shell: Shell, name: _Server) -> None:
    """Make a server hold other servers' changes until it is resumed."""
    shell.client.admin.set_replication(name, paused=True)
    shell.out.line(f"Paused {name}", {"name": name, "paused": True})


@command(directory)
def resume(shell: Shell, name: _Server) -> None:
    """End a pause. The server's delay still applies."""
    shell.client.admin.set_replication(name, paused=False)
    shell.out.line(f"Resumed {name}", {"name": name, "paused": False})


class Switch(StrEnum):
    ON = "on"
    OFF = "off"


@command(directory)
def read_only(shell: Shell, state: Annotated[Switch, Argument(case_sensitive=False)]) -> None:
    """Make every server refuse writes, or take them again."""
    shell.client.admin.set_read_only(on := state is Switch.ON)
    shell.out.line(f"The directory is {'read-only' if on else 'writable'}", {"read_only": on})
