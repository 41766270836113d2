"""`waypost backup` and `compact`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from waypost.cli.shell import Shell, command

app = typer.Typer()


@command(app)
def backup(shell: Shell, file: Annotated[Path, Argument(help="Where to write it.")]) -> None:
    """Copy this machine's queues and messages, as they are at one moment, while it runs."""
    with shell.out.progress("Backing up") as progress:
        shell.client.admin.backup(file, progress)
    size = file.expanduser().stat().st_size
    shell.out.line(f"Wrote {size:,} bytes to {file}", {"file": file, "size": size})


@command(app)
def compact(shell: Shell) -> None:
    """Give the free space in this machine's database back to its disk, while it runs."""
    freed = shell.client.admin.compact()
    shell.out.line(f"Freed {freed:,} bytes", {"freed": freed})
