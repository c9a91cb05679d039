"""A target's compiler flags, and its chip's limits: as the compiler states them, and where that is wrong."""

import difflib
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_gpu

from specmgr.core.errors import CompileError, InputError, WorkerCrashedError
from specmgr.core.records import Backend, Flags
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import (
    BACKENDS_FLAG,
    CHIP_FLAGS,
    CPU_FEATURES_FLAG,
    CPU_FLAG,
    DEVICE_FLAG,
    LOCAL_BACKENDS_FLAG,
    asked_backends,
    named_values,
)
from specmgr.iree.ir.mlir import find_ops

_HOST = f"{CPU_FLAG}=host"
_NVIDIA_NAME = re.compile(r"sm_.*|rtx.*|[ahb]\d00|pascal|volta|turing|ampere|ada")

# IREE has no target for these chips, and they run the PTX of an older one.
_NVIDIA_FALLBACKS = {
    "sm_88": "sm_86",
    r"sm_(9\d|1[01]\d)a?|[hb]\d00": "sm_80",
    r"sm_(12[2-9]|1[3-9]\d)": "sm_120",
}

# The bindings do not list these.
_SCALED_MMA = re.compile(
    r"intrinsic = (\w+_(\d+)x(\d+)x(\d+)_B\d+), lhs_elem_type = (\w+), rhs_elem_type = (\w+), acc_elem_type = (\w+)"
)

# IREE pads each row of a tile in shared memory by this much, to avoid bank conflicts.
_BANK_PADDING_BYTES = 8

# Only for suggestions: the compiler decides which names it knows. Those before sm_80 are left out, since IREE aborts
# on their f16 matmuls.
_COMMON_NAMES = (
    "auto cpu gfx908 gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1150 gfx1151 gfx1200 gfx1201 gfx1250 "
    "mi100 mi210 mi250x mi300a mi300x mi308x mi325x mi350x mi355x rx7900xtx rx9070xt w7900 "
    "sm_80 sm_86 sm_89 sm_120 a100 rtx3090 rtx4090"
)

# The fields of `Chip` that IREE's own table leaves out or gets wrong. Every row whose pattern matches a chip applies.
# AMD's registers are those of `getTotalNumVGPRs` and `getAddressableNumVGPRs` in LLVM, and a unit has those of
# 4 SIMDs * lanes * registers of a lane. On RDNA a unit is a workgroup processor, which is two compute units: LLVM
# places a workgroup on one, and both HIP and IREE count them.
# NVIDIA's figures are from the table of compute capabilities in CUDA's programming guide.
_LIMITS: dict[str, dict[str, Any]] = {
    "gfx90a|gfx942|gfx950": {"unit_registers": 4 * 64 * 512, "registers": 512},
    r"gfx1[012]\d\d": {"unit_registers": 4 * 32 * 1024},
    "gfx110[01]|gfx1151|gfx120[01]": {"unit_registers": 4 * 32 * 1536},
    r"gfx1[01]\d\d|gfx120\d": {"unit_shared_bytes": 128 * 1024},
    "sm_75": {"unit_threads": 1024},
    "sm_8[679]|sm_12[01]": {"unit_threads": 1536},
    "sm_86": {"shared_memory_bytes": 99 * 1024},  # IREE gives it the A100's 163 KiB.
}

# The units to assume where neither a product's name nor a device says. They are those of the largest product of each
# chip, or of one of its dies: MI100, MI250X, MI300X, MI355X, RX 7900 XTX, RX 7800 XT, RX 9060 XT and RX 9070 XT.
_USUAL_UNITS = {
    **{"gfx908": 120, "gfx90a": 110, "gfx942": 304, "gfx950": 256},
    **{"gfx1100": 48, "gfx1101": 30, "gfx1200": 16, "gfx1201": 32},
}


@dataclass(frozen=True)
class Target:
    """What to compile for."""

    backend: Backend
    name: str
    """`cpu`, or a chip or product name as IREE spells it."""

    @classmethod
    def parse(cls, name: str) -> "Target":
        """Read a target name other than `auto`. `read_chip` finds out whether IREE knows it."""
        name = name.strip().lower()
        if name == "cpu":
            return cls("cpu", name)
        return cls("cuda" if _NVIDIA_NAME.fullmatch(name) else "hip", name)

    @classmethod
    def for_device(cls, backend: Backend, arch: str) -> "Target":
        if backend == "cuda":
            older = (name for pattern, name in _NVIDIA_FALLBACKS.items() if re.fullmatch(pattern, arch))
            return cls("cuda", next(older, arch))
        return cls(backend, "cpu" if backend == "cpu" else arch)

    @property
    def flags(self) -> tuple[str, ...]:
        if self.backend == "cpu":
            return (f"{DEVICE_FLAG}=local", f"{LOCAL_BACKENDS_FLAG}=llvm-cpu", _HOST)
        return (f"{DEVICE_FLAG}={self.backend}", f"{CHIP_FLAGS[self.backend]}={self.name}")

    def flags_with(self, extra: Flags) -> tuple[str, ...]:
        """Return the target's flags and then the user's, which replace ours of the same name."""
        given = {name for name, _ in named_values(extra)}
        if BACKENDS_FLAG in given:  # IREE takes either that flag or these two.
            given |= {DEVICE_FLAG, LOCAL_BACKENDS_FLAG}
        return (*(flag for flag in self.flags if flag.partition("=")[0] not in given), *extra)


