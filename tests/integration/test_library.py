"""Libraries for several chips, and `show` and `diff`."""

import json

import pytest

from specmgr.api import check, materialize, upgrade
from specmgr.commands.link import link_library
from specmgr.commands.show import diff_sources, show_sources
from specmgr.commands.upgrade.draft import write_draft
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.worker import Worker
from specmgr.generators.rules import emit_spec
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import bytecode
from specmgr.iree.target.attributes import PRODUCTS, known_chip

from support import models
from support.spec_kit import (
    ENTRY_FORMS,
    EXAMPLES,
    MODEL,
    OP,
    conditions,
    config,
    matcher,
    rule,
    sources,
    spec,
    tiles,
)

# Releases up to 0.2 marked a repair with these words alone.
REPAIR_NOTE = "keep this rule, since IREE's own config is wrong or does not compile"
USER = {"rows_2048_user_config": 256}
ONLY_GFX950 = ("MFMA_F32_16x16x16_F16", "MFMA_F32_16x16x32_F16")


@pytest.fixture(scope="module")
def worker():
    with Worker(Compiler) as started:
        yield started


@pytest.fixture
def link(worker):
    return lambda *specs, target=None, drop=(): worker.call(link_library, sources(*specs), target, drop)


@pytest.fixture
def show(worker):
    return lambda *specs: worker.call(show_sources, sources(*specs)).rules


@pytest.fixture
def diff(worker):
    return lambda old, new: worker.call(diff_sources, sources(old), sources(new))


def tuned_for(target, *rules, header=""):
    return f"// target: {target}\n{header}\n{spec(*rules)}"


GFX950 = tuned_for("gfx950", rule("wide", 512, 128), rule("tall", 1024, 128))
MI300X = tuned_for("mi300x", rule("wide", 512, 64))
SM_80 = tuned_for("sm_80", rule("wide", 512, 32))
ANY_CHIP = spec(rule("turned", 512, 32, transposed=True))


def as_bytecode(compiler, text):
    return bytecode(compiler.parse(text))


def arches(compiler, names):
    return {chip.arch for chip in map(known_chip, names) if chip}


@pytest.mark.slow
def test_each_chip_gets_only_its_own_rules_from_one_library(link):
    library = link(SM_80, GFX950, MI300X, ANY_CHIP)
    shared = USER | {"rows_512_transposed": 32}
    assert tiles(library.text, "gfx942") == {"rows_512": 64} | shared
    assert tiles(library.text, "mi355x") == {"rows_512": 128, "rows_1024": 128} | shared
    assert tiles(library.text, "sm_80") == {"rows_512": 32} | USER  # It has no MFMA.
    assert library.chips == ("gfx942", "gfx950", "sm_80")
    [warning] = library.findings
    assert warning.code == "mixed-targets" and "--target" in warning.message
    assert link(library.text).text == library.text


@pytest.mark.slow
def test_a_chip_that_the_guards_do_not_know_gets_only_the_repairs(link, tmp_path):
    repair = tuned_for("gfx942", f"\n// main: {REPAIR_NOTE}" + rule("turned", 512, 32, transposed=True))
    library = link(GFX950, MI300X, repair).text
    assert tiles(library, "gfx90a") == {"rows_512_transposed": 32} | USER
    assert tiles(library, "gfx950") == {"rows_512": 128, "rows_1024": 128} | USER
    path, flags = models.write(tmp_path, library), ["--iree-rocm-waves-per-eu=3"]
    choices = materialize(MODEL, [path], target="gfx942", compiler_flags=flags).choices
    assert {choice.rule for choice in choices} == {None, "turned"}
    [found] = check([path], target="gfx942", compiler_flags=flags).findings
    assert (found.code, found.severity) == ("ignored-spec", "error") and "--target gfx942" in found.message


def test_back_ends_are_told_apart_with_no_warning_and_one_chip_needs_no_guard(link):
    assert not link(SM_80, MI300X).findings
    one_chip = link(MI300X, tuned_for("gfx942", rule("tall", 1024, 64)), ANY_CHIP)
    assert "@is_" not in one_chip.text and one_chip.chips == ()


def test_a_chip_is_known_under_the_options_that_its_rules_were_tuned_with(link):
    flag = "--iree-rocm-waves-per-eu=3"
    with_flag = tuned_for("gfx942", rule("wide", 512, 64), header=f"// options: {flag} --iree-rocm-gone\n")
    assert "waves_per_eu = 3" not in link(GFX950, with_flag).text  # A flag of another release is no error.
    assert "waves_per_eu = 3" in link(GFX950, with_flag.replace(" --iree-rocm-gone", "")).text


