"""The only door to IREE's compiler. It can abort or segfault, so it belongs in a `Worker`."""

import contextlib
import ctypes
import io
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from iree.compiler import ir, version
from iree.compiler.api import Output, Session, ctypes_dl
from iree.compiler.api import Source as IreeSource

from specmgr.errors import CompileError, Diagnostic, InputError, Severity
from specmgr.files import Source

Phase = Literal[
    "start", "abi", "executable-sources", "executable-configurations", "executable-targets", "hal", "end"
]

COMPILER_VERSION: str = version.VERSION

# The syntax of specs and configs changes with nearly every release.
_SUPPORTED = "3.14"
if not COMPILER_VERSION.startswith(f"{_SUPPORTED}."):
    raise InputError(
        f"specmgr needs IREE {_SUPPORTED}, but {COMPILER_VERSION} is installed; run "
        f"`pip install 'iree-base-compiler=={_SUPPORTED}.*' 'iree-base-runtime=={_SUPPORTED}.*'`"
    )

_SEVERITIES: dict[Any, Severity] = {
    ir.DiagnosticSeverity.ERROR: "error",
    ir.DiagnosticSeverity.WARNING: "warning",
    ir.DiagnosticSeverity.REMARK: "remark",
    ir.DiagnosticSeverity.NOTE: "note",
}


class Compiler:
    """One MLIR context, set up as `iree-compile` would be with `flags`.

    A session takes only some of `iree-compile`'s flags, so they go through LLVM's global command line.
    That can be set once in a process, and it exits the process on a flag that it does not know.
    """

    def __init__(self, flags: Sequence[str] = ()) -> None:
        if flags:
            ctypes_dl._initializeGlobalCL("iree-compile", *flags)
        self.flags = tuple(flags)
        self._session = Session()
        self.context = self._session.context
        self.diagnostics: list[Diagnostic] = []
        """What the latest call reported, remarks and warnings included."""

    def parse(self, source: Source | str) -> Any:
        """Parse and verify a file's text or bytecode, or a string of IR, and return the module op."""
        if isinstance(source, str):
            source = Source("<generated>", source.encode())
        with self._invocation() as invocation:
            buffer = IreeSource.wrap_buffer(self._session, source.read(), buffer_name=source.name)
            self._check(invocation.parse_source(buffer))
            return invocation.export_module()

    def run(self, module: Any, start: Phase = "start", stop: Phase = "end", verify: bool = True) -> None:
        """Take the module, in place, from the end of one phase to the end of another.

        Verifying the IR after each pass takes a quarter of the time.
        """
        with self._invocation(module, verify) as invocation:
            # These have no Python wrapper, and textual pipelines cannot see the target back ends.
            handle = ctypes.c_void_p(invocation._inv_p)
            ctypes_dl._dylib.ireeCompilerInvocationSetCompileFromPhase(handle, start.encode())
            ctypes_dl._dylib.ireeCompilerInvocationSetCompileToPhase(handle, stop.encode())
            self._check(invocation.execute())

    def run_passes(self, module: Any, pipeline: str) -> None:
        """Run a textual pass pipeline, given without the outer `builtin.module(...)`."""
        with self._invocation(module) as invocation:
            self._check(invocation.execute_text_pass_pipeline(pipeline))

    def embed_spec(self, module: Any, spec: Any) -> None:
        """Attach a spec module to a model. Unlike the tuning-spec flag, this works on every target.

        This stores what `iree-codegen-materialize-tuning-specs` stores. That pass takes a path, and
        keeps every spec that it has read for as long as the context lives.
        """
        data = bytecode(spec)
        with self.context, ir.Location.unknown():
            kind = ir.VectorType.get([len(data)], ir.IntegerType.get_signless(8))
            module.attributes["iree_codegen.tuning_spec_mlirbc"] = ir.DenseElementsAttr.get(data, type=kind)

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
        with self.context.attach_diagnostic_handler(self._collect), self._session.invocation() as invocation:
            ctypes_dl._dylib.ireeCompilerInvocationSetVerifyIR(ctypes.c_void_p(invocation._inv_p), verify)
            if module is not None:
                try:
                    invocation.import_module(module)
                except RuntimeError:
                    raise CompileError(self.diagnostics) from None
            yield invocation

    def _collect(self, diagnostic: Any) -> bool:
        place = file_position(diagnostic.location)
        self.diagnostics.append(
            Diagnostic(_SEVERITIES[diagnostic.severity], diagnostic.message.strip(), *place)
        )
        return True

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise CompileError(self.diagnostics)


def bytecode(op: Any) -> bytes:
    buffer = io.BytesIO()
    op.write_bytecode(buffer)
    return buffer.getvalue()


def file_position(location: Any) -> tuple[str, int, int]:
    """Return the first file, line and column within a location, or blanks if it has none."""
    if isinstance(location, ir.FileLineColLoc):
        return location.filename, location.start_line, location.start_col
    inner = []
    if isinstance(location, ir.NameLoc):
        inner = [location.child_loc]
    elif isinstance(location, ir.CallSiteLoc):
        inner = [location.callee, location.caller]
    elif isinstance(location, ir.FusedLoc):
        inner = location.locations
    return next((place for place in map(file_position, inner) if place[0]), ("", 0, 0))


def find_ops(root: Any, *names: str) -> list[Any]:
    """Return the ops with these names at or under `root`, outer ones first, in program order."""
    found = []

    def visit(op: Any) -> Any:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def symbol_reference(context: Any, *path: str) -> str:
    """Spell a nested symbol for use in IR text, quoted where it has to be."""
    with context:
        return str(ir.SymbolRefAttr.get(list(path)))


def symbol_name(op: Any) -> str:
    return str(op.attributes["sym_name"].value)
