"""Describe the public interface as JSON. Run as a program, this prints the part that the docs show."""

import dataclasses
import inspect
import json
import re
import typing

import typer.main

from specmgr import api
from specmgr.cli import app

from support.paths import PAGES

BUILT_BY_USERS = ("Options", "ModelOptions", "Timing")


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


def _describe(thing, is_shown):
    if inspect.isfunction(thing):
        return {"parameters": _parameters(thing)}
    found = {
        "bases": [base.__name__ for base in thing.__mro__[1:]],
        "members": sorted(name for name in vars(thing) if not name.startswith("_") and is_shown(name)),
    }
    if dataclasses.is_dataclass(thing):
        fields, hints = [field.name for field in dataclasses.fields(thing)], typing.get_type_hints(thing)
        found["words"] = {name: _words(hints[name]) for name in fields if _words(hints[name])}
        if thing.__name__ in BUILT_BY_USERS:
            found["parameters"] = [{**parameter, "kind": "KEYWORD_ONLY"} for parameter in _parameters(thing)]
        else:
            found["fields"] = sorted(filter(is_shown, fields))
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


def interface(is_shown=lambda name: True):
    """Of the classes' fields and members, describe only those that `is_shown`."""
    commands = {name: _options(command) for name, command in all_commands().items()}
    return {
        "api": {name: _describe(getattr(api, name), is_shown) for name in api.__all__},
        "commands": commands,
    }


def words_in_code(pages):
    spans = re.findall(r"(?s)```.*?```|`.*?`", "".join(page.read_text() for page in pages))
    return set(re.findall(r"\w+", " ".join(spans)))


if __name__ == "__main__":
    print(json.dumps(interface(words_in_code(PAGES).__contains__), indent=1))
