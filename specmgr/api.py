"""specmgr's public interface: one function for each command. Each returns its result and prints nothing."""

from specmgr.bench import Timing
from specmgr.benchmark import BenchResult, Measurement, bench
from specmgr.errors import InputError, SpecmgrError
from specmgr.tune import tune
from specmgr.tuning.options import ModelOptions, Options
from specmgr.tuning.result import DispatchResult, ModelResult, Progress, SearchResult, TuneResult

__all__ = [
    "BenchResult",
    "DispatchResult",
    "InputError",
    "Measurement",
    "ModelOptions",
    "ModelResult",
    "Options",
    "Progress",
    "SearchResult",
    "SpecmgrError",
    "Timing",
    "TuneResult",
    "bench",
    "tune",
]
