"""Import a model of another framework in a worker, and cache the result for as long as its files are unchanged.

An importer is a module of this package with `convert(compiler, path, trusted)`.
"""

import contextlib
import hashlib
import importlib
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specmgr import __version__
from specmgr.core.errors import InputError, SpecmgrError, WorkerError, printable
from specmgr.core.files import Source, cache_path, make_folder, stamps, unused_in_cache
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.importers import write_archive
from specmgr.iree.release import COMPILER_VERSION

FRONT_ENDS = {".onnx": "onnx", ".pt2": "torch"}
"""The front end for each suffix of a file. Each name is that of a package, of an extra, and of a module here."""

_MLIR, _ARCHIVE, _MANIFEST = "model.mlir", "model.irpa", "manifest.json"
_FORMAT = 5
"""Raise this when the manifest or the imported code changes, so that older imports in the cache are not read."""
_LONGEST_REASON = 300


@dataclass(frozen=True)
class ExampleInput:
    """An argument that was saved with the model."""

    spelling: str
    """As `--input` has it, with no values, such as `2x8xf32`."""
    data: Any = None
    """Its bytes, or None where random values make a better test."""


@dataclass(frozen=True)
class Conversion:
    """A model as MLIR, and the weights that it loads by name."""

    mlir: str
    weights: Mapping[str, Any]
    """The bytes of each, by its key."""
    examples: Mapping[str, Sequence[ExampleInput]] = field(default_factory=dict)
    """The arguments of each function."""
    data_files: Sequence[Path] = ()
    """The files that were read beside the model's own."""
    state: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ImportedModel(Source):
    """An imported model. It has the name of the user's file, and `read` returns the MLIR that was made of it."""

    front_end: str
    original: Path
    """The file that the front end read. That of an object is the `.pt2` which it was saved as."""
    trusted: bool
    """Whether code in that file may run as it is loaded."""
    folder: Path
    """Where that MLIR is, in the cache."""
    files: tuple[str, ...]
    """The user's files that it was made of. An object has none."""
    archive_digest: str | None
    """None if there are no weights."""
    examples: Mapping[str, tuple[str, ...]] = field(hash=False)
    """The example inputs that came with each function, as `--input` has them, in the model's order."""
    state: tuple[str, ...]
    """The qualified names of the buffers that it updates. Each is a mutable global of the same name."""

    @property
    def sources(self) -> Sequence[str | Path]:
        """The files that it was read from."""
        return self.files or [self.original]

    @property
    def archive(self) -> Path | None:
        return self.folder / _ARCHIVE if self.archive_digest else None

    def read(self, size: int = -1) -> bytes:
        return Source(str(self.folder / _MLIR)).read(size)


class UnusableModelError(InputError):
    """A front end cannot convert a model. The caller puts the model's name before the message."""


def import_file(name: str, front_end: str, trusted: bool) -> ImportedModel:
    """Import a file, unless the cache has it. The cache keeps only the latest import of each path.

    A trusted import is kept apart, so that it does not let a file through which would be refused.
    """
    path = Path(name).absolute()  # A link is not followed, since external data is looked for beside it.
    prefix = _digest(os.fsencode(f"{path}\0{trusted}"))
    versions = [__version__, _FORMAT, COMPILER_VERSION, stamps([path])]
    folder = _cache() / f"{prefix}-{_digest(json.dumps(versions).encode())}"
    if not _is_current(folder):
        draft = _new_folder()
        try:
            _convert_in_worker(name, front_end, path, draft, trusted)
            for old in _cache().glob(f"{prefix}-*"):
                if old != folder or not _is_current(old):
                    shutil.rmtree(old, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another process has just put the same import there.
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(folder)
    return _opened(name, front_end, path, folder, is_file=True, trusted=trusted)


def import_object(model: Any, example_inputs: Any, dynamic_shapes: Any) -> ImportedModel:
    """Import a `torch.nn.Module`, an `ExportedProgram`, or a dictionary of programs by their functions' names.

    Its files last as long as the result does.
    """
    torch, name = sys.modules.get("torch"), type(model).__name__
    if isinstance(model, Mapping):
        _require_programs(model, torch)
    elif torch is None or not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        kinds = "a path, a torch.nn.Module, an ExportedProgram or a dictionary of those programs"
        raise InputError(f"a model is {kinds}, not a {name}")
    assert torch is not None
    if not isinstance(model, torch.nn.Module):
        name = "model"
        if example_inputs is not None or dynamic_shapes is not None:
            raise InputError("an ExportedProgram has its own shapes; choose sizes with the option `inputs`")
    elif example_inputs is None:
        raise InputError(f"{name} is a torch.nn.Module, so it needs `example_inputs` to be exported with")
    from specmgr.model.importers.torch import save_program

    folder = _new_folder()
    try:
        save_program(model, example_inputs, dynamic_shapes, program := folder / "model.pt2")
        _convert_in_worker(name, "torch", program, folder, trusted=True)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    imported = _opened(name, "torch", program, folder, is_file=False, trusted=True)
    weakref.finalize(imported, shutil.rmtree, folder, ignore_errors=True)
    return imported


def require_function_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        advice = "start with a letter, and use only letters, digits and underscores"
        raise UnusableModelError(f"{brief(repr(name))} cannot be the name of a function; {advice}")


def _require_programs(programs: Mapping[Any, Any], torch: Any) -> None:
    if not programs:
        raise InputError("the dictionary of programs is empty")
    for name, program in programs.items():
        require_function_name(name)
        if torch is None or not isinstance(program, torch.export.ExportedProgram):
            found = f"'{name}' is a {type(program).__name__}"
            raise InputError(f"a dictionary's values are what `torch.export.export` returns, but {found}")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unsupported(op: str, reason: str = "") -> UnusableModelError:
    what = f"the op {op}" if op else "this model"
    why = f": {brief(reason)}" if reason else ""
    return UnusableModelError(printable(f"IREE cannot import {what}") + why)


def brief(error: BaseException | str) -> str:
    """Shorten what a framework says, which can run to pages, to its first paragraph."""
    line = printable(" ".join(str(error).strip().partition("\n\n")[0].split()) or repr(error))
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."


def _cache() -> Path:
    return cache_path().resolve() / "imports"


def _new_folder() -> Path:
    """Make a folder in the cache, and remove those that have long been unused."""
    try:
        make_folder(_cache())
        for old in unused_in_cache(_cache()):
            shutil.rmtree(old, ignore_errors=True)
        return Path(tempfile.mkdtemp(dir=_cache()))
    except OSError as error:
        problem = f"cannot write the imported model to {_cache()}: {error.strerror}"
        raise InputError(f"{problem}; set XDG_CACHE_HOME to another folder") from error


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _own_stamps(folder: Path) -> dict[str, int]:
    """Return when the cache's own files were modified. A user may write to an archive that `materialize` named."""
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("model.*")}


