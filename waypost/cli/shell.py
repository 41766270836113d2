"""What the commands share: their common flags, the client, and asking before destroying."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost.cli import durations
from waypost.cli.output import Output
from waypost.model.errors import MQError, printable
from waypost.model.status import Status

if TYPE_CHECKING:
    from waypost import Client, aio

# Fail quickly if nothing is listening, but let a running command wait for a restart.
_CONNECT_TIMEOUT = 2
_RETRY_TIMEOUT = 30

QueueName = Annotated[str, typer.Argument(help="A path such as alpha/orders, or a format name.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="See through any replication delay.")]


def duration(help: str) -> Any:
    return typer.Option(parser=durations.duration, metavar="DURATION", help=help)


def _timeout() -> float:
    from waypost.client.connection import timeout_or

    return timeout_or(_RETRY_TIMEOUT)


class Shell:
    """The first argument of every command that talks to a queue manager."""

    def __init__(self, stack: ExitStack, server: str | None, json: bool, **auth: Any) -> None:
        self._auth = auth
        self.out = Output(json)
        self._server = server
        self._stack = stack

    @cached_property
    def client(self) -> "Client":
        from waypost import Client

        client = self._stack.enter_context(Client(self._server, timeout=_timeout(), **self._auth))
        client._check_reachable(_CONNECT_TIMEOUT)
        return client

    def asyncio_client(self) -> "aio.Client":
        from waypost import aio

        return aio.Client(self._server, timeout=_timeout(), **self._auth)

    def confirm(self, question: str, yes: bool) -> None:
        if yes:
            return
        print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
            print(file=sys.stderr)
            raise MQError(
                Status.MQ_ERROR_OPERATION_CANCELLED,
                "Nothing was changed. --yes skips the question.",
            )


def _flag(name: str, help: str, metavar: str | None = "FILE") -> Any:
    variable = None if name in ("as", "json") else "WAYPOST_" + name.upper().replace("-", "_")
    panel = "Common options"
    return typer.Option(
        f"--{name}", help=help, envvar=variable, metavar=metavar, rich_help_panel=panel
    )


def _common(
    server: Annotated[str | None, _flag("server", "Default: 127.0.0.1:7801.", "HOST:PORT")] = None,
    json: Annotated[bool, _flag("json", "Print one object a line.", None)] = False,
    as_user: Annotated[str | None, _flag("as", "Act as this user.", "USER[,group:G]")] = None,
    ca: Annotated[str | None, _flag("ca", "Use TLS, trusting this CA.")] = None,
    cert: Annotated[str | None, _flag("cert", "Your certificate.")] = None,
    key: Annotated[str | None, _flag("key", "Its key.")] = None,
    token_file: Annotated[str | None, _flag("token-file", "A service-account token.")] = None,
) -> None: ...


def _local(
    server: Annotated[str | None, typer.Option("--server", hidden=True)] = None,
    json: Annotated[bool, _flag("json", "Print one object a line.", None)] = False,
    as_user: Annotated[str | None, typer.Option("--as", hidden=True)] = None,
) -> None: ...


def command(
    app: typer.Typer,
    name: str | None = None,
    flags: Callable[..., None] | None = None,
    local: bool = False,
) -> Callable[[Callable[..., None]], None]:
    """Registers a function of a `Shell` and its own arguments.

    The parameters of `flags` become flags too, and those that are given arrive as keywords. A
    `local` command talks to no queue manager, and takes --server and --as only to be like the rest.
    """

    def register(function: Callable[..., None]) -> None:
        shared = inspect.signature(flags).parameters if flags else {}
        _, *own = (
            p for p in inspect.signature(function).parameters.values() if p.name not in shared
        )

        common = inspect.signature(_local if local else _common).parameters

        def run(**arguments: Any) -> None:
            with ExitStack() as stack:
                shell = Shell(stack, **{name: arguments.pop(name) for name in common})
                function(
                    shell,
                    **{k: v for k, v in arguments.items() if k not in shared or v is not None},
                )

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for each in (*own, *shared.values(), *common.values())
            if each.kind is not each.VAR_KEYWORD
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name or function.__name__.replace("_", "-"), help=function.__doc__)(run)

    return register


def group(help: str) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True)
