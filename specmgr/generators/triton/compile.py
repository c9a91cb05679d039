"""Compile a kernel with Triton as far as LLVM's IR. This needs no GPU, and IREE generates the machine code."""

import contextlib
import functools
import hashlib
import linecache
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from specmgr.core import elements
from specmgr.core.errors import CompileError, Diagnostic, SpecmgrError, one_line
from specmgr.core.files import cache_path, make_folder, unused_in_cache, write_atomically
from specmgr.core.graph import Buffer, GpuTarget, Graph
from specmgr.core.index import volume
from specmgr.core.records import Knobs
from specmgr.generators.triton.bitcode import bitcode
from specmgr.generators.triton.source import type_of
from specmgr.generators.triton.writer import ENTRY, VECTOR_BYTES

_OPTIONS = {"warps": "num_warps", "stages": "num_stages", "mfma": "matrix_instr_nonkdim", "kpack": "kpack"}
_OLDEST_TRITON, _OLDEST_LLVMLITE = (3, 6), (0, 50)


@dataclass(frozen=True)
class Compiled:
    """A function that takes a pointer and an offset for each buffer, then the sizes, then the push constants."""

    symbol: str
    bitcode: bytes
    shared_bytes: int


def versions() -> str:
    """Name the releases of Triton and llvmlite. This raises `ImportError` if one is missing or too old."""
    import llvmlite
    import triton

    for package, oldest in ((triton, _OLDEST_TRITON), (llvmlite, _OLDEST_LLVMLITE)):
        if tuple(map(int, re.findall(r"\d+", package.__version__)[:2])) < oldest:
            raise ImportError(
                f"{package.__name__} {package.__version__} is older than {oldest[0]}.{oldest[1]}"
            )
    return f"Triton {triton.__version__}, llvmlite {llvmlite.__version__}"


@functools.cache
def sources_digest() -> str:
    """Hash the source of this package, since a change to any of it can change a kernel."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


def compile_kernel(whole: Graph, text: str, knobs: Knobs) -> Compiled:
    """Compile a kernel's source. A winner is needed again for the spec, so results are kept in the cache."""
    key = repr((versions(), sources_digest(), text, triton_options(whole.target, knobs), signature_of(whole)))
    symbol = f"triton_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    path = cache_path() / "kernels" / symbol
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(path.read_bytes(), type=Compiled)
    try:
        llvm_ir, shared_bytes = _llvm_ir(whole, load_kernel(text), knobs)
        compiled = Compiled(symbol, bitcode(whole, symbol, llvm_ir, shared_bytes), shared_bytes)
    except Exception as error:  # Triton's and LLVM's errors have no common class.
        raise CompileError(
            [Diagnostic("error", f"Triton cannot compile it: {one_line(error)[-400:]}")]
        ) from error
    with contextlib.suppress(OSError, SpecmgrError):
        _tidy_cache()
        write_atomically(path, msgspec.msgpack.encode(compiled))
    return compiled


def load_kernel(text: str) -> Any:
    """Define the functions of a kernel's source, and return its entry."""
    import triton
    import triton.language as tl

    # Triton reads a function's source through `inspect`, which looks in this cache.
    name = f"<kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = {"__name__": "kernels", "triton": triton, "tl": tl}
    exec(compile(text, name, "exec"), scope)
    return scope[ENTRY]


@functools.cache
def _tidy_cache() -> None:
    make_folder(cache_path() / "kernels")
    for old in unused_in_cache(cache_path() / "kernels", days=1):
        old.unlink(missing_ok=True)


def signature_of(whole: Graph) -> dict[str, tuple[str, dict[str, int]]]:
    """Return each argument's type, and what Triton may assume of it."""
    found = {}
    for buffer in whole.buffers:
        facts = {"tt.divisibility": min(buffer.alignment_bytes, VECTOR_BYTES)}
        count = volume(buffer.shape).constant
        # AMD's buffer instructions need fewer registers, and reach 2 GB.
        if whole.target.is_amd and count and elements.size_bytes(buffer.element, count) < 1 << 31:
            facts["tt.pointer_range"] = 32
        found[buffer.name] = f"*{_stored_type(buffer)}", facts
    for name, (_, multiple) in whole.sizes.items():
        found[name] = "i64", {"tt.divisibility": min(multiple & -multiple, VECTOR_BYTES)}
    return found | {name: ("i32", {}) for name in whole.constants}


def _stored_type(buffer: Buffer) -> str:
    name = type_of("i8" if buffer.element == "i4" else buffer.element).removeprefix("tl.")
    return name.replace("bfloat", "bf").replace("float", "fp").replace("int", "i")


def triton_options(target: GpuTarget, knobs: Knobs) -> tuple[Any, dict[str, object]]:
    """Return the target and the options as Triton takes them. IREE itself is given `waves_per_eu`."""
    from triton.backends.compiler import GPUTarget

    options: dict[str, object] = {name: knobs[knob] for knob, name in _OPTIONS.items() if knob in knobs}
    options |= {"enable_fp_fusion": True, "sanitize_overflow": False}
    if target.is_amd:
        return GPUTarget("hip", target.arch, target.subgroup_size), options
    chip, ptx = (int(re.sub(r"\D", "", name)) for name in (target.arch, target.features))
    # Triton's own default has the vendor's library flush denormals.
    return GPUTarget("cuda", chip, target.subgroup_size), options | {
        "ptx_version": ptx,
        "enable_reflect_ftz": False,
    }


def _llvm_ir(whole: Graph, kernel: Any, knobs: Knobs) -> tuple[str, int]:
    """Run Triton's stages up to LLVM's IR, and return that with its bytes of shared memory.

    `triton.compile` would also generate and assemble machine code, which takes as long again.
    """
    import triton
    from triton._C.libtriton import ir

    (device, options), signature = triton_options(whole.target, knobs), signature_of(whole)
    facts = {(n,): [list(fact) for fact in own.items()] for n, (_, own) in enumerate(signature.values())}
    source = triton.compiler.ASTSource(kernel, {name: own[0] for name, own in signature.items()}, attrs=facts)
    backend, context = triton.compiler.make_backend(device), ir.context()
    parsed = backend.parse_options(options)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, parsed, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    metadata = {"target": device, **vars(parsed)}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        functions = backend.get_codegen_implementation(parsed)
        module = source.make_ir(device, parsed, functions, backend.get_module_map(), context)
        for stage in ("ttir", "ttgir", "llir"):
            module = stages[stage](module, metadata)
    if metadata.get("global_scratch_size"):
        raise ValueError("it needs a scratch buffer")
    return module, metadata["shared"]
