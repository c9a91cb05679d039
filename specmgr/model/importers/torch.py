"""The front end for PyTorch. A module is exported in the caller's process, and a `.pt2` is converted in a worker."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils import _pytree as pytree

from specmgr.core.errors import InputError
from specmgr.iree.compiler import Compiler
from specmgr.iree.importers import element_name, import_fx, module_text, opaque_ops, rejected_op, tensor_bytes
from specmgr.model.importers import Conversion, ExampleInput, UnusableModelError, brief, unsupported
from specmgr.model.importers.pt2 import load_program

_EXPORTABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def save_program(model: Any, example_inputs: Any, dynamic_shapes: Any, path: Path) -> None:
    """Write a `torch.nn.Module` or an `ExportedProgram` as a `.pt2`."""
    try:
        if not isinstance(model, torch.export.ExportedProgram):
            model = _exported(model, example_inputs, dynamic_shapes)
        torch.export.save(model, path)
    except Exception as error:
        raise InputError(f"PyTorch cannot export {type(model).__name__}: {brief(error)}") from error


def convert(compiler: Compiler, path: Path, trusted: bool) -> Conversion:
    """Import a program. An op that IREE lacks is replaced by PyTorch's decomposition of it, if there is one."""
    program = load_program(path, trusted)
    examples = tuple(_examples(program))
    available = {**decomposition_table, **torch.export.default_decompositions().materialize()}
    by_name = {str(op).removesuffix(".default"): op for op in available}
    # PyTorch's forms of batch norm decompose into each other, and it fails if only some of them do.
    decomposed = {name for name in by_name if name.startswith("aten._native_batch_norm_legit")}
    while True:
        functional = program.run_decompositions({by_name[op]: available[by_name[op]] for op in decomposed})
        if updated := list(functional.graph_signature.buffers_to_mutate.values()):
            raise UnusableModelError(
                f"it updates its buffer '{updated[0]}'; call `eval()` before you export it, "
                "and pass any state as an argument"
            )
        tensors = {**functional.state_dict, **functional.constants}
        module, keys = import_fx(functional, tensors)
        if not (more := opaque_ops(module) & by_name.keys() - decomposed):
            if not (rejected := rejected_op(compiler, module)):
                break
            if not (more := {rejected.op} & by_name.keys() - decomposed):
                raise unsupported(rejected.described, rejected.reason)
        decomposed |= more
    # A tensor on the meta device has no data, so its parameter is left to be synthetic.
    weights = {key: tensor_bytes(tensors[name]) for name, key in keys.items() if not tensors[name].is_meta}
    return Conversion(module_text(module), weights, examples)


def _exported(module: Any, inputs: Any, dynamic_shapes: Any) -> Any:
    """Export a module for inference, and leave it in the mode that it was in."""
    listed = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    arguments, keywords = ((), dict(inputs)) if isinstance(inputs, Mapping) else (listed, {})
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad(), module.register_forward_hook(lambda _, __, results: _flattened(results)):
            return torch.export.export(module.eval(), arguments, keywords, dynamic_shapes=dynamic_shapes)
    finally:
        for part, training in modes:
            part.training = training


def _flattened(results: Any) -> tuple[Any, ...]:
    """Flatten what a module returns. An object that PyTorch cannot export, such as a cache, gives its tensors."""
    flat: list[Any] = []
    for leaf in pytree.tree_leaves(results):
        is_object = hasattr(leaf, "__dict__") and not isinstance(leaf, _EXPORTABLE)
        flat += _tensors_in(leaf, set()) if is_object else [leaf]
    return tuple(flat)


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the tensors in an object's attributes, in the order in which those were set."""
    if isinstance(value, torch.Tensor):
        yield value
    elif hasattr(value, "__dict__") and not callable(value) and id(value) not in seen:
        seen.add(id(value))
        for part in pytree.tree_leaves(vars(value)):
            yield from _tensors_in(part, seen)


def _examples(program: Any) -> Iterator[ExampleInput]:
    """Yield the example of each argument that the imported function has. Other arguments are constants by now."""
    if not program.example_inputs:
        return
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT)
    for spec, value in zip(specs, pytree.tree_leaves(program.example_inputs), strict=True):
        if isinstance(spec.arg, TensorArgument):
            spelling = "x".join([*map(str, value.shape), element_name(value.dtype)])
            yield ExampleInput(spelling, tensor_bytes(value) if _has_real_values(value) else None)
        elif isinstance(spec.arg, torch.export.graph_signature.SymIntArgument):
            yield ExampleInput(str(value))


def _has_real_values(tensor: Any) -> bool:
    """Whether an example's values can test a kernel. On `torch.zeros` or `torch.empty` a wrong one can seem right."""
    if tensor.is_meta or not tensor.numel():
        return False
    if not tensor.is_floating_point() or tensor.numel() == 1:
        return True
    values = tensor.float()
    return bool(values.isfinite().all() and 1e-20 < values.max() - values.min() < 1e20)
