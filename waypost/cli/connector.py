"""`waypost connector …`."""

import asyncio
from contextlib import suppress
from typing import Annotated

import typer
from typer import Argument, Option

from waypost.cli import admin
from waypost.cli.shell import Shell, command, group
from waypost.model.errors import MQError, invalid, quote
from waypost.model.grammar import parse_name
from waypost.model.names import ConnectorName
from waypost.model.status import Status

app = typer.Typer()
connector = group("Carry messages to and from another messaging system.")
app.add_typer(connector, name="connector")


@command(connector)
def rabbitmq(
    shell: Shell,
    foreign: Annotated[str, Argument(help="The foreign machine that stands for the broker.")],
    url: Annotated[
        str,
        Option(envvar="WAYPOST_RABBITMQ_URL", help="The broker, as amqp://USER:PASSWORD@HOST/."),
    ],
    inbound: Annotated[
        list[str] | None,
        Option(metavar="QUEUE=NAME", help="Carry a RabbitMQ queue to a Waypost name. Repeatable."),
    ] = None,
) -> None:
    """Carry a foreign machine's messages to the RabbitMQ queues of the same names, and back."""
    try:
        from waypost.connectors.amqp import check_queue_name
        from waypost.connectors.rabbitmq import carry
        from waypost.connectors.url import check_url
    except ModuleNotFoundError as error:
        raise MQError(
            Status.MQ_ERROR_UNSUPPORTED_OPERATION,
            f"This needs {error.name}. In Waypost's folder, run: pip install '.[rabbitmq]'",
        ) from None
    from waypost.serving import logs

    routes = [each.partition("=")[::2] for each in inbound or ()]
    if not all(map(all, routes)):
        raise invalid("--inbound reads QUEUE=NAME, such as replies=alpha/replies.")
    for source, target in routes:
        parse_name(target)
        try:
            check_queue_name(source)
        except ValueError as error:
            raise invalid(f"--inbound {quote(source)}: {error}") from None
    check_url(url)
    name = foreign
    # With its CONNECTOR= name it starts even while the directory is away.
    if "=" not in foreign:
        if not (machine := admin.registered(shell, foreign)).connector:
            raise invalid(f"{quote(foreign)} is not foreign. See `waypost machine add-foreign`.")
        if machine.connector != shell.client.admin.status().guid:
            raise invalid(
                f"{machine.name}'s messages wait on another machine. Give its connector machine, "
                f"which `waypost machine show` names, in --server."
            )
        name = str(ConnectorName(machine.guid))
    shell.client.open(name).depth()
    logs.start(logs.Format.JSON if shell.out.json else logs.Format.TEXT)
    with suppress(KeyboardInterrupt):
        asyncio.run(carry(shell.asyncio_client(), name, url, routes))
