"""Start or join a cluster, list its nodes, and call actors on them."""

import collections
import contextlib
import logging
import os
import pickle
import pkgutil
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple
from urllib.parse import urlsplit

import psutil

from specmgr.core.errors import InputError, LostError, SpecmgrError
from specmgr.devices import find_devices
from specmgr.measure.ray import loopback

try:
    import ray
    from ray.exceptions import GetTimeoutError, RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise InputError(
        f"--ray needs the extra specmgr[ray] ({error}); in specmgr's folder, run `pip install '.[ray]'`"
    ) from error

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")

_CONNECT_TIMEOUT_S = 5
_START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Node:
    """A member of the cluster."""

    id: str
    name: str
    """It is unique in the cluster."""
    host: str
    """The same for all the nodes of one machine."""
    cores: int
    gpus: int
    """`cores` and `gpus` count only what no other job holds."""


class RayConnection:
    """This process's connection to a cluster. Any thread may use it, also while another closes it."""

    def __init__(self, address: str) -> None:
        loopback.check_private_names()
        if ray.is_initialized():
            raise InputError("this process is already connected to Ray; call ray.shutdown() first")
        self._actors: list[Any] = []
        self._users = 0
        self._closed = False
        self._changed = threading.Condition()
        with contextlib.ExitStack() as owned:
            if address == "local":
                folder = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
                _init(owned, address, **_local_settings(owned), _temp_dir=owned.enter_context(folder))
            else:
                _check_reachable(address)
                _init(owned, address)
            self._owned = owned.pop_all()

    def nodes(self) -> list[Node]:
        """List the live nodes, those of this machine first."""
        alive = [node for node in ray.nodes() if node["Alive"]]
        free = pkgutil.resolve_name(loopback.FREE_RESOURCES)()
        # A node that was given no name has its address for one.
        labels = [
            node["NodeManagerHostname" if node["NodeName"] == node["NodeManagerAddress"] else "NodeName"]
            for node in alive
        ]
        uses = collections.Counter(labels)
        nodes = []
        for node, label in zip(alive, labels, strict=True):
            name = label if uses[label] == 1 else f"{label}#{node['NodeID'][:6]}"
            cores, gpus = (int(free.get(node["NodeID"], {}).get(kind, 0)) for kind in ("CPU", "GPU"))
            nodes.append(Node(node["NodeID"], name, node["NodeManagerHostname"], cores, gpus))
        return sorted(nodes, key=lambda node: (node.host != socket.gethostname(), node.name))

    def run(self, node: Node, function: Callable[[], _Result]) -> _Result:
        """Run a function on a node, which needs specmgr only if the function does."""
        with self.talking_to(node):
            task = ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node))
            result: _Result = ray.get(task.remote(), timeout=_START_TIMEOUT_S)
            return result

    def spawn(self, node: Node, *makers: Callable[[], object], cores: int = 0, gpus: int = 0) -> "Actor":
        """Start an actor that holds what each of `makers` makes, without waiting for it."""
        threads = 2 * len(makers) + 2  # A builder that is at work can always be paused or closed.
        with self.talking_to(node):
            host = ray.remote(enable_task_events=False)(_Host).options(
                num_cpus=cores, num_gpus=gpus, max_concurrency=threads, scheduling_strategy=_on(node)
            )
            self._actors.append(handle := host.remote(*makers))
        return Actor(self, node, handle)

    @contextlib.contextmanager
    def talking_to(self, node: Node) -> Iterator[None]:
        """Turn Ray's errors into `LostError`, and let those of the code that it ran through as they are."""
        with self._changed:
            if self._closed:  # A call to Ray would now start a new instance.
                raise LostError("the connection to the cluster is closed")
            self._users += 1
        try:
            yield
        except GetTimeoutError as error:
            raise LostError(f"the node {node.name} started no worker in {_START_TIMEOUT_S} s") from error
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                raise error.cause from error
            raise LostError(f"the node {node.name} is lost ({type(error).__name__})") from error
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for handle in self._actors:
                ray.kill(handle)
            self._actors.clear()
            # Ray ends the process if it is shut down under a thread that is waiting for it.
            self._changed.wait_for(lambda: not self._users)
        self._owned.close()


