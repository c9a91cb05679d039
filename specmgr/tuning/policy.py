"""The thresholds that a run decides by, in one record that a test or a benchmark can replace."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specmgr.core import stats
from specmgr.core.records import Backend


@dataclass(frozen=True)
class Pace:
    """How thoroughly finalists are raced."""

    finalists: int = 3
    """The most for each task."""
    share: float = 1.0
    """How much of the usual time each race gets."""


def _by_backend(cpu: float, gpu: float) -> Mapping[Backend, float]:
    return field(default_factory=lambda: {"cpu": cpu, "hip": gpu, "cuda": gpu})


@dataclass(frozen=True)
class Policy:
    """What a run spends its trials and its time on. `core/stats.py` has the margins of a verdict."""

    # The search.
    promising: float = 1.04
    """A config within this factor of the representative's best is timed on a task's other members too."""
    clear_gain: float = 0.01
    """A smaller gain may be noise, so it does not count as progress."""
    trials_per_offer: int = 4
    """With a fixed number of trials, at most one in so many goes to a config that is not from the space."""
    generator_bias: float = 3.0
    """A generator's share of a task's trials goes by this power of its best speed."""
    compile_only_trials: int = 16
    """With nothing timed, a guided search has nothing to stop it, so it gets this many."""
    defaults_ahead: int = 4
    """Each builder compiles up to so many defaults while the search is being planned."""
    first_turn_every: int = 2
    first_turn_trials: int = 3
    """Every other batch is a small one for a task that has had no turn, however little that task matters."""
    longest_patience: int = 256
    shortest_patience: int = 24
    """A task stops after so many trials with no gain. In between, it goes by the square root of its share."""
    straggler_s: float = 3.0
    """Once all tasks have stopped, the search waits only so long for their next trial to end."""
    least_gap: float = 0.1
    """A floor is an estimate, so a task that has reached it is still taken to have this share left to gain."""
    trials_to_gain: int = 8
    slowing: float = 0.25
    """The next gain is expected to take `trials_to_gain`, plus those since the last, plus this share of all."""

    # Wrong defaults.
    fewest_disagreeing: int = 3
    """A default is in doubt once so many candidates disagree with it, if those are half as many as agree."""
    most_repairs: int = 6
    whole_on_cpu: float = 0.5
    """The CPU has this share of the budget, from when it starts, to run a whole model as its reference."""

    # Confirming the winners.
    paces: tuple[Pace, ...] = (Pace(3), Pace(2, 0.5), Pace(1, 0.2))
    """From the most thorough to the quickest. The search leaves time for the second."""
    most_attempts: int = 3
    """A task is raced again if its finalists fail the fuller check, or if noise hides their gain."""
    minor_share: float = 0.08
    """A task with less of the time has only one finalist."""
    noise: Mapping[Backend, float] = _by_backend(cpu=0.15, gpu=0.02)
    """Two of a search's timings of one config can differ by this share, so all as close to the best compete."""
    first_race: Mapping[Backend, float] = _by_backend(cpu=1.0, gpu=1 / stats.MOST_RACES)
    """A GPU's times are steady, so this share of a race decides most. A close call is raced again."""
    fallbacks: int = 8
    """If a task's finalists are slower at a size that was not tuned, so many of its other configs are tried there."""
    other_sizes_grace_s: float = 2.0
    """A race's winner may be timed at other sizes for so long after the deadline, since it is lost otherwise."""

    # The budget, in shares of it.
    least_search: float = 0.15
    least_search_after_choosing: float = 0.03
    least_confirming: float = 0.15
    """These steps get so much, however long the others take."""
    most_early_reserve: float = 0.3
    """The search leaves no more for the later steps while those would only wait for the untuned model to compile.

    Until then every core is taken twice over, so the compile times that the estimates go by are far too long.
    """
    longest_model_race: float = 0.4
    slack: float = 0.04
    """A run may go over its limit by so much before it drops any work, or says that it needs longer."""
    spare: float = 1.2
    """A limit that has to be raised gets this factor to spare, so that it is seldom raised twice."""
    hurried_s: float = 3.0
    """A run that is about to be killed spends this long on confirming, and as long on the race of the model."""

    # Choosing options. A step's end is a share of the budget.
    comparing_s_per_dispatch: float = 120.0
    """Comparing variants with Triton's kernels takes a builder about this long for each of a model's dispatches."""
    cpu_comparing_s_per_dispatch: float = 8.0
    cpu_racing_s_per_dispatch: float = 1.5
    """The same on the CPU, for comparing variants by their tuned kernels, and for racing a few whole and untuned."""
    fewest_raced: int = 2
    """That race has so many variants besides the user's own, or one for each builder if that is more."""
    most_forecasts: int = 2
    """Once this many variants that were chosen by their forecasts have failed, the others are timed."""
    first_round_end: float = 0.24
    halving_end: float = 0.32
    improving_end: float = 0.5
    racing_end: float = 0.7
    """Variants are raced as whole models only if that is likely to end by then."""
    building_end: float = 0.7
    """With `--compile-only`, variants are built whole until then."""
    shortest_step: float = 0.04
    """However late it is, a round of trials gets this share, and so does the start of some lowerings."""
    variant_race: float = 0.08
    first_trials: int = 8
    """In the first round, the tasks that matter get so many. Each round of halving doubles that."""
    round_done: float = 0.9
    """A round is over once the tasks have had this share of their trials, weighted by their times."""
    variant_finalists: int = 2
    most_improving_steps: int = 4
    trials_per_step: int = 2
    """With a fixed number of trials, options are added in only one step for so many, since noise would lead on."""
    most_failed_leaders: int = 6
    """With no time limit, the search gives up once so many leading variants have failed as whole models."""
    option_cost: Mapping[Backend, float] = _by_backend(cpu=0.02, gpu=0.01)
    """Each option has to save this share of the kernels' time, or it may be noise."""
    far_behind: float = 1.25
    """A variant that can reach no less than this many times another's time is out of the running against it."""

    # Kernels for each size, which are the last option.
    other_options: float = 0.5
    """Where there are sizes to specialize for, other options are chosen as if the budget were this share of it."""
    size_search_end: float = 0.55
    size_races_end: float = 0.66
    specializing_end: float = 0.7
    bounding_end: float = 0.8
    """Until then, a kernel whose best config loses at sizes that are not tuned may be limited to other sizes."""
    size_trials: int = 48
    last_size_trials: int = 3
    size_race: float = 0.25
    """The share of a usual race that decides which sizes share a config."""
    specialized_race: float = 0.04
    size_slack: Mapping[Backend, float] = _by_backend(cpu=1.1, gpu=1.04)
    """Sizes share a kernel if one config takes at most this many times as long as the fastest at each."""


POLICY = Policy()
