"""Open a user's model, and say what is wrong with a file that is not one."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from specmgr.compiler.mlir import find_ops
from specmgr.compiler.release import CODE_OPS, COMPILER_VERSION
from specmgr.compiler.session import Compiler
from specmgr.errors import CompileError, InputError
from specmgr.files import Source, StrPath
from specmgr.frontend.imported import FRONT_ENDS, import_file, import_object

if TYPE_CHECKING:
    import torch

Model: TypeAlias = "StrPath | torch.nn.Module | torch.export.ExportedProgram"

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")


def open_model(
    model: "Model | Source", example_inputs: object = None, dynamic_shapes: object = None
) -> Source:
    """Open MLIR, or import a model of ONNX or PyTorch. Refuse at once what is often given in place of one."""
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
        return import_file(source.name, front_end)
    if suffix == ".vmfb" or head.startswith(b"PK\x03\x04") or head[8:12] == b"IREE":
        raise InputError(f"{source.name} is a compiled module or an archive; give the MLIR that it came from")
    return source


def parse_model(compiler: Compiler, source: Source) -> Any:
    try:
        module = compiler.parse(source)
    except CompileError as error:
        if b"transform.named_sequence" in source.read(1 << 20):
            raise _is_a_spec(source) from error
        if re.search(
            rb"MIOpenDriver |^(--.* )?(conv|gemm|matmul)\w*\s+-", source.read(1 << 20), re.MULTILINE
        ):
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


def _is_a_spec(source: Source) -> InputError:
    return InputError(f"{source.name} is a tuning spec, not a model; give the model, and specs with --spec")


def dispatch_sources(compiler: Compiler, model: Source) -> Any:
    """Parse a model and split it into dispatches, none of which the compiler has configured yet."""
    module = parse_model(compiler, model)
    compiler.run(module, stop="executable-sources")
    return module
