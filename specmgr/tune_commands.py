"""`tune --commands`: make a model of MIOpenDriver's and fusilli's commands, and tune it."""

import hashlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from specmgr.compiler.flags import checked_flags, with_flags
from specmgr.compiler.library_model import library_flags
from specmgr.devices import resolve_target, target_name
from specmgr.errors import InputError
from specmgr.files import Source, StrPath, write_atomically
from specmgr.frontend.command_log import read_commands
from specmgr.options import Options
from specmgr.release_check import require_working_release
from specmgr.results import Progress, TuneResult
from specmgr.tune import tune
from specmgr.tuner.output import check_outputs, output_path

_MIXED = (
    "{name} has both BOO's commands and fusilli's, so all are tuned under the flags of both; "
    "on this target a rule may then not match what fusilli compiles, which a file for each avoids"
)


def tune_commands(
    commands: StrPath,
    options: Options | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    stop: threading.Event | None = None,
    hurry: threading.Event | None = None,
    started: float | None = None,
) -> TuneResult:
    """Tune the convolutions and matmuls in a file of commands, into one spec. The rest is as for `tune`.

    The model that is made of them is written beside the spec, and the result's command names it.
    """
    options, started = options or Options(), started or time.monotonic()
    require_working_release(runs=options.times_candidates)
    log = read_commands(Source.open(commands))
    check_outputs(commands, options)
    own_flags = checked_flags(options.compiler_flags)
    if options.ray not in (None, "local") and target_name(options.target, own_flags) == "auto":
        raise InputError("the libraries' flags depend on the chip, so name the cluster's with --target")
    flags = library_flags(log.libraries, target := resolve_target(options.target, own_flags))
    # fusilli's own flags leave BOO's dispatches as they are, but BOO's can change fusilli's.
    is_mixed = "fusilli" in log.libraries and library_flags(["fusilli"], target) != flags
    warnings = (*log.warnings, *[_MIXED.format(name=log.name)] * is_mixed)

    output, content = output_path(commands, options), _signed("\n".join(log.functions()).encode())
    is_stream = output.exists() and not output.is_file()  # It is /dev/null or a pipe.
    model = _model_path(output_path(commands, Options()) if is_stream else output, options)
    result = tune(
        Source(str(model), content),
        replace(options, output=output, compiler_flags=with_flags(flags, own_flags)),
        on_progress=lambda update: on_progress(replace(update, warnings=(*warnings, *update.warnings))),
        stop=stop,
        hurry=hurry,
        started=started,
    )
    if options.times_candidates:
        write_atomically(model, content)
    return replace(result, warnings=(*warnings, *result.warnings))


def _signed(body: bytes) -> bytes:
    """Put a line first which tells a model that specmgr wrote from one that has been edited since."""
    return (
        f"// Made by specmgr from commands. sha256 of the rest: {hashlib.sha256(body).hexdigest()}\n".encode()
        + body
    )


def _model_path(spec: Path, options: Options) -> Path:
    """Return the first of `NAME.commands.mlir`, `NAME.commands2.mlir` and so on that holds nothing of the user's."""

    def is_free(path: Path) -> bool:
        if any(
            other and os.path.realpath(other) == os.path.realpath(path)
            for other in (options.vmfb, options.db)
        ):
            return False
        if path.is_symlink() or not path.is_file():
            return not os.path.lexists(path)
        return (old := Source(str(path)).read()) == _signed(old.partition(b"\n")[2])

    stem, numbers = spec.stem.removesuffix(".spec"), itertools.chain([""], itertools.count(2))
    return next(filter(is_free, (spec.with_name(f"{stem}.commands{number}.mlir") for number in numbers)))
