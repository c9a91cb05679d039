import re

import pytest

from specmgr.commands.upgrade import upgrade
from specmgr.commands.upgrade.outline import Outline
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.iree.ir.mlir import bytecode
from specmgr.iree.quirks.migrations import MIGRATIONS, migrate
from specmgr.model.open import dispatch_sources
from specmgr.specs.apply import configure

from support.spec_kit import (
    CASES,
    EXAMPLES,
    MODEL,
    OP,
    compiler,
    conditions,
    config,
    link,
    matcher,
    rule,
    spec,
    tiles,
)

LIT = EXAMPLES.parent / "lit_tests/upgrade"
OLD = (CASES / "old_syntax.mlir").read_text()
USER = {"rows_2048_user_config": 256}

SCHEDULED = matcher(
    "scheduled",
    conditions(1024),
    """#iree_codegen.compilation_info<
    lowering_config = #iree_codegen.lowering_config<tile_sizes = [[64, 64, 32]]>,
    translation_info = <LLVMGPUVectorDistribute,
      {mma_schedule = #iree_gpu.mma_schedule<subgroup_m_count = 1>}>>""",
)
TOO_BIG = rule("too_big", 1024, 512).replace("[0, 0, 1]", "[0, 0, 16]")


def attention_model(shape):
    tensor, loops = f"tensor<{shape}xf16>", "(b, h, m, n, k1, k2)"
    operands = ("b, h, m, k1", "b, h, k2, k1", "b, h, k2, n", "", "b, h, m, n")
    maps = ", ".join(f"affine_map<{loops} -> ({operand})>" for operand in operands)
    text = f"""func.func @main(%q: {tensor}, %k: {tensor}, %v: {tensor}) -> {tensor} {{
      %scale = arith.constant 0.125 : f16
      %empty = tensor.empty() : {tensor}
      %0 = iree_linalg_ext.attention <indexing_maps = [{maps}]>
          ins(%q, %k, %v, %scale : {tensor}, {tensor}, {tensor}, f16) outs(%empty : {tensor}) {{
      ^bb0(%score: f32): iree_linalg_ext.yield %score : f32
      }} -> {tensor}
      return %0 : {tensor} }}"""
    return Source("attention.mlir", text.encode())


def _attention_config(compiler, model, texts):
    module = dispatch_sources(compiler, model)
    [choice] = configure(compiler, module, [Source("spec.mlir", text.encode()) for text in texts])
    printed = module.get_asm(use_local_scope=True)
    return choice.rule, re.search(r"workgroup = (\[.*?\])", printed)[1]


