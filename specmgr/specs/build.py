"""A build is one way to compile a model. A flags file holds one, for `iree-compile MODEL @FILE`."""

import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.files import Source, StrPath, is_same_file
from specmgr.core.records import Flags
from specmgr.iree import flags as iree
from specmgr.iree.release import BUILT_IN_SPEC_FLAG, EMBED_SPEC_PASS, ONE_THREAD_FLAG, PASSES_FLAG
from specmgr.specs.read import open_specs, stage_of
from specmgr.specs.spec import FLAGS_SUFFIX, Finding, Stage

NO_OPTIONS = "none"

_EMBEDDING = re.compile(rf"""(?:, )?{EMBED_SPEC_PASS}{{tuning-spec-path=["'](.*)["']}}$""")


@dataclass(frozen=True, eq=False)
class Build:
    """Compiler flags, and a spec for some stages. Two are equal if those are, wherever the specs were read from."""

    flags: Flags = ()
    """None of them names a spec."""
    specs: Mapping[Stage, Source] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Build) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        contents = (self.specs[stage].read() if stage in self.specs else None for stage in Stage)
        return *sorted(_code_flags(self.flags), key=lambda pair: pair[0]), *contents

    @classmethod
    def of(cls, flags: Sequence[str]) -> "Build":
        """Take the specs out of some flags. Each is read only once it is needed."""
        values, passes = dict(iree.named_values(flags)), iree.passes_in(flags)
        names = {stage: values.get(stage.flag) for stage in (Stage.SPLIT, Stage.TUNING)}
        names[Stage.RANGES] = iree.range_spec_in(flags)
        if taken := [stage.flag for stage, name in names.items() if name]:
            flags = iree.without_flags(flags, *taken, *([ONE_THREAD_FLAG] if names[Stage.TUNING] else []))
        if embedding := _EMBEDDING.search(passes):
            names[Stage.TUNING], passes = embedding[1], passes[: embedding.start()]
        names[Stage.REWRITES], passes = iree.split_off_rewrites(passes)
        if embedding or names[Stage.REWRITES]:
            flags = (*iree.without_flags(flags, PASSES_FLAG), *iree.passes_flag(passes))
        return cls(tuple(flags), {stage: Source(name) for stage in Stage if (name := names[stage])})

    @classmethod
    def load(cls, file: StrPath, typed: Sequence[str] = ()) -> "Build":
        """Read a flags file, and find its specs even if it has been moved. `typed` is as for `expanded_flags`."""
        build = cls.of(iree.expanded_flags([f"@{os.fspath(file)}"], typed))
        specs = {stage: Source(str(_located(spec.name, Path(file)))) for stage, spec in build.specs.items()}
        return cls(iree.checked_flags(build.flags), specs)

    @property
    def spec(self) -> Source | None:
        return self.specs.get(Stage.TUNING)

    @property
    def untuned(self) -> "Build":
        """The build without its tuning spec. This alone decides which dispatches the model has."""
        return self.with_spec(None) if self.spec else self

    def with_spec(self, spec: Source | str | None, stage: Stage = Stage.TUNING) -> "Build":
        source = Source(f"<{stage.noun}>", spec.encode()) if isinstance(spec, str) else spec
        specs = {**self.specs, stage: source}
        return replace(self, specs={stage: own for stage in Stage if (own := specs.get(stage))})

    def with_flags(self, added: Flags) -> "Build":
        return replace(self, flags=iree.with_flags(self.flags, added))

    def opened(self) -> "Build":
        """Read its specs now, so that it outlasts their files."""
        return replace(self, specs={stage: open_specs([one.name])[0] for stage, one in self.specs.items()})

    def added_to(self, other: "Build") -> "Build":
        """Return the flags and the specs that the other does not have."""
        theirs = iree.named_values(other.flags)
        flags = iree.spelled(pair for pair in _code_flags(self.flags) if pair not in theirs)
        contents = {stage: spec.read() for stage, spec in other.specs.items()}
        return Build(
            flags, {stage: one for stage, one in self.specs.items() if one.read() != contents.get(stage)}
        )

    def overriding(self, other: "Build") -> "Build":
        """Return what makes the other into this one. Passes and a rewrite spec share a flag, so they go together."""
        added = self.added_to(other)
        if iree.passes_in(added.flags) or Stage.REWRITES in added.specs:
            added = added.with_flags(iree.passes_flag(iree.passes_in(self.flags)))
            return added.with_spec(self.specs.get(Stage.REWRITES), Stage.REWRITES)
        return added

    def naming(self, paths: Mapping[Stage, StrPath] | None = None) -> Flags:
        """Return all that `iree-compile` needs, with the specs at these paths, or else where they were read."""
        flags = self.flags
        for stage, path in (
            {s: one.name for s, one in self.specs.items()} if paths is None else paths
        ).items():
            if stage is Stage.REWRITES:
                flags = iree.with_flags(
                    flags, iree.passes_flag(iree.transform_pass(path), iree.passes_in(flags))
                )
            elif stage is Stage.RANGES:
                flags += (f"{stage.flag}=builtin.module({iree.transform_pass(path)})",)
            elif stage is Stage.TUNING:
                flags = iree.with_flags(flags, _tuning_spec_flags(flags, path))
            else:
                flags += (f"{stage.flag}={path}",)
        return flags


