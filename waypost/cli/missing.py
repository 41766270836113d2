"""`waypost missing`: confirmed messages that a restored or replaced machine no longer has."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated

import typer

from waypost.cli import durations
from waypost.cli.shell import Shell, Yes, command, group
from waypost.model.cluster import MachineStatus
from waypost.model.errors import MQError, printable

app = typer.Typer()
missing = group("See and resend messages that a restored or replaced machine had confirmed.")
app.add_typer(missing, name="missing")

_COLUMNS = ["origin", "queue", "count", "since", "until"]
_NONE = "No sender has reported missing messages. One that is away reports when it returns."
_AT_ONCE, _NAMED = 32, 10
_Origins = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ORIGIN]…",
        help="The machines that sent them. Default: all that `missing list` shows.",
    ),
]


@command(missing, "list")
def list_missing(shell: Shell) -> None:
    """List what is missing of the messages that this machine sent or was sent."""
    shell.out.table(_status(shell).missing, _COLUMNS, _NONE)


@command(missing)
def resend(
    shell: Shell,
    origins: _Origins = None,
    since: Annotated[
        datetime | None,
        typer.Option(
            parser=durations.moment,
            metavar="TIME",
            help="Leave out earlier ones. Local time, or as 2026-12-25T09:30Z, or 2h ago.",
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """Have senders send their journal copies of the missing messages again."""
    admin = shell.client.admin

    def resend_from(machine: str) -> dict[str, int]:
        status = admin.status(machine=machine)
        count = sum(each.count for each in status.missing if each.origin == status.name)
        resent = admin.resend_missing(since=since, machine=machine)
        if machine:  # One that has lost its own disk since would never take its report back.
            admin.forget_missing(origin=machine)
        return {"missing": count, "resent": resent}

    question = "Send them again, even those that a program had received before they were lost?"
    sentence = "{origin} had reported {missing:,} missing, and sends {resent:,} from its journal"
    _at_each(shell, origins, question, yes, resend_from, sentence)


@command(missing)
def forget(shell: Shell, origins: _Origins = None, yes: Yes = False) -> None:
    """Stop reporting missing messages, without sending them again."""

    admin = shell.client.admin

    def forget_at(machine: str) -> dict[str, int]:
        sender = machine or admin.status().name
        if origins:  # It may be gone for good.
            admin.forget_missing(origin=sender)
        admin.forget_missing(origin=sender, machine=machine)
        admin.forget_missing(origin=sender)
        return {}

    sentence = "{origin} has forgotten its missing messages"
    _at_each(shell, origins, "Give up on them for good?", yes, forget_at, sentence)


def _status(shell: Shell) -> MachineStatus:
    shell.client.admin.outgoing()  # This refuses a caller whose status would leave them out.
    return shell.client.admin.status()


def _at_each(
    shell: Shell,
    origins: list[str] | None,
    question: str,
    yes: bool,
    work: Callable[[str], dict[str, int]],
    sentence: str,
) -> None:
    """A sender that cannot be reached holds up no other, and makes the exit status 1."""
    status = _status(shell)
    names = list(dict.fromkeys(origins or [each.origin for each in status.missing]))
    if not names:
        return print(_NONE, file=sys.stderr)
    wanted = {name.lower() for name in names}
    count = sum(each.count for each in status.missing if each.origin.lower() in wanted)
    whose = ", ".join(names[:_NAMED]) + " and others" * (len(names) > _NAMED)
    shell.confirm(f"{count:,} message(s) from {whose} are reported missing here. {question}", yes)
    has_failed = False
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        jobs = [pool.submit(work, "" if name == status.name else name) for name in names]
        for name, job in zip(names, jobs, strict=True):
            try:
                result = {"origin": name, **job.result()}
                shell.out.line(sentence.format_map(result), result)
            except MQError as error:
                has_failed = True
                print(printable(f"{name}: {error}"), file=sys.stderr)
    if has_failed:
        raise typer.Exit(1)
    return None