@pytest.fixture
def upgraded(tmp_path):
    def run(*texts, **options):
        paths = [tmp_path / f"spec{index}.mlir" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return upgrade(paths, jobs=1, **options)

    return run


def statuses(result):
    return {found.name: found.status for upgraded in result.specs for found in upgraded.rules}


@pytest.mark.parametrize("migration", MIGRATIONS, ids=lambda migration: migration.name)
def test_each_migration_has_a_lit_test_that_needs_it(migration):
    old = (LIT / f"{migration.name}.mlir").read_text()
    new, applied = migrate(old)
    assert migration in [found for found, _ in applied]
    assert new.count("\n") == old.count("\n")
    assert migrate(new) == (new, [])
    with pytest.raises(InputError, match="specmgr upgrade"):
        link(old)


@pytest.mark.slow
def test_upgrading_twice_changes_nothing_and_the_results_link(upgraded):
    once = upgraded(*(path.read_text() for path in sorted(LIT.glob("*.mlir"))))
    twice = upgraded(*(found.text for found in once.specs))
    assert [found.text for found in twice.specs] == [found.text for found in once.specs]
    assert {found.status for one in twice.specs for found in one.rules} == {"unchanged"}
    assert not any(found.changes for found in twice.specs)
    assert link(once.text).findings == ()
    fixed = [found for one in once.specs for found in one.rules if found.kind != "other"]
    assert len(fixed) == 5 and all(found.status == "proved" for found in fixed)


def test_only_the_old_tokens_change(upgraded):
    note = '// pipeline = LLVMGPUTileAndFuse, "prefetch_shared_memory = true" {\n'
    result = upgraded(note + OLD)
    expected = OLD.replace("LLVMGPUTileAndFuse", "#iree_gpu.pipeline<TileAndFuse>")
    assert result.text == note + expected.replace("prefetch_shared_memory = true", "prefetch_num_stages = 2")
    assert statuses(result) == {"match": "proved"}
    assert tiles(link(result.text).text) == {"rows_512": 32} | USER


@pytest.mark.slow
def test_named_matmuls_match_again(upgraded):
    name = f'transform.match.operation_name %op ["linalg.%s"] : {OP}'
    by_name = spec(matcher("transposed", name.replace("%s", "matmul_transpose_b"), config(64)))
    result = upgraded((CASES / "dead_rule.mlir").read_text(), by_name)
    assert statuses(result) == {"match": "proved", "transposed": "proved"}
    assert tiles(result.text) == {"rows_512": 32, "rows_512_transposed": 64} | USER


@pytest.mark.slow
def test_a_config_behind_an_alias_is_mended(upgraded):
    text = (LIT / "subgroup-basis.mlir").read_text()
    [inline] = re.findall(r"#iree_gpu.lowering_config<\{.*?\}>", text, re.DOTALL)
    result = upgraded(f"#tiling = {inline}\n{text.replace(inline, '#tiling')}")
    assert (
        statuses(result) == {"match": "proved"}
        and "subgroup_basis = [[4, 1, 1], [0, 1, 2]], work" in result.text
    )


@pytest.mark.slow
def test_an_attention_rule_takes_effect_only_once_its_meaning_is_mended(upgraded):
    old, model = (LIT / "online-attention.mlir").read_text(), attention_model("2x4x256x64")
    worker, _ = compiler()
    assert worker.call(_attention_config, model, [migrate(old)[0]])[0] is None
    assert worker.call(_attention_config, model, [upgraded(old).text]) == (
        "match_collapsed",
        "[1, 32, 0, 0, 0]",
    )


@pytest.mark.slow
def test_rules_that_cannot_be_saved_are_told_and_dropped_only_on_request(upgraded):
    helped = rule("helped", 96, 32, helper="its_helper").replace("match.dims_equal", "match.gone")
    text = spec(SCHEDULED, rule("good", 512, 32), "\n// once 2x faster" + TOO_BIG, helped)
    assert upgraded(text).text is None
    result = upgraded(text, drop_dead=True)
    reasons = {found.name: found.reason for found in result.specs[0].rules if found.status == "retune"}
    assert reasons.keys() == {"scheduled", "too_big", "helped"}
    assert "mma_schedule" in reasons["scheduled"] and "shared memory" in reasons["too_big"]
    assert "@its_helper no longer parses" in reasons["helped"]
    assert result.text.split() == spec(rule("good", 512, 32)).split()


@pytest.mark.parametrize("form", ["default", "legacy", "arbitrary"])
def test_a_spec_with_no_rule_left_is_never_written(upgraded, form):
    result = upgraded(spec(SCHEDULED, form=form), drop_dead=True)
    assert result.text is None
    assert [(found.status, "mma_schedule" in found.reason) for found in result.specs[0].rules] == [
        ("retune", True)
    ]


@pytest.mark.slow
def test_dropping_the_only_rule_of_one_entry_point_keeps_the_others(upgraded):
    result = upgraded(spec(SCHEDULED, rule("good", 512, 32), form="several"), drop_dead=True)
    assert tiles(link(result.text).text) == {"rows_512": 32} | USER


@pytest.mark.slow
def test_a_rule_is_proved_for_the_target_given(upgraded):
    [found] = upgraded(OLD, target="gfx1100").specs[0].rules
    assert (found.status, found.reason) == ("retune", "gfx1100 has no instruction MFMA_F32_16x16x16_F16")


def test_a_rule_for_dynamic_sizes_is_kept(upgraded):
    text = spec(rule("dynamic", -(2**63), 32))
    assert upgraded(text).text == text


@pytest.mark.slow
def test_a_model_proves_or_condemns_what_a_sample_cannot(upgraded):
    def vague(name, rows, attribute):
        checks = f"""transform.match.operation_name %op ["linalg.generic"] : {OP}
          %lhs = transform.get_operand %op[0] : ({OP}) -> !transform.any_value
          transform.iree.match.cast_compatible_type %lhs = tensor<{rows}x?xf16> : !transform.any_value"""
        return matcher(
            name, checks, attribute.replace("#iree_gpu.pipeline<TileAndFuse>", "LLVMGPUTileAndFuse")
        )

    huge = config(512).replace("[0, 0, 1]", "[0, 0, 16]")
    text = spec(vague("bad", 1024, huge), vague("next", 1024, config(32)), vague("idle", 96, config(32)))
    assert set(statuses(upgraded(text)).values()) == {"unproved"}
    assert statuses(upgraded(text, model=MODEL)) == {"bad": "retune", "next": "proved", "idle": "unproved"}


def _as_bytecode(compiler, text):
    return bytecode(compiler.parse(text))


@pytest.mark.slow
def test_bytecode_is_upgraded_as_text(upgraded):
    content = compiler()[0].call(_as_bytecode, (CASES / "dead_rule.mlir").read_text())
    assert tiles(link(upgraded(content).text).text) == {"rows_512": 32} | USER


@pytest.mark.parametrize(("text", "message"), [(MODEL.read_text(), "is a model"), (OLD[:-30], "error")])
def test_what_is_not_an_old_spec_is_refused(upgraded, text, message):
    with pytest.raises(InputError, match=message):
        upgraded(text)


def test_cutting_a_rule_keeps_the_comments_in_its_list():
    pairs = "@a -> @x // first\n, @b -> @x\n// , @c -> @x\n, @d -> @x"
    text = f"%0 = transform.foreach_match in %f {pairs} : (!t) -> !t"
    for gone, left in [
        ("@a", "@b -> @x , @d -> @x"),
        ("@b", "@a -> @x , @d -> @x"),
        ("@d", "@a -> @x , @b -> @x"),
    ]:
        cut = Outline(text).without({gone})
        assert "// first" in cut and "// , @c" in cut
        assert re.search(r"%f (.*) :", " ".join(re.sub("//.*", "", cut).split()))[1] == left


@pytest.mark.slow
def test_in_place_keeps_line_endings_and_diff_writes_nothing(cli, tmp_path):
    path = tmp_path / "my $pec é.mlir"
    original = b"// caf\xe9\r\n" + OLD.replace("\n", "\r\n").encode()
    path.write_bytes(b"\xef\xbb\xbf" + original)
    diff = cli("upgrade", path, "--diff").stdout
    assert [line[0] for line in diff.splitlines()[3:] if line[0] != " "] == list("-+-+")
    assert path.read_bytes().endswith(original)
    assert "1 upgraded and proved" in cli("upgrade", path, "--in-place").stderr
    assert path.read_bytes() == migrate(original.decode("latin-1"))[0].encode("latin-1")


@pytest.mark.slow
def test_nothing_is_written_while_a_rule_is_dead(cli, tmp_path):
    good, mixed = tmp_path / "good.mlir", tmp_path / "mixed.mlir"
    good.write_text(OLD)
    mixed.write_text(spec(SCHEDULED, rule("good", 512, 32)))
    done = cli("upgrade", good, mixed, "--in-place", status=1)
    assert (
        "mixed.mlir:2:1: error: @scheduled: needs tuning again" in done.stderr
        and "--drop-dead" in done.stderr
    )
    assert good.read_text() == OLD
    assert "is left out" in cli("upgrade", mixed, "--drop-dead", "-o", "out.mlir").stderr
    assert "scheduled" not in (tmp_path / "out.mlir").read_text()
    assert "also an input" in cli("upgrade", good, "-o", good, status=2).stderr


@pytest.mark.slow
def test_the_public_punet_spec_reaches_its_attention_again(shared):
    path = shared / "specs/iree_v3.11.0_attention_and_matmul_spec_punet_mi300.mlir"
    worker, model = compiler()[0], attention_model("2x10x4096x64")
    texts = ([], [migrate(path.read_text())[0]], [upgrade([path], jobs=1).text])
    default, syntax_only, mended = (worker.call(_attention_config, model, one) for one in texts)
    assert syntax_only == default
    assert mended[0] is not None and mended[1] != default[1]


@pytest.mark.slow
def test_a_rule_that_matches_nothing_in_the_model_is_named_in_the_last_line(cli, tmp_path):
    (tmp_path / "s.mlir").write_text(spec(rule("used", 512, 64), rule("idle", 96, 32)))
    *rules, last = cli("upgrade", "s.mlir", "--model", MODEL).stderr.splitlines()
    assert "2 unchanged; no match in the model: @idle;" in last
    assert ["warning" in line for line in rules] == [False, True]
