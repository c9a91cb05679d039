"""Decide which tensors of a model's PyTorch programs are the same weight, or the same state."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from specmgr.iree.importers import element_name, is_uniform, tensor_bytes
from specmgr.model.importers import UnusableModelError

_HELD = (InputKind.BUFFER, InputKind.PARAMETER, InputKind.CONSTANT_TENSOR)
# PyTorch numbers the tensors that are no module's attribute, in the order in which one program meets them.
_UNNAMED = re.compile(r"(.*\.)?lifted_tensor_\d+")


@dataclass(frozen=True)
class SharedTensors:
    """The weights and the state of all programs, each once."""

    tensors: dict[str, Any]
    names: dict[str, dict[str, str]]
    """For each function, the name in `tensors` of each of its program's own."""


def merge_aliases(program: Any) -> None:
    """Leave a program one input for each tensor that it holds, under the name of a buffer if one has it.

    A cache object that holds a module's buffers makes each an input twice, and PyTorch cannot functionalize that.
    """
    specs, held = program.graph_signature.input_specs, held_tensors(program)
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    first: dict[object, Any] = {}
    for spec in sorted((s for s in specs if s.target in held), key=lambda spec: _HELD.index(spec.kind)):
        kept = first.setdefault(_view(held[spec.target]), spec)
        if kept is spec:
            continue
        nodes[spec.arg.name].replace_all_uses_with(nodes[kept.arg.name])
        program.graph.erase_node(nodes[spec.arg.name])
        specs.remove(spec)
        program.state_dict.pop(spec.target, None)
        program.constants.pop(spec.target, None)
        for output in program.graph_signature.output_specs:
            if output.target == spec.target:
                output.target = kept.target
            if output.arg.name == spec.arg.name:
                output.arg.name = kept.arg.name
    program.graph_module.recompile()


def held_tensors(program: Any) -> dict[str, Any]:
    """Return a program's parameters, buffers and constant tensors, by their qualified names."""
    values = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    return {spec.target: values[spec.target] for spec in specs if spec.kind in _HELD}


def make_buffers(program: Any) -> None:
    """Make each tensor that a program holds a buffer with memory of its own, so that PyTorch reports its updates."""
    held, storages = held_tensors(program), set()
    for spec in program.graph_signature.input_specs:
        if type(tensor := held.get(spec.target)) not in (torch.Tensor, torch.nn.Parameter):
            continue
        assert tensor is not None
        is_shared = (storage := tensor.untyped_storage().data_ptr()) in storages
        storages.add(storage)
        spec.kind, spec.persistent = InputKind.BUFFER, True
        program.constants.pop(spec.target, None)
        program.state_dict[spec.target] = tensor.detach().clone() if is_shared else tensor.detach()


def share(held: Mapping[str, Mapping[str, Any]], state: Collection[str]) -> SharedTensors:
    """Join the tensors of each function. `state` names those that any function updates.

    State is shared by name. A weight is shared with an earlier function's that has the same values.
    """
    shared = SharedTensors({}, {function: {} for function in held})
    for function, tensors in held.items():
        _require_apart(tensors, state)
        earlier = dict(shared.tensors)
        for name, tensor in tensors.items():
            if name in state:
                _require_shareable(name, function, held)
                own = name
            else:
                own = _equal_weight(name, tensor, earlier, state) or name
                while own in shared.tensors and not (own in earlier and _are_equal(earlier[own], tensor)):
                    own = f"{function}.{own}"
            shared.tensors.setdefault(own, tensor)
            shared.names[function][name] = own
    return shared


def _equal_weight(name: str, tensor: Any, earlier: Mapping[str, Any], state: Collection[str]) -> str | None:
    if name in earlier and _are_equal(earlier[name], tensor):
        return name
    # Two weights that are blank, or all ones, may well differ once the user gives the real ones.
    if not earlier or tensor.is_meta or is_uniform(tensor):
        return None
    return next((one for one in earlier if one not in state and _are_equal(earlier[one], tensor)), None)


def _require_shareable(name: str, function: str, held: Mapping[str, Mapping[str, Any]]) -> None:
    if name in held:
        raise UnusableModelError(f"'{name}' names both a function and a buffer that is updated; rename one")
    if len(held) > 1 and _UNNAMED.fullmatch(name):
        raise UnusableModelError(
            f"it updates a tensor that has no name to be shared by ('{name}'); "
            "name it with `register_buffer(..., persistent=False)`"
        )
    owner = next(other for other in held if name in held[other])
    first, tensor = held[owner][name], held[function][name]
    if _kind(first) != _kind(tensor):
        raise UnusableModelError(
            f"the buffer '{name}' is {_kind(first)} in {owner} and {_kind(tensor)} in {function}, "
            "so they cannot share it; make them alike, or rename one"
        )
    if not _are_equal(first, tensor):
        raise UnusableModelError(
            f"the buffer '{name}' starts with other values in {function} than in {owner}, "
            "so they cannot share it; export both before you run either, or rename one"
        )


def _require_apart(tensors: Mapping[str, Any], state: Collection[str]) -> None:
    """Refuse state that overlaps another tensor, since each becomes a global of its own."""
    by_storage: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if _has_memory(tensor):
            by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
    for names in by_storage.values():
        if len(names) < 2 or not any(name in state for name in names):
            continue
        size = tensors[names[0]].untyped_storage().nbytes()
        writers = torch.full((size,), -1, dtype=torch.int16)
        updated_first = sorted(names, key=lambda name: name not in state)
        for number, name in enumerate(updated_first):
            own = _bytes_of(tensors[name], writers)
            if (writer := int(own.max())) >= 0:
                raise UnusableModelError(
                    f"it updates '{updated_first[writer]}', which shares memory with '{name}'; "
                    "register only one of them, and take the other from it in `forward`"
                )
            if name in state:
                own.fill_(number)


def _bytes_of(tensor: Any, marks: Any) -> Any:
    """Return the part of `marks`, which has an element for each byte of a storage, that a tensor covers."""
    width = tensor.element_size()
    strides = [*(stride * width for stride in tensor.stride()), 1]
    return marks.as_strided([*tensor.shape, width], strides, tensor.storage_offset() * width)


def _has_memory(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(is_plain and not tensor.is_meta and tensor.numel())


def _view(tensor: Any) -> object:
    """Return a key that is equal for tensors which are the same elements of the same memory."""
    if not _has_memory(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def _kind(tensor: Any) -> str:
    return "x".join([*map(str, tensor.shape), element_name(tensor.dtype)])


def _are_equal(one: Any, other: Any) -> bool:
    if (one.shape, one.dtype, one.is_meta) != (other.shape, other.dtype, other.is_meta):
        return False
    if one is other or one.is_meta:
        return True
    first, second = tensor_bytes(one), tensor_bytes(other)
    # Most weights that differ do so in their first bytes.
    return all((first[:end] == second[:end]).all() for end in (64, None))
