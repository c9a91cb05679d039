"""Turn the LLVM IR that Triton prints into a function that IREE can link and call.

IREE reads only bitcode, and Triton writes only text, so llvmlite converts it. All three have their own release of LLVM.
"""

import re
import struct

import numpy as np

from specmgr.core import elements
from specmgr.core.graph import Graph
from specmgr.generators.triton.scalars import keeps_16_bits
from specmgr.generators.triton.writer import ENTRY

_SHARED_MEMORY = re.compile(r"external [\w ]*addrspace\(3\) global \[0 x i8\]")
_ROLLED = "!1000000"
_FLOAT_TYPES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
_STRING_TYPE_OR_FLOAT = re.compile(
    rf'"[^"]*"|(?<![\w.%@])(?:(?P<type>{"|".join(_FLOAT_TYPES)})\b|f0x(?P<bits>[0-9A-F]+)'
    r"|(?P<nan>[+-][qs]?nan(?:\(\w+\))?)|(?P<number>[+-]inf|-?\d+\.\d*(?:[eE][+-]?\d+)?))"
)


def bitcode(whole: Graph, symbol: str, text: str, shared_bytes: int) -> bytes:
    """Make the kernel an inlined function behind `symbol`."""
    import llvmlite.binding as llvm

    # IREE sets the attributes of the real kernel, and LLVM those of its own intrinsics.
    text = re.sub(r"^attributes (#\d+) = .*", _kept_attributes, text, flags=re.MULTILINE)
    text = re.sub(r"^!(llvm\.module\.flags|nvvm\.annotations) = .*", "", text, flags=re.MULTILINE)
    text = re.sub(r"define (amdgpu|ptx)_kernel", "define internal", text).replace(" inreg", "")
    if whole.target.is_amd:  # IREE's HIP driver passes no dynamic shared memory.
        text, found = _SHARED_MEMORY.subn(f"internal addrspace(3) global [{shared_bytes} x i8] undef", text)
        if shared_bytes and found != 1:
            raise ValueError("its shared memory is declared in a way that specmgr does not know")
    if "wgmma.mma_async" in text:
        text = _with_rolled_loops(text)
    if keeps_16_bits(whole):
        text = _with_fused_products(text)
    # It is left to IREE to verify this, since llvmlite does not know the newest intrinsics.
    module = llvm.parse_assembly(with_old_floats(text) + _wrapper(whole, symbol), llvm.create_context())
    return bytes(module.as_bitcode())


def with_old_floats(text: str) -> str:
    """Spell each float as the bits of a double. LLVM 23 prints them in ways that earlier releases cannot read."""
    element = "f64"

    def respelt(found: re.Match[str]) -> str:
        nonlocal element
        if found["type"]:  # A float always comes after its type.
            element = _FLOAT_TYPES[found["type"]]
        if found.lastgroup in (None, "type"):
            return found[0]
        kind = elements.dtype(element)
        if found["bits"]:
            value = np.array(int(found["bits"], 16), f"u{kind.itemsize}").view(kind)
        else:
            value = np.array(float(found["number"] or "nan")).astype(kind)
        return f"0x{struct.pack('>d', float(value)).hex().upper()}"

    return _STRING_TYPE_OR_FLOAT.sub(respelt, text)


def _with_rolled_loops(text: str) -> str:
    """Keep ptxas from unrolling the loop over K. With a long epilogue, that takes it ten seconds and not a tenth."""
    marked = re.sub(r"^ *br [^!\n]*$", rf"\g<0>, !llvm.loop {_ROLLED}", text, flags=re.MULTILINE)
    return f'{marked}\n{_ROLLED} = distinct !{{{_ROLLED}, !{{!"llvm.loop.unroll.disable"}}}}\n'


def _with_fused_products(text: str) -> str:
    """Let a product and a sum in f32 be one instruction. Triton leaves that to its code generator."""
    return re.sub(r"= (fadd|fsub|fmul) (?=(<\d+ x )?float\b)", r"= \1 contract ", text)


def _kept_attributes(group: re.Match[str]) -> str:
    kept = [word for word in ("convergent", "noinline") if f" {word} " in group[0]]
    return f"attributes {group[1]} = {{ {' '.join(kept if 'noinline' in kept else [*kept, 'alwaysinline'])} nounwind }}"


def _wrapper(whole: Graph, symbol: str) -> str:
    """Print the function that IREE calls. Its offsets count elements."""
    scalars = [*(f"i64 %{name}" for name in whole.sizes), *(f"i32 %{name}" for name in whole.constants)]
    parameters, lines, pointers = [], [], []
    for buffer in whole.buffers:
        name = buffer.name
        parameters.append(f"ptr %{name}.base, i64 %{name}.offset")
        lines += [
            f"%{name}.global = addrspacecast ptr %{name}.base to ptr addrspace(1)",
            f"%{name}.bits = mul i64 %{name}.offset, {elements.bits(buffer.element)}",
            f"%{name}.bytes = lshr i64 %{name}.bits, 3",
            f"%{name} = getelementptr i8, ptr addrspace(1) %{name}.global, i64 %{name}.bytes",
        ]
        pointers.append(f"ptr addrspace(1) %{name}")
    # Triton adds two pointers to scratch buffers, which these kernels do not use.
    arguments = ", ".join([*pointers, *scalars, "ptr addrspace(1) null", "ptr addrspace(1) null"])
    head = f"define void @{symbol}({', '.join([*parameters, *scalars])}) alwaysinline convergent nounwind {{"
    return "\n".join(["", head, *lines, f"call void @{ENTRY}({arguments})", "ret void", "}\n"])
