"""Give a task another baseline where IREE's default is wrong, as a comparison with the CPU's outputs shows."""

import concurrent.futures
import functools
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from specmgr.core.records import DEFAULT, Config, Dispatch, failure_phrase
from specmgr.core.worker import in_background
from specmgr.generators import replaces_code
from specmgr.generators.iree import replacement_for
from specmgr.generators.rules import Candidate, ExistingRules
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.iree.target import Chip
from specmgr.measure.evaluator import Evaluator
from specmgr.measure.protocols import Built, ReferenceOf
from specmgr.measure.records import DispatchOutputs, Failure
from specmgr.tuning.task import DefaultCheck, Task, TaskState

_KINDS = ("pipeline", "mma_kind", "threads")
_KNOWN_TO_BE_WRONG = "IREE's own config is of a kind that gives wrong results"


def known_repair(task: Task, chip: Chip) -> Config | None:
    """Return a config to use in place of a default of a kind that is known to give wrong results."""
    distrusted = any(is_miscompiled(member, chip, member.default) for member in task.members)
    return replacement_for(task.representative, task.space) if distrusted else None


def varied_configs(state: TaskState) -> list[Config]:
    """Return a few good configs that differ in kind, since those that are alike tend to share a fault."""
    strategy = next(iter(state.strategies.values()))
    ranked = strategy.by_estimate()
    # For each of the knobs, this has the best tiling with each of its values.
    bests = (
        {knobs.get(name): place for place, knobs in reversed(list(enumerate(ranked)))} for name in _KINDS
    )
    in_turns = itertools.chain.from_iterable(
        itertools.zip_longest(*(sorted(b.values()) for b in bests), fillvalue=0)
    )
    places = dict.fromkeys(itertools.chain(in_turns, range(len(ranked))))
    return [
        strategy.space.config(ranked[place]) for place in itertools.islice(places, state.policy.most_repairs)
    ]


def with_known_repair(task: Task, chip: Chip) -> Task:
    """Replace such a default at once, with no check."""
    repair = known_repair(task, chip)
    return task.with_baseline(repair, _KNOWN_TO_BE_WRONG) if repair else task


