"""Lists the public surface, one fact a line, so that an addition changes no line that was there.

`make surface` records additions.
"""

import inspect
import json
import re
import typing
from dataclasses import fields
from enum import Enum
from functools import reduce
from operator import getitem
from pathlib import Path

import typer
import yaml

import waypost
from directory import main as directory
from queuemanager import main as queuemanager
from queuemanager.api.http.description import DOCUMENT
from waypost import aio, msmq
from waypost.cli.main import app
from waypost.client import admin, blocking, consumer, lookup
from waypost.operations import survey
from waypost.serving.flags import command as daemon_command

ROOT = Path(__file__).parents[2]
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


def keys(name, schema, root):
    """Those of a JSON schema, at any depth."""
    if "$ref" in schema:
        schema = reduce(getitem, schema["$ref"].split("/")[1:], root)
    for key, inner in schema.get("properties", {}).items():
        yield f"{name}.{key}"
        yield from keys(f"{name}.{key}", inner, root)
    for suffix, inner in (("[]", schema.get("items")), (".*", schema.get("additionalProperties"))):
        if isinstance(inner, dict):
            yield from keys(name + suffix, inner, root)
    for inner in (each for kind in ("allOf", "oneOf", "anyOf") for each in schema.get(kind, ())):
        yield from keys(name, inner, root)


def routes():
    for path, methods in DOCUMENT["paths"].items():
        for method, call in methods.items():
            yield (name := f"{method.upper()} {path}")
            yield from (
                f"{name} {each['in']} {each['name']}" for each in call.get("parameters", ())
            )
            replies = {code: each for code, each in call["responses"].items() if str(code) < "300"}
            for part, body in {"request": call.get("requestBody", {}), **replies}.items():
                for content in body.get("content", {}).values():
                    yield from keys(f"{name} {part}", content.get("schema", {}), DOCUMENT)
    yield from keys("HTTP refusal", DOCUMENT["components"]["schemas"]["Problem"], DOCUMENT)


def metrics():
    """Each one's labels, from the manual. test_alerts.py holds the daemons to that."""
    table = (ROOT / "docs/monitoring.md").read_text("utf-8").partition("| After `waypost_`")[2]
    found, labels = {}, []
    for row in table.partition("\n\n")[0].splitlines()[2:]:
        _, names, given, *_ = row.split("|")
        labels = labels if "The same" in given else sorted(re.findall(r"`(\w+)`", given))
        found |= {f"waypost_{name}": labels for name in re.findall(r"`(\w+)`", names)}
    return found


def chart():
    schema = json.loads((ROOT / "k8s/chart/values.schema.json").read_text("utf-8"))
    del schema["properties"]["internal"]
    yield from keys("chart values", schema, schema)
    (group,) = yaml.safe_load((ROOT / "k8s/alerts.yaml").read_text("utf-8"))["groups"]
    yield from (f"alert {rule['alert']}" for rule in group["rules"])


def assert_recorded(file, lines):
    """For the parts that only a test with more tools can list."""
    recorded = set(Path(__file__).with_name(file).read_text("utf-8").splitlines())
    assert sorted(recorded - set(lines)) == [], "These were released."
    assert sorted(set(lines) - recorded) == [], f"Add these to tests/compatibility/{file}."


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
    for kind in (survey.Survey, survey.MachineView):
        lines.update(f"$ waypost status --json {kind.__name__}.{f.name}" for f in fields(kind))
    for name, labels in metrics().items():
        lines.update(f"metric {name} {label}".strip() for label in ("", *labels))
    return sorted({*lines, *routes(), *chart()})


if __name__ == "__main__":
    print(*listing(), sep="\n")
