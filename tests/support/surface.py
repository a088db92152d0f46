"""All that a program can be written against, as lines that a later release may only add to.

    python tests/support/surface.py CHART > tests/released/COMMIT.txt

It describes the rollserve that Python finds, and uses only what every release has.
"""

import dataclasses
import inspect
import json
import sys
import typing
from pathlib import Path

import yaml
from pydantic import BaseModel

import rollserve
from rollserve.api.rest import create_app
from rollserve.cli.main import app
from rollserve.proto import rollserve_pb2
from rollserve.settings import Settings


def sdk():
    for name in rollserve.__all__:
        if inspect.isfunction(kind := getattr(rollserve, name)):
            yield from signature(f"sdk {name}", kind)
            continue
        for base in kind.__mro__:
            if base.__name__ in rollserve.__all__ or base.__module__ == "builtins":
                yield f"sdk {name} is a {base.__name__}"
        if issubclass(kind, Exception):
            yield f"sdk {name} has {kind.code} {kind.status}"
        elif issubclass(kind, BaseModel):
            yield from (f"sdk {name}.{field}" for field in kind.model_fields)
        elif dataclasses.is_dataclass(kind) or issubclass(kind, list):
            yield from (f"sdk {name}.{field}" for field in kind.__annotations__)
        else:
            for method, function in inspect.getmembers(kind, inspect.isfunction):
                if not method.startswith("_") or method.endswith("__"):
                    yield from signature(f"sdk {name}.{method}", function)


def signature(owner, function):
    parameters = list(inspect.signature(function).parameters.values())
    required = [each.name for each in parameters if each.default is each.empty]
    kind = "async" if inspect.iscoroutinefunction(function) else "plain"
    yield f"{owner} is {kind} and needs {', '.join(required)}"
    for place, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            (options,) = typing.get_args(each.annotation)
            yield from (f"{owner} takes {option}" for option in options.__annotations__)
        elif each.default is not each.empty:
            where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
            yield f"{owner} takes {each.name}={each.default!r} {where}"


def commands(group=app, path="cli"):
    for name in group:
        if name.startswith("-"):
            continue
        if group[name].default_command is None:
            yield from commands(group[name], f"{path} {name}")
            continue
        yield f"{path} {name}"
        for argument in group[name].assemble_argument_collection():
            yield from (f"{path} {name} {each}" for each in argument.names if each != "*")


def variables():
    for name, field in Settings.model_fields.items():
        yield f"variable ROLLSERVE_{name.upper()}={field.default!r}"


def routes():
    served = create_app(None)
    for route in served.routes:
        yield from (f"route {method} {route.path_format}" for method in route.methods)
    for name, schema in served.openapi()["components"]["schemas"].items():
        yield f"body {name} needs {', '.join(schema.get('required', []))}"
        yield from (f"body {name}.{field}" for field in schema.get("properties", []))


def proto():
    described = rollserve_pb2.DESCRIPTOR
    for service in described.services_by_name.values():
        for each in service.methods:
            reply = "stream " * each.server_streaming + each.output_type.name
            yield f"rpc {each.full_name}({each.input_type.name}) {reply}"
    for message in described.message_types_by_name.values():
        for each in message.fields:
            kind = each.message_type.name if each.message_type else each.type
            shape = "repeated" if each.is_repeated else "optional" if each.has_presence else "plain"
            yield f"proto {each.full_name} = {each.number} {shape} {kind}"


def helm(values, path="helm "):
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from helm(value, f"{path}{name}.")
        else:
            yield f"{path}{name}" + f"={json.dumps(value)}" * (f"{path}{name}" != "helm image.tag")


def surface(chart):
    values = yaml.safe_load((Path(chart) / "values.yaml").read_text())
    parts = sdk(), commands(), variables(), routes(), proto(), helm(values)
    return sorted({line.strip() for part in parts for line in part})


if __name__ == "__main__":
    print(*surface(sys.argv[1]), sep="\n")
