"""What a loaded model asks of CUDA's allocator, as doubles/cuda_double.c counts it."""

import pytest

FILL = """func.func @main(%count: index) -> tensor<?xi8> {
  %seven = arith.constant 7 : i8
  %y = flow.tensor.splat %seven : tensor<?xi8>{%count}
  return %y : tensor<?xi8>
}"""
FILL_BY_DATA = """func.func @main(%x: tensor<i32>) -> tensor<?xi8> {
  %value = tensor.extract %x[] : tensor<i32>
  %count = arith.index_cast %value : i32 to index
""" + FILL.partition("\n")[2]


def twice(size):
    given, result = f"tensor<{size}xi8>", f"tensor<{size if size == '?' else 2 * size}xi8>"
    return f"""func.func @main(%x: {given}) -> {result} {{
      %y = tensor.concat dim(0) %x, %x : ({given}, {given}) -> {result}
      return %y : {result}
    }}"""


@pytest.mark.parametrize(
    ("text", "argument", "expected"),
    [
        (twice("?"), "x := np.arange(size).astype(np.int8)", "np.tile(x, 2)"),
        (FILL, "size", "np.full(size, 7)"),
        (FILL_BY_DATA, "np.int32(size)", "np.full(size, 7)"),
    ],
    ids=["shape", "number", "data"],
)
def test_ever_new_sizes_free_nothing_twice_and_reuse_the_memory(on_cuda, text, argument, expected):
    script = f"""
model({argument.replace("size", "1")})
at_first = total("allocated_bytes")
for size in range(100_000, 400_000, 1000):
    np.testing.assert_array_equal(model({argument}), {expected})
assert total("refused_frees") == 0
assert total("allocated_bytes") - at_first < 40 * size
"""
    on_cuda(text, script)


@pytest.mark.parametrize("graphs", [True, False])
def test_a_call_that_runs_out_of_memory_says_so_and_the_next_one_works(on_cuda, graphs):
    script = f"""
from specmgr.api import SpecmgrError
model = load("model.vmfb", graphs={graphs})
with np.testing.assert_raises_regex(SpecmgrError, "^cannot call @main: [^/]*CUDA_ERROR_OUT_OF_MEMORY$"):
    model(1 << 50)
for _ in range(4):
    assert model(3).tolist() == [7] * 3
"""
    on_cuda(FILL, script)


def test_results_that_are_kept_and_then_dropped_are_not_freed_twice(on_cuda):
    script = """
from specmgr.devices.runtime import Runtime
runtime = Runtime("cuda", 0)
kept = [runtime.upload(np.zeros(64, np.uint8)) for _ in range(1000)]
del kept
assert total("refused_frees") == 0
"""
    on_cuda(twice(64), script)


@pytest.mark.parametrize("size", [100_000, "?"])
def test_a_steady_call_allocates_nothing(on_cuda, size):
    script = """
for _ in range(20):
    model(np.ones(100_000, np.int8))
before = total("allocation_count")
for _ in range(100):
    model(np.ones(100_000, np.int8))
# IREE's own thread may let go of a buffer only after the next call has asked for one.
assert total("allocation_count") - before < 5
"""
    on_cuda(twice(size), script)


def test_iree_still_frees_a_cached_buffer_twice(on_cuda):
    """Once this fails, the cache can have a limit of its own, and `cuda_memory` can go."""
    script = """
from specmgr.devices.runtime import Runtime
runtime = Runtime("cuda", 0)
runtime.upload(np.zeros(64, np.uint8))
runtime.device.allocator.trim()
assert total("refused_frees")
"""
    on_cuda(twice(64), script)
