"""Print the ops of a matmul and of attention, for which the libraries give IREE PyTorch's own ops."""

from specmgr.model.library_commands.problems import AttentionProblem, MatmulProblem, Stored
from specmgr.model.library_commands.torch_text import TorchFunction, TorchTensor


def matmul_ops(function: TorchFunction, matmul: MatmulProblem) -> TorchTensor:
    """Add the arguments and the ops of a matmul, and return its result."""
    addends = [_argument(function, f"c{index}", addend) for index, addend in enumerate(matmul.addends)]
    operands = map(Stored, matmul.shapes, matmul.orders, matmul.elements)
    a, b = (_argument(function, name, operand) for name, operand in zip("ab", operands, strict=True))
    shape, element = matmul.shapes[2], matmul.elements[2]
    if matmul.library == "fusilli":
        product = function.aten("matmul", a, b, shape=shape, element=matmul.bias_element or element)
        if not matmul.bias_element:
            return product
        bias = function.argument("bias", [*[1] * (len(shape) - 1), matmul.n], matmul.bias_element)
        return function.aten("add.Tensor", product, bias, 1, shape=shape, element=element)
    op = "bmm" if len(shape) == 3 else "mm"
    if not matmul.has_epilogue and (len(set(matmul.elements)) == 1 or element == "i32"):
        return function.aten(op, a, b, shape=shape, element=element)
    # BOO decomposes `addmm` as PyTorch does, into ops on f32.
    *addends, a, b = (function.convert(tensor, "f32") for tensor in (*addends, a, b))
    result = _scaled(function, function.aten(op, a, b, shape=shape), matmul.alpha)
    for tensor, addend in zip(addends, matmul.addends, strict=True):
        result = function.aten("add.Tensor", result, _scaled(function, tensor, addend.scale), 1, shape=shape)
    if matmul.activation == "gelu":
        result = function.aten("gelu", result, "tanh", shape=shape)
    elif matmul.activation:
        result = function.aten(
            "silu" if matmul.activation == "swish" else matmul.activation, result, shape=shape
        )
    return function.convert(result, element)


def attention_ops(function: TorchFunction, attention: AttentionProblem) -> TorchTensor:
    """Add the arguments and the ops of attention, and return its result, which has the layout of the query."""
    query = _argument(function, "query", attention.query)
    key, value = _argument(function, "key", attention.key), _argument(function, "value", attention.value)
    mask = _argument(function, "mask", attention.mask) if attention.mask else None
    if mask and len(mask.shape) < 4:  # IREE cannot lower a mask with fewer dimensions than the query.
        sizes = (*[1] * (4 - len(mask.shape)), *mask.shape)
        mask = function.aten("view", mask, sizes, shape=sizes)
    settings = (0.0, attention.is_causal, attention.scale, query.shape[1] != key.shape[1])
    shape = (*query.shape[:3], value.shape[3])
    result = function.aten("scaled_dot_product_attention", query, key, value, mask, *settings, shape=shape)
    return function.permute(result, attention.query.order)


def _argument(function: TorchFunction, name: str, tensor: Stored) -> TorchTensor:
    return function.stored_argument(name, tensor.shape, tensor.order, tensor.element)


def _scaled(function: TorchFunction, tensor: TorchTensor, scale: float) -> TorchTensor:
    return tensor if scale == 1 else function.aten("mul.Scalar", tensor, scale, shape=tensor.shape)
