"""Say why a search found little, where the model's time still goes, and what to try next."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import filesize

from specmgr.core.calls import StateCopy
from specmgr.core.errors import counted
from specmgr.core.ops import Op
from specmgr.core.records import DEFAULT, FAILURE_WORDS, IREE, Dispatch, Status
from specmgr.core.stats import USUAL_NOISE
from specmgr.generators import triton
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.release import IM2COL_FLAG, SPLIT_REDUCTION_FLAG, STRIP_ASSERTIONS_FLAG
from specmgr.iree.target import Chip
from specmgr.model.extract import Lowering
from specmgr.options import Options
from specmgr.results import DispatchResult, Remaining, time_shares, unfinished, unfinished_words
from specmgr.search.cost_model.roofline import FAR_OFF, LARGE_SHARE
from specmgr.tuning.plan import Skip
from specmgr.tuning.run import Run, Tuning, how_to_mend
from specmgr.tuning.task import Task, TaskState, first_and_count

FAIR_SEARCH_TRIALS = 24
"""A search with fewer trials says little of what a dispatch can reach."""
_LONG_REDUCTION = 1024
_FEW_CHANNELS = 16
_MUCH_HOST_TIME = 0.15
_MANY_SUBMISSIONS = 4
# A machine's speed counts as unsteady if it changed for dispatches with this share of the time.
_UNSTEADY_SHARE = 0.2
# Copies of a model's state are named if they move this share of the bytes that its kernels move.
_NOTABLE_COPIES = 0.05


def commonest_failure(state: TaskState) -> Status | None:
    """Return the one way in which most of a task's candidates were rejected or failed, if there is one."""
    statuses = Counter(trial.status for trial in state.own_trials.values() if trial.config != DEFAULT)
    most = (status for status, count in statuses.items() if 2 * count > statuses.total())
    return next((status for status in most if status in FAILURE_WORDS), None)


def common_failure(state: TaskState, has_winner: bool = False) -> str | None:
    """Describe a task's `commonest_failure`, so that it is not taken to be the winner's."""
    if (status := commonest_failure(state)) is None:
        return None
    trials = [trial for trial in state.own_trials.values() if trial.config != DEFAULT]
    messages = Counter(trial.message for trial in trials if trial.status == status)
    among = f"the {len(trials) - 1} candidates that lost" if has_winner else f"{len(trials)} candidates"
    some = f"{messages.total()} of {among}"
    if status == "spills":
        return f"{some} were not timed, since they spill more registers to memory than --max-spill allows"
    [(message, _)] = messages.most_common(1)
    if status == "regresses":
        example = message.removeprefix("it ")
        return f"{some} were rejected, since no input size may get slower; for example, one {example}"
    return f"{some} {FAILURE_WORDS[status]}: {message}"


def uncovered_input_warnings(lowering: Lowering) -> Iterator[str]:
    if at := lowering.uncovered_input:
        yield (
            f"the size of --input, {at}, is not tuned, since only the sizes of --at are. "
            f"If you run the model at that size, add `--at {at}`"
        )


def assertions_split_the_run(lowering: Lowering) -> bool:
    return min(lowering.assertions, lowering.extra_submissions) >= _MANY_SUBMISSIONS


def host_time_warnings(
    lowering: Lowering, results: Iterable[DispatchResult], model_us: float | None
) -> Iterator[str]:
    """Warn if assertions seem to keep much of the model's time outside its kernels, where no spec reaches."""
    kernels_us = sum(result.total_us for result in results)
    outside = 1 - kernels_us / model_us if model_us else 0
    if outside > _MUCH_HOST_TIME and assertions_split_the_run(lowering):
        yield (
            f"{outside:.0%} of the model's time is outside its kernels, probably since it waits for the device at "
            f"its {lowering.assertions} assertions, which check shapes as it runs. If you can do without those "
            f"checks, end the command with `-- {STRIP_ASSERTIONS_FLAG}`"
        )


