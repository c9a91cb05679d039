"""MLIR's element types: their widths, and their NumPy equivalents."""

import functools
import importlib
import re
from typing import Any

import numpy as np

_NUMPY_FLOATS = {"f64": "f8", "f32": "f4", "f16": "f2", "complex<f32>": "c8", "complex<f64>": "c16"}
# These are from the package ml_dtypes, which can take a second to import, so it is loaded only for their values.
_NARROW_FLOATS = {
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E4M3FNUZ": "float8_e4m3fnuz",
    "f8E5M2": "float8_e5m2",
    "f8E5M2FNUZ": "float8_e5m2fnuz",
    "f8E8M0FNU": "float8_e8m0fnu",
}


def is_float(element: str) -> bool:
    return element in _NUMPY_FLOATS or element in _NARROW_FLOATS


@functools.cache
def bits(element: str) -> int:
    """Return the width in memory. Booleans take a byte each, while other narrow types are packed."""
    if element.startswith("complex<"):
        return 2 * bits(element.removeprefix("complex<"))
    if element == "i1":
        return 8
    width = re.search(r"\d+", element)
    return int(width[0]) if width else 64


def size_bytes(element: str, count: int) -> int:
    return -(-count * bits(element) // 8)


def dtype(element: str) -> np.dtype[Any]:
    """Return the NumPy type. Packed types, which NumPy lacks, are handled as bytes."""
    if element in _NUMPY_FLOATS:
        return np.dtype(_NUMPY_FLOATS[element])
    if element in _NARROW_FLOATS:
        narrow: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), _NARROW_FLOATS[element])
        return np.dtype(narrow)
    if bits(element) not in (8, 16, 32, 64):
        return np.dtype(np.uint8)
    return np.dtype(f"{'u' if element.startswith('u') else ''}int{bits(element)}")
