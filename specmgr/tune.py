"""From a model to a verified, faster spec."""

import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from specmgr.compiler import COMPILER_VERSION
from specmgr.dispatch import Selection
from specmgr.dispatch.probes import make_probes
from specmgr.errors import InputError
from specmgr.files import Source, StrPath, write_atomically
from specmgr.model import open_model
from specmgr.search import guided
from specmgr.specs.read import open_specs
from specmgr.store import Store, default_path
from specmgr.tuning import diagnosis, handover, outcomes
from specmgr.tuning.budget import Budget
from specmgr.tuning.campaign import Campaign
from specmgr.tuning.finals import hold_finals
from specmgr.tuning.history import History
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.incumbents import Incumbent, find_incumbents, with_old_repairs
from specmgr.tuning.lineup import Lineup, repair_spec
from specmgr.tuning.model_build import ModelBuild, build_model
from specmgr.tuning.opinions import Opinions
from specmgr.tuning.options import Options
from specmgr.tuning.plan import Plan, make_plan
from specmgr.tuning.proof import Proof, Prover
from specmgr.tuning.result import DispatchResult, ModelResult, Phase, Progress, SearchResult, TuneResult
from specmgr.tuning.settlement import Settlements
from specmgr.tuning.survey import Survey
from specmgr.tuning.workshop import Workshop, open_workshop
from specmgr.worker import in_background

# Compiling and running a dispatch on the CPU may take this many times the limit for one candidate.
_REFERENCE_TIMEOUTS = 2


def tune(
    model: StrPath,
    options: Options | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    stop: threading.Event | None = None,
) -> TuneResult:
    """Tune a model, and write the spec if it is right and no slower.

    Setting `stop` ends the search early. What it has found by then is still raced, proved and written.
    """
    options = options or Options()
    started = time.monotonic()
    source, specs = open_model(model), open_specs(options.specs) if options.specs else []
    output = handover.output_path(source, options)
    on_progress(Progress("reading", 0.0))
    runs = not (options.dry_run or options.compile_only)
    if options.search == "guided" and runs:
        guided.preload()
    selection = Selection(options.function, tuple(options.inputs), assume_sizes=not runs)
    with open_workshop(
        source,
        options,
        selection,
        compiles=not options.dry_run,
        runs=runs,
        max_spill_bytes=options.max_spill_bytes,
    ) as shop:
        run = _Run(source, specs, output, options, shop, started, on_progress, stop or threading.Event())
        if options.dry_run:
            return run.conclude(())
        with Store(Path(options.db or default_path())) as store:
            history = History(store, source.name, run.setup(), shop.program.dispatches, options, started)
            result = dataclasses.replace(run.tune(history), run=history.run)
            store.end_run(history.run, dataclasses.asdict(result))
            return result


