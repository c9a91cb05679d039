"""Which models get which rewrites, and how a rewrite spec is part of a build."""

import shlex

import pytest

from specmgr.api import check, diff, link, materialize, show, upgrade
from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.iree.flags import passes_flag, passes_in, transform_pass
from specmgr.iree.pipeline_options import option_differences
from specmgr.specs.build import Build
from specmgr.specs.spec import Stage

from support import rewritable_models as models
from support.models import matmul, read, write
from support.rewrites import kinds_in, lowered, rewrite_spec, rewriting
from support.triton_models import generic, main

WITH_PASS = Build(passes_flag("cse"))
SPEC = Source("a.rewrites.mlir", b"text")


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        (models.fused_attention(), {"reshape_before_slice"}),
        (models.gated(), {"slice_weights"}),
        (models.grouped_attention(), {"join_projections", "gather_concat"}),
        (models.spelt_attention("mul", "hide keys"), {"fuse_attention"}),
        (models.rolled(), {"gather_concat"}),
        (models.pooled(), {"read_through_pad"}),
        (models.group_norm(), {"share_sum", "sum_groups_in_parts", "normalize_image"}),
        (models.grouped_convolution(groups=32), {"depthwise_channels_last"}),
        (models.grouped_convolution(), {"grouped_channels_last"}),
        (models.total(), {"reduce_in_steps"}),
    ],
    ids=lambda value: "" if isinstance(value, str) else min(value),
)
def test_each_kind_finds_its_ops(text, kinds):
    assert kinds_in(text) == kinds


def whole_sum(around="{}", attributes=""):
    kind = "256x1024xf32"
    op = generic("result", "ij", [("a", kind, "ij")], ("f32", ""), "%y = arith.addf %x0, %total : f32")
    return main(
        {"a": kind}, "f32", around.format(op.replace("{indexing_maps", f"{{{attributes}indexing_maps"))
    )


def test_an_op_stays_as_it_is_if_the_model_splits_it_or_makes_it_a_dispatch():
    region = "%result = flow.dispatch.region -> (tensor<f32>) {{ {} flow.return %inner : tensor<f32> }}"
    in_dispatch = whole_sum(region).replace("%result = linalg.generic", "%inner = linalg.generic")
    split = whole_sum(attributes="iree_linalg_ext.split_reduction = [16 : index, 1024 : index], ")
    assert kinds_in(whole_sum()) == {"reduce_in_steps"} and not kinds_in(split) and not kinds_in(in_dispatch)
    assert read(split).dispatches and read(in_dispatch).dispatches


NOTHING_TO_GAIN = {
    "a matmul": matmul(),
    "a projection that is also returned whole": models.gated(returns_whole=True),
    "projections that IREE fuses itself": models.grouped_attention(key_heads=4),
    "an attention that returns its weights": models.spelt_attention(returns_weights=True),
    "an attention whose scores are capped": models.spelt_attention("mul", "tanh"),
    "a softmax over the queries": models.spelt_attention(axis=2),
    "an attention in f32": models.spelt_attention(element="f32"),
    "an outer concatenation": models.concatenated(dimension=0),
    "too many pieces": models.concatenated(sizes=[2] * 7),
    "a dynamic size": models.concatenated().replace("[3, ", "[?, "),
    "a short reduction": models.total(rows=8),
}


@pytest.mark.parametrize("name", NOTHING_TO_GAIN)
def test_a_model_with_nothing_to_gain_has_no_spec(name):
    assert rewrite_spec(NOTHING_TO_GAIN[name]) is None


def test_the_spec_runs_before_other_passes_and_is_found_again_among_them():
    flags = WITH_PASS.naming({Stage.REWRITES: SPEC.name, Stage.TUNING: "a.mlir"})
    assert passes_in(flags).startswith(f"{transform_pass(SPEC.name)}, cse, ")
    found = Build.of(flags)
    assert found.flags == WITH_PASS.flags and found.naming() == flags
    assert [spec.name for spec in found.specs.values()] == [SPEC.name, "a.mlir"]
    for names in (["users.mlir"], ["my_rewrites.mlir"], ["first.mlir", "second.rewrites.mlir"]):
        assert not Build.of(passes_flag(*map(transform_pass, names))).specs


