"""Generated kernels give the results of IREE's code for the CPU. They run in Triton's interpreter."""

import math
import random

import numpy as np
import pytest

from specmgr.generators.triton import templates_for, write_kernel
from specmgr.generators.triton.template import Setting

from support import indexed_models, special_models
from support.interpreted import mismatches, outputs
from support.models import MMT, attention, compiled, contract, convolution, matmul
from support.spec_kit import compiler
from support.triton_models import (
    CAUSAL,
    FUSING,
    MODELS,
    PADDING,
    for_chip,
    generic,
    main,
    masked_attention,
    padded_convolution,
    padded_pool,
    random_model,
    row_reduction,
    scalar_model,
    triton_task,
)

pytestmark = pytest.mark.triton
NAN, INF = math.nan, math.inf


def some_points(dispatch, seed):
    """Pick a tiling of each template that fits, with random fine knobs. The interpreter is slow on small tiles."""
    generator, graph = random.Random(seed), dispatch.graph
    sizes = {name: dispatch.workload[place] for name, (place, _) in graph.sizes.items()}
    setting, steps = Setting(graph, compiler()[1], sizes), math.prod(dispatch.op.sizes)
    steps /= dispatch.op.extent("n") * dispatch.op.extent("k1") if dispatch.kind == "attention" else 1
    for name, template in templates_for(graph).items():
        tilings = [own for own in template.tilings(setting) if steps / math.prod(own["block"]) < 400]
        if tilings:
            extra = {"group": generator.choice([1, 2, 8]), "persistent": generator.choice([0, 3])}
            yield {"template": name, **generator.choice(tilings), **extra}


def differences(worker, text, flags=(), seed=0):
    dispatch = triton_task(text, flags=flags)[0].representative
    points = list(some_points(dispatch, seed))
    assert points
    return worker.call(mismatches, dispatch, points)


def run(worker, text, *inputs):
    """Return a model's result by each template that fits it."""
    dispatch = triton_task(text)[0].representative
    return [worker.call(outputs, dispatch, knobs, inputs)[0] for knobs in some_points(dispatch, 0)]


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"over 2 GB"}))
def test_each_kind_of_dispatch(worker, name):
    assert differences(worker, *MODELS[name]) == []


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_layouts_and_epilogues(worker, seed):
    assert differences(worker, random_model(seed), FUSING, seed) == []


@pytest.mark.parametrize("name", indexed_models.CASES)
def test_scatters_gathers_copies_and_argmaxes(worker, name):
    case = indexed_models.CASES[name]
    dispatch = triton_task(case.text, inputs=case.inputs)[0].representative
    points = list(some_points(dispatch, 0))
    assert points and worker.call(mismatches, dispatch, points, None, case.values) == []


def test_each_part_of_a_split_matmul_has_all_of_its_tiles(worker):
    task, space = triton_task(MODELS["split unevenly"][0])
    knobs = {"template": "matmul", "block": (16, 16, 16), "warps": 1}
    assert worker.call(mismatches, task.representative, [knobs, {**knobs, "persistent": 4}]) == []
    built = compiled(task.candidate(task.representative, space.config(knobs)))
    assert built.kernels[0].grid == (3 * 2 * 4, 1, 1)


@pytest.mark.parametrize("columns", [96, 160, 192])
def test_a_tile_in_two_pieces_covers_each_column_once(worker, columns):
    dispatch = triton_task(MODELS["accumulating"][0].replace("36", "270"))[0].representative
    knobs = {"template": "matmul", "block": (32, columns, 16), "warps": 1}
    assert write_kernel(dispatch, knobs).text.count("tl.dot") == 2
    assert worker.call(mismatches, dispatch, [knobs, {**knobs, "persistent": 3}]) == []


@pytest.mark.parametrize(("head", "products"), [(24, 2), (40, 4), (80, 4), (112, 2)])
def test_a_head_is_covered_by_two_pieces_where_that_saves_work(worker, head, products):
    dispatch = triton_task(attention(40, keys=50).replace("x64x", f"x{head}x"))[0].representative
    knobs = {"template": "attention", "block": (32, 32), "warps": 1}
    assert write_kernel(dispatch, knobs).text.count("tl.dot") == products
    assert worker.call(mismatches, dispatch, [knobs]) == []


@pytest.mark.parametrize("head", [288, 512])
def test_programs_may_share_out_the_columns_of_a_head(worker, head):
    dispatch = triton_task(attention(40, keys=50).replace("x64x", f"x{head}x"))[0].representative
    knobs = {"template": "attention", "block": (32, 32), "warps": 1, "columns": 128}
    assert worker.call(mismatches, dispatch, [knobs]) == []


