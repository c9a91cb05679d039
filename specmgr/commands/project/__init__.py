"""A project's models: the target, options and specs that each is tuned, timed and checked with."""

import contextlib
import difflib
import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from specmgr.commands.check import chip_of, target_names
from specmgr.core.errors import InputError, printable
from specmgr.core.files import is_same_file
from specmgr.core.records import Flags
from specmgr.devices import find_devices, runs_on
from specmgr.iree.flags import expanded_flags, flags_in_file, named_target, named_values, spelled, with_flags
from specmgr.options import Options
from specmgr.specs.build import Build, flags_path

NAME, TARGET = "{name}", "{target}"

_BESIDE_OUTPUT = r"(\.split|\.ranges)?(\.(old|partial)\d*)?(\.mlir|\.flags)?(\.partial[.\d]*|/\d+/.*)?"
_KEPT_IMPORT = r"\.imported\d*\.(mlir|irpa)"


@dataclass(frozen=True, kw_only=True)
class ProjectModel:
    """One named model, with what the project gives all its models filled in."""

    name: str
    root: Path
    """The folder of the project file."""
    line: int
    file: Path
    function: str | None
    inputs: tuple[str, ...]
    sizes: tuple[str, ...]
    calls: tuple[str, ...]
    parameters: tuple[str, ...]
    targets: tuple[str, ...]
    shared_flags: Flags
    own_flags: Flags
    output_pattern: str
    spec_patterns: tuple[str, ...]
    needs_spec: bool
    """False with `specs = []`, which says that the model may have none."""
    budget_s: float | None
    pipeline: bool

    def flags(self, given: Sequence[str] = ()) -> Flags:
        """Return the project's flags, the model's and the given ones. Each replaces an earlier one of its name."""
        stated = with_flags(expanded_flags(self.shared_flags, given), expanded_flags(self.own_flags, given))
        replaced = {name for name, _ in named_values(expanded_flags(given))}
        return (*spelled(pair for pair in named_values(stated) if pair[0] not in replaced), *given)

    def output(self, target: str) -> Path:
        """Return the spec that `tune` writes for a target."""
        return self.root / self.output_pattern.replace(TARGET, target)

    def flags_file(self, target: str) -> Path | None:
        """Return the flags file that `tune --pipeline` wrote, unless a later run has replaced its spec."""
        output = self.output(target)
        if not (path := flags_path(output)).is_file():
            return None
        spec = Build.of(flags_in_file(path)).spec
        current = Path(spec.name).name == output.name if spec else self.pipeline or not output.exists()
        return path if current else None

    def choose_target(self, *, runs: bool = True) -> str:
        """Return the first of the targets that this machine has. A run that times nothing can do without one."""
        if len(self.targets) < 2:
            return next(iter(self.targets), "auto")
        for name in self.targets:
            chip = chip_of(name)
            with contextlib.suppress(InputError):  # There is no device of this kind.
                if any(runs_on(chip, device) for device in find_devices(name)[1]):
                    return name
        if runs:
            problem = f"this machine has none of {self.name}'s targets, {', '.join(self.targets)}"
            raise InputError(f"{problem}; name one with --target")
        return self.targets[0]


@dataclass(frozen=True)
class Project:
    """What a project file says."""

    file: Path
    models: Mapping[str, ProjectModel]

    def model(self, name: str) -> ProjectModel:
        if name in self.models:
            return self.models[name]
        close = difflib.get_close_matches(name, self.models, n=1)
        advice = f"did you mean '{close[0]}'?" if close else f"it has {', '.join(self.models)}"
        raise InputError(printable(f"{self.file} has no model named '{name}'; {advice}"))

    def options(
        self, name: str, *, target: str | None = None, compiler_flags: Sequence[str] = (), runs: bool = True
    ) -> Options:
        """Return a model's options for `tune` and `bench`. The target and the flags that are given here win.

        `runs` is False for a dry run or one that only compiles, which needs no device.
        """
        model = self.model(name)
        flags = model.flags(compiler_flags)
        target = target or named_target(expanded_flags(compiler_flags)) or model.choose_target(runs=runs)
        if model.targets:  # The paths may hold the target's name, which `auto` is not.
            [target] = target_names([target], expanded_flags(flags))
        return Options(
            target=target,
            function=model.function,
            inputs=model.inputs,
            sizes=model.sizes,
            calls=model.calls,
            parameters=model.parameters,
            compiler_flags=flags,
            output=model.output(target),
            specs=self.specs(name, target),
            budget_s=model.budget_s,
            pipeline=model.pipeline,
            root=model.root,
        )

    def specs(self, name: str, target: str) -> list[Path]:
        """Return the specs that a model starts from, in order. A wildcard takes no file that `tune` writes."""
        model, paths = self.model(name), list[Path]()
        for pattern in model.spec_patterns:
            if not _expanded(model.root, pattern.replace(TARGET, "*")):
                problem = f"no file matches '{pattern}' in {name}'s specs"
                raise InputError(printable(f"{self.file}: error: {problem}"))
            found = _expanded(model.root, pattern.replace(TARGET, target))
            wild = re.search(r"[*?]", pattern)
            paths += (path for path in found if not (wild and self._is_written(path)))
        return [path for path in dict.fromkeys(paths) if not is_same_file(path, model.output(target))]

    def contestants(self, name: str, target: str) -> list[Path]:
        """Return what `bench` races: the build that `tune` wrote, or else each spec that it starts from."""
        model = self.model(name)
        if flags_file := model.flags_file(target):
            return [flags_file]
        output = model.output(target)
        return [output] if output.is_file() else self.specs(name, target)

    def _is_written(self, path: Path) -> bool:
        """Whether a file is a model, a model's output, or a file that some command keeps beside an output."""
        if path.parent.name.isdigit() and path.parent.parent.suffix == ".old":
            return True
        for model in self.models.values():
            stem = os.path.realpath(model.root / model.output_pattern).removesuffix(".mlir")
            beside = re.escape(stem) + _BESIDE_OUTPUT
            imported = re.escape(stem.removesuffix(".spec")) + _KEPT_IMPORT
            pattern = f"{beside}|{imported}".replace(re.escape(TARGET), r"[^/.]+")
            if re.fullmatch(pattern, os.path.realpath(path)) or is_same_file(path, model.file):
                return True
        return False


def _expanded(root: Path, pattern: str) -> list[Path]:
    """Return the files that a pattern matches, by name. Only `*`, `**` and `?` are wildcards."""
    names = glob.glob(pattern.replace("[", "[[]"), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names) if (root / name).is_file()]