class Actor:
    """A process on a node that holds a list of builders or a runner. Several threads may call it at once."""

    def __init__(self, connection: RayConnection, node: Node, handle: Any) -> None:
        self.node = node
        self._connection = connection
        self._handle = handle
        self._started = False

    def call(self, function: Callable[[list[Any], *_Args], _Result], *args: *_Args) -> _Result:
        """Run `function(held, *args)` there. Builders and runners keep their own time limits."""
        with self._connection.talking_to(self.node):
            if not self._started:
                try:
                    ray.get(self._handle.run.remote(pickle.dumps((len, ()))), timeout=_START_TIMEOUT_S)
                except GetTimeoutError:
                    ray.kill(self._handle)  # Another job has taken its place, so later calls need not wait.
                    raise
                self._started = True
            # Ray's own pickler would cost the driver more than the rest of the call.
            answer = self._handle.run.remote(pickle.dumps((function, args)))
            result: _Result = pickle.loads(ray.get(answer))
            return result

    def kill(self) -> None:
        with contextlib.suppress(LostError), self._connection.talking_to(self.node):
            ray.kill(self._handle)


def held_gpu() -> str:
    """Return the GPU that Ray has given this actor, as the node's `*_VISIBLE_DEVICES` names it."""
    return str(ray.get_gpu_ids()[0])


class _Host:
    """The object inside an actor."""

    def __init__(self, *makers: Callable[[], object]) -> None:
        self._held = [make() for make in makers]

    def run(self, call: bytes) -> bytes:
        function, args = pickle.loads(call)
        return pickle.dumps(function(self._held, *args))


def _on(node: Node) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def _init(owned: contextlib.ExitStack, address: str, **settings: Any) -> None:
    owned.callback(ray.shutdown)
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        with loopback.loopback_only(), loopback.replaced(loopback.CONNECT_ATTEMPTS, 1):
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **settings)
    except (RayError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        if address == "local":
            raise SpecmgrError(f"Ray did not start: {cause}") from error
        raise InputError(f"cannot join the Ray cluster at {address}: {cause}") from error
    finally:
        if signal.getsignal(signal.SIGTERM) is not on_termination:  # Ray puts in a handler of its own.
            signal.signal(signal.SIGTERM, on_termination)


def _local_settings(owned: contextlib.ExitStack) -> Mapping[str, Any]:
    """Configure a local instance. We count the GPUs, since Ray needs an optional library to find AMD's."""
    target, found = find_devices("auto")
    if target.backend == "hip" and "HIP_VISIBLE_DEVICES" not in os.environ:
        # Ray refuses ROCR_VISIBLE_DEVICES on its own. These numbers count within it.
        visible = ",".join(map(str, range(len(found))))
        owned.enter_context(loopback.environment(HIP_VISIBLE_DEVICES=visible))
    return {
        "num_gpus": 0 if target.backend == "cpu" else len(found),
        "resources": {"TPU": 0},  # Ray would ask a cloud's metadata server about what looks like one.
        "include_dashboard": False,
        "_system_config": {"worker_niceness": 0},  # Or whatever else runs here would go ahead of a timing.
    }


def _check_reachable(address: str) -> None:
    """Fail at once on an address that Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise InputError(f"--ray '{address}' is neither `local` nor the HOST:PORT of a Ray head") from None
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address}: {error.strerror or error}; "
            "start one with `ray start --head`, or use --ray local"
        ) from error
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise InputError(
            "this machine is not a node of a Ray cluster; "
            f"join it first with `ray start --address {address} --num-cpus 0 --num-gpus 0`"
        )
