import itertools
import random

import pytest

from specmgr import __version__
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import bytecode
from specmgr.specs.link import link_sources
from specmgr.specs.read import MAX_SPEC_BYTES, open_specs

from support.spec_kit import (
    APPLY,
    CASES,
    ENTRY_FORMS,
    EXAMPLES,
    MODEL,
    OP,
    case,
    compiler,
    conditions,
    current_public_specs,
    link,
    matcher,
    rule,
    spec,
    tiles,
)

RESOURCE = "{weights = dense_resource<blob> : tensor<2xi32>}"
USER = {"rows_2048_user_config": 256}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("helper_a helper_b", {"rows_512": 32, "rows_1024": 64}),
        ("helper_a transposed legacy_entry", {"rows_512": 32, "rows_512_transposed": 128, "rows_1024": 128}),
        ("helper_b legacy_entry", {"rows_1024": 64}),
        ("legacy_entry helper_b", {"rows_1024": 128}),
        ("overrides_user", {}),
    ],
)
def test_the_first_match_wins_and_the_user_beats_all(names, expected):
    assert tiles(link(*map(case, names.split())).text) == expected | USER


def test_iree_lets_an_unguarded_spec_overwrite_the_user():
    assert tiles((CASES / "overrides_user.mlir").read_text()) != USER


@pytest.mark.parametrize("form", ENTRY_FORMS)
def test_every_entry_form_keeps_its_place_in_the_order(form):
    before = spec(rule("match", 512, 32))
    middle = spec(rule("a", 512, 64), rule("b", 1024, 64), rule("c", 2048, 64), form=form)
    after = spec(rule("match", 1024, 128), rule("other", 512, 128, transposed=True))
    linked = link(before, middle, after).text
    assert tiles(linked) == {"rows_512": 32, "rows_1024": 64, "rows_512_transposed": 128} | USER
    assert link(linked).text == linked


@pytest.mark.parametrize("seed", range(12))
def test_each_op_gets_the_config_of_the_first_spec_that_matches_it_alone(seed):
    draw = random.Random(seed)
    specs = []
    for _ in range(draw.randint(2, 5)):
        # The rules of one spec do not overlap, since IREE's own order within some entry forms is last first.
        shapes = (
            [(-1, False), (-1, True)]
            if draw.random() < 0.2
            else [(512, False), (1024, False), (512, True), (2048, False), (96, False)]
        )
        rules = [
            rule(
                f"match_{i}",
                rows,
                draw.choice((32, 64, 128)),
                transposed,
                draw.choice((None, f"is_mine_{i}")),
            )
            for i, (rows, transposed) in enumerate(draw.sample(shapes, draw.randint(1, 2)))
        ]
        specs.append(spec(*rules, form=draw.choice(ENTRY_FORMS)))
    expected = {}
    for alone in reversed(specs):
        expected |= tiles(alone)
    assert tiles(link(*specs).text) == expected | USER
    cut = draw.randint(1, len(specs) - 1)
    assert tiles(link(link(*specs[:cut]).text, *specs[cut:]).text) == expected | USER
    assert tiles(link(*specs[:cut], link(*specs[cut:]).text).text) == expected | USER


def test_a_rule_that_sets_no_config_does_not_hide_the_next_spec():
    assert (
        tiles(link(case("misspelt_annotation"), spec(rule("match", 512, 64))).text) == {"rows_512": 64} | USER
    )


def test_rules_that_share_a_dispatch_both_still_apply():
    fill = matcher(
        "fill",
        f'transform.match.operation_name %op ["linalg.fill"] : {OP}',
        "#iree_gpu.derived_thread_config",
    )
    part = APPLY.replace("@apply", "@part").replace("compilation_info", "lowering_config")
    result = link(spec(fill, rule("match", 512, 32), extra=part).replace("@fill -> @apply", "@fill -> @part"))
    assert tiles(result.text) == {"rows_512": 32} | USER
    assert [found.code for found in result.findings] == ["unguarded"]


