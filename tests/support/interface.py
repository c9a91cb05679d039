"""Describe the public interface as JSON. `python tests/support/interface.py` prints it, to be kept at a release."""

import dataclasses
import inspect
import json
import typing

import typer.main

from specmgr import api
from specmgr.cli import app


def _parameters(function):
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": "required" if p.default is p.empty else _value(p.default),
        }
        for p in inspect.signature(function).parameters.values()
    ]


def _value(value):
    return "callable" if callable(value) else repr(value)


def _words(hint):
    """List the strings that a `Literal` within a type allows."""
    return sorted(
        {
            word
            for part in typing.get_args(hint)
            for word in ([part] if isinstance(part, str) else _words(part))
        }
    )


def _describe(thing):
    if inspect.isfunction(thing):
        return {"parameters": _parameters(thing)}
    found = {
        "bases": [base.__name__ for base in thing.__mro__[1:]],
        "members": sorted(name for name in vars(thing) if not name.startswith("_")),
    }
    if dataclasses.is_dataclass(thing):
        hints = typing.get_type_hints(thing)
        found["parameters"] = _parameters(thing)
        found["words"] = {
            f.name: _words(hints[f.name]) for f in dataclasses.fields(thing) if _words(hints[f.name])
        }
    return found


def _options(command):
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    return {
        parameter.opts[0]: {
            "spellings": parameter.opts,
            "choices": _words(hints.get(parameter.name)),
            "usage": f"default {parameter.default!r}, required {parameter.required}, repeats {parameter.multiple}",
        }
        for parameter in command.params
    }


def all_commands():
    """Return the program itself, under an empty name, and each command, such as `tune` or `db list`."""
    found = {"": (root := typer.main.get_command(app))}
    for name, command in root.commands.items():
        inner = getattr(command, "commands", None)
        found |= {f"{name} {word}": one for word, one in inner.items()} if inner else {name: command}
    return found


def interface():
    """A result's fields are also the keys of its `--json`."""
    commands = {name: _options(command) for name, command in all_commands().items()}
    return {"api": {name: _describe(getattr(api, name)) for name in api.__all__}, "commands": commands}


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
