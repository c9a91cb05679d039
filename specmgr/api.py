"""specmgr's public interface: one function for each command. Each returns its result and prints nothing."""

from specmgr.check import CheckResult, RuleMatches, check
from specmgr.compare import BenchResult, Measurement, bench
from specmgr.database.merge import MergedStore, MergeResult, db_merge
from specmgr.database.upkeep import PruneResult, RunSummary, StoreListing, db_list, db_prune
from specmgr.doctor import DoctorCheck, DoctorResult, doctor
from specmgr.errors import Diagnostic, InputError, SpecmgrError, UntestedReleaseWarning
from specmgr.materialize import MaterializeResult, materialize
from specmgr.options import ModelOptions, Options
from specmgr.project.named_models import Project, ProjectModel
from specmgr.project.project_check import check_project
from specmgr.project.project_file import load_project
from specmgr.report import report
from specmgr.results import (
    CheckBasis,
    DispatchResult,
    ImportResult,
    ModelResult,
    OptionResult,
    PipelineResult,
    Progress,
    Remaining,
    SearchResult,
    SizeResult,
    TuneResult,
    VariantResult,
)
from specmgr.specs.apply import Choice
from specmgr.specs.diff import ChangedRule, DiffResult, diff
from specmgr.specs.link import LinkResult, link
from specmgr.specs.link_inputs import LeftOutRule
from specmgr.specs.lint.check_results import RuleUse
from specmgr.specs.lint.finding_formats import format_findings
from specmgr.specs.show import ShownRule, ShowResult, show
from specmgr.specs.spec import Finding
from specmgr.timer import Timing
from specmgr.tune import tune
from specmgr.tune_commands import tune_commands
from specmgr.tuner.export_spec import ExportedDispatch, ExportResult, db_export
from specmgr.upgrade import RuleReport, UpgradedSpec, UpgradeResult, upgrade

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
    "ImportResult",
    "InputError",
    "LeftOutRule",
    "LinkResult",
    "MaterializeResult",
    "Measurement",
    "MergeResult",
    "MergedStore",
    "ModelOptions",
    "ModelResult",
    "OptionResult",
    "Options",
    "PipelineResult",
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
    "load_project",
    "materialize",
    "report",
    "show",
    "tune",
    "tune_commands",
    "upgrade",
]