def test_a_rule_on_the_function_itself_still_sees_it():
    on_function = f'transform.match.operation_name %op ["func.func"] : {OP}'
    text = spec(matcher("function", on_function, "unit"), rule("match", 512, 32), form="marked")
    linked = link(text.replace("foreach_match in", "foreach_match restrict_root in"), case("helper_b")).text
    assert linked.count("restrict_root") == 1 and linked.count("foreach_match") == 2
    assert tiles(linked) == {"rows_512": 32, "rows_1024": 64} | USER


def test_equal_rules_and_helpers_merge_whatever_their_names():
    first, same, other = (
        spec(rule(n, 512, tile, helper=f"is_{n}")) for n, tile in [("a", 32), ("b", 32), ("a", 64)]
    )
    result = link(first, same, other)
    assert (result.rules, result.merged) == (2, 1)
    assert result.text.count("match.contraction") == result.text.count("transform.annotate") == 1
    assert "// from: spec0.mlir:10\n  // from: spec1.mlir:10\n  transform.named_sequence @a(" in result.text


def test_clashing_functions_and_globals_are_renamed_with_their_uses():
    def library(value):
        return f"""
util.global private @size = {value} : i32
util.func private @even() -> i32 {{ %0 = util.call @odd() : () -> i32  util.return %0 : i32 }}
util.func private @odd() -> i32 {{ %1 = util.global.load @size : i32  util.return %1 : i32 }}
transform.named_sequence @strategy(%op: {OP} {{transform.readonly}}) {{
  %0 = transform.util.lookup_nearest_symbol_from_self @even : {OP}
  %1 = transform.param.constant [1, @even] -> !transform.any_param
  transform.print name = "@even"
  transform.yield
}}"""

    rules = [
        rule("m", rows, 32).replace("promote_", 'lowering_strategy = "strategy", promote_') for rows in (1, 2)
    ]
    text = link(*(spec(one, extra=library(value)) for value, one in enumerate(rules))).text
    second = text[text.index("@size_1") :]
    for use in (
        "load @size_1",
        "call @odd_1",
        "from_self @even_1",
        "[1, @even_1]",
        '= "strategy_1"',
        '"@even"',
    ):
        assert use in second


def test_a_rule_keeps_its_origin_and_measurement_through_two_links():
    header = (
        "// Tuning spec by specmgr 0.1.0\n// compiler: 3.14.0\n// target: gfx942\n// date: 2026-01-02\n\n"
    )
    tuned = header + spec("\n// mm: 90 us -> 60 us, 2 calls" + rule("match", 512, 32))
    once = link(tuned).text
    assert once.startswith(header.replace("0.1.0", __version__))
    twice = link(case("helper_b"), once).text
    assert "// target:" not in twice
    assert (
        "  // from: spec0.mlir:8 [compiler: 3.14.0; target: gfx942; date: 2026-01-02]\n"
        "  // mm: 90 us -> 60 us, 2 calls\n  transform.named_sequence @match_1("
    ) in twice


def test_rules_can_be_left_out():
    result = link(case("helper_a"), case("helper_b"), leave_out={("helper_a.mlir", "match")})
    assert tiles(result.text) == {"rows_1024": 64} | USER
    assert "[512]" not in result.text
    assert tiles(link(case("helper_a"), leave_out={("helper_a.mlir", "match")}).text) == USER


def test_names_and_paths_stay_plain_text():
    text = spec(rule('"a \\22b\\22 @apply \\0A é"', 512, 32, helper='"<self>"'))
    linked = link(Source('x\n}"\x1b$@é.mlir', text.encode()), case("helper_b")).text
    assert "\x1b" not in linked
    assert tiles(linked) == {"rows_512": 32, "rows_1024": 64} | USER


def _as_bytecode(compiler, source):
    return bytecode(compiler.parse(source))


def test_the_encoding_of_a_spec_changes_nothing():
    source = case("helper_a")
    windows = b"\xef\xbb\xbf" + source.read().rstrip().replace(b"\n", b"\r\n") + " // naïve".encode()
    for content in (windows, compiler()[0].call(_as_bytecode, source)):
        assert link(Source(source.name, content)).text == link(source).text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL.read_text(), "is a model, not a tuning spec"),
        ((CASES / "old_syntax.mlir").read_text(), r"spec0.mlir:13:\d+: error: .*run `specmgr upgrade`"),
        (spec(rule("match", 512, 32))[:-20], "parse-error"),
        (spec(rule("match", 512, 32), form="legacy").replace("__kernel_config", "main"), "no entry point"),
        ("module attributes {a = " + "[" * 50_000 + "]" * 50_000 + "} {}", "deeper than the limit"),
        (spec(matcher("match", conditions(512), RESOURCE)), "cannot link a dense_resource"),
    ],
    ids=["model", "old", "cut", "no entry", "deep", "resource"],
)
def test_unusable_specs_are_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        link(text)


