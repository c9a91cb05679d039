"""The checks that end a tuning early, since what it would write could be wrong."""

from specmgr.core.errors import InputError
from specmgr.core.records import Dispatch
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.measure.context import TuneContext
from specmgr.model.extract import Lowering
from specmgr.results import UnprovedError, WrongDispatchError, layer_words
from specmgr.specs.build import Build
from specmgr.tuning.run import Run, Tuning


def refuse_embedded_spec(context: TuneContext, lowering: Lowering) -> None:
    if lowering.embeds_spec:
        raise InputError(
            f"{context.source.name} has a spec embedded, which a new one would replace; "
            "tune the model as it was before, and give that spec with --spec"
        )


def unrepaired(context: TuneContext, build: Build) -> list[Dispatch]:
    """Return the dispatches whose default is known to be wrong, and which a build gives no rule."""
    compiler = context.lower(build)
    ruled = compiler.existing_rules([build.spec]) if build.spec else {}
    dispatches = compiler.lowering.dispatches
    return [d for d in dispatches if d.id not in ruled and is_miscompiled(d, context.chip, d.default)]


def refuse_known_miscompiles(run: Run, tuning: Tuning) -> None:
    """Refuse a model with a dispatch that is known to be wrong, and that can have no rule."""
    repaired = {member.id for task in tuning.plan.repairs for member in task.members}
    for dispatch in unrepaired(run.context, tuning.chosen.build):
        if (reason := tuning.plan.skipped.get(dispatch.id)) and dispatch.id not in repaired:
            fault = f"IREE MISCOMPILES {layer_words(dispatch.name, dispatch.origin)}"
            raise WrongDispatchError(
                f"{fault}, so nothing was written. No rule can repair it, since {reason}", fault
            )


def refuse_failing_options(run: Run, tuning: Tuning) -> None:
    """Stop searching under options once they have broken a default for good, while there is time for others."""
    chosen = tuning.chosen
    failed = [state for state in run.scheduler.trusted() if state.broken and not state.pending]
    if failed and chosen.build != chosen.baseline:
        # A dispatch that the baseline has too may only fail alone, on made-up inputs.
        shared = {dispatch.fingerprint for dispatch in run.context.lower(chosen.baseline).lowering.dispatches}
        for state in (state for state in failed if not shared >= {one.fingerprint for one in state.broken}):
            fault = f"for {state.task.representative.name}, {state.failure}"
            raise WrongDispatchError(fault, fault)


def refuse_lost_repairs(run: Run) -> None:
    """Stop where a default is wrong and only an old kernel repairs it. A winner would agree with the default."""
    checks = run.scheduler.checks
    for state in run.scheduler.states:
        old = checks and state.is_wrong and checks.old_repair(state.task)
        if old and old.generator not in state.task.spaces:
            dispatch = state.task.representative
            raise UnprovedError(
                f"nothing was written, since the earlier spec repairs {layer_words(dispatch.name, dispatch.origin)} "
                f"with a kernel, and no config can take its place.\nRun again with {old.generator.title()}."
            )
