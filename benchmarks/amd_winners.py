"""Report whether our spaces hold the winners of AMD's published specs, and how early a search would try them.

A winner is in a space if that has a tiling with its pipeline, its instruction, and its tile and subgroups along each of
M, N and K. It is there exactly if a side of several loops is also spread over them in the same way. Its rank
is that tiling's place in the order that a search starts from: the estimate's, or the pretrained model's. A tie counts
against us, and a winner that is not in the space ranks last. Fine knobs, such as prefetching, are not compared.
"""

import argparse
import functools
import math
import pickle
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from published_winners import TARGET, Winner, read_winners

from specmgr.core.ops import Op
from specmgr.core.records import Dispatch, Knobs, tiles
from specmgr.generators.iree import build_space
from specmgr.generators.iree.gpu.descriptors import describe
from specmgr.iree.target import Chip, start_compiler
from specmgr.search.cost_model.pretrained import PretrainedCosts

HALVES = {
    "development": ("SDXL int8", "large-batch convnets"),
    "held-out": ("SDXL f16", "Flux", "small-batch convnet"),
}
COMPUTE_UNITS = {"MI300X": 304, "MI300X QPX": 76, "MI308X": 80}


def tiling_key(op: Op, knobs: Knobs, by_loop: bool) -> Hashable:
    """Spell a tiling so that equal ones are equal. Unless `by_loop`, the loops of each role count as one."""
    op = op.as_matmul if knobs.get("igemm") else op

    def level(name: str) -> list[int]:
        return [*tiles(knobs, name), *[0] * len(op.sizes)][: len(op.sizes)]

    # A tile of 0 is the whole loop, and so is one that is too long, unless the loop is padded to it.
    sizes = (
        max(pair) or size
        for *pair, size in zip(level("workgroup"), level("reduction"), op.sizes, strict=True)
    )
    tile = [
        size if "padding" in knobs else min(size, whole) for size, whole in zip(sizes, op.sizes, strict=True)
    ]
    # Some rules have both of the first two keys, and TileAndFuse reads only the first.
    name = next((name for name in ("subgroup", "subgroup_basis") if name in knobs), "subgroups")
    split = [max(count, 1) for count in level(name)]
    groups = [(loop,) for loop in range(len(op.sizes))] if by_loop else op.roles.values()
    return (
        *(knobs.get(name) for name in ("pipeline", "threads", "igemm", "mma_kind", "qk_mma", "pv_mma")),
        *(math.prod(level[loop] for loop in group) for group in groups for level in (tile, split)),
    )


class Place(NamedTuple):
    """Where a winner is in its space."""

    rank: float
    exact: bool
    tilings: int


def at_a_real_size(dispatch: Dispatch) -> Dispatch:
    """Rules for attention leave its heads and lengths open, so give it those of SDXL's largest self-attention."""
    op = dispatch.op
    if dispatch.kind != "attention":
        return dispatch
    sizes = dict.fromkeys(op.roles["batch"], 1) | {op.roles[role][-1]: 4096 for role in ("m", "k2")}
    sizes[op.roles["batch"][-1]] = 20
    resized = replace(op, sizes=tuple(sizes.get(loop, size) for loop, size in enumerate(op.sizes)))
    return replace(dispatch, ops=tuple(resized if one is op else one for one in dispatch.ops))


def place_of(winner: Winner, chip: Chip, rank_by: str) -> Place:
    dispatch = at_a_real_size(winner.dispatch)
    space = build_space(dispatch, chip := replace(chip, compute_units=COMPUTE_UNITS[winner.chip]))
    op, costs = dispatch.op, space.estimate(space.tilings).cost
    if rank_by == "pretrained":
        space = replace(space, describe=functools.partial(describe, dispatch, chip, space.estimate))
    if space.describe and rank_by != "estimate":
        costs = PretrainedCosts(space).tilings[:, 0]
    wanted, exactly = (tiling_key(op, winner.knobs, by_loop) for by_loop in (False, True))
    alike = (i for i, tiling in enumerate(space.tilings) if tiling["threads"] == winner.knobs["threads"])
    same = [index for index in alike if tiling_key(op, space.tilings[index], False) == wanted]
    rank = int((costs <= costs[same].min()).sum()) if same else math.inf
    return Place(rank, any(tiling_key(op, space.tilings[i], True) == exactly for i in same), len(costs))


def distinct(winners: Sequence[Winner]) -> list[Winner]:
    """Count a winner once, however many releases repeat it. One that both halves have is not held out."""
    found: dict[Hashable, Winner] = {}
    for winner in sorted(winners, key=lambda winner: winner.model in HALVES["held-out"]):
        dispatch = winner.dispatch
        found.setdefault(
            (winner.chip, dispatch.fingerprint, tiling_key(dispatch.op, winner.knobs, True)), winner
        )
    return list(found.values())


def load(folder: Path, cache: Path | None) -> list[Winner | None]:
    if cache and cache.exists():
        return pickle.loads(cache.read_bytes())
    rules = list(read_winners(folder))
    if cache:
        cache.write_bytes(pickle.dumps(rules))
    return rules


def print_row(name: str, results: Sequence[Place]) -> None:
    ranks, exact, sizes = zip(*results, strict=True)
    held, early = (sum(rank < limit for rank in ranks) / len(ranks) for limit in (math.inf, 50))
    medians = f"{statistics.median(ranks):>11.0f} {early:>8.0%} {statistics.median(sizes):>8.0f}"
    print(f"{name:<28} {len(ranks):>7} {held:>8.0%} {statistics.fmean(exact):>8.0%} {medians}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the published specs")
    parser.add_argument("--half", choices=HALVES, action="append", help="by default, both")
    parser.add_argument("--cache", type=Path, help="keep the rebuilt ops here, since that step takes minutes")
    parser.add_argument("--rank-by", choices=("search", "estimate", "pretrained"), default="search")
    options = parser.parse_args()
    rules = load(options.folder, options.cache)
    winners = distinct([rule for rule in rules if rule])
    print(
        f"{len(rules)} rules, of which {rules.count(None)} no longer apply; {len(winners)} distinct winners"
    )
    worker, chip = start_compiler(TARGET)
    worker.close()
    for half in options.half or HALVES:
        groups = defaultdict(list)
        for winner in (winner for winner in winners if winner.model in HALVES[half]):
            result = place_of(winner, chip, options.rank_by)
            for group in enumerate(("all", winner.dispatch.kind, winner.chip, winner.model)):
                groups[group].append(result)
        print(f"\n{half:<28} winners in space  exactly median rank under 50  tilings")
        for (_, name), results in sorted(groups.items()):
            print_row(name, results)


if __name__ == "__main__":
    main()
