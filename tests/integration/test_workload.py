"""Counts, sizes, offsets and indices that the host code does not decide."""

import os
from pathlib import Path

import numpy as np
import pytest

from specmgr.core.files import Source
from specmgr.devices.model_data import parameter_keys
from specmgr.iree.importers import write_archive
from specmgr.model.extract import Selection, lower_model
from specmgr.model.real_run import Trace

from support import data_models, models
from support.data_models import BRANCH, COUNTED_LOOP, STORED_POSITION, UNTIL_SMALL, first_rows, lookup

IDS = np.arange(64, dtype=np.int32) * 7 % 100
GIVEN_IDS = ("64xi32=" + " ".join(map(str, IDS)),)
# The barrier keeps the sum in a dispatch of its own.
DOUBLED = lookup(
    ids="%doubled",
    before="""%sum = arith.addi %ids, %ids : tensor<64xi32>
  %doubled = util.optimization_barrier %sum : tensor<64xi32>""",
)


def lowered(text, traces=None, **selection):
    worker, chip = models.compiler("gfx942")
    source = Source("model.mlir", text.encode())
    return worker.call(lower_model, source, chip, Selection(**selection), Path(os.devnull), (), traces)


def named(lowering, part):
    [found] = [dispatch for dispatch in lowering.dispatches if part in dispatch.name]
    return found


def indices(lowering):
    [found] = [t.indices for d in lowering.dispatches for t in d.launches[0].tensors if t.indices]
    return found


def test_a_matmul_at_a_stored_offset_is_tuned_with_no_run():
    assert [task.representative.op.kind for task in models.tasks(STORED_POSITION, function="decode")] == [
        "contraction"
    ]
    assert not models.read(STORED_POSITION, "gfx942", (), function="decode").traces


def test_a_call_starts_with_the_state_that_the_earlier_ones_leave():
    [launch] = named(lowered(STORED_POSITION, calls=("prefill", "decode:5")), "matmul").launches
    assert [tensor.offset for tensor in launch.tensors if tensor.written] == [16 * 32 * 4]


def test_a_loop_is_counted_as_its_input_says():
    lowering = models.read(COUNTED_LOOP, inputs=("i32=200",))
    assert (named(lowering, "8x32x32").calls, named(lowering, "8x16x32").calls) == (200, 1)
    assert lowering.extra_submissions > 200
    assert not lowering.warnings


def test_another_lowering_reuses_the_run():
    [(key, trace)] = models.read(COUNTED_LOOP, inputs=("i32=200",)).traces.items()
    [tag] = trace.reports
    three = Trace({tag: [(np.int32(3).tobytes(), bytes(4))]})
    assert named(lowered(COUNTED_LOOP, {key: three}, inputs=("i32=200",)), "8x32x32").calls == 3


def test_a_loop_until_convergence_is_run_on_the_real_weights(tmp_path):
    write_archive(path := tmp_path / "weights.irpa", {"w": np.eye(32, dtype=np.float32) / 2})
    files = parameter_keys([("model", str(path))])
    lowering = lowered(UNTIL_SMALL, inputs=("8x32xf32=1000",), weight_files=files)
    assert named(lowering, "matmul").calls == 10
    assert not lowering.warnings


def test_a_branch_that_real_data_does_not_take_has_no_calls():
    lowering = lowered(BRANCH, inputs=("i1=0",))
    assert [named(lowering, part).calls for part in ("8x32x32", "elementwise", "8x16x32")] == [0, 1, 1]


def test_made_up_data_rules_out_no_branch_and_is_warned_of():
    lowering = lowered(BRANCH)
    assert [dispatch.calls for dispatch in lowering.dispatches] == [1, 1, 1]
    [warning] = lowering.warnings
    assert "made up" in warning
    assert "8x32x32" in warning
    assert "8x16x32" not in warning