class DefaultChecks:
    """Checks the defaults that seem wrong, each in a thread, while the other tasks are searched."""

    def __init__(self, evaluator: Evaluator, reference_of: ReferenceOf, chip: Chip) -> None:
        self._evaluator, self._reference_of, self._chip = evaluator, reference_of, chip
        self.old_rules: ExistingRules = {}
        """A default that one of these repairs is in doubt too, or that rule would seem to be the wrong one."""
        self.own_faults_only = False
        """Whether to leave a default that options have broken, unless its op fails under the user's flags too."""
        self.demanded: set[TaskState] = set()
        """The tasks to check although nothing speaks against their defaults."""
        self._failing_ops: set[str] = set()
        self._suggestion = functools.cache(self._first_suggestion)
        self._running: dict[TaskState, Future[DefaultCheck]] = {}

    def in_doubt(self, state: TaskState) -> bool:
        """Whether there are signs that a task's default is wrong, and it has yet to be checked."""
        if state.check:
            return False
        if state in self.demanded:
            return True
        defaults = filter(None, (trials.get(DEFAULT) for trials in state.trials.values()))
        # A default ends in wrong_result if it gives other outputs each time that it runs.
        broken = any(default.status in ("compile_error", "wrong_result") for default in defaults)
        fewest = max(state.policy.fewest_disagreeing, state.statuses["ok"] / 2)
        disagrees = state.statuses["wrong_result"] >= fewest
        return broken or disagrees or bool(self.old_repair(state.task) or self._suggestion(state.task))

    def old_repair(self, task: Task) -> Config | None:
        """Return the config with which an earlier spec repairs a default that this run has not repaired."""
        old = self.old_rules.get(task.representative.id)
        return old.candidate.config if old and old.is_repair and not task.baseline.is_repair else None

    def start(self, states: Iterable[TaskState]) -> list[TaskState]:
        """Start checking those that are in doubt, and return them."""
        doubted = list(filter(self.in_doubt, states))
        failing = (state.task.representative for state in doubted if state not in self.demanded)
        self._failing_ops.update(dispatch.op.name for dispatch in failing if not dispatch.flags)
        for state in (state for state in doubted if state not in self._running):
            self._running[state] = in_background(
                functools.partial(self._check, state.task, self.possible_repairs(state))
            )
        return doubted

    def poll(self, states: Iterable[TaskState], wait: bool = False) -> dict[TaskState, DefaultCheck]:
        """Start checking those that are in doubt, and return the checks that have ended."""
        doubted = self.start(states)
        concurrent.futures.wait(self._running.values() if wait else ())
        return {state: self._running.pop(state).result() for state in doubted if self._running[state].done()}

    def possible_repairs(self, state: TaskState) -> list[Config]:
        """Return the configs that could be right if the default is wrong, the likeliest first."""
        most = state.policy.most_repairs
        suggested = filter(None, [self._suggestion(state.task)])
        wrong = [
            c for c, trial in state.own_trials.items() if trial.status == "wrong_result" and c != DEFAULT
        ]
        # All of IREE's configs may share a fault, so there are kernels too. They come last, as they fit one model only.
        others = (space.config(space.likeliest) for space in state.task.spaces.values())
        guesses = sorted([*wrong[:most], *varied_configs(state), *others], key=replaces_code)
        return list(dict.fromkeys([*suggested, *guesses]))

    def _check(self, task: Task, repairs: Sequence[Config]) -> DefaultCheck:
        """A default of a kind that is known to be wrong is replaced even if the CPU cannot show its fault."""
        check = check_default(self._evaluator, self._reference, task.runnable, task, repairs)
        known = None if check.repair or task.baseline.is_repair else known_repair(task, self._chip)
        return DefaultCheck(_KNOWN_TO_BE_WRONG, known, repair_is_untested=True) if known else check

    def _first_suggestion(self, task: Task) -> Config | None:
        if task.baseline.is_repair:
            return None
        old = self.old_repair(task)
        return known_repair(task, self._chip) or (old if old and old.generator in task.spaces else None)

    def _reference(self, dispatch: Dispatch) -> DispatchOutputs | str:
        if self.own_faults_only and dispatch.flags and dispatch.op.name not in self._failing_ops:
            return "only defaults that also fail under your own flags are repaired"
        return self._reference_of(dispatch)


def check_default(
    evaluator: Evaluator,
    reference_of: ReferenceOf,
    members: Sequence[Dispatch],
    task: Task | None = None,
    repairs: Sequence[Config] = (),
) -> DefaultCheck:
    """Compare some dispatches' default with the CPU. If it differs, look for one of the `repairs` that agrees."""
    references: list[tuple[Dispatch, DispatchOutputs]] = []
    for member in members:
        if isinstance(found := reference_of(member), str):
            return DefaultCheck(f"it cannot run on the CPU, so nothing says which config is right: {found}")
        references.append((member, found))

    def check(member: Dispatch, reference: DispatchOutputs, built: Built) -> Failure | None:
        if isinstance(built, Failure):
            return built
        return evaluator.on_device(lambda runner: runner.check_against(member, reference, built))

    def failures_of(configs: Sequence[Config]) -> list[Failure | None]:
        """Return how each config fails in the first member in which it does."""
        candidate = task.candidate if task else Candidate
        built = iter(evaluator.build([candidate(m, config) for config in configs for m in members]))
        rows = [[check(*pair, next(built)) for pair in references] for _ in configs]
        return [next(filter(None, row), None) for row in rows]

    [fault] = failures_of([DEFAULT])
    if fault is None:
        return DefaultCheck("the default agrees with the CPU", cleared=True)
    if all(failures := failures_of(repairs[:1])):
        failures += failures_of(repairs[1:])
    repair = next((config for config, failure in zip(repairs, failures, strict=False) if not failure), None)
    if repair is None:
        return DefaultCheck("neither the default nor a candidate agrees with the CPU", fault=fault)
    if fault.status == "wrong_result":
        finding = "IREE MISCOMPILES it: with its own config, it disagrees with the CPU"
        return DefaultCheck(finding, repair, fault)
    return DefaultCheck(f"IREE's own config {failure_phrase(fault.status)}: {fault.message}", repair, fault)
