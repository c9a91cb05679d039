"""Keep enough of a run's time for what follows the search."""

import statistics
import time
from concurrent.futures import Future

from specmgr.records import DEFAULT
from specmgr.tuning.campaign import Campaign
from specmgr.tuning.finals import finalists
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.model_build import ModelBuild
from specmgr.tuning.options import Options
from specmgr.tuning.workshop import Workshop

_MOST_FINALISTS = 3
_LARGEST_RESERVE = 0.6
_RECKON_EVERY_S = 0.25

# Launches of a kernel in a race, and runs of a model in the proof, when each is too slow for `--rep` to
# matter.
_LAUNCHES_IN_A_RACE = 24
_RUNS_IN_THE_PROOF = 14
_MODEL_START_S = 1.0
_PTX_LOAD_S = 0.15


class Budget:
    def __init__(self, options: Options, started: float, shop: Workshop) -> None:
        self._options = options
        self._started = started
        self._shop = shop
        self._reserve_s = 0.0
        self._reckoned = 0.0
        # How far apart two of the search's timings of one config can be.
        self.spread = 0.15 if shop.target.backend == "cpu" else 0.02

    @property
    def left_s(self) -> float:
        return self._options.time_limit_s - (time.monotonic() - self._started)

    def allows_search(self, campaign: Campaign, baseline: Future[ModelBuild] | None) -> bool:
        if baseline is not None and time.monotonic() - self._reckoned > _RECKON_EVERY_S:
            self._reckoned = time.monotonic()
            self._reserve_s = self._ending_s(campaign, baseline, _MOST_FINALISTS)
        return self.left_s > min(self._reserve_s, _LARGEST_RESERVE * self._options.time_limit_s)

    def finalist_count(self, campaign: Campaign, baseline: Future[ModelBuild]) -> int:
        """Fewer, where there is no time for all."""
        slack_s = 0.05 * self._options.time_limit_s
        counts = range(_MOST_FINALISTS, 1, -1)
        return next((n for n in counts if self._ending_s(campaign, baseline, n) <= self.left_s + slack_s), 1)

    def _ending_s(self, campaign: Campaign, baseline: Future[ModelBuild], most: int) -> float:
        timing, shop = self._options.timing, self._shop
        fields = [
            (hunt, count)
            for hunt in campaign.hunts
            if hunt.default_us
            and (count := len(finalists(hunt, campaign.hunts, self.spread, most)) + bool(self._options.specs))
        ]
        if not fields:
            return 0.0
        # With IREE's verifier on, a compilation takes a third longer.
        compiles = [
            4 / 3 * _compile_s(hunt)
            for hunt, count in fields
            for _ in range(count * len(hunt.group.runnable))
        ]
        building_s = max(compiles) + sum(compiles) / shop.pipeline.builder_count
        each_s = (timing.warmup_ms + timing.rep_ms) / 1000
        turn_s = each_s * (3 if shop.target.backend == "cpu" else 1)
        racing_s = sum(
            (count + 1) * max(turn_s, _LAUNCHES_IN_A_RACE * _default_s(hunt)) * len(hunt.group.runnable)
            for hunt, count in fields
        )
        model_s = (sum(hunt.time_us(DEFAULT) or 0 for hunt in campaign.hunts) + campaign.skipped_us) / 1e6
        compiling_s = baseline.result().elapsed_s if baseline.done() else time.monotonic() - self._started
        loading_s = _MODEL_START_S + (shop.target.backend == "cuda") * _PTX_LOAD_S * len(
            shop.program.dispatches
        )
        return (
            building_s
            + racing_s
            + 1.2 * compiling_s
            + loading_s
            + 2 * max(5 * each_s, _RUNS_IN_THE_PROOF * model_s)
        )


def _compile_s(hunt: Hunt) -> float:
    trials = hunt.trials[hunt.group.lead.name]
    return statistics.fmean(
        trials[config].compile_s for config in [DEFAULT, *(c for _, c in hunt.leaders()[:_MOST_FINALISTS])]
    )


def _default_s(hunt: Hunt) -> float:
    return (hunt.trials[hunt.group.lead.name][DEFAULT].median_us or 0) / 1e6
