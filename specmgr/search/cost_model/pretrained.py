"""The pretrained cost model: a network, and regressions that learn its errors in one space and across dispatches.

`benchmarks/train_cost_model.py` makes the file of weights from the spaces in `benchmarks/spaces/wide`.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from specmgr.core.records import Knobs, tiles
from specmgr.search.cost_model import WORST_ESTIMATE_LOG2, Features, Prediction, Rows, Setting, slowdowns
from specmgr.search.space import Column, Descriptors, Estimate, Space

WEIGHTS = Path(__file__).with_name("network.npz")

# The ridge penalty. It is high, since most of the network's errors are particular to one shape.
_PENALTY = 150.0
# A dispatch counts for at most this many trials, so that the one with the longest search does not decide for all.
_MOST_TRIALS_OF_A_DISPATCH = 32
# The prior takes this share of the analytic estimate too, which holds where the network has seen nothing alike.
_ESTIMATE_SHARE = 0.15
# These are standard deviations, in log2 of time: of the prior's error, of its slope, and of a timing.
_ERROR, _SLOPE_ERROR, _NOISE = 0.2, 0.3, 0.04
# Errors are alike for configs whose descriptors are closer than this, in units of their usual spread.
_LENGTH = 6.0
# A fit takes the cube of the trials in time, so it uses only so many: the fastest half, and the latest.
_MOST_TRIALS = 256
# With a prior this good, exploring pays less than it does for the forest, so the uncertainty is scaled down.
_CAUTION = 0.67
# The descriptors that each fine knob sets. It changes no others.
_FINE_KNOBS = {
    "unpadded_banks": ("unpadded_banks",),
    "reorder": ("reorder",),
    "promotion": ("swizzle",),
    "promote_operands": ("promotes_0", "promotes_1", "promotes_2"),
}

Weights = NDArray[np.float32]
_threads = functools.cache(ThreadpoolController)


@dataclass(frozen=True, eq=False)
class Network:
    """A few small perceptrons, whose mean predicts a config's log2 time up to a constant.

    The first axis of each layer's weights is the perceptron.
    """

    names: NDArray[np.str_]
    """The descriptors that are its inputs."""
    mean: Weights
    scale: Weights
    spread: Weights
    """How much each descriptor usually varies within one space."""
    first: Weights
    first_bias: Weights
    second: Weights
    second_bias: Weights
    last: Weights

    def rows(self, descriptors: Descriptors) -> Rows:
        """Put descriptors in the order of the inputs. One that a kind of op does not have is 0."""
        absent = np.zeros(len(descriptors["cost"]))
        return np.column_stack([descriptors.get(name, absent) for name in self.names]).astype(np.float32)

    def predict(self, rows: Rows) -> Column:
        hidden = np.maximum((rows - self.mean) / self.scale @ self.first + self.first_bias, 0)
        hidden = np.maximum(hidden @ self.second + self.second_bias, 0)
        return np.asarray((hidden @ self.last).mean(axis=0)[:, 0], np.float64)

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **{field.name: getattr(self, field.name) for field in fields(self)})


@functools.cache
def load_network(path: Path = WEIGHTS) -> Network:
    with np.load(path, allow_pickle=False) as arrays:
        return Network(**arrays)


def fine_descriptors(points: Sequence[Knobs]) -> dict[str, Column]:
    promoted = [tiles(point, "promote_operands") for point in points]
    return {
        **{name: np.array([name in p for p in points], float) for name in ("unpadded_banks", "reorder")},
        "swizzle": np.array([point.get("promotion") == "swizzle" for point in points], float),
        **{f"promotes_{index}": np.array([index in own for own in promoted], float) for index in range(3)},
    }


class Experience:
    """A ridge regression of the network's errors on the descriptors, for each group of similar ops."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, dict[Hashable, tuple[Column, Column]]] = defaultdict(dict)

    def record(self, group: Hashable, source: Hashable, rows: Rows, errors: Column) -> None:
        """Store a dispatch's errors in place of its earlier ones. Its scale is its own, so only differences count."""
        centered = (rows - rows.mean(axis=0)).astype(np.float64)
        weight = min(_MOST_TRIALS_OF_A_DISPATCH / len(rows), 1)
        self._sums[group][source] = weight * centered.T @ centered, weight * centered.T @ errors

    def slopes(self, group: Hashable, without: Hashable, width: int) -> Column:
        """Return how the error grows with each descriptor, going by all dispatches but one."""
        others = [sums for source, sums in self._sums[group].items() if source is not without]
        matrix = sum((sums[0] for sums in others), _PENALTY * np.eye(width))
        return np.linalg.solve(matrix, sum((sums[1] for sums in others), np.zeros(width))).astype(np.float64)


class DescribedFeatures(Features):
    """Encodes configs as the network's inputs, which mean the same in every space."""

    def __init__(self, space: Space, network: Network | None = None) -> None:
        super().__init__(space)
        self.network = network or load_network()
        self._described = self.of_outsiders(space.tilings)

    def of_outsiders(self, points: Sequence[Knobs]) -> Rows:
        assert self._space.describe is not None
        return self.network.rows(self._space.describe(points))

    def with_settings(self, indices: NDArray[np.intp], settings: frozenset[Setting]) -> Rows:
        rows, names = self._described[indices], self.network.names.tolist()
        for knob, value in (setting for setting in settings if setting in self.offered):
            changed, offered = fine_descriptors([{knob: value}]), self.offered[knob, value][indices]
            for name in _FINE_KNOBS.get(knob, ()):
                rows[offered, names.index(name)] = changed[name][0]
        return rows


