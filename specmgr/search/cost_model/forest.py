"""The default cost model: a forest of randomized trees learns where the analytic estimate is wrong."""

import importlib
import threading
from typing import Any

import numpy as np

from specmgr.search.cost_model import AnalyticModel, Features, Prediction, Rows, slowdowns
from specmgr.search.space import Column

# The model is fitted again for each batch. This many trees take a few milliseconds, and give a steady spread.
_TREES = 32


def preload(wait: bool = False) -> None:
    """Start importing scikit-learn, which takes a core for a second or two."""
    importing = threading.Thread(target=importlib.import_module, args=("sklearn.tree",), daemon=True)
    importing.start()
    if wait:
        importing.join()


class ForestModel:
    """A `CostModel` that adds the mean of its trees to the estimate, and takes their spread as uncertainty."""

    def __init__(self, features: Features, seed: int) -> None:
        self._prior = AnalyticModel(features, seed)
        self._state = np.random.RandomState(seed)
        self._trees: list[Any] = []

    def update(self, rows: Rows, times_us: Column) -> None:
        from sklearn.tree import ExtraTreeRegressor

        errors = slowdowns(times_us) - self._prior.predict(rows).slowdown
        trees = (ExtraTreeRegressor(max_features=0.5, random_state=self._state) for _ in range(_TREES))
        self._trees = [tree.fit(rows, errors, check_input=False) for tree in trees]

    def predict(self, rows: Rows) -> Prediction:
        rows = np.ascontiguousarray(rows, np.float32)
        guesses = [tree.predict(rows, check_input=False) for tree in self._trees]
        errors = np.array(guesses or [np.zeros(len(rows))])
        return Prediction(self._prior.predict(rows).slowdown + errors.mean(axis=0), errors.std(axis=0))
