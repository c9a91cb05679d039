"""The guard on Ray's private names. No test here can start Ray: `ray.init` and new processes both fail it."""

import os
import tomllib

import pytest

from specmgr.core.errors import InputError
from specmgr.measure.ray.loopback import TESTED_RAY, loopback_only

from support.paths import ROOT

ray = pytest.importorskip("ray")

CONSTANTS = "ray._private.ray_constants"
USAGE = "ray._common.usage.usage_constants"


@pytest.fixture
def connect(monkeypatch):
    from specmgr.measure.ray.connection import RayConnection

    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr("socket.create_connection", lambda *_: pytest.fail("a connection was opened"))
    return RayConnection


@pytest.mark.parametrize("address", ["local", "127.0.0.1:6379"])
@pytest.mark.parametrize(
    "name",
    [
        f"{CONSTANTS}.ENABLE_RAY_CLUSTER",
        f"{CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR",
        f"{CONSTANTS}.NUM_REDIS_GET_RETRIES",
        f"{USAGE}.USAGE_STATS_ENABLED_ENV_VAR",
        "ray._private.node.Node.start_api_server",
        "ray._private.state.available_resources_per_node",
    ],
)
def test_a_missing_name_is_reported_before_anything_starts(connect, monkeypatch, name, address):
    monkeypatch.delattr(name)
    with pytest.raises(InputError, match=rf"{name.rpartition('.')[2]} is gone.*pip install 'ray==") as raised:
        connect(address)
    assert "specmgr[ray]" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR", "RAY_OTHER", "OSX_CLUSTER is now RAY_OTHER"),
        (f"{USAGE}.USAGE_STATS_ENABLED_ENV_VAR", "RAY_OTHER", "STATS_ENABLED is now RAY_OTHER"),
        ("ray._private.services.get_node_ip_address", lambda: None, "no longer reads .*ENABLE_RAY_CLUSTER"),
        ("ray._private.node.Node.start_head_processes", lambda _: None, "no longer reads .*start_api_server"),
    ],
)
def test_a_switch_that_ray_would_ignore_is_reported_too(connect, monkeypatch, name, value, message):
    monkeypatch.setattr(name, value)
    with pytest.raises(InputError, match=message):
        connect("local")


def test_ray_and_the_environment_are_changed_only_meanwhile(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    monkeypatch.setattr(f"{CONSTANTS}.ENABLE_RAY_CLUSTER", True)

    def state():
        private = ray._private
        return private.ray_constants.ENABLE_RAY_CLUSTER, private.node.Node.start_api_server, dict(os.environ)

    before = state()
    with pytest.raises(KeyboardInterrupt), loopback_only():
        clusters, server, variables = state()
        raise KeyboardInterrupt
    assert clusters is False and server is not before[1]
    assert variables["RAY_USAGE_STATS_ENABLED"] == variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert state() == before


def test_the_extra_allows_only_the_ray_that_is_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["ray"] == [f"ray~={TESTED_RAY}.0"] and ray.__version__.startswith(f"{TESTED_RAY}.")
