"""Predict how fast configs are before they run, and how fast any config could be."""

from typing import NamedTuple, Protocol

from specmgr.cost_model.features import Rows
from specmgr.spaces.space import Column


class Prediction(NamedTuple):
    """For each config, the log2 of its time over the best config's, and the standard deviation of that."""

    slowdown: Column
    uncertainty: Column


class CostModel(Protocol):
    """A model of one space. It is made from the space's `Features` and a seed, and takes rows of those features."""

    def update(self, rows: Rows, times_us: Column) -> None:
        """Learn from all the trials so far. The time of one that failed is infinite. There may be none."""

    def predict(self, rows: Rows) -> Prediction: ...
