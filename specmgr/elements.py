"""MLIR's element types: their widths, and their NumPy equivalents."""

import re
from typing import Any

import ml_dtypes
import numpy as np

_FLOAT_TYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}
_FLOATS: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, kind in _FLOAT_TYPES.items()}


def is_float(element: str) -> bool:
    return element in _FLOATS


def bits(element: str) -> int:
    """The width in memory. Booleans take a byte each, while other narrow types are packed."""
    if element in _FLOATS:
        return _FLOATS[element].itemsize * 8
    width = re.search(r"\d+", element)
    return 64 if width is None else 8 if element == "i1" else int(width[0])


def size_bytes(element: str, count: int) -> int:
    return -(-count * bits(element) // 8)


def dtype(element: str) -> np.dtype[Any]:
    """Packed types, which NumPy lacks, are handled as bytes."""
    if element in _FLOATS:
        return _FLOATS[element]
    if bits(element) not in (8, 16, 32, 64):
        return np.dtype(np.uint8)
    return np.dtype(f"{'u' if element.startswith('u') else ''}int{bits(element)}")
