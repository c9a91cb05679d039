"""Which tiles IREE can copy to shared memory."""

import functools
import math
from collections.abc import Sequence

_VECTOR_BITS = 128


@functools.lru_cache(1 << 14)
def can_share_copy(shape: tuple[int, ...], element_bits: int, threads: int) -> bool:
    """Whether IREE finds a layout in which the threads copy a tile of this shape together.

    It cuts the tile into vectors, and distributes the threads over the dimensions from the innermost one. At each
    dimension, either the vectors must divide the threads that are left, or those threads must divide the vectors.
    Otherwise it reports "failed to derive layout for promoted read-like op".
    """
    left = threads
    for size, vector in zip(reversed(shape), _vector_shape(shape, element_bits, threads), strict=True):
        count = size // vector
        if size % vector or (left % count and count % left):
            return False
        left //= min(count, left)
    return True


def _vector_shape(shape: Sequence[int], element_bits: int, threads: int) -> list[int]:
    """Return what one thread copies at a time, from the innermost dimension outwards."""
    inner, total, length = shape[-1], math.prod(shape), _VECTOR_BITS // element_bits
    ones = [1] * (len(shape) - 1)
    if total % threads:
        return [min(length, inner), *ones]
    length = min(length, total // threads)
    if inner % length == 0:
        return [length, *ones]
    if length % inner:
        return [1, *ones]
    vector = []
    for size in reversed(shape):
        if length % size:
            break
        vector.append(size)
        length //= size
    return vector + [1] * (len(shape) - len(vector))
