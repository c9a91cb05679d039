"""Write the probes: small kernels whose times give a device's peak rates.

Each is an elementwise op, so it compiles for every target and runs like any other dispatch.
"""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import iree_gpu

from specmgr.core import elements
from specmgr.core.records import Work
from specmgr.iree.compiler import Compiler
from specmgr.iree.target import Chip, Mma

LATENCY, BANDWIDTH, ARITHMETIC = "latency", "bandwidth", "arithmetic"

# This many independent sums hide the latency of an instruction.
_CHAINS = 8
_FMA_STEPS = 32
_MMA_STEPS = 128
_GPU_ELEMENTS = {BANDWIDTH: 32 << 20, ARITHMETIC: 8 << 20}
_CPU_ELEMENTS = {BANDWIDTH: 8 << 20, ARITHMETIC: 256 << 10}
_MMA_THREADS = 1 << 20
_THREADS = 256


class _Probe(NamedTuple):
    """An elementwise kernel, and the work that it does."""

    elements: int
    body: str
    """The ops that compute `%y` from `%x`."""
    work: Work
    each: int = 1
    """How many elements one GPU thread computes."""


def probe_model(compiler: Compiler, chip: Chip, matmul_types: Collection[str]) -> tuple[str, dict[str, Work]]:
    """Return a model with the three basic probes and one for each type's matrix instruction, and their work."""
    counts = _CPU_ELEMENTS if chip.backend == "cpu" else _GPU_ELEMENTS
    negation = "%y = arith.negf %x : f32"
    moved, computed = counts[BANDWIDTH], counts[ARITHMETIC]
    probes = {
        LATENCY: _Probe(_THREADS, negation, Work()),
        BANDWIDTH: _Probe(moved, negation, Work(moved_bytes=8 * moved), each=4),
        ARITHMETIC: _Probe(computed, _fma_chains(), Work(other_ops=computed * _CHAINS * _FMA_STEPS)),
    }
    for element in matmul_types:
        if elements.bits(element) <= 32 and (mma := _widest_mma(chip, element)):  # IREE demotes f64.
            instructions = _MMA_THREADS // chip.subgroup_sizes[0] * _CHAINS * _MMA_STEPS
            work = Work(matmul_flops={element: 2 * mma.m * mma.n * mma.k * instructions})
            probes[element] = _Probe(_MMA_THREADS, _mma_chains(compiler, mma), work)
    text = "\n".join(_function(f"specmgr_probe_{name}", probe, chip) for name, probe in probes.items())
    return text, {name: probe.work for name, probe in probes.items()}


def _widest_mma(chip: Chip, element: str) -> Mma | None:
    plain = (mma for mma in chip.mmas if mma.batch == 1 and not mma.name.startswith(("V", "NV_WMMA")))
    usable = (mma for mma in plain if mma.types[:2] == (element, element))
    return max(usable, key=lambda mma: (mma.k, mma.m, mma.types[2] == "f32"), default=None)


def _function(name: str, probe: _Probe, chip: Chip) -> str:
    """Print a probe. On a GPU it has a config, since IREE's own workgroups are too small to reach a peak."""
    tensor, identity = f"tensor<{probe.elements}xf32>", "affine_map<(i) -> (i)>"
    config = ""
    if chip.backend != "cpu":
        config = f"""attrs = {{compilation_info = #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{{workgroup = [{_THREADS * probe.each}], thread = [{probe.each}]}}>,
      translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
        workgroup_size = [{_THREADS}, 1, 1] subgroup_size = {chip.subgroup_sizes[0]}>>}}"""
    return f"""
func.func @{name}(%input: {tensor}) -> {tensor} {{
  %empty = tensor.empty() : {tensor}
  %output = linalg.generic {{indexing_maps = [{identity}, {identity}], iterator_types = ["parallel"]}}
      ins(%input : {tensor}) outs(%empty : {tensor}) {config} {{
  ^bb0(%x: f32, %unused: f32):
    {probe.body}
    linalg.yield %y : f32
  }} -> {tensor}
  return %output : {tensor}
}}"""


