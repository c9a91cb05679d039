"""Find out whether a default config is to blame, by comparing it and some candidates with the CPU's outputs."""

from dataclasses import dataclass

from specmgr.evaluate.builder import Failure
from specmgr.evaluate.reference import build_reference
from specmgr.records import DEFAULT, Config
from specmgr.tuning.plan import Group
from specmgr.tuning.workshop import Workshop


@dataclass(frozen=True)
class Settlement:
    finding: str
    repair: Config | None = None
    """A config that agrees with the CPU, where the default does not."""


def settle(shop: Workshop, group: Group, suspects: list[Config]) -> Settlement:
    """The default is blamed only if a candidate agrees with the CPU, since the CPU's code could be wrong too."""
    reference = build_reference(group.lead, shop.target.backend, shop.model_timeout_s)
    if isinstance(reference, Failure):
        return Settlement(
            f"it does not compile for the CPU, so nothing says which is right: {reference.message}"
        )
    built = shop.pipeline.build([group.candidate(group.lead, config) for config in (DEFAULT, *suspects)])
    checked = shop.pipeline.check_against(group.lead, reference, built)
    if isinstance(checked, Failure):
        return Settlement(f"it does not run on the CPU, so nothing says which is right: {checked.message}")
    default, *others = checked
    if default is None:
        return Settlement("the default agrees with the CPU")
    repair = next((config for config, failure in zip(suspects, others, strict=True) if not failure), None)
    if repair is None:
        return Settlement("neither the default nor a candidate agrees with the CPU")
    if default.status == "wrong_result":
        return Settlement(f"IREE MISCOMPILES it: against the CPU's results, {default.message}", repair)
    return Settlement(f"IREE's own config for it ends in {default.status}: {default.message}", repair)
