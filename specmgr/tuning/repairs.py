"""Find the dispatches whose configs are known to give wrong results, and repair them with no device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.core.errors import SpecmgrError, printable
from specmgr.core.files import Source
from specmgr.core.records import Dispatch
from specmgr.generators.base import TunedRule
from specmgr.generators.iree import build_space, replacement_for
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import applied_config
from specmgr.iree.ir.executables import cut_out_each, dispatch_functions, exports_of
from specmgr.iree.ir.host_code import CallSite
from specmgr.iree.ir.mlir import find_ops, symbol_name
from specmgr.iree.ir.ops import compute_ops, describe, root_index
from specmgr.iree.quirks.miscompiles import has_known_miscompiles, is_miscompiled
from specmgr.iree.target import Chip
from specmgr.model.kernels import Sites, read_kernels
from specmgr.specs.apply import Choice, configure_with
from specmgr.specs.read import read_spec
from specmgr.specs.spec import Finding, RuleNote, Spec
from specmgr.tuning.plan import match_dispatches
from specmgr.tuning.rules import emit_rules
from specmgr.tuning.task import first_and_count

_REPAIRS = "<repairs>"


@dataclass(frozen=True)
class Repair:
    """A rule that takes the place of a default which is known to be wrong."""

    rule: TunedRule
    members: Sequence[Dispatch]
    """The dispatches that its matcher takes."""


class KnownMiscompiles:
    """The faults of `iree/quirks/miscompiles.py` in one model, whether or not a run launches their dispatches."""

    def __init__(self, compiler: Compiler, module: Any, chip: Chip) -> None:
        """The module is at the phase `executable-sources`, and has to stay there for `repairs` and `with_repairs`."""
        self._compiler, self._module, self._chip = compiler, module, chip
        self._dispatches = _every_kernel(compiler, chip, module) if has_known_miscompiles(chip) else []

    def among(self, configured: Any, choices: Sequence[Choice]) -> list[Choice]:
        """Return the choices that are wrong, given the model as they have configured it."""
        functions = {symbol_name(function): function for function in dispatch_functions(configured)}
        known = (dispatch for dispatch in self._dispatches if dispatch.root is not None)
        wrong = {dispatch.name for dispatch in known if self._is_wrong(dispatch, functions[dispatch.name])}
        return [choice for choice in choices if choice.dispatch in wrong]

    def repairs(self, specs: Sequence[Spec]) -> list[Repair]:
        """Return a rule for each wrong default that the tuning specs leave, unless no rule can match it."""
        if not any(
            dispatch.root is not None and self._has_wrong_default(dispatch) for dispatch in self._dispatches
        ):
            return []
        copy = self._module.clone()
        wrong = self.among(copy, [choice for choice, _ in configure_with(self._compiler, copy, specs)])
        copy.erase()
        bare = {choice.dispatch for choice in wrong if choice.chosen_by == "heuristics"}
        return repairs_for(self._dispatches, bare, self._chip)

    def with_repairs(self, specs: Sequence[Spec]) -> tuple[list[Spec], list[Repair]]:
        """Return the specs, followed by one with their `repairs` if they need any."""
        repairs = self.repairs(specs)
        text = emit_rules([repair.rule for repair in repairs], self._dispatches, self._chip)
        return [
            *specs,
            *([read_spec(self._compiler, Source(_REPAIRS, text.encode()))] if text else []),
        ], repairs

    def _has_wrong_default(self, dispatch: Dispatch) -> bool:
        return is_miscompiled(dispatch, self._chip, dispatch.default)

    def _is_wrong(self, dispatch: Dispatch, function: Any) -> bool:
        """Judge a config on the ops that carry it, since a repair changes their loops or rewrites them."""
        ops = tuple(map(describe, compute_ops(function)))
        before = dispatch.rewrite.before if dispatch.rewrite else dispatch.ops
        if [op.maps for op in ops] != [op.maps for op in before]:
            dispatch = replace(dispatch, ops=ops, root=root_index(ops), rewrite=None)
        return dispatch.root is not None and is_miscompiled(dispatch, self._chip, applied_config(function))


def _every_kernel(compiler: Compiler, chip: Chip, module: Any) -> list[Dispatch]:
    """Read all of a model's dispatches without following its calls, so with none of their dynamic sizes."""
    code, kernels = cut_out_each(module), []
    for executable in find_ops(module, "hal.executable"):
        name = symbol_name(executable)
        for export in exports_of(executable):
            anywhere = Sites("", [CallSite(name, export, calls=1, workload=(), constants=())], weight=1.0)
            kernels += read_kernels(compiler, chip.backend, code[name], (), [anywhere])
    return kernels


def repairs_for(dispatches: Sequence[Dispatch], names: Collection[str], chip: Chip) -> list[Repair]:
    """Return a repair for each of the named dispatches that can have a rule. It need not have known sizes."""
    repairs = []
    for matcher, members in match_dispatches(dispatches, chip)[0].items():
        wrong = [member for member in members if member.name in names]
        if wrong and (space := build_space(wrong[0], chip)).tilings:
            note = RuleNote(first_and_count(wrong), repair=True)
            repairs.append(
                Repair(TunedRule(wrong[0], matcher, replacement_for(wrong[0], space), note), members)
            )
    return repairs


def miscompile_finding(model: Source, choice: Choice) -> Finding:
    """Make the error for a wrong choice, at the rule that made it, or else at the dispatch in the model."""
    fault = f"IREE gives WRONG RESULTS for {choice.dispatch}"
    if choice.chosen_by == "rule" and choice.spec:
        message = f"{fault} with the config of @{choice.rule}; remove that rule, or tune the model again"
        return Finding("miscompile", "error", choice.spec, choice.spec_line, choice.rule, message)
    if choice.chosen_by == "user":
        message = f"{fault} with the config that the model gives it; remove that config"
    else:
        message = f"{fault} with its own config, and no rule repairs that; `specmgr tune` writes one"
    file, line = (choice.file, choice.line) if choice.file == model.name else (model.name, 0)
    return Finding("miscompile", "error", file, line, None, message, choice.column)


def require_none(model: Source, wrong: Sequence[Choice]) -> None:
    """Refuse to deliver a model that has wrong choices."""
    if wrong:
        findings = "\n".join(str(miscompile_finding(model, choice)) for choice in wrong)
        raise SpecmgrError(
            f"{findings}\nwrote nothing, since {printable(model.name)} would give wrong results"
        )
