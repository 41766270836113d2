"""`waypost status`, `explain` and `console`."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from waypost.cli.shell import QueueName, Shell, command
from waypost.model.errors import printable
from waypost.operations.survey import survey

app = typer.Typer()
_FULLEST = 10


@command(app)
def status(shell: Shell) -> None:
    """Show the cluster: machines, directory servers, the fullest queues, and what is stuck."""
    found, out = survey(shell.client), shell.out
    if out.json:
        return out.line("", found)
    machines = [
        vars(each)
        | {
            "machine": each.name + " (here)" * (each.name == found.here),
            "queues": None if each.queues is None else len(each.queues),
            "address": each.shown_address,
            "outgoing": each.waiting,
        }
        for each in found.machines
    ]
    columns = ["machine", "mode", "address", "via", "queues", "outgoing", "dead_letters", "poison"]
    columns.append("version")
    shown = [c for c in columns if c not in ("via", "poison") or any(m[c] for m in machines)]
    out.table(machines, shown, "")
    for each in found.machines:
        if each.reason:
            print(printable(f"{each.name}: {each.reason}"))
        if each.active_address:
            standbys = ", ".join(each.standbys) or "none"
            print(
                printable(f"{each.name}: Active at {each.active_address}. Standing by: {standbys}.")
            )
    warned = [(each.name, each.warnings) for each in found.machines]
    for name, warnings in warned + [(each.name, each.warnings) for each in found.servers]:
        for warning in warnings:
            print(printable(f"{name}: {warning}"))
    queues = sorted(
        (queue for each in found.machines for queue in each.queues or ()),
        key=lambda q: (not q.poison, -(q.depth or 0)),
    )
    stuck = [
        {"from": each.name, "to": link.path or link.destination, **vars(link)}
        for each in found.machines
        for link in each.outgoing
        if link.depth or link.state == "paused"
    ]
    # Both ends report them.
    missing = {
        (lost.origin, lost.count, lost.since, lost.until): {"missing": lost.count, **vars(lost)}
        for each in found.machines
        for lost in each.missing
    }
    servers = [vars(each) | {"directory": each.name} for each in found.servers]
    of_servers = ["alive", "linked", "delay", "paused", "held", "oldest_held_age", "version"]
    sections: list[tuple[list[Any], list[str]]] = [
        (servers, ["directory", *of_servers]),
        (queues, ["path", "depth", "delayed", "locked", "poison", "consumers", "label"]),
        (stuck, ["from", "to", "state", "depth", "last_error"]),
        (list(missing.values()), ["missing", "origin", "queue", "since", "until"]),
    ]
    for rows, columns in sections:
        if rows:
            print()
            out.table(rows[:_FULLEST], columns, "")
        if len(rows) > _FULLEST:
            print(f"… and {len(rows) - _FULLEST:,} more, which --json shows")
    return None


@command(app)
def explain(
    shell: Shell,
    name: QueueName,
    machine: Annotated[str, typer.Option(help="Start from this machine. For administrators.")] = "",
) -> None:
    """Say why a message is not arriving. Exits with 1 if a step on its way fails."""
    findings = shell.client.explain(name, machine=machine)
    for each in findings:
        if shell.out.json:
            shell.out.line("", each)
        else:
            mark = typer.style("FAIL", fg="red") if each.failed else typer.style("ok  ", fg="green")
            typer.echo(f"{mark}  {each.step:17} {printable(each.detail)}")
    if findings[-1].failed:
        raise typer.Exit(1)


@command(app)
def console(
    shell: Shell,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0: any.")] = 7800,
    login: Annotated[
        bool, typer.Option("--login", help="Let in only those who have the address that it prints.")
    ] = False,
) -> None:
    """Serve a web page that shows and mends the cluster, with your rights, until Ctrl-C."""
    import asyncio

    from waypost.console.server import serve

    def announce(url: str) -> None:
        shell.out.line(f"The console is at {url}", {"url": url})

    with suppress(KeyboardInterrupt):
        asyncio.run(serve(shell.client, port, login, announce))
