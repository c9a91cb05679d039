"""Write what a run hands over: the spec, the flags file, the specs that it names, and the module.

No earlier build is lost.
"""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.errors import InputError
from specmgr.core.files import Source, is_same_file, unused_name, write_atomically
from specmgr.core.records import Flags
from specmgr.iree.flags import asked_backends, named_values, spelled, with_flags, with_spec
from specmgr.iree.release import PASSES_FLAG
from specmgr.measure.context import TuneContext
from specmgr.model.importers import ImportedModel
from specmgr.model.importers.keep import keep_import
from specmgr.options import Options
from specmgr.results import ImportResult
from specmgr.specs.build import FlagsFile
from specmgr.tuning.imported_model import import_result
from specmgr.tuning.incumbent import OldSpecs
from specmgr.tuning.model_builds import ModelBuilds
from specmgr.tuning.output import SpecFile, compile_command, flags_path, module_name, ranges_path, split_path
from specmgr.tuning.rules import REPLACED
from specmgr.tuning.side_specs import names_spec, with_final_paths, with_moved_spec
from specmgr.tuning.validate import Validation


@dataclass
class Written:
    """The files that the user is left with."""

    spec: Path | None = None
    spec_unchanged: bool = False
    flags_file: Path | None = None
    added: Flags = ()
    """What the flags file adds to the run's flags and the tuning spec."""
    command: str | None = None
    vmfb: Path | None = None
    imported: ImportResult | None = None
    warnings: list[str] = field(default_factory=list)


