"""Take one device through the steps that `tune` relies on, and say what to do about a step that fails."""

import contextlib
from collections.abc import Callable, Iterator

from specmgr.commands.doctor.checks import STEP_TIMEOUT_S, CheckStatus, DoctorCheck, reason
from specmgr.commands.doctor.sample_model import MODEL, TIMING, FirstDispatch, run_whole_model
from specmgr.commands.doctor.vendors import STUCK_DRIVER
from specmgr.core.errors import CompileError, DeviceError, InputError, SpecmgrError, WorkerTimeoutError
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, TRITON, Artifact, Backend, DeviceInfo, Dispatch
from specmgr.core.worker import Worker
from specmgr.devices import rocm, worker_environment
from specmgr.generators import triton
from specmgr.generators.rules import Candidate
from specmgr.iree.compiler import Compiler
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.measure import rocprof
from specmgr.measure.builder import compile_candidate
from specmgr.measure.model_compiler import Lowerings
from specmgr.measure.protocols import BuildSettings
from specmgr.model.extract import Selection
from specmgr.specs.build import Build
from specmgr.tuning.plan import make_plan

_Finding = tuple[CheckStatus, str]
_Step = tuple[str, Callable[[], _Finding], str, str]
"""A step's name, its function, the step that it needs, and what to do if it fails."""

_NOTABLE_SPREAD = 1.1
# The timer never reports less than a nanosecond, and no launch takes as little as this.
_SHORTEST_LAUNCH_US = 0.01
_REPORT = "report it as a bug, with this output"
_UPGRADE = f"upgrade the GPU's driver and runtime, and if that does not help, {_REPORT}"
_UNKNOWN_CHIP = {
    "hip": "install an IREE that knows it, or set HSA_OVERRIDE_GFX_VERSION to a known chip of its family",
    "cuda": "install an IREE that knows it, or on a chip newer than an A100 give `--target sm_80`",
    "cpu": "install an IREE that knows it",
}
_OLDEST_NVIDIA_CHIP = 75


def check_device(
    worker: Worker[object], backend: Backend, ordinal: int, device: DeviceInfo
) -> Iterator[DoctorCheck]:
    """Yield a check for each step. `worker` runs the whole model and the profiler, and kernels get one of their own."""
    with Worker(FirstDispatch, backend, ordinal, environment=worker_environment(backend)) as kernels:
        kernels.start()  # It gets ready while the model is compiled.
        test = _DeviceTest(backend, ordinal, device, kernels, worker)
        failed: dict[str, str] = {}
        for step, run, needs, cure in test.steps():
            name = f"{backend}:{ordinal} {step}"
            if needs in failed:
                failed[step] = failed[needs]
                yield DoctorCheck(name, "skipped", f"it needs the step '{failed[step]}'")
                continue
            try:
                status, message = run()
            except Exception as error:
                hung = isinstance(error, WorkerTimeoutError) and backend != "cpu" and step != "compile"
                advice = STUCK_DRIVER if hung else _REPORT if backend == "cpu" else cure
                # Only `--timer rocprof` needs the profiler.
                status = "warning" if step == "rocprofv3" else "error"
                message = f"{reason(error)}; {advice}"
                if step == "model":  # A fault spoils the process's context, which the next device would get.
                    worker.kill()
            if status == "error" or (step == "compile" and status != "ok"):
                failed[step] = step
            yield DoctorCheck(name, status, message)


