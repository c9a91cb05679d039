"""A matcher can be made for an op, printed, read back, and compared with another."""

import pytest

from specmgr.commands.check import inspect
from specmgr.core.calls import SizeRange
from specmgr.core.files import Source
from specmgr.generators.rules import emit_spec
from specmgr.iree.ir.mlir import DYNAMIC
from specmgr.specs.analysis import analyze
from specmgr.specs.matcher import Matcher
from specmgr.specs.read import read_spec

from support import special_models as special
from support.kernels import task_of
from support.models import matmul, read, tasks
from support.spec_kit import OP, compiler, config, link, matcher, sources, spec, tiles


def _read_back(iree, text):
    [rule] = read_spec(iree, Source("spec.mlir", text.encode())).rules
    with iree.context:
        return analyze(rule).matcher


def rows(*ranges, size=None):
    """A matcher for f16 matmuls, with conditions on their rows."""
    [dispatch] = read(matmul()).dispatches
    traits = {**Matcher.for_op(dispatch.op).traits, "m": (size,), "n": (None,), "k": (None,)}
    return Matcher(traits, {(0, 0): ranges[0]} if ranges else {})


def as_rule(name, found, tile=32):
    return matcher(name, "\n".join(found.checks()), config(tile))


@pytest.mark.parametrize("name", ["f16", "dynamic", "nchw", "attention", "masked", "softmax", "elementwise"])
def test_a_tuned_rule_reads_back_as_the_matcher_that_it_was_made_from(name):
    task = task_of(name)
    text = emit_spec([task.rule(task.space.config(task.space.tilings[0]))])
    assert (task.matcher.dispatch is None) == (name in ("f16", "dynamic", "nchw", "attention"))
    assert (
        compiler()[0].call(_read_back, text)
        == compiler()[0].call(_read_back, link(text).text)
        == task.matcher
    )


def test_a_rule_that_runs_passes_reads_back_too():
    [task] = [task for task in tasks(special.pointwise_convolution(2)) if task.representative.rewrite]
    text = emit_spec([task.rule(task.space.config(task.space.tilings[0]))])
    assert compiler()[0].call(_read_back, text) == task.matcher


def test_a_dispatch_signature_with_one_more_check_is_not_taken_for_the_plain_one():
    task = task_of("elementwise")
    text = emit_spec([task.rule(task.space.config(task.space.tilings[0]))])
    extra = f'transform.match.operation_name %function ["func.func"] : {OP}\n%ops ='
    found = compiler()[0].call(_read_back, text.replace("%ops =", extra))
    assert found.others and found.dispatch is None


@pytest.mark.parametrize(
    "sizes", [SizeRange(1, 512), SizeRange(600), SizeRange(64, 1024, 32), SizeRange(multiple=1024)]
)
def test_ranges_read_back_and_iree_matches_the_sizes_that_they_allow(sizes):
    text = spec(as_rule("match", rows(sizes)))
    assert compiler()[0].call(_read_back, text) == rows(sizes)
    allowed = {
        f"rows_{n}" for n in (512, 1024) if sizes.low <= n <= (sizes.high or n) and n % sizes.multiple == 0
    }
    assert tiles(link(text).text).keys() - {"rows_2048_user_config"} == allowed


@pytest.mark.parametrize(
    ("broad", "narrow"),
    [
        ([], [SizeRange(1, 512)]),
        ([SizeRange(1, 512)], [SizeRange(1, 128)]),
        ([SizeRange(64)], [SizeRange(128, 256)]),
        ([SizeRange(multiple=16)], [SizeRange(multiple=48)]),
    ],
)
def test_a_wider_range_covers_a_narrower_one_and_check_reports_that(broad, narrow):
    broad, narrow = rows(*broad), rows(*narrow)
    assert broad.covers(narrow) and narrow.covers(narrow) and not narrow.covers(broad)
    for order, shadowed in (((broad, narrow), ["b"]), ((narrow, broad), [])):
        specs = sources(spec(*(as_rule(name, found) for name, found in zip("ab", order, strict=True))))
        findings = compiler()[0].call(inspect, specs, None, None, None)[0].findings
        assert [found.rule for found in findings if found.code == "shadowed"] == shadowed


def test_any_size_covers_a_static_and_a_dynamic_one_which_do_not_cover_each_other():
    static, dynamic = rows(size=128), rows(size=DYNAMIC)
    assert rows().covers(static) and rows().covers(dynamic)
    assert not static.covers(dynamic) and not dynamic.covers(static)
