import operator
import random

import pytest

from specmgr.core.index import Index, flattened, unflattened

X, Y = map(Index.of, "xy")
OPERATORS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}


def expression(generator, depth):
    """Return an index, and the text of the same arithmetic with nothing simplified."""
    if not depth:
        leaf = generator.choice(["x", "y", "n", 1, 2, 3, 4, 12])
        return Index.of(leaf), str(leaf)
    (left, left_text), symbol = expression(generator, depth - 1), generator.choice(list(OPERATORS))
    right, right_text = expression(generator, depth - 1 if symbol in "+*" else 0)
    return OPERATORS[symbol](left, right), f"({left_text} {symbol} {right_text})"


@pytest.mark.parametrize("seed", range(5))
def test_simplifying_printing_and_substituting_keep_the_value(seed):
    generator = random.Random(seed)
    for _ in range(100):
        index, text = expression(generator, generator.randint(1, 4))
        values = {name: generator.randint(1, 50) for name in "xyn"}
        wanted = eval(text, values.copy())
        assert eval(str(index), values.copy()) == eval(str(index.joined()), values.copy()) == wanted, text
        assert index.where(values).constant == wanted, text


@pytest.mark.parametrize("sizes", [(8, 197, 64), (3, "n", 5), ("n", "y", 7), (5,)])
def test_a_flat_index_into_contiguous_dimensions_needs_no_division(sizes):
    shape = list(map(Index.of, sizes))
    assert flattened(unflattened(X, shape), shape) == X


def test_a_transposed_index_keeps_its_divisions():
    row, column = unflattened(X, [Index.of(4), Index.of(6)])
    assert str(flattened([column, row], [Index.of(6), Index.of(4)])) == "(x % 6) * 4 + (x // 6)"


def test_a_dividend_is_never_split_into_a_part_that_may_be_negative():
    """A kernel would take the remainder of -3 to be negative."""
    assert str((X * 4 + Y) % 4) == "(y % 4)"
    assert str((X * 4 + Y - 3) % 4) == "((x * 4 + y - 3) % 4)"
