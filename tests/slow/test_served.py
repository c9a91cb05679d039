"""Whole runs on models with state and several entry points."""

import json
import re

import pytest

from specmgr.api import UnprovedError

from support import served
from support.models import write

CALLS = [f"prefill,4x{served.WIDTH}", "decode:128"]
BRIEF = ("--warmup", "1", "--rep", "10", "-j1")


def test_a_prefill_and_its_decode_steps_are_one_run_whose_timing_does_not_fill_the_cache(cli, hip, tmp_path):
    write(tmp_path, served.decoder())
    project = f'[models.chat]\nfile = "model.mlir"\ncalls = {json.dumps(CALLS)}'
    write(tmp_path, project, "specmgr.toml")
    tune = ("tune", "chat", "--trials", "6", "--search", "random", "--db", "trials.db", *BRIEF)
    result = json.loads(cli(*tune, "--json").stdout)
    assert [(one["function"], one["calls"]) for one in result["functions"]] == [
        ("prefill", 1),
        ("decode", 128),
    ]
    assert sorted(one["calls"] for one in result["dispatches"]) == [1, 128]
    assert result["model"]["outputs_match"] and result["spec"]
    assert re.search(r"function +calls +untuned.*\nprefill +1 .*\ndecode +128 ", cli(*tune).stdout)

    rows = json.loads(cli("bench", "chat", *BRIEF, "--json").stdout)["results"]
    assert [row["function"] for row in rows if row["spec"]] == [None, "prefill", "decode"]
    # The command line's way to name a call replaces the project's.
    alone = cli("bench", "chat", "--function", "decode", *BRIEF, "--json")
    assert {row["function"] for row in json.loads(alone.stdout)["results"]} == {None}


def test_a_global_is_compared_with_the_cpu_s(hip, run_tune):
    """The double computes the matmul of `decode`, but not that of `prefill`, whose result only the cache holds."""
    hip.compute()
    with pytest.raises(UnprovedError, match=r"(?s)the CPU in the global @cache: .*prefill_dispatch_0"):
        run_tune(served.decoder(), calls=CALLS, trials=1)
