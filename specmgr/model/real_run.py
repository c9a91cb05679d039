"""Get the values that a model's host code does not decide from a real run.

Only the part of the model that those values depend on is compiled. It runs on this machine's CPU, whatever the target.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import psutil

from specmgr.core.calls import Call, Parameter, Request
from specmgr.core.errors import CompileError, DeviceError, WorkerError, one_line
from specmgr.core.records import MOST_INDEX_BYTES
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir import host_code, tracing
from specmgr.iree.ir.as_reference import REFERENCE_STACK, make_reference
from specmgr.iree.ir.data_flow import DataFlow, IndexedLaunch, Source
from specmgr.iree.ir.executables import retarget_devices
from specmgr.iree.ir.mlir import producer_name, serialized, tag_of
from specmgr.iree.target import Target

WeightFiles = Mapping[tuple[str, str], Collection[str]]
"""The names of the weights in each file, by its scope and its path."""

_COMPILE_LIMIT_S, _RUN_LIMIT_S = 120.0, 30.0
# Indices that take more launches than this to compute, as a router's do, are not worth compiling the model for.
_MOST_LAUNCHES = 32


@dataclass(frozen=True)
class Trace:
    """What a real run has shown."""

    reports: Mapping[int, Sequence[tuple[bytes, ...]]] = field(default_factory=dict, repr=False)
    """By an op's tag, the tensors that were traced each time that the op was reached."""
    problem: str | None = None
    """Why the run could not be made."""


@dataclass(frozen=True)
class _Program:
    """The part of a model that is run."""

    code: bytes
    digest: str
    sources: Collection[Source]
    has_weights: bool


class RealRun:
    """The data of one request. The run starts when something is first asked of it, and goes on in the background."""

    def __init__(self, runs: "RealRuns", flow: DataFlow, request: Request, with_indices: bool) -> None:
        self._runs, self._flow, self._request = runs, flow, request
        self._read_tags = [tag_of(op) or 0 for op in flow.host_reads]
        self._given: dict[int, Mapping[int, tuple[str, int]]] = {}
        self._traced: dict[int, IndexedLaunch] = {}
        for launch in flow.indexed_launches if with_indices else ():
            given = {tag: found for tag, one in launch.operands.items() if (found := flow.as_given(one))}
            if len(given) == len(launch.operands):
                self._given[launch.tag] = given
            elif self._is_worth_tracing(launch):
                self._traced[launch.tag] = launch
        self._started: Future[Trace] | None = None

    @property
    def problem(self) -> str | None:
        return self._started.result().problem if self._started else None

    @property
    def reads_made_up_data(self) -> bool:
        """Whether what the host reads depends on an input or a weight that the user has not given."""
        return any(map(self._is_made_up, self._flow.behind(op.result for op in self._flow.host_reads)))

    def answers(self) -> dict[int, list[int]]:
        """Wait for the run, and return the integers that the host has read, by the tags of the ops."""
        reports = self._start().result().reports if self._read_tags else {}
        return {
            tag: [int.from_bytes(b"".join(halves), "little", signed=True) for halves in reports.get(tag, ())]
            for tag in self._read_tags
        }

    def indices(self, call: Call, tag: int, turn: int) -> Callable[[], Mapping[int, bytes]]:
        """Return a function that waits for the indices of a tagged launch, which has been made `turn` times before."""
        if tag not in self._traced:
            return functools.partial(_given_indices, call, self._given.get(tag, {}))
        started, loads = self._start(), list(self._traced[tag].operands)

        def traced() -> Mapping[int, bytes]:
            turns = started.result().reports.get(tag, ())
            return dict(zip(loads, turns[turn], strict=True)) if turn < len(turns) else {}

        return traced

    def _start(self) -> Future[Trace]:
        self._started = self._started or self._runs.start(self._request, frozenset(self._traced))
        return self._started

    def _is_worth_tracing(self, launch: IndexedLaunch) -> bool:
        """Indices that come from made-up data would be no more real than spread ones."""
        launches = set()
        for value in self._flow.behind(launch.operands.values()):
            if producer_name(value) == "flow.dispatch":
                launches.add(value.owner.operation)
            if len(launches) > _MOST_LAUNCHES or self._is_made_up(value):
                return False
        return True

    def _is_made_up(self, value: Any) -> bool:
        if (source := self._flow.source(value)) is None:
            return False
        if isinstance(source, Parameter):
            files = self._runs.files.items()
            return not any(scope == source.scope and source.key in keys for (scope, _), keys in files)
        function, position = source
        return any(not call.inputs[position].given for call in self._request if call.function == function)


