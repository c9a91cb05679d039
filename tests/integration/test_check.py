import json

import pytest

from specmgr.commands.check import compile_findings, inspect
from specmgr.core.files import Source
from specmgr.generators.rules import emit_spec
from specmgr.specs.lint.results import merged

from support import models
from support.spec_kit import (
    CASES,
    EXAMPLES,
    MODEL,
    OP,
    case,
    compiler,
    conditions,
    config,
    current_public_specs,
    link,
    matcher,
    rule,
    sources,
    spec,
)

GUARD = f"transform.iree.match.has_no_lowering_config %op : {OP}\n"
GOOD = spec(matcher("match", GUARD + conditions(512), config(32)))


def check(*specs, model=None, target="gfx942"):
    worker, chip = compiler(target)
    return worker.call(inspect, sources(*specs), model and Source(str(model)), chip, target)[0]


def check_all(*specs, models=(None,), targets=("gfx942",)):
    """Check on each model and target, with the compilers that the tests share."""
    results = []
    for target in targets:
        (worker, chip), others = compiler(target), set(targets) - {target}
        for model in (path and Source(str(path)) for path in models):
            results.append(worker.call(inspect, sources(*specs), model, chip, target, None, others)[0])
    return merged(results)


def messages(result, code):
    return [found.message for found in result.findings if found.code == code]


def test_a_good_spec_has_no_finding():
    result = check(GOOD, model=MODEL)
    assert result.findings == ()
    assert [name.partition("_dispatch")[0] for name in result.rules[0].matches] == ["rows_512"]


@pytest.mark.parametrize(
    ("name", "code", "line", "words"),
    [
        ("misspelt_key", "unknown-key", 9, "did you mean 'promote_operands'?"),
        ("misspelt_annotation", "unknown-annotation", 19, "did you mean 'compilation_info'?"),
        ("too_many_threads", "invalid-config", 9, "2048 threads for 4 subgroups of 64, over the chip's 1024"),
        ("old_syntax", "stale-syntax", 13, "specmgr upgrade"),
    ],
)
def test_silent_faults_are_errors(name, code, line, words):
    [error] = [found for found in check(case(name)).findings if found.severity == "error"]
    assert (error.code, error.file, error.line) == (code, f"{name}.mlir", line)
    assert words in error.message


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("reduction =", "reductoin =", "unknown-key", "did you mean 'reduction'"),
        ("mma_kind", "mma_knd", "unknown-key", "did you mean 'mma_kind'"),
        ("promote_", "zebra, promote_", "unknown-key", "'zebra' in lowering_config, which IREE ignores"),
        ("= 64>", "= 64, {llvm_func_attr = {}}>", "unknown-key", "did you mean 'llvm_func_attrs'"),
        ('"compilation_info"', '"tuning"', "unknown-annotation", "a config goes in 'compilation_info'"),
        ("[32, 32, 0]", "[32, 32]", "invalid-config", "'workgroup' has 2 sizes, but the op has 3 loops"),
        ("[0, 0, 1]", "[0, 0, 0, 1]", "invalid-config", "'reduction' has 4 sizes, but the op has 3 loops"),
        ("[0, 0, 1]", "4", "invalid-config", "'reduction' must be a list of sizes"),
        ("[0, 1]", "[0, 5]", "invalid-config", "names operand 5"),
        ("[256, 1, 1]", "[64, 8, 1]", "invalid-config", "512 threads for 4 subgroups of 64"),
        ("subgroup_size = 64", "subgroup_size = 32", "invalid-config", "has subgroups of 64, not 32"),
        ("[0, 0, 1]", "[0, 0, 64]", "invalid-config", "131072 bytes of shared memory, over the chip's 65536"),
        (
            "MFMA_F32_16x16x16_F16",
            "WMMAR3_F32_16x16x16_F16",
            "invalid-config",
            "gfx942 has no instruction WMMAR3",
        ),
        ("MFMA_F32_16x16x16_F16", "MFMA_I32_16x16x32_I8", "invalid-config", "takes i8, but operand 0 is f16"),
        ("TileAndFuse", "VectorDistribute", "invalid-config", "needs 'subgroup_basis'"),
        ("promote_", "subgroup_m_count = 2, promote_", "stale-syntax", "specmgr upgrade"),
        (GUARD, "", "unguarded", "overwrites a config that the user wrote"),
        ("module @", "// compiler: 3.9.0\nmodule @", "compiler-mismatch", "tuned with IREE 3.9.0"),
        ("module @", "// target: gfx1100\nmodule @", "target-mismatch", "tuned for gfx1100"),
        ("dims_equal", "dims_equl", "parse-error", "dims_equl"),
        ("transform.yield\n}", "transform.yield\n}" + rule("spare", 1, 32), "unused-rule", "@spare"),
    ],
)
def test_each_kind_of_fault_is_found(old, new, code, words):
    assert old in GOOD
    assert any(words in message for message in messages(check(GOOD.replace(old, new)), code))


