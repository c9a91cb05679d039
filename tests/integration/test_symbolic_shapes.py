"""The bounds and ties that MLIR states with `torch.bind_symbolic_shape` hold for every size that a model is run at."""

import pytest

from specmgr.core.errors import InputError
from specmgr.core.signature import DynamicSize
from specmgr.iree.ir.symbolic_shapes import bound_sizes

from support import models

ROW = "!torch.vtensor<[?],f32>"
PAGED = f"""
func.func @main(%tokens: {ROW}, %blocks: !torch.tensor<[?],f32>) -> ({ROW}, {ROW}) {{
  %own = torch.copy.to_vtensor %blocks : {ROW}
  %n = torch.symbolic_int "n" {{min_val = 2, max_val = 3}} : !torch.int
  torch.bind_symbolic_shape %tokens, [%n], affine_map<()[s0] -> (s0 * 32)> : {ROW}
  torch.bind_symbolic_shape %own, [%n], affine_map<()[s0] -> (s0)> : {ROW}
  %a = torch.aten.tanh %tokens : {ROW} -> {ROW}
  %b = torch.aten.exp %own : {ROW} -> {ROW}
  return %a, %b : {ROW}, {ROW}
}}"""
FORMS = f"""
func.func private @declared({ROW})
func.func @main(%x: {ROW}, %y: !torch.vtensor<[4,?,?,?],f32>) {{
  %m = torch.symbolic_int "m" {{min_val = 2, max_val = 9223372036854775806}} : !torch.int
  %n = torch.symbolic_int "n" {{min_val = 0, max_val = 8}} : !torch.int
  torch.bind_symbolic_shape %y, [%n, %m], affine_map<()[s0, s1] -> (4, s1 * 2 - 1, s0 + s1, s0 + 1)>
    : !torch.vtensor<[4,?,?,?],f32>
  %a = torch.aten.tanh %x : {ROW} -> {ROW}
  torch.bind_symbolic_shape %a, [%n], affine_map<()[s0] -> (s0)> : {ROW}
  return
}}"""


def read_sizes(compiler, text):
    return bound_sizes(compiler.parse(text))


def shapes(requests):
    return [[one.shape for one in call.inputs] for [call] in requests]


def test_each_size_of_an_argument_that_is_linear_in_one_symbol_is_read():
    assert models.compiler("gfx942")[0].call(read_sizes, FORMS) == {
        "main": [DynamicSize(1, 1, "m", 2, -1, 3, None), DynamicSize(1, 3, "n", 1, 1, 1, 9)]
    }


def test_other_sizes_keep_the_ties_and_bounds():
    lowering = models.read(PAGED, inputs=("64xf32", "2xf32"))
    assert shapes(lowering.other_requests) == [[(96,), (3,)]]
    assert {use.at for one in lowering.dispatches for use in one.uses} == {"64xf32,2xf32", "96xf32,3xf32"}


@pytest.mark.parametrize(("inputs", "assumed"), [((), [(96,), (3,)]), (("64xf32",), [(64,), (2,)])])
def test_assumed_sizes_keep_them_too(inputs, assumed):
    assert shapes(models.read(PAGED, inputs=inputs, assume_sizes=True).requests) == [assumed]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"calls": ("main,64,3",)}, "--call .* tensor 1 is 3, .* for 2 here, since .* tensor 0 is 64"),
        ({"inputs": ("128xf32", "4xf32")}, "--input .* tensor 0 is 128, .* for 64 to 96"),
        ({"sizes": ("70,2",)}, "--at 70xf32,2xf32 .* is 70, .* for steps of 32, such as 96"),
    ],
)
def test_sizes_of_the_user_s_that_break_them_are_refused(selection, message):
    with pytest.raises(InputError, match=message):
        models.read(PAGED, **selection)
