"""Print a function in the torch dialect, as PyTorch's importer would. IREE lowers it, so PyTorch is not needed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

TORCH_DTYPES = {"i8": 1, "i32": 3, "f16": 5, "f32": 6, "bf16": 15}
"""PyTorch's number for each element type."""


@dataclass(frozen=True)
class TorchTensor:
    """A value of the function that is being printed."""

    name: str
    shape: tuple[int, ...]
    element: str

    @property
    def type(self) -> str:
        signed = f"s{self.element}" if self.element in ("i8", "i32") else self.element
        return f"!torch.vtensor<[{','.join(map(str, self.shape))}],{signed}>"

    @property
    def builtin_type(self) -> str:
        return f"tensor<{'x'.join([*map(str, self.shape), self.element])}>"


TorchOperand = TorchTensor | Sequence[int] | float | str | None


class TorchFunction:
    """Collects the arguments and the ops of one function, all of which get the same location."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._numbers = itertools.count()
        self._arguments: list[TorchTensor] = []
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}

    def argument(self, name: str, shape: Sequence[int], element: str) -> TorchTensor:
        self._arguments.append(TorchTensor(f"%{name}", tuple(shape), element))
        return self._arguments[-1]

    def stored_argument(
        self, name: str, shape: Sequence[int], order: Sequence[int], element: str
    ) -> TorchTensor:
        """Add an argument that has its dimensions in this order, and return it in the order of `shape`."""
        stored = self.argument(name, [shape[dim] for dim in order], element)
        return self.permute(stored, [order.index(dim) for dim in range(len(order))])

    def add(self, op: str, results: int = 1) -> str:
        """Add an op of any dialect, and return the name of its result."""
        name = f"%{next(self._numbers)}"
        defined = f"{name}:{results}" if results > 1 else name
        self._lines.append(f"{defined} = {op} {self._location}")
        return name

    def aten(self, op: str, *operands: TorchOperand, shape: Sequence[int], element: str = "") -> TorchTensor:
        """Add one of PyTorch's ops. Unless `element` is given, its result has that of the first tensor."""
        element = element or next(one.element for one in operands if isinstance(one, TorchTensor))
        result = TorchTensor("", tuple(shape), element)
        return TorchTensor(self.aten_results(op, operands, [result.type]), result.shape, element)

    def aten_results(self, op: str, operands: Sequence[TorchOperand], types: Sequence[str]) -> str:
        names, kinds = zip(*map(self._operand, operands), strict=True)
        signature = f"{', '.join(kinds)} -> {', '.join(types)}"
        return self.add(f"torch.aten.{op} {', '.join(names)} : {signature}", len(types))

    def permute(self, tensor: TorchTensor, order: Sequence[int]) -> TorchTensor:
        if list(order) == sorted(order):
            return tensor
        return self.aten("permute", tensor, order, shape=[tensor.shape[dim] for dim in order])

    def convert(self, tensor: TorchTensor, element: str) -> TorchTensor:
        if tensor.element == element:
            return tensor
        settings = (TORCH_DTYPES[element], False, False, None)
        return self.aten("to.dtype", tensor, *settings, shape=tensor.shape, element=element)

    def to_builtin(self, tensor: TorchTensor) -> str:
        return self.add(f"torch_c.to_builtin_tensor {tensor.name} : {tensor.type} -> {tensor.builtin_type}")

    def from_builtin(self, name: str, shape: Sequence[int], element: str) -> TorchTensor:
        like = TorchTensor(name, tuple(shape), element)
        name = self.add(f"torch_c.from_builtin_tensor {name} : {like.builtin_type} -> {like.type}")
        return TorchTensor(name, like.shape, element)

    def text(self, name: str, results: Sequence[TorchTensor], attributes: str) -> str:
        arguments = ", ".join(f"{one.name}: {one.type}" for one in self._arguments)
        types = ", ".join(result.type for result in results)
        body = [*self._lines, f"return {', '.join(result.name for result in results)} : {types}"]
        head = f"func.func @{name}({arguments}) -> ({types})\n    attributes {{{attributes}}} {{"
        return "\n  ".join([head, *body]) + f"\n}} {self._location}\n"

    def _operand(self, value: TorchOperand) -> tuple[str, str]:
        """Return the name and the type of an operand, which becomes a constant unless it is a tensor."""
        if isinstance(value, TorchTensor):
            return value.name, value.type
        if value is None:
            op, kind = "torch.constant.none", "!torch.none"
        elif isinstance(value, int):
            word = type(value).__name__
            op, kind = f"torch.constant.{word} {str(value).lower()}", f"!torch.{word}"
        elif isinstance(value, float):
            op, kind = f"torch.constant.float {value:.17e}", "!torch.float"
        elif isinstance(value, str):
            op, kind = f'torch.constant.str "{value}"', "!torch.str"
        else:
            items = [self._operand(item) for item in value]
            names, kinds = (", ".join(item[part] for item in items) for part in (0, 1))
            kind = f"!torch.list<{type(value[0]).__name__ if value else 'int'}>"
            op = f"torch.prim.ListConstruct {names} : ({kinds}) -> {kind}"
        if op not in self._constants:
            self._constants[op] = self.add(op)
        return self._constants[op], kind
