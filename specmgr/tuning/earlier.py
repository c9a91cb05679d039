"""What a run starts from and has to beat: the specs of `--spec`, and the build that is at its output."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.errors import SpecmgrError, counted
from specmgr.core.files import Source, is_same_file
from specmgr.core.records import HEURISTIC
from specmgr.generators.rules import ExistingRules
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import ModelCompiler
from specmgr.specs.build import Build
from specmgr.specs.read import open_specs
from specmgr.specs.write import SIGNATURE
from specmgr.tuning.output import Destination
from specmgr.tuning.task import TaskState

# A spec's header states its target, and so does the line that says where each linked rule is from.
_STATED_TARGET = re.compile(r"^// target: (.+?)\s*$|^\s*// from: .*\[.*\btarget: ([^;\]]+)", re.MULTILINE)


@dataclass(frozen=True)
class OldSpecs:
    """The specs that a search starts from, in their order of precedence, and the rule that they give each dispatch."""

    sources: Sequence[Source] = ()
    rules: ExistingRules = field(default_factory=dict)
    without_incumbent: "OldSpecs | None" = None
    """The specs of `--spec` alone. The run falls back on these if the incumbent's rules break the model."""

    def suggest_to(self, state: TaskState) -> None:
        """Have a search start near the old rule, and try the config of `--spec` that the incumbent's rule hides."""
        key = state.task.representative.id
        if rule := self.rules.get(key):
            state.hint(rule.candidate.config)
            hidden = self.without_incumbent and self.without_incumbent.rules.get(key)
            if hidden and (config := hidden.candidate.config) != rule.candidate.config:
                state.offer(replace(config, knobs={**config.knobs, HEURISTIC: "--spec"}))


@dataclass(frozen=True)
class Rival:
    """A build that the user had before the run. It stays if the run's own build loses to it."""

    name: str
    build: Build
    linked: Build
    """The same, with its tuning spec as `link` prints it, which is how it is compiled and compared."""
    files: Sequence[Path] = ()
    """Those at the output that hold it. A spec that was tuned under other options than it has now is not among them."""


class EarlierBuilds:
    """Reads what is at the output, before the run changes any of it. The tuning spec there is the incumbent."""

    def __init__(
        self, context: TuneContext, destination: Destination | None, given: Sequence[Source]
    ) -> None:
        """A run that times nothing has no `destination`."""
        self._context, self._destination, self._given = context, destination, given
        self._in_place: Source | None = None
        self._builds: dict[str, Build] = {}
        if destination is None:
            return
        own, path, saved = context.own, destination.spec, destination.saved_build()
        self._in_place = next((spec for spec in given if is_same_file(spec.name, path)), None)
        if saved:
            is_bare_spec = saved.untuned == own and destination.flags_name_spec
            self._builds[str(path if is_bare_spec else destination.flags_file)] = saved
        if not destination.flags_name_spec and (spec := self._in_place or self._read_incumbent(str(path))):
            self._builds[str(path)] = own.with_spec(spec)

    @property
    def saved(self) -> list[Build]:
        return list(self._builds.values())

    @property
    def exist(self) -> bool:
        return bool(self._builds or self._given)

    def old_specs(self, build: Build, compiler: ModelCompiler) -> OldSpecs:
        """Return the specs to start from under some options. The incumbent comes first, if it has the same."""
        given, path = self._given, self._destination and self._destination.spec
        stated = OldSpecs(given, compiler.existing_rules(given) if given else {})
        specs = (one.spec for one in self.saved if one.untuned == build and one.spec)
        spec = next((spec for spec in specs if path and is_same_file(spec.name, path)), None)
        if spec and not self._in_place and self._is_ours(spec):
            with contextlib.suppress(SpecmgrError):  # It was edited, or is for an older compiler.
                return OldSpecs([spec, *given], compiler.existing_rules([spec, *given]), stated)
        return stated

    def rivals(self, compiler: ModelCompiler) -> list[Rival]:
        """Return the builds at the output, and that of `--spec` unless one of those has already taken it in."""
        own, rivals = self._context.own, []
        for name, build in self._builds.items():
            with contextlib.suppress(SpecmgrError):  # A build that no longer works sets no standard.
                linked = build.with_spec(compiler.link(None, [build.spec])) if build.spec else build
                if linked != own:
                    rivals.append(Rival(name, build, linked, self._files_of(name, build, compiler)))
        if self._given and not any(rival.build.untuned == own for rival in rivals):
            given = own.with_spec(compiler.link(None, self._given))
            rivals.append(Rival(" and ".join(spec.name for spec in self._given), given, given))
        return rivals

    def unmatched_warnings(self, spec: Path, compiler: ModelCompiler) -> list[str]:
        """Name our rules in a written spec that match nothing, in the command that drops them."""
        try:
            names = compiler.unmatched_rules(Source.open(spec), self._target_names)
        except SpecmgrError:  # The spec has been validated and written, so advice must not fail the run.
            return []
        if not names:
            return []
        new, drops = f"{spec}.new", (word for name in names for word in ("--drop", name))
        link, move = ["specmgr", "link", str(spec), *drops, "-o", new], ["mv", new, str(spec)]
        return [
            f"this model no longer matches {counted(len(names), 'rule')} that an earlier run wrote. Unless {spec} "
            f"also serves other sizes or models, drop {'them' if len(names) > 1 else 'it'} with: "
            f"{shlex.join(link)} && {shlex.join(move)}"
        ]

    @property
    def _target_names(self) -> set[str]:
        return {self._context.target.name, self._context.chip.arch}

    def _files_of(self, name: str, build: Build, compiler: ModelCompiler) -> list[Path]:
        assert self._destination is not None
        is_bare_spec = name == str(self._destination.spec) and not self._destination.flags_name_spec
        if is_bare_spec and build.spec and compiler.other_options([build.spec], build.untuned.naming()):
            return []
        specs = [Path(spec.name) for spec in build.specs.values()]
        return specs if is_bare_spec else [*specs, self._destination.flags_file]

    def _read_incumbent(self, path: str) -> Source | None:
        with contextlib.suppress(SpecmgrError):
            if self._destination and self._destination.spec.is_file():
                [spec] = open_specs([path])
                return spec if self._is_ours(spec) else None
        return None

    def _is_ours(self, spec: Source) -> bool:
        """Whether specmgr wrote it for this target."""
        text = spec.read().decode(errors="replace")
        targets = {(header or origin).lower() for header, origin in _STATED_TARGET.findall(text)}
        return text.startswith(f"// {SIGNATURE}") and bool(targets) and targets <= self._target_names
