"""specmgr's public interface: one function for each command. Each returns its result and prints nothing."""

from specmgr.bench import Timing
from specmgr.commands.bench import bench
from specmgr.commands.bench_results import BenchResult, Measurement, ProfileTotal
from specmgr.commands.check import check
from specmgr.commands.db import (
    MergedStore,
    MergeResult,
    PruneResult,
    RunSummary,
    StoreListing,
    db_list,
    db_merge,
    db_prune,
)
from specmgr.commands.db_export import ExportedDispatch, ExportResult, db_export
from specmgr.commands.doctor import DoctorCheck, DoctorResult, doctor
from specmgr.commands.link import link
from specmgr.commands.load import LoadedModel, load
from specmgr.commands.project import Project, ProjectModel
from specmgr.commands.project.check import check_project
from specmgr.commands.project.file import load_project
from specmgr.commands.report import report
from specmgr.commands.show import ChangedRule, DiffResult, ShownRule, ShowResult, diff, show
from specmgr.commands.tune import tune, tune_commands
from specmgr.commands.upgrade import RuleReport, UpgradedSpec, UpgradeResult, upgrade
from specmgr.core.errors import Diagnostic, InputError, SpecmgrError, UntestedReleaseWarning
from specmgr.materialize import MaterializeResult, materialize
from specmgr.options import ModelOptions, Options
from specmgr.results import (
    CheckBasis,
    DispatchResult,
    FunctionResult,
    ImportResult,
    ModelResult,
    OptionResult,
    PipelineResult,
    Progress,
    Remaining,
    SearchResult,
    SizeResult,
    TuneResult,
    UnprovedError,
    VariantResult,
)
from specmgr.specs.apply import Choice
from specmgr.specs.link import LeftOutRule, LinkResult
from specmgr.specs.lint.results import CheckResult, RuleMatches, RuleUse, format_findings
from specmgr.specs.spec import Finding

__all__ = [
    "BenchResult",
    "ChangedRule",
    "CheckBasis",
    "CheckResult",
    "Choice",
    "Diagnostic",
    "DiffResult",
    "DispatchResult",
    "DoctorCheck",
    "DoctorResult",
    "ExportResult",
    "ExportedDispatch",
    "Finding",
    "FunctionResult",
    "ImportResult",
    "InputError",
    "LeftOutRule",
    "LinkResult",
    "LoadedModel",
    "MaterializeResult",
    "Measurement",
    "MergeResult",
    "MergedStore",
    "ModelOptions",
    "ModelResult",
    "OptionResult",
    "Options",
    "PipelineResult",
    "ProfileTotal",
    "Progress",
    "Project",
    "ProjectModel",
    "PruneResult",
    "Remaining",
    "RuleMatches",
    "RuleReport",
    "RuleUse",
    "RunSummary",
    "SearchResult",
    "ShowResult",
    "ShownRule",
    "SizeResult",
    "SpecmgrError",
    "StoreListing",
    "Timing",
    "TuneResult",
    "UnprovedError",
    "UntestedReleaseWarning",
    "UpgradeResult",
    "UpgradedSpec",
    "VariantResult",
    "bench",
    "check",
    "check_project",
    "db_export",
    "db_list",
    "db_merge",
    "db_prune",
    "diff",
    "doctor",
    "format_findings",
    "link",
    "load",
    "load_project",
    "materialize",
    "report",
    "show",
    "tune",
    "tune_commands",
    "upgrade",
]
