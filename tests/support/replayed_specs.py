"""A model compiler for replayed runs that reads and links the specs of toy tasks, as text."""

import ast
import re

from specmgr.core.records import DEFAULT
from specmgr.generators.rules import Candidate, ExistingRule, emit_spec
from specmgr.measure.replay import ReplayCompiler

from support.toys import CHIP, toy_dispatch, toy_space, toy_task


def toy_rules(text):
    """Return the config that a spec gives each toy dispatch, by the dispatch's name."""
    found = re.findall(r"sequence @match_(\w+)\(.*?param\.constant (.*?) -> ", text, re.DOTALL)
    return {name: toy_space().config(dict(ast.literal_eval(knobs))) for name, knobs in found}


def toy_spec(configs, target=CHIP.arch):
    rules = [toy_task(toy_dispatch(name)).rule(config) for name, config in configs.items()]
    return emit_spec(rules, {"target": target})


class SpecReplayCompiler(ReplayCompiler):
    def build(self, spec, *_):
        configs = toy_rules(spec or "")
        return super().build(spec, [(d, configs.get(d.name, DEFAULT)) for d in self.lowering.dispatches])

    def existing_rules(self, specs):
        return {
            d.id: ExistingRule((spec.name, f"match_{d.name}"), Candidate(d, configs[d.name], "a spec"))
            for spec in reversed(specs)
            for configs in [toy_rules(spec.read().decode())]
            for d in self.lowering.dispatches
            if d.name in configs
        }

    def other_options(self, specs, flags):
        return []

    def link(self, new, specs, without=()):
        configs = toy_rules(new or "")
        for spec in specs:
            for name, config in toy_rules(spec.read().decode()).items():
                if (spec.name, f"match_{name}") not in without:
                    configs.setdefault(name, config)
        return toy_spec(configs) if configs else None
