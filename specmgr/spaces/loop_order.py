"""Work around IREE's wrong results for a matmul whose N loop comes before its M loop, on NVIDIA.

IREE lays out the result's tile in the order of the loops, and never puts a thread's 2x2 fragment of it back in
the order that `mma.sync` takes. Half of the results then land in the wrong places. Every 1x1 convolution with
its channels first is such a matmul, and IREE's own config for it is wrong too.
"""

import dataclasses
from collections.abc import Sequence

from specmgr.records import Annotation, Config, Knobs, Op
from specmgr.target import Chip


def is_transposed(op: Op, chip: Chip) -> bool:
    """Whether matrix instructions would give wrong results for the op as it is."""
    m, n = op.roles.get("m"), op.roles.get("n")
    return bool(chip.backend == "cuda" and op.form == "plain" and m and n and m[-1] > n[-1])


def safe_order(op: Op) -> tuple[int, ...]:
    """For each new loop, the old one. The N loops go behind the other parallel loops."""
    moved = iter(sorted(op.parallel, key=lambda loop: loop in op.roles["n"]))
    return tuple(loop if loop in op.reductions else next(moved) for loop in range(len(op.sizes)))


def interchanged(op: Op, order: Sequence[int]) -> Op:
    operands = tuple(
        dataclasses.replace(operand, loops=tuple(tuple(map(order.index, dim)) for dim in operand.loops))
        for operand in op.operands
    )
    loops = ", ".join(f"d{loop}" for loop in range(len(order)))
    results = (", ".join(f"d{dim[0]}" if dim else "0" for dim in operand.loops) for operand in operands)
    return dataclasses.replace(
        op,
        sizes=tuple(op.sizes[loop] for loop in order),
        dynamic=tuple(op.dynamic[loop] for loop in order),
        operands=operands,
        maps=f"[{', '.join(f'affine_map<({loops}) -> ({result})>' for result in results)}]",
        roles={role: tuple(sorted(map(order.index, found))) for role, found in op.roles.items()},
    )


def interchanged_knobs(knobs: Knobs, order: Sequence[int]) -> Knobs:
    return {
        name: tuple(value[loop] for loop in order)
        if isinstance(value, tuple) and len(value) == len(order) and name != "promote_operands"
        else value
        for name, value in knobs.items()
    }


def with_maps_of(op: Op, root: int, config: Config) -> Config:
    """A rule interchanges parallel loops by giving the op other indexing maps."""
    maps = Annotation(root, "indexing_maps", op.maps)
    return dataclasses.replace(config, annotations=(*config.annotations, maps))