def test_a_lone_carriage_return_ends_a_line(tmp_path):
    path = tmp_path / "spec.mlir"
    path.write_bytes((EXAMPLES / "specs/up_projection.mlir").read_bytes().replace(b"\n", b"\r"))
    assert "[target: gfx942]\n  // 512x2048x512" in link(*open_specs([path])).text


def test_a_long_chain_of_includes_is_refused():
    head = f"transform.named_sequence @s{{}}(%op: {OP} {{{{transform.readonly}}}})"
    call = f"transform.include @s{{}} failures(propagate) (%op) : ({OP}) -> ()"
    chain = "".join(
        f"{head.format(i)} {{ {call.format(i - 1) if i else ''}\n transform.yield }}\n" for i in range(150)
    )
    with pytest.raises(InputError, match="over 100 deep"):
        link(spec(rule("match", 512, 32), extra=chain))


@pytest.mark.parametrize(
    ("size", "message"),
    [(None, "cannot read"), (0, "is empty"), (64, "neither"), (MAX_SPEC_BYTES + 1, "limit")],
)
def test_files_that_cannot_be_specs_are_refused_at_once(tmp_path, size, message):
    path = tmp_path / "spec.mlir"
    if size is not None:
        with path.open("wb") as file:
            file.truncate(size)
    with pytest.raises(InputError, match=message):
        open_specs([path])


def test_the_command_reads_standard_input_and_odd_paths(cli, tmp_path):
    odd = tmp_path / "my $pec @é.mlir"
    odd.write_bytes(case("helper_b").read())
    done = cli("link", "-", odd, "-o", "out.mlir", stdin=case("helper_a").read().decode())
    assert done.stderr.startswith(
        "linked 2 rules from 2 specs into out.mlir\napply it with: iree-compile MODEL TARGET_FLAGS "
    )
    assert tiles((tmp_path / "out.mlir").read_text()) == {"rows_512": 32, "rows_1024": 64} | USER


@pytest.mark.slow
def test_the_command_never_spoils_a_file(cli, tmp_path):
    kept = tmp_path / "kept.mlir"
    kept.write_bytes((EXAMPLES / "specs/up_projection.mlir").read_bytes())
    assert "also an input" in cli("link", kept, "-o", kept, status=2).stderr
    assert "specmgr upgrade" in cli("link", CASES / "old_syntax.mlir", "-o", kept, status=2).stderr
    assert kept.read_bytes() == (EXAMPLES / "specs/up_projection.mlir").read_bytes()


@pytest.mark.slow
def test_the_public_specs_that_parse_link_in_any_order(shared):
    specs = current_public_specs(shared)
    total = sum(link(source).rules for source in specs)
    for order in itertools.permutations(specs):
        result = link(*order)
        assert result.rules + result.merged == total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "file", "origin"),
    [
        ("home/alice", "specs/a.mlir", "specs/a.mlir"),
        ("home", "alice/specs/a.mlir", "a.mlir"),
        ("", "{root}/home/alice/specs/a.mlir", "a.mlir"),
        ("home/bob", "../alice/specs/a.mlir", "a.mlir"),
    ],
)
def test_an_origin_names_no_home_folder(folder, file, origin, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(tmp_path / folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home/alice"))
    file = file.format(root=tmp_path)
    # The second rule is as an earlier link left it.
    text = spec(rule("new", 512, 64), f"\n// from: {file}:7 [target: gfx942]" + rule("old", 1024, 64))
    with Worker(Compiler) as worker:
        linked = worker.call(link_sources, [Source(file, text.encode())]).text
    assert linked.count(f"// from: {origin}:") == 2 and "alice" not in linked
