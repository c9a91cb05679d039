"""Show in a few seconds, with no GPU, that the installed IREE does what specmgr relies on.

A small model gets a spec, made as `tune` makes one, for an AMD GPU and for the CPU. The CPU's module is then run.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from specmgr.core.calls import Call, Input
from specmgr.core.errors import SpecmgrError, one_line
from specmgr.core.files import Source
from specmgr.core.records import Config, Dispatch
from specmgr.core.worker import Worker, in_background
from specmgr.generators.base import TunedRule
from specmgr.generators.iree import build_space
from specmgr.generators.rules import emit_spec
from specmgr.iree.code_objects import cpu_artifact, gpu_artifact
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import carries
from specmgr.iree.ir.executables import launched_function
from specmgr.iree.quirks.bindings import missing_bindings
from specmgr.iree.target import Target, read_chip
from specmgr.model.extract import Selection, lower_model
from specmgr.specs.apply import apply_spec, configure
from specmgr.specs.matcher import DispatchSignature, Matcher
from specmgr.specs.read import read_spec

_STEP_TIMEOUT_S = 120
_SIZE = 64
_MATRIX = f"tensor<{_SIZE}x{_SIZE}xf32>"
# The matmul gets one of IREE's matchers, and the sum gets a matcher for its whole dispatch.
_MODEL = f"""
func.func @main(%a: {_MATRIX}, %b: {_MATRIX}) -> ({_MATRIX}, {_MATRIX}) {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : {_MATRIX}
  %start = linalg.fill ins(%zero : f32) outs(%empty : {_MATRIX}) -> {_MATRIX}
  %product = linalg.matmul ins(%a, %b : {_MATRIX}, {_MATRIX}) outs(%start : {_MATRIX}) -> {_MATRIX}
  %sum = arith.addf %a, %b : {_MATRIX}
  return %product, %sum : {_MATRIX}, {_MATRIX}
}}"""


@dataclass(frozen=True)
class SelfTestStep:
    """One thing that the self-test tried."""

    name: str
    failure: str | None
    """What went wrong, on one line. None if the step passed."""
    uses_runtime: bool = False
    """Whether it needs IREE's runtime, so that its failure matters only to the commands that run code."""


def run_self_test() -> list[SelfTestStep]:
    """Run the self-test in child processes, whatever the release. The steps that follow a failure are left out."""
    gpu = in_background(lambda: _run_on(Target.parse("gfx942")))
    with Worker(list[str]) as worker:
        bindings = _step("finding the Python bindings", worker, _find_bindings)
    steps = [*_run_on(Target.parse("cpu")), *gpu.result()]
    return [bindings] if bindings.failure else [bindings, *steps]


def _run_on(target: Target) -> list[SelfTestStep]:
    actions = {
        "reading a model": _Subject.read_model,
        "parsing a generated spec": _Subject.parse_spec,
        "matching its rules": _Subject.match_rules,
        "applying their configs": _Subject.apply_configs,
        "compiling with them": _Subject.compile_dispatches,
    }
    steps = []
    with Worker(_Subject, target) as worker:
        for name, action in actions.items():
            steps.append(_step(f"{name} for {target.name}", worker, action))
            if steps[-1].failure:
                return steps
        if target.backend == "cpu":
            name = "running the compiler's module in the runtime"
            steps.append(_step(name, worker, _Subject.run, uses_runtime=True))
    return steps


def _step(
    name: str, worker: Worker[Any], action: Callable[[Any], None], uses_runtime: bool = False
) -> SelfTestStep:
    try:
        worker.call(action, timeout_s=_STEP_TIMEOUT_S)
    except Exception as error:  # A change in IREE can raise anything.
        failure = one_line(error) if isinstance(error, SpecmgrError) else f"{type(error).__name__}: {error}"
        return SelfTestStep(name, " ".join(failure.split()), uses_runtime)
    return SelfTestStep(name, None, uses_runtime)