def _is_current(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        unchanged: bool = manifest["files"] == stamps(manifest["files"])
        return unchanged and manifest["own"] == _own_stamps(folder)
    except (OSError, ValueError):
        return False


def _opened(
    name: str, front_end: str, original: Path, folder: Path, is_file: bool, trusted: bool
) -> ImportedModel:
    manifest = json.loads(Source(str(folder / _MANIFEST)).read())
    examples = {
        function: tuple(f"{text}=@{folder / file}" if file else text for text, file in inputs)
        for function, inputs in manifest["examples"].items()
    }
    files = tuple(manifest["files"]) if is_file else ()
    return ImportedModel(
        name,
        front_end=front_end,
        original=original,
        trusted=trusted,
        folder=folder,
        files=files,
        archive_digest=manifest["archive"],
        examples=examples,
        state=tuple(manifest["state"]),
    )


def _convert_in_worker(name: str, front_end: str, path: Path, folder: Path, trusted: bool) -> None:
    """Convert in a child process, since a framework loads slowly, never frees its memory, and can crash."""
    try:
        with Worker(Compiler) as worker:
            worker.call(_convert, front_end, path, folder, trusted)
    except UnusableModelError as error:
        raise InputError(f"{name}: {error}") from error
    except WorkerError as error:
        raise SpecmgrError(f"{name}: the importer crashed: {brief(error)}") from error


def _convert(compiler: Compiler, front_end: str, path: Path, folder: Path, trusted: bool) -> None:
    try:
        module = importlib.import_module(f"specmgr.model.importers.{front_end}")
    except ImportError as error:
        message = f"reading it needs the extra specmgr[{front_end}] ({brief(error)})"
        raise UnusableModelError(message) from error
    try:
        conversion: Conversion = module.convert(compiler, path, trusted)
    except SpecmgrError:
        raise
    except Exception as error:  # The frameworks and IREE's importers raise all kinds.
        raise UnusableModelError(f"IREE cannot import this model: {brief(error)}") from error
    try:
        _write(conversion, path, folder)
    except (OSError, RuntimeError) as error:
        raise SpecmgrError(f"cannot write the imported model to {folder.parent}: {brief(error)}") from error


def _write(conversion: Conversion, path: Path, folder: Path) -> None:
    (folder / _MLIR).write_text(conversion.mlir, encoding="utf-8")
    if conversion.weights:
        write_archive(folder / _ARCHIVE, conversion.weights)
    examples: dict[str, list[tuple[str, str | None]]] = {function: [] for function in conversion.examples}
    numbers = itertools.count()
    for function, inputs in conversion.examples.items():
        for example, number in zip(inputs, numbers, strict=False):
            if file := None if example.data is None else f"model.input{number}.bin":
                (folder / file).write_bytes(example.data)
            examples[function].append((example.spelling, file))
    manifest = {
        "files": stamps([path, *conversion.data_files]),
        "own": _own_stamps(folder),
        "archive": file_digest(folder / _ARCHIVE) if conversion.weights else None,
        "examples": examples,
        "state": list(conversion.state),
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest))