def test_counts_that_no_run_can_give_are_named():
    text = COUNTED_LOOP.replace(
        "%end = tensor.extract %count[] : tensor<i32>",
        """%answer = func.call @other.count(%count) : (tensor<i32>) -> tensor<i32>
  %end = tensor.extract %answer[] : tensor<i32>""",
    )
    lowering = lowered(text + "\nfunc.func private @other.count(tensor<i32>) -> tensor<i32>")
    assert [dispatch.calls for dispatch in lowering.dispatches] == [1, 1]
    cause, unknown = lowering.warnings
    assert "could not be run on the CPU" in cause
    assert "unknown for 0_matmul_8x32x32_f32," in unknown
    assert "8x16x32" not in unknown


def test_a_size_from_data_is_timed_and_smaller_ones_are_checked():
    dispatch = named(lowered(first_rows(), inputs=("i64=48",)), "matmul")
    assert [launch.workload[0] for launch in dispatch.launches] == [48, 47, 24, 1]
    assert dispatch.weights == (1.0,)
    assert dispatch.op.extent("m") == 48


def test_given_ids_are_used_with_no_run():
    lowering = models.read(lookup(), inputs=GIVEN_IDS)
    assert indices(lowering).values == IDS.tobytes()
    assert not lowering.traces


def test_computed_ids_come_from_a_run():
    assert indices(lowered(DOUBLED, inputs=GIVEN_IDS)).values == (2 * IDS).tobytes()


def test_ids_that_are_computed_from_made_up_ones_are_spread_with_no_run():
    lowering = lowered(DOUBLED)
    assert (indices(lowering).bounds, indices(lowering).values) == ((1000,), b"")
    assert not lowering.traces


def test_ids_that_break_a_scatters_promise_are_not_used():
    assert not indices(lowered(data_models.scatter("true"), inputs=("8x2xi32=0",))).values
    assert indices(lowered(data_models.scatter("false"), inputs=("8x2xi32=0",))).values


@pytest.mark.parametrize(("ids", "is_same"), [("64xi32=1", False), *((one, True) for one in GIVEN_IDS)])
def test_stored_times_are_shared_only_by_ids_that_are_about_as_spread(ids, is_same):
    [spread], [given] = models.read(lookup()).dispatches, models.read(lookup(), inputs=(ids,)).dispatches
    assert (spread.fingerprint == given.fingerprint) == is_same


def test_given_ids_hold_for_a_static_kernel_of_a_dynamic_model():
    text = lookup().replace("%ids: tensor<64xi32>,", "%ids: tensor<64xi32>, %x: tensor<?xf32>,")
    text = text.replace("-> tensor<64x16xf32> {\n", "-> (tensor<64x16xf32>, tensor<?xf32>) {\n", 1).replace(
        "return %rows : tensor<64x16xf32>",
        "%y = arith.negf %x : tensor<?xf32>\n  return %rows, %y : tensor<64x16xf32>, tensor<?xf32>",
    )
    assert indices(lowered(text, inputs=(*GIVEN_IDS, "100xf32"))).values == IDS.tobytes()


def test_the_whole_model_gets_spread_ids_only_where_nothing_else_reads_them():
    [[call]] = models.read(lookup()).requests
    assert len(set(call.inputs[0].data)) == 64
    assert 900 < call.inputs[0].data.max() < 1000
    assert not call.inputs[0].given
    also_returned = lookup().replace(
        "-> tensor<64x16xf32> {\n", "-> (tensor<64x16xf32>, tensor<64xi32>) {\n", 1
    )
    also_returned = also_returned.replace(
        "%rows : tensor<64x16xf32>", "%rows, %ids : tensor<64x16xf32>, tensor<64xi32>"
    )
    assert [lowered(text).requests[0][0].inputs[0].data for text in (also_returned, DOUBLED)] == [None, None]


def test_a_run_that_has_failed_is_not_made_for_another_lowering():
    lowering = lowered(COUNTED_LOOP, {"": Trace(problem="no answer after 30 s")}, inputs=("i32=200",))
    assert "no answer after 30 s" in lowering.warnings[0]