def state_copy_warnings(lowering: Lowering) -> Iterator[str]:
    """Name the copies of a model's state, which no spec or compiler option removes."""
    moved_bytes = sum(dispatch.mean_calls * dispatch.work.moved_bytes for dispatch in lowering.dispatches)
    groups = defaultdict[tuple[str, bool], list[StateCopy]](list)
    for copy in lowering.state_copies:
        groups[copy.function, copy.argument is None].append(copy)
    for (function, of_globals), copies in groups.items():
        if sum(2 * copy.repeats * copy.size_bytes for copy in copies) < _NOTABLE_COPIES * moved_bytes:
            continue
        size = filesize.decimal(sum(copy.size_bytes for copy in copies))
        made = f"each call of @{function} makes {counted(len(copies), 'copy', 'copies')} ({size} in all) of"
        if of_globals:
            yield (
                f"{made} mutable globals. To have IREE update one in place, give it a fixed size, write a slice of "
                "it, and neither return it nor read its old value afterwards"
            )
        else:
            positions = sorted({copy.argument or 0 for copy in copies})
            named = f"argument{'s' if len(positions) > 1 else ''} {', '.join(map(str, positions))}"
            yield (
                f"{made} {named}, which it updates. To update a cache in place, keep it in a mutable global, "
                "which in PyTorch is a buffer of the module"
            )


def unsteady_speed_warnings(
    results: Mapping[str, DispatchResult], states: Sequence[TaskState]
) -> Iterator[str]:
    """Warn if the defaults that hold much of the time ran at one speed in the search, and at another in their races."""
    shares, changes = time_shares(results.values()), []
    for key, trials in (pair for state in states for pair in state.trials.items()):
        searched_us, result = trials[DEFAULT].median_us if DEFAULT in trials else None, results[key]
        if searched_us and result.baseline_us:
            factor = max(searched_us / result.baseline_us, result.baseline_us / searched_us)
            if factor > USUAL_NOISE:
                changes.append((shares.get(result.name, 0), factor, result.name))
    if sum(share for share, _, _ in changes) > _UNSTEADY_SHARE:
        _, factor, name = max(changes)
        yield (
            f"this machine's speed varied during the run, by a factor of {factor:.1f} on {name}. The range beside "
            "the model's speedup allows for that, but other times are rough. To find any gains that it hid, "
            "run again on a quieter machine"
        )


def wrong_default_warnings(
    dispatches: Sequence[Dispatch], repaired: Sequence[Task], states: Sequence[TaskState], chip: Chip
) -> Iterator[str]:
    """Warn of the defaults that were repaired, and in a run that writes nothing, of those known to be wrong."""
    faults = {state.task: state.check.fault for state in states if state.check and state.check.repair}
    found: dict[str, list[Task]] = defaultdict(list)
    for task in repaired:
        fails = (fault := faults.get(task)) and fault.status != "wrong_result"
        found["IREE's own config fails for" if fails else "IREE MISCOMPILES"].append(task)
    for what, tasks in found.items():
        names = first_and_count([member for task in tasks for member in task.members])
        evidence = f": {fault.message}" if (fault := faults.get(tasks[0])) else ""
        yield (
            f"DO NOT COMPILE THIS MODEL WITHOUT THE SPEC. {what} {names}{evidence}. "
            "Always build with the spec, which repairs that. The untuned times include the repair"
        )
    mended = {member.id for task in repaired for member in task.members}
    if wrong := [d for d in dispatches if is_miscompiled(d, chip, d.default) and d.id not in mended]:
        yield (
            f"IREE's own config for {first_and_count(wrong)} is of a kind that gives WRONG RESULTS, and "
            "this run has not repaired it. Tune it on the device, which writes a rule that is right"
        )


def far_off_warnings(results: Mapping[str, DispatchResult], tuning: Tuning, chip: Chip) -> Iterator[str]:
    """Warn of each dispatch that holds much of the tuned model's time, and is far off its floor."""
    shares, dropped = time_shares(results.values()), {race.task for race in tuning.validation.rejected}
    searched = {one.id: state for state in tuning.states if not state.failure for one in state.task.members}
    for dispatch in tuning.lowering.dispatches:
        result, share = results[dispatch.id], shares.get(dispatch.name, 0)
        if not (result.floor_us and result.time_us and share > LARGE_SHARE):
            continue
        if (ratio := result.time_us / result.floor_us) > FAR_OFF:
            state = searched.get(dispatch.id)
            if state and result.reason and (state.task in dropped or _loses_at_other_sizes(state)):
                cause = result.reason
            elif state:
                cause = _of_search(state, dispatch, chip, result, has_options=bool(tuning.chosen.pipeline))
            else:
                inherent = dispatch.op.sizes and _of_op(dispatch, chip, has_mma=True)
                cause = inherent or f"it was not tuned: {result.reason}"
            yield (
                f"{dispatch.name} takes {share:.0%} of the kernels' time, and {ratio:.0f} times as long as its floor "
                f"({result.floor_us:.1f} us, the least that this device could take), probably since {cause}"
            )