@pytest.mark.slow
@pytest.mark.parametrize("arch", PRODUCTS)
def test_each_product_is_listed_under_its_chip(worker, arch):
    assert worker.call(arches, PRODUCTS[arch]) == {arch}


@pytest.mark.parametrize("form", ["text", "bytecode", "of another release"])
def test_a_library_splits_into_what_was_linked(link, diff, worker, form):
    library = link(GFX950, SM_80, MI300X).text
    if form == "bytecode":
        library = Source("library.mlirbc", worker.call(as_bytecode, library))
    elif form == "of another release":
        library = library.replace("max_workgroup_sizes", "gone")
    for target, original in (("gfx942", MI300X), ("mi350x", GFX950), ("a100", SM_80)):
        if (
            form == "bytecode" and target == "a100"
        ):  # With no comments, its rule is judged by its instruction.
            continue
        part = link(library, target=target)
        changes = diff(original, part.text)
        assert (changes.added, changes.removed, changes.changed) == ((), (), ())
        assert "@is_" not in part.text and part.rules + len(part.left_out) == 4


def test_upgrade_writes_the_guards_of_another_release_again(link, worker, show):
    library = link(GFX950, SM_80, MI300X).text
    old = library.replace("max_workgroup_sizes", "gone")
    assert worker.call(write_draft, "old.mlir", old).text == library
    assert [one.line for one in show(old)] == [
        library[: library.index(f"@{one.name}(")].count("\n") + 1 for one in show(old)
    ]


def test_a_rule_that_names_no_target_is_kept_where_its_config_can_run(link):
    only_gfx950 = spec(rule("deep", 1024, 64)).replace(*ONLY_GFX950)
    reasons = {
        target: link(ANY_CHIP, only_gfx950, target=target).left_out for target in ("gfx942", "gfx950", "cpu")
    }
    assert [(one.name, one.reason) for one in reasons["gfx942"]] == [
        ("deep", "gfx942 has no instruction MFMA_F32_16x16x32_F16")
    ]
    assert reasons["gfx950"] == () and {one.reason for one in reasons["cpu"]} == {"the config is for a GPU"}
    assert tiles(link(only_gfx950, ANY_CHIP).text) == {"rows_512_transposed": 32} | USER


def test_a_rule_that_was_merged_from_two_chips_serves_both(link, show):
    merged = "\n// from: a.mlir:3 [target: gfx950]\n// from: b.mlir:3 [target: gfx942]" + rule(
        "wide", 512, 64
    )
    assert show(spec(merged))[0].target == "gfx950, gfx942"
    assert "// target: gfx942\n" in link(spec(merged), target="gfx942").text
    assert link(spec(merged), target="gfx90a").rules == 0


def test_a_chip_that_iree_does_not_know_is_warned_of(link):
    library = link(tuned_for("gfx9999", rule("wide", 512, 128)), MI300X)
    assert tiles(library.text) == {"rows_512": 64} | USER
    assert "does not know gfx9999" in library.findings[0].message
    with pytest.raises(InputError, match="did you mean 'gfx942'"):
        link(MI300X, target="gfx9422")


@pytest.mark.parametrize(
    ("glob", "left"),
    [("wide", ["tall"]), ("@t*", ["wide", "wide_1"]), ("spec1.mlir:*", ["wide", "tall"]), ("*", [])],
)
def test_drop_removes_rules_by_name(link, show, glob, left):
    linked = link(spec(rule("wide", 512, 64, helper="own"), rule("tall", 1024, 64)), MI300X, drop=[glob])
    assert [one.name for one in show(linked.text)] == left and len(linked.left_out) == 3 - len(left)
    assert ("@own" in linked.text) == ("wide" in left)
    assert tiles(linked.text).keys() - USER == {
        "rows_1024" if name == "tall" else "rows_512" for name in left
    }
    assert ("no-rules" in [found.code for found in linked.findings]) == (not left)


