"""Correct the scale of a stored run's trials by that run's final race.

A search times the default once, and later runs scale its trials by that time. If the machine was busy just then, all
of them would seem far faster than they are, and no new config could become a finalist.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from specmgr.database.store import StoredTrial, StoredWinner, digest
from specmgr.records import DEFAULT
from specmgr.stats import USUAL_NOISE


def calibrated(stored: Sequence[StoredTrial], winners: Iterable[StoredWinner]) -> list[StoredTrial]:
    """Return one dispatch's trials. Where a race belies a run's time for the default, its candidates get the race's."""
    raced = {(won.run, won.config_key): won.default_us / won.tuned_us for won in winners if won.tuned_us}
    defaults_us = {}
    for found in stored if raced else ():
        trial, speedup = found.trial, raced.get((found.run, digest(found.trial.config.text)))
        if speedup and trial.median_us and trial.default_us:
            implied_us = speedup * trial.median_us
            if not 1 / USUAL_NOISE < implied_us / trial.default_us < USUAL_NOISE:
                defaults_us[found.run] = implied_us
    return [
        replace(found, trial=replace(found.trial, default_us=defaults_us[found.run]))
        if found.run in defaults_us and found.trial.median_us and found.trial.config != DEFAULT
        else found
        for found in stored
    ]
