"""Tuning a model again after its sizes have changed."""

import os
import subprocess

from specmgr.api import show

from support.models import matmul, write
from support.paths import TOOLS
from support.runs import spec_with


def test_our_rules_that_no_longer_match_are_named_in_a_command_that_drops_them(hip, run_tune, tmp_path):
    users = write(tmp_path, spec_with(matmul(256, 512, 256), 64), "users.mlir")
    spec = tmp_path / "my spec.mlir"
    run_tune(matmul(512, 512, 256), output=spec, specs=[users])
    result = run_tune(matmul(1024, 512, 256), output=spec)
    [command] = (found for one in result.warnings if (found := one.partition("drop it with: ")[2]))
    new, old, theirs = (rule.name for rule in show([spec]).rules)
    assert "1024x512" in new and f"--drop {old} -o" in command

    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": TOOLS["PATH"]})
    assert [rule.name for rule in show([spec]).rules] == [new, theirs]