def test_a_head_that_is_too_wide_for_one_program_has_tilings():
    tilings = triton_task(attention().replace("x64x", "x512x"), "sm_80")[1].tilings
    assert tilings and all("columns" in tiling for tiling in tilings)


def test_one_vector_may_be_broadcast_along_two_axes(worker):
    squares = generic(
        "squares", "i", [("a", "24xf32", "i")], ("24xf32", "i"), "%y = arith.mulf %x0, %x0 : f32"
    )
    both = [("squares", "24xf32", "i"), ("squares", "24xf32", "j")]
    table = generic("table", "ij", both, ("24x24xf32", "ij"), "%y = arith.subf %x0, %x1 : f32")
    kind = "tensor<24x24xf32>"
    region = f"flow.dispatch.region -> ({kind}) {{ {squares} {table} flow.return %table : {kind} }}"
    assert differences(worker, main({"a": "24xf32"}, "24x24xf32", f"%result = {region}")) == []


@pytest.mark.parametrize(("columns", "products"), [(32, 1), (64, 1), (96, 4), (128, 2)])
def test_on_hopper_two_results_come_from_one_product_if_its_tile_is_whole(worker, columns, products):
    target, flags = for_chip("sm_90a")
    task = triton_task(special_models.shared_left_operand(), target, (*flags, *special_models.HORIZONTAL))[0]
    knobs = {"template": "matmul", "block": (64, columns, 64), "warps": 4}
    assert write_kernel(task.representative, knobs).text.count("tl.dot") == products
    assert worker.call(mismatches, task.representative, [knobs]) == []


def test_a_bias_is_loaded_before_the_loop_and_a_residual_after_it(worker):
    product = (
        "%sum = linalg.matmul ins(%a, %b : tensor<20x64xf32>, tensor<64x24xf32>) outs(%c : tensor<20x24xf32>)"
    )
    whole, body = ("20x24xf32", "mn"), "%y = arith.addf %x0, %x1 : f32"
    biased = generic("result", "mn", [("sum", *whole), ("bias", "24xf32", "n")], whole, body)
    kinds = {"a": "20x64xf32", "b": "64x24xf32", "c": whole[0], "bias": "24xf32"}
    dispatch = triton_task(main(kinds, whole[0], f"{product} -> tensor<{whole[0]}>", biased))[
        0
    ].representative
    knobs = {"template": "matmul", "block": (16, 16, 16), "warps": 1}
    before, _, after = write_kernel(dispatch, knobs).text.partition("for step")
    assert (before.count("tl.load"), after.count("tl.load")) == (1, 3)
    assert worker.call(mismatches, dispatch, [knobs]) == []


WINDOWS = {
    "channels last": convolution(
        "depthwise_conv_2d_nhwc_hwc", "2x9x16x12xf32", "3x5x12xf32", "2x7x12x12xf32"
    ),
    "channels first": convolution("depthwise_conv_2d_nchw_chw", "2x3x14x9xf32", "3x3x3xf32", "2x3x12x7xf32"),
    "strided": convolution(
        "depthwise_conv_2d_nhwc_hwc", "1x7x13x8xf32", "3x3x8xf32", "1x3x6x8xf32", stride=2
    ),
    "dilated": convolution(
        "depthwise_conv_2d_nhwc_hwc", "1x7x10x8xf32", "3x3x8xf32", "1x3x6x8xf32", dilation=2
    ),
    "pool": convolution("pooling_nhwc_max", "2x9x13x12xf32", "3x3xf32", "2x4x6x12xf32", stride=2),
    "padded": padded_convolution(4),
}


@pytest.mark.parametrize(
    ("text", "knobs"),
    [
        (padded_pool("max", "f16", 60), {"template": "pointwise", "block": (256,)}),
        (padded_pool("sum", "f32", 60), {"template": "pointwise", "block": (256,)}),
        (padded_convolution(26, "fhwc"), {"template": "matmul", "block": (64, 32, 32)}),
    ],
    ids=["pool", "widened pool", "convolution"],
)
def test_a_window_that_iree_cannot_vectorize_with_its_padding_runs_on_the_cpu_too(worker, text, knobs):
    dispatch = triton_task(text, flags=(*PADDING, "--iree-opt-generalize-matmul"))[0].representative
    assert "tensor.pad" in [op.name for op in dispatch.ops]
    assert worker.call(mismatches, dispatch, [knobs]) == []


