"""The front end for PyTorch. A module is exported in the caller's process, and a `.pt2` is converted in a worker."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export.graph_signature import InputKind, TensorArgument
from torch.export.pt2_archive._package import package_pt2
from torch.utils import _pytree as pytree

from specmgr.core.errors import InputError
from specmgr.iree.compiler import Compiler
from specmgr.iree.importers import (
    add_signatures,
    element_name,
    import_fx,
    module_text,
    opaque_ops,
    rejected_op,
    tensor_bytes,
    with_arguments_in_place,
)
from specmgr.model.importers import Conversion, ExampleInput, brief, unsupported
from specmgr.model.importers.pt2 import load_programs
from specmgr.model.importers.torch_attention import group_queries
from specmgr.model.importers.torch_gaps import GAPS, LAST_RESORTS
from specmgr.model.importers.torch_masks import guard_hidden_queries
from specmgr.model.importers.torch_overwrites import copy_overwritten
from specmgr.model.importers.torch_sharing import held_tensors, make_buffers, share
from specmgr.model.importers.torch_signature import leave_out_constants, read_signature
from specmgr.model.importers.torch_sizes import respell_dynamic_sizes
from specmgr.model.importers.torch_sums import SUMS
from specmgr.model.importers.torch_updates import UPDATES, update_stacks

_EXPORTABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_ALWAYS_DECOMPOSED = (
    # PyTorch's forms of batch norm decompose into each other, and it fails if only some of them do.
    "aten._native_batch_norm_legit",
    # IREE takes these, but then gives wrong results, fails as it compiles them, or blames another op.
    *("aten.grid_sampler", "aten.reflection_pad", "aten.meshgrid"),
    # It gets the sizes of these wrong if they are dynamic.
    *("aten.prelu", "aten.conv1d.padding", "aten.conv2d.padding", "aten.conv3d.padding"),
)


def save_program(model: Any, example_inputs: Any, dynamic_shapes: Any, path: Path) -> None:
    """Write a `torch.nn.Module`, an `ExportedProgram` or a dictionary of programs as a `.pt2`."""
    try:
        if isinstance(model, torch.nn.Module):
            torch.export.save(_exported(model, example_inputs, dynamic_shapes), path)
        else:
            package_pt2(path, exported_programs=dict(model) if isinstance(model, Mapping) else model)
    except Exception as error:
        raise InputError(f"PyTorch cannot export {type(model).__name__}: {brief(error)}") from error


def convert(compiler: Compiler, path: Path, trusted: bool) -> Conversion:
    """Import each program as a function. An op that IREE lacks is replaced by PyTorch's decomposition of it."""
    programs = load_programs(path, trusted)
    examples = {function: tuple(_examples(program)) for function, program in programs.items()}
    held = {function: held_tensors(program) for function, program in programs.items()}
    available = {**decomposition_table, **torch.export.default_decompositions().materialize(), **LAST_RESORTS}
    by_name = {str(op).removesuffix(".default"): op for op in available}
    decomposed = {name for name in by_name if name.startswith(_ALWAYS_DECOMPOSED)}
    for program in programs.values():
        make_buffers(program)
    while True:
        table = UPDATES | SUMS | GAPS | {by_name[op]: available[by_name[op]] for op in decomposed}
        functional = {function: program.run_decompositions(table) for function, program in programs.items()}
        for program in functional.values():
            update_stacks(program)
            guard_hidden_queries(program)
            group_queries(program)
            copy_overwritten(program)
            leave_out_constants(program)
            respell_dynamic_sizes(program)
        signatures = (program.graph_signature for program in functional.values())
        state = {name for signature in signatures for name in signature.buffers_to_mutate.values()}
        shared = share(held, state)
        module, keys = import_fx(functional, shared.tensors, shared.names, state)
        if not (more := opaque_ops(module) & by_name.keys() - decomposed):
            if not (rejected := rejected_op(compiler, module)):
                break
            if not (more := {rejected.op} & by_name.keys() - decomposed):
                raise unsupported(rejected.described, rejected.reason)
        decomposed |= more
    updated = {name: own.graph_signature.user_inputs_to_mutate.values() for name, own in functional.items()}
    add_signatures(module, {name: read_signature(own, updated[name]) for name, own in programs.items()})
    if any(updated.values()):
        module = with_arguments_in_place(compiler, module)
    # A tensor on the meta device has no data, so its parameter is left to be synthetic.
    stored = {key: shared.tensors[name] for name, key in keys.items()}
    weights = {key: tensor_bytes(tensor) for key, tensor in stored.items() if not tensor.is_meta}
    return Conversion(module_text(module), weights, examples, state=sorted(state))


def _exported(module: Any, inputs: Any, dynamic_shapes: Any) -> Any:
    """Export a module for inference, and leave it in the mode that it was in."""
    listed = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    arguments, keywords = ((), dict(inputs)) if isinstance(inputs, Mapping) else (listed, {})
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad(), module.register_forward_hook(lambda _, __, results: _exportable(results)):
            return torch.export.export(module.eval(), arguments, keywords, dynamic_shapes=dynamic_shapes)
    finally:
        for part, training in modes:
            part.training = training


def _exportable(results: Any) -> Any:
    """Keep the structure of what a module returns, as far as PyTorch can save it.

    An object that it cannot export, such as a cache, becomes a tuple of its tensors.
    """

    def leaf(value: Any) -> Any:
        is_object = hasattr(value, "__dict__") and not isinstance(value, _EXPORTABLE)
        return tuple(_tensors_in(value, set())) if is_object else value

    def name_if_needed(value: Any) -> bool:
        kind = type(value)
        if pytree.is_namedtuple_instance(value) and kind not in pytree.SUPPORTED_SERIALIZED_TYPES:
            pytree._register_namedtuple(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
        return False

    results = pytree.tree_map(leaf, results, is_leaf=name_if_needed)
    try:
        pytree.treespec_dumps(pytree.tree_structure(results))
    except (NotImplementedError, TypeError):
        return tuple(pytree.tree_leaves(results))
    return results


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
