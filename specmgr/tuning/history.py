"""One run's view of the store: the keys of its dispatches, and which stored trials still hold."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from specmgr.evaluate.runner import SPARE_S
from specmgr.records import DEFAULT, Dispatch, Knobs, Trial
from specmgr.store import Store, digest
from specmgr.tuning.options import Options
from specmgr.tuning.plan import Group

_MOST_WINNERS = 3


def family(dispatch: Dispatch) -> tuple[object, ...]:
    """What dispatches have in common when they differ only in size."""
    op = dispatch.op
    return op.kind, op.reductions, [(operand.element, operand.loops) for operand in op.operands]


class History:
    def __init__(
        self,
        store: Store,
        model: str,
        setup: Mapping[str, Any],
        dispatches: Sequence[Dispatch],
        options: Options,
        started: float,
    ) -> None:
        """`setup` holds everything but the dispatch and the config that can change a result."""
        self._store = store
        self._options = options
        self._started = started
        self._keys = {d.name: (digest(setup, d.fingerprint), digest(setup, family(d))) for d in dispatches}
        listed = [
            {
                "name": d.name,
                "kind": d.kind,
                "calls": d.calls,
                "key": self._keys[d.name][0],
                "default": d.default.text,
            }
            for d in dispatches
        ]
        self.run = store.begin_run(model, setup, listed)

    def recall(self, group: Group, member: Dispatch) -> list[Trial]:
        if self._options.fresh:
            return []
        stored = (found.trial for found in self._store.trials(self._keys[member.name][0], member.name))
        return [self._under_limits(trial) for trial in stored if self._holds(group, trial)]

    def winners_like(self, dispatch: Dispatch) -> list[Knobs]:
        return [] if self._options.fresh else self._store.winners(self._keys[dispatch.name][1], _MOST_WINNERS)

    def record(self, trials: Sequence[Trial]) -> None:
        if trials:
            keyed = [(*self._keys[trial.dispatch], trial) for trial in trials]
            self._store.add(self.run, time.monotonic() - self._started, keyed)

    def _holds(self, group: Group, trial: Trial) -> bool:
        """A trial that ran into a limit is tried again under a wider one."""
        options = self._options
        if trial.config == DEFAULT:
            return trial.status == ("compiled" if options.compile_only else "ok")
        if (
            group.space.tiling_of(trial.config.knobs) is None
            or group.space.config(trial.config.knobs) != trial.config
        ):
            return False
        if trial.status == "spills":
            return self._spills(trial)
        if trial.status == "compiled":
            return options.compile_only
        limit_s = {
            "compile_timeout": options.compile_timeout_s,
            "run_timeout": options.run_timeout_s or SPARE_S,
        }
        return (limit_s.get(trial.status) or 0) <= (trial.limit_s or 0)

    def _spills(self, trial: Trial) -> bool:
        return trial.config != DEFAULT and (trial.resources.spill_bytes or 0) > self._options.max_spill_bytes

    def _under_limits(self, trial: Trial) -> Trial:
        over = trial.status in ("ok", "compiled") and self._spills(trial)
        return dataclasses.replace(trial, status="spills", median_us=None) if over else trial
