"""The configs of IREE's own choosing that are known to give wrong results, on NVIDIA and on the CPU."""

from dataclasses import replace

from specmgr.core.ops import Op
from specmgr.core.records import Config, Dispatch, tiles
from specmgr.iree.target import Chip

_LONGEST_WHOLE_HEAD = 128


def has_known_miscompiles(chip: Chip) -> bool:
    return chip.backend in ("cuda", "cpu")


def is_miscompiled(dispatch: Dispatch, chip: Chip, config: Config) -> bool:
    if chip.backend == "cpu":
        return _splits_heads(dispatch, config)
    wrong = _misplaces_results(dispatch, chip, config) or _reads_garbage(dispatch, config)
    return wrong and has_known_miscompiles(chip)


def _splits_heads(dispatch: Dispatch, config: Config) -> bool:
    """Whether the config has the fault that `is_head_split_on_cpu` describes."""
    if dispatch.kind != "attention":
        return False
    op, steps = dispatch.op, dict(enumerate(tiles(config.knobs, "vector_reduction")))
    return any(
        steps.get(loop) and (op.dynamic[loop] or steps[loop] < op.sizes[loop]) for loop in op.roles["k1"]
    )


def is_head_split_on_cpu(op: Op) -> bool:
    """Whether an op is an attention whose heads IREE's own config for the CPU takes in several steps.

    Each step then goes through the softmax as if its part of a query's product with a key were the whole score.
    That is wrong for every type, with or without a mask.
    """
    return any(op.dynamic[loop] or op.sizes[loop] > _LONGEST_WHOLE_HEAD for loop in op.roles.get("k1", ()))


def _misplaces_results(dispatch: Dispatch, chip: Chip, config: Config) -> bool:
    """Whether the config has the fault that `is_transposed` describes. A direct convolution is a matmul too."""
    op, instruction = dispatch.op, str(config.knobs.get("mma_kind"))
    if op.kind == "convolution" and "igemm" not in config.knobs:
        op = replace(op, roles={"m": op.roles["image"], "n": op.roles["n"]})
    return op.kind != "attention" and instruction.startswith("NV_MMA_SYNC") and is_transposed(op, chip)


def _reads_garbage(dispatch: Dispatch, config: Config) -> bool:
    """Whether the config runs a strided 1x1 convolution as a reduction in several steps, which goes wrong."""
    op, steps = dispatch.op, tiles(config.knobs, "partial_reduction")
    strided = dispatch.rewrite is not None and config == dispatch.default and len(steps) == len(op.sizes)
    return strided and any(0 < steps[loop] < op.sizes[loop] for loop in op.reductions)


def is_transposed(op: Op, chip: Chip) -> bool:
    """Whether an op is a matmul whose N loop comes before its M loop, which IREE gets wrong on NVIDIA.

    IREE lays out the result's tile in the order of the loops, and never puts a thread's 2x2 fragment of it back in
    the order that `mma.sync` takes. Half of the results then land in the wrong places. Every 1x1 convolution with
    its channels first is such a matmul, and IREE's own config for it is wrong too.
    """
    m, n = op.roles.get("m"), op.roles.get("n")
    return bool(chip.backend == "cuda" and op.form == "plain" and m and n and m[-1] > n[-1])
