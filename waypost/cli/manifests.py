"""`waypost export` and `apply`."""

import json
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from waypost.cli.queues import warn_of
from waypost.cli.shell import Shell, command
from waypost.model.errors import MQError, printable
from waypost.model.names import CONNECTOR
from waypost.operations.plain import plain

app = typer.Typer()
_DONE = {"create": "Created", "change": "Changed", "keep": "Unchanged"}


@command(app)
def export(shell: Shell) -> None:
    """Write this machine's queues and their rights as YAML, for `apply`."""
    from waypost.operations import manifest

    # Connector queues are left out: each is created again for its foreign machine.
    queues = [q for q in shell.client.list_queues() if f"\\private$\\{CONNECTOR}" not in q.path]
    if shell.out.json:
        return shell.out.table(queues, [], "")
    for info in queues:
        if info.security is None:
            print(printable(f"You may not read the rights of {info.path}."), file=sys.stderr)
    sys.stdout.buffer.write(manifest.write(shell.client.admin.status().name, queues).encode())
    return None


@command(app)
def apply(
    shell: Shell,
    file: Annotated[typer.FileBinaryRead, Argument(help="As `export` writes it, or - for stdin.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
) -> None:
    """Create and change queues until this machine matches a file. It never deletes."""
    from waypost.operations import applying, manifest

    machine = shell.client.admin.status()
    with shell.out.progress("Checking"):
        steps = applying.plan(shell.client, machine, manifest.read(file.read(), machine.name))
    for at, step in enumerate(steps):
        try:
            if not dry_run and step.action != "keep":
                warn_of(step.apply(shell.client))
        except MQError as error:
            error.message = f"Stopped at {step.path}. {error.message}"
            raise
        keys = list(step.properties) if step.action == "change" else []
        values = (
            f"{key} to {json.dumps(plain(step.properties[key]), ensure_ascii=False)}"
            for key in keys
        )
        verb = f"Would {step.action}" if dry_run else _DONE[step.action]
        shell.out.line(
            f"[{at + 1}/{len(steps)}] {verb} {step.path}{': ' * bool(keys)}{', '.join(values)}",
            {"action": step.action, "path": step.path, "keys": keys},
        )
