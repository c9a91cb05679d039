import pytest

from specmgr.core import numerics
from specmgr.core.errors import InputError
from specmgr.core.records import Work

from support import models
from support.models import (
    SQUARE,
    attention,
    elementwise,
    function,
    matmul,
    matmul_then,
    read,
    square,
)


def test_equal_dispatches_are_one_with_a_call_count():
    [dispatch] = read(function("\n".join([square("a", "x"), square("b", "a"), square("y", "b")]))).dispatches
    assert (dispatch.kind, dispatch.calls, dispatch.op.sizes) == ("contraction", 3, (64, 64, 64))


def test_a_loop_multiplies_the_calls():
    body = f"""%c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c10 = arith.constant 10 : index
  %y = scf.for %i = %c0 to %c10 step %c2 iter_args(%last = %x) -> {SQUARE} {{
    {square("next", "last")}
    scf.yield %next : {SQUARE}
  }}"""
    assert [d.calls for d in read(function(body)).dispatches if d.kind == "contraction"] == [5]


def test_weights_are_listed_and_work_on_them_alone_is_never_called():
    weights = f'util.global private @w = #flow.parameter.named<"scope"::"layer.0/é"> : {SQUARE}\n'
    body = "\n".join(
        [f"%w = util.global.load @w : {SQUARE}", square("w2", "w"), "%y = arith.addf %x, %w2 : " + SQUARE]
    )
    lowering = read(weights + function(body, f"%x: {SQUARE}"))
    assert [(p.scope, p.key, p.element, p.shape) for p in lowering.parameters] == [
        ("scope", "layer.0/é", "f32", (64, 64))
    ]
    assert {d.kind: d.calls for d in lowering.dispatches} == {"contraction": 0, "elementwise": 1}


TORCH = "!torch.vtensor<[64,64],f32>"
ONNX_ATTRIBUTES = (
    "attributes {torch.onnx_meta.ir_version = 8 : si64, torch.onnx_meta.opset_version = 17 : si64}"
)
BATCH = "tensor<1x64x64xf32>"


@pytest.mark.parametrize(
    ("kind", "attributes", "body"),
    [
        (TORCH, "", f"%y = torch.aten.mm %a, %b : {TORCH}, {TORCH} -> {TORCH}"),
        (
            TORCH,
            ONNX_ATTRIBUTES,
            f'%y = torch.operator "onnx.MatMul"(%a, %b) : ({TORCH}, {TORCH}) -> {TORCH}',
        ),
        (SQUARE, "", f"%y = stablehlo.dot %a, %b : ({SQUARE}, {SQUARE}) -> {SQUARE}"),
        (
            BATCH,
            "",
            '%z = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>\n'
            f"%y = tosa.matmul %a, %b, %z, %z : ({BATCH}, {BATCH}, tensor<1xf32>, tensor<1xf32>) -> {BATCH}",
        ),
    ],
    ids=["torch", "onnx", "stablehlo", "tosa"],
)
def test_every_input_dialect_is_read(kind, attributes, body):
    lowering = read(
        f"func.func @f(%a: {kind}, %b: {kind}) -> {kind} {attributes} {{\n{body}\nreturn %y : {kind}\n}}"
    )
    [dispatch] = lowering.dispatches
    assert [dispatch.op.extent(role) for role in "mnk"] == [64, 64, 64]
    assert [(call.function, len(call.inputs)) for call in lowering.requests[0]] == [("f", 2)]


def test_a_launch_says_what_is_read_and_written():
    [launch] = read(matmul(32, 64, 16)).dispatches[0].launches
    found = [(t.binding, t.size_bytes, t.element, t.read, t.written) for t in launch.tensors]
    assert found == [
        (0, 1024, "f16", True, False),
        (1, 2048, "f16", True, False),
        (2, 8192, "f32", False, True),
    ]


def test_the_fingerprint_ignores_names_and_nothing_that_is_computed():
    def fingerprint(text):
        return read(text).dispatches[0].fingerprint

    assert fingerprint(matmul(name="one")) == fingerprint(matmul(name="other"))
    different = [matmul(), matmul(k=64), matmul(element="bf16"), matmul_then("mulf"), matmul_then("addf")]
    assert len(set(map(fingerprint, different))) == len(different)


