import collections
import dataclasses

import numpy as np
import pytest

from specmgr.core.errors import InputError
from specmgr.core.signature import Constant, Container, DynamicSize, Leaf, Signature, rebuilt

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    first: object = None
    second: object = None


ARGUMENTS = {
    "x": Leaf(),
    "extras": Container("builtins.dict", [Container("builtins.list", [Leaf(), Leaf()]), Leaf()], ["a", "b"]),
    "scale": Constant(2),
}
SIGNATURE = Signature.read(Signature(ARGUMENTS, Leaf(), positional=1).text())
EXTRAS = {"b": 4, "a": (2, 3)}


def test_arguments_are_put_in_the_compiled_function_s_order():
    assert SIGNATURE.flatten([1], {"scale": 2, "extras": EXTRAS}) == [1, 2, 3, 4]
    assert SIGNATURE.flatten([], {"extras": EXTRAS, "x": 1}) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([1, EXTRAS], {}, r"it takes \(x, \*, extras, scale\), but was given \(_, _\)"),
        ([1], {"x": 1, "extras": EXTRAS}, r"but was given \(_, x, extras\)"),
        ([1], {}, "its argument extras is missing"),
        ([1], {"extras": EXTRAS, "scale": 3}, "scale was fixed at 2"),
        ([1], {"extras": EXTRAS | {"c": 5}}, r"extras has to have the keys \['a', 'b'\]"),
        ([1], {"extras": EXTRAS | {"a": [2]}}, r"extras\['a'\] has to be a sequence of 2 items"),
    ],
)
def test_a_call_that_is_not_like_the_example_is_refused(arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        SIGNATURE.flatten(arguments, keywords)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [((0, 1), "is 0, but .* 2 to 8"), ((9, 19), "is 9, but"), ((4, 8), "is 8, but .* 9 here")],
)
def test_sizes_have_to_be_as_the_export_assumed(lengths, message):
    sizes = [DynamicSize(0, 0, "n", 1, 0, 2, 8), DynamicSize(1, 0, "n", 2, 1, 5, None)]
    signature = Signature({"x": Leaf(), "y": Leaf()}, Leaf(), sizes=sizes)
    assert len(signature.flatten([np.zeros(4), np.zeros(9)], {})) == 2
    assert len(signature.flatten([np.zeros(1), np.zeros(3)], {})) == 2  # PyTorch takes 1 for a bound of 2.
    with pytest.raises(InputError, match=message):
        signature.flatten(list(map(np.zeros, lengths)), {})


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        (f"{__name__}.Pair", None, Pair(1, None)),
        (f"{__name__}.Record", ["second", "first"], Record(None, 1)),
        ("builtins.list", None, [1, None]),
        ("not_imported.Record", ["a", "b"], {"a": 1, "b": None}),
        ("not_imported.Pair", None, (1, None)),
        ("builtins.Exception", ["a", "b"], {"a": 1, "b": None}),
    ],
)
def test_results_get_their_class_back_if_it_is_a_record_that_has_been_imported(kind, keys, expected):
    found = rebuilt(Container(kind, [Leaf(), Constant(None)], keys), iter([1]))
    assert (type(found), found) == (type(expected), expected)