def test_an_instruction_of_several_blocks_is_no_fault():
    blocked = config(32).replace("16x16x16_F16", "16x16x4x4B_F16").replace("[0, 0, 1]", "[0, 0, 0, 16]")
    blocked = blocked.replace("[1, 1, 0]", "[1, 1, 1, 0]").replace("[32, 32, 0]", "[4, 32, 32, 0]")
    assert check(spec(matcher("match", GUARD, blocked))).findings == ()


def test_a_header_survives_linking():
    linked = link("// target: gfx1100\n" + GOOD, case("helper_b")).text
    assert [(found.code, found.rule) for found in check(linked).findings] == [("target-mismatch", "match")]


def test_cpu_configs_are_checked():
    text = (EXAMPLES.parent / "lit_tests/Inputs/cpu.mlir").read_text()
    assert check(text, target="cpu").findings == ()
    assert (
        "'distribution'"
        in messages(check(text.replace("distribution", "distibution"), target="cpu"), "unknown-key")[0]
    )
    assert (
        "4 sizes"
        in messages(check(text.replace("[0, 0, 1]", "[0, 0, 0, 1]"), target="cpu"), "invalid-config")[0]
    )
    assert "for a CPU" in messages(check(text), "target-mismatch")[0]


def test_a_spec_that_does_not_load_does_not_stop_the_rest():
    result = check(case("old_syntax"), spec(rule("a", 512, 32), form="legacy").replace("__kernel", "x"), GOOD)
    assert [found.code for found in result.findings] == ["stale-syntax", "entry-point"]
    assert [found.file for found in result.rules] == ["spec2.mlir"]


def test_shadowing_is_found_without_a_model():
    [found] = [f for f in check(case("helper_b"), case("legacy_entry")).findings if f.code == "shadowed"]
    assert found.file == "legacy_entry.mlir" and "helper_b.mlir:10" in found.message
    broad, narrow = rule("broad", -1, 32), rule("narrow", 512, 64)
    assert "@narrow never applies" in messages(check(spec(broad, narrow)), "shadowed")[0]
    assert not messages(check(spec(narrow, broad, rule("transposed", 512, 32, True))), "shadowed")


def test_shadowing_that_only_the_model_shows():
    result = check(
        spec(rule("narrow", 512, 32, True), rule("broad", -1, 64, True)), case("overrides_user"), model=MODEL
    )
    by_rule, by_user = messages(result, "shadowed")
    assert "@broad never applies: @narrow" in by_rule
    assert "the model sets its own config on rows_2048_user_config" in by_user


@pytest.mark.parametrize(
    ("source", "nearest", "difference"),
    [
        (case("dead_rule"), "rows_512_dispatch", "op is linalg.generic, not linalg.matmul"),
        (spec(rule("match", 640, 32, True)), "rows_512_transposed_dispatch", "m is [512], not [640]"),
        (
            spec(rule("match", 1024, 32).replace("lhs_type = f16", "lhs_type = bf16")),
            "rows_1024",
            "type is f16, not bf16",
        ),
    ],
    ids=["name", "size", "type"],
)
def test_an_idle_rule_is_told_with_the_nearest_dispatch(source, nearest, difference):
    [message] = messages(check(source, model=MODEL), "no-match")
    assert f"nearest is {nearest}" in message and message.endswith(difference)


def test_a_rule_is_dead_only_if_no_model_has_it_and_the_nearest_model_explains_that():
    layer = EXAMPLES / "layer.mlir"
    result = check_all(spec(rule("live", 1024, 32), rule("dead", 640, 32)), models=[layer, MODEL])
    [message] = messages(result, "no-match")
    assert message.startswith(f"@dead matches nothing in any of the 2 models, not even {MODEL}; nearest is")
    assert [[use.model for use in found.uses] for found in result.rules] == [[str(MODEL)], []]