def test_drop_refuses_a_misspelt_name_and_keeps_a_repair_that_no_other_replaces(link, show):
    with pytest.raises(InputError, match="'wdie' matches no rule"):
        link(MI300X, drop=["wide", "wdie"])
    repair = spec(f"\n// main: {REPAIR_NOTE}" + rule("wide", 512, 64), rule("tall", 1024, 64))
    linked = link(repair, drop=["*"])
    assert [one.name for one in show(linked.text)] == ["wide"] and [one.name for one in linked.left_out] == [
        "tall"
    ]
    assert [found.code for found in linked.findings] == ["kept-repair"]
    for rows, left in ((512, ["new"]), (1024, ["wide", "new"])):
        newer = spec(f"\n// main: {REPAIR_NOTE}" + rule("new", rows, 32))
        assert [one.name for one in show(link(repair, newer, drop=["spec0.mlir:*"]).text)] == left


def test_check_takes_a_library_for_one_of_its_chips(link, tmp_path):
    path = models.write(tmp_path, link(GFX950.replace(*ONLY_GFX950), MI300X).text)
    result = check([path], target="mi300x")
    assert result.findings == () and [one.name for one in result.rules] == ["wide_1"]


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        (
            "main: 24.1 us -> 16.1 us, 1 call, at 1x16xi64 and 8x128xi64",
            (24.1, 16.1, "1x16xi64 and 8x128xi64", False),
        ),
        (f"main and 2 more: 9.0 us -> 3.0 us, 6 calls; {REPAIR_NOTE}", (9.0, 3.0, None, True)),
        ("by hand, 2ms->1.5 ms", (2000.0, 1500.0, None, False)),
        ("f16 -> f32, 3 us", (None, None, None, False)),
    ],
)
def test_show_reads_the_gain_from_a_comment_even_after_linking(link, show, comment, expected):
    [shown] = show(link(tuned_for("gfx942", f"\n// {comment}" + rule("wide", 512, 64))).text)
    assert (shown.baseline_us, shown.tuned_us, shown.at, shown.repair) == expected
    assert (shown.kind, shown.target, shown.op) == ("contraction", "gfx942", "matmul m=512 f16xf16xf32")
    assert shown.config == "TileAndFuse tile=64x32 reduction=1 MFMA_F32_16x16x16_F16 threads=256"


@pytest.mark.parametrize(
    ("model", "op"),
    [
        (models.attention(), "attention batch=4 m=128 n=64 k1=64 k2=128 f16xf16xf16xf32"),
        (models.sums(), "reduction 256x512xf32 256xf32"),
        (models.elementwise(), "elementwise 65536xf32 65536xf32"),
    ],
    ids=["attention", "reduction", "elementwise"],
)
def test_show_and_diff_read_the_rules_that_tune_writes(show, diff, model, op):
    [task] = models.tasks(model)
    first, last = (emit_spec([task.rule(task.space.config(task.space.tilings[i]))]) for i in (0, -1))
    [shown] = show(first)
    assert (shown.kind, shown.op) == (task.representative.kind, op) and "threads=" in shown.config
    [change] = diff(first, last).changed
    assert change.knobs and "action" not in change.knobs


def bounded(name, high, tile):
    bounds = f"""%lhs = transform.get_operand %op[0] : ({OP}) -> !transform.any_value
  transform.iree.match.dim_bounds %lhs[0], umin = 1, umax = {high} : !transform.any_value"""
    return matcher(name, f"{conditions(-1)}\n  {bounds}", config(tile))


def test_diff_pairs_rules_by_what_they_match(diff):
    old = spec(
        rule("a", 512, 64), rule("b", 1024, 64), rule("c", 96, 64), bounded("d", 16, 32), bounded("e", 64, 64)
    )
    new = spec(
        *(bounded("d", 64, 64), bounded("e", 32, 32), rule("a", 1024, 128)),
        *(rule("b", 512, 64, helper="shape"), rule("c", 96, 64, transposed=True)),
        form="marked",
    )
    found = diff(old, new)
    assert [[one.name for one in rules] for rules in (found.added, found.removed)] == [["e", "c"], ["c", "d"]]
    [change] = found.changed
    assert (change.name, change.old.name, found.unchanged) == ("a", "b", 2)
    assert change.knobs == {"workgroup": ([64, 32, 0], [128, 32, 0]), "subgroup": ([2, 1, 0], [4, 1, 0])}
    assert found.added[0].op.endswith(", %0[0] 1..32")


