"""Sorts and scans. One thread goes through a whole row, so a config only shares out the rows."""

import functools

from specmgr.records import Dispatch
from specmgr.spaces import streaming
from specmgr.spaces.configs import gpu_config
from specmgr.spaces.space import Space
from specmgr.target import Chip


def space(dispatch: Dispatch, chip: Chip) -> Space:
    tilings = list(streaming.whole_row_tilings(dispatch.op, chip))
    return Space(tilings, gpu_config, functools.partial(streaming.estimate, dispatch.op, chip))
