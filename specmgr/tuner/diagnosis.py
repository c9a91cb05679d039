"""Say why a search found little, and why a dispatch stays far off its floor."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from specmgr.compiler.miscompiles import is_miscompiled
from specmgr.compiler.release import IM2COL_FLAG, SPLIT_REDUCTION_FLAG, STRIP_ASSERTIONS_FLAG
from specmgr.compiler.target import Chip
from specmgr.cost_model.roofline import FAR_OFF, LARGE_SHARE
from specmgr.dispatch.extract import Lowering
from specmgr.op_records import Op
from specmgr.records import DEFAULT, Dispatch, Status
from specmgr.results import DispatchResult, time_shares
from specmgr.stats import USUAL_NOISE
from specmgr.tuner.task import TaskState, first_and_count

FAIR_SEARCH_TRIALS = 24
"""A search with fewer trials says little of what a dispatch can reach."""
_LONG_REDUCTION = 1024
_FEW_CHANNELS = 16
_MUCH_HOST_TIME = 0.15
_MANY_SUBMISSIONS = 4
# A machine's speed counts as unsteady if it changed for dispatches with this share of the time.
_UNSTEADY_SHARE = 0.2


def commonest_failure(state: TaskState) -> Status | None:
    """Return the one way in which most of a task's candidates were rejected or failed, if there is one."""
    statuses = Counter(trial.status for trial in state.own_trials.values() if trial.config != DEFAULT)
    most = (status for status, count in statuses.items() if 2 * count > statuses.total())
    return next((status for status in most if status not in ("ok", "compiled", "duplicate")), None)


def common_failure(state: TaskState) -> str | None:
    """Describe a task's `commonest_failure`."""
    if (status := commonest_failure(state)) is None:
        return None
    trials = [trial for trial in state.own_trials.values() if trial.config != DEFAULT]
    messages = Counter(trial.message for trial in trials if trial.status == status)
    some = f"{messages.total()} of {len(trials)} candidates"
    if status == "spills":
        return f"{some} were not timed, since they spill more than --max-spill allows"
    return f"{some} ended in {status}: {messages.most_common(1)[0][0]}"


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
            f"{outside:.0%} of the model's time is outside its kernels. The likely cause is that its "
            f"{lowering.assertions} assertions, such as checks of its inputs' shapes, split each run into "
            f"{lowering.extra_submissions + 1} submissions to the device. If you can do without those checks, "
            f"end the command with `-- {STRIP_ASSERTIONS_FLAG}`"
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
            changes += [(shares.get(result.name, 0), factor, result.name)] * (factor > USUAL_NOISE)
    if sum(share for share, _, _ in changes) > _UNSTEADY_SHARE:
        _, factor, name = max(changes)
        yield (
            f"this machine's speed varied during the run: two timings of the default of {name} differ by a factor "
            f"of {factor:.1f}. So the times, floors and shares are rough, and the search may have missed "
            "gains. The speedups' intervals allow for the noise"
        )


def wrong_default_warnings(
    dispatches: Sequence[Dispatch], states: Sequence[TaskState], chip: Chip
) -> Iterator[str]:
    """Warn of the defaults that were repaired, and of those known to be wrong that were not checked."""
    faults = [(state.task, state.check.fault) for state in states if state.check and state.check.fault]
    for miscompiled, what in ((True, "IREE MISCOMPILES"), (False, "IREE's own config fails for")):
        if found := [pair for pair in faults if (pair[1].status == "wrong_result") == miscompiled]:
            names = first_and_count([member for task, _ in found for member in task.members])
            yield (
                f"DO NOT COMPILE THIS MODEL WITHOUT THE SPEC. {what} {names}: {found[0][1].message}. "
                "The spec gives each a config that agrees with the CPU, and the times before tuning are those "
                "with the first such config"
            )
    decided = (state for state in states if state.check and (state.check.cleared or state.check.repair))
    checked = {member.id for state in decided for member in state.task.members}
    if wrong := [d for d in dispatches if is_miscompiled(d, chip, d.default) and d.id not in checked]:
        yield (
            f"IREE's own config for {first_and_count(wrong)} is of a kind that gives WRONG RESULTS on NVIDIA, and "
            "this run has not repaired it. A run that tunes it on a GPU writes a rule that is right"
        )


def far_off_warnings(
    results: Mapping[str, DispatchResult],
    dispatches: Sequence[Dispatch],
    states: Sequence[TaskState],
    chip: Chip,
) -> Iterator[str]:
    """Warn of each dispatch that holds much of the tuned model's time, and is far off its floor."""
    shares = time_shares(results.values())
    searched = {member.id: state for state in states if not state.failure for member in state.task.members}
    for dispatch in dispatches:
        result, share = results[dispatch.id], shares.get(dispatch.name, 0)
        if not (result.floor_us and result.time_us and share > LARGE_SHARE):
            continue
        if (ratio := result.time_us / result.floor_us) > FAR_OFF:
            if dispatch.id in searched:
                cause = _of_search(searched[dispatch.id], dispatch, chip)
            else:
                inherent = dispatch.op.sizes and _of_op(dispatch, chip, has_mma=True)
                cause = inherent or f"it was not tuned: {result.reason}"
            yield (
                f"{dispatch.name} takes {share:.0%} of the kernels' time, and is {ratio:.0f} times off its floor "
                f"of {result.floor_us:.1f} us. The likely cause is that {cause}"
            )


def _of_search(state: TaskState, dispatch: Dispatch, chip: Chip) -> str:
    tried, space = state.stats.ended - 1, state.task.space
    if failure := common_failure(state):
        return failure
    if cause := _of_op(dispatch, chip, any(knobs.keys() & {"mma_kind", "qk_mma"} for knobs in space.tilings)):
        return cause
    if tried < min(FAIR_SEARCH_TRIALS, len(space.tilings)):
        count = max(tried, 0)
        return f"only {count} of its configs were tried; give the run a larger --budget or more --trials"
    return _of_layout(dispatch) or (
        f"IREE generates slow code for this {dispatch.kind} under all {tried} configs that were tried; "
        "other compiler options, such as those that --pipeline tries, may give it another form"
    )


def _of_op(dispatch: Dispatch, chip: Chip, has_mma: bool) -> str | None:
    """Return a cause that no config can remove, if there is one."""
    op = dispatch.op
    results = math.prod(op.sizes[loop] for loop in op.parallel)
    length = math.prod(op.sizes[loop] for loop in op.reductions)
    if op.kind == "other":
        return f"IREE runs each row of {op.name} on one thread, and a row has {length} elements"
    if length >= _LONG_REDUCTION and _independent_tiles(op, results) < chip.compute_units / 2:
        advice = "" if op.kind == "attention" else f"; {SPLIT_REDUCTION_FLAG} may spread it"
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
        return "its sizes are dynamic, so IREE masks its loads; static or bounded sizes would help"
    if op.kind == "convolution" and op.roles["channel"] and op.extent("channel") < _FEW_CHANNELS:
        return f"it has only {op.extent('channel')} input channels, so its loads are narrow and scattered"
    if op.kind == "convolution" and set(op.operands[0].loops[-1]) & set(op.roles["image"]):
        return (
            "its channels come first, so IREE gathers the image one element at a time; "
            f"{IM2COL_FLAG} or a channels-last model may help"
        )
    odd = [size for size in op.sizes if size > 8 and size % 8]
    if op.kind in ("contraction", "attention") and odd:
        return f"its size of {odd[-1]} is no multiple of 8, so IREE's loads are narrow and masked"
    return None