def test_neither_the_passes_nor_the_spec_override_the_other():
    both, only_spec = (build.with_spec(SPEC, Stage.REWRITES) for build in (WITH_PASS, Build()))
    assert both.overriding(WITH_PASS) == both.overriding(only_spec) == both
    assert both.overriding(both) == Build()


def test_only_the_absence_of_the_spec_counts_as_other_options():
    here, moved = (WITH_PASS.naming({Stage.REWRITES: f"{name}.rewrites.mlir"}) for name in ("a", "b/c"))
    assert option_differences(here, moved) == []
    assert option_differences(here, WITH_PASS.flags) == ["without a rewrite spec"]


@pytest.mark.slow
def test_commands_take_the_spec_itself(tmp_path):
    model = write(tmp_path, text := models.concatenated())
    spec = write(tmp_path, rewrite_spec(text), "spec.rewrites.mlir")
    assert len(materialize(model, [spec], target="gfx942").choices) == 1
    assert check([spec], model=model, target="gfx942").findings == ()
    assert [rule.config for rule in show([spec]).rules if rule.config] == []


@pytest.mark.parametrize("command", [link, upgrade])
def test_a_rewrite_spec_is_neither_linked_nor_upgraded(tmp_path, command):
    with pytest.raises(InputError, match="is a rewrite spec"):
        command([write(tmp_path, rewrite_spec(models.concatenated()), "spec.rewrites.mlir")])


def test_diff_goes_by_the_text_of_a_rewrite_spec_and_not_by_its_path(tmp_path):
    def build(name, text):
        (folder := tmp_path / name).mkdir()
        return write(folder, "\n".join(map(shlex.quote, rewriting(folder, text))), "a.spec.flags")

    first, same, other = map(build, "abc", [models.concatenated()] * 2 + [models.rolled()])
    assert not diff(first, same).options and diff(first, other).options


def rolled_in_place():
    model = models.Model()
    x = model.input(4, 64, 32)
    rolled, mutable = model.op("roll", x.shape, x, [3], [1]), x.type.replace("vtensor", "tensor")
    plain = model.text(rolled)
    head, *body, returning, end = plain.splitlines()
    reading = f"{x.name} = torch.copy.to_vtensor %updated : {x.type}"
    writing = f"torch.overwrite.tensor.contents {rolled.name} overwrites %updated : {x.type}, {mutable}"
    head = head.replace(f"{x.name}: {x.type}", f"%updated: {mutable}")
    return plain, "\n".join([head, reading, *body, writing, returning, end])


@pytest.mark.slow
def test_a_model_that_updates_an_argument_is_not_rewritten_even_by_an_older_spec(tmp_path):
    def names(text, flags=()):
        return [dispatch.name for dispatch in lowered(text, flags).dispatches]

    plain, updating = rolled_in_place()
    assert rewrite_spec(updating) is None
    assert names(plain, older := rewriting(tmp_path, plain)) != names(plain)
    assert names(updating, older) == names(updating)


def test_a_kind_that_fails_leaves_the_others():
    model = models.Model()

    def layer(reads_queries_early):
        query = model.heads(model.linear(x := model.input(1, 32, 128), 128), 32)
        early = [model.op("relu", query.shape, query)] if reads_queries_early else []
        key, value = (model.heads(model.linear(x, 64), 32) for _ in "kv")
        return [model.attention(query, key, value), *early]

    joined = model.cat([model.input(3, 4, 16), model.input(3, 5, 16)], 1)
    assert kinds_in(model.text(*layer(False), *layer(True), joined)) == {"gather_concat"}
