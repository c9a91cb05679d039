"""Print findings for people, as annotations of GitHub Actions, and as a SARIF 2.1.0 log."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import quote

from specmgr import __version__
from specmgr.errors import printable, require_choice
from specmgr.specs.spec import Finding

FindingFormat = Literal["text", "github", "sarif"]

DESCRIPTIONS = {
    "parse-error": "IREE cannot parse the spec",
    "entry-point": "IREE cannot run the spec's entry point, or drops the spec",
    "stale-syntax": "The spec is for an older IREE",
    "unknown-key": "IREE ignores a key of a config",
    "unknown-annotation": "IREE ignores an annotation",
    "invalid-config": "A config does not fit its op or the chip",
    "unguarded": "A rule overwrites a config that the user wrote",
    "shadowed": "An earlier rule, or the model's own config, takes all that a rule matches",
    "unused-rule": "No entry point lists a matcher",
    "compiler-mismatch": "The spec was tuned with another compiler",
    "target-mismatch": "The spec was tuned for another target",
    "options-mismatch": "The spec was tuned under other compiler options",
    "no-match": "A rule matches nothing in any model",
    "double-match": "Rules match two ops of one dispatch",
    "compile-error": "A model does not compile with the specs",
    "missing-spec": "A model of the project has no spec for one of its targets",
}

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def format_findings(findings: Sequence[Finding], format: FindingFormat = "text") -> str:
    """Return the findings as text. For `github` and `sarif`, paths start at the root of the git repository."""
    require_choice("format", format, get_args(FindingFormat))
    if format == "sarif":
        return json.dumps(_sarif_log(findings), indent=2) + "\n"
    return "".join(f"{_annotation(found) if format == 'github' else found}\n" for found in findings)


def _in_repository(file: str) -> Path:
    """Return a path from the root of the repository, or from here if there is none. One outside it is absolute."""
    here, path = Path.cwd(), Path(file).resolve()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return path.relative_to(root) if path.is_relative_to(root) else path


def _annotation(found: Finding) -> str:
    """Spell a workflow command. The job's log shows only its message, so that has the place too."""
    path = printable(_in_repository(found.file).as_posix())
    file = path.replace("%", "%25").replace(":", "%3A").replace(",", "%2C")
    position = f",line={found.line},col={max(found.column, 1)}" if found.line else ""
    place = f"{path}:{found.line}" if found.line else path
    message = f"{place}: {printable(found.message)}".replace("%", "%25")
    return f"::{found.severity} file={file}{position},title=specmgr {found.code}::{message}"


def _sarif_log(findings: Sequence[Finding]) -> dict[str, Any]:
    rules = [
        {"id": code, **{key: {"text": f"{text}."} for key in ("shortDescription", "fullDescription", "help")}}
        for code, text in DESCRIPTIONS.items()
    ]
    driver = {"name": "specmgr", "version": __version__, "rules": rules}
    run = {"tool": {"driver": driver}, "results": list(map(_sarif_result, findings))}
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _sarif_result(found: Finding) -> dict[str, Any]:
    path = _in_repository(found.file)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
    # Code scanning needs a line even for a finding about a whole file.
    region = {"startLine": max(found.line, 1), "startColumn": max(found.column, 1)}
    # SARIF reads braces as a placeholder, and brackets that a parenthesis follows as a link.
    text = printable(found.message).replace("{", "{{").replace("}", "}}").replace("](", "] (")
    return {
        "ruleId": found.code,
        "level": found.severity,
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }
