"""specmgr's public interface: one function for each command. Each returns its result and prints nothing."""

from specmgr.bench import Timing
from specmgr.benchmark import BenchResult, Measurement, bench
from specmgr.check import CheckResult, RuleMatches, check
from specmgr.errors import Diagnostic, InputError, SpecmgrError
from specmgr.materialize import MaterializeResult, materialize
from specmgr.report import report
from specmgr.specs.link import LinkResult, link
from specmgr.specs.spec import Finding
from specmgr.specs.trace import Choice
from specmgr.tune import tune
from specmgr.tuning.options import ModelOptions, Options
from specmgr.tuning.result import DispatchResult, ModelResult, Progress, SearchResult, TuneResult
from specmgr.upgrade import RuleReport, UpgradedSpec, UpgradeResult, upgrade

__all__ = [
    "BenchResult",
    "CheckResult",
    "Choice",
    "Diagnostic",
    "DispatchResult",
    "Finding",
    "InputError",
    "LinkResult",
    "MaterializeResult",
    "Measurement",
    "ModelOptions",
    "ModelResult",
    "Options",
    "Progress",
    "RuleMatches",
    "RuleReport",
    "SearchResult",
    "SpecmgrError",
    "Timing",
    "TuneResult",
    "UpgradeResult",
    "UpgradedSpec",
    "bench",
    "check",
    "link",
    "materialize",
    "report",
    "tune",
    "upgrade",
]
