"""The commands that manage specs."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