@dataclass(frozen=True)
class Mma:
    """A matrix instruction."""

    name: str
    m: int
    n: int
    k: int
    types: tuple[str, str, str]
    """The element types of the two operands and the accumulator."""
    batch: int = 1


@dataclass(frozen=True)
class Chip:
    """The limits that a config has to fit. A CPU has no subgroups, shared memory or matrix instructions."""

    backend: Backend
    arch: str
    subgroup_sizes: tuple[int, ...] = ()
    max_threads: int = 0
    shared_memory_bytes: int = 0
    mmas: tuple[Mma, ...] = ()
    registers: int = 0
    """How many 32-bit registers one thread can have."""
    direct_loads: bool = False
    """Whether it can load 16 bytes for each lane straight into shared memory."""
    vector_bytes: int = 16
    compute_units: int = 0
    """As a device or a product's name says, or else as is usual for the chip. 0 where it is unknown."""
    simds: int = 4
    """How many subgroups of one compute unit can issue an instruction at once."""
    scaled_mmas: tuple[Mma, ...] = ()
    """The instructions that also take a scale for each block of K."""
    unit_registers: int = 65536
    """The 32-bit registers that the workgroups on one compute unit share."""
    unit_threads: int = 2048
    unit_shared_bytes: int = 0
    """The shared memory of one compute unit, or 0 if one workgroup can take all of it."""
    host_flags: Flags = ()
    """If the target is the `host` CPU, the flags that name that CPU, and so give the same code on any machine."""

    @property
    def name(self) -> str:
        """The name that specs know it by. All CPUs count as one chip, since a header does not say which it was."""
        return "cpu" if self.backend == "cpu" else self.arch

    def with_host_named(self, flags: Flags) -> Flags:
        """Put this CPU's name and features in the place of `host`."""
        if not self.host_flags:
            return flags
        return tuple(new for flag in flags for new in (self.host_flags if flag == _HOST else [flag]))

    def with_host_unnamed(self, flags: Flags) -> Flags:
        """Undo `with_host_named`, unless the flags are for another CPU."""
        named = tuple(flag for flag in flags if flag.startswith(CPU_FLAG))
        if not named or named != self.host_flags:
            return flags
        cpu, *features = named
        return tuple(_HOST if flag == cpu else flag for flag in flags if flag not in features)


def start_compiler(target: Target, flags: Flags = ()) -> tuple[Worker[Compiler], Chip]:
    """Start a compiler for the target, with the user's flags. The caller closes it."""
    for backend, flag in asked_backends(flags).items():
        if backend != target.backend:
            raise _conflict(target, flag)
    worker = Worker(Compiler, target.flags_with(flags))
    try:
        names = [value for name, value in named_values(flags) if name == CHIP_FLAGS.get(target.backend)]
        chip = worker.call(read_chip, Target(target.backend, names[-1]) if names else target)
        if names and names[-1].lower() != target.name:  # One may be the name of a product, such as mi300x.
            plain, stated = start_compiler(target)
            plain.close()
            if stated.arch != chip.arch:
                raise _conflict(target, f"{CHIP_FLAGS[target.backend]}={names[-1]}")
        return worker, chip
    except WorkerCrashedError as error:
        if rejected := re.search(r"iree-compile: (.*)", str(error), re.DOTALL):
            raise InputError(f"the compiler rejects its flags: {' '.join(rejected[1].split())}") from error
        raise
    except BaseException:
        worker.close()
        raise


def is_known(target: Target) -> bool:
    """Whether IREE can compile for a target. Only an unusual one takes the time to start a compiler."""
    if target.name in _COMMON_NAMES.split():
        return True
    try:
        start_compiler(target)[0].close()
    except InputError:
        return False
    return True


def target_attribute(compiler: Compiler) -> str:
    """Print the `#hal.executable.target` that a compiler's flags give, or return "" if they give none."""
    module = compiler.parse("module {}")
    compiler.run(module, stop="executable-sources")
    device = find_ops(module, "util.global")[0].attributes["initial_value"]
    # The bindings have no accessors for HAL attributes.
    found = re.search(r"#hal\.executable\.target<.*>(?=\]>)", str(device))
    return found[0] if found else ""