class Prior:
    """Predicts log2 slowdowns from the network and the estimate, relative to the best of the rows it is made from."""

    def __init__(self, network: Network, rows: Rows) -> None:
        self._network, names = network, network.names.tolist()
        self._cost = names.index("cost")
        self._least_cost, self._least = rows[:, self._cost].min(), 0.0
        self._least = float(self.predict(rows).min())
        self.group = tuple(bool(rows[:, names.index(name)].any()) for name in ("reuse", "attention"))
        """Which of the three estimates its ops have: that of matmuls, of attention, or of thread tiles."""

    def predict(self, rows: Rows) -> Column:
        estimate = (rows[:, self._cost] - self._least_cost).clip(max=WORST_ESTIMATE_LOG2)
        mixed = (1 - _ESTIMATE_SHARE) * self._network.predict(rows) + _ESTIMATE_SHARE * estimate
        return np.asarray(mixed - self._least, np.float64)


class PretrainedCosts(Features):
    """The usual features of a space, with the pretrained prior in place of the analytic estimate."""

    _prior: Prior | None = None

    def _costs(self, points: Sequence[Knobs], estimate: Estimate) -> Column:
        assert self._space.describe is not None
        rows = load_network().rows(self._space.describe(points))
        with _one_thread():
            self._prior = self._prior or Prior(load_network(), rows)  # The first call has all the tilings.
            return np.exp2(self._prior.predict(rows))


def learn_from(experience: Experience, space: Space, points: Sequence[Knobs], times_us: Column) -> None:
    """Add the trials of a dispatch that this run does not search."""
    assert space.describe is not None
    rows = (network := load_network()).rows(space.describe(points))
    prior = Prior(network, rows)
    errors = slowdowns(times_us) - prior.predict(rows)
    experience.record(prior.group, object(), rows / network.spread, errors)


class PretrainedModel:
    """A `CostModel` that is useful before any trial. It shares what it learns through `experience`."""

    def __init__(self, features: DescribedFeatures, experience: Experience | None = None) -> None:
        self._spread, self._experience = features.network.spread, experience or Experience()
        tilings = features.with_settings(np.arange(len(features.tilings)), frozenset())
        with _one_thread():
            self._prior = Prior(features.network, tilings)
        self._center = tilings.mean(axis=0)
        self._fit: tuple[Rows, Column, NDArray[np.float64], Column] | None = None
        self._slopes: Column = np.zeros(len(self._spread))

    def update(self, rows: Rows, times_us: Column) -> None:
        with _one_thread():
            self._slopes = self._experience.slopes(self._prior.group, self, len(self._spread))
            if not np.isfinite(times_us).any():
                return
            fastest = np.argsort(times_us, kind="stable")[: _MOST_TRIALS // 2]
            kept = np.union1d(fastest, np.arange(len(rows))[-_MOST_TRIALS // 2 :])
            inputs, prior = self._inputs(rows[kept])
            errors = slowdowns(times_us[kept]) - prior
            self._experience.record(self._prior.group, self, inputs, errors)
            covariance = _covariance(inputs, prior, inputs, prior) + _NOISE**2 * np.eye(len(kept))
            inverse = np.linalg.inv(covariance).astype(np.float64)
            self._fit = inputs, prior, inverse, inverse @ (errors - inputs @ self._slopes)

    def predict(self, rows: Rows) -> Prediction:
        with _one_thread():
            inputs, prior = self._inputs(rows)
            mean = prior + inputs @ self._slopes
            if self._fit is None:
                return Prediction(mean, np.zeros(len(rows)))
            known, known_prior, inverse, weights = self._fit
            cross = _covariance(inputs, prior, known, known_prior)
            variance = 1 + _ERROR**2 + (_SLOPE_ERROR * prior) ** 2 - (cross @ inverse * cross).sum(axis=1)
            return Prediction(mean + cross @ weights, _CAUTION * np.sqrt(variance.clip(min=0)))

    def _inputs(self, rows: Rows) -> tuple[Rows, Column]:
        return (rows - self._center) / self._spread, self._prior.predict(rows)


def _covariance(one: Rows, one_prior: Column, other: Rows, other_prior: Column) -> NDArray[np.float64]:
    """Add up an unknown offset, an error in the prior's slope, and a Matérn kernel of the descriptors."""
    squares = np.square(one).sum(axis=1)[:, None] + np.square(other).sum(axis=1) - 2 * one @ other.T
    distance = np.sqrt(3 * squares.clip(min=0)) / np.float32(_LENGTH)
    matern = (1 + distance) * np.exp(-distance)
    return np.asarray(1 + _SLOPE_ERROR**2 * np.outer(one_prior, other_prior) + _ERROR**2 * matern)


def _one_thread() -> AbstractContextManager[object]:
    """Keep BLAS to one thread. The compilers hold every core, so more threads would only wait for each other."""
    limited: AbstractContextManager[object] = _threads().limit(limits=1, user_api="blas")
    return limited
