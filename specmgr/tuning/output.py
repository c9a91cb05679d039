"""Save a build at a run's output, keep whatever it replaces, and spell the commands that build and run it.

A saved build holds no absolute path, so it can be committed and moved. `iree-compile` reads the paths in a flags
file from the folder that it runs in. They therefore start from the project's folder or the current one, where the
output is inside that, and else from the output's own.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.calls import SCOPE, Argument
from specmgr.core.errors import InputError
from specmgr.core.files import (
    Source,
    StrPath,
    check_output,
    file_path,
    is_same_file,
    keep_copies,
    kept_path,
    unused_name,
    write_atomically,
)
from specmgr.core.records import Flags
from specmgr.iree.flags import (
    CPU_FLAG,
    fits_a_pass_option,
    named_values,
    passes_in,
    require_fit_for_a_pass,
    spelled,
    typed_only_among,
    with_paths_changed,
)
from specmgr.iree.release import CUDA_RUNTIME_FLAGS, PASSES_FLAG
from specmgr.measure.context import TuneContext
from specmgr.model.extract import Lowering
from specmgr.model.importers import ImportedModel
from specmgr.model.importers.keep import keep_import
from specmgr.model.inputs import input_files, read_parameter_files
from specmgr.model.requests import read_calls
from specmgr.options import Options
from specmgr.results import ImportResult
from specmgr.specs.build import Build, flags_file_text, flags_path, spec_paths
from specmgr.specs.spec import Stage
from specmgr.store import default_path


@dataclass
class Written:
    """The files that the user is left with."""

    spec: Path | None = None
    spec_unchanged: bool = False
    flags_file: Path | None = None
    vmfb: Path | None = None
    replaced: list[Path] = field(default_factory=list)
    kept: Path | None = None
    """The folder that holds the files that were replaced, with the rest of their build."""
    command: str | None = None
    imported: ImportResult | None = None
    warnings: list[str] = field(default_factory=list)


class Destination:
    """The files at and beside a spec's path. They are one build, which is replaced and kept as a whole."""

    def __init__(self, context: TuneContext, options: Options) -> None:
        self._context, self._options = context, options
        self.spec = output_path(context.source, options)
        self.flags_file, self._paths = flags_path(self.spec), spec_paths(self.spec)
        self._vmfb = Path(options.vmfb) if options.vmfb else None
        self._root = _root_for(self.spec, Path(options.root or "."))
        if context.device and (options.pipeline or context.target.backend == "cuda"):
            require_fit_for_a_pass(self._from_root(self.spec))
        self._saved = self._load()
        self.flags_name_spec = bool(
            self._saved and self._saved.spec and is_same_file(self._saved.spec.name, self.spec)
        )

    def saved_build(self) -> Build | None:
        """Return the build of the flags file at the output, if it has all the flags and specs that the user gave.

        Those flags are then spelled as the user gave them, with their paths starting from the current folder.
        """
        own = self._context.own
        with contextlib.suppress(InputError):
            if saved := self._saved and self._context.for_this_machine(self._saved.opened()):
                own_as_saved = replace(own, flags=self._relative(own.flags))
                if self._has_all_of(saved, own) or self._has_all_of(saved, own_as_saved):
                    options = saved.added_to(own_as_saved).added_to(own).flags
                    return replace(own.with_flags(options), specs=saved.specs)
        return None

    def added_flags(self, build: Build) -> Flags:
        """Return what a build adds to the user's flags, but for its tuning spec, with its specs as they are saved."""
        added = build.untuned.overriding(self._context.own)
        return added.naming({stage: self._paths[stage] for stage in added.specs})

    def save(
        self, build: Build | None, module: bytes | None, lowering: Lowering, retire: bool = False
    ) -> Written:
        """Write a build and its module, once everything that they replace has been kept.

        With `retire`, the spec at the output is removed even if the build has none to take its place.
        """
        written, saved = Written(self.spec if build and build.spec else None), self.saved_build()
        # Where nothing can race, a flags file with other options goes on giving the build that it gave.
        has_other_options = build and self._saved and not (saved and saved.untuned == build.untuned)
        preserves = has_other_options and not self._context.device
        files: dict[Path, bytes | None] = {self.spec: None} if retire else {}  # None removes a file.
        if build and not preserves and self._needs_flags_file(build, saved, written):
            written.flags_file = self.flags_file
            stale = self._saved_files().keys() & self._paths.values()
            has_new_options = build.untuned != self._context.own and build != saved
            files |= dict.fromkeys({*stale, self.spec} if has_new_options else stale)
            files |= {self._paths[stage]: spec.read() for stage, spec in build.specs.items()}
            files[self.flags_file] = self._flags_text(build, self._paths)
        elif build and build.spec:
            files[self.spec] = build.spec.read()
        if self._vmfb and module:
            files[self._vmfb], written.vmfb = module, self._vmfb
        changed = {path: content for path, content in files.items() if content != _content(path)}
        written.spec_unchanged = bool(written.spec) and self.spec not in changed
        written.replaced = [path for path in changed if _content(path)]
        if written.replaced:
            written.kept = self._keep(written.replaced)
        if preserves and written.kept and self.flags_name_spec:
            changed[self.flags_file] = _content(written.kept / self.flags_file.name)
            written.warnings.append(
                f"{self.flags_file} has other options than this spec is for, so it still gives the earlier build, "
                f"whose specs are now in {written.kept}"
            )
        for path, content in changed.items():
            if content is None:
                path.unlink()
            else:
                write_atomically(path, content)
        self._hand_over(build if written.spec or written.flags_file else None, lowering, written)
        return written

    @contextlib.contextmanager
    def provisional(self, spec: str | None) -> Iterator[None]:
        """Keep a spec that is not validated yet beside the output, in case the run is killed meanwhile."""
        with contextlib.ExitStack() as owned:
            if spec and not _is_stream(self.spec):
                write_atomically(path := unused_name(Path(f"{self.spec}.partial")), spec)
                owned.callback(path.unlink, missing_ok=True)
            yield

    def _needs_flags_file(self, build: Build, saved: Build | None, written: Written) -> bool:
        """A flags file at the output has to give the new build, unless it is the user's input and names no spec."""
        if self._options.pipeline or self.flags_name_spec or build.untuned != self._context.own:
            return True
        given = (flag[1:] for flag in self._options.compiler_flags if flag.startswith("@"))
        if saved and any(is_same_file(path, self.flags_file) for path in given):
            written.warnings.append(
                f"{self.flags_file} is an input, so it was not changed to name {self.spec}; "
                "build with the command that is printed"
            )
            return False
        return saved is not None

    def _has_all_of(self, saved: Build, own: Build) -> bool:
        lacking = own.added_to(saved)
        missing = {name for name, _ in named_values(lacking.flags)}
        if passes_in(saved.flags).startswith(passes_in(own.flags)):  # Options add their passes to the user's.
            missing.discard(PASSES_FLAG)
        if self._context.chip.host_flags:  # A build for another CPU may still run on this one.
            missing.discard(CPU_FLAG)
        return not (missing or lacking.specs)

    def _load(self) -> Build | None:
        with contextlib.suppress(InputError):  # Whatever else has that name is only kept.
            if self.flags_file.is_file():
                typed = spelled(typed_only_among(self._context.own.flags))
                return Build.load(self.flags_file, typed).with_flags(typed)
        return None

    def _saved_files(self) -> dict[Path, Stage]:
        """Return the specs that the flags file names now."""
        saved = self._load()
        return {Path(spec.name): stage for stage, spec in (saved.specs if saved else {}).items()}

    def _keep(self, replaced: list[Path]) -> Path:
        """Copy what is about to be replaced, and the rest of its build, to a new folder in which it still builds."""
        saved, specs = self._load(), self._saved_files()
        files = {*replaced, *specs, self.spec, self._vmfb or self.spec, *([self.flags_file] if saved else [])}
        folder = keep_copies(replaced[0] if _is_stream(self.spec) else self.spec, filter(Path.is_file, files))
        if saved:
            (folder / self.flags_file.name).rename(folder / f"{self.flags_file.name}.orig")
            copies = {stage: folder / path.name for path, stage in specs.items()}
            write_atomically(
                folder / self.flags_file.name, flags_file_text(saved.naming(self._named(copies)))
            )
        return folder

    def _flags_text(self, build: Build, paths: Mapping[Stage, Path]) -> bytes:
        portable = replace(build, flags=self._relative(self._context.chip.with_host_named(build.flags)))
        return flags_file_text(
            portable.naming(self._named({stage: paths[stage] for stage in build.specs}))
        ).encode()

    def _named(self, paths: Mapping[Stage, Path]) -> dict[Stage, str]:
        return {stage: self._from_root(path) for stage, path in paths.items()}

    def _from_root(self, path: Path) -> str:
        return _path_within(path, self._root) or os.path.relpath(
            os.path.realpath(path), os.path.realpath(self._root)
        )

    def _relative(self, flags: Flags) -> Flags:
        """Make the paths in the user's own flags start from the root. An absolute one that leads outside it stays."""

        def moved(path: str) -> str:
            is_outside = Path(path).is_absolute() and not _path_within(Path(path), self._root)
            # Unlike `Path.is_file`, this takes a value that is too long for a path.
            return self._from_root(Path(path)) if os.path.isfile(path) and not is_outside else path  # noqa: PTH113

        return with_paths_changed(flags, moved)

    def _hand_over(self, build: Build | None, lowering: Lowering, written: Written) -> None:
        """Spell the commands that build and run the model. An imported one first gets files for them to name."""
        context, module = self._context, f"./{self.spec.name.partition('.')[0] or 'model'}.vmfb"
        model = context.source.name
        if isinstance(context.source, ImportedModel):
            mlir, archive = keep_import(
                context.source, self.spec, [file for _, file in context.parameter_keys]
            )
            vmfb = str(written.vmfb) if written.vmfb else module if build else None
            run = _run_command(context, lowering, vmfb, archive) if vmfb else None
            model = str(mlir)
            written.imported = ImportResult(str(mlir), str(archive) if archive else None, run)
        if build is None:
            return
        build, root = replace(build, flags=context.chip.with_host_named(build.flags)), self._root
        if written.flags_file:
            flags: Flags = (f"@{self._from_root(self.flags_file)}",)
        elif context.target.backend == "cuda" and not fits_a_pass_option(self.spec):
            paths = {stage: Path(spec.name) for stage, spec in build.specs.items()} | {
                Stage.TUNING: self.spec
            }
            flags = replace(build, flags=self._relative(build.flags)).naming(self._named(paths))
        else:
            flags, root = build.with_spec(Source(str(self.spec))).naming(), Path()
        written.command = _compile_command(model, flags, module, root)