class BuildFiles:
    """The files at and beside a spec's path. A flags file that is there says which options that spec is for."""

    def __init__(
        self,
        context: TuneContext,
        path: Path,
        options: Options,
        split_spec: str | None = None,
        range_spec: str | None = None,
    ) -> None:
        """`split_spec` and `range_spec` are the texts of those that the context's added flags name."""
        self.spec_file = SpecFile(path)
        self._context, self._options = context, options
        self._path, self._flags_path = path, flags_path(path)
        sides = {split_path(path): split_spec, ranges_path(path): range_spec}
        self._sides = {side: text for side, text in sides.items() if text}
        self.added = with_final_paths(context.added, path) if self._sides else context.added
        self._flags = with_flags(context.flags, self.added)
        self.old: FlagsFile | None = None
        with contextlib.suppress(InputError):  # Whatever else has that name is kept as it is.
            self.old = FlagsFile.read(self._flags_path) if self._flags_path.is_file() else None
        self._old_names_spec = bool(self.old and self.old.spec and is_same_file(self.old.spec, path))
        same_sides = all(_content(side) == text.encode() for side, text in self._sides.items())
        self._same_options = bool(self.old and sorted(self.old.flags) == sorted(self._flags) and same_sides)

    @property
    def spec_is_for_these_options(self) -> bool:
        """Whether the spec that is there was tuned for this lowering, as far as the flags file tells."""
        return self._same_options if self._old_names_spec else not self.added

    @property
    def old_is_this_build(self) -> bool:
        """Whether the old flags file has this lowering's options, and no spec but the one at the output path."""
        return self._same_options and (self._old_names_spec or not (self.old and self.old.spec))

    @property
    def old_added(self) -> Flags | None:
        """What the old flags file adds to the run's flags, or None if there is none that has them all."""
        own = (
            flag for flag in spelled(named_values(self._context.flags)) if not flag.startswith(PASSES_FLAG)
        )
        if self.old is None or not set(own) <= set(old := spelled(named_values(self.old.flags))):
            return None
        return tuple(flag for flag in old if flag not in spelled(named_values(self._context.flags)))

    def write(self, final: Validation, old_specs: OldSpecs, builds: ModelBuilds) -> Written:
        written = Written(self._path if final.spec else None)
        if final.loses_to_old_specs:
            self._keep_old_build(builds.rival_name, written)
        elif final.spec or self._options.pipeline:
            self._write_build(final, old_specs, builds, written)
        if not final.spec and any(not reason.endswith(REPLACED) for reason in final.left_out.values()):
            written.warnings.append(
                "no new spec was written, so the old specs still hold the rules that are named above"
            )
        if self._options.vmfb:
            if module := final.vmfb or (not final.spec and builds.baseline().vmfb):
                write_atomically(self._options.vmfb, module)
                written.vmfb = Path(self._options.vmfb)
            else:
                written.warnings.append(
                    f"{self._options.vmfb} was not written, since the model does not compile"
                )
        self._hand_over_model(written)
        return written

    def _hand_over_model(self, written: Written) -> None:
        """Spell the command that builds the model. One that was imported is first put where that can name it."""
        model, builds = self._context.source, written.flags_file or written.spec
        if isinstance(model, ImportedModel):
            mlir, archive = keep_import(model, self._path, [file for _, file in self._context.parameter_keys])
            vmfb = str(written.vmfb) if written.vmfb else module_name(self._path) if builds else None
            model, written.imported = Source(str(mlir)), import_result(self._context, mlir, archive, vmfb)
        if builds:
            applying = with_spec(self._flags, self._path, self._context.target.backend)
            flags = (f"@{written.flags_file}",) if written.flags_file else applying
            written.command = compile_command(model, self._path, flags)

    def _keep_old_build(self, name: str, written: Written) -> None:
        """Leave the files as they are. An old spec that has no flags file gets one."""
        written.warnings.append(
            f"{name} stays, since the model is faster with it than with what this run found. The model's time is "
            f"that with {name}, but the dispatches are listed as this run found them"
        )
        if not self._options.pipeline:
            return
        if self.old_added is not None:
            written.flags_file, written.added = self._flags_path, self.old_added
        elif name == str(self._path) and not self._flags_path.exists():
            self._write_flags(self._flags_path, FlagsFile(self._context.flags, str(self._path.absolute())))
            written.flags_file = self._flags_path

    def _write_build(
        self, final: Validation, old_specs: OldSpecs, builds: ModelBuilds, written: Written
    ) -> None:
        old, incumbent, kept = self.old, old_specs.incumbent, None
        written.spec_unchanged = bool(final.spec and incumbent and final.spec == builds.rival_spec)
        if final.spec and not written.spec_unchanged:
            dropped = (
                why for (file, _), why in final.left_out.items() if incumbent and file == incumbent.name
            )
            has_all = bool(incumbent) and all(why.endswith(REPLACED) for why in dropped)
            if kept := self.spec_file.write(final.spec, has_all and self.spec_is_for_these_options):
                lack = "lacks some of its rules" if self.spec_is_for_these_options else "is for other options"
                written.warnings.append(
                    f"the previous {self._path} was saved as {kept}, since the new spec {lack}"
                )
        if old and kept and self._old_names_spec and not self._same_options:
            self._write_flags(self._flags_path, old := replace(old, spec=str(kept.absolute())))
            if not self._options.pipeline:
                written.warnings.append(f"{self._flags_path} has other options, so it now names {kept}")
        if not self._options.pipeline:
            return
        for path in (split_path(self._path), ranges_path(self._path)):
            kept = SpecFile(path).write(self._sides[path], supersedes=False) if path in self._sides else None
            in_use = names_spec(self._flags, path)
            if old and names_spec(old.flags, path) and not in_use:
                kept = path.rename(unused_name(path, "old"))  # A later run may write another under its name.
            if old and kept and (moved := with_moved_spec(old.flags, path, kept)) != old.flags:
                self._write_flags(self._flags_path, old := replace(old, flags=moved))
        new = FlagsFile(self._flags, str(self._path.absolute()) if final.spec else None)
        if kept := SpecFile(self._flags_path).write(
            new.text(self._context.target.backend), self.old_is_this_build
        ):
            written.warnings.append(f"{self._flags_path} held another build, which is now {kept}")
        written.flags_file, written.added = self._flags_path, self.added

    def _write_flags(self, path: Path, flags: FlagsFile) -> None:
        backend = next(iter(asked_backends(flags.flags)), self._context.target.backend)
        write_atomically(path, flags.text(backend))


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
