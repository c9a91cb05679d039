"""Upgrade a folder of old specs with `--drop-dead`, and count what survives.

Run: python benchmarks/upgrade_corpus.py FOLDER [JOBS]

An `index.tsv` in the folder, with `file` and `date` columns, picks out the specs from 2025 on.
"""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from specmgr.commands.link import link
from specmgr.commands.upgrade import RuleReport, UpgradedSpec, upgrade
from specmgr.commands.upgrade.draft import write_draft
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.release import ENTRY_MARK


def iree_loads(spec: Path) -> bool:
    """Have IREE's own passes load the spec, which drops one with no marked entry point, and run it."""
    load = f"iree-codegen-materialize-tuning-specs{{tuning-spec-path={spec}}}"
    passes = f"{load}, iree-codegen-materialize-user-configs"
    command = [Path(sys.executable).with_name("iree-opt"), f"--pass-pipeline=builtin.module({passes})"]
    done = subprocess.run(command, input=b"func.func @empty() { return }", capture_output=True, timeout=60)
    return done.returncode == 0 and ENTRY_MARK in spec.read_text()


def counts_as_an_op_rule(rule: RuleReport) -> bool:
    """A rule that no longer parses has no known kind, so it counts against the share that is proved."""
    return rule.kind != "other" or rule.status == "retune"


def main(folder: Path, jobs: int | None) -> None:
    specs = upgrade(sorted(folder.glob("*.mlir")), drop_dead=True, jobs=jobs).specs
    with tempfile.TemporaryDirectory() as scratch, Worker(Compiler) as worker:
        saved = []
        for spec in specs:
            path = Path(scratch, Path(spec.file).name)
            if spec.text is not None:
                path.write_text(spec.text)
                if iree_loads(path):
                    saved.append(path)
            describe(spec, path in saved)
        print(f"\n{len(saved)} of {len(specs)} specs load, with a rule left if they had any")
        texts = {path.name: path.read_text() for path in saved}
        settled = sum(worker.call(write_draft, name, text).text == text for name, text in texts.items())
        print(f"{settled} of {len(saved)} have nothing left to mend")
        linked = link(saved)
        Path(scratch, "linked").write_text(linked.text)
        loads = "loads" if iree_loads(Path(scratch, "linked")) else "does not load"
        print(f"they link into {linked.rules} rules ({linked.merged} more merged), in a spec that {loads}")
    dates = read_dates(folder / "index.tsv")
    recent = [spec for spec in specs if dates.get(Path(spec.file).name, "2025") >= "2025"]
    rules = [rule for spec in recent for rule in spec.rules if counts_as_an_op_rule(rule)]
    print(f"\nin the {len(recent)} specs from 2025 on:")
    for kind, total in sorted(Counter(rule.kind for rule in rules).items()):
        proved = sum(rule.proved for rule in rules if rule.kind == kind)
        print(f"  {'no longer parses' if kind == 'other' else kind}: {proved} of {total} rules proved")
    proved, pinned = sum(r.proved for r in rules), sum("keeps its shape" in r.reason for r in rules)
    print(f"  all: {proved} of {len(rules)} ({proved / max(len(rules), 1):.1%})")
    print(f"  of those, {pinned} only in a dispatch that keeps the op's shape")


def describe(spec: UpgradedSpec, loads: bool) -> None:
    statuses = ", ".join(
        f"{count} {status}" for status, count in Counter(r.status for r in spec.rules).items()
    )
    print(f"{'ok  ' if loads else 'LOST'} {Path(spec.file).name}: {statuses or 'no rules'}")
    for reason, count in Counter(rule.reason for rule in spec.rules if rule.status == "retune").items():
        print(f"       {count} x {reason}")


def read_dates(index: Path) -> dict[str, str]:
    lines = index.read_text().splitlines() if index.exists() else []
    return {row["file"]: row["date"] for row in csv.DictReader(lines, delimiter="\t")}


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else None)
