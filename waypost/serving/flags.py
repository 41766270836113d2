"""The flags that both daemons have, and the command that takes them."""

import inspect
import logging
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost.model import values
from waypost.serving import logs
from waypost.serving.credentials import ServerCredentials
from waypost.serving.server import Endpoint
from waypost.version import print_if_asked
from waypost.wire.files import unreadable

if TYPE_CHECKING:
    from waypost.serving.tokens import Tokens


log = logging.getLogger("waypost")


def flag(name: str, help: str, **more: Any) -> Any:
    """A flag that is also a variable: `--listen` and `WAYPOST_LISTEN`."""
    return typer.Option(f"--{name}", envvar=_variable(name), help=help, **more)


def _variable(name: str) -> str:
    return "WAYPOST_" + name.upper().replace("-", "_")


Data = Annotated[Path, flag("data", "The folder that holds this daemon's data.")]


def file_flag(name: str, help: str) -> Any:
    def existing(path: Path | None) -> Path | None:
        # Typer's own check quotes the value, which may be a key given in place of its file.
        if path:
            try:
                path.stat()
            except OSError as error:
                raise typer.BadParameter(unreadable(path, error).message) from None
        return path

    return flag(name, help, dir_okay=False, callback=existing)


def never_empty_flag(name: str, help: str, metavar: str) -> Any:
    """For one that says where messages belong, so that an unset secret does not pass for none."""

    def not_empty(given: str | None) -> str | None:
        # Typer takes an empty variable for one that is not set.
        text = os.environ.get(_variable(name)) if given is None else given
        if text is not None and not text.strip():
            raise typer.BadParameter("is empty. Give it a value, or leave it out.")
        return given

    return flag(name, help, metavar=metavar, callback=not_empty)


def checked(name: str, check: Callable[[object], values.T], value: object) -> values.T:
    try:
        return check(value)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"--{name}") from None


def addresses(name: str, text: str | None, default_port: int) -> list[str]:
    parts = [part for part in (text or "").split(",") if part.strip()]
    return [checked(name, lambda each: values.address(each, default_port), part) for part in parts]


def _endpoint(
    default_port: int,
    data: Path,
    listen: Annotated[str, flag("listen", "Where to serve gRPC.", metavar="HOST:PORT")] = "",
    advertise: Annotated[
        str, flag("advertise", "Where others reach it. Default: --listen.", metavar="HOST:PORT")
    ] = "",
    http: Annotated[
        str, flag("http", "Where to serve /metrics, /healthz and /readyz.", metavar="HOST:PORT")
    ] = "",
    log_format: Annotated[
        logs.Format, flag("log-format", "How to write the log.", case_sensitive=False)
    ] = logs.Format.TEXT,
    ca: Annotated[Path | None, file_flag("ca", "Turns TLS on: the CA of all callers.")] = None,
    cert: Annotated[Path | None, file_flag("cert", "This daemon's certificate.")] = None,
    key: Annotated[Path | None, file_flag("key", "That certificate's key.")] = None,
    insecure: Annotated[
        bool, flag("insecure", "Serve beyond loopback with no TLS: all are administrators.")
    ] = False,
    token_keys: Annotated[
        Path | None, file_flag("token-keys", "Public keys for service-account tokens.")
    ] = None,
    cluster_tokens: Annotated[
        Path | None,
        flag(
            "cluster-tokens",
            "Fetch those keys from Kubernetes, as this folder's service account.",
            metavar="DIR",
        ),
    ] = None,
    token_issuer: Annotated[
        str, flag("token-issuer", "Who must have issued a token.")
    ] = "https://kubernetes.default.svc.cluster.local",
    token_audience: Annotated[str, flag("token-audience", "Whom a token must be for.")] = "waypost",
    no_compression: Annotated[
        bool, flag("no-compression", "Never compress what passes to or from other daemons.")
    ] = False,
    no_anonymous: Annotated[
        bool, flag("no-anonymous", "Refuse callers with no certificate or token, but for health.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=print_if_asked, is_eager=True
        ),
    ] = False,
) -> Endpoint:
    logs.start(log_format)
    _survive_reload_signals()
    http = http and checked("http", lambda each: values.address(each, default_port + 2000), http)
    listen = checked(
        "listen", lambda each: values.address(each, default_port), listen or "127.0.0.1"
    )
    host, _, port = listen.rpartition(":")
    if port == "0":
        raise typer.BadParameter("needs a fixed port, for others to find", param_hint="--listen")
    if token_keys and cluster_tokens:
        raise typer.BadParameter("--cluster-tokens replaces --token-keys. Leave one out.")
    if (ca or cert or key or token_keys or cluster_tokens) and not (ca and cert and key):
        raise typer.BadParameter("TLS, which tokens need too, takes --ca, --cert and --key.")
    if no_anonymous and not ca:
        raise typer.BadParameter("--no-anonymous needs TLS, without which all are administrators.")
    if not (ca or insecure or values.is_loopback(host)):
        raise typer.BadParameter(
            f"Without TLS, everyone who can reach {listen} is an administrator. Give --ca, --cert "
            f"and --key (see `waypost certs`), or --insecure."
        )
    advertise = advertise or (socket.getfqdn() if host in ("0.0.0.0", "[::]") else host)
    advertise = checked("advertise", lambda each: values.address(each, int(port)), advertise)
    tokens: Tokens | None = None
    if cluster_tokens:
        from waypost.serving.cluster_tokens import ClusterTokens

        tokens = ClusterTokens(cluster_tokens, data, token_audience)
    if token_keys:
        from waypost.serving.tokens import TokensFromFile

        tokens = TokensFromFile(token_keys, token_issuer, token_audience)
    credentials = ServerCredentials(ca, cert, key)
    return Endpoint(
        listen, advertise, credentials, data, tokens, http, not no_compression, not no_anonymous
    )


def _survive_reload_signals() -> None:
    """Renewal hooks and logrotate send these, and by default each would kill the daemon."""

    def note(number: int, frame: object) -> None:
        name = signal.Signals(number).name
        log.info(
            "Got %s, and carrying on. Certificates and keys are read again as they are used", name
        )

    for each in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, note)


def command(start: Callable[..., None], default_port: int) -> typer.Typer:
    """A command that runs `start` with an `Endpoint`, from the shared flags, and its own flags."""
    own = dict(list(inspect.signature(start).parameters.items())[1:])
    shared = dict(list(inspect.signature(_endpoint).parameters.items())[2:])

    def main(**given: Any) -> None:
        flags = {name: given.pop(name) for name in shared}
        start(_endpoint(default_port, given["data"], **flags), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (own | shared).values()]
    main.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    main.__annotations__ = {each.name: each.annotation for each in parameters}
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=start.__doc__)(main)
    return app