@pytest.mark.parametrize("name", WINDOWS)
def test_neighbours_in_one_lane_share_the_loads_of_their_windows(worker, name):
    task = triton_task(WINDOWS[name], flags=PADDING)[0]
    setting = Setting(graph := task.representative.graph, compiler()[1], {})
    unrolls = {own.get("unroll") for own in templates_for(graph)["pointwise"].tilings(setting)} - {None}
    points = [
        {"template": "pointwise", "block": block, "unroll": unroll}
        for block in [(64,), (8, 8)]
        for unroll in [*unrolls, 5]  # Five divides none of these.
    ]
    assert unrolls and worker.call(mismatches, task.representative, points) == []
    text = write_kernel(task.representative, points[0]).text
    assert text.count("tl.store") == points[0]["unroll"] and text.count("for step") == 1


@pytest.mark.parametrize(("op", "exact"), [("erf", np.vectorize(math.erf)), ("tanh", np.tanh)])
def test_a_quick_function_is_all_but_rightly_rounded_for_every_f16(worker, op, exact):
    every = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    text = scalar_model(f"%y = math.{op} %x0 : f16", "f16", "f16", every.size)
    dispatch, knobs = triton_task(text)[0].representative, {"template": "pointwise", "block": (8192,)}
    assert f"quick_{op}" in write_kernel(dispatch, knobs).text
    [actual] = worker.call(outputs, dispatch, knobs, [every])
    with np.errstate(invalid="ignore"):
        wanted = exact(every.astype(np.float64))
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(every))
        assert np.nanmax(abs(actual - wanted) / np.spacing(abs(wanted).astype(np.float16))) < 0.6
    precise = triton_task(scalar_model(f"%y = math.{op} %x0 : f32"))[0].representative
    assert "quick" not in write_kernel(precise, knobs).text


def test_each_update_of_a_scatter_counts_where_all_are_the_same(worker):
    dispatch = triton_task(indexed_models.histogram())[0].representative
    points = [{"template": "pointwise", "block": block} for block in [(16,), (4, 4)]]
    assert worker.call(mismatches, dispatch, points, None, {"i64": [3, 0, 3, 8, 3]}) == []


def rows_with_ties(element):
    rows = np.random.default_rng(0).integers(-3, 4, (6, 70)).astype(element)
    if element == "f4":
        rows[0], rows[1], rows[2, :40], rows[3, 30] = NAN, -INF, NAN, NAN
        rows[3, 50] = 9
    return rows


@pytest.mark.parametrize(
    ("test", "start", "wins"),
    [
        ("cmpf ogt", "0xFF800000", np.greater),
        ("cmpf oge", "0xFF800000", np.greater_equal),
        ("cmpf olt", "-3.0", np.less),
        ("cmpi sle", "0", np.less_equal),
    ],
)
def test_an_argmax_treats_ties_and_nans_as_a_loop_does(worker, test, start, wins):
    element, kind = ("f32", "f4") if "cmpf" in test else ("i8", "i1")
    rows, expected = rows_with_ties(kind), np.zeros(6)
    best = np.full(6, -INF if "x" in start else float(start))
    for position, column in enumerate(rows.T):
        expected[won := wins(column, best)] = position
        best[won] = column[won]
    results = run(worker, indexed_models.arg_compare(test, element, start), rows)
    assert [list(actual) for actual in results] == [list(expected)] * 2


def test_a_maximum_with_its_position_stops_at_the_first_nan(worker):
    rows = rows_with_ties("f4")
    dispatch = triton_task(indexed_models.maximum_with_position())[0].representative
    knobs = {"template": "rows", "block": (4, 16)}
    best, positions = worker.call(outputs, dispatch, knobs, [rows])
    np.testing.assert_array_equal(best, rows.max(1))
    assert list(positions) == [0, 0, 0, rows[3, :30].argmax(), *rows[4:].argmax(1)]


def test_the_comparison_notices_a_wrong_kernel_and_a_missing_mask(worker):
    dispatch = triton_task(contract(MMT, "20x40xf16", "24x40xf16", "20x24xf32"))[0].representative
    points = [{"template": "matmul", "block": (16, 16, 16), "warps": 1}]
    assert worker.call(mismatches, dispatch, points) == []
    assert "differ" in worker.call(mismatches, dispatch, points, ("range(3)", "range(2)"))[0]
    with pytest.raises(Exception, match="out of bounds"):
        worker.call(mismatches, dispatch, points, ("(m < 20)", "(m < 32)"))


