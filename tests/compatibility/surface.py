"""Lists the public surface, one fact a line, so that an addition changes no line that was there.

`make surface` records additions.
"""

import inspect
import re
import typing
from enum import Enum

import typer

import waypost
from directory import main as directory
from queuemanager import main as queuemanager
from waypost import aio, msmq
from waypost.cli.main import app
from waypost.client import admin, blocking, consumer, lookup
from waypost.serving.flags import command as daemon_command

# What the exported classes hand out.
RETURNED = {
    "waypost": [blocking.Admin, blocking.Consumer, blocking.Lookup],
    "waypost.aio": [admin.Admin, consumer.Consumer, lookup.Lookup],
}
# The classes that users construct themselves.
MADE = ("AccessEntry", "AuditEntry", "Security", "Client", "Message")
PROTOCOLS = re.compile(r"__(a?(enter|iter|next)|await|init)__")


def python(name, value):
    if inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        yield f"{name}()"
        yield from _parameters(name, value)
    else:
        yield f"{name} = {int(value)}" if isinstance(value, int) else name


def _class(name, kind):
    yield name
    if issubclass(kind, Enum):
        yield from (f"{name}.{key} = {each.value}" for key, each in kind.__members__.items())
        return
    yield from (f"{name} is an MQError" for base in kind.__mro__[1:] if base is waypost.MQError)
    own = [base for base in kind.__mro__ if base.__module__.startswith("waypost")]
    members = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    for key in members:
        value = getattr(kind, key, None)
        made = issubclass(kind, Exception) or kind.__name__ in MADE
        if (not key.startswith("_") or PROTOCOLS.fullmatch(key)) and (key != "__init__" or made):
            yield from python(f"{name}.{key}", value if inspect.isfunction(value) else None)


def _parameters(name, function):
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD and (unpacked := typing.get_args(each.annotation)):
            yield from (f"{name}({key}=…)" for key in unpacked[0].__annotations__)
        elif each.name != "self":
            place = "" if each.kind is each.KEYWORD_ONLY else f"{at}: "
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({place}{each.name}{default})"


def flags(name, command):
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} <{at}: {each.name}>" for at, each in enumerate(arguments))
    for each in command.params:
        for flag in (*each.opts, *each.secondary_opts) if each not in arguments else ():
            yield f"{name} {flag}{' VALUE' * (not each.is_flag)}"
        if each.envvar:
            yield f"{name} ${each.envvar}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def listing():
    lines = set(flags("$ waypost", typer.main.get_command(app)))
    for module in (directory, queuemanager):
        command = typer.main.get_command(daemon_command(module.start, 0))
        lines.update(flags(f"$ waypost-{module.__package__}", command))
    for module in (waypost, aio, msmq):
        exported = {name: getattr(module, name) for name in module.__all__}
        exported |= {kind.__name__: kind for kind in RETURNED.get(module.__name__, ())}
        for name, value in exported.items():
            lines.update(python(f"{module.__name__}.{name}", value))
    return sorted(lines)


if __name__ == "__main__":
    print(*listing(), sep="\n")