def _fma_chains() -> str:
    """Print chains of multiply-adds. They are unrolled, since the CPU's pipeline does not vectorize a loop."""
    lines = [f"%s0_{chain} = arith.constant {chain + 2}.0 : f32" for chain in range(_CHAINS)]
    for step, chain in itertools.product(range(_FMA_STEPS), range(_CHAINS)):
        lines.append(f"%s{step + 1}_{chain} = math.fma %s{step}_{chain}, %x, %x : f32")
    return "\n".join([*lines, _sum([f"%s{_FMA_STEPS}_{chain}" for chain in range(_CHAINS)])])


def _mma_chains(compiler: Compiler, mma: Mma) -> str:
    """Print a loop of matrix instructions whose operands stay in each thread's registers."""
    kind = f"#iree_gpu.mma_layout<{mma.name}>"
    lhs, rhs, total = map(str, iree_gpu.MMAAttr(ir.Attribute.parse(kind, compiler.context)).abc_vector_types)
    factor, _, summed = mma.types
    chains, types = range(_CHAINS), ", ".join([total] * _CHAINS)
    fraction, maps = ".0" if elements.is_float(summed) else "", ", ".join(["affine_map<() -> ()>"] * 3)
    instruction = (
        f"<indexing_maps = [{maps}], iterator_types = [], kind = {kind}, "
        f"semantics = #iree_gpu.mma_semantics<distributed = true, opaque = false>> : {lhs}, {rhs} into {total}"
    )
    lines = [
        "%zero = arith.constant 0 : index",
        "%one = arith.constant 1 : index",
        f"%steps = arith.constant {_MMA_STEPS} : index",
        "%bits = arith.bitcast %x : f32 to i32",
        _from_bits("%factor", factor),
        f"%lhs = vector.broadcast %factor : {factor} to {lhs}",
        f"%rhs = vector.broadcast %factor : {factor} to {rhs}",
        *(f"%start{c} = arith.constant dense<{c}{fraction}> : {total}" for c in chains),
        f"%end:{_CHAINS} = scf.for %step = %zero to %steps step %one",
        f"    iter_args({', '.join(f'%old{c} = %start{c}' for c in chains)}) -> ({types}) {{",
        *(f"%new{c} = iree_codegen.inner_tiled ins(%lhs, %rhs) outs(%old{c}) {instruction}" for c in chains),
        f"scf.yield {', '.join(f'%new{c}' for c in chains)} : {types} }}",
    ]
    first = ", ".join(["0"] * (total.count("x") - summed.count("x")))
    for c in chains:
        lines.append(f"%first{c} = vector.extract %end#{c}[{first}] : {summed} from {total}")
        lines.append(_to_f32(f"%part{c}", f"%first{c}", summed))
    return "\n".join([*lines, _sum([f"%part{c}" for c in chains])])


def _from_bits(result: str, element: str) -> str:
    """Print a value of this type that the compiler cannot know."""
    width = elements.bits(element)
    resize = "trunci" if width < 32 else "bitcast"
    return (
        f"{result}_bits = arith.{resize} %bits : i32 to i{width}\n"
        f"{result} = arith.bitcast {result}_bits : i{width} to {element}"
    )


def _to_f32(result: str, value: str, element: str) -> str:
    floats = "extf" if elements.bits(element) < 32 else "bitcast"
    return f"{result} = arith.{floats if elements.is_float(element) else 'sitofp'} {value} : {element} to f32"


def _sum(values: list[str]) -> str:
    names = [values[0], *(f"%sum{index}" for index in range(1, len(values) - 1)), "%y"]
    steps = zip(itertools.pairwise(names), values[1:], strict=True)
    return "\n".join(f"{new} = arith.addf {old}, {value} : f32" for (old, new), value in steps)
