"""One run's view of the store: the keys of its dispatches, and which stored trials still hold."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from specmgr.evaluate.runner import SPARE_S
from specmgr.records import DEFAULT, Dispatch, Knobs, Resources, Trial
from specmgr.store import Store, digest
from specmgr.tuning.opinions import OPINION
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
        # A trial that was compared with a wrong default says nothing of one that is compared with a repair.
        self._repaired_keys = {d.name: digest(setup, d.fingerprint, "repaired") for d in dispatches}
        listed = [
            {
                "name": d.name,
                "kind": d.kind,
                "calls": d.calls,
                "key": self._keys[d.name][0],
                "repaired_key": self._repaired_keys[d.name],
                "default": d.default.text,
            }
            for d in dispatches
        ]
        self.run = store.begin_run(model, setup, listed)

    def recall(self, group: Group, member: Dispatch) -> list[Trial]:
        stored = self._stored(member)
        default = next((trial.resources for trial in stored if trial.config == DEFAULT), Resources())
        return [self._under_limits(trial, default) for trial in stored if self._holds(group, trial, default)]

    def mark_repaired(self, group: Group) -> None:
        """Keep the group's trials apart from now on."""
        self._keys |= {m.name: (self._repaired_keys[m.name], self._keys[m.name][1]) for m in group.members}

    def recall_default(self, dispatch: Dispatch) -> Trial | None:
        return next((t for t in self._stored(dispatch) if t.config == DEFAULT and t.status == "ok"), None)

    def winners_like(self, dispatch: Dispatch) -> list[Knobs]:
        return [] if self._options.fresh else self._store.winners(self._keys[dispatch.name][1], _MOST_WINNERS)

    def record(self, trials: Sequence[Trial]) -> None:
        if trials:
            keyed = [(*self._keys[trial.dispatch], trial) for trial in trials]
            self._store.add(self.run, time.monotonic() - self._started, keyed)

    def _stored(self, dispatch: Dispatch) -> list[Trial]:
        if self._options.fresh:
            return []
        return [found.trial for found in self._store.trials(self._keys[dispatch.name][0], dispatch.name)]

    def _holds(self, group: Group, trial: Trial, default: Resources) -> bool:
        """A trial that ran into a limit is tried again under a wider one."""
        options = self._options
        if trial.config == DEFAULT:
            return not group.repair and trial.status == ("compiled" if options.compile_only else "ok")
        if OPINION not in trial.config.knobs and (
            group.space.tiling_of(trial.config.knobs) is None
            or group.space.config(trial.config.knobs) != trial.config
        ):
            return False
        if trial.status == "spills":
            return trial.resources.spills_beyond(default, options.max_spill_bytes)
        if trial.status == "compiled":
            return options.compile_only
        limit_s = {
            "compile_timeout": options.compile_timeout_s,
            "run_timeout": options.run_timeout_s or SPARE_S,
        }
        return (limit_s.get(trial.status) or 0) <= (trial.limit_s or 0)

    def _under_limits(self, trial: Trial, default: Resources) -> Trial:
        spills = trial.resources.spills_beyond(default, self._options.max_spill_bytes)
        over = trial.status in ("ok", "compiled") and spills
        return dataclasses.replace(trial, status="spills", median_us=None) if over else trial
