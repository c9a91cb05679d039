"""The `Executor` for a Ray cluster: which nodes compile, which devices time, and the actors that do so."""

import collections
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from specmgr.core.errors import DeviceError, InputError, LostError, SpecmgrError
from specmgr.core.records import DeviceInfo
from specmgr.devices import DeviceChoice, find_devices
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Target
from specmgr.measure import rocprof
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.local import one_partition_of_each_chip
from specmgr.measure.protocols import Builder, BuildSettings, Built, Runner
from specmgr.measure.ray.connection import Actor, Node, RayConnection, held_gpu
from specmgr.measure.records import Failure, ModelJob, ModelRace, RunSettings
from specmgr.measure.runner import LocalRunner

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_AT_ONCE = 64
_KILLED = re.compile(r"killed by SIG(KILL|TERM|HUP)")


@dataclass(frozen=True)
class _RemoteDevice:
    """A device, and the actor that holds it."""

    actor: Actor
    target: Target
    info: DeviceInfo
    label: str
    """The device's number on its node, or its UUID."""
    ordinal: int
    """Its index among the devices that its actor sees."""

    @property
    def name(self) -> str:
        return f"{self.actor.node.name}/{self.target.backend}:{self.label}"

    @property
    def chip(self) -> str:
        """For a partition, its chip's name in the cluster."""
        return self.info.partition_of and f"{self.actor.node.host}/{self.info.partition_of}"


