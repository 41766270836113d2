"""`waypost send`, `receive` and `peek`."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer
import webencodings
from typer import Argument, Option

from waypost.cli import saved
from waypost.cli.shell import QueueName, Shell, command, duration
from waypost.model import limits
from waypost.model.errors import MQError, invalid, printable
from waypost.model.messages import SINGLE, Selector, nothing_to_read
from waypost.model.short_ids import shortened
from waypost.operations.plain import message_fields

if TYPE_CHECKING:
    from waypost import Message, Queue

app = typer.Typer()


def _options(
    label: Annotated[str | None, Option(help="A short description.")] = None,
    priority: Annotated[int | None, Option(help="0 to 7; 7 goes first. Default: 3.")] = None,
    correlation_id: Annotated[str | None, Option(help="What it answers.")] = None,
    response_queue: Annotated[str | None, Option(metavar="NAME", help="Where to reply.")] = None,
    admin_queue: Annotated[
        str | None, Option(metavar="NAME", help="Where acknowledgements go.")
    ] = None,
    acknowledge: Annotated[
        str | None,
        Option(metavar="KIND,…", help="pos-arrival, pos-receive, neg-arrival or neg-receive."),
    ] = None,
    time_to_reach_queue: Annotated[float | None, duration("How long it may travel.")] = None,
    time_to_be_received: Annotated[float | None, duration("How long it may live.")] = None,
    delay: Annotated[float | None, duration("How long it stays hidden.")] = None,
    journal: Annotated[bool | None, Option(help="Keep a copy on this machine.")] = None,
    dead_letter: Annotated[bool | None, Option(help="Keep it if it fails. Default: yes.")] = None,
    app_specific: Annotated[int | None, Option(help="A number for the application.")] = None,
    extension: Annotated[str | None, Option(help="More data for the application.")] = None,
    header: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
) -> None: ...


def _load(shell: Shell, queue: "Queue", source: BinaryIO, whole: bool, options: Any) -> int:
    """Checks every line before it sends any. What came in one transaction goes in one."""
    with tempfile.TemporaryFile() as spool, shell.out.progress("Loading") as progress:
        # Only a file can be read twice. On Windows, `seekable()` is true of pipes too.
        if not stat.S_ISREG(os.fstat(source.fileno()).st_mode):
            shutil.copyfileobj(source, spool)
            spool.flush()
            source = spool
        total, count = sum(1 for _ in saved.messages(source, options)), 0

        def counted(group: Iterator[tuple[str, "Message"]]) -> Iterator["Message"]:
            for at, (_, message) in enumerate(group, count):
                if not at % 256:
                    progress(at / total)
                yield message

        for together, group in groupby(saved.messages(source, options), lambda m: whole or m[0]):
            try:
                with shell.client.transaction() if together else nullcontext() as transaction:
                    sent = queue.send_many(counted(group), transaction=transaction)
            except MQError as error:
                why = error.message.partition(" The first ")[0]
                error.message = (
                    f"{why} The first {count + error.accepted:,} of {total:,} were loaded."
                )
                if error.in_doubt and not together:
                    error.message += f" The next {error.in_doubt:,} may have been."
                raise
            count += sent
    return count


@command(app, flags=_options)
def send(
    shell: Shell,
    name: QueueName,
    body: Annotated[str | None, Argument(help="The body. Default: standard input.")] = None,
    file: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Read this.")] = None,
    lines: Annotated[bool, Option("--lines", help="Send each line as a message.")] = False,
    from_json: Annotated[
        bool, Option("--from-json", help="Send what `peek --json` wrote, with its properties.")
    ] = False,
    transaction: Annotated[
        bool, Option("--transaction", help="Send it, or all the lines, as one transaction.")
    ] = False,
    idempotency_key: Annotated[
        str | None, Option(metavar="KEY", help="For a day, a repeat with this key sends nothing.")
    ] = None,
    **options: Any,
) -> None:
    """Send a message. It is on this machine's disk when the command succeeds."""
    from waypost import Message

    if (body is not None) + lines + from_json > 1 or (body is not None and file):
        raise invalid("Give a body as an argument, or --lines, or --from-json: one of them.")
    if idempotency_key is not None and (lines or from_json):
        raise invalid("--idempotency-key is for a single message.")
    if headers := options.pop("header", None):
        if not all("=" in each for each in headers):
            raise invalid("A header reads KEY=VALUE.")
        options["headers"] = dict(each.split("=", 1) for each in headers)
    Message(**options)
    queue = shell.client.open(name)
    with file.open("rb") if file else nullcontext(sys.stdin.buffer) as source:
        if from_json:
            count = _load(shell, queue, source, transaction, options)
            return shell.out.line(f"Sent {count:,} message(s)", {"count": count})
        if lines:
            with shell.client.transaction() if transaction else nullcontext() as open_transaction:
                messages = (Message(line, **options) for line in saved.lines(source))
                count = queue.send_many(messages, transaction=open_transaction)
            return shell.out.line(f"Sent {count:,} message(s)", {"count": count})
        data = (
            source.read(limits.BODY + 1) if body is None else body.encode(errors="surrogateescape")
        )
    if len(data) > limits.BODY:
        raise saved.too_large("The input")
    message_id = queue.send(
        data,
        transaction=SINGLE if transaction else None,
        idempotency_key=idempotency_key,
        **options,
    )
    return shell.out.line(f"Sent {message_id}", {"id": message_id})