def _code_flags(flags: Flags) -> list[tuple[str, str]]:
    """Return the names and values of flags, but for the one that `naming` may add, which changes no code."""
    return iree.named_values(iree.without_flags(flags, ONE_THREAD_FLAG))


def _tuning_spec_flags(flags: Flags, path: StrPath) -> Flags:
    """Return the flags that give IREE a tuning spec, which take the place of any with their names among `flags`.

    IREE ignores its usual flag on CUDA, and elsewhere threads that read the spec can deadlock. A pass that embeds
    the spec has neither fault. Where it cannot be used, the compiler has to do with one thread.
    """
    on_cuda = "cuda" in iree.asked_backends(flags)
    if on_cuda or (iree.fits_a_pass_option(path) and not _hides_embedded_spec(flags)):
        return iree.passes_flag(iree.passes_in(flags), iree.embedding_pass(path))
    return f"{Stage.TUNING.flag}={path}", ONE_THREAD_FLAG


def _hides_embedded_spec(flags: Flags) -> bool:
    """Whether the flags may enable IREE's built-in spec for AMD, which then replaces one that is embedded."""
    value = dict(iree.named_values(flags)).get(f"--{BUILT_IN_SPEC_FLAG}", "false")
    return value.lower() not in ("false", "0") and iree.asked_backends(flags).keys().isdisjoint(
        {"cpu", "cuda"}
    )


def flags_file_text(flags: Flags) -> str:
    """Put each flag on a line. LLVM allows no comment, and reads only double quotes as a shell does."""
    escaped = (re.sub(r'["\\]', r"\\\g<0>", flag) for flag in flags)
    return "".join(f'"{flag}"\n' if re.search(r"[\s'\\]", flag) else f"{flag}\n" for flag in escaped)


def flags_in(options: str) -> Flags:
    """Read the field `options` of a spec's header."""
    try:
        return () if options == NO_OPTIONS else tuple(shlex.split(options))
    except ValueError:  # The header was edited.
        return tuple(options.split())


def flags_path(spec: Path) -> Path:
    """Return where the flags file of a tuning spec is saved."""
    return spec.with_name(spec.name.removesuffix(".mlir") + FLAGS_SUFFIX)


def spec_paths(spec: Path) -> dict[Stage, Path]:
    """Return where each spec of a build is saved, given the path of its tuning spec."""
    stem = spec.name.removesuffix(".mlir")
    return {stage: spec.with_name(stem + stage.suffix) for stage in Stage} | {Stage.TUNING: spec}


def is_flags_file(path: StrPath) -> bool:
    return Path(path).suffix == FLAGS_SUFFIX


