"""A second generator. Its configs are words of its own, and one thread computes each element of a matmul."""

import numpy as np

from specmgr.core.records import DEFAULT, Config
from specmgr.generators.base import Action
from specmgr.iree.configs import applied_config
from specmgr.iree.ir.mlir import ANY_OP
from specmgr.iree.knobs import gpu_config
from specmgr.search.space import Estimate, Space
from specmgr.specs.write import PARAM, sequence


class Lanes:
    name = "lanes"
    replaces_code = False

    def __init__(self, version="1"):
        self.version = version

    def refusal(self, dispatch, chip):
        return None if dispatch.kind == "contraction" else "it is no matmul"

    def space(self, dispatch, chip, flush_denormals):
        points = [{"lanes": lanes} for lanes in (8, 512)]
        return Space(
            points, self._config, lambda some: Estimate(np.ones(len(some)), {}), tile_knobs=("lanes",)
        )

    def action(self, rule):
        lanes = rule.config.knobs["lanes"]
        tiles = {"workgroup": (1, lanes, 0), "thread": (1, 1, 0), "reduction": (0, 0, 4)}
        info = gpu_config({"pipeline": "TileAndFuse", "threads": lanes, "subgroup_size": 64, **tiles}).text
        body = [f'transform.annotate %op "compilation_info" = %info : {ANY_OP}, {PARAM}']
        return Action("in_lanes", sequence("in_lanes", body, {"%op": ANY_OP, "%info": PARAM}), [(None, info)])

    def took_effect(self, function, config):
        return applied_config(function).knobs.get("threads") == config.knobs["lanes"]

    def read(self, function, note):
        config = self._config(note.knobs)
        return config if self.took_effect(function, config) else DEFAULT

    def _config(self, knobs):
        return Config(f"{knobs['lanes']} lanes", knobs, self.name)