def test_dynamic_sizes_come_from_the_inputs_and_others_are_added():
    [dispatch] = read(matmul("?", 64, 32), "sm_80", inputs=("128x32xf16",)).dispatches
    assert (dispatch.op.sizes, dispatch.op.dynamic) == ((128, 64, 32), (True, False, False))
    rows = [launch.tensors[-1].size_bytes // (64 * 4) for launch in dispatch.launches]
    assert rows[0] == 128 and {37, 133, 1} <= set(rows)
    other = read(matmul("?", 64, 32), "sm_80", inputs=("256x32xf16",)).dispatches[0]
    assert other.fingerprint != dispatch.fingerprint


def test_dynamic_arguments_with_no_input_are_named():
    with pytest.raises(InputError, match=r"argument 0 \(\?x32xf16\).*--input Nx32xf16"):
        read(matmul("?", 64, 32))
    assert "assumed" in read(matmul("?", 64, 32), assume_sizes=True).warnings[0]


@pytest.mark.parametrize(
    ("inputs", "sizes", "uncovered"),
    [
        (["128x32xf16"], ["1x32"], "128x32xf16"),
        (["128x32xf16"], ["128x32", "1x32:0.01"], None),
        (["128x32xf16"], [], None),
        (["128xf16"], ["1x32"], None),
        ([], ["1x32"], None),
    ],
)
def test_a_size_of_input_that_no_at_has_is_noted(inputs, sizes, uncovered):
    assert read(matmul("?", 64, 32), inputs=tuple(inputs), sizes=tuple(sizes)).uncovered_input == uncovered


def test_several_functions_are_all_called_unless_one_is_chosen():
    text = matmul(name="first") + elementwise(name="second")
    assert [d.calls for d in read(text).dispatches] == [1, 1]
    assert {d.kind: d.calls for d in read(text, function="second").dispatches} == {
        "elementwise": 1,
        "contraction": 0,
    }
    with pytest.raises(InputError, match="--function, or several with --call: first, second"):
        read(text, needs_one_function=True)
    with pytest.raises(InputError, match="did you mean 'second'"):
        read(text, function="secnd")


def test_the_tolerance_follows_the_narrowest_float_that_is_computed():
    texts = [matmul(element="i8", result="i32"), matmul(), attention(), matmul(result="f16")]
    exact, wide, rounded, narrow_sums = (numerics.tolerance(read(text).dispatches) for text in texts)
    assert 0 == exact < wide < 1e-3 < rounded <= narrow_sums < 0.05


@pytest.mark.parametrize(
    ("text", "work"),
    [
        (matmul(64, 32, 16), Work(2 * (64 * 16 + 16 * 32) + 4 * 64 * 32, {"f16": 2 * 64 * 32 * 16}, 0)),
        (models.elementwise("8x16xf32", ("mulf", "addf")), Work(2 * 4 * 128, {}, 2 * 128)),
    ],
    ids=["matmul", "elementwise"],
)
def test_work_is_counted(text, work):
    assert read(text).dispatches[0].work == work


def test_the_submissions_that_an_assertion_adds_are_counted():
    model = """func.func @main(%a: !t, %valid: i32) -> !t {
      %zeros = arith.constant dense<0.0> : !t
      %b = linalg.matmul ins(%a, %a : !t, !t) outs(%zeros : !t) -> !t
      %holds = arith.trunci %valid : i32 to i1
      cf.assert %holds, "not valid"
      %c = linalg.matmul ins(%b, %a : !t, !t) outs(%zeros : !t) -> !t
      return %c : !t
    }"""
    found = [
        read("!t = tensor<64x64xf32>\n" + model, "cpu", flags, inputs=("64x64xf32", "1"))
        for flags in ((), ("--iree-opt-strip-assertions",))
    ]
    assert [(one.assertions, one.extra_submissions) for one in found] == [(1, 1), (0, 0)]


def test_a_sum_that_a_scalar_scales_is_a_reduction():
    text = """func.func @main(%x: tensor<64xf32>, %t: tensor<f32>) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>],
      iterator_types = ["reduction"]} ins(%x, %t : tensor<64xf32>, tensor<f32>) outs(%zero : tensor<f32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %more = arith.addf %product, %sum : f32
    linalg.yield %more : f32
  } -> tensor<f32>
  return %y : tensor<f32>
}"""
    assert [dispatch.kind for dispatch in read(text, "cpu").dispatches] == ["reduction"]
