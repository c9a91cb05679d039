import pytest

from specmgr.core.calls import Argument
from specmgr.core.errors import InputError
from specmgr.model.requests import bind_request, bind_sizes, open_call, read_calls, with_examples
from specmgr.options import ModelOptions

SIGNATURES = {
    "prefill": [Argument("i64", (1, -1)), Argument("f16", (-1, 4))],
    "decode": [Argument("i64", (2,)), Argument("index", None), Argument("f16", (-1, 4))],
}


def opened(*texts):
    return [open_call(call, call.function, SIGNATURES[call.function]) for call in read_calls(texts)]


def shapes(request):
    return [[value.shape for value in call.inputs] for call in request]


def test_a_call_has_shapes_values_and_gaps():
    prefill, decode = bind_request(opened("prefill, 1x7, 3x4xf16", "decode,2xi64=[5, 6],7,3x4:128"))
    assert shapes([prefill, decode]) == [[(1, 7), (3, 4)], [(2,), None, (3, 4)]]
    assert [value.data.tolist() for value in decode.inputs[:2]] == [[5, 6], 7]
    assert (prefill.repeats, decode.repeats) == (1, 128)
    assert shapes(bind_request(opened("decode,,,9x4"))) == [[(2,), None, (9, 4)]]


@pytest.mark.parametrize(
    ("weights", "repeats"), [((0.25, 1), [1, 4]), ((0.1, 0.9), [1, 9]), ((2, 6), [2, 6])]
)
def test_weights_become_whole_numbers(weights, repeats):
    assert [call.repeats for call in read_calls([f"f:{weight}" for weight in weights])] == repeats


def test_a_call_keeps_the_examples_of_the_static_arguments_that_it_leaves_out():
    examples = ["2xi64=5 6", "7", "3x4xf16"]
    [plain], [sized] = (
        bind_request([with_examples(*opened(text), examples)]) for text in ("decode", "decode,,8,9x4")
    )
    assert shapes([plain, sized]) == [[(2,), None, (3, 4)], [(2,), None, (9, 4)]]
    assert [value.data.tolist() for value in sized.inputs[:2]] == [[5, 6], 8]


def test_at_gives_the_sizes_that_the_calls_leave_open():
    small, large = bind_sizes(opened("prefill,,3x4", "decode,,,3x4:9"), ["1x8:3", "1x64"])
    assert (small.at, small.weight, large.at) == ("1x8xi64", 0.75, "1x64xi64")
    assert shapes(large.request) == [[(1, 64), (3, 4)], [(2,), None, (3, 4)]]
    assert [call.repeats for call in large.request] == [1, 9]
    [size] = bind_sizes(opened("prefill", "decode"), ["1x8,5x4,6x4"])
    assert shapes(size.request) == [[(1, 8), (5, 4)], [(2,), None, (6, 4)]]


@pytest.mark.parametrize(
    ("calls", "size", "message"),
    [
        (["decode:0"], None, "--call decode:0: the weight '0' is not a number above 0"),
        (["decode,3"], None, "--call decode,3: 3xi64 is 3xi64, but argument 0 of @decode is 2xi64"),
        (["prefill,,,1"], None, r"--call prefill,,,1: @prefill takes 2 arguments \(.*\), but it gives 3"),
        (["prefill,@absent.npy"], None, "--call prefill,@absent.npy: cannot read @absent.npy"),
        (["prefill", "decode"], "1x8,5x4", "it has 2 shapes, but the calls have 3 dynamic arguments"),
        (["decode,,,3x4"], "5x4", "no argument of @decode has one that --call leaves open"),
    ],
)
def test_what_is_no_call(calls, size, message):
    with pytest.raises(InputError, match=message):
        bind_sizes(opened(*calls), [size])


@pytest.mark.parametrize("other", [{"function": "f"}, {"inputs": ["2xf32"]}])
def test_calls_do_not_go_with_the_other_way_to_name_a_call(other):
    with pytest.raises(InputError, match="cannot go with --function or --input"):
        ModelOptions(calls=["f"], **other)
