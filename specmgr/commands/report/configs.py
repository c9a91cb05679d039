"""What the page shows of a config: its generator, and its settings by name."""

from collections.abc import Sequence, Set
from typing import Any

from specmgr.commands.report.figures import DispatchTrials
from specmgr.core.records import IREE
from specmgr.iree.configs import knob_tables
from specmgr.search.space import spelt_values


def describe_configs(dispatches: Sequence[DispatchTrials], texts: Set[str]) -> dict[str, dict[str, Any]]:
    """Return the generator and the settings of each config. The settings of all but IREE's are just their knobs."""
    generated: dict[str, dict[str, Any]] = {}
    for dispatch in dispatches:
        # A rule that was kept from an earlier spec may have no trial here, which would have its knobs.
        for config in filter(None, (dispatch.winner, *(stored.trial.config for stored in dispatch.stored))):
            if config.generator != IREE and config.text in texts:
                knobs = {name: spelt_values([value])[0] for name, value in config.knobs.items()}
                if knobs or config.text not in generated:
                    generated[config.text] = {"generator": config.generator, "knobs": knobs}
    tables = knob_tables(texts - generated.keys())
    return {text: {"generator": IREE, "knobs": knobs} for text, knobs in tables.items()} | generated