def test_a_rule_that_loses_in_one_model_is_not_also_told_that_another_lacks_it():
    result = check_all(case("overrides_user"), models=[EXAMPLES / "layer.mlir", MODEL])
    assert not messages(result, "no-match")
    assert messages(result, "shadowed")[0].endswith(f"(in {MODEL})")


def test_each_target_is_checked_with_its_own_rules():
    for_rdna = GOOD.replace("MFMA_F32_16x16x16_F16", "WMMAR3_F32_16x16x16_F16")
    specs = "// target: mi300x\n" + GOOD, "// target: gfx1100\n" + for_rdna
    for given in (specs, [link(*specs).text]):
        result = check_all(*given, targets=["gfx942", "gfx1100"])
        assert (result.findings, len(result.rules), result.targets) == ((), 2, ("gfx942", "gfx1100"))
    assert {found.code for found in check_all(*specs).findings} >= {"target-mismatch", "invalid-config"}


def test_a_finding_is_told_once_and_names_its_target_unless_it_holds_for_all():
    result = check_all(GOOD.replace(GUARD, ""), targets=["gfx942", "gfx1100"])
    assert [found.code for found in result.findings] == ["unguarded", "invalid-config"]
    assert [found.message.endswith("(on gfx1100)") for found in result.findings] == [False, True]


def test_two_matches_in_one_dispatch():
    fill = matcher("fill", f'transform.match.operation_name %op ["linalg.fill"] : {OP}', config(64))
    both = spec(rule("matmul", 1024, 32), fill)
    for text, severity in [(both, "error"), (link(both).text, "warning")]:
        [found] = [f for f in check(text, model=MODEL).findings if f.code == "double-match"]
        assert found.severity == severity and "rows_1024" in found.message


@pytest.mark.slow
def test_a_config_that_does_not_compile_is_blamed_on_its_rule():
    too_big = rule("bad", 1024, 512).replace("[0, 0, 1]", "[0, 0, 16]")
    specs, model = sources(spec(rule("good", 512, 32), too_big)), Source(str(MODEL))
    worker, chip = compiler()
    _, choices = worker.call(inspect, specs, model, chip, "gfx942")
    [found] = compile_findings(worker, model, specs, choices)
    assert (found.code, found.rule) == ("compile-error", "bad") and "shared memory" in found.message


def test_the_examples_pass_strictly(cli):
    specs = sorted((EXAMPLES / "specs").glob("*.mlir"))
    report = json.loads(cli("check", *specs, "--model", EXAMPLES / "layer.mlir", "--strict", "--json").stdout)
    assert (report["target"], report["findings"]) == ("gfx942", [])
    assert [len(found["matches"]) for found in report["rules"]] == [1, 1]


@pytest.mark.slow
def test_exit_codes(cli):
    warned = cli("check", CASES / "helper_a.mlir")
    assert "helper_a.mlir:10:3: warning: " in warned.stderr
    report = json.loads(cli("check", CASES / "helper_a.mlir", "--strict", "--json", status=1).stdout)
    assert report["findings"][0].keys() >= {"code", "severity", "file", "line", "rule", "message"}
    cli("check", CASES / "misspelt_key.mlir", status=1)
    assert "is a model" in cli("check", MODEL, status=2).stderr


def test_the_public_specs_that_parse_have_no_error_but_an_unmarked_entry_point(shared):
    findings = check(*current_public_specs(shared)).findings
    assert {found.code for found in findings if found.severity == "error"} == {"entry-point"}


def test_a_basis_that_maps_too_few_loops_is_invalid():
    short = GOOD.replace("promote_operands", "subgroup_basis = [[4, 1, 1], [0, 1]], promote_operands")
    assert messages(check(short), "invalid-config") == ["'subgroup_basis' maps 2 loops, but the op has 3"]


@pytest.mark.parametrize("masked", [False, True])
def test_the_nearest_dispatch_to_an_attention_rule_is_the_attention(masked, tmp_path):
    [task] = models.tasks(text := models.attention(masked=masked))
    tuned = emit_spec([task.rule(task.space.config(task.space.tilings[0]))])
    changed = models.elementwise(name="first") + text.replace("tensor<4x", "tensor<8x")
    [message] = messages(check(tuned, model=models.write(tmp_path, changed)), "no-match")
    assert "nearest is main_dispatch_0_attention" in message
    assert (
        "operand 0 is tensor<8x128x64xf16>, not tensor<4x" if masked else "batch is [8], not [4]"
    ) in message
