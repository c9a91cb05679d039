"""The inputs and the weights that a whole model runs on. The device and the reference get the same from here.

If a model's outputs are not finite, it is run again at a higher `tameness`. From 1 on, its inputs of floats are made
up and positive, as a logarithm or a root needs, and made-up lengths are not 0. Each further step makes the floats and
the synthetic matrices smaller.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from specmgr.core import elements, numerics
from specmgr.core.agreement import is_matrix
from specmgr.core.calls import Call, Input, Parameter
from specmgr.core.errors import InputError, one_line
from specmgr.devices.base import Bytes

Files = Sequence[tuple[str, str]]
"""The scope and the path of each file of weights."""


def input_pattern(given: Input, seed: int, tameness: int) -> NDArray[Any]:
    """Return a tensor's values, which repeat if there are too few."""
    is_float = elements.is_float(given.element)
    if given.data is not None and not (tameness and is_float):
        return given.data
    values = numerics.random_values(
        given.element, numerics.PATTERN_LENGTH, seed, indices=True, positive=is_float and tameness > 0
    )
    # A list of integers may hold each sequence's length, and attention over no tokens gives NaNs.
    # Those of a higher rank stay mixed, since they may be the pages that a sequence is written to.
    if tameness and not is_float and len(given.shape or ()) <= 1:
        return np.where(values == 0, np.ones_like(values), values)
    return (values / 8 ** (tameness - 1)).astype(values.dtype) if is_float and tameness > 1 else values


def with_values(call: Call, tameness: int) -> Call:
    """Give each tensor of a call all of its values."""

    def filled(seed: int, given: Input) -> Input:
        if given.shape is None:
            return given
        size = elements.size_bytes(given.element, math.prod(given.shape))
        raw = np.resize(np.ravel(input_pattern(given, seed, tameness)).view(np.uint8), size)
        return replace(given, data=raw.view(elements.dtype(given.element)))

    return replace(call, inputs=tuple(filled(seed, given) for seed, given in enumerate(call.inputs)))


def parameter_keys(files: Files) -> dict[tuple[str, str], set[str]]:
    """Return the names of the weights in each file, by its scope and its path."""
    return {file: {key for key, _ in index_parameters([file])[file[0]].items()} for file in files}


def weight_indexes(parameters: Sequence[Parameter], files: Files, tameness: int) -> dict[str, Any]:
    """Return an index of IREE's for each scope, with the weights that the files hold, and the others made up."""
    indexes = {parameter.scope: rt.ParameterIndex() for parameter in parameters} | index_parameters(files)
    present = {(scope, key) for scope, index in indexes.items() for key, _ in index.items()}
    missing = [parameter for parameter in parameters if (parameter.scope, parameter.key) not in present]
    for parameter, data in zip(missing, _synthetic_weights(missing, tameness), strict=True):
        indexes[parameter.scope].add_buffer(parameter.key, data)
    return indexes


def read_weights(parameters: Sequence[Parameter], files: Files, tameness: int) -> dict[Parameter, Bytes]:
    """Return the bytes of each weight, as `weight_indexes` has them."""
    indexes = weight_indexes(parameters, files, tameness)
    # Of two files that have a weight, IREE takes the first.
    entries = {(scope, key): entry for scope in indexes for key, entry in reversed(indexes[scope].items())}

    def data(entry: Any) -> Bytes:
        if entry.is_splat:
            return np.resize(np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
        return np.frombuffer(entry.file_view, np.uint8)

    return {parameter: data(entries[parameter.scope, parameter.key]) for parameter in parameters}


def indexes_of(weights: dict[Parameter, Bytes]) -> dict[str, Any]:
    indexes = {parameter.scope: rt.ParameterIndex() for parameter in weights}
    for parameter, data in weights.items():
        indexes[parameter.scope].add_buffer(parameter.key, data)
    return indexes


def index_parameters(files: Files) -> dict[str, Any]:
    """Read the tables of contents of weight files, by scope."""
    indexes = {scope: rt.ParameterIndex() for scope, _ in files}
    for scope, path in files:
        try:
            indexes[scope].load(path)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"cannot read the parameters in {path}: {one_line(error)}") from error
    return indexes


def _synthetic_weights(parameters: Sequence[Parameter], tameness: int) -> Iterator[Bytes]:
    """Make up weights. Matrices are scaled to keep activations in range, and vectors are positive like a variance.

    Weights of one type and scale are windows onto one array, so a huge model needs little host memory.
    """

    def kind(parameter: Parameter) -> tuple[str, int]:
        """Return its type, and how often its values are halved: by the square root of its fan-in."""
        if not is_matrix(parameter.shape):
            return parameter.element, 0
        sizes = [size for size in parameter.shape if size > 1]
        # The outputs may be at either end. In a filter they are the longer end, and a matrix gets the smaller scale.
        fan_in = math.prod(sizes) // (min if len(sizes) == 2 else max)(sizes[0], sizes[-1])
        return parameter.element, fan_in.bit_length() // 2 + max(tameness - 1, 0)

    def size(parameter: Parameter) -> int:
        return elements.size_bytes(parameter.element, math.prod(parameter.shape))

    pools: dict[tuple[str, int], Bytes] = {}
    for number, parameter in enumerate(parameters):
        element, halvings = key = kind(parameter)
        if key not in pools:
            values = numerics.random_values(
                element, numerics.PATTERN_LENGTH, len(pools), indices=True, positive=not halvings
            )
            if elements.is_float(element) and elements.bits(element) > 8:
                values = (values * 0.5**halvings).astype(values.dtype)
            longest = max(size(other) for other in parameters if kind(other) == key)
            pools[key] = np.resize(values.view(np.uint8), longest + 64 * len(parameters))
        start = 64 * number
        yield pools[key][start : start + size(parameter)]
