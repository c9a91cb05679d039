"""Read the winners out of AMD's published tuning specs, each with the op that it was tuned for."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from iree.compiler import ir

from specmgr.commands.upgrade.draft import write_draft
from specmgr.commands.upgrade.verify import RuleTest, run_rule_test
from specmgr.core.files import Source
from specmgr.core.records import Config, Dispatch, Knobs
from specmgr.generators import GENERATORS
from specmgr.generators.rules import find_existing_rules
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import read_decomposition
from specmgr.iree.knobs import config_parts
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.model.extract import Selection, lower_model

TARGET = Target.parse("gfx942")


@dataclass(frozen=True)
class Winner:
    """A rule that still compiles, as a config of its op."""

    model: str
    chip: str
    rule: str
    dispatch: Dispatch
    knobs: Knobs


def model_of(file: str, rule: str) -> str | None:
    """Name the model that a rule was tuned for. Examples and tests were not tuned, and have none."""
    if "boo" in file:
        # These rules do not name their networks. One has batches of up to 12, and the others of 16 or 128.
        batch = int(re.search(r"_(\d+)x\d+x\d+x\d", rule)[1])
        return "small-batch convnet" if batch < 16 else "large-batch convnets"
    patterns = {"punet|int8": "SDXL int8", "fp16|default_tuning_spec": "SDXL f16", "flux": "Flux"}
    return next((model for pattern, model in patterns.items() if re.search(pattern, file)), None)


def chip_of(file: str) -> str:
    return "MI308X" if "mi308" in file else "MI300X QPX" if "qpx" in file else "MI300X"


def read_winners(folder: Path) -> Iterator[Winner | None]:
    """Yield each distinct rule once: as a winner, or as None if it no longer compiles or describes no op."""
    worker, chip = start_compiler(TARGET)
    seen = set()
    with worker:
        for path in sorted(folder.glob("*.mlir")):
            draft = worker.call(write_draft, path.name, path.read_text())
            tests = dict.fromkeys(draft.dead) | {r.name: r.test for r in draft.rules if not r.variant_of}
            for rule, test in tests.items():
                model = model_of(path.name, rule)
                identity = (chip_of(path.name), (test.sample, test.spec) if test else rule)
                if model is None or identity in seen:
                    continue
                seen.add(identity)
                compiles = test and run_rule_test(worker, chip, test, TARGET).outcome == "proved"
                found = worker.call(_configured, chip, test) if compiles else None
                yield found and Winner(model, chip_of(path.name), rule, *found)


def _configured(compiler: Compiler, chip: Chip, test: RuleTest) -> tuple[Dispatch, Knobs] | None:
    """Return the dispatch that the rule configures, and the knobs that it gives."""
    for text in (test.sample.alone, test.sample.pinned):
        source = Source("<sample>", text.encode())
        dispatches = lower_model(compiler, source, chip, Selection(), Path(os.devnull)).dispatches
        for rule in find_existing_rules(
            compiler, dispatches, [Source("<rule>", test.spec.encode())], GENERATORS
        ).values():
            return rule.candidate.dispatch, _knobs(compiler, rule.candidate.config)
    return None


def _knobs(compiler: Compiler, config: Config) -> Knobs:
    """An attention's instructions and subgroups are in the configs of its two matmuls."""
    knobs = dict(config.knobs)
    for annotation in config_parts(config.text)[1]:
        if annotation.name == "decomposition_config":
            with compiler.context:
                pv, qk = read_decomposition(ir.Attribute.parse(annotation.value))
            knobs |= {
                "qk_mma": qk.mma.name,
                "pv_mma": pv.mma.name,
                "subgroups": tuple(qk.basis("subgroup_basis")[0]),
            }
    return knobs