def read_chip(compiler: Compiler, target: Target) -> Chip:
    """Ask a compiler that has the target's flags what the chip can do."""
    try:
        text = target_attribute(compiler)
    except CompileError:
        if target.name in _COMMON_NAMES.split():
            cause = "even an empty model fails with these flags, perhaps for a file that one names"
            raise InputError(f"{cause}: {' '.join(compiler.flags)}") from None
        raise _unknown(target) from None
    if target.backend == "cpu":
        arch, width = re.search(r'\bcpu = "([^"]*)"', text), re.search(r"native_vector_size = (\d+)", text)
        cpu = Chip("cpu", arch[1] if arch else "generic", vector_bytes=int(width[1]) if width else 16)
        return replace(cpu, host_flags=_naming_flags(cpu.arch, text)) if _HOST in compiler.flags else cpu
    if "#iree_gpu.target<" not in text:
        raise _unknown(target)
    with compiler.context:
        info = iree_gpu.TargetInfo.get_gpu_target_info(ir.Attribute.parse(text))
        register_bits = re.search(r"vgpr_space_bits = (\d+)", text)
        chip = Chip(
            backend=target.backend,
            arch=info.arch,
            subgroup_sizes=tuple(info.subgroup_size_choices),
            max_threads=info.max_thread_count_per_workgroup,
            shared_memory_bytes=info.max_workgroup_memory_bytes,
            mmas=tuple(dict.fromkeys(filter(None, map(read_mma, map(_layout_of, info.mma_intrinsics))))),
            registers=int(register_bits[1]) // 32 if register_bits else 256,
            direct_loads=bool(re.search(r"dma_sizes = \[[^\]]*\b128\b", text)),
            compute_units=info.workgroup_count or _USUAL_UNITS.get(info.arch, 0),
            simds=info.simds_per_workgroup or Chip.simds,
            scaled_mmas=tuple(
                Mma(name, int(m), int(n), int(k), (lhs, rhs, accumulator))
                for name, m, n, k, lhs, rhs, accumulator in _SCALED_MMA.findall(text)
            ),
        )
    for pattern, limits in _LIMITS.items():
        if re.fullmatch(pattern, chip.arch):
            chip = replace(chip, **limits)
    return chip


def _naming_flags(cpu: str, target: str) -> Flags:
    """Return the flags that name a CPU, with the features in which the host differs from the usual one of that name.

    IREE lists the usual features and then the host's. A virtual machine often lacks some, such as AVX-512.
    """
    listed = re.search(r'cpu_features = "([^"]*)"', target)
    signs = defaultdict[str, str](str)
    for feature in filter(None, listed[1].split(",") if listed else ()):
        signs[feature[1:]] += feature[0]
    differing = ",".join(own[-1] + name for name, own in signs.items() if own in ("+", "+-"))
    return (f"{CPU_FLAG}={cpu}", *([f"{CPU_FEATURES_FLAG}={differing}"] if differing else []))


@functools.lru_cache(256)
def read_mma(layout: Any) -> Mma | None:
    """Read the instruction that an `mma_kind` names. Return None for a scaled or a data-tiled one."""
    for kind in (iree_gpu.MMAAttr, iree_gpu.VirtualMMAAttr):
        if kind.isinstance(layout):
            name = re.split("[<>,]", str(layout))[1]  # The bindings give a layout's shape, but not its name.
            lhs, rhs, accumulator = map(str, kind(layout).abc_element_types)
            m, n, k = kind(layout).mnk_shape
            # For an instruction that multiplies several blocks at once, `mnk_shape` gives batch, M and N.
            blocks = re.search(r"x(\d+)x\d+B_", name)
            batch, m, n, k = (m, n, k, int(blocks[1])) if blocks else (1, m, n, k)
            return Mma(name, m, n, k, (lhs, rhs, accumulator), batch)
    return None


def shared_bytes(rows: Any, row_bytes: Any, padding: int = _BANK_PADDING_BYTES) -> Any:
    """Return the shared memory that one promoted tile takes. The sizes are numbers, or arrays of them."""
    return rows * (row_bytes + padding)


def _layout_of(intrinsic: Any) -> Any:
    virtual = isinstance(intrinsic, iree_gpu.VirtualMMAIntrinsic)
    return (iree_gpu.VirtualMMAAttr if virtual else iree_gpu.MMAAttr).get(intrinsic)


def _unknown(target: Target) -> InputError:
    if (older := Target.for_device(target.backend, target.name)) != target:
        advice = f"use {older.name}, whose code runs on this GPU"
    elif re.fullmatch(r"gfx([78]0|9[045]|10[13]|11[057]|12[05])[\da-f]", target.name):
        advice = "an AMD GPU runs no other chip's code, so use another GPU, or --target cpu"
    elif nearest := difflib.get_close_matches(target.name, _COMMON_NAMES.split(), n=1, cutoff=0.5):
        advice = f"did you mean '{nearest[0]}'?"
    else:
        advice = "use auto, cpu, or a chip such as gfx942, mi300x or sm_80"
    return InputError(f"IREE does not know the target '{target.name}'; {advice}")


def _conflict(target: Target, flag: str) -> InputError:
    advice = "make --target and the flags agree"
    return InputError(f"the target is {target.name}, but the flag {flag} asks for another; {advice}")