def _loses_at_other_sizes(state: TaskState) -> bool:
    return any(trial.status == "regresses" for trial in state.own_trials.values())


def _of_search(
    state: TaskState, dispatch: Dispatch, chip: Chip, result: DispatchResult, has_options: bool
) -> str:
    """What holds IREE's own kernels back is no cause where a generated one has won."""
    tried, space, is_own = state.stats.ended - 1, state.task.space, result.generator in (None, IREE)
    has_mma = any(knobs.keys() & {"mma_kind", "qk_mma"} for knobs in space.tilings)
    if cause := is_own and (common_failure(state) or _of_op(dispatch, chip, has_mma)):
        return cause
    if tried < min(FAIR_SEARCH_TRIALS, len(space.tilings)):
        count = max(tried, 0)
        return f"only {count} of its configs were tried; give the run a larger --budget or more --trials"
    hint = "" if has_options else "; other compiler options may help, so try --pipeline"
    cause = _of_layout(dispatch) if is_own else None
    return cause or f"none of the {tried} configs that were tried suits it{hint}"


def _of_op(dispatch: Dispatch, chip: Chip, has_mma: bool) -> str | None:
    """Return a cause that no config can remove, if there is one."""
    op = dispatch.op
    results = math.prod(op.sizes[loop] for loop in op.parallel)
    length = math.prod(op.sizes[loop] for loop in op.reductions)
    if op.kind == "other":
        return f"IREE runs each row of {op.name} on one thread, and a row has {length} elements"
    if length >= _LONG_REDUCTION and _independent_tiles(op, results) < chip.compute_units / 2:
        advice = (
            "" if op.kind == "attention" else f"; try `-- {SPLIT_REDUCTION_FLAG}` at the end of the command"
        )
        return (
            f"its {results} results each reduce {length} values, which leaves most of the chip idle{advice}"
        )
    if chip.mmas and dispatch.work.matmul_flops and not has_mma and op.form != "data_tiled":
        if op.form == "plain":
            types = " and ".join(dict.fromkeys(operand.element for operand in op.factors))
            return f"IREE has no matrix instruction for its shape and its types, {types}"
        return "its body does more than multiply and add, so IREE cannot use matrix instructions for it"
    if chip.backend == "cpu" and any(o.element in ("f16", "bf16") for o in op.operands):
        return "the CPU has to convert each 16-bit float before it computes with it"
    return None


def _independent_tiles(op: Op, results: int) -> float:
    """Estimate how many workgroups the results can usefully be cut into."""
    return results / (op.extent("n") if op.kind == "attention" else 1 if op.kind == "reduction" else 256)


def _of_layout(dispatch: Dispatch) -> str | None:
    """Return a cause that makes every config slower, if there is one."""
    op = dispatch.op
    if dispatch.indexed:
        return "it reads or writes through indices, so its accesses are scattered"
    if any(op.dynamic):
        return "its sizes are dynamic, so IREE checks the bounds of its loads; export it with static or bounded sizes"
    if op.kind == "convolution" and op.roles["channel"] and op.extent("channel") < _FEW_CHANNELS:
        return f"it has only {op.extent('channel')} input channels, so its loads are narrow and scattered"
    if op.kind == "convolution" and set(op.operands[0].loops[-1]) & set(op.roles["image"]):
        return (
            "its channels come first, so IREE gathers the image one element at a time; "
            f"try a channels-last model, or `-- {IM2COL_FLAG}` at the end of the command"
        )
    odd = [size for size in op.sizes if size > 8 and size % 8]
    if op.kind in ("contraction", "attention") and odd:
        return f"its size of {odd[-1]} is no multiple of 8, so IREE's loads are narrow and masked"
    return None


