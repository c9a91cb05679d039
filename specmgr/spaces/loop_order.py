"""Work around IREE's wrong results for a matmul whose N loop comes before its M loop, on NVIDIA.

IREE lays out the result's tile in the order of the loops, and never puts a thread's 2x2 fragment of it back in
the order that `mma.sync` takes. Half of the results then land in the wrong places. Every 1x1 convolution with
its channels first is such a matmul, and IREE's own config for it is wrong too.

The interchange is for matrix instructions alone. It leaves the result's indexing map a permutation, and IREE's
`ContractToChainFMA` then transposes each thread's tile of the result by mistake.
"""

from collections.abc import Sequence
from dataclasses import replace

from specmgr.compiler.miscompiles import is_transposed
from specmgr.compiler.target import Chip
from specmgr.op_records import Op
from specmgr.records import Annotation, Config, Knobs, tiles
from specmgr.spaces.matmul_tilings import mma_tilings


def needs_interchange(op: Op, chip: Chip) -> bool:
    return is_transposed(op, chip) and any(
        mma_tilings(interchanged(op, safe_order(op)), chip, distributed=True)
    )


def survives_interchange(op: Op, knobs: Knobs) -> bool:
    """Whether a tiling has a matrix instruction, or else gives each thread a tile that is its own transpose."""
    thread = tiles(knobs, "thread")
    return "mma_kind" in knobs or sum(thread[loop] > 1 for loop in op.parallel if thread) < 2


def safe_order(op: Op) -> tuple[int, ...]:
    """Return the old loop for each new one, in an order with the N loops behind the other parallel loops."""
    moved = iter(sorted(op.parallel, key=lambda loop: loop in op.roles["n"]))
    return tuple(loop if loop in op.reductions else next(moved) for loop in range(len(op.sizes)))


def interchanged(op: Op, order: Sequence[int]) -> Op:
    operands = tuple(
        replace(operand, loops=tuple(tuple(map(order.index, dim)) for dim in operand.loops))
        for operand in op.operands
    )
    loops = ", ".join(f"d{loop}" for loop in range(len(order)))
    results = (", ".join(f"d{dim[0]}" if dim else "0" for dim in operand.loops) for operand in operands)
    return replace(
        op,
        sizes=tuple(op.sizes[loop] for loop in order),
        dynamic=tuple(op.dynamic[loop] for loop in order),
        operands=operands,
        maps=f"[{', '.join(f'affine_map<({loops}) -> ({result})>' for result in results)}]",
        roles={role: tuple(sorted(map(order.index, found))) for role, found in op.roles.items()},
    )


def interchanged_knobs(knobs: Knobs, order: Sequence[int]) -> Knobs:
    by_loop = (name for name in knobs if len(tiles(knobs, name)) == len(order) and name != "promote_operands")
    return {**knobs, **{name: tuple(tiles(knobs, name)[loop] for loop in order) for name in by_loop}}


def with_maps_of(op: Op, root: int, config: Config) -> Config:
    """Make a config interchange the op's parallel loops, by giving the op other indexing maps."""
    maps = Annotation(root, "indexing_maps", op.maps)
    return replace(config, annotations=(*config.annotations, maps))
