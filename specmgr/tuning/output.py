"""Choose a spec's path, write it so that no other file is lost, and spell the command that applies it."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from specmgr.core.errors import InputError
from specmgr.core.files import Source, StrPath, check_output, file_path, unused_name, write_atomically
from specmgr.core.records import Flags
from specmgr.model.importers import ImportedModel
from specmgr.model.inputs import input_files, read_parameter_files
from specmgr.options import Options
from specmgr.specs.build import SUFFIX
from specmgr.store import default_path


class SpecFile:
    """The path that a run writes its spec to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._at_start = self._content()

    def write(self, spec: str, supersedes: bool) -> Path | None:
        """Write the spec, and return the new name of the file that was there, if that has to be kept.

        `supersedes` says that the spec has all the rules which were there at the start, or faster ones.
        """
        old, kept = self._content(), None
        if old and old != spec.encode() and not (supersedes and old == self._at_start):
            write_atomically(kept := unused_name(self.path, "old"), old)
        write_atomically(self.path, spec)
        return kept

    @contextlib.contextmanager
    def provisional(self, spec: str | None) -> Iterator[None]:
        """Keep a spec that is not validated yet beside the output, in case the run is killed meanwhile."""
        with contextlib.ExitStack() as owned:
            if spec and (self.path.is_file() or not self.path.exists()):
                write_atomically(path := unused_name(self.path, "partial"), spec)
                owned.callback(path.unlink, missing_ok=True)
            yield

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path.is_file() else b""


def output_path(model: StrPath | Source, options: Options) -> Path:
    name = model.name if isinstance(model, Source) else os.fspath(model)
    stem = "stdin" if name in ("-", "<stdin>") else Path(name).stem
    return file_path(options.output or f"{stem}.spec.mlir")


def flags_path(spec: Path) -> Path:
    return spec.with_name(spec.name.removesuffix(".mlir") + SUFFIX)


def split_path(spec: Path) -> Path:
    return spec.with_name(spec.name.removesuffix(".mlir") + ".split.mlir")


def ranges_path(spec: Path) -> Path:
    return spec.with_name(spec.name.removesuffix(".mlir") + ".ranges.mlir")


def store_path(options: Options) -> Path:
    return file_path(options.db or default_path())


def check_outputs(model: StrPath | Source, options: Options, report: Path | None = None) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output."""
    if options.dry_run:
        return
    spec, store = output_path(model, options), store_path(options)
    inputs: list[StrPath] = [model.name if isinstance(model, Source) else model]
    inputs += (*(model.files if isinstance(model, ImportedModel) else ()), *input_files(options.inputs))
    inputs += (path for _, path in read_parameter_files(options.parameters))
    inputs += (flag[1:] for flag in options.compiler_flags if flag.startswith("@"))
    if store.parent.is_dir():  # Otherwise opening the store makes its folder.
        check_output(store, [*inputs, *options.specs], "name another store with --db")
    if options.times_candidates:
        check_output(spec, [*inputs, store])
        if not options.in_place:
            check_output(spec, options.specs, "choose another name with -o, or pass --in-place")
    outputs: list[StrPath] = [store, spec]
    if options.pipeline and options.times_candidates:
        if spec.exists() and not spec.is_file():
            raise InputError(
                f"--pipeline writes a flags file beside the spec, so {spec} must be a plain file"
            )
        for path in (flags_path(spec), split_path(spec), ranges_path(spec)):
            check_output(path, [*inputs, *options.specs, *outputs])
            outputs.append(path)
    for option, other in (("--vmfb", options.vmfb), ("--report", report)):
        if other:
            check_output(other, [*inputs, *options.specs, *outputs], f"choose another name for {option}")
            outputs.append(other)


def module_name(spec: Path) -> str:
    return f"./{spec.name.partition('.')[0] or 'model'}.vmfb"


def compile_command(model: Source, spec: Path, flags: Flags) -> str:
    """Spell the command that compiles the model with these flags, to a module that is named after the spec."""
    name = "-" if model.name == "<stdin>" else f"./{model.name}" if model.name[0] in "-@" else model.name
    return shlex.join(["iree-compile", name, *flags, "-o", module_name(spec)])
