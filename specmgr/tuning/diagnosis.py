"""Say why a search found little, and why a dispatch stays far off its floor."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from specmgr.records import DEFAULT, Dispatch, Op
from specmgr.search.schedule import FAR_OFF, LARGE_SHARE
from specmgr.spaces.miscompiles import is_miscompiled
from specmgr.target import Chip
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.result import DispatchResult

_FAIR_SEARCH_TRIALS = 24
_LONG_REDUCTION = 1024
_FEW_CHANNELS = 16
_SPLIT_FLAG = "--iree-dispatch-creation-enable-split-reduction"


def common_failure(hunt: Hunt) -> str | None:
    """Describe the one way in which most of a group's candidates were rejected or failed, if there is one."""
    trials = [t for t in hunt.trials[hunt.group.lead.name].values() if t.config != DEFAULT]
    failed = [trial for trial in trials if trial.status not in ("ok", "compiled", "duplicate")]
    for status, count in Counter(trial.status for trial in failed).most_common(1):
        if 2 * count > len(trials):
            some = f"{count} of {len(trials)} candidates"
            if status == "spills":
                return f"{some} were not timed, since they spill more than --max-spill allows"
            [(message, _)] = Counter(t.message for t in failed if t.status == status).most_common(1)
            return f"{some} ended in {status}: {message}"
    return None


def wrong_default_warnings(dispatches: Sequence[Dispatch], hunts: Sequence[Hunt], chip: Chip) -> list[str]:
    return [*_repair_warnings(hunts), *_unsettled_warnings(dispatches, hunts, chip)]


def _repair_warnings(hunts: Sequence[Hunt]) -> list[str]:
    faults = [(hunt.group, s.fault) for hunt in hunts if (s := hunt.settlement) and s.fault]
    warnings = []
    for miscompiled, what in ((True, "IREE MISCOMPILES"), (False, "IREE's own config fails for")):
        found = [pair for pair in faults if (pair[1].status == "wrong_result") == miscompiled]
        if found:
            (group, fault), count = found[0], sum(len(group.members) for group, _ in found)
            others = f" and {count - 1} more" if count > 1 else ""
            warnings.append(
                f"DO NOT COMPILE THIS MODEL WITHOUT THE SPEC. {what} {group.lead.name}{others}: {fault.message}. "
                "The spec gives each a config that agrees with the CPU, and the times before tuning are those "
                "with the first such config"
            )
    return warnings


def _unsettled_warnings(dispatches: Sequence[Dispatch], hunts: Sequence[Hunt], chip: Chip) -> list[str]:
    """Warn of dispatches that IREE is known to miscompile, where the run has neither cleared nor repaired them."""
    settled = {m.name for h in hunts if h.settlement and h.settlement.is_decisive for m in h.group.members}
    names = [d.name for d in dispatches if is_miscompiled(d, chip, d.default) and d.name not in settled]
    if not names:
        return []
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return [
        f"IREE's own config for {names[0]}{others} is of a kind that gives WRONG RESULTS on NVIDIA, and this run "
        "has not repaired it. A run that tunes it on a GPU writes a rule that is right"
    ]


def far_off_warnings(
    results: Iterable[DispatchResult], dispatches: Sequence[Dispatch], hunts: Sequence[Hunt], chip: Chip
) -> list[str]:
    """Warn of each dispatch that holds much of the tuned model's time, and is far off its floor."""
    times_us = {result.name: (result, time_us) for result in results if (time_us := result.time_us)}
    total_us = sum(result.calls * time_us for result, time_us in times_us.values())
    by_name: Mapping[str, Hunt] = {member.name: hunt for hunt in hunts for member in hunt.group.members}
    warnings = []
    for dispatch in (dispatch for dispatch in dispatches if dispatch.name in times_us):
        result, time_us = times_us[dispatch.name]
        share = result.calls * time_us / total_us if total_us else 0
        if result.floor_us and time_us > FAR_OFF * result.floor_us and share > LARGE_SHARE:
            hunt = by_name.get(dispatch.name)
            if hunt and not hunt.failure:
                cause = _of_search(hunt, dispatch, chip)
            else:
                inherent = dispatch.op.sizes and _of_op(dispatch, chip, has_mma=True)
                cause = inherent or f"it was not tuned: {result.reason}"
            warnings.append(
                f"{dispatch.name} takes {share:.0%} of the model's time, and is {time_us / result.floor_us:.0f} "
                f"times off its floor of {result.floor_us:.1f} us. The likely cause is that "
                f"{cause}"
            )
    return warnings


def _of_search(hunt: Hunt, dispatch: Dispatch, chip: Chip) -> str:
    tried, space = hunt.standing.ended - 1, hunt.group.space
    if failure := common_failure(hunt):
        return failure
    if cause := _of_op(dispatch, chip, any(knobs.keys() & {"mma_kind", "qk_mma"} for knobs in space.tilings)):
        return cause
    if tried < min(_FAIR_SEARCH_TRIALS, len(space.tilings)):
        return (
            f"only {max(tried, 0)} of its configs were tried; give the run a larger --budget or more --trials"
        )
    return _of_layout(dispatch) or (
        f"IREE generates slow code for this {dispatch.kind} under all {tried} configs that were tried; "
        "other compiler flags, such as --iree-opt-level=O3, may give it another form"
    )


def _of_op(dispatch: Dispatch, chip: Chip, has_mma: bool) -> str | None:
    """The causes that no config can remove."""
    op = dispatch.op
    results = math.prod(op.sizes[loop] for loop in op.parallel)
    length = math.prod(op.sizes[loop] for loop in op.reductions)
    if op.kind == "other":
        return f"IREE runs each row of {op.name} on one thread, and a row has {length} elements"
    if length >= _LONG_REDUCTION and _independent_tiles(op, results) < chip.compute_units / 2:
        advice = "" if op.kind == "attention" else f"; {_SPLIT_FLAG} may spread it"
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
    """How many workgroups the results can usefully be cut into."""
    return results / (op.extent("n") if op.kind == "attention" else 1 if op.kind == "reduction" else 256)


def _of_layout(dispatch: Dispatch) -> str | None:
    """The causes that make every config slower, though some less than others."""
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
            "--iree-global-opt-use-im2col-for-convs or a channels-last model may help"
        )
    if op.kind in ("contraction", "attention") and (
        odd := [size for size in op.sizes if size > 8 and size % 8]
    ):
        return f"its size of {odd[-1]} is no multiple of 8, so IREE's loads are narrow and masked"
    return None