class _Run:
    def __init__(
        self,
        source: Source,
        specs: Sequence[Source],
        output: Path,
        options: Options,
        shop: Workshop,
        started: float,
        on_progress: Callable[[Progress], None],
        stop: threading.Event,
    ) -> None:
        self._source, self._specs, self._output = source, specs, output
        self._options, self._shop, self._started = options, shop, started
        self._on_progress, self._stop = on_progress, stop
        dispatches = shop.program.dispatches
        if shop.program.embeds_spec:
            raise InputError(
                f"{source.name} has a spec embedded, which a new one would replace; "
                "tune the model as it was before, and give that spec with --spec"
            )
        self._plan: Plan = make_plan(dispatches, shop.chip, options.only, options.flush_denormals)
        shop.check_memory([member for group in self._plan.groups for member in group.runnable])
        self._incumbents: Mapping[str, Incumbent] = (
            shop.compiler.call(find_incumbents, dispatches, specs) if specs else {}
        )
        self._plan = with_old_repairs(self._plan, self._incumbents)
        self._dispatches: Mapping[str, DispatchResult] = outcomes.planned(dispatches, self._plan)
        self._search = SearchResult(options.search, options.search)

    def setup(self) -> dict[str, object]:
        shop = self._shop
        return {
            "compiler": COMPILER_VERSION,
            "target": shop.target.name,
            "arch": shop.chip.arch,
            "flags": sorted(shop.flags),
            "device": shop.device.product if shop.device else None,
            "timing": dataclasses.asdict(self._options.timing) if shop.device else None,
        }

    def tune(self, history: History) -> TuneResult:
        shop, pipeline, options = self._shop, self._shop.pipeline, self._options
        budget = Budget(options, self._started, shop)
        survey, baseline = self._start_survey(history) if shop.device else (None, None)
        leads = [group.lead for group in self._plan.groups]
        with (
            Opinions(leads, shop.chip, shop.flags) as opinions,
            Settlements(shop, _REFERENCE_TIMEOUTS * options.compile_timeout_s) as settlements,
        ):
            campaign = Campaign(self._plan.groups, history, options, opinions, survey, settlements)
            for hunt in campaign.hunts:
                if old := self._incumbents.get(hunt.group.lead.name):
                    hunt.strategy.hint(old.candidate.config.knobs)

            def goes_on() -> bool:
                self._tell("searching", campaign)
                return not self._stop.is_set() and budget.allows_search(campaign, baseline)

            campaign.run(pipeline, goes_on)
            campaign.end(pipeline)
        hunts = campaign.hunts
        self._search = outcomes.search_result(options.search, hunts)
        if survey is None or baseline is None:
            self._dispatches = outcomes.searched(self._dispatches, hunts, runs=False)
            return self.conclude(hunts, survey)

        self._tell("racing", campaign)
        repaired = [hunt.group for hunt in hunts if hunt.group.repair]
        if repaired:  # Untuned, the model is wrong or does not compile.
            baseline = self._build_baseline(after=baseline, spec=repair_spec(repaired))
        pipeline.prepare_models()
        most = 1 if self._stop.is_set() else budget.finalist_count(campaign, baseline)
        finals = hold_finals(pipeline, hunts, self._incumbents, budget.spread, most)
        history.record([trial for final in finals.values() for trial in final.failures])

        self._tell("proving", campaign)
        lineup = Lineup(shop, list(finals.values()), self._specs, self._incumbents, repaired)
        proof = Prover(lineup, baseline).prove()
        searched = outcomes.searched(self._dispatches, hunts, runs=True)
        self._dispatches = outcomes.decided(searched, hunts, finals, proof, self._incumbents)
        return self.conclude(hunts, survey, proof)

    def conclude(
        self, hunts: Sequence[Hunt], survey: Survey | None = None, proof: Proof | None = None
    ) -> TuneResult:
        """Write the spec, if there is one, and sum up the run."""
        shop, interrupted = self._shop, self._stop.is_set()
        dispatches = shop.program.dispatches
        warnings = [*shop.program.warnings, *shop.pipeline.warnings, *(proof.warnings if proof else ())]
        warnings += diagnosis.wrong_default_warnings(dispatches, hunts, shop.chip)
        if survey:
            self._dispatches = outcomes.surveyed(self._dispatches, dispatches, survey)
            warnings += survey.warnings
            warnings += diagnosis.far_off_warnings(self._dispatches.values(), dispatches, hunts, shop.chip)
        path = None
        if proof and proof.spec:
            path = handover.beside_if_partial(self._output, self._options, interrupted)
            write_atomically(path, proof.spec)
            if path != self._output:
                warnings.append(
                    f"this run covered only a part of the model, so {self._output} was left as it is"
                )
        elif proof and proof.left_out:
            warnings.append(
                "no new spec was written, so the old specs still hold the rules that are named above"
            )
        return TuneResult(
            spec=str(path) if path else None,
            command=handover.compile_command(self._source, path, shop.target, shop.flags) if path else None,
            target=shop.target.name,
            device=shop.device.product if shop.device else None,
            elapsed_s=time.monotonic() - self._started,
            search=self._search,
            model=proof.model if proof else ModelResult(),
            dispatches=tuple(self._dispatches.values()),
            warnings=tuple(dict.fromkeys(warnings)),
            interrupted=interrupted,
        )

    def _start_survey(self, history: History) -> tuple[Survey, Future[ModelBuild] | None]:
        """Have the model's compiler make the probes, and then compile the untuned model if there is a need."""
        shop = self._shop
        dispatches = shop.program.dispatches
        types = sorted({element for dispatch in dispatches for element in dispatch.work.matmul_flops})
        probes = in_background(lambda: shop.compiler.call(make_probes, shop.chip, types))
        skipped = [d for d in dispatches if d.name in self._plan.skipped and d.calls and shop.can_run(d)]
        survey = Survey(probes, skipped)
        for stored in filter(None, map(history.recall_default, skipped)):
            survey.tell(stored)
        return survey, self._build_baseline(after=probes) if self._plan.groups else None

    def _build_baseline(self, after: Future[Any], spec: str | None = None) -> Future[ModelBuild]:
        """Compile the model while the run goes on, unless that would disturb its timings."""
        shop = self._shop

        def build() -> ModelBuild:
            concurrent.futures.wait([after])  # The compiler takes one call at a time.
            return build_model(shop.compiler, shop.program.lowered, spec, timeout_s=shop.model_timeout_s)

        future = in_background(build)
        if shop.target.backend == "cpu":
            future.result()
        return future

    def _tell(self, phase: Phase, campaign: Campaign) -> None:
        timed = [(hunt.default_us, hunt.standing.best_us) for hunt in campaign.hunts]
        before, after = (sum(pair[side] or 0 for pair in timed if all(pair)) for side in (0, 1))
        device = self._shop.device.product if self._shop.device else None
        elapsed_s = time.monotonic() - self._started
        self._on_progress(
            Progress(phase, elapsed_s, campaign.ended, before / after if after else None, device)
        )
