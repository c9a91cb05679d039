"""Let an untested IREE be used, with a warning, once it has passed the self-test."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from specmgr import __version__
from specmgr.core.errors import InputError, UntestedReleaseWarning, one_line
from specmgr.core.files import cache_path, make_folder
from specmgr.iree import release

_warned = threading.Event()
_one_at_a_time = threading.Lock()


def _warn(message: str) -> None:
    warnings.warn(message, UntestedReleaseWarning, stacklevel=4)  # That is the caller of an API function.


def require_working_release(*, runs: bool = False, warn: Callable[[str], None] = _warn) -> None:
    """Refuse an IREE that fails the self-test, and warn once in a process of one that is untested but passes.

    Each command calls this first, in the driver. Only one that `runs` code needs the runtime to work.
    """
    with _one_at_a_time:
        if (warning := release_warning(runs)) and not _warned.is_set():
            warn(warning)
            _warned.set()


def release_warning(runs: bool) -> str | None:
    """Return the warning for an untested IREE, or None for a tested one. Raise `InputError` if it cannot be used."""
    compiler, runtime = release.COMPILER_VERSION, release.runtime_version()
    matched = release.same_build(compiler, runtime)
    if release.is_tested(compiler) and (matched or not runs):
        return None
    installed = f"IREE {compiler}" if matched else f"IREE's compiler {compiler} with its runtime {runtime}"
    tested = f"The tested releases are {release.TESTED_RELEASES}"
    if not matched:
        tested += ", each with its own runtime"
    tested += f"; run `{release.install_command(compiler)}`"
    failures = _failures(compiler, runtime)
    for failure, uses_runtime in failures:
        if runs or not uses_runtime:
            raise InputError(f"{installed} fails specmgr's self-test at {failure}. {tested}")
    outcome = "compiles, but cannot run what it compiles" if failures else "passes"
    return f"{installed} is untested. In specmgr's quick self-test it {outcome}. {tested} if something fails"


@functools.cache
def _failures(compiler: str, runtime: str) -> list[tuple[str, bool]]:
    """Return what fails, and whether that is in the runtime. Only a pass is remembered for later processes."""
    passed = _pass_file(compiler, runtime)
    if passed.is_file():
        return []
    try:
        from specmgr.commands.self_test import run_self_test
    except Exception as error:  # A change in IREE can raise anything.
        return [(f"importing the Python bindings: {one_line(error)}", False)]
    failures = [(f"{s.name}: {s.failure.rstrip('.')}", s.uses_runtime) for s in run_self_test() if s.failure]
    if not failures:
        with contextlib.suppress(OSError):  # Without a cache, the self-test just runs each time.
            make_folder(passed.parent)
            passed.touch()
    return failures


def _pass_file(compiler: str, runtime: str) -> Path:
    name = quote(f"specmgr-{__version__}_compiler-{compiler}_runtime-{runtime}", safe="+")
    return cache_path() / "self-tests" / name