def flags_file_findings(file: StrPath) -> Iterator[Finding]:
    """Find the ways in which `iree-compile` would ignore a flags file's specs, or miss them from any folder."""
    build = Build.of(flags := iree.flags_in_file(file))
    if build.spec:
        by_flag = Stage.TUNING.flag in dict(iree.named_values(flags))
        embedded = _EMBEDDING.search(iree.passes_in(flags)) and not _hides_embedded_spec(flags)
        if not (embedded or (by_flag and "cuda" not in iree.asked_backends(flags))):
            right = " ".join(_tuning_spec_flags(build.flags, build.spec.name))
            message = f"with these flags, iree-compile ignores {build.spec.name}; name it with {right}"
            yield Finding("ignored-spec", "error", os.fspath(file), 0, None, message)
    for spec in build.specs.values():
        found = _located(spec.name, Path(file))
        if not any(is_same_file(path, found) for path in _readings(spec.name, Path(file))):
            message = (
                f"it names {spec.name}, so iree-compile would not use {found}; "
                "correct the path, or run `specmgr tune` again"
            )
            yield Finding("moved-build", "warning", os.fspath(file), 0, None, message)


def unpack_flags_files(
    specs: Sequence[StrPath], flags: Sequence[str], may_be_empty: bool = False
) -> tuple[tuple[Source, ...], Flags]:
    """Open the specs and check the flags, where a flags file may stand in place of a spec, or after an `@`.

    The specs that the flags name follow the others. A rewrite spec has no configs, so it goes into the flags, where
    a preprocessing spec of an unknown kind also stays.
    """
    paths = [spec for spec in specs if not is_flags_file(spec)]
    files = [spec for spec in specs if is_flags_file(spec)]
    build, named = read_flags([*(f"@{os.fspath(file)}" for file in files), *flags])
    for stage, spec in build.specs.items():
        if stage is not Stage.REWRITES and stage_of(spec) is stage:
            build = build.with_spec(None, stage)
            named.append(spec.name)
    paths += (name for name in named if not any(is_same_file(name, path) for path in paths))
    # A flags file names no spec where its options alone were the gain.
    opened = open_specs(paths) if paths or not (files or may_be_empty) else ()
    for spec in (spec for spec in opened if stage_of(spec) is Stage.REWRITES):
        build = build.with_spec(spec, Stage.REWRITES)
    return tuple(spec for spec in opened if stage_of(spec) is not Stage.REWRITES), build.naming()


def read_flags(flags: Sequence[str]) -> tuple[Build, list[str]]:
    """Check flags as `checked_flags` does, but take the tuning spec out of each `@file`, and return those too."""
    merged, tuning = Build(), []
    for is_file, group in itertools.groupby(flags, lambda flag: flag.startswith("@")):
        own = list(group)
        builds = (
            [Build.load(flag[1:], flags) for flag in own] if is_file else [Build.of(iree.checked_flags(own))]
        )
        for build in builds:
            joined = iree.with_flags(merged.flags, build.flags) if is_file else merged.flags + build.flags
            merged = Build(joined, {**merged.specs, **build.untuned.specs})
            tuning += [build.spec.name] if build.spec else []
    return merged, tuning


def _located(named: str, file: Path) -> Path:
    """Find a spec that a flags file names, even if the files have been moved or copied since.

    A path that leads to a file from the flags file's folder, or from one above it, is taken as it is. An absolute
    path may lead to another checkout, so the build's own spec beside the flags file comes before that.
    """
    beside = file.with_name(Path(named).name)
    own = [beside] if beside in spec_paths(file.with_suffix(".mlir")).values() else []
    from_above = [] if Path(named).is_absolute() else _readings(named, file)[1:]
    found = next((place for place in [*from_above, *own, Path(named), beside] if place.exists()), Path(named))
    return beside if is_same_file(found, beside) else found


def _readings(named: str, file: Path) -> list[Path]:
    """Return what a path in a flags file could mean to `iree-compile`, which starts from the folder that it runs in."""
    return [Path(named), *(folder / named for folder in file.absolute().parents)]
