"""Parse and compile with IREE's compiler, in process. It can abort or segfault, so it belongs in a `Worker`."""

import contextlib
import ctypes
import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from iree.compiler import ir
from iree.compiler.api import Output, Session, ctypes_dl
from iree.compiler.api import Source as IreeSource

from specmgr.core.errors import CompileError, Diagnostic, Severity, printable
from specmgr.core.files import Source
from specmgr.core.records import Flags
from specmgr.iree.flags import named_values, transform_pass
from specmgr.iree.ir.mlir import BYTECODE_MAGIC, bytecode, file_position, layer_name
from specmgr.iree.ir.passes import require_harmless_passes
from specmgr.iree.release import EMBEDDED_SPEC
from specmgr.iree.typed_only import spec_files

CompilePhase = Literal[
    "start",
    "abi",
    "preprocessing",
    "flow",
    "executable-sources",
    "executable-configurations",
    "executable-targets",
    "hal",
    "end",
]

GENERATED = "<generated>"
"""The file that diagnostics name for text which specmgr has printed itself."""

_SEVERITIES = {getattr(ir.DiagnosticSeverity, name.upper()): name for name in get_args(Severity)}

# IREE loads the dialects of every active back end, and each of the 40 or so canonicalizers that a dispatch
# goes through first collects the patterns of all loaded dialects. SPIR-V and the VM have hundreds of ops.
_UNUSED_BACKENDS = ("metal_spirv", "vulkan_spirv", "vmvx")
_NAMES_UNUSED_BACKEND = re.compile(rb'\.target<"(metal|vulkan|vmvx)')
# With these, glibc grows the heap in huge pages. That spares ptxas, which inherits them, most of its page faults.
_GLIBC_TUNABLES = f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={16 << 20}"


