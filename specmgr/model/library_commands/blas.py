"""Read the GEMMs of hipblaslt-bench, of rocblas-bench and of PyTorch's TunableOp, as matmuls for BOO.

All three store matrices by columns. By rows, the same memory holds the product of the same two in the other order.
Leading dimensions and strides are ignored, since BOO copies an operand that is not dense.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from specmgr.core.errors import InputError
from specmgr.model.library_commands.problems import (
    Addend,
    CommandOptions,
    CommandParser,
    MatmulProblem,
    UnsupportedCommandError,
    check_shapes,
    matrix_orders,
)

_ELEMENTS = {
    "f32_r": "f32",
    "f16_r": "f16",
    "bf16_r": "bf16",
    "i8_r": "i8",
    "i32_r": "i32",
    "s": "f32",
    "h": "f16",
}
_OTHER_ELEMENTS = re.compile(r"[dcz]|b?f\d\w*_[rc]|[iu]\d+_[rc]")
_TUNABLE_ELEMENTS = {"float": "f32", "tf32": "f32", "half": "f16", "bfloat16": "bf16"}

_OF_BOTH = {
    **{
        "sizem": "m",
        "sizen": "n",
        "sizek": "k",
        "precision": "r",
        "function": "f",
        "iters": "i",
        "cold_iters": "j",
    },
    **dict.fromkeys([name for x in "abcd" for name in (f"{x}_type", f"ld{x}", f"stride_{x}")], ""),
    **dict.fromkeys(["alpha", "beta", "alphai", "betai", "batch_count", "compute_type"], ""),
    **dict.fromkeys(["solution_index", "initialization", "device", "workspace"], ""),
    "verify": "v",
}
# specmgr has no ops for these.
_HIPBLASLT_FEATURES = [
    *("gradient", "use_e", "grouped_gemm", "swizzleA", "swizzleB", "scaleAlpha_vector"),
    *("scaleA", "scaleB", "scaleC", "scaleD", "amaxScaleA", "amaxScaleB", "amaxD", "bias_stride"),
]
_HIPBLASLT_OPTIONS = [
    *("transA", "transB", "bias_vector", "bias_source", "bias_type", "activation_type", *_HIPBLASLT_FEATURES),
    # These say only how the library or its driver runs it, or belong to one of those features.
    *("api_method", "algo_method", "requested_solution", "splitk", "wgm", "batch_mode", "scale_type"),
    *("rotating", "flush", "any_stride", "use_gpu_timer", "print_kernel_info", "skip_slow_solution_ratio"),
    *("lde", "stride_e", "aux_type", "int4_encoding", "activation_arg1", "activation_arg2"),
]
_ROCBLAS_OPTIONS = [
    *("transposeA", "transposeB"),
    # These say only how the library or its driver runs it.
    *("algo", "flags", "math_mode", "api", "atomics_allowed", "atomics_not_allowed", "outofplace"),
    *("use_hipblaslt", "flush_memory_size", "flush_batch_count"),
]
_BARE = {
    *(
        "verify",
        "bias_vector",
        "flush",
        "any_stride",
        "use_gpu_timer",
        "print_kernel_info",
        *_HIPBLASLT_FEATURES,
    ),
    *("atomics_allowed", "atomics_not_allowed", "outofplace"),
}
_HIPBLASLT_PARSER = CommandParser(_OF_BOTH | dict.fromkeys(_HIPBLASLT_OPTIONS, ""), bare=_BARE)
_ROCBLAS_PARSER = CommandParser(_OF_BOTH | dict.fromkeys(_ROCBLAS_OPTIONS, ""), bare=_BARE)
_ROCBLAS_FUNCTION = re.compile(r"(?<!\S)(?:-f|--function)[ =](\w+)")
_ROCBLAS_GEMM = re.compile(r"gemm(?:_strided)?(_batched)?(_ex)?(?:_64)?")

_TUNABLE_OP = re.compile(r"([a-z]{1,40})TunableOp_([\w:<>]{1,80})_([nt]{2})\b", re.IGNORECASE)
# Early releases have no leading dimensions, and then only the next cell shows that the sizes are whole.
_TUNABLE_SIZES = re.compile(
    r"\b([nt]{2})_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld_|\s*[,;|\t]\s*\w)", re.IGNORECASE
)


def read_hipblaslt(words: Sequence[str]) -> list[MatmulProblem]:
    options = _HIPBLASLT_PARSER.parse(words)
    matmul = _gemm(options, "trans", "f16_r", options.number("batch_count", 1, least=0))
    for name in _HIPBLASLT_FEATURES:
        if options.given.get(name, "0") != "0":
            raise UnsupportedCommandError(f"--{name} is not supported")
    activation = options.choice(
        "activation_type", ("none", "relu", "gelu", "swish", "sigmoid", "clamp"), "none"
    )
    if activation == "clamp":
        raise UnsupportedCommandError("--activation_type clamp is not supported")
    if "bias_vector" in options.given:
        element = _element(options, "bias_type") if "bias_type" in options.given else matmul.elements[2]
        matmul = replace(matmul, addends=(*matmul.addends, Addend((matmul.n,), (0,), element)))
    return [_checked_integers(replace(matmul, activation=None if activation == "none" else activation))]


def read_rocblas(words: Sequence[str]) -> list[MatmulProblem]:
    if not (function := _ROCBLAS_FUNCTION.search(" ".join(words))):
        raise InputError("-f is missing")
    if not (gemm := _ROCBLAS_GEMM.fullmatch(function[1])):
        raise UnsupportedCommandError(f"rocBLAS's {function[1][:40]} is not supported")
    options = _ROCBLAS_PARSER.parse(words)
    batch = options.number("batch_count", 1, least=0) if gemm[1] else 1
    return [_checked_integers(_gemm(options, "transpose", "f32_r", batch))]


def read_tunable_op(row: str) -> list[MatmulProblem]:
    """Read a row of TunableOp's results, or of its list of untuned GEMMs. A row of versions has no problem."""
    if re.match(r"\W*Validator", row, re.IGNORECASE):
        return []
    op, sizes = _TUNABLE_OP.search(row), _TUNABLE_SIZES.search(row)
    if not op or not sizes:
        raise InputError("the row is cut short, or lacks an op or its sizes")
    kind, element = op[1].lower(), _TUNABLE_ELEMENTS.get(op[2].lower())
    if kind not in ("gemm", "gemmandbias", "gemmstridedbatched") or not element:
        raise UnsupportedCommandError(f"{op[1]}TunableOp of {op[2]} is not supported")
    if op[3].lower() != sizes[1].lower() or (kind == "gemmstridedbatched") != bool(sizes[5]):
        raise InputError("the row's sizes are those of another op")
    given = dict(zip(("M", "N", "K", "B"), sizes.groups("1")[1:], strict=True))
    options = CommandOptions(given, {name: name for name in given})
    m, n, k, batch = (options.number(name, least=0) for name in given)
    matmul = _by_rows(m, n, k, batch, (element, element, element), sizes[1].upper())
    return [replace(matmul, addends=(Addend((m,), (0,), element),)) if kind == "gemmandbias" else matmul]


