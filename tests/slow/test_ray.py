"""`--ray`, on real Ray nodes that listen on loopback."""

import collections
import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
from unittest import mock

import psutil
import pytest

from specmgr.bench import Timing
from specmgr.commands.check import check
from specmgr.commands.tune import tune
from specmgr.core.errors import InputError, LostError
from specmgr.iree.target import Target
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import BuildSettings
from specmgr.measure.ray import RayExecutor, remote_builders
from specmgr.measure.ray.connection import RayConnection
from specmgr.measure.ray.loopback import loopback_only
from specmgr.measure.records import Failure, ModelJob, RunSettings
from specmgr.options import Options
from specmgr.store import Store

from support.models import matmul
from support.runs import SLOW_DEFAULT, has_ended, wait_for

cluster_utils = pytest.importorskip("ray.cluster_utils")


BUILDING = BuildSettings("cpu", Target.parse("cpu").flags, "", 30.0)

# Every Python process of a node runs this first. It lists devices as the back end's module would.
# A partition has its chip after an @.
OTHER_DEVICES = """
import os, sys, types
from specmgr.core.records import DeviceInfo

def list_devices():
    named = (product.partition("@") for product in {products!r})
    devices = [DeviceInfo(name, "gfx942", 1 << 30, 304, partition_of=chip) for name, _, chip in named]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if {hides} else None
    return [devices[int(number)] for number in visible.split(",")] if visible else devices

sys.modules["specmgr.devices.{backend}"] = types.SimpleNamespace(list_devices=list_devices)
"""


class Nodes:
    """A head that has no cores to offer, and the nodes that a test adds to it."""

    def __init__(self, folder):
        self._folder = folder
        self._cluster = cluster_utils.Cluster(shutdown_at_exit=False)
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "worker_niceness": 0}
        self.add("head", num_cpus=0, include_dashboard=False, _system_config=quick)
        self.address = self._cluster.address

    def add(self, name, files=(), **settings):
        """Python on the new node imports `files` ahead of what is installed."""
        for path, text in dict(files).items():
            (self._folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name / path).write_text(text)
        paths = os.pathsep.join([str(self._folder / name), *sys.path])
        with loopback_only(), mock.patch.dict(os.environ, PYTHONPATH=paths):
            return self._cluster.add_node(node_name=name, resources={"TPU": 0}, **settings)

    def add_with(self, name, backend, products, hides=True, **settings):
        script = OTHER_DEVICES.format(backend=backend, products=products, hides=hides)
        return self.add(name, {"sitecustomize.py": script}, **settings)

    def kill(self, node):
        self._cluster.remove_node(node, allow_graceful=False)

    def connect(self):
        return contextlib.closing(RayExecutor(self.address))

    def free_gpus(self):
        with contextlib.closing(RayConnection(self.address)) as connection:
            return sum(node.gpus for node in connection.nodes())

    def close(self):
        for node in reversed(self._cluster.list_all_nodes()):
            self.kill(node)
        self._cluster.shutdown()


