"""Estimate the whole model's speedup while the search goes on."""

from collections.abc import Sequence

from specmgr.model.extract import Lowering
from specmgr.results import PipelineResult
from specmgr.search.cost_model.roofline import SUBMISSION_US
from specmgr.tuning.task import TaskState
from specmgr.tuning.untuned import UntunedTimes


def speedup_so_far(
    states: Sequence[TaskState], untuned: UntunedTimes, lowering: Lowering, pipeline: PipelineResult | None
) -> float | None:
    """Count every dispatch, tuned or not. Until all of them have a time, any figure would flatter, so there is none."""
    timed = [state for state in states if not state.failure]
    if not (timed and untuned.has_all_skipped and all(state.default_us for state in timed)):
        return None
    before_us = untuned.skipped_us + sum(state.default_us or 0 for state in timed)
    after_us = untuned.skipped_us + sum(state.stats.best_us or 0 for state in timed)
    # The final result is against the user's own flags, and not against the options that were chosen.
    own = (variant.untuned_us for variant in pipeline.tried if not variant.flags) if pipeline else iter(())
    outside_us = SUBMISSION_US * (1 + lowering.extra_submissions)
    return ((next(own, None) or before_us) + outside_us) / (after_us + outside_us)
