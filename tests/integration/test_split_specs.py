"""Split specs are guarded, linked, checked and upgraded like tuning specs."""

import functools

import pytest

from specmgr.api import InputError, Options, check, link, materialize, tune, upgrade
from specmgr.core.files import Source
from specmgr.iree.ir.split_ops import Split, splittable_ops
from specmgr.model.open import parse_model
from specmgr.specs.preprocessing import emit_split_spec

from support.models import matmul, write
from support.runs import KERNEL, spec_with
from support.spec_kit import compiler

LONG, LONGER = matmul(64, 64, 4096), matmul(32, 32, 8192, name="other")
USERS_SPLIT = "linalg.matmul {iree_linalg_ext.split_reduction = [2048 : index]}"


def _ops(compiler, text):
    compiler.run(module := parse_model(compiler, Source("model.mlir", text.encode())), stop="abi")
    return splittable_ops(module)


@functools.cache
def ops(text):
    return compiler()[0].call(_ops, text)


def split_spec(folder, text, parts):
    [op] = ops(text)
    return write(folder, emit_split_spec([Split(op, parts)], {"target": "gfx942"}), f"{op.name}.{parts}.mlir")


def dispatches(folder, text, *specs):
    choices = materialize(write(folder, text), specs, target="gfx942").choices
    return [choice.dispatch.split("_", 3)[3] for choice in choices]


def test_ops_that_are_alike_count_once_and_those_with_a_split_or_a_dynamic_size_not_at_all():
    given = matmul(8, 8, 512, name="given").replace("linalg.matmul", USERS_SPLIT)
    [op] = ops(LONG + LONG.replace("@main", "@again") + given + matmul("?", 8, 512, name="dynamic"))
    assert (op.lengths, op.rows, op.columns, op.count) == ((4096,), 64, 64, 2)


@pytest.mark.slow
def test_linked_split_specs_split_each_op_by_the_first_rule_that_matches(tmp_path):
    specs = [split_spec(tmp_path, *pair) for pair in ((LONG, 8), (LONGER, 32), (LONG, 4))]
    linked = write(tmp_path, link(specs).text, "linked.mlir")
    matmuls = [name for name in dispatches(tmp_path, LONG + LONGER, linked) if name.startswith("matmul")]
    assert matmuls == ["matmul_64x64x512_f16xf16xf32", "matmul_32x32x256_f16xf16xf32"]
    assert [finding.code for finding in check(specs).findings] == ["shadowed"]


@pytest.mark.slow
def test_a_split_that_the_model_gives_stays(tmp_path):
    model = LONG.replace("linalg.matmul", USERS_SPLIT)
    assert dispatches(tmp_path, model, split_spec(tmp_path, LONG, 8))[0] == "matmul_64x64x2048_f16xf16xf32"


@pytest.mark.slow
def test_check_names_a_rule_that_splits_nothing_and_sizes_that_do_not_fit(tmp_path):
    specs = [split_spec(tmp_path, LONG, 8), split_spec(tmp_path, LONGER, 8)]
    result = check(specs, model=write(tmp_path, LONG))
    assert [(finding.code, finding.file) for finding in result.findings] == [("no-match", str(specs[1]))]
    assert [list(rule.matches) for rule in result.rules] == [
        ["main_dispatch_0_matmul_64x64x512_f16xf16xf32"],
        [],
    ]

    bad = write(tmp_path, specs[0].read_text().replace("[512 : index]", "[512, 2]"), "bad.mlir")
    [finding] = check([bad]).findings
    assert finding.code == "invalid-config" and "1 reduction loop, but the split has 2" in finding.message


@pytest.mark.slow
def test_upgrade_keeps_a_split_spec_and_proves_its_rules_on_a_model(tmp_path):
    spec = split_spec(tmp_path, LONG, 8)
    [kept] = upgrade([spec], model=write(tmp_path, LONG)).specs
    assert [(rule.status, rule.proved) for rule in kept.rules] == [("unchanged", True)]
    assert dispatches(tmp_path, LONG, write(tmp_path, kept.text, "new.mlir"))[0].startswith(
        "matmul_64x64x512"
    )
    [idle] = upgrade([spec], model=write(tmp_path, LONGER)).specs
    assert not idle.rules[0].proved and "applies to nothing" in idle.rules[0].reason


@pytest.mark.slow
def test_a_split_spec_is_refused_where_only_a_tuning_spec_would_take_effect(tmp_path):
    split, tuning = split_spec(tmp_path, LONG, 8), write(tmp_path, spec_with(KERNEL, 64), "tuning.mlir")
    with pytest.raises(InputError, match="link each kind by itself"):
        link([tuning, split])
    with pytest.raises(InputError, match="cannot be embedded"):
        materialize(write(tmp_path, LONG), [split], target="gfx942", emit="embedded")
    with pytest.raises(InputError, match="is a split spec; give it after --"):
        tune(write(tmp_path, LONG), Options(specs=[split], dry_run=True))
