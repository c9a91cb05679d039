"""What the top of the page says: whether a run left anything to use, and what else a reader has to know first.

The result of a run that an older release stored lacks some keys.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal

from specmgr.commands.report.figures import DispatchTrials
from specmgr.core.errors import counted
from specmgr.results import (
    REFERENCE_WORDS,
    CheckBasis,
    DispatchResult,
    ModelResult,
    check_words,
    unfinished,
    unfinished_words,
)
from specmgr.store import StoredRun
from specmgr.tuning.delivery import NO_BUILD_WORDS, Delivery, delivery_of

_RESUME = "Run the same command again, and it goes on from the stored trials."


@dataclass(frozen=True)
class Standing:
    """What a run has left its user with."""

    tone: Literal["good", "bad", "plain"]
    """Only a `good` run has commands to offer."""
    headline: str
    text: str


def standing(run: StoredRun) -> Standing:
    if (result := run.result) is None:
        return Standing(
            "bad",
            "This run did not end, so nothing was written or checked",
            f"It was killed, or is still running. No race has confirmed the times below. {_RESUME}",
        )
    model, delivery = ModelResult(**result["model"]), delivery_of(result)
    if result.get("error") or result.get("failed"):
        return Standing(
            "bad", "Do not use this: the run failed", f"Error: {result.get('error') or model.reason}"
        )
    if delivery in NO_BUILD_WORDS:
        happened, advice = NO_BUILD_WORDS[delivery]
        if delivery is Delivery.WRONG_WINNERS:
            return Standing("bad", "Do not use this run's winners", f"{happened}. {advice}")
        is_harmless = delivery in (Delivery.ONLY_COMPILED, Delivery.NO_RULE)
        return Standing("plain" if is_harmless else "bad", happened, advice)
    file = (
        result["pipeline"]["file"]
        if delivery is Delivery.FLAGS_FILE
        else result["spec"] or "The earlier build"
    )
    if model.unchecked or not (model.outputs_match or model.reference_matches):
        cause = model.unchecked or model.reason or "its outputs were not compared"
        text = f"{file} is in place, but the model could not be checked, since {cause}"
        return Standing("bad", "Do not use this until you have checked the model yourself", text)
    slower = " The model is slower with it, so read the warnings first." if model.verdict == "slower" else ""
    return Standing("good", f"{file} is ready to use", f"It passed the check of the whole model.{slower}")


def title(run: StoredRun) -> str:
    """Name a model by its file. One that has none, such as a PyTorch module, is known by what the run wrote."""
    result, model = run.result or {}, PurePath(run.model)
    written = result.get("spec") or result.get("vmfb") or (result.get("imported") or {}).get("mlir")
    return model.name if model.suffix else PurePath(written or model).name


def check(result: Mapping[str, Any]) -> dict[str, object]:
    """Return whether the tuned model's outputs were right, the words for that, and the name of the reference."""
    model = ModelResult(**result["model"])
    reference = model.reference and REFERENCE_WORDS[model.reference]
    if model.outputs_match is False:  # It was only the untuned model that agreed with the reference.
        model = replace(model, reference_matches=None)
    return {
        "matches": model.outputs_match if model.reference_matches is None else model.reference_matches,
        "words": check_words(model, CheckBasis(**result["basis"]) if "basis" in result else None),
        "reference": reference,
    }


def notes(run: StoredRun, dispatches: Sequence[DispatchTrials]) -> Iterator[str]:
    if (result := run.result) is None:
        return
    if result["interrupted"]:
        yield f"This run was interrupted, so its search ended early. {_RESUME}"
    outcomes = [DispatchResult(**dispatch.result) for dispatch in dispatches]
    if unfinished(outcomes) and delivery_of(result) not in (Delivery.FAILED, Delivery.ONLY_COMPILED):
        yield f"{unfinished_words(outcomes)}. Run again, with a larger --budget or more --trials."
    tried = (result.get("pipeline") or {}).get("tried", ())
    if untried := sum(variant["status"] == "not_reached" for variant in tried):
        some = f"{untried} of {counted(len(tried), 'variant')}"
        yield f"The run did not time {some} of the compiler's options, which needs a larger --budget."
    yield from (f"Warning: {warning}" for warning in result["warnings"])
    if gone := sum(max(sum(d.result["trials"].values()) - len(d.stored), 0) for d in dispatches):
        yield f"Later runs have replaced {gone:,} of this run's trials, which are not shown."