def _gemm(options: CommandOptions, transposes: str, precision: str, batch: int) -> MatmulProblem:
    """Read the options that both drivers have. Sizes get no defaults, since a line that lacks one is damaged."""
    m, n, k = (options.number(f"size{dim}", least=0) for dim in "mnk")
    letters = "".join(options.choice(f"{transposes}{x}", (*"NTCntc",), "N") for x in "AB").upper()
    a, b, c, d = (
        _element(options, f"{x}_type" if f"{x}_type" in options.given else "precision", precision)
        for x in "abcd"
    )
    matmul = _by_rows(m, n, k, batch, (b, a, d), letters)
    shape, beta = matmul.shapes[2], options.real("beta", 0)
    addends = (Addend(shape, tuple(range(len(shape))), c, beta),) if beta else ()
    return replace(matmul, alpha=options.real("alpha", 1), addends=addends)


def _by_rows(
    m: int, n: int, k: int, batch: int, elements: tuple[str, str, str], letters: str
) -> MatmulProblem:
    check_shapes((batch, m, k), (batch, k, n), (batch, m, n))
    orders = matrix_orders(batch, (letters[1] != "N", letters[0] != "N"))
    return MatmulProblem("BOO", n, m, k, batch, elements, orders)


def _element(options: CommandOptions, name: str, default: str | None = None) -> str:
    if _OTHER_ELEMENTS.fullmatch(text := options.given.get(name, "")) and text not in _ELEMENTS:
        raise UnsupportedCommandError(f"the type {text[:40]} is not supported")
    return _ELEMENTS[options.choice(name, _ELEMENTS, default)]


def _checked_integers(matmul: MatmulProblem) -> MatmulProblem:
    has_integers = any(element.startswith("i") for element in matmul.elements)
    if has_integers and (matmul.elements != ("i8", "i8", "i32") or matmul.has_epilogue):
        raise UnsupportedCommandError("integers are tuned only as a plain product of i8_r into i32_r")
    return matmul
