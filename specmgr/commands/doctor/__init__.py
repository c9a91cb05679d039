"""The `doctor` command: what is installed, which devices there are, and whether a kernel runs on them.

IREE is imported into this process only once a child has imported it, so the devices are listed where it is broken.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from specmgr.commands.doctor.checks import DoctorCheck, DoctorResult, check_iree, describe_installation
from specmgr.commands.doctor.vendors import survey
from specmgr.core.privacy import anonymized
from specmgr.core.records import Backend
from specmgr.core.worker import Worker
from specmgr.devices import worker_environment

__all__ = ["DoctorCheck", "DoctorResult", "doctor"]

_GPU_BACKENDS: tuple[Backend, ...] = ("hip", "cuda")
_BACKENDS: tuple[Backend, ...] = (*_GPU_BACKENDS, "cpu")


def doctor(*, on_check: Callable[[DoctorCheck], None] = lambda check: None) -> DoctorResult:
    """Check this machine. A fault is a check with the status `error`, and is never raised.

    `on_check` gets each check as it ends. No message holds the name of the user or of the host.
    """
    checks = []
    for check in _checks():
        checks.append(replace(check, message=anonymized(check.message)))
        on_check(checks[-1])
    return DoctorResult(tuple(checks))


def _checks() -> Iterator[DoctorCheck]:
    yield from describe_installation()
    # One child process serves every check that needs IREE's runtime, which takes seconds to import.
    with Worker(object, environment=worker_environment("hip")) as worker:
        iree = check_iree(worker)
        yield from iree
        has_iree = all(check.status != "error" for check in iree)
        surveys = {}
        for backend in _BACKENDS if has_iree else _GPU_BACKENDS:  # The CPU is driven through IREE's runtime.
            surveys[backend] = survey(worker, backend, has_iree)
            yield from surveys[backend].checks
        if not has_iree:
            yield DoctorCheck("self-test", "skipped", "it needs an IREE that works")
            return
        from specmgr.commands.doctor.devices import check_device

        for backend in [backend for backend in _GPU_BACKENDS if surveys[backend].devices] or _BACKENDS:
            for ordinal in surveys[backend].first_of_each_product():
                yield from check_device(worker, backend, ordinal, surveys[backend].devices[ordinal])
