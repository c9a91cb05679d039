"""Say where a tuned model's time still goes, and choose the next step that is most likely to gain."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from specmgr.compiler.release import STRIP_ASSERTIONS_FLAG
from specmgr.dispatch.extract import Lowering
from specmgr.options import Options
from specmgr.results import DispatchResult, PipelineResult, Remaining
from specmgr.tuner.diagnosis import FAIR_SEARCH_TRIALS, assertions_split_the_run, commonest_failure
from specmgr.tuner.plan import LEFT_OUT_BY_KNOB, LEFT_OUT_BY_ONLY
from specmgr.tuner.task import TaskState
from specmgr.tuner.validate import Validation

# Each step is ranked by the time above the floors that it can reach, times the part of that time which it is
# expected to save. These parts are judgements and not measurements, so no figure that follows from them is shown.
_FIRST_SEARCH = 0.5
_WIDER_LIMIT = 0.3
_FEWER_SUBMISSIONS = 0.7
_OTHER_OPTIONS = 0.15
_OPTIONS_NOT_REACHED = 0.05
# A step has to promise this share of the model's time to be worth naming.
_LEAST_GAIN = 0.02

_LIMITS = {"spills": "--max-spill", "compile_timeout": "--compile-timeout"}
_PIPELINE = "Add --pipeline to tune the compiler's options too, which can gain more"
_NOTHING = (
    "More search is not likely to gain much. What is left needs a change to the model, such as a "
    "smaller element type, or to the compiler"
)
_ONLY_OUTSIDE = (
    "More search is not likely to gain much. The kernels are near their floors, and no spec changes the time "
    "outside them, which goes to launching them and allocating memory"
)
_STRIP_ASSERTIONS = (
    f"If you can do without the model's assertions, run again with `-- {STRIP_ASSERTIONS_FLAG}` at the end of the "
    "command. That cuts the time outside the kernels"
)
_CANNOT_TELL = (
    "Run again, on a quieter machine or with a larger --budget, since this run cannot tell whether the model is "
    "faster"
)
_MEND = "Make the model work first, since it fails even untuned"
_MEND_WITH_PIPELINE = f"{_MEND}. Add --pipeline to look for compiler options under which it works"
_MEND_BY_HAND = f"{_MEND}. No option that was tried mends it, so change the model or your compiler flags"

_Step = tuple[float, str]
"""The microseconds that it is expected to save, and what to do."""


@dataclass(frozen=True)
class RunEnd:
    """What a run has found by the time that it ends."""

    results: Mapping[str, DispatchResult]
    """By the dispatches' ids."""
    states: Sequence[TaskState]
    finished: Collection[TaskState]
    """Those whose search had nothing more to try."""
    final: Validation
    lowering: Lowering
    options: Options
    pipeline: PipelineResult | None

    def remaining(self) -> Remaining | None:
        """Return None if no dispatch was timed."""
        results = self.results.values()
        if not (kernel_us := sum(result.total_us for result in results)):
            return None
        model_us = self.final.delivered_us
        # Kernels that are timed alone start with cold caches, so their sum can be more than the model's time.
        total_us = max(model_us or 0, kernel_us)

        def share(*outcomes: str) -> float:
            return sum(result.total_us for result in results if result.outcome in outcomes) / total_us

        gain_us, step = max(self._steps(total_us - kernel_us), default=(0, ""))
        if gain_us < _LEAST_GAIN * total_us:
            # Other options can remove whole dispatches, so they may gain even where each is at its floor.
            near_floors = _above_floors_us(results) < min(total_us - kernel_us, kernel_us / 3)
            step = (_ONLY_OUTSIDE if near_floors else _NOTHING) if self.pipeline else _PIPELINE
        if self.final.model.conclusive is False:
            step = _CANNOT_TELL
        if self.final.fails_untuned:
            step = _MEND_BY_HAND if self.pipeline else _MEND_WITH_PIPELINE
        return Remaining(
            tuned=share("improved"),
            untuned=share("kept_default", "not_run"),
            skipped=share("skipped"),
            outside_kernels=1 - kernel_us / total_us if model_us else None,
            untimed_dispatches=sum(bool(result.calls and not result.time_us) for result in results),
            next_step=step,
        )

    def _steps(self, outside_us: float) -> Iterator[_Step]:
        results = self.results.values()
        for option, reason in (("--only", LEFT_OUT_BY_ONLY), ("--knob", LEFT_OUT_BY_KNOB)):
            left_out_us = _above_floors_us(result for result in results if result.reason == reason)
            yield (
                _FIRST_SEARCH * left_out_us,
                f"Run again without {option}, to tune the dispatches that it left out",
            )
        gains_us = defaultdict[str, float](float)
        for state in self.states:
            for gain_us, step in self._steps_of_task(state):
                gains_us[step] += gain_us
        yield from ((gain_us, step) for step, gain_us in gains_us.items())
        if assertions_split_the_run(self.lowering):
            yield _FEWER_SUBMISSIONS * outside_us, _STRIP_ASSERTIONS
        everything_us = _above_floors_us(results) + outside_us
        if self.pipeline is None:
            yield _OTHER_OPTIONS * everything_us, _PIPELINE
        elif any(variant.status == "not_reached" for variant in self.pipeline.tried):
            advice = "Run again with a larger --budget, since there was no time to try all compiler options"
            yield _OPTIONS_NOT_REACHED * everything_us, advice

    def _steps_of_task(self, state: TaskState) -> Iterator[_Step]:
        if state.failure or not state.task.searched:
            return
        members = [self.results[member.id] for member in state.task.members]
        above_us, stats = _above_floors_us(members), state.stats
        if (race := self.final.confirmations.get(state.task)) and race.unsettled:
            gain_us = sum(member.total_us for member in members) * (1 - 1 / race.unsettled)
            yield (
                gain_us,
                "Run again, on a quieter machine if you can, since timing noise hid a likely gain",
            )
        if option := _LIMITS.get(commonest_failure(state) or ""):
            yield (
                _WIDER_LIMIT * above_us,
                f"Raise {option}, which kept most candidates of a dispatch from being timed",
            )
            return
        # The longer a search has gone on, and the longer ago its last gain was, the less more of it will find.
        part = _FIRST_SEARCH * min(FAIR_SEARCH_TRIALS / max(stats.asked + stats.since_gain, 1), 1)
        if state.most_trials and state.most_trials <= stats.asked < state.task.space.size:
            yield part * above_us, "Run again with more --trials. The search goes on from the stored trials"
        elif state not in self.finished:
            yield (
                part * above_us,
                "Run again, or with a larger --budget. The search goes on from the stored trials",
            )


def _above_floors_us(results: Iterable[DispatchResult]) -> float:
    """Return the time in one run of the model that these dispatches take beyond their floors."""
    return sum(one.total_us * (1 - (one.floor_us or 0) / one.time_us) for one in results if one.time_us)