class _DeviceTest:
    """The steps for one device, and what each leaves for the next."""

    def __init__(
        self,
        backend: Backend,
        ordinal: int,
        device: DeviceInfo,
        kernels: Worker[FirstDispatch],
        others: Worker[object],
    ) -> None:
        self._backend, self._ordinal, self._device = backend, ordinal, device
        self._kernels, self._others = kernels, others
        # Code is compiled for the chip, and launched through the library that found it. HIP also runs on NVIDIA's.
        vendor = "cpu" if backend == "cpu" else Target.parse(device.arch).backend
        self._target = Target.for_device(vendor, device.arch)

    def steps(self) -> list[_Step]:
        steps: list[_Step] = [
            ("compile", self._compile, "", _REPORT),
            ("launch", self._launch, "compile", f"stop other programs that hold its memory, or {_UPGRADE}"),
            ("compare", self._compare, "launch", f"do not tune on this device; {_UPGRADE}"),
            ("time", self._time, "compare", _UPGRADE),
            ("flush", self._flush, "time", f"use `--flush none`; {_UPGRADE}"),
            ("model", self._run_model, "compile", _UPGRADE),
        ]
        if self._backend != "cpu":
            steps.insert(-1, ("triton", self._launch_triton, "compare", f"use `--no-triton`, and {_REPORT}"))
        if self._backend == "hip":
            cure = "use the default timer, or the rocprofv3 of this ROCm"
            steps.append(("rocprofv3", self._profile, "compare", cure))
        return steps

    def _compile(self) -> _Finding:
        target, arch = self._target, self._device.arch
        # `tune` takes the first device by default. Another may be one that only drives a display.
        unusable: CheckStatus = "warning" if self._ordinal else "error"
        if target.backend == "cuda" and int(arch.removeprefix("sm_")) < _OLDEST_NVIDIA_CHIP:
            return unusable, f"CUDA 13 has no code for {arch}; use a GPU of sm_{_OLDEST_NVIDIA_CHIP} or later"
        try:
            compiler, chip = start_compiler(target)
        except InputError:
            cure = _UNKNOWN_CHIP[target.backend]
            return unusable, f"IREE {COMPILER_VERSION} does not know the chip {arch}; {cure}"
        compiler.timeout_s = STEP_TIMEOUT_S
        settings = BuildSettings(target.backend, target.flags, arch, STEP_TIMEOUT_S)
        source = Source("<self-test>", MODEL.encode())
        with contextlib.closing(Lowerings(source, chip, Selection(), settings, compiler)) as lowerings:
            model = lowerings.lower(Build.of(target.flags))
            self._dispatch = model.lowering.dispatches[0]
            default = Candidate(self._dispatch, DEFAULT)
            self._artifact = compiler.call(
                compile_candidate, default, target.backend, arch, True, timeout_s=STEP_TIMEOUT_S
            )
            self._triton = compiler.call(_triton_kernel, self._dispatch, chip, arch, timeout_s=STEP_TIMEOUT_S)
            build = model.build(None, timeout_s=STEP_TIMEOUT_S)
        if build.vmfb is None:
            raise SpecmgrError(build.fault)
        self._vmfb = build.vmfb
        return "ok", f"a model of two matmuls, and its first dispatch alone, for {target.name}"

    def _launch(self) -> _Finding:
        self._kernels.call(FirstDispatch.launch, self._dispatch, self._artifact, timeout_s=STEP_TIMEOUT_S)
        return "ok", self._dispatch.name

    def _compare(self) -> _Finding:
        count = self._kernels.call(FirstDispatch.compare, timeout_s=STEP_TIMEOUT_S)
        return "ok", f"all {count} results equal NumPy's"

    def _time(self) -> _Finding:
        times_us = self._kernels.call(FirstDispatch.time_twice, timeout_s=STEP_TIMEOUT_S)
        if min(times_us) < _SHORTEST_LAUNCH_US:
            raise DeviceError("the device's events measure no time")
        message = "{:.1f} us, and then {:.1f} us".format(*times_us)
        if max(times_us) > _NOTABLE_SPREAD * min(times_us):
            cause = "the device is busy or its clock is changing"
            return "warning", f"{message}; {cause}, so stop other programs on it"
        return "ok", message

    def _flush(self) -> _Finding:
        if not (size := self._device.last_level_cache_bytes):
            return "skipped", "the CPU's caches are not flushed"
        message = f"it zeroes {size >> 20} MiB"
        if lacks := self._kernels.call(FirstDispatch.flush, timeout_s=STEP_TIMEOUT_S):
            cure = "install the hiprtc and the device libraries of a ROCm that knows this chip"
            return "warning", f"{message}, but specmgr will be {', '.join(lacks)}; {cure}"
        return "ok", message + (", and empties the instruction caches" if self._backend == "hip" else "")

    def _launch_triton(self) -> _Finding:
        if self._triton is None:
            return "skipped", "install specmgr with its extra `triton` for kernels that are often much faster"
        if isinstance(self._triton, CompileError):
            raise self._triton
        versions, artifact = self._triton
        self._kernels.call(FirstDispatch.launch, self._dispatch, artifact, timeout_s=STEP_TIMEOUT_S)
        return "ok", f"with {versions}, {self._compare()[1]}"

    def _run_model(self) -> _Finding:
        self._kernels.close()
        backend = self._target.backend
        count = self._others.call(
            run_whole_model, backend, self._ordinal, self._vmfb, timeout_s=STEP_TIMEOUT_S
        )
        return "ok", f"in IREE's runtime, all {count} results equal NumPy's"

    def _profile(self) -> _Finding:
        if (tool := rocm.find_tool("rocprofv3")) is None:
            return "skipped", "it is not installed, and only `--timer rocprof` needs it"
        job = rocprof.ProfilerJob(self._ordinal, TIMING, self._dispatch, self._artifact)
        if (time_us := self._others.call(_profile, job, timeout_s=STEP_TIMEOUT_S)) is None:
            raise DeviceError(f"{tool} saw no kernel")
        return "ok", f"{time_us:.1f} us, by {tool}"


def _triton_kernel(
    compiler: Compiler, dispatch: Dispatch, chip: Chip, arch: str
) -> tuple[str, Artifact] | CompileError | None:
    """Compile the likeliest of Triton's kernels. An error is returned, since it belongs to a later step."""
    if chip.backend == "cpu" or not (versions := triton.installed()):
        return None
    [task] = make_plan([dispatch], chip).tasks
    space = task.spaces[TRITON]
    config = space.config(space.likeliest)
    try:
        return versions, compile_candidate(
            compiler, task.candidate(dispatch, config), chip.backend, arch, True
        )
    except CompileError as error:
        return error


def _profile(_: object, job: rocprof.ProfilerJob) -> float | None:
    return rocprof.kernel_time_us(job)