@pytest.mark.parametrize(
    ("old", "new", "knobs"),
    [
        ("[256, 1, 1]", "[128, 2, 1]", {"workgroup_size": ([256, 1, 1], [128, 2, 1])}),
        ("promote_operands = [0, 1],", "", {"promote_operands": ([0, 1], None)}),
        (
            "_F16>",
            "_F16, col_major = true>",
            {"mma_kind": (ONLY_GFX950[0], f"{ONLY_GFX950[0]}, col_major = true")},
        ),
        ("= 64>>", '= 64, {llvm_func_attrs = {a = "2"}}>>', {"llvm_func_attrs.a": (None, "2")}),
        (
            "= 64>>",
            "= 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<prefetch_num_stages = 2>}>>",
            {"prefetch_num_stages": (None, 2)},
        ),
        (
            "transform.annotate",
            f'transform.annotate %op "tuned" : {OP}\n transform.annotate',
            {"tuned": (None, True)},
        ),
        ("// target: mi300x", "// target: gfx950", {"target": ("mi300x", "gfx950")}),
    ],
)
def test_diff_misses_no_part_of_a_config(diff, old, new, knobs):
    [change] = diff(MI300X, MI300X.replace(old, new)).changed
    assert change.knobs == knobs


@pytest.mark.parametrize("form", ENTRY_FORMS)
def test_linking_changes_no_rule(link, diff, form):
    original = spec(rule("a", 512, 64), rule("b", 1024, 64), form=form)
    same, changed = (
        diff(original, link(text).text) for text in (original, original.replace("[64, 32", "[32, 32"))
    )
    assert (same.added, same.removed, same.changed) == ((), (), ()) and same.unchanged
    assert changed.changed and all(change.knobs["workgroup"][1] == [32, 32, 0] for change in changed.changed)


def test_a_matcher_that_cannot_be_read_still_equals_itself(diff):
    unread = spec(rule("a", 512, 64, helper="shape")).replace("failures(propagate)", "failures(suppress)")
    assert diff(unread, unread).unchanged == 1
    assert len(diff(unread, unread.replace("[512]", "[1024]")).added) == 1


def test_diff_keeps_the_chips_of_a_library_apart(link, diff):
    found = diff(link(GFX950, MI300X).text, link(MI300X, GFX950.replace("[128, 32", "[64, 32", 1)).text)
    assert [(one.new.target, list(one.knobs)) for one in found.changed] == [("gfx950", ["workgroup"])]
    assert (found.added, found.removed, found.unchanged) == ((), (), 2)


@pytest.mark.slow
def test_the_commands(cli, tmp_path):
    up, down = (EXAMPLES / f"specs/{name}_projection.mlir" for name in ("up", "down"))
    (tmp_path / "gfx950.mlir").write_text(up.read_text().replace("gfx942", "gfx950").replace(*ONLY_GFX950))
    assert "--target" in cli("link", "gfx950.mlir", up, down, "-o", "library.mlir").stderr
    told = cli("link", "library.mlir", "--target", "gfx942", "--drop", "*down*", "-o", "part.mlir").stderr
    assert "(tuned for gfx950): @match_up_projection" in told and "@match_down_projection" in told
    assert "m=512 n=2048 k=512 f16xf16xf32  gfx950" in cli("show", "library.mlir").stdout
    [shown] = json.loads(cli("show", "part.mlir", "--json").stdout)["rules"]
    assert shown.keys() >= {
        "file",
        "line",
        "name",
        "kind",
        "target",
        "op",
        "config",
        "baseline_us",
        "tuned_us",
    }
    assert "mma_kind: {} -> {}".format(*ONLY_GFX950) in cli("diff", "part.mlir", "gfx950.mlir").stdout
    found = json.loads(cli("diff", "library.mlir", "part.mlir", "--json").stdout)
    assert (found["added"], len(found["removed"]), found["changed"]) == ([], 2, [])
    assert "is a model" in cli("show", EXAMPLES / "layer.mlir", status=2).stderr


@pytest.mark.slow
def test_show_reads_upgraded_public_specs(shared, show, diff, link):
    names = ("iree_2026-08_*default*", "iree_2026-08_external*", "iree_v3.4.0_*flux*", "iree_v3.4.0_docs*")
    paths = [path for name in names for path in sorted((shared / "specs").glob(name))]
    texts = [one.text for one in upgrade(paths, drop_dead=True).specs if one.text]
    assert len(texts) >= 5
    for text in texts:
        found = diff(text, link(text).text)
        assert found.unchanged == len(show(text)) and not (found.added or found.removed or found.changed)
