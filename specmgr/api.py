"""specmgr's public interface: one function for each command. Each returns its result and prints nothing."""

from specmgr.check import CheckResult, RuleMatches, check
from specmgr.compare import BenchResult, Measurement, bench
from specmgr.doctor import DoctorCheck, DoctorResult, doctor
from specmgr.errors import Diagnostic, InputError, SpecmgrError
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
    SearchResult,
    TuneResult,
    VariantResult,
)
from specmgr.specs.apply import Choice
from specmgr.specs.link import LinkResult, link
from specmgr.specs.lint.check_results import RuleUse
from specmgr.specs.lint.finding_formats import format_findings
from specmgr.specs.spec import Finding
from specmgr.timer import Timing
from specmgr.tune import tune
from specmgr.upgrade import RuleReport, UpgradedSpec, UpgradeResult, upgrade

__all__ = [
    "BenchResult",
    "CheckBasis",
    "CheckResult",
    "Choice",
    "Diagnostic",
    "DispatchResult",
    "DoctorCheck",
    "DoctorResult",
    "Finding",
    "ImportResult",
    "InputError",
    "LinkResult",
    "MaterializeResult",
    "Measurement",
    "ModelOptions",
    "ModelResult",
    "OptionResult",
    "Options",
    "PipelineResult",
    "Progress",
    "Project",
    "ProjectModel",
    "RuleMatches",
    "RuleReport",
    "RuleUse",
    "SearchResult",
    "SpecmgrError",
    "Timing",
    "TuneResult",
    "UpgradeResult",
    "UpgradedSpec",
    "VariantResult",
    "bench",
    "check",
    "check_project",
    "doctor",
    "format_findings",
    "link",
    "load_project",
    "materialize",
    "report",
    "tune",
    "upgrade",
]