FLOAT_OPS = {
    **{f"arith.{name} %x0, %x1": getattr(np, own) for name, own in [("divf", "divide"), ("remf", "fmod")]},
    **{f"arith.{name}f %x0, %x1": getattr(np, name) for name in ("maximum", "minimum")},
    "math.powf %x0, %x1": np.power,
    "math.roundeven %x0": lambda a, b: np.round(a),
    **{
        f"math.{name} %x0": lambda a, b, name=name: getattr(np, name)(a)
        for name in ("tanh", "log1p", "floor")
    },
}
FLOATS = np.array([0, 1, -1, 2, -3, 0.5, 1.5, -2.5, 1e-4, -0.09, 0.19, 0.21, 30, -INF, 100, NAN], np.float32)
PAIRS = [np.repeat(FLOATS, FLOATS.size), np.tile(FLOATS, FLOATS.size)]


@pytest.mark.parametrize("op", FLOAT_OPS)
def test_ops_on_floats_with_nans_ties_and_small_values(worker, op):
    body = f"%t = {op} : f32\n%u = arith.cmpf oeq, %x1, %t : f32\n%y = arith.select %u, %x1, %t : f32"
    [actual] = run(worker, scalar_model(body, size=PAIRS[0].size), *PAIRS)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, FLOAT_OPS[op](*PAIRS), rtol=3e-5, atol=1e-37)


@pytest.mark.parametrize("order", "ou")
@pytest.mark.parametrize("test", ["eq", "gt", "ge", "lt", "le", "ne"])
def test_a_comparison_with_a_nan_is_true_only_if_it_is_unordered(worker, order, test):
    body = f"%t = arith.cmpf {order}{test}, %x0, %x1 : f32\n%y = arith.uitofp %t : i1 to f32"
    [actual] = run(worker, scalar_model(body, size=PAIRS[0].size), *PAIRS)
    a, b = PAIRS
    assert (actual == np.where(np.isnan(a + b), order == "u", getattr(a, f"__{test}__")(b))).all()


INTEGER_OPS = {
    "%y = arith.divsi %x0, %x1 : i8": lambda a, b: np.trunc(a / b),
    "%y = arith.remsi %x0, %x1 : i8": np.fmod,
    "%y = arith.divui %x0, %x1 : i8": lambda a, b: a.view("u1") // b.view("u1"),
    "%y = arith.maxui %x0, %x1 : i8": lambda a, b: np.maximum(a.view("u1"), b.view("u1")),
    "%t = arith.cmpi ult, %x0, %x1 : i8\n%y = arith.extsi %t : i1 to i8": lambda a, b: (
        -1 * (a.view("u1") < b.view("u1"))
    ),
    "%l = arith.extui %x0 : i8 to i32\n%r = arith.extsi %x1 : i8 to i32\n%t = arith.maxsi %l, %r : i32\n"
    "%y = arith.trunci %t : i32 to i8": lambda a, b: np.maximum(a.view("u1"), b),
}


@pytest.mark.parametrize("body", INTEGER_OPS)
def test_ops_on_integers_with_and_without_a_sign(worker, body):
    values = np.array([-127, -7, -2, -1, 1, 2, 7, 127], np.int8)
    a, b = np.repeat(values, 8), np.tile(values, 8)
    [actual] = run(worker, scalar_model(body, "i8", "i8", 64), a, b)
    assert (actual == INTEGER_OPS[body](a, b).astype(int).astype(np.int8)).all()


def test_each_op_rounds_to_its_own_type(worker):
    body = "%t = arith.addf %x0, %x1 : f16\n%y = arith.subf %t, %x0 : f16"
    [actual] = run(
        worker, scalar_model(body, "f16", "f16", 32), np.full(32, 2048, "f2"), np.full(32, 0.5, "f2")
    )
    assert not actual.any()


@pytest.mark.parametrize(
    ("combiner", "start", "reduce"),
    [("maximumf", -2.0, np.max), ("minimumf", -1.0, np.min), ("addf", 3.0, np.sum), ("mulf", 2.0, np.prod)],
)
def test_a_reduction_keeps_nans_and_its_initial_value(worker, combiner, start, reduce):
    rows = np.random.default_rng(0).uniform(-1.2, -0.8, (6, 70)).astype(np.float32)
    rows[1, 69], rows[2] = NAN, -3
    results = run(worker, row_reduction(combiner, start=start), rows)
    assert len(results) == 2
    for actual in results:
        np.testing.assert_allclose(actual, reduce(rows, 1, initial=start), rtol=1e-5)


