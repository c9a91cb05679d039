"""The devices that run candidates, and which of them this machine has."""

from specmgr.target import Target


def resolve_target(name: str) -> Target:
    return Target.parse("cpu" if name.lower() == "auto" else name)
