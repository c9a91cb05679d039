"""Where a spec is written, and the command that applies it."""

import json
import os
import shlex
from pathlib import Path

from specmgr.files import Source, check_output
from specmgr.target import Target
from specmgr.tuning.options import Options


def output_path(model: Source, options: Options) -> Path:
    stem = "stdin" if model.name == "<stdin>" else Path(model.name).stem
    path = Path(options.output or f"{stem}.spec.mlir")
    if not (options.dry_run or options.compile_only):
        check_output(path, [model.name])
        if not options.in_place:
            check_output(path, options.specs, "choose another name with -o, or pass --in-place")
            check_output(_partial(path), options.specs, "rename it, or name it with -o and pass --in-place")
    return path


def beside_if_partial(path: Path, options: Options, interrupted: bool) -> Path:
    """A spec for a part of a model does not replace one that may cover all of it, unless it includes it."""
    partial = interrupted or options.only or options.function
    if (
        partial
        and path.is_file()
        and not any(Path(spec).exists() and path.samefile(spec) for spec in options.specs)
    ):
        return _partial(path)
    return path


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.stem}.partial{path.suffix}")


def compile_command(model: Source, spec: Path, target: Target, flags: tuple[str, ...]) -> str:
    if target.backend == "cuda":
        # IREE ignores the usual flag here, and builds untuned when the transform library's flag names a bad
        # file.
        name = json.dumps(os.fspath(spec), ensure_ascii=False)
        pipeline = f"builtin.module(iree-codegen-materialize-tuning-specs{{tuning-spec-path={name}}})"
        flag = f"--iree-preprocessing-pass-pipeline={pipeline}"
    else:
        flag = f"--iree-codegen-tuning-spec-path={spec}"
    name = "-" if model.name == "<stdin>" else f"./{model.name}" if model.name[0] in "-@" else model.name
    return shlex.join(
        ["iree-compile", name, *flags, flag, "-o", f"./{spec.name.partition('.')[0] or 'model'}.vmfb"]
    )
