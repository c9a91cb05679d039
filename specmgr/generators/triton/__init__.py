"""The generator of Triton kernels. It writes a kernel for a whole dispatch, and a rule that carries its code."""

import contextlib
import functools
import json
import socket
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specmgr.core.calls import ASSUMED_SIZES
from specmgr.core.errors import CompileError, Diagnostic
from specmgr.core.graph import Graph, InexpressibleError
from specmgr.core.records import DEFAULT, TRITON, Config, Dispatch, Knob, Knobs, knobs_from_json, tiles
from specmgr.generators import gpu_model
from specmgr.generators.base import Action, TunedRule
from specmgr.generators.triton import few_rows
from specmgr.generators.triton.attention import Attention
from specmgr.generators.triton.compile import compile_kernel, sources_digest, versions
from specmgr.generators.triton.matmul import Matmul
from specmgr.generators.triton.pointwise import Pointwise
from specmgr.generators.triton.rows import Rows
from specmgr.generators.triton.rule import config_text, kernel_action
from specmgr.generators.triton.template import Setting, Template, Usage, number
from specmgr.generators.triton.writer import Kernel
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Chip
from specmgr.search.space import Choices, Estimate, Space
from specmgr.specs.spec import RuleNote

TEMPLATES: Sequence[type[Template]] = (Attention, Matmul, Pointwise, Rows)

NOT_INSTALLED = "Triton is not installed"
# A tiling is kept unless its estimate of registers is this many times the limit, since that estimate is rough.
_MOST_REGISTER_PRESSURE = 1.2
# A template is left out if its best estimate is this many times that of another. That for matmuls never is, since its
# estimate alone has the time that any program takes to start, which is most of a small one's.
_MOST_TEMPLATE_COST = 3
_UNKNOWN_USAGE = Usage(workgroups=1, threads=64, registers=64, shared_bytes=0, steps=1, busy_cycles=1)


class TritonKernels:
    """The `Generator` whose candidates are kernels from `TEMPLATES`. A config's text is its knobs, as JSON."""

    name = TRITON
    replaces_code = True

    @property
    def version(self) -> str:
        return f"{COMPILER_VERSION}, {installed()}, {sources_digest()}"

    def refusal(self, dispatch: Dispatch, chip: Chip) -> str | None:
        return why_inexpressible(dispatch) or (None if installed() else NOT_INSTALLED)

    def space(self, dispatch: Dispatch, chip: Chip, flush_denormals: bool) -> Space:
        whole = dispatch.graph
        assert isinstance(whole, Graph)
        if whole.target.arch != chip.arch:  # An option has changed the target.
            chip = replace(chip, shared_memory_bytes=whole.target.shared_memory_bytes)
        chip = gpu_model.share_of_part(chip, dispatch.parts)
        known = dict(enumerate(dispatch.workload))
        sizes = {name: known.get(place, ASSUMED_SIZES[0]) for name, (place, _) in whole.sizes.items()}
        setting, templates = Setting(whole, chip, sizes), templates_for(whole)

        @functools.cache
        def usage_of(settings: tuple[tuple[str, Knob], ...]) -> Usage:
            # A hint from another dispatch may be for a template that does not fit this one.
            knobs = dict(settings)
            template = templates.get(str(knobs["template"]))
            return template.usage(setting, knobs) if template else _UNKNOWN_USAGE

        def usage(knobs: Knobs) -> Usage:
            return usage_of(tuple(knobs.items()))

        def fits(own: Usage) -> bool:
            registers = _MOST_REGISTER_PRESSURE * gpu_model.register_limit(chip, int(own.threads))
            has_room = own.shared_bytes <= chip.shared_memory_bytes and own.registers <= registers
            return bool(own.threads <= chip.max_threads and has_room)

        def estimate_from(usages: Sequence[Usage]) -> Estimate:
            return gpu_model.estimate(chip, gpu_model.Demand(*np.array(usages, float).T))

        def estimate(points: Sequence[Knobs]) -> Estimate:
            return estimate_from(list(map(usage, points)))

        def fine(tiling: Knobs) -> Choices:
            shared = {"waves_per_eu": (1, 2, 4, 8)} if whole.target.is_amd else {}
            return {**templates[str(tiling["template"])].fine(setting, tiling), **shared}

        best: list[tuple[float, list[Knobs]]] = []
        for name, template in templates.items():
            offered: list[Knobs] = [{"template": name, **own} for own in template.tilings(setting)]
            if fitting := [(own, used) for own in offered if fits(used := usage(own))]:
                least_cost = estimate_from([used for _, used in fitting]).cost.min()
                best.append((least_cost, [own for own, _ in fitting]))
        most_cost = _MOST_TEMPLATE_COST * min((cost for cost, _ in best), default=0)
        kept = (own for cost, own in best if cost <= most_cost or own[0]["template"] == Matmul.name)
        tilings = [tiling for own in kept for tiling in own]
        if blocks := _few_rows_blocks(dispatch, setting):
            tilings = [
                {**own, few_rows.KNOB: blocks[warps][0]}
                if own["template"] == Matmul.name and warps in blocks
                else own
                for own in tilings
                for warps in [number(own, "warps")]
            ]

        def for_other_sizes(knobs: Knobs) -> list[Knobs]:
            others = blocks.get(number(knobs, "warps"), ()) if few_rows.KNOB in knobs else ()
            return [{"warps": knobs["warps"], few_rows.KNOB: block} for block in others]

        return Space(
            tilings,
            _config,
            estimate,
            fine,
            group_of=_group,
            tile_knobs=("block", "template", "warps"),
            for_other_sizes=for_other_sizes,
        )

    def action(self, rule: TunedRule) -> Action:
        if not installed():  # This may be a node of a cluster.
            raise _error(f"{NOT_INSTALLED} on {socket.gethostname()}")
        config = _read_config(rule.config.text)
        kernel, whole = write_kernel(rule.dispatch, config.knobs), rule.dispatch.graph
        assert isinstance(whole, Graph)
        compiled = compile_kernel(whole, kernel.text, config.knobs)
        if compiled.shared_bytes > (limit := whole.target.shared_memory_bytes):
            raise _error(f"it needs {compiled.shared_bytes} bytes of shared memory, and the chip has {limit}")
        return kernel_action(rule.symbol, whole, config, kernel, compiled)

    def took_effect(self, function: Any, config: Config) -> bool:
        return config_text(function) == config.text

    def read(self, function: Any, note: RuleNote) -> Config:
        text = config_text(function)
        return _read_config(text) if text else DEFAULT


