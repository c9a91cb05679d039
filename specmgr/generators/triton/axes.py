"""Find which loops of a graph's nests, and which dimensions of its stores, run along the same axis."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from specmgr.core import graph
from specmgr.core.graph import Graph, Indices, InexpressibleError, Nest, Store
from specmgr.core.index import ONE, ZERO, Index, unflattened, volume

Axis = Hashable

# Each copy of a result is a store of its own in the kernel.
_MOST_COPIES = 128


class Axes:
    """A loop has the same axis as a dimension of a result that it alone indexes."""

    def __init__(self, whole: Graph) -> None:
        self._stores = whole.stores
        self._parents: dict[Hashable, Hashable] = {}
        # A template computes these itself. Any other nest is evaluated wherever it is read.
        placed = {store.value.nest for store in whole.stores if isinstance(store.value, graph.Result)}
        for nest in whole.nests:
            for operand, index_map in zip(nest.operands, nest.maps, strict=True):
                if not isinstance(operand, graph.Result):
                    continue
                if operand.nest in placed or operand.nest.reductions:
                    placed.add(nest)
                elif len(index_map) < len(nest.sizes):
                    continue  # One vector may be broadcast along two axes, as a square image's coordinates are.
                self._join(nest, operand, index_map)

    def of_loop(self, nest: Nest, loop: int) -> Axis:
        return self._root((nest, loop))

    def of_store(self, store: Store) -> dict[Axis, Index]:
        """Return the axes of a store with their sizes, in its order. Those of size 1 are left out."""
        pairs = [(self._of_dimension(store.value, d), size) for d, size in enumerate(store.value.shape)]
        kept = [pair for pair in pairs if pair[1] != ONE]
        if len(dict(kept)) < len(kept):
            raise InexpressibleError("it combines a result with its own transpose")
        return dict(kept)

    def of_loops(self, nest: Nest, loops: Iterable[int]) -> dict[Axis, Index]:
        return {self.of_loop(nest, loop): nest.sizes[loop] for loop in loops if nest.sizes[loop] != ONE}

    def index(self, store: Store, point: Mapping[Axis, Index]) -> Indices:
        return tuple(
            point.get(self._of_dimension(store.value, d), ZERO) for d in range(len(store.value.shape))
        )

    def stores_at(self, nest: Nest, loops: Mapping[int, Index]) -> Iterator[dict[Store, Indices]]:
        """Yield each store's indices at a point of a nest's parallel loops.

        A store has several if it repeats the nest's result along other axes, as for heads that share their values.
        """
        point = {self.of_loop(nest, loop): loops[loop] for loop in nest.parallel}
        for store in self._stores:
            sizes = self.of_store(store)
            others = {axis: size for axis, size in sizes.items() if axis not in point}
            copies = volume(others.values()).constant
            if not (
                copies
                and copies <= _MOST_COPIES
                and self.of_loops(nest, nest.parallel).keys() <= sizes.keys()
            ):
                raise InexpressibleError("its results have different shapes")
            for copy in itertools.product(*(range(size.constant or 0) for size in others.values())):
                yield {store: self.index(store, point | dict(zip(others, map(Index.of, copy), strict=True)))}

    def loops_at(self, nest: Nest, point: Mapping[Axis, Index]) -> dict[int, Index]:
        """Return the indices of a nest's parallel loops at a point of the stores."""
        return {loop: point.get(self.of_loop(nest, loop), ZERO) for loop in nest.parallel}

    def _join(self, nest: Nest, operand: graph.Result, index_map: Indices) -> None:
        for dimension, result in enumerate(index_map):
            if result.name:
                own = self.of_loop(nest, min(graph.dimensions_in([result])))
                if own != (other := self._of_dimension(operand, dimension)):
                    self._parents[own] = other

    def _of_dimension(self, tensor: graph.Tensor, dimension: int) -> Axis:
        if not isinstance(tensor, graph.Result):
            return tensor, dimension
        result = tensor.nest.maps[tensor.nest.inputs + tensor.number][dimension]
        return self.of_loop(tensor.nest, min(graph.dimensions_in([result])))

    def _root(self, axis: Hashable) -> Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis


def loop_indices(flat: Index, nest: Nest, loops: Sequence[int]) -> dict[int, Index]:
    """Return the indices of several loops that one flat index runs through. A loop of size 1 gets 0."""
    longer = [loop for loop in loops if nest.sizes[loop] != ONE]
    digits = unflattened(flat, [nest.sizes[loop] for loop in longer])
    return dict.fromkeys(loops, ZERO) | dict(zip(longer, digits, strict=True))


def in_memory_order(nest: Nest, operand: int, loops: Iterable[int]) -> list[int]:
    """Sort loops so that the last is the one along which an operand is most nearly contiguous."""
    places = {
        loop: at for at, result in enumerate(nest.maps[operand]) for loop in graph.dimensions_in([result])
    }
    return sorted(loops, key=lambda loop: (places.get(loop, -1), loop))
