"""The pretrained network: a few small perceptrons, whose mean predicts a config's log2 time up to a constant.

`benchmarks/train_cost_model.py` makes the file of weights from the spaces in `benchmarks/spaces/wide`.
"""

import functools
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from specmgr.cost_model.features import Rows
from specmgr.spaces.space import Column, Descriptors

WEIGHTS = Path(__file__).with_name("network.npz")

Weights = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Network:
    """The first axis of each layer's weights is the perceptron."""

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