@pytest.fixture(autouse=True)
def private_ray(monkeypatch):
    """Keep clear of the user's token and clusters. `tmp_path` is too long for Ray's sockets."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "only-for-tests")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture
def nodes(tmp_path):
    with contextlib.closing(Nodes(tmp_path)) as started:
        yield started


@pytest.fixture
def model(tmp_path):
    (tmp_path / "mm.mlir").write_text(matmul(256, 256, 256, "f32"))
    return tmp_path / "mm.mlir"


def options_for(model, ray, trials):
    return Options(
        target="cpu",
        ray=ray,
        trials=trials,
        search="random",
        compiler_flags=SLOW_DEFAULT,
        timing=Timing(warmup_ms=2, rep_ms=20),
        db=model.with_name(f"{'ray' if ray else 'local'}.db"),
        output=model.with_name(f"{'ray' if ray else 'local'}.spec.mlir"),
    )


def stored_trials(options):
    with Store(options.db, read_only=True) as store:
        (dispatch,) = store.runs()[-1].dispatches
        return [stored.trial for stored in store.trials(dispatch["key"], dispatch["name"])]


def workers_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    found = []
    for process in raylet.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * ("specmgr.core.worker" in " ".join(process.cmdline()))
    return found


def spy_on(monkeypatch, owner, name):
    spy = mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name))
    monkeypatch.setattr(owner, name, spy)
    return spy


def test_a_node_that_dies_mid_run_costs_no_trial(nodes, model, monkeypatch):
    doomed = [nodes.add("doomed")]
    nodes.add("survivor")
    submit, add = spy_on(monkeypatch, Evaluator, "submit"), spy_on(monkeypatch, Store, "add")

    def kill_a_node(progress):
        if doomed and progress.trials >= 3:
            assert progress.phase == "searching"
            nodes.kill(doomed.pop())

    options = options_for(model, nodes.address, trials=14)
    result = tune(model, options, on_progress=kill_a_node)

    assert any("the node doomed is lost" in warning for warning in result.warnings)
    candidates = [call.args[1] for call in submit.call_args_list]
    submitted = collections.Counter(c.config for c in candidates if "probe" not in c.dispatch.name)
    written = collections.Counter(row[2].config for call in add.call_args_list for row in call.args[3])
    assert written == submitted and list(written.values()) == [1] * 14
    trials = stored_trials(options)
    assert len(trials) == 14 and {trial.status for trial in trials} <= {"ok", "duplicate"}
    assert "survivor/cpu:0" in {trial.device for trial in trials}
    checked = check([result.spec], model=model, target="cpu", compiler_flags=SLOW_DEFAULT)
    assert checked.passed() and [len(rule.matches) for rule in checked.rules] == [1]


def test_ray_local_stays_on_loopback_and_agrees_with_the_local_evaluator(model):
    others, addresses, commands = set(psutil.Process().children(recursive=True)), set(), {}

    def look(progress):
        if progress.phase == "proving":
            for process in set(psutil.Process().children(recursive=True)) - others:
                with contextlib.suppress(psutil.NoSuchProcess):
                    commands[process] = " ".join(process.cmdline())
                    addresses.update(
                        end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
                    )

    on_ray, here = options_for(model, "local", trials=4), options_for(model, None, trials=4)
    results = [tune(model, on_ray, on_progress=look), tune(model, here)]

    assert addresses and all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in addresses)
    assert any("gcs_server" in command for command in commands.values())
    assert not any("dashboard.py" in command for command in commands.values())  # It probes for a cloud.
    assert wait_for(lambda: all(map(has_ended, commands)))
    assert {t.config: t.status for t in stored_trials(on_ray)} == {
        t.config: t.status for t in stored_trials(here)
    }
    assert [(r.dispatches[0].outcome, r.model.verdict) for r in results] == [("improved", "faster")] * 2


def test_a_pause_stops_a_nodes_compilers_and_a_lost_node_leaves_none_behind(nodes):
    node = nodes.add("farm", num_cpus=3)
    with nodes.connect() as cluster:
        first, second = cluster.builders(BUILDING, jobs=2)
        first.start()
        second.start()
        compilers = workers_of(node)

        def stopped():
            return [process.status() == psutil.STATUS_STOPPED for process in compilers]

        first.pause(True)
        assert wait_for(lambda: stopped() == [True, True])
        first.pause(True)  # As by a second node of the same machine, whose timing comes next.
        first.pause(False)
        assert stopped() == [True, True]
        first.pause(False)
        assert stopped() == [False, False]

        second.pause(True)
        nodes.kill(node)
        assert wait_for(lambda: all(map(has_ended, compilers)))
        second.pause(False)
        second.abort()
        second.close()
        with pytest.raises(LostError, match="the node farm is lost"):
            first.start()
    with pytest.raises(LostError, match="closed"):
        first.start()


def test_errors_pass_unwrapped_and_only_a_killed_compiler_gets_a_second_try(nodes):
    nodes.add("farm")

    class Scripted:
        """Each candidate is a list of what its builds come to."""

        def __init__(self):
            self.builds = 0

        def start(self):
            raise InputError("as it was raised")

        def build(self, outcomes, final):
            self.builds += 1
            return Failure("compile_error", outcomes[(self.builds - 1) % 2]), float(self.builds)

    with contextlib.closing(RayConnection(nodes.address)) as connection:
        (builder,) = remote_builders(connection.spawn(connection.nodes()[0], Scripted), 1)
        with pytest.raises(InputError) as raised:
            builder.start()
        assert type(raised.value) is InputError and str(raised.value) == "as it was raised"
        built, builds = builder.build(["the compiler crashed: killed by SIGKILL", "second"], False)
        assert (built.message, builds) == ("second", 2)
        built, builds = builder.build(["the compiler crashed: killed by SIGSEGV", "second"], False)
        assert builds == 3


def test_unsuitable_clusters_are_refused(nodes):
    with nodes.connect() as cluster:
        with pytest.raises(InputError, match=r"no free device for the target mi300x: .* 0 free GPUs"):
            cluster.choose_devices("mi300x", None)
        with pytest.raises(InputError, match="no free core to compile on"):
            cluster.builders(BUILDING, None)

    nodes.add_with("other", "cpu", ["Another CPU"])
    with nodes.connect() as cluster, pytest.raises(InputError, match=r"node other .* CPU is Another CPU"):
        cluster.choose_devices("cpu", None)

    metadata = "Metadata-Version: 2.1\nName: iree-base-compiler\nVersion: 3.1.0\n"
    nodes.add("old-iree", {"iree_base_compiler-3.1.0.dist-info/METADATA": metadata})
    nodes.add("old-specmgr", {"sitecustomize.py": "import specmgr; specmgr.__version__ = '0.0.1'"})
    with pytest.raises(InputError) as raised:
        RayExecutor(nodes.address)
    raised.match(r"old-iree has specmgr \S+ iree-base-compiler 3\.1\.0.*; old-specmgr has specmgr 0\.0\.1")
    assert "other has" not in str(raised.value)


def test_a_node_with_another_cpu_only_compiles_and_parameters_must_be_on_the_timing_node(nodes, tmp_path):
    nodes.add_with("other", "cpu", ["Another CPU"])
    nodes.add("same")
    with nodes.connect() as cluster:
        cluster.choose_devices("cpu", None)
        (runner,) = cluster.runners(RunSettings("cpu", Timing()))
        assert runner.name == "same/cpu:0" and len(cluster.builders(BUILDING, None)) == 2
        assert "the node other is left out" in runner.start().warnings[0]
        job = ModelJob((), (), (), (), (("", str(tmp_path / "absent.irpa")),), 0.0)
        with pytest.raises(LostError, match=r"the node same has no file .*absent\.irpa"):
            runner.race_models(job)


def test_one_partition_of_each_chip_gets_a_runner(nodes):
    nodes.add_with("split", "hip", ["DPX@a", "DPX@a", "DPX@b"], num_cpus=0, num_gpus=3)
    with nodes.connect() as cluster:
        cluster.choose_devices("auto", None)
        names = sorted(runner.name for runner in cluster.runners(RunSettings("hip", Timing())))
    assert names in (["split/hip:0", "split/hip:2"], ["split/hip:1", "split/hip:2"])


def test_each_gpu_gets_a_runner_and_products_are_not_mixed(nodes):
    nodes.add_with("hiding", "hip", ["MI300X", "MI325X"], hides=True, num_cpus=0, num_gpus=2)
    nodes.add_with("showing", "hip", ["MI300X", "MI325X"], hides=False, num_cpus=0, num_gpus=2)
    with nodes.connect() as cluster:
        target, device = cluster.choose_devices("auto", [1])
        runners = cluster.runners(RunSettings("hip", Timing()))
    assert (target, device.product) == (Target("hip", "gfx942"), "MI325X")
    assert [runner.name for runner in runners] == ["hiding/hip:1", "showing/hip:1"]
    assert wait_for(lambda: nodes.free_gpus() == 4)  # Ray takes a moment to count them as free again.
    with (
        nodes.connect() as cluster,
        pytest.raises(InputError, match=r"hip:1 \(MI325X\).* different products"),
    ):
        cluster.choose_devices("mi300x", None)


def test_a_bad_address_is_named(cli, model):
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unopened.getsockname()[1]}"
        done = cli("tune", model, "--ray", address, status=2)
    assert f"no Ray cluster answers at {address}" in done.stderr


@pytest.mark.parametrize("address", ["", "auto", "127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:10001"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="neither `local` nor the HOST:PORT"):
        RayExecutor(address)


def test_without_ray_the_error_names_the_extra(model):
    script = "import sys; sys.modules['ray'] = None; from specmgr.cli import main; main()"
    command = [sys.executable, "-c", script, "tune", model, "--ray", "local"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=model.parent)
    assert done.returncode == 2 and "specmgr[ray]" in done.stderr
