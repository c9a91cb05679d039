"""The front end for PyTorch. A module is exported in the caller's process, and a `.pt2` is converted in a worker."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export.graph_signature import InputKind, TensorArgument
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from specmgr.core.errors import InputError
from specmgr.iree.compiler import Compiler
from specmgr.iree.importers import element_name, import_fx, module_text, opaque_ops, rejected_op
from specmgr.model.importers import Conversion, ExampleInput, UnusableModelError, brief, unsupported


def save_program(model: Any, example_inputs: Any, dynamic_shapes: Any, path: Path) -> None:
    """Write a `torch.nn.Module` or an `ExportedProgram` as a `.pt2`."""
    try:
        if not isinstance(model, torch.export.ExportedProgram):
            model = _exported(model, example_inputs, dynamic_shapes)
        torch.export.save(model, path)
    except Exception as error:
        raise InputError(f"PyTorch cannot export {type(model).__name__}: {brief(error)}") from error


def convert(compiler: Compiler, path: Path) -> Conversion:
    """Import a program. An op that IREE lacks is replaced by PyTorch's decomposition of it, if there is one."""
    program = _load(path)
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
            if not (more := {rejected[0]} & by_name.keys() - decomposed):
                raise unsupported(*rejected)
        decomposed |= more
    # A tensor on the meta device has no data, so its parameter is left to be synthetic.
    weights = {key: _bytes(tensors[name]) for name, key in keys.items() if not tensors[name].is_meta}
    return Conversion(module_text(module), weights, examples)


def _exported(module: Any, inputs: Any, dynamic_shapes: Any) -> Any:
    """Export a module for inference, and leave it in the mode that it was in."""
    listed = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    arguments, keywords = ((), dict(inputs)) if isinstance(inputs, Mapping) else (listed, {})
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad():
            return torch.export.export(module.eval(), arguments, keywords, dynamic_shapes=dynamic_shapes)
    finally:
        for part, training in modes:
            part.training = training


def _load(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = [archive.read(name) for name in archive.namelist() if name.endswith("models/model.json")]
    except zipfile.BadZipFile as error:
        raise UnusableModelError("it is not a file of `torch.export.save`, or is cut short") from error
    if not graphs:
        raise UnusableModelError(
            "it holds no program that this PyTorch reads; write it with `torch.export.save` of PyTorch 2.9 or later"
        )
    for entry in json.loads(graphs[0])["graph_module"]["module_call_graph"]:
        if signature := entry["signature"]:
            _register_containers(json.loads(signature["out_spec"])[1])
    try:  # `torch.export.load` calls this, but only logs why it failed.
        return load_pt2(str(path)).exported_programs["model"]
    except Exception as error:
        raise UnusableModelError(f"PyTorch cannot load it: {brief(error.__cause__ or error)}") from error


def _register_containers(tree: Mapping[str, Any]) -> None:
    """Register a stand-in for each class that the results come in, such as those of Transformers.

    PyTorch refuses a file that names a class which nobody has registered, but only the tensors in them matter here.
    """
    if (name := tree["type"]) and name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        kind = type(name.rpartition(".")[2], (tuple,), {})
        pytree.register_pytree_node(
            kind,
            lambda value: (list(value[0]), value[1]),
            lambda children, context: kind((children, context)),
            serialized_type_name=name,
            to_dumpable_context=lambda context: context,
            from_dumpable_context=lambda context: context,
        )
    for child in tree["children_spec"]:
        _register_containers(child)


def _examples(program: Any) -> Iterator[ExampleInput]:
    """Yield the example of each argument that the imported function has. Other arguments are constants by now."""
    if not program.example_inputs:
        return
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT)
    for spec, value in zip(specs, pytree.tree_leaves(program.example_inputs), strict=True):
        if isinstance(spec.arg, TensorArgument):
            spelling = "x".join([*map(str, value.shape), element_name(value.dtype)])
            yield ExampleInput(spelling, _bytes(value) if _has_real_values(value) else None)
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


def _bytes(tensor: Any) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
