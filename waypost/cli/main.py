"""The entry point: it gathers the commands, and turns refusals into one line and an exit status."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from waypost.cli import (
    acl,
    admin,
    backup,
    certs,
    cluster,
    connector,
    demo,
    kubernetes,  # noqa: F401  It adds its command to `certs`.
    lists,
    manifests,
    mending,
    messages,
    missing,
    queues,
    status,
)
from waypost.cli.shell import Shell, command
from waypost.model.errors import MQError, ReceiveTimeout, invalid, printable
from waypost.version import print_if_asked

app = typer.Typer(
    help="Waypost: message queues that you can find by name, and that work on when links fail.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=print_if_asked, is_eager=True
        ),
    ] = False,
) -> None:
    pass


@command(app, "demo", local=True)
def run_demo(shell: Shell) -> None:
    """Show the main job on a throwaway cluster."""
    if shell.out.json:
        raise invalid("The demo is for people to read, and has no JSON.")
    demo.demo(invoke)


queues.queue.add_typer(acl.queue_acl, name="acl")
admin.machine.add_typer(acl.machine_acl, name="acl")
for module in (
    cluster,
    queues,
    messages,
    mending,
    status,
    admin,
    missing,
    lists,
    manifests,
    backup,
    certs,
    connector,
):
    app.add_typer(module.app)


def invoke(arguments: Sequence[str]) -> int:
    try:
        app(list(arguments), prog_name="waypost")
    except SystemExit as exit:
        return int(exit.code or 0)
    except MQError as error:
        for line in (str(error), *getattr(error, "__notes__", ())):
            print(printable(line), file=sys.stderr)
        return 3 if isinstance(error, ReceiveTimeout) else 1
    except OSError as error:
        print(printable(f"waypost: {error}"), file=sys.stderr)
        return 1
    return 0


def main() -> None:
    # gRPC's core logs each broken connection, which the client already deals with.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if not sys.stdout or not sys.stderr:
        sys.exit("waypost: standard output or error is closed. Send it to /dev/null instead.")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(invoke(sys.argv[1:]))


if __name__ == "__main__":
    main()
