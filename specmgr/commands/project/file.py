"""Find and read `specmgr.toml`, or `[tool.specmgr]` in `pyproject.toml`, and say what is wrong with it."""

import difflib
import itertools
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from specmgr.commands.project import NAME, TARGET, Project, ProjectModel
from specmgr.core.deadline import seconds
from specmgr.core.errors import Diagnostic, InputError, printable
from specmgr.core.files import StrPath, is_same_file
from specmgr.iree.flags import only_when_typed, require_flag_first, typed_only_among
from specmgr.model.requests import split_parts

OWN_FILE, PYPROJECT = "specmgr.toml", "pyproject.toml"

_OTHER_WORDS = {"model": "file", "path": "file", "at": "sizes", "shapes": "sizes", "compiler_flags": "flags"}

_Text = Annotated[str, msgspec.Meta(pattern=r"\A(?=\s*\S)[^\0]*\Z")]
"""A string that is not blank and has no NUL."""
_Texts = tuple[_Text, ...] | _Text
"""A list, for which one string may stand."""
_TYPE_WORDS: Mapping[object, str] = {
    _Text | None: "a string that is not empty",
    _Texts: "a list of strings, each in quotes and not empty",
    bool: "true or false, without quotes",
}


class _SharedKeys(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that a model may have, and that may also stand above the models, for all of them."""

    targets: _Texts = ()
    flags: _Texts = ()
    output: _Text | None = None
    specs: _Texts = ()
    budget: Any = None
    pipeline: bool = False


class _ProjectKeys(_SharedKeys, kw_only=True):
    """The keys at the top of a project."""

    models: Any = None


class _ModelKeys(_SharedKeys):
    """The keys of one model."""

    file: _Text | None = None
    function: _Text | None = None
    inputs: _Texts = ()
    sizes: _Texts = ()
    calls: _Texts = ()
    parameters: _Texts = ()


_Keys = TypeVar("_Keys", bound=_SharedKeys)


def find_project() -> Path | None:
    """Return the project file in this folder, or else in the nearest one above it."""
    for folder in (here := Path.cwd(), *here.parents):
        own, pyproject = (Path(os.path.relpath(folder / name)) for name in (OWN_FILE, PYPROJECT))
        if own.is_file():
            return own
        # Another program's file is not parsed, so that a fault in it does not stop us.
        if pyproject.is_file() and b"specmgr" in pyproject.read_bytes() and _TomlTable.read(pyproject):
            return pyproject
    return None


def load_project(file: StrPath | None = None) -> Project:
    """Read a project file, by default the nearest. The paths that it returns start from the current folder."""
    path = find_project() if file is None else Path(file)
    if path is None:
        raise InputError(f"there is no {OWN_FILE}, or {PYPROJECT} with [tool.specmgr], here or above")
    if path.is_dir():
        path /= OWN_FILE if (path / OWN_FILE).exists() or not (path / PYPROJECT).exists() else PYPROJECT
    if (top := _TomlTable.read(path)) is None:
        raise InputError(f"{printable(str(path))} has no [tool.specmgr]")
    shared, listed = top.parse(_ProjectKeys), top.table("models")
    if not listed.values:
        raise top.error(f'there is no model; add [{".".join(listed.path)}.NAME] with file = "model.mlir"')
    project = Project(path, {name: _model(name, listed, top, shared) for name in listed.values})
    _require_own_outputs(project, listed)
    return project


@dataclass(frozen=True)
class _TomlTable:
    """A table of the file, whose errors name their line."""

    file: Path
    text: str
    path: tuple[str, ...]
    values: Mapping[str, Any]

    @classmethod
    def read(cls, file: Path) -> "_TomlTable | None":
        """Return the table that holds the project, or None for a `pyproject.toml` that has none."""
        try:
            text = file.read_text(encoding="utf-8-sig")
            whole = cls(file, text, (), tomllib.loads(text))
        except OSError as error:
            raise InputError(f"cannot read {printable(str(file))}: {error.strerror}") from error
        except ValueError as error:
            raise cls(file, "", (), {}).error(f"this is not TOML in UTF-8: {error}") from error
        except RecursionError:
            raise cls(file, "", (), {}).error(
                "its lists or tables are nested too deeply to be read"
            ) from None
        if "specmgr" in whole.table("tool").values:
            if file.name != PYPROJECT and (others := [key for key in whole.values if key != "tool"]):
                raise whole.unknown_key(others[0], ["tool"])
            return whole.table("tool").table("specmgr")
        return None if file.name == PYPROJECT else whole

    def line(self, key: str | None = None) -> int:
        """Return the line of a key, or else of the table, or else 0. `tomllib` keeps no positions."""
        wanted = ".".join((*self.path, key) if key else self.path)
        table = ""
        for number, line in enumerate(self.text.split("\n"), 1):
            bare = re.sub(r"""["'\s]""", "", line)
            if header := re.match(r"\[+([\w.-]+)\]+(#|$)", bare):
                table = f"{header[1]}."
            elif "=" not in bare or bare.startswith("#"):
                continue
            if (table if header else f"{table}{bare.partition('=')[0]}.").startswith(f"{wanted}."):
                return number
        return self.line() if key else 0

    def error(self, message: str, key: str | None = None) -> InputError:
        place = Diagnostic("error", message, str(self.file), self.line(key), 1)
        return InputError(printable(str(place)))

    def parse(self, schema: type[_Keys]) -> _Keys:
        """Check the table's keys and their types, and put msgspec's complaint into a user's words."""
        try:
            return msgspec.convert(self.values, schema)
        except msgspec.ValidationError as error:
            types = {field.name: field.type for field in msgspec.structs.fields(schema)}
            if unknown := [key for key in self.values if key not in types]:
                raise self.unknown_key(unknown[0], types) from None
            key = re.findall(r"at `\$\.(\w+)", str(error))[-1]
            raise self.error(f"'{key}' must be {_TYPE_WORDS[types[key]]}", key) from None

    def unknown_key(self, key: str, known: Collection[str]) -> InputError:
        words = {word: meant for word, meant in _OTHER_WORDS.items() if meant in known}
        words |= {word: word for word in known}
        if key in _ModelKeys.__struct_fields__ and "models" in known:
            advice = f"it belongs in [{'.'.join((*self.path, 'models'))}.NAME]"
        elif "file" in known and isinstance(self.values[key], dict) and "file" in self.values[key]:
            advice = f'for a name with a dot, write [{".".join(self.path[:-1])}."{self.path[-1]}.{key}"]'
        elif key == "spec":
            advice = "did you mean 'output', which tune writes, or 'specs', which it starts from?"
        elif close := difflib.get_close_matches(key.lower(), words, n=1, cutoff=0.7):
            advice = f"did you mean '{words[close[0]]}'?"
        else:
            advice = f"the keys are {', '.join(known)}"
        where = f" in [{'.'.join(self.path)}]" if self.path else ""
        return self.error(f"unknown key '{key}'{where}; {advice}", key)

    def table(self, key: str) -> "_TomlTable":
        path = (*self.path, key)
        if not isinstance(values := self.values.get(key, {}), dict):
            header = ".".join((*path, "NAME") if key == "models" else path)
            raise self.error(f"'{key}' must be a table, as in [{header}]", key)
        return _TomlTable(self.file, self.text, path, values)

    def duration_s(self, key: str) -> float | None:
        if key not in self.values:
            return None
        try:
            duration_s = seconds(key, str(self.values[key]))
        except InputError as error:
            raise self.error(str(error), key) from None
        if not duration_s:
            raise self.error(f"'{key}' must be more than 0", key)
        return duration_s


def _model(name: str, listed: _TomlTable, top: _TomlTable, shared: _SharedKeys) -> ProjectModel:
    """Read one model, and fill in the `shared` keys of the table `top` that it does not set."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise listed.error(f"'{name}' cannot name a model; use letters, digits, '_', '-' and '.'", name)
    own = listed.table(name)
    keys = own.parse(_ModelKeys)
    if (file := keys.file) is None:
        raise own.error(f"[{'.'.join(own.path)}] has no 'file', which is the model's path")
    if keys.calls and (keys.function or keys.inputs):
        raise own.error(
            "'calls' name their own functions and inputs, so leave out 'function' and 'inputs'", "calls"
        )
    own_flags = keys.flags
    table = {key: own if key in own.values else top for key in _SharedKeys.__struct_fields__}
    keys = msgspec.structs.replace(keys, **{key: getattr(shared, key) for key in table if table[key] is top})
    targets = tuple(dict.fromkeys(target.strip().lower() for target in _listed(keys.targets)))
    if "auto" in targets:
        advice = "leave 'targets' out to use whatever the machine has"
        raise table["targets"].error(f"'auto' is no target of its own; {advice}", "targets")
    if joined := next((target for target in targets if not re.fullmatch(r"[\w.+-]+", target)), None):
        message = f"'{joined}' is not one target; make each an item of the list"
        raise table["targets"].error(message, "targets")
    output = keys.output or (f"{NAME}.{TARGET}" if targets else NAME) + ".spec.mlir"
    if output.endswith("/"):
        raise table["output"].error(f"'output' must name a file, such as {output}{NAME}.spec.mlir", "output")
    specs = _listed(keys.specs)
    for key, pattern in [("output", output), *(("specs", spec) for spec in specs)]:
        if other := next((p for p in re.findall(r"\{\w*\}", pattern) if p not in (NAME, TARGET)), None):
            raise table[key].error(f"'{key}' may hold {NAME} and {TARGET}, but not {other}", key)
        if TARGET in pattern and not targets:
            raise table[key].error(f"'{key}' holds {TARGET}, but {name} has no 'targets'", key)
    if len(targets) > 1 and TARGET not in output:
        message = f"{name} has several targets, each with its own spec, so 'output' must hold {TARGET}"
        raise table["output"].error(message, "output")
    root = top.file.parent
    return ProjectModel(
        name=name,
        root=root,
        line=own.line(),
        file=root / file,
        function=keys.function,
        inputs=tuple(_rooted_input(root, text) for text in _listed(keys.inputs)),
        sizes=tuple(_rooted_parts(root, text) for text in _listed(keys.sizes)),
        calls=tuple(_rooted_parts(root, text) for text in _listed(keys.calls)),
        parameters=tuple(_rooted_parameters(root, text) for text in _listed(keys.parameters)),
        targets=targets,
        shared_flags=_flags(top, shared.flags),
        own_flags=_flags(own, own_flags),
        output_pattern=output.replace(NAME, name),
        spec_patterns=tuple(spec.replace(NAME, name) for spec in specs),
        needs_spec=table["specs"].values.get("specs") != [],
        budget_s=table["budget"].duration_s("budget"),
        pipeline=keys.pipeline,
    )


def _listed(value: _Texts) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _flags(table: _TomlTable, value: _Texts) -> tuple[str, ...]:
    flags = _listed(value)
    if joined := next((flag for flag in flags if re.search(r"\s--\w", flag)), None):
        raise table.error(f"'{joined}' holds several flags; make each an item of the list", "flags")
    # Each run of flags is judged alone, since the files between them hold whole flags.
    for is_file, run in itertools.groupby(flags, lambda flag: flag.startswith("@")):
        if not is_file and (barred := typed_only_among(require_flag_first(tuple(run), table.file))):
            raise table.error(only_when_typed(barred[0][0]), "flags")
    return tuple(f"@{table.file.parent / flag[1:]}" if flag.startswith("@") else flag for flag in flags)


def _rooted_input(root: Path, text: str) -> str:
    """Make the path in an input, if it has one, start from the project's folder."""
    found = re.fullmatch(r"((?:[^=@+*]*=)?[@+*])(.+)", text.strip())
    return f"{found[1]}{root / found[2]}" if found else text


def _rooted_parts(root: Path, text: str) -> str:
    """The parts of a size or of a call are spelt as inputs are, so they may be files."""
    return ",".join(_rooted_input(root, part) for part in split_parts(text))


def _rooted_parameters(root: Path, text: str) -> str:
    scope, mark, file = text.partition("=") if "=" in text and not (root / text).exists() else ("", "", text)
    return f"{scope}{mark}{root / file}"


def _require_own_outputs(project: Project, listed: _TomlTable) -> None:
    """Refuse two models of which tuning one would replace the other's spec."""
    seen: dict[Path, str] = {}
    for name, model in project.models.items():
        for path in (model.output(target) for target in model.targets or ["auto"]):
            if other := next((seen[known] for known in seen if is_same_file(known, path)), None):
                message = f"{other} and {name} both write {path}; put {NAME} in 'output'"
                raise listed.table(name).error(message, "output")
            seen[path] = name