def output_path(model: StrPath | Source, options: Options) -> Path:
    name = model.name if isinstance(model, Source) else os.fspath(model)
    stem = "stdin" if name in ("-", "<stdin>") else Path(name).stem
    return file_path(options.output or f"{stem}.spec.mlir")


def store_path(options: Options) -> Path:
    return file_path(options.db or default_path())


def check_outputs(model: StrPath | Source, options: Options, report: Path | None = None) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output."""
    if options.dry_run:
        return
    spec, store = output_path(model, options), store_path(options)
    inputs: list[StrPath] = [model.name if isinstance(model, Source) else model]
    inputs += (
        *(model.files if isinstance(model, ImportedModel) else ()),
        *input_files(_input_texts(options)),
    )
    inputs += (path for _, path in read_parameter_files(options.parameters))
    inputs += (flag[1:] for flag in options.compiler_flags if flag.startswith("@"))
    if store.parent.is_dir():  # Otherwise opening the store makes its folder.
        check_output(store, [*inputs, *options.specs], "name another store with --db")
    if options.times_candidates:
        check_output(spec, [*inputs, store])
        if kept_path(spec).is_file():
            raise InputError(
                f"{kept_path(spec)} is the name of the folder for earlier builds; move that file away"
            )
        if not options.in_place:
            check_output(spec, options.specs, "choose another name with -o, or pass --in-place")
    outputs: list[StrPath] = [store, spec]
    if options.pipeline and options.times_candidates:
        if _is_stream(spec):
            raise InputError(
                f"--pipeline writes a flags file beside the spec, so {spec} must be a plain file"
            )
        for path in (flags_path(spec), *(path for path in spec_paths(spec).values() if path != spec)):
            check_output(path, [*inputs, *options.specs, *outputs])
            outputs.append(path)
    for option, other in (("--vmfb", options.vmfb), ("--report", report)):
        if other:
            check_output(other, [*inputs, *options.specs, *outputs], f"choose another name for {option}")
            outputs.append(other)


def _root_for(spec: Path, wanted: Path) -> Path:
    within = _path_within(spec, wanted)
    return wanted if within and fits_a_pass_option(within) else spec.parent


def _path_within(path: Path, folder: Path) -> str | None:
    """Return a path as it is spelt from a folder that holds it, whether or not links lead there."""
    for resolve in (os.path.abspath, os.path.realpath):
        own = Path(resolve(path.parent), path.name)
        # After a link, `..` does not lead where its spelling suggests.
        if own.is_relative_to(resolve(folder)) and os.path.realpath(own.parent) == os.path.realpath(
            path.parent
        ):
            return str(own.relative_to(resolve(folder)))
    return None


def _is_stream(path: Path) -> bool:
    """Whether a path is a device or a pipe, such as /dev/null, and not a plain file."""
    return path.exists() and not path.is_file()


def _input_texts(options: Options) -> list[str]:
    return [*options.inputs, *(text for call in read_calls(options.calls) for text in call.inputs)]


def _content(path: Path) -> bytes | None:
    return Source(str(path)).read() if path.is_file() else None


def _compile_command(model: str, flags: Flags, module: str, folder: Path) -> str:
    """Spell a command that can be run here, although the paths in its flags start from `folder`."""
    elsewhere = not is_same_file(folder, Path())
    if model == "<stdin>":
        model = "-"
    elif elsewhere or model[0] in "-@":
        model = str(Path(model).absolute()) if elsewhere else f"./{model}"
    command = ["iree-compile", model, *flags, "-o", str(Path(module).absolute()) if elsewhere else module]
    return shlex.join(["env", "-C", str(folder), *command] if elsewhere else command)


def _run_command(context: TuneContext, lowering: Lowering, vmfb: str, archive: Path | None) -> str:
    backend, call = context.target.backend, lowering.requests[0][0]
    inputs = (one.data if one.shape is None else Argument(one.element, one.shape) for one in call.inputs)
    command = [
        "iree-run-module",
        f"--module={vmfb}",
        f"--device={'local-task' if backend == 'cpu' else backend}",
    ]
    command += CUDA_RUNTIME_FLAGS if backend == "cuda" else ()
    command += [f"--parameters={SCOPE}={archive}"] if archive else []
    return shlex.join([*command, f"--function={call.function}", *(f"--input={one}" for one in inputs)])