@pytest.mark.parametrize(
    ("combiner", "start", "reduce"), [("ori", "false", np.any), ("andi", "true", np.all)]
)
def test_a_reduction_of_booleans(worker, combiner, start, reduce):
    first = f"%b = arith.constant {start}\n%e = tensor.empty() : tensor<6xi1>"
    first += "\n%start = linalg.fill ins(%b : i1) outs(%e : tensor<6xi1>) -> tensor<6xi1>"
    body = f"%t = arith.cmpf ord, %x0, %x0 : f32\n%y = arith.{combiner} %t, %total : i1"
    tests = generic("result", "ij", [("a", "6x70xf32", "ij")], ("6xi1", "i"), body, "start")
    rows = np.ones((6, 70), np.float32)
    rows[1, 69], rows[2:4], rows[3, 0] = NAN, NAN, 1
    results = run(worker, main({"a": "6x70xf32"}, "6xi1", first, tests), rows)
    assert results and all(actual.tolist() == reduce(~np.isnan(rows), 1).tolist() for actual in results)


def test_a_maximum_that_ignores_nans_is_a_nan_only_if_all_are(worker):
    rows = np.full((6, 70), NAN, np.float32)
    rows[1:, 69] = -INF, -1, 0, 1, INF
    for actual in run(worker, row_reduction("maxnumf", start="0x7FC00000"), rows):
        np.testing.assert_array_equal(actual, rows[:, 69])


def test_a_sum_of_indices_does_not_overflow(worker):
    doubling = "\n".join(f"%i{n + 1} = arith.addi %i{n}, %i{n} : index" for n in range(3))
    body = f"""%place = linalg.index 0 : index
    %far = arith.constant 268435455 : index
    %i0 = arith.addi %place, %far : index
    {doubling}
    %wide = arith.index_cast %i3 : index to i64
    %t = arith.addi %wide, %x0 : i64
    %y = arith.addi %t, %x1 : i64"""
    [actual] = run(worker, scalar_model(body, "i64", "i64", 32), *np.zeros((2, 32), np.int64))
    assert (actual == 8 * (268435455 + np.arange(32))).all()


def test_a_causal_attention_skips_the_blocks_that_it_hides():
    def has_end(test):
        dispatch = triton_task(masked_attention(test))[0].representative
        return "end = " in write_kernel(dispatch, {"template": "attention", "block": (16, 16)}).text

    assert has_end(CAUSAL) and not has_end(CAUSAL.replace("sge", "sle"))


@pytest.mark.parametrize(
    "test",
    [
        "%seen = arith.cmpi sgt, %row, %key : index",  # The first row is wholly masked.
        "%seen = arith.cmpi sle, %row, %key : index",
        "%past = arith.constant 33 : index\n%last = arith.addi %row, %past : index\n"
        "%seen = arith.cmpi slt, %key, %last : index",
    ],
)
def test_other_masks_that_go_by_position(worker, test):
    dispatch = triton_task(masked_attention(test, rows=32, keys=75))[0].representative
    assert worker.call(mismatches, dispatch, [{"template": "attention", "block": (16, 16)}]) == []


@pytest.mark.parametrize("rows", [1, 32, 33])
def test_a_dynamic_matmul_is_right_on_both_sides_of_its_path_for_few_rows(worker, rows):
    text = matmul("?", 48, 64, "f32")
    tuned, run_at = (triton_task(text, "sm_80", inputs=(f"{m}x64xf32", "64x48xf32"))[0] for m in (512, rows))
    knobs = next(own for own in tuned.spaces["triton"].tilings if own["template"] == "matmul")
    assert "few_rows(" in write_kernel(run_at.representative, knobs).text
    forms = [{**knobs, **change} for change in tuned.spaces["triton"].for_other_sizes(knobs)]
    assert forms[0] == knobs and len({form["few_rows_block"][0] for form in forms}) == len(forms) > 2
    assert worker.call(mismatches, run_at.representative, forms if rows == 1 else [knobs]) == []
    built = compiled(run_at.candidate(run_at.representative, tuned.spaces["triton"].config(knobs)), "sm_80")
    tiles = math.ceil(rows / knobs["block"][0]) * math.ceil(48 / knobs["block"][1])
    few = math.ceil(rows * 48 / knobs["few_rows_block"][0])
    assert built.kernels[0].grid == (few if rows <= 32 else tiles, 1, 1)
