"""What was released keeps working. A later release may only add to it."""

import json

import pytest

from specmgr.api import report

from support.interface import interface
from support.paths import ROOT
from support.stored_runs import from_fixture

RELEASES = sorted((ROOT / "tests/released").glob("*.json"))


def breaks(released, current, path=""):
    """Yield each part of a released interface that the current one lacks or has changed."""
    if path.endswith(".parameters"):
        required = {parameter["name"] for parameter in released if parameter["default"] == "required"}
        # A parameter may come to be optional.
        current = [one | {"default": "required"} if one["name"] in required else one for one in current]
        positional = [parameter for parameter in released if parameter["kind"] != "KEYWORD_ONLY"]
        added = [parameter for parameter in current if parameter not in released]
        kept = current[: len(positional)] == positional and all(
            parameter in current for parameter in released
        )
        if not kept or any(parameter["default"] == "required" for parameter in added):
            yield path
    elif isinstance(released, dict):
        for key, value in released.items():
            yield from breaks(value, current[key], f"{path}.{key}") if key in current else [f"{path}.{key}"]
    elif path.endswith(".usage"):  # An option may come to take more values, or to be optional.
        repeating = released.replace("repeats False", "repeats True")
        if current not in (released, repeating, released.replace("required True", "required False")):
            yield path
    elif not (set(released) <= set(current) if isinstance(released, list) else released == current):
        yield path


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_signature_field_and_option_is_still_there(release):
    assert list(breaks(json.loads(release.read_text()), interface())) == []


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda now: now["api"].pop("link"), ".api.link"),
        (lambda now: now["api"]["bench"]["parameters"].reverse(), ".api.bench.parameters"),
        (lambda now: now["api"]["TuneResult"]["fields"].remove("spec"), ".api.TuneResult.fields"),
        (lambda now: now["api"]["Timing"]["parameters"][0].update(name="clock"), ".api.Timing.parameters"),
        (
            lambda now: now["api"]["ModelResult"]["words"]["verdict"].remove("same"),
            ".api.ModelResult.words.verdict",
        ),
        (
            lambda now: now["commands"]["tune"]["--output"]["spellings"].remove("-o"),
            ".commands.tune.--output.spellings",
        ),
    ],
)
def test_a_break_is_noticed(change, path):
    change(current := json.loads(json.dumps(interface())))
    assert list(breaks(json.loads(RELEASES[0].read_text()), current)) == [path]


def test_an_export_has_the_released_keys(tmp_path):
    exported = json.loads(report(from_fixture(tmp_path), format="json"))
    assert exported.keys() >= {"run", "started", "model", "setup", "trials"}
    assert list(exported["trials"][0])[:17] == [
        *("dispatch", "kind", "calls", "run", "elapsed_s", "default", "status", "median_us", "samples"),
        *("registers", "spill_bytes", "shared_bytes", "compile_s", "device", "message", "knobs", "config"),
    ]