def _reading(
    timeout: Annotated[
        float | None, duration("How long to wait for each. Default: for ever.")
    ] = None,
    count: Annotated[int | None, Option(min=0, help="How many; 0 for all. Default: 1.")] = None,
    lines: Annotated[bool | None, Option("--lines", help="End each body with a newline.")] = None,
    lookup_id: Annotated[int | None, Option(help="Only this message.")] = None,
    seek: Annotated[
        str | None, Option(metavar="first|last|next|previous", help="Relative to --lookup-id.")
    ] = None,
    correlation_id: Annotated[str | None, Option(help="Only messages that have this.")] = None,
    id: Annotated[str | None, Option("--id", help="Only the message with this id.")] = None,
) -> None: ...


def _show(shell: Shell, message: "Message", lines: bool) -> None:
    if shell.out.json:
        shell.out.line("", message_fields(message))
    elif not sys.stdout.isatty():
        sys.stdout.buffer.write(message.body + b"\n" * lines)
        sys.stdout.buffer.flush()
    else:
        facts = [message.id, message.label]
        if message.message_class:
            facts += [message.message_class.name, f"to {message.destination}", message.reason]
        if not lines:
            typer.secho(printable("  ".join(filter(None, facts))), dim=True)
        text, _ = webencodings.decode(message.body, "utf-8", "backslashreplace")
        print("\n".join(map(printable, text.replace("\r\n", "\n").split("\n"))), flush=True)


@command(app, flags=_reading)
def receive(
    shell: Shell,
    name: QueueName,
    timeout: float | None = None,
    count: int = 1,
    lines: bool = False,
    **selection: Any,
) -> None:
    """Take messages from a queue. Each is removed only once it has been written out."""
    queue, shown = shell.client.open(name), 0
    with queue.consume(timeout, **selection) as messages:
        for message in islice(messages, count or None):
            _show(shell, message, lines)
            shown += 1
    if not shown:
        selector = Selector.of(**selection)
        raise nothing_to_read(name, selector, timeout)


@command(app, flags=_reading)
def peek(
    shell: Shell,
    name: QueueName,
    timeout: float | None = None,
    count: int = 1,
    lines: bool = False,
    **selection: Any,
) -> None:
    """Show messages without taking them. It waits only for the first."""
    queue = shell.client.open(name)
    first = queue.peek(timeout, **selection)
    saving = count != 1 and not sys.stdout.isatty() and sys.stderr.isatty()
    total = (count or queue.depth()) if saving else 0
    messages = islice(chain([first], _after(queue, first, selection)), count or None)
    with shell.out.progress("Saving") if saving else nullcontext(lambda _: None) as progress:
        for at, message in enumerate(messages):
            _show(shell, message, lines)
            if total and not at % 256:
                progress(at / total)


def _after(queue: "Queue", first: "Message", selection: dict[str, Any]) -> Iterator["Message"]:
    if "id" in selection:
        return
    wanted = Selector.of(**selection).correlation
    for message in queue.browse():
        is_wanted = wanted in (None, shortened(message.correlation_id))
        if is_wanted and message.lookup_id > first.lookup_id:
            yield message
