"""The compiler's own constraints say which matmul tilings are valid. We drop none without a named rule."""

from collections import Counter

import pytest
import z3
from iree.compiler.dialects import iree_codegen

from specmgr.generators.iree.gpu import matmul_tilings as space
from specmgr.generators.iree.gpu.copies import can_share_copy
from specmgr.iree.ir.mlir import find_ops
from specmgr.iree.target import Target, start_compiler

from support.models import matmul, tasks
from support.spec_kit import compiler

FLAGS = ("--iree-codegen-emit-pipeline-constraints", "--iree-codegen-add-tuner-attributes")
UNKNOWNS = ("mma_idx", "wg_0", "wg_1", "red_2", "sg_m_cnt", "sg_n_cnt")


def constraints(iree, text):
    module = iree.parse(text)
    iree.run(module, stop="executable-configurations")
    return [
        (
            str(op.attributes["pipeline"]),
            str(op.attributes["knobs"]),
            iree_codegen.convert_constraints_op_to_smtlib(op),
        )
        for op in find_ops(module, "iree_codegen.smt.constraints")
    ]


def solutions(smtlib):
    solver = z3.Solver()
    solver.from_string(smtlib)
    unknowns = [z3.Int(name) for name in UNKNOWNS]
    while solver.check() == z3.sat:
        values = [solver.model().eval(unknown).as_long() for unknown in unknowns]
        solver.add(z3.Or([unknown != value for unknown, value in zip(unknowns, values, strict=True)]))
        yield values


def rule_against(op, chip, mma, distributed, m, n, k, rows, columns):
    threads = rows * columns * chip.subgroup_sizes[0]
    if rule := space.left_out(op, chip, space.TileShape(m, n, k, threads)):
        return rule
    if k // mma.k not in space.K_INSTRUCTIONS:
        return "an uncommon count"
    if distributed and min(m, n) * k % (4 * threads):
        return "the copies do not split into half vectors"
    if distributed and not all(can_share_copy(shape, 16, threads) for shape in ((m, k), (k, n))):
        return "IREE finds no layout for a copy"
    return None


@pytest.mark.parametrize(("target", "shape"), [("gfx942", (64, 96, 64)), ("gfx1201", (48, 64, 96))])
def test_what_the_compiler_allows_is_offered_or_left_out_by_name(target, shape):
    text = matmul(*shape)
    [task] = tasks(text, target)
    chip = compiler(target)[1]
    offered = {
        (
            t["pipeline"],
            t["mma_kind"],
            *t["workgroup"][:2],
            t["reduction"][2],
            t["threads"],
            t.get("subgroup") or t["subgroup_basis"],
        )
        for t in task.space.tilings
    }
    worker, _ = start_compiler(Target.parse(target), FLAGS)
    with worker:
        problems = worker.call(constraints, text)
    fates = Counter()
    for evaluator, knobs, smtlib in problems:
        distributed = "VectorDistribute" in evaluator
        mmas = sorted(
            (mma for mma in chip.mmas if f"<{mma.name}>" in knobs),
            key=lambda mma: knobs.index(f"<{mma.name}>"),
        )
        for index, m, n, step, rows, columns in solutions(smtlib):
            mma = mmas[index]
            split = (rows, columns, 1) if distributed else (m // rows // mma.m, n // columns // mma.n, 0)
            name = "VectorDistribute" if distributed else "TileAndFuse"
            point = (name, mma.name, m, n, step, rows * columns * chip.subgroup_sizes[0], split)
            k = step if distributed else step * mma.k
            fate = (
                "offered"
                if point in offered
                else rule_against(task.representative.op, chip, mma, distributed, m, n, k, rows, columns)
            )
            assert fate, f"{point} is valid, and no rule leaves it out"
            fates[name, fate] += 1
    assert fates["TileAndFuse", "offered"] > 40 and fates["VectorDistribute", "offered"] > 0, fates
