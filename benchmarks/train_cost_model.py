"""Train the cost model that specmgr ships, on recorded spaces. This needs no GPU.

With --folds, it ships nothing. It replays each space with a network that was trained on the other folds alone.
"""

import argparse
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import WIDE_SPACES
from recordings import OTHERS, Recording

from specmgr.options import Options
from specmgr.search.cost_model.pretrained import WEIGHTS, Network
from specmgr.search.guided import PretrainedGuided

PERCEPTRONS, WIDTH = 4, 64
STEPS, RATE, DECAY = 400, 0.01, 2.0
# A failed or very slow config is only known to take at least this many times the best.
WORST_SLOWDOWN = 3
# Errors beyond this, in log2 of time, count linearly.
HUBER = 0.15


def train(recordings: Sequence[Recording]) -> Network:
    """Fit log2 times up to an offset for each space. A config weighs less with the square of its slowdown."""
    described = [one.task.space.describe(one.task.space.tilings) for one in recordings]
    names = sorted({name for own in described for name in own})
    tables = [np.column_stack([own.get(name, 0 * own["cost"]) for name in names]) for own in described]
    times = [one.times_us() for one in recordings]
    targets = np.log2(np.concatenate([np.minimum(own / own.min(), WORST_SLOWDOWN) for own in times]))
    spaces = np.repeat(np.arange(len(times)), list(map(len, times)))
    rows = np.vstack(tables)
    mean, scale = rows.mean(axis=0), rows.std(axis=0).clip(min=0.3)
    spread = np.sqrt(np.mean([table.var(axis=0) for table in tables], axis=0)).clip(min=0.35)
    inputs = ((rows - mean) / scale).astype(np.float32)
    fitted = [fit_perceptron(inputs, targets, spaces, seed) for seed in range(PERCEPTRONS)]
    arrays = (mean, scale, spread, *map(np.stack, zip(*fitted, strict=True)))
    return Network(np.array(names), *(array.astype(np.float32) for array in arrays))


def fit_perceptron(
    inputs: np.ndarray, targets: np.ndarray, spaces: np.ndarray, seed: int
) -> list[np.ndarray]:
    """Run AdamW on the whole data, with a rate that rises and then falls."""
    generator = np.random.default_rng(seed)

    def initial(fan_in: int, *shape: int) -> np.ndarray:
        return (generator.uniform(-1, 1, shape) / fan_in**0.5).astype(np.float32)

    count, half = inputs.shape[1], WIDTH // 2
    layers = [initial(count, count, WIDTH), initial(count, 1, WIDTH), initial(WIDTH, WIDTH, half)]
    layers += [initial(WIDTH, 1, half), initial(half, half, 1)]
    moments = [(np.zeros_like(layer), np.zeros_like(layer)) for layer in layers]
    for step in range(1, STEPS + 1):
        rate = RATE * np.sin(np.pi / 2 * np.interp(step / STEPS, [0, 0.3, 1], [0.1, 1, 0])) ** 2
        for layer, gradient, (mean, square) in zip(
            layers, gradients(layers, inputs, targets, spaces), moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            change = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            layer -= rate * (change + DECAY * layer)
    return layers


def gradients(
    layers: list[np.ndarray], inputs: np.ndarray, targets: np.ndarray, spaces: np.ndarray
) -> list[np.ndarray]:
    first, first_bias, second, second_bias, last = layers
    one = np.maximum(inputs @ first + first_bias, 0)
    two = np.maximum(one @ second + second_bias, 0)
    weights = 4.0**-targets

    def space_means(values: np.ndarray) -> np.ndarray:
        return (np.bincount(spaces, values) / np.bincount(spaces, weights))[spaces]

    errors = (two @ last)[:, 0] - targets
    errors -= space_means(weights * errors)
    errors = np.where(targets < np.log2(WORST_SLOWDOWN), errors, np.minimum(errors, 0))
    slopes = weights * np.clip(errors / HUBER, -1, 1) / len(errors)
    to_last = (slopes - weights * space_means(slopes)).astype(np.float32)[:, None]
    to_two = to_last @ last.T * (two > 0)
    to_one = to_two @ second.T * (one > 0)
    return [inputs.T @ to_one, to_one.sum(axis=0), one.T @ to_two, to_two.sum(axis=0), two.T @ to_last]


def cross_validate(recordings: Sequence[Recording], folds: int, seeds: int) -> None:
    scores = {}
    for fold in range(folds):
        network = train([one for index, one in enumerate(recordings) if index % folds != fold])
        for search, trials in ((s, t) for s in ("guided", "forest", "estimate") for t in (8, 16, 24, 48)):
            strategy = (
                functools.partial(PretrainedGuided, network=network) if search == "guided" else OTHERS[search]
            )
            found = (
                one.score(Options(trials=trials, seed=seed), strategy)
                for one in recordings[fold::folds]
                for seed in range(seeds)
            )
            scores.setdefault(search, {}).setdefault(trials, []).extend(found)
    for search, by_trials in scores.items():
        print(
            f"{search:10}", *(f"{trials}: {statistics.fmean(own):.3f}" for trials, own in by_trials.items())
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", metavar="FILE", type=Path, nargs="*", default=sorted(WIDE_SPACES.glob("*.gz"))
    )
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    parser.add_argument("--folds", type=int)
    parser.add_argument("--seeds", type=int, default=3, help="for each replay")
    options = parser.parse_args()
    recordings = list(map(Recording.load, options.files))
    if options.folds:
        cross_validate(recordings, options.folds, options.seeds)
    else:
        train(recordings).save(options.output)


if __name__ == "__main__":
    main()