def _find_bindings(_: object) -> None:
    if missing := missing_bindings():
        raise SpecmgrError(f"they lack {', '.join(missing)}")


class _Subject:
    """The model and its spec for one target, inside a worker. Each public method needs the ones above it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._compiler = Compiler(target.flags)

    def read_model(self) -> None:
        self._chip = read_chip(self._compiler, self._target)
        source = Source("<self-test>", _MODEL.encode())
        lowering = lower_model(self._compiler, source, self._chip, Selection(), Path(os.devnull))
        found = sorted(dispatch.skip_reason or dispatch.kind for dispatch in lowering.dispatches)
        if found != ["contraction", "elementwise"] or not all(d.launches for d in lowering.dispatches):
            raise SpecmgrError(f"it should launch a contraction and an elementwise op, but has {found}")
        self._rules = [TunedRule(d, _matcher(d), self._other_config(d)) for d in lowering.dispatches]

    def parse_spec(self) -> None:
        self._spec = emit_spec(self._rules)
        read_spec(self._compiler, Source("<generated>", self._spec.encode()))

    def match_rules(self) -> None:
        spec = Source("<generated>", self._spec.encode())
        for rule in self._rules:
            [choice] = configure(self._compiler, self._compiler.parse(rule.dispatch.module), [spec])
            if (choice.chosen_by, choice.rule) != ("rule", rule.name):
                raise SpecmgrError(f"the rule for the {rule.dispatch.kind} does not match it")

    def apply_configs(self) -> None:
        for rule in self._rules:
            if not carries(self._function(rule.dispatch, self._spec), rule.config):
                raise SpecmgrError(f"the config for the {rule.dispatch.kind} does not take effect")

    def compile_dispatches(self) -> None:
        compiler, chip = self._compiler, self._chip
        for dispatch in (rule.dispatch for rule in self._rules):
            module = apply_spec(compiler, dispatch.module, self._spec)
            if chip.backend == "cpu":
                cpu_artifact(compiler, module, dispatch, True)
            else:
                gpu_artifact(compiler, module, dispatch, chip.backend, chip.arch, True)

    def run(self) -> None:
        from specmgr.devices.runtime import Runtime

        module = self._compiler.parse(_MODEL)
        self._compiler.embed_spec(module, self._compiler.parse(self._spec))
        self._compiler.run(module)
        # Small whole numbers add up exactly in any order.
        a, b = np.random.default_rng(0).integers(-4, 5, (2, _SIZE, _SIZE)).astype(np.float32)
        call = Call("main", (Input("f32", a.shape, a), Input("f32", b.shape, b)))
        runtime = Runtime("cpu", 0)
        runtime.provide_weights({})
        outputs = runtime.outputs(runtime.load(self._compiler.vmfb(module)), (call,)).values()
        for output, expected in zip(outputs, (a @ b, a + b), strict=True):
            if not np.array_equal(output.read(0, output.size_bytes, 0).view(np.float32), expected.ravel()):
                raise SpecmgrError("its results are wrong")

    def _other_config(self, dispatch: Dispatch) -> Config:
        """Return the likeliest config other than IREE's own, which would be there even if specs were ignored."""
        space, untuned = build_space(dispatch, self._chip), self._function(dispatch, None)
        ranked = (space.config(space.tilings[i]) for i in space.estimate(space.tilings).cost.argsort())
        return next(config for config in ranked if not carries(untuned, config))

    def _function(self, dispatch: Dispatch, spec: str | None) -> Any:
        module = apply_spec(self._compiler, dispatch.module, spec)
        return launched_function(module, dispatch.name, dispatch.workload)


def _matcher(dispatch: Dispatch) -> Matcher:
    own = None if dispatch.rewrite else Matcher.for_op(dispatch.op)
    return own or Matcher(dispatch=DispatchSignature.of(dispatch))
