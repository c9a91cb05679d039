"""A default that is wrong, or that does not compile, is checked against the same dispatch on the CPU."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import pytest

from specmgr.core.files import Source
from specmgr.generators.rules import Candidate
from specmgr.measure.builder import LocalBuilder
from specmgr.measure.records import Failure
from specmgr.measure.reference import References
from specmgr.measure.reference.dispatches import cpu_references

from support import models
from support.models import elementwise, read

MODEL = elementwise("512x1024xf32", ("mulf",))


def only_output(outputs):
    """The first request is the one that is tuned, and any others are at other sizes."""
    [output] = next(iter(outputs.by_request.values())).values()
    return output


@pytest.fixture
def miscompile(monkeypatch):
    """Make the compiler add where it should multiply, for the candidates that `which` picks."""
    [other] = read(elementwise("512x1024xf32", ("addf",)), "cpu").dispatches
    real = LocalBuilder.build

    def install(which, failure=None):
        def build(builder, candidate, final):
            if candidate.dispatch.name != other.name or not which(candidate):
                return real(builder, candidate, final)
            if failure:
                return failure, 0.0
            wrong = Candidate(other)
            built, elapsed_s = real(builder, wrong, final)
            return dataclasses.replace(built, digest=built.digest + candidate.config.text), elapsed_s

        monkeypatch.setattr(LocalBuilder, "build", build)

    return install


def has_no_rule(candidate):
    return candidate.spec() is None


@pytest.mark.parametrize(
    ("failure", "finding"),
    [(None, "IREE MISCOMPILES it"), (Failure("compile_error", "no way"), "failed to compile: no way")],
)
def test_a_bad_default_is_reported_and_always_gets_a_rule(run_tune, miscompile, failure, finding):
    miscompile(has_no_rule, failure)
    result = run_tune(MODEL, "cpu", trials=5)
    [dispatch] = result.dispatches
    assert dispatch.outcome == "improved" and finding in dispatch.reason
    assert "wrong_result" not in dispatch.trials and dispatch.trials["ok"] > 1
    assert any(w.startswith("DO NOT COMPILE THIS MODEL WITHOUT THE SPEC") for w in result.warnings)
    assert "keep this rule" in Path(result.spec).read_text()
    assert result.model.verdict != "not_run"


def test_an_old_repair_is_not_blamed_for_disagreeing_with_the_default(run_tune, miscompile, tmp_path):
    miscompile(has_no_rule)
    old = Path(run_tune(MODEL, "cpu", trials=5).spec).rename(tmp_path / "old.mlir")
    result = run_tune(MODEL, "cpu", trials=1, fresh=True, specs=[old])  # No candidate raises a doubt.
    assert not any("is left out: it ends in" in warning for warning in result.warnings)
    assert "MISCOMPILES" in result.dispatches[0].reason and "keep this rule" in Path(result.spec).read_text()


def test_a_default_that_agrees_with_the_cpu_stays(run_tune, miscompile):
    miscompile(lambda candidate: not has_no_rule(candidate))
    result = run_tune(MODEL, "cpu", trials=5)
    [dispatch] = result.dispatches
    assert (dispatch.outcome, result.spec) == ("kept_default", None)
    assert dispatch.reason.startswith("4 of 4 candidates gave wrong results")
    assert dispatch.reason.endswith("the default agrees with the CPU")


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_a_gpu_s_dispatch_runs_on_the_cpu(target):
    [dispatch] = read(models.attention(), target).dispatches
    with cpu_references("hip", 1, 60) as reference_of:
        [[output]] = reference_of(dispatch).outputs
    values = np.frombuffer(output, np.float16)
    assert values.size == 4 * 128 * 64 and 0 < np.abs(values).max() <= 1  # Means of values from -1 to 1.


@pytest.mark.parametrize("rows", ["4", "?"])
def test_the_cpu_as_a_reference_does_not_lose_the_terms_of_a_long_sum_in_f16(rows, tmp_path):
    text = f"""func.func @main(%x: tensor<{rows}x20480xf16>) -> tensor<{rows}xf16> {{
      %first = arith.constant 0 : index
      %count = tensor.dim %x, %first : tensor<{rows}x20480xf16>
      %zero = arith.constant 0.0 : f16
      %empty = tensor.empty({"%count" if rows == "?" else ""}) : tensor<{rows}xf16>
      %zeros = linalg.fill ins(%zero : f16) outs(%empty : tensor<{rows}xf16>) -> tensor<{rows}xf16>
      %y = linalg.generic {{indexing_maps = {models.maps("(i, j) -> (i, j)", "(i, j) -> (i)")},
          iterator_types = ["parallel", "reduction"]}}
          ins(%x : tensor<{rows}x20480xf16>) outs(%zeros : tensor<{rows}xf16>) {{
      ^bb0(%term: f16, %total: f16):
        %size = math.absf %term : f16
        %sum = arith.addf %size, %total : f16
        linalg.yield %sum : f16
      }} -> tensor<{rows}xf16>
      return %y : tensor<{rows}xf16>
    }}"""
    lowering = read(text, inputs=("4x20480xf16",))
    with cpu_references("hip", 1, 60) as reference_of:
        [[alone]] = reference_of(lowering.dispatches[0]).outputs
    assert np.allclose(np.frombuffer(alone, np.float16), 10240, rtol=0.02)
    with contextlib.closing(References(Source("model.mlir", text.encode()), "hip", (), {})) as references:
        whole = references.start("cpu", lowering).result()
    assert np.allclose(only_output(whole).sample.values, 10240, rtol=0.02)


LONG, SHORT = "tensor<4x20480xf16>", "tensor<4xf16>"


@pytest.mark.parametrize(
    ("op", "kind", "total"),
    [
        (
            f"linalg.reduce {{arith.addf}} ins(%sizes : {LONG}) outs(%zeros : {SHORT}) dimensions = [1]",
            SHORT,
            40960,
        ),
        (
            f"linalg.matvec ins(%sizes, %ones : {LONG}, tensor<20480xf16>) outs(%zeros : {SHORT}) -> {SHORT}",
            SHORT,
            40960,
        ),
        (f"linalg.softmax dimension(1) ins(%sizes : {LONG}) outs(%empty : {LONG}) -> {LONG}", LONG, 4),
    ],
    ids=["reduce", "matvec", "softmax"],
)
def test_nor_does_it_lose_those_of_a_named_op(op, kind, total):
    text = f"""func.func @main(%x: {LONG}) -> {kind} {{
      %sizes = math.absf %x : {LONG}
      %zeros = arith.constant dense<0.0> : {SHORT}
      %ones = arith.constant dense<1.0> : tensor<20480xf16>
      %empty = tensor.empty() : {LONG}
      %y = {op}
      return %y : {kind}
    }}"""
    lowering = read(text)
    with cpu_references("hip", 1, 60) as reference_of:
        assert not any(isinstance(reference_of(dispatch), str) for dispatch in lowering.dispatches)
    with contextlib.closing(References(Source("model.mlir", text.encode()), "hip", (), {})) as references:
        values = only_output(references.start("cpu", lowering).result()).sample.values
    assert values.mean() * (4 * 20480 if kind == LONG else 4) == pytest.approx(total, rel=0.02)


def test_the_cpu_is_a_reference_for_a_maximum_in_f16_which_stock_iree_cannot_link():
    kind = "tensor<64x127xf16>"
    text = f"""func.func @main(%x: {kind}, %y: {kind}) -> {kind} {{
      %z = arith.maxnumf %x, %y : {kind}
      return %z : {kind}
    }}"""
    with cpu_references("hip", 1, 60) as reference_of:
        [[output]] = reference_of(read(text).dispatches[0]).outputs
    # The larger of two values that are uniform from -1 to 1 has this mean.
    assert np.frombuffer(output, np.float16).mean() == pytest.approx(1 / 3, abs=0.03)
