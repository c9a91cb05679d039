"""Replay a search on recorded spaces, and print the mean of the best time over the best found.

Each FILE is a gzipped space (see CONTRIBUTING.md). Unless it holds its kernel, that is the .mlir of the same
name, beside it or in ../kernels. The compiler's default counts as one of the trials. Beside the searches of `tune`,
`estimate` goes by the analytic estimate alone, and `forest` is `guided` without the pretrained model.
"""

import argparse
import statistics
from pathlib import Path
from typing import get_args

from recordings import OTHERS, Recording

from specmgr.options import Options, Search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--search", choices=[*get_args(Search), *OTHERS], default="guided")
    options = parser.parse_args()
    scores, other = [], OTHERS.get(options.search)
    for path in options.files:
        recording, search = Recording.load(path), "guided" if other else options.search
        seeded = (Options(search=search, trials=options.trials, seed=seed) for seed in range(options.seeds))
        scores.append(statistics.fmean(recording.score(settings, other) for settings in seeded))
        print(f"{path.name}: {scores[-1]:.4f} ({len(recording.task.space.tilings)} configs)", flush=True)
    print(f"{statistics.fmean(scores):.4f}")


if __name__ == "__main__":
    main()