class Compiler:
    """One MLIR context, set up as `iree-compile` would be with `flags`.

    A session takes only some of `iree-compile`'s flags, so they go through LLVM's global command line.
    That can be set once in a process, and it exits the process on a flag that it does not know.
    """

    def __init__(self, flags: Sequence[str] = ()) -> None:
        if flags:
            ctypes_dl._initializeGlobalCL("iree-compile", *flags)
        self.flags = tuple(flags)
        self.session = Session()
        self.context = self.session.context
        self.diagnostics: list[Diagnostic] = []
        """What the latest call reported, remarks and warnings included."""
        for path in (Path(file) for flag in named_values(flags) for file in spec_files(*flag)):
            for file in path.glob("*.mlir") if path.is_dir() else filter(Path.is_file, [path]):
                with contextlib.suppress(CompileError):  # IREE says what is wrong with it when it is used.
                    self.parse(Source(str(file)))

    def parse(self, source: Source | str | bytes) -> Any:
        """Parse and verify a file's text or bytecode, or IR that specmgr made, and return the module op."""
        if not isinstance(source, Source):
            source = Source(GENERATED, source.encode() if isinstance(source, str) else source)
        with self._invocation() as invocation:
            buffer = IreeSource.wrap_buffer(
                self.session, _aligned(content := source.read()), buffer_name=source.name
            )
            self._check(invocation.parse_source(buffer))
            module = invocation.export_module()
        for embedded in require_harmless_passes(module, content, source.name):
            with contextlib.suppress(CompileError):
                self.parse(Source(f"the spec in {source.name}", embedded))
        return module

    def run(
        self, module: Any, start: CompilePhase = "start", stop: CompilePhase = "end", verify: bool = True
    ) -> None:
        """Take the module, in place, from the end of one phase to the end of another.

        Verifying the IR after each pass takes a quarter of the time.
        """
        with self._invocation(module, verify) as invocation:
            # These have no Python wrapper, and textual pipelines cannot see the target back ends.
            handle = ctypes.c_void_p(invocation._inv_p)
            ctypes_dl._dylib.ireeCompilerInvocationSetCompileFromPhase(handle, start.encode())
            ctypes_dl._dylib.ireeCompilerInvocationSetCompileToPhase(handle, stop.encode())
            self._check(invocation.execute())
            # IREE reports a device that was promised and not declared, but goes on without that device's code.
            self._check(stop != "executable-sources" or all(d.severity != "error" for d in self.diagnostics))

    def run_passes(self, module: Any, pipeline: str) -> None:
        """Run a textual pass pipeline, given without the outer `builtin.module(...)`."""
        with self._invocation(module) as invocation:
            self._check(invocation.execute_text_pass_pipeline(pipeline))

    def run_transform(self, module: Any, spec: str, on: str = "") -> None:
        """Run a preprocessing spec's text on the module, or on each op in it of the kind that `on` names."""
        with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
            file.write(spec)
            file.flush()
            self.run_passes(module, f"{on}({transform_pass(file.name)})" if on else transform_pass(file.name))

    def embed_spec(self, module: Any, spec: Any) -> None:
        """Attach a spec module to a model. Unlike the tuning-spec flag, this works on every target.

        This stores what `iree-codegen-materialize-tuning-specs` stores. That pass takes a path, and
        keeps every spec that it has read for as long as the context lives.
        """
        data = bytecode(spec)
        with self.context, ir.Location.unknown():
            kind = ir.VectorType.get([len(data)], ir.IntegerType.get_signless(8))
            module.attributes[EMBEDDED_SPEC] = ir.DenseElementsAttr.get(data, type=kind)

    def vmfb(self, module: Any) -> bytes:
        """Serialize a module that has been run to the end."""
        with self._invocation(module) as invocation, Output.open_membuffer() as output:
            try:
                invocation.output_vm_bytecode(output)
            except ValueError:
                raise CompileError(self.diagnostics) from None
            return bytes(output.map_memory())

    @contextlib.contextmanager
    def _invocation(self, module: Any = None, verify: bool = True) -> Iterator[Any]:
        self.diagnostics = []
        with self.context.attach_diagnostic_handler(self._collect), self.session.invocation() as invocation:
            ctypes_dl._dylib.ireeCompilerInvocationSetVerifyIR(ctypes.c_void_p(invocation._inv_p), verify)
            if module is not None:
                try:
                    invocation.import_module(module)
                except RuntimeError:
                    raise CompileError(self.diagnostics) from None
            yield invocation

    def _collect(self, diagnostic: Any) -> bool:
        file, line, column = file_position(diagnostic.location)
        severity = _SEVERITIES[diagnostic.severity]
        layer = printable(layer_name(diagnostic.location))
        self.diagnostics.append(Diagnostic(severity, diagnostic.message.strip(), file, line, column, layer))
        return True

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise CompileError(self.diagnostics)


class _Pages(mmap.mmap):
    """Memory that starts a page, and that ctypes takes as a pointer."""

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.byref(ctypes.c_char.from_buffer(self))


def _aligned(data: bytes) -> bytes | _Pages:
    """Copy bytecode to the start of a page. MLIR refuses a buffer that is less aligned than a resource in it."""
    if not data.startswith(BYTECODE_MAGIC):
        return data
    pages = _Pages(-1, len(data), flags=mmap.MAP_PRIVATE)
    pages.write(data)
    return pages


def backend_flags(module: bytes = b"") -> Flags:
    """Return the flags that turn off the back ends which specmgr does not tune for.

    There are none for a module that declares a device of such a back end, since IREE would then reject it.
    """
    if _NAMES_UNUSED_BACKEND.search(module):  # Bytecode holds HAL attributes as text.
        return ()
    return tuple(f"--iree-plugin=-hal_target_{name}" for name in _UNUSED_BACKENDS)


def allocator_environment() -> dict[str, str]:
    """Return the variables that make memory cheaper for a compiler. The user's own settings take precedence."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, [_GLIBC_TUNABLES, os.environ.get("GLIBC_TUNABLES")]))}
