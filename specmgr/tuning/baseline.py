"""Find out whether a default config is to blame, by comparing it and some candidates with the CPU's outputs."""

from collections.abc import Sequence

from specmgr.core.records import DEFAULT, Config, Dispatch
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Built, Failure, Reference, ReferenceOf
from specmgr.tuning.task import DefaultCheck, Task, TaskState

# The default is suspected once this many candidates disagree with it, if those are half as many as agree.
_FEWEST_DISAGREEING = 3
# At most this many configs are tried as its repair. Two places are kept for the best by estimate.
_MOST_REPAIRS = 6


def is_suspect(state: TaskState) -> bool:
    """Whether there are signs that a task's default is wrong."""
    defaults = filter(None, (trials.get(DEFAULT) for trials in state.trials.values()))
    # A default ends in wrong_result if it gives other outputs each time that it runs.
    broken = any(default.status in ("compile_error", "wrong_result") for default in defaults)
    outvoted = state.statuses["wrong_result"] >= max(_FEWEST_DISAGREEING, state.statuses["ok"] / 2)
    return broken or outvoted or bool(state.task.suggested_repair)


def possible_repairs(state: TaskState) -> list[Config]:
    """Return the configs that could be right if the default is wrong, the likeliest first."""
    suggested = filter(None, [state.task.suggested_repair])
    wrong = [c for c, trial in state.own_trials.items() if trial.status == "wrong_result" and c != DEFAULT]
    best = map(state.task.space.config, state.strategy.by_estimate()[:_MOST_REPAIRS])
    return list(dict.fromkeys([*suggested, *wrong[: _MOST_REPAIRS - 2], *best]))[:_MOST_REPAIRS]


def check_default(
    evaluator: Evaluator, reference_of: ReferenceOf, task: Task, repairs: Sequence[Config]
) -> DefaultCheck:
    """Blame the default only if some candidate agrees with the CPU, since the CPU's code could be wrong too."""
    references: list[tuple[Dispatch, Reference]] = []
    for member in task.runnable:
        if isinstance(found := reference_of(member), str):
            return DefaultCheck(f"it cannot run on the CPU, so nothing says which config is right: {found}")
        references.append((member, found))

    def check(member: Dispatch, reference: Reference, built: Built) -> Failure | None:
        if isinstance(built, Failure):
            return built
        return evaluator.on_device(lambda runner: runner.check_against(member, reference, built))

    def failures_of(configs: Sequence[Config]) -> list[Failure | None]:
        """Return how each config fails in the first member in which it does."""
        built = iter(
            evaluator.build([task.candidate(m, config) for config in configs for m in task.runnable])
        )
        rows = [[check(*pair, next(built)) for pair in references] for _ in configs]
        return [next(filter(None, row), None) for row in rows]

    fault, *failures = failures_of([DEFAULT, *repairs[:1]])
    if fault is None:
        return DefaultCheck("the default agrees with the CPU", cleared=True)
    if all(failures):
        failures += failures_of(repairs[1:])
    repair = next((config for config, failure in zip(repairs, failures, strict=False) if not failure), None)
    if repair is None:
        return DefaultCheck("neither the default nor a candidate agrees with the CPU")
    if fault.status == "wrong_result":
        finding = "IREE MISCOMPILES it: with its own config, it disagrees with the CPU"
        return DefaultCheck(finding, repair, fault)
    return DefaultCheck(f"IREE's own config ends in {fault.status}: {fault.message}", repair, fault)