def installed() -> str | None:
    """Name the releases of Triton and llvmlite, or return None if one of them is missing or too old."""
    with contextlib.suppress(ImportError):
        return versions()
    return None


def why_inexpressible(dispatch: Dispatch) -> str | None:
    """Say why no kernel can be written for a dispatch, whether or not Triton is installed."""
    if isinstance(dispatch.graph, str):
        return dispatch.graph
    if dispatch.microkernel:
        return "IREE gives it a microkernel"
    if not dispatch.op.sizes:
        return "it only moves data, or computes a single element"
    templates, reason = _templates(dispatch.graph)
    return None if templates else reason


def write_kernel(dispatch: Dispatch, knobs: Knobs) -> Kernel:
    templates = templates_for(dispatch.graph) if isinstance(dispatch.graph, Graph) else {}
    if (name := str(knobs["template"])) not in templates:
        raise _error(f"the template '{name}' does not fit {dispatch.name}")
    template = templates[name]
    kernel = template.write(knobs)
    if few_rows.KNOB in knobs and isinstance(template, Matmul) and Rows.name in templates:
        assert isinstance(dispatch.graph, Graph)
        few = templates[Rows.name].write({"block": knobs[few_rows.KNOB]})
        return few_rows.with_second_path(dispatch.graph, template.rows, template.few_rows, kernel, few)
    return kernel


def _few_rows_blocks(dispatch: Dispatch, setting: Setting) -> Mapping[int, Sequence[Knob]]:
    """Return the blocks of a second path, if a matmul is tuned for many rows and IREE's default suits a few."""
    templates = templates_for(setting.graph)
    matmul, rows = templates.get(Matmul.name), templates.get(Rows.name)
    if (
        not (isinstance(matmul, Matmul) and rows)
        or matmul.rows.constant
        or "mma_kind" in dispatch.default.knobs
    ):
        return {}
    return few_rows.blocks_by_warps(rows, setting) if setting.count([matmul.rows]) > matmul.few_rows else {}


def template_names(dispatch: Dispatch) -> frozenset[str]:
    return frozenset(templates_for(dispatch.graph) if isinstance(dispatch.graph, Graph) else ())


def templates_for(whole: Graph) -> Mapping[str, Template]:
    return _templates(whole)[0]


@functools.lru_cache(4096)
def _templates(whole: Graph) -> tuple[Mapping[str, Template], str]:
    """Return the templates that can write a kernel for a graph, and why the most likely of the others cannot."""
    found, reasons = {}, {}
    for kind in TEMPLATES:
        try:
            template = kind(whole)
            template.write(template.simplest)
            found[kind.name] = template
        except InexpressibleError as error:
            reasons[kind.name] = str(error)
        except (LookupError, ValueError) as error:  # The dispatch can still be tuned with IREE's configs.
            reasons[kind.name] = f"specmgr cannot write its kernel: {error!r}"
    kinds = {nest.kind for nest in whole.reducing}
    likely = Attention.name if "attention" in kinds else Rows.name if kinds else Pointwise.name
    return found, reasons.get(likely, "")


def _group(tiling: Knobs) -> Hashable:
    """Return a tiling's template, and how far it is unrolled or else its block without a matmul's K."""
    return tiling["template"], tiling.get("unroll") or tiles(tiling, "block")[:2]


def _config(knobs: Knobs) -> Config:
    return Config(json.dumps(knobs, sort_keys=True), knobs, TRITON)


def _read_config(text: str) -> Config:
    return _config(knobs_from_json(json.loads(text)))


def _error(message: str) -> CompileError:
    return CompileError([Diagnostic("error", message)])
