"""The commands that manage specs."""

from collections.abc import Callable

from specmgr.cli.check import check
from specmgr.cli.link import link
from specmgr.cli.materialize import materialize
from specmgr.cli.upgrade import upgrade

COMMANDS: tuple[Callable[..., None], ...] = (link, materialize, check, upgrade)