class RealRuns:
    """Makes the real runs of one lowering, one after another, in a child process."""

    def __init__(
        self,
        compiler: Compiler,
        flow: DataFlow,
        parameters: Sequence[Parameter],
        files: WeightFiles,
        earlier: Mapping[str, Trace],
    ) -> None:
        """`earlier` has the `traces` of another lowering of the same requests. Few flags change what is run."""
        self.files = files
        self._compiler, self.flow, self._parameters, self._earlier = compiler, flow, parameters, earlier
        self._programs: dict[frozenset[int], _Program] = {}
        self._started: dict[str, Future[Trace]] = {}
        self._compiled: dict[str, bytes] = {}
        self._problems: dict[str, str] = {}
        self._queue = ThreadPoolExecutor(1)
        flags, room = (
            Target.parse("cpu").flags_with((REFERENCE_STACK,)),
            psutil.virtual_memory().available // 2,
        )
        self._worker = Worker(Compiler, flags, memory_limit_bytes=room)

    def of(self, request: Request, with_indices: bool) -> RealRun:
        return RealRun(self, self.flow, request, with_indices)

    @property
    def traces(self) -> dict[str, Trace]:
        return {key: started.result() for key, started in self._started.items()}

    def start(self, request: Request, launches: frozenset[int]) -> Future[Trace]:
        """Start a run that reports what the host reads, and the indices of the launches that have these tags."""
        if self._earlier and all(problems := [trace.problem for trace in self._earlier.values()]):
            return self._queue.submit(Trace, {}, problems[0])  # This one would fail too, perhaps as slowly.
        try:
            program = self._program(launches)
        except CompileError as error:
            return self._queue.submit(Trace, {}, error.first.message)
        if (key := f"{program.digest} {request}") in self._earlier:
            return self._queue.submit(self._earlier.__getitem__, key)
        if key not in self._started:
            self._started[key] = self._queue.submit(self._run, program, request)
        return self._started[key]

    def close(self) -> None:
        self._worker.close()
        self._queue.shutdown(cancel_futures=True)

    def _program(self, launches: frozenset[int]) -> _Program:
        if known := next((own for tags, own in self._programs.items() if tags >= launches), None):
            return known
        module, sources = tracing.traced_part(self._compiler, self.flow, launches)
        has_weights = bool(host_code.parameters(module))
        self._programs[launches] = _Program(serialized(module), tracing.digest(module), sources, has_weights)
        return self._programs[launches]

    def _run(self, program: _Program, request: Request) -> Trace:
        """Once a run has failed, those at other sizes are not tried, since each may take the whole time limit."""
        digest = program.digest
        try:
            if digest not in self._problems:
                if digest not in self._compiled:
                    self._compiled[digest] = self._worker.call(
                        _compile, program.code, timeout_s=_COMPILE_LIMIT_S
                    )
                calls = tuple(_without_unneeded(call, program.sources) for call in request)
                parameters = self._parameters if program.has_weights else ()
                arguments = (
                    self._compiled[digest],
                    calls,
                    parameters,
                    list(self.files) if parameters else [],
                )
                return Trace(self._worker.call(_trace, *arguments, timeout_s=_RUN_LIMIT_S))
        except CompileError as error:
            self._problems[digest] = f"it does not compile for the CPU: {error.first.message[:200]}"
        except (DeviceError, WorkerError) as error:
            self._problems[digest] = one_line(error)[:200]
        return Trace(problem=self._problems[digest])


def _given_indices(call: Call, arguments: Mapping[int, tuple[str, int]]) -> Mapping[int, bytes]:
    own = {
        tag: call.inputs[place].data
        for tag, (function, place) in arguments.items()
        if function == call.function
    }
    return {
        tag: np.asarray(data).tobytes()
        for tag, data in own.items()
        if data is not None and data.nbytes <= MOST_INDEX_BYTES
    }


def _without_unneeded(call: Call, sources: Collection[Source]) -> Call:
    """Add a dimension of 0 to each tensor whose values are not needed. It then has its sizes, and takes no memory."""
    inputs = [
        given
        if given.shape is None or (call.function, position) in sources
        else replace(given, shape=(*given.shape, 0), data=None)
        for position, given in enumerate(call.inputs)
    ]
    return replace(call, inputs=tuple(inputs))


def _compile(compiler: Compiler, code: bytes) -> bytes:
    module = compiler.parse(code)
    make_reference(compiler, module)
    retarget_devices(compiler, module)
    compiler.run(module, "flow", verify=False)
    return compiler.vmfb(module)


def _trace(
    _: Compiler,
    vmfb: bytes,
    request: Request,
    parameters: Sequence[Parameter],
    files: Sequence[tuple[str, str]],
) -> Mapping[int, Sequence[tuple[bytes, ...]]]:
    # Only this child pays for importing IREE's runtime.
    from specmgr.devices.model_data import weight_indexes
    from specmgr.devices.tracer import Tracer

    return Tracer(weight_indexes(parameters, files, tameness=0)).trace(vmfb, request)