# A next step is named only if it concerns this share of the model's time, beyond the floors.
_WORTH_A_STEP = 0.1
# A search is short until its trials, and those since its last gain, come to so many.
_SHORT_SEARCH_TRIALS = 80

_LIMITS = {"spills": "--max-spill", "compile_timeout": "--compile-timeout"}
_NOTHING = (
    "More search is not likely to gain much. To go faster, change the model, as with a smaller element type, or "
    "try a newer compiler"
)
_ONLY_OUTSIDE = (
    "The kernels are nearly as fast as this device allows, and no spec changes the time outside them, which goes to "
    "launches and allocations. To go faster, give each call of the model more work, such as a larger batch"
)
_STRIP_ASSERTIONS = (
    "The model's assertions, which check shapes as it runs, add time outside the kernels. If you can do without "
    f"them, run again with `-- {STRIP_ASSERTIONS_FLAG}` at the end of the command"
)
_CANNOT_TELL = (
    "This run cannot tell whether the model is faster. "
    "Run again, on a quieter machine or with a larger --budget"
)
_INSTALL_TRITON = (
    "Triton is missing, and its kernels are often much faster than IREE's own. Run `pip install '.[triton]'` in "
    "specmgr's clone, and tune again"
)
_OTHER_SIZES = (
    "Faster configs were rejected, since they are slower at an input size that you did not give. Give an --at for "
    "each of your own sizes, and one with a small weight for that size, such as `--at 1x128 --at 1x1:0.01`"
)
_NOISY = "Timing noise hid a likely gain. Run again, on a quieter machine if you can"
_MORE_TRIALS = "Run again with more --trials, which continues from the stored ones"
_MORE_TIME = "Run again to continue from the stored trials, with a larger --budget if you can"
# Choosing options takes about half of a run.
_PIPELINE_BUDGET_FACTOR = 2
_MORE_VARIANTS_BUDGET_FACTOR = 4


def add_pipeline(options: Options) -> str:
    budget = _budget_option(_PIPELINE_BUDGET_FACTOR * options.time_limit_s)
    flags = f"--pipeline {budget}" if budget else "--pipeline"
    return f"Tuning the compiler's options too can gain more. Run again with `{flags}`"


def comparing_budget_s(run: Run, tuning: Tuning) -> float:
    """Return the least budget with which `--pipeline` compares the variants by their tuned kernels."""
    if not run.context.device:
        return 0
    if run.context.target.backend == "cpu":
        s_per_dispatch = run.policy.cpu_comparing_s_per_dispatch
    elif run.uses_triton:
        s_per_dispatch = run.policy.comparing_s_per_dispatch
    else:
        return 0
    own = run.context.lower(tuning.chosen.baseline).lowering
    return run.budget_for_choosing_s(own.dispatches, s_per_dispatch)


def _budget_option(budget_s: float) -> str | None:
    """Spell a budget, rounded up to whole minutes. No option is needed for one with no limit."""
    return f"--budget {math.ceil(budget_s / 60)}m" if budget_s < math.inf else None


def remaining(
    results: Mapping[str, DispatchResult], tuning: Tuning, options: Options, comparing_s: float = 0
) -> Remaining | None:
    """Say where the tuned model's time goes, and what to try next. Return None if no dispatch was timed.

    `comparing_s` is the model's `comparing_budget_s`.
    """
    if not (kernel_us := sum(result.total_us for result in results.values())):
        return None
    model_us = tuning.validation.delivered_us
    # Kernels that are timed alone start with cold caches, so their sum can be more than the model's time.
    total_us = max(model_us or 0, kernel_us)

    def share(*outcomes: str) -> float:
        own = (one for one in results.values() if ("improved" if one.kept_from else one.outcome) in outcomes)
        return sum(one.total_us for one in own) / total_us

    steps = _steps(results, tuning, options, outside_us=total_us - kernel_us, comparing_s=comparing_s)
    return Remaining(
        tuned=share("improved"),
        untuned=share("kept_default", "not_run"),
        skipped=share("skipped"),
        outside_kernels=1 - kernel_us / total_us if model_us else None,
        untimed_dispatches=sum(bool(result.calls and not result.time_us) for result in results.values()),
        next_step=next(step for concerns_us, step in steps if concerns_us >= _WORTH_A_STEP * total_us),
    )