class RayExecutor:
    """Places builders and runners on the free cores and GPUs of the nodes that are up when it is made."""

    def __init__(self, address: str) -> None:
        self._connection = RayConnection(address)
        self._devices: list[_RemoteDevice] = []
        self._left_out: list[str] = []
        try:
            self._nodes = [node for node in self._connection.nodes() if node.cores or node.gpus]
            self._check_versions()
        except BaseException:
            self.close()
            raise

    def choose_devices(self, target: str, devices: DeviceChoice) -> tuple[Target, DeviceInfo]:
        wanted = target.strip().lower()
        if wanted != "cpu":
            gpus = [self._connection.spawn(node, gpus=1) for node in self._nodes for _ in range(node.gpus)]
            self._devices = self._find_devices(gpus, functools.partial(_find_gpu, wanted))
        if not self._devices and wanted in ("auto", "cpu"):
            cpus = [self._connection.spawn(node) for node in self._nodes if node.cores]
            own_product = find_devices("cpu")[1][0].product
            self._devices = self._find_devices(cpus, functools.partial(_find_cpu, own_product))
        if not self._devices:
            causes = "; ".join(self._left_out) or _resources(self._nodes)
            raise InputError(f"the cluster has no free device for the target {wanted}: {causes}")
        if devices is not None and devices != "all":
            self._keep_labelled({str(number) for number in devices})
        names, warnings = one_partition_of_each_chip({device.name: device.chip for device in self._devices})
        self._keep(lambda device: device.name in names)
        self._left_out += warnings
        if len(products := {device.info.product: device for device in self._devices}) > 1:
            listed = ", ".join(f"{device.name} ({product})" for product, device in products.items())
            raise InputError(
                f"the devices {listed} are different products, whose times cannot be compared; "
                "choose those of one kind with --devices, or start the other nodes with --num-gpus 0"
            )
        return self._devices[0].target, self._devices[0].info

    def builders(self, settings: BuildSettings, jobs: int | None) -> list[Builder]:
        # The first core of every node comes first, so that a limit on the jobs spreads them over the nodes.
        cores = sorted(((i, node) for node in self._nodes for i in range(node.cores)), key=itemgetter(0))
        if not cores:
            raise InputError(f"the cluster has no free core to compile on: {_resources(self._nodes)}")
        make = functools.partial(LocalBuilder, settings)
        builders = []
        for node, count in collections.Counter(node for _, node in cores[:jobs]).items():
            makers = [make] * count
            builders += remote_builders(self._connection.spawn(node, *makers, cores=count), count)
        return builders

    def runners(self, settings: RunSettings) -> list[Runner]:
        turns: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        runners: list[Runner] = []
        for device in self._devices:
            with contextlib.suppress(LostError):  # The evaluator finds that out, and retires it.
                device.actor.call(_install_runner, settings, device.ordinal, device.name)
            shared = device.actor.node.host if settings.backend == "cpu" else device.name
            runners.append(RemoteRunner(device.actor, device.name, turns[shared], self._left_out))
        return runners

    def close(self) -> None:
        self._connection.close()

    def _check_versions(self) -> None:
        def versions() -> str:
            """List a node's versions. Ray sends a nested function as code, so it runs without specmgr too."""
            from importlib import import_module, metadata

            try:
                iree = (f"{n} {metadata.version(n)}" for n in ("iree-base-compiler", "iree-base-runtime"))
                return ", ".join([f"specmgr {import_module('specmgr').__version__}", *iree])
            except ImportError as error:
                return f"no {error.name}"

        def ask(node: Node) -> str | None:
            try:
                return self._connection.run(node, versions)
            except LostError as error:
                self._left_out.append(f"{error}, and is left out")
                return None

        ours, found = versions(), dict(zip(self._nodes, _in_parallel(ask, self._nodes), strict=True))
        self._nodes = [node for node in self._nodes if found[node]]
        if others := [f"{node.name} has {found[node]}" for node in self._nodes if found[node] != ours]:
            raise InputError(
                f"every node needs this machine's versions ({ours}), but {'; '.join(others)}. "
                "Install the same there, or take those nodes out of the cluster"
            )

    def _find_devices(
        self, actors: Sequence[Actor], find: Callable[[object], tuple[Target, DeviceInfo, str, int]]
    ) -> list[_RemoteDevice]:
        """Ask each actor for its device. An actor with no usable device is left out, with a warning."""

        def device(actor: Actor) -> _RemoteDevice | None:
            try:
                return _RemoteDevice(actor, *actor.call(find))
            except SpecmgrError as error:
                self._left_out.append(f"a device of the node {actor.node.name} is left out: {error}")
                actor.kill()
                return None

        return [found for found in _in_parallel(device, actors) if found]

    def _keep_labelled(self, labels: set[str]) -> None:
        if absent := labels - {device.label for device in self._devices}:
            listed = ", ".join(device.name for device in self._devices)
            raise InputError(f"no node has a device {min(absent)}; the free ones are {listed}")
        self._keep(lambda device: device.label in labels)

    def _keep(self, is_wanted: Callable[[_RemoteDevice], bool]) -> None:
        for device in self._devices:
            if not is_wanted(device):
                device.actor.kill()
        self._devices = list(filter(is_wanted, self._devices))


def remote_builders(actor: Actor, count: int) -> list[Builder]:
    """Return a proxy for each of the builders that an actor holds."""
    control = _PauseControl(actor)
    return [_RemoteBuilder(actor, index, control) for index in range(count)]


class RemoteRunner:
    """A `Runner` that forwards to the one in an actor. Those that share a device share the lock `turn`."""

    def __init__(self, actor: Actor, name: str, turn: threading.Lock, warnings: Sequence[str] = ()) -> None:
        self.host, self.name = actor.node.host, name
        self._actor, self._turn, self._warnings = actor, turn, warnings

    def start(self) -> DeviceInfo:
        info: DeviceInfo = self._call("start")
        return replace(info, warnings=(*info.warnings, *self._warnings))

    def __getattr__(self, method: str) -> Any:
        """Forward each of the other methods of `Runner` as it is."""
        return functools.partial(self._call, method)

    def race_models(self, job: ModelJob) -> ModelRace:
        if absent := self._actor.call(_absent_files, [path for _, path in job.parameter_files]):
            raise LostError(  # Another node may have it.
                f"the node {self._actor.node.name} has no file {absent[0]}, "
                "and --parameters must be at the same path where the whole model is timed"
            )
        outcome: ModelRace = self._call("race_models", job)
        return outcome

    def close(self) -> None:
        """End the actor and its workers, which gives the GPU back to the cluster."""
        self._actor.kill()

    def _call(self, method: str, *args: object) -> Any:
        with self._turn:
            return self._actor.call(_call_method, 0, method, args)


