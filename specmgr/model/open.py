"""Open a user's model, or a dispatch that `iree-compile` dumped, and say what is wrong with any other file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from specmgr.core import elements
from specmgr.core.errors import CompileError, InputError
from specmgr.core.files import Source, StrPath
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import strip_config
from specmgr.iree.ir.executables import read_launch
from specmgr.iree.ir.interpreter import assumptions
from specmgr.iree.ir.mlir import find_ops, reference, symbol_name, top_level_ops
from specmgr.iree.release import CODE_OPS, COMPILER_VERSION
from specmgr.iree.target import Chip
from specmgr.model.importers import FRONT_ENDS, import_file, import_object

if TYPE_CHECKING:
    import torch

Model: TypeAlias = (
    "StrPath | torch.nn.Module | torch.export.ExportedProgram | Mapping[str, torch.export.ExportedProgram]"
)

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")
_WIDENING = ("arith.extui", "arith.ori", "arith.index_castui")


def open_model(
    model: "Model | Source",
    example_inputs: object = None,
    dynamic_shapes: object = None,
    *,
    trust: bool = False,
) -> Source:
    """Open MLIR, or import a model of ONNX or PyTorch. Refuse at once what is often given in place of one.

    `trust` lets a file run code as it is loaded. An object is always trusted.
    """
    if isinstance(model, Source):
        return model
    if not isinstance(model, str | os.PathLike):
        return import_object(model, example_inputs, dynamic_shapes)
    if example_inputs is not None or dynamic_shapes is not None:
        raise InputError(
            "`example_inputs` and `dynamic_shapes` are for a torch.nn.Module; a file takes `inputs`"
        )
    source = Source.open(model)
    head, suffix = source.read(4096), Path(source.name).suffix.lower()
    if not head:
        raise InputError(f"{source.name} is empty; give a model in MLIR, ONNX or .pt2")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{source.name} is only a Git LFS pointer; fetch the model with `git lfs pull`")
    if suffix in _CHECKPOINTS:
        raise InputError(
            f"{source.name} is a checkpoint, not an exported model; write a .pt2 with "
            "`torch.export.save(torch.export.export(module, example_inputs), 'model.pt2')`"
        )
    if front_end := FRONT_ENDS.get(suffix) or (head.startswith(b"\x08") and "onnx"):
        if source.content is not None:
            raise InputError(f"{source.name} has to be imported, which needs a file and not a pipe")
        return import_file(source.name, front_end, trust)
    if suffix == ".vmfb" or head.startswith(b"PK\x03\x04") or head[8:12] == b"IREE":
        raise InputError(f"{source.name} is a compiled module or an archive; give the MLIR that it came from")
    return source


def parse_model(compiler: Compiler, source: Source) -> Any:
    """Parse a model. If the file is a spec, a log of commands or has no code, say so."""
    try:
        module = compiler.parse(source)
    except CompileError as error:
        head = source.read(1 << 20)
        if b"transform.named_sequence" in head:
            raise _is_a_spec(source) from error
        commands = rb"MIOpenDriver |-bench -|TunableOp_|^aten::|^(--.* )?(conv|gemm|matmul)\w*\s+-"
        if re.search(commands, head, re.MULTILINE):
            raise InputError(f"{source.name} has commands, not a model; give it with --commands") from error
        raise InputError(
            f"{error}\nIREE {COMPILER_VERSION} cannot parse this model. "
            "If it was written for another release, export it again with this one."
        ) from error
    if find_ops(module, "transform.named_sequence") and "transform.with_named_sequence" in module.attributes:
        raise _is_a_spec(source)
    if not find_ops(module, *CODE_OPS):
        raise InputError(f"{source.name} has no function or executable, so it is not a model")
    return module


def dispatch_sources(compiler: Compiler, model: Source) -> Any:
    """Parse a model and split it into dispatches, none of which the compiler has configured yet."""
    module = parse_model(compiler, model)
    compiler.run(module, stop="executable-sources")
    return module


def is_dump(module: Any) -> bool:
    """Whether a module is a dumped dispatch: an executable with no host code but a benchmark's."""
    ops = top_level_ops(module)
    functions = [op for op in ops if op.name in ("util.func", "func.func")]
    return any(op.name == "hal.executable" for op in ops) and all(
        "iree.reflection" in op.attributes and "iree.benchmark" in op.attributes["iree.reflection"]
        for op in functions
    )


def as_model(compiler: Compiler, dump: Any, name: str, chip: Chip) -> Any:
    """Make a model of a dumped dispatch: drop its config, and add a function with a tensor for each binding."""
    variant = find_ops(dump, "hal.executable.variant")[0]
    arch = re.search(r'\b(?:arch|cpu) = "([^"]*)"', str(variant.attributes["target"]))
    if arch and arch[1] != chip.arch:
        advice = "set --target to match"
        raise InputError(f"{name} was dumped for {arch[1]}, but the target is {chip.arch}; {advice}")
    export, function = find_ops(variant, "hal.executable.export")[0], find_ops(variant, "func.func")[0]
    constants = _constants(function)
    launch = read_launch(function, (), constants)
    if launch is None or len(export.regions[0].blocks[0].arguments) > 1:
        advice = "tune its model with --input"
        raise InputError(f"{name} has dynamic sizes, which a dump does not record; {advice}")
    types = []
    for binding, size in enumerate(launch.binding_bytes):
        element = next((t.element for t in launch.tensors if t.binding == binding), "i8")
        types.append(f"tensor<{-(-max(size, 1) * 8 // elements.bits(element))}x{element}>")
    outputs = sorted({tensor.binding for tensor in launch.tensors if tensor.written})
    path = [symbol_name(op) for op in (variant.parent, variant, export)]
    operands = [*(f"%c{i}" for i in range(len(constants))), *(f"%b{i}" for i in range(len(types)))]
    results, result_types = ", ".join(f"%r{i}" for i in outputs), ", ".join(types[i] for i in outputs)
    strip_config(function)
    return compiler.parse(f"""
{variant.parent.get_asm(use_local_scope=True)}
util.func public @main({", ".join(f"%b{i}: {kind}" for i, kind in enumerate(types))}) -> ({result_types}) {{
  {" ".join(f"%c{i} = arith.constant {value} : i32" for i, value in enumerate(constants))}
  {results} = flow.dispatch {reference(*path)}({", ".join(operands)})
      : ({", ".join(["i32"] * len(constants) + types)}) -> ({", ".join(f"%b{i}" for i in outputs)})
  util.return {results} : {result_types}
}}""")


def _is_a_spec(source: Source) -> InputError:
    return InputError(f"{source.name} is a tuning spec, not a model; give the model, and specs with --spec")


def _constants(function: Any) -> list[int]:
    """Choose valid push constants. With static shapes they are buffer offsets, which the function bounds."""
    loads = find_ops(function, "hal.interface.constant.load")
    count = re.search(r"constants = (\d+)", str(loads[0].attributes["layout"])) if loads else None
    constants = [0] * (int(count[1]) if count else 0)
    for load in loads:
        use = next(iter(load.result.uses), None)
        while use and use.owner.operation.name in _WIDENING:
            use = next(iter(use.owner.result.uses), None)
        if use and use.owner.operation.name == "util.assume.int":
            assumed = assumptions(use.owner)[use.operand_number][0]
            constants[load.attributes["ordinal"].value] = assumed.get("umin", 0)
    return constants
