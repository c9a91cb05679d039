"""Tell what a run has left its user to build with. The summary and the report both go by this."""

import enum
from collections.abc import Mapping
from typing import Any

_DO_WITHOUT = "Build the model without one."


class Delivery(enum.Enum):
    """The build that a run has left, or else why there is none."""

    SPEC = enum.auto()
    FLAGS_FILE = enum.auto()
    EARLIER_BUILD = enum.auto()
    """A build with options of its own was at the output, and this run, which chose none, did not beat it."""
    FAILED = enum.auto()
    ONLY_COMPILED = enum.auto()
    WRONG_WINNERS = enum.auto()
    SLOWER = enum.auto()
    SLOWER_AT_A_SIZE = enum.auto()
    NO_RULE = enum.auto()


NO_BUILD_WORDS: Mapping[Delivery, tuple[str, str]] = {
    Delivery.FAILED: ("No spec was written, since the run failed", "Its error says why."),
    Delivery.ONLY_COMPILED: (
        "No spec was written, since nothing was run",
        "To get one, run on the device without --compile-only.",
    ),
    Delivery.WRONG_WINNERS: (
        "No spec was written, since every winner changed the model's outputs",
        _DO_WITHOUT,
    ),
    Delivery.SLOWER: ("No spec was written, since the model was slower with it", _DO_WITHOUT),
    Delivery.SLOWER_AT_A_SIZE: (
        "No spec was written, since the model was slower with it at one of its sizes",
        _DO_WITHOUT,
    ),
    Delivery.NO_RULE: ("No spec was written, since this run found no rule to keep", _DO_WITHOUT),
}
"""For each way of leaving no build, what happened and what to do."""


def delivery_of(result: Mapping[str, Any]) -> Delivery:
    """`result` is a `TuneResult` as it is stored. One that an older release stored lacks some keys."""
    model, options = result["model"], result.get("pipeline") or {}
    # A flags file with no option and no spec only repeats the user's own flags.
    if options.get("file") and (options["flags"] or result["spec"]):
        return Delivery.FLAGS_FILE
    if result["spec"]:
        return Delivery.SPEC
    if result["command"] and not options:
        return Delivery.EARLIER_BUILD
    if result.get("error") or result.get("failed"):
        return Delivery.FAILED
    if result["device"] is None:
        return Delivery.ONLY_COMPILED
    if model.get("outputs_match") is False:
        return Delivery.WRONG_WINNERS
    # With no rule, the model is raced only against an earlier build, and its own speedup is exactly 1.
    if model["speedup"] in (None, 1):
        return Delivery.NO_RULE
    return Delivery.SLOWER if model["speedup"] < 1 else Delivery.SLOWER_AT_A_SIZE
