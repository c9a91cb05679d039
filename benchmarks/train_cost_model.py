"""Train the cost model that specmgr ships, on recorded spaces. This needs PyTorch, but no GPU.

With --folds, it ships nothing. It replays each space with a network that was trained on the other folds alone.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from common import WIDE_SPACES
from recordings import OTHERS, Recording
from torch import nn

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
    """Fit the perceptrons to the log2 times of the recorded spaces, and return them as NumPy arrays."""
    described = [one.task.space.describe(one.task.space.tilings) for one in recordings]
    names = sorted({name for own in described for name in own})
    tables = [
        np.column_stack([own.get(name, np.zeros_like(own["cost"])) for name in names]) for own in described
    ]
    times = [one.times_us() for one in recordings]
    slowdowns = torch.tensor(np.concatenate([own / own.min() for own in times]), dtype=torch.float32)
    spaces = torch.tensor(np.repeat(np.arange(len(times)), list(map(len, times))))
    rows = np.vstack(tables)
    mean, scale = rows.mean(axis=0), rows.std(axis=0).clip(min=0.3)
    spread = np.sqrt(np.mean([table.var(axis=0) for table in tables], axis=0)).clip(min=0.35)
    inputs = torch.tensor((rows - mean) / scale, dtype=torch.float32)
    fitted = [fit_perceptron(inputs, slowdowns, spaces, seed) for seed in range(PERCEPTRONS)]
    arrays = {"mean": mean, "scale": scale, "spread": spread}
    arrays |= {layer: np.stack([own[layer] for own in fitted]) for layer in fitted[0]}
    return Network(np.array(names), **{name: array.astype(np.float32) for name, array in arrays.items()})


def fit_perceptron(
    inputs: torch.Tensor, slowdowns: torch.Tensor, spaces: torch.Tensor, seed: int
) -> dict[str, np.ndarray]:
    """Run AdamW on the whole data, with a rate that rises and then falls. Return the layers as `Network` has them."""
    torch.manual_seed(seed)
    first, second = nn.Linear(inputs.shape[1], WIDTH), nn.Linear(WIDTH, WIDTH // 2)
    last = nn.Linear(WIDTH // 2, 1, bias=False)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=STEPS, cycle_momentum=False)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model(inputs)[:, 0], slowdowns, spaces).backward()
        optimizer.step()
        schedule.step()
    layers = {"first": first.weight.T, "second": second.weight.T, "last": last.weight.T}
    layers |= {"first_bias": first.bias[None], "second_bias": second.bias[None]}
    return {name: layer.detach().numpy() for name, layer in layers.items()}


def loss(predicted: torch.Tensor, slowdowns: torch.Tensor, spaces: torch.Tensor) -> torch.Tensor:
    """Compare log2 times up to an offset for each space. A config weighs less with the square of its slowdown."""
    capped = slowdowns.clamp(max=WORST_SLOWDOWN)
    errors, weights = predicted - capped.log2(), capped**-2
    zeros = torch.zeros(int(spaces.max()) + 1)
    offsets = zeros.index_add(0, spaces, weights * errors) / zeros.index_add(0, spaces, weights)
    errors = errors - offsets[spaces]
    # Predicting that a capped config is even slower is no error.
    errors = torch.where(slowdowns < WORST_SLOWDOWN, errors, errors.clamp(max=0))
    each = nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=HUBER)
    return (weights * each).mean()


def cross_validate(recordings: Sequence[Recording], folds: int, seeds: int) -> None:
    scores = {}
    for fold in range(folds):
        network = train([one for index, one in enumerate(recordings) if index % folds != fold])
        strategies = {"guided": functools.partial(PretrainedGuided, network=network), **OTHERS}
        for search, trials in itertools.product(("guided", "forest", "estimate"), (8, 16, 24, 48)):
            found = (
                one.score(Options(trials=trials, seed=seed), strategies[search])
                for one in recordings[fold::folds]
                for seed in range(seeds)
            )
            scores.setdefault(search, {}).setdefault(trials, []).extend(found)
    for search, by_trials in scores.items():
        means = " ".join(f"{trials}: {statistics.fmean(own):.3f}" for trials, own in by_trials.items())
        print(f"{search:10} {means}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    recorded = sorted(WIDE_SPACES.glob("*.gz"))
    parser.add_argument("files", metavar="FILE", type=Path, nargs="*", default=recorded)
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
