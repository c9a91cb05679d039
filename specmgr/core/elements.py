"""MLIR's element types: their widths, and their NumPy equivalents."""

import importlib
import re
from typing import Any

import numpy as np

_NUMPY_FLOATS = {"f64": "f8", "f32": "f4", "f16": "f2", "complex<f32>": "c8", "complex<f64>": "c16"}
# These are from the package ml_dtypes, which takes a second to import, so it is loaded only for their values.
_NARROW_FLOATS = {
    "bf16": "bfloat16",
    **{
        f"f8{name}": f"float8_{name.lower()}"
        for name in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ", "E8M0FNU")
    },
}


def is_float(element: str) -> bool:
    return element in _NUMPY_FLOATS or element in _NARROW_FLOATS


def bits(element: str) -> int:
    """Return the width in memory. Booleans take a byte each, while other narrow types are packed."""
    if element.startswith("complex<"):
        return 2 * bits(element.removeprefix("complex<"))
    width = re.search(r"\d+", element)
    return 64 if width is None else 8 if element == "i1" else int(width[0])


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
