"""Integer arithmetic, checked against MLIR's own folding of constants."""

import itertools

import pytest
from iree.compiler import ir, passmanager

from specmgr.iree.ir.interpreter import Interpreter

BINARY = "addi subi muli andi ori xori divui divsi ceildivui ceildivsi floordivsi remui remsi maxui maxsi minui minsi"
PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge"


def cases(kind):
    for a, b in itertools.product((-7, -1, 7, 2**31 - 1), (-2, 2, 5)):
        ops = [(f"arith.{name} %a, %b : {kind}", kind) for name in BINARY.split()]
        ops += [(f"arith.cmpi {name}, %a, %b : {kind}", "i1") for name in PREDICATES.split()]
        ops += [(f"arith.{name} %a, %b : {kind}", kind) for name in ("shli", "shrui", "shrsi") if b > 0]
        casts = {"i32": ("extsi", "extui"), "i64": ("trunci",)}[kind]
        ops += [
            (f"arith.{name} %a : {kind} to {to}", to)
            for name in casts
            for to in ["i16" if kind == "i64" else "i64"]
        ]
        for op, result in ops:
            constants = f"%a = arith.constant {a} : {kind}\n%b = arith.constant {b} : {kind}"
            yield f"() -> {result} {{\n{constants}\n%c = {op}\nreturn %c : {result}\n}}", int(result[1:])


@pytest.mark.parametrize("kind", ["i32", "i64"])
def test_every_integer_op_gives_the_bits_that_mlir_folds_it_to(kind):
    texts, widths = zip(*cases(kind), strict=True)

    def results():
        returned = (Interpreter().run(function.regions[0].blocks[0])[0] for function in module.body)
        return {text: value % 2**width for text, value, width in zip(texts, returned, widths, strict=True)}

    with ir.Context():
        module = ir.Module.parse("\n".join(f"func.func @f{index}{text}" for index, text in enumerate(texts)))
        ours = results()
        passmanager.PassManager.parse("builtin.module(canonicalize)").run(module.operation)
        assert all(len(function.regions[0].blocks[0].operations) == 2 for function in module.body)
        assert ours == results()