def _steps(
    results: Mapping[str, DispatchResult],
    tuning: Tuning,
    options: Options,
    outside_us: float,
    comparing_s: float,
) -> Iterator[tuple[float, str]]:
    """Yield what a user could do next, in the order in which to do it, each after the time that it concerns."""
    final, pipeline = tuning.validation, tuning.chosen.pipeline
    searched = [state for state in tuning.states if state.task.searched and not state.failure]

    def above_us(states: Iterable[TaskState]) -> float:
        return _above_floors_us(results[member.id] for state in states for member in state.task.members)

    def more_search(states: Sequence[TaskState]) -> Iterator[tuple[float, str]]:
        capped = [s for s in states if s.most_trials and s.most_trials <= s.stats.asked < s.task.space_size]
        yield above_us(capped), f"The search stopped at its limit of trials. {_MORE_TRIALS}"
        cut_short = (state for state in states if state not in tuning.finished)
        yield above_us(cut_short), f"The search was cut short. {_MORE_TIME}"

    if final.fails_untuned:
        yield math.inf, f"The model fails even untuned. {how_to_mend(pipeline)}"
    if final.model.conclusive is False:
        yield math.inf, _CANNOT_TELL
    for option, skip in (("--only", Skip.BY_ONLY), ("--knob", Skip.BY_KNOB)):
        left_out = (results[key] for key, reason in tuning.plan.skipped.items() if reason is skip)
        yield (
            _above_floors_us(left_out),
            f"{option} left out dispatches that have much to gain. Run again without it",
        )
    expressible = [state for state in searched if not triton.why_inexpressible(state.task.representative)]
    if options.triton and expressible and not triton.installed():
        yield above_us(expressible), _INSTALL_TRITON
    noisy = (state for state in searched if (race := final.confirmations.get(state.task)) and race.unsettled)
    yield above_us(noisy), _NOISY
    refused = (state for state in searched if (race := final.confirmations.get(state.task)) and race.slowdown)
    yield above_us(refused), _OTHER_SIZES
    for status, option in _LIMITS.items():
        limited = (state for state in searched if commonest_failure(state) == status)
        yield (
            above_us(limited),
            f"{option} kept most candidates of a dispatch from being timed. Run again with a larger one",
        )
    if assertions_split_the_run(tuning.lowering):
        yield outside_us, _STRIP_ASSERTIONS
    yield from more_search([s for s in searched if s.stats.asked + s.stats.since_gain < _SHORT_SEARCH_TRIALS])
    left = unfinished(results.values())
    how = _MORE_TRIALS if options.trials == 1 else _MORE_TIME
    finish = f"{unfinished_words(results.values())}. {how}"
    # A dispatch that was never timed may hold any share of the model's time.
    yield _above_floors_us(left) if all(one.time_us for one in left) else math.inf, finish
    if pipeline is None:
        # Other options can remove whole dispatches, so they may gain even where each is at its floor.
        yield math.inf, add_pipeline(options)
        return
    above_all_us = _above_floors_us(results.values())
    if any(variant.status == "not_reached" for variant in pipeline.tried):
        budget = _budget_option(max(_MORE_VARIANTS_BUDGET_FACTOR * options.time_limit_s, comparing_s))
        again = f"Run again with `{budget}`" if budget else "Run again"
        yield above_all_us + outside_us, f"There was no time to try all compiler options. {again}"
    yield from more_search(searched)
    if left:
        yield math.inf, finish
    kernel_us = sum(result.total_us for result in results.values())
    yield math.inf, _ONLY_OUTSIDE if above_all_us < min(outside_us, kernel_us / 3) else _NOTHING


def _above_floors_us(results: Iterable[DispatchResult]) -> float:
    """Return the time in one run of the model that these dispatches take beyond their floors."""
    return sum(one.total_us * (1 - (one.floor_us or 0) / one.time_us) for one in results if one.time_us)
