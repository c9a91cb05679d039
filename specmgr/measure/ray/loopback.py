"""Keep Ray on loopback. Ray has no public setting for that, so this changes some of its private names."""

import contextlib
import inspect
import os
import pkgutil
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from specmgr.core.errors import InputError

TESTED_RAY = "2.61"

_CONSTANTS = "ray._private.ray_constants"
_CLUSTER_SWITCH = f"{_CONSTANTS}:ENABLE_RAY_CLUSTER"
_API_SERVER = "ray._private.node:Node.start_api_server"
CONNECT_ATTEMPTS = f"{_CONSTANTS}:NUM_REDIS_GET_RETRIES"
FREE_RESOURCES = "ray._private.state:available_resources_per_node"

# A changed name has an effect only while Ray reads it. These are the functions that do.
_READERS = {
    _CLUSTER_SWITCH: "ray._private.services:get_node_ip_address",
    _API_SERVER: "ray._private.node:Node.start_head_processes",
}
# The environment variables that are set to 0 for Ray's processes, each with the constant in which Ray names it.
_SWITCHES = {
    # Without this, Ray asks for the route to a public DNS server, and listens on that interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": f"{_CONSTANTS}:ENABLE_RAY_CLUSTERS_ENV_VAR",
    "RAY_USAGE_STATS_ENABLED": "ray._common.usage.usage_constants:USAGE_STATS_ENABLED_ENV_VAR",
}


def check_private_names() -> None:
    """Refuse a Ray that lacks one of the private names or switches that specmgr uses. This starts nothing."""
    if faults := list(_faults()):
        raise InputError(
            f"specmgr does not start Ray {metadata.version('ray')}, since it lacks what specmgr needs to control "
            f"it and keep it on loopback: {'; '.join(faults)}. Run `pip install 'ray=={TESTED_RAY}.*'`"
        )


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Make the nodes that Ray starts meanwhile listen on loopback alone, and call no other address."""
    check_private_names()
    with (
        environment(**dict.fromkeys(_SWITCHES, "0")),
        replaced(_CLUSTER_SWITCH, False),
        # With the dashboard and usage statistics both off, this server still probes for cloud metadata.
        replaced(_API_SERVER, lambda *_, **__: None),
    ):
        yield


@contextlib.contextmanager
def replaced(name: str, value: object) -> Iterator[None]:
    """Give an existing attribute, named as `module:path`, another value for a while."""
    path, attribute = _split(name)
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, original)


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set environment variables for a while. Afterwards the environment is as it was, whatever Ray has added."""
    original = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _faults() -> Iterator[str]:
    found: dict[str, Any] = {}
    for name in (*_READERS, *_READERS.values(), *_SWITCHES.values(), CONNECT_ATTEMPTS, FREE_RESOURCES):
        try:
            found[name] = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            yield f"{name} is gone"
    for name, reader in _READERS.items():
        if reader in found and _split(name)[1] not in inspect.unwrap(found[reader]).__code__.co_names:
            yield f"{reader} no longer reads {name}"
    for variable, constant in _SWITCHES.items():
        if constant in found and found[constant] != variable:
            yield f"the environment variable {variable} is now {found[constant]}"


def _split(name: str) -> tuple[str, str]:
    """Return the name of an attribute's owner, and the attribute's own."""
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    return f"{module}:{owner}", attribute