class _PauseControl:
    """Pauses all of an actor's builders with one call, until every pause has been lifted."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._pauses = 0
        self._lock = threading.Lock()

    def pause(self, paused: bool) -> None:
        with self._lock, contextlib.suppress(LostError):
            was_paused = self._pauses > 0
            self._pauses += 1 if paused else -1
            if was_paused != (self._pauses > 0):
                self._actor.call(_pause_all, paused)


class _RemoteBuilder:
    """A `Builder` that forwards to one of those in an actor."""

    def __init__(self, actor: Actor, index: int, control: _PauseControl) -> None:
        self.host, self._actor, self._index = actor.node.host, actor, index
        self.pause = control.pause
        self._aborted = False

    def start(self) -> None:
        self._call("start")

    def build(self, candidate: Candidate, final: bool) -> tuple[Built, float]:
        self._aborted = False
        built, elapsed_s = self._call("build", candidate, final)
        if isinstance(built, Failure) and _KILLED.search(built.message) and not self._aborted:
            # A node that is going down may end a compiler before its actor. That is not the config's fault.
            built, elapsed_s = self._call("build", candidate, final)
        return built, elapsed_s

    def abort(self) -> None:
        self._aborted = True
        with contextlib.suppress(LostError):
            self._call("abort")

    def close(self) -> None:
        with contextlib.suppress(LostError):
            self._call("close")

    def _call(self, method: str, *args: object) -> Any:
        return self._actor.call(_call_method, self._index, method, args)


def _call_method(held: list[Any], index: int, method: str, args: Sequence[object]) -> Any:
    return getattr(held[index], method)(*args)


def _pause_all(builders: list[Builder], paused: bool) -> None:
    for builder in builders:
        builder.pause(paused)


def _absent_files(_: object, paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not Path(path).is_file()]


def _in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    pool = ThreadPoolExecutor(_MOST_AT_ONCE)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # An interrupt does not wait for a slow node.


def _resources(nodes: Sequence[Node]) -> str:
    return (
        f"Ray counts {sum(node.cores for node in nodes)} free cores and {sum(node.gpus for node in nodes)} "
        "free GPUs. See `ray status`, and the --num-cpus and --num-gpus of `ray start`"
    )


def _find_gpu(wanted: str, _: object) -> tuple[Target, DeviceInfo, str, int]:
    target, found = find_devices(wanted)
    if target.backend == "cpu":
        cause = "; ".join(found[0].warnings) or "neither HIP nor CUDA finds one"
        raise DeviceError(f"Ray counts a GPU there, but {cause}")
    label = held_gpu()
    # Ray hides the node's other GPUs, unless it is told not to or does not know their vendor.
    if len(found) == 1:
        return target, found[0], label, 0
    if not label.isdigit() or int(label) >= len(found):
        raise DeviceError(f"Ray gave out its GPU {label}, which is none of the {len(found)} that are visible")
    return find_devices(wanted, [int(label)])[0], found[int(label)], label, int(label)


def _find_cpu(drivers_product: str, _: object) -> tuple[Target, DeviceInfo, str, int]:
    target, (info,) = find_devices("cpu")
    if info.product != drivers_product:
        raise DeviceError(f"its CPU is {info.product}, and the code is for the driver's, {drivers_product}")
    return target, info, "0", 0


def _install_runner(held: list[Runner], settings: RunSettings, ordinal: int, name: str) -> None:
    if settings.timing.timer == "rocprof":
        try:
            rocprof.find_profiler()
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    held.append(LocalRunner(settings, ordinal))
    held[0].name = name
