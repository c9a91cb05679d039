"""Teach the cost model what the store knows of dispatches like this model's, before the search starts."""

from collections.abc import Sequence

import numpy as np

from specmgr.core.records import DEFAULT, Dispatch
from specmgr.generators.iree import build_space
from specmgr.generators.iree.gpu.descriptors import PRETRAINED_BACKEND
from specmgr.iree.target import Chip
from specmgr.search.cost_model.pretrained import Experience, learn_from
from specmgr.store.cache import TrialCache

# Each dispatch takes some hundredths of a second, which the first trials wait for.
_MOST_DISPATCHES = 8
_FEWEST_TRIALS = 8


def stored_experience(cache: TrialCache, dispatches: Sequence[Dispatch], chip: Chip) -> Experience:
    experience = Experience()
    if chip.backend != PRETRAINED_BACKEND:
        return experience
    for dispatch, trials in cache.trials_like(dispatches, _MOST_DISPATCHES, _FEWEST_TRIALS):
        known = [t for t in trials if t.config != DEFAULT and t.status not in ("duplicate", "compiled")]
        if any(trial.median_us for trial in known):
            times_us = np.array([trial.median_us or np.inf for trial in known])
            learn_from(
                experience, build_space(dispatch, chip), [trial.config.knobs for trial in known], times_us
            )
    return experience
